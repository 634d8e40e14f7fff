"""The examples in the docstrings of every module hold."""

import doctest
import re
from importlib import import_module

import pytest
from cli_helpers import REPOSITORY_ROOT

PACKAGE_ROOTS = {REPOSITORY_ROOT / "src": (), REPOSITORY_ROOT / "callbacks": ("shapeval", "callbacks")}
MODULE_NAMES = sorted(
    ".".join([*prefix, *path.relative_to(root).with_suffix("").parts])
    for root, prefix in PACKAGE_ROOTS.items()
    for path in root.rglob("*.py")
    if re.search(r">>> (?!.*SKIP)", path.read_text())
)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples(module_name):
    result = doctest.testmod(import_module(module_name))
    assert result.attempted
    assert not result.failed
