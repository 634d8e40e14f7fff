"""Processing of command-line arguments that does not import torch."""

from collections import deque
from importlib.resources import files
from pathlib import Path

from shapeval.errors import make_unknown_name_error

DEFAULT_CONFIGS = {"train": "shapeval", "evaluate": "folder", "inspect": "folder"}
"""The packaged config that each command applies before its arguments."""
HELP_FLAGS = ("-h", "--help")
CONFIG_OPTIONS = ("-c", "--config")


def split_arguments(arguments: list[str]) -> tuple[list[tuple[str, str | None]], list[str]]:
    """Separate options from positional arguments. All options except the help and print flags take one value.

    Args:
        arguments: Command-line arguments, with options as ``--option value`` or ``--option=value``.

    Returns:
        The ``(option, value)`` pairs in order, with None for a missing value, and the positional arguments.

    Example:
        >>> split_arguments(["--seed", "-1", "cat.jpg", "--out=maps", "--help"])
        ([('--seed', '-1'), ('--out', 'maps'), ('--help', None)], ['cat.jpg'])
    """
    options: list[tuple[str, str | None]] = []
    positionals: list[str] = []
    remaining = deque(arguments)
    while remaining:
        argument = remaining.popleft()
        option, separator, value = argument.partition("=")
        if argument == "--":
            return options, [*positionals, *remaining]
        if not argument.startswith("-"):
            positionals.append(argument)
        elif separator:
            options.append((option, value))
        elif option in (*HELP_FLAGS, "--print_config") or not remaining or remaining[0].startswith("--"):
            options.append((option, None))
        else:
            options.append((option, remaining.popleft()))
    return options, positionals


def resolve_configs(command: str, arguments: list[str]) -> list[str]:
    """Prepend the command's default config, and replace the names of packaged configs by their paths.

    ``--config pets`` and ``--config configs/pets.yaml`` select the packaged file, unless that path exists.

    Args:
        command: A key of :data:`DEFAULT_CONFIGS`.
        arguments: The command-line arguments after ``command``.

    Returns:
        The arguments for the parser.

    Raises:
        ShapevalError: If a config is neither a file nor a packaged config.
    """
    packaged_paths = {
        Path(file.name).stem: str(file) for file in files("shapeval.configs").iterdir() if file.name.endswith(".yaml")
    }
    resolved_arguments = ["--config", packaged_paths[DEFAULT_CONFIGS[command]]]
    for argument in arguments:
        option, separator, value = argument.partition("=")
        if separator and option in CONFIG_OPTIONS:
            resolved_arguments += [option, _resolve_config_path(value, packaged_paths)]
        elif resolved_arguments[-1] in CONFIG_OPTIONS:
            resolved_arguments.append(_resolve_config_path(argument, packaged_paths))
        else:
            resolved_arguments.append(argument)
    return resolved_arguments


def _resolve_config_path(config: str, packaged_paths: dict[str, str]) -> str:
    path = Path(config)
    if path.is_file():
        return config
    if path.stem not in packaged_paths or path.parent not in (Path(), Path("configs")):
        raise make_unknown_name_error("config", config, packaged_paths)
    return packaged_paths[path.stem]
