"""The lazy exports of the top-level package."""

import ast
import inspect
from importlib import import_module

import pytest

import shapeval


def test_dir_lists_exactly_the_exports():
    assert [name for name in dir(shapeval) if not name.startswith("__")] == sorted(shapeval.__all__)


def test_type_checking_imports_match_lazy_exports():
    modules_by_name = {
        alias.asname: node.module
        for node in ast.walk(ast.parse(inspect.getsource(shapeval)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shapeval.")
        for alias in node.names
    }
    assert set(modules_by_name) == set(shapeval.__all__)
    for name, module in modules_by_name.items():
        assert getattr(shapeval, name) is getattr(import_module(module), name)


def test_getattr_rejects_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'explian'"):
        _ = shapeval.explian
