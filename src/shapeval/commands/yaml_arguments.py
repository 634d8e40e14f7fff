"""Checks and corrections of YAML arguments that need the text as typed, before the parser converts or imports it."""

import io
from collections.abc import Iterator
from pathlib import Path

import yaml

from shapeval.commands.arguments import CONFIG_OPTIONS
from shapeval.errors import ShapevalError
from shapeval.loading.class_paths import check_import_path

CLASS_NAME_KEYS = ("model.class_names", "data.class_names", "data.init_args.class_names", "target")
STRING_TAG = "tag:yaml.org,2002:str"
NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"
GROUP_OPTIONS = ("--model", "--data", "--trainer")
"""Like ``--config``, these accept the path of a YAML file."""


def prepare_arguments(arguments: list[str]) -> list[str]:
    """Quote the class names in arguments and config files, which YAML would read as numbers, booleans or null.

    Args:
        arguments: Command-line arguments, with the paths of config files resolved.

    Returns:
        The arguments. A config file that needs quotes is replaced by its corrected content.

    Raises:
        ShapevalError: If a mapping has a key twice, or a ``class_path`` must not be imported.

    Example:
        >>> prepare_arguments(["--model.class_names", "[no, 010]", "--seed=1"])
        ['--model.class_names', "['no', '010']", '--seed=1']
    """
    prepared_arguments = []
    previous_option = None
    for argument in arguments:
        option, separator, value = argument.partition("=")
        is_option = argument.startswith("--") or option in CONFIG_OPTIONS
        if is_option and separator:
            argument = f"{option}={_prepare_value(option, value)}"
        elif previous_option is not None and not is_option:
            argument = _prepare_value(previous_option, argument)
        previous_option = option if is_option and not separator else None
        prepared_arguments.append(argument)
    return prepared_arguments


def _prepare_value(option: str, text: str) -> str:
    is_file = option in (*CONFIG_OPTIONS, *GROUP_OPTIONS) and "{" not in text and Path(text).is_file()
    try:
        root = yaml.compose(io.BytesIO(Path(text).read_bytes()) if is_file else text, yaml.SafeLoader)
    except yaml.YAMLError:
        return text  # It is a plain string, or the parser reports the error.
    if root is None:
        return text
    is_modified = False
    for path, node in _walk_nodes(option.lstrip("-").removesuffix("+"), root, set()):
        key = path.removeprefix("config.").removeprefix("c.")
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node, text if is_file else option)
        elif isinstance(node, yaml.ScalarNode) and (key == "data" or key.endswith(".class_path")):
            check_import_path(node.value)
        if key in CLASS_NAME_KEYS:
            is_list = isinstance(node, yaml.SequenceNode)
            is_value = node is not root and node.tag != NULL_TAG
            for item in node.value if is_list else [node] if is_value else []:
                if isinstance(item, yaml.ScalarNode) and _needs_quotes(item):
                    item.tag = STRING_TAG
                    item.style = "'"
                    is_modified = True
    return yaml.serialize(root, allow_unicode=True).strip() if is_modified else text


def _needs_quotes(node: yaml.ScalarNode) -> bool:
    """Return whether the parser may convert ``node``. Unlike PyYAML, it also reads ``1e3`` as a number."""
    return node.tag != STRING_TAG or (not node.style and node.value.lstrip("+-.")[:1].isdecimal())


def _walk_nodes(path: str, node: yaml.Node, visited_ids: set[int]) -> Iterator[tuple[str, yaml.Node]]:
    """Yield ``node`` and its descendants with their dotted paths."""
    yield path, node
    if id(node) in visited_ids:  # An alias.
        return
    visited_ids.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk_nodes(f"{path}.{index}", item, visited_ids)
    elif isinstance(node, yaml.MappingNode):
        for key_node, value in node.value:
            yield from _walk_nodes(f"{path}.{key_node.value}", value, visited_ids)


def _check_unique_keys(node: yaml.MappingNode, source: str) -> None:
    """Reject a repeated key. YAML parsers keep only its last value."""
    keys = set()
    for key_node, _ in node.value:
        if isinstance(key_node, yaml.ScalarNode) and key_node.tag != MERGE_TAG:
            if key_node.value in keys:
                raise ShapevalError(
                    f"{source} sets the key '{key_node.value}' again in line {key_node.start_mark.line + 1}. "
                    "Merge the two entries."
                )
            keys.add(key_node.value)
