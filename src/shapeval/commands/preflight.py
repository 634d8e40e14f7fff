"""Rejection of mistyped names before torch and Lightning are imported, which takes several seconds.

The check rejects only what the full parser would reject too. It leaves all other input to that parser.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from shapeval.commands.arguments import HELP_FLAGS, resolve_configs, split_arguments
from shapeval.commands.builtin_names import (
    COMMAND_OPTIONS,
    DATA_OPTIONS,
    LIST_OPTIONS,
    METHOD_OPTIONS,
    METRIC_OPTIONS,
    PARTITION_SHAP_OPTIONS,
    PERTURBATION_OPTIONS,
)
from shapeval.errors import make_unknown_name_error

REGISTRY_MODULES = ("shapeval.explainers", "shapeval.metrics", "shapeval.perturbations")
PARSER_OPTIONS = [*COMMAND_OPTIONS, *(f"{option}+" for option in LIST_OPTIONS)]
PERTURBATION_SPEC_KEYS = ("perturbation", "perturbations", "fill")
CLASS_PATH_PATTERN = re.compile(r"[A-Za-z_]\w*\.[A-Za-z_]")


class _UndecidableError(Exception):
    """Only the full parser can interpret the remaining input."""


def run_preflight(command: str, arguments: list[str], suggested_options: Sequence[str] = ()) -> None:
    """Call :func:`check_arguments`, unless a registry is imported: the caller may have added names to it."""
    if sys.modules.keys().isdisjoint(REGISTRY_MODULES):
        check_arguments(command, arguments, suggested_options)


def check_arguments(command: str, arguments: list[str], suggested_options: Sequence[str] = ()) -> None:
    """Check the names of options, methods, metrics and perturbations, in the arguments and in their config files.

    Args:
        command: ``train``, ``evaluate`` or ``inspect``.
        arguments: The command-line arguments after ``command``.
        suggested_options: Options that the caller has consumed, to suggest for a mistyped option.

    Raises:
        ShapevalError: If a name is certainly invalid. The message suggests the closest valid names.
    """
    options, positionals = split_arguments(resolve_configs(command, arguments))
    if positionals or any(_is_print_flag(option) for option, _ in options):
        return
    checker = _ArgumentChecker(suggested_options)
    with suppress(_UndecidableError):
        for option, value in options:
            checker.apply_argument(option, value)
        checker.check_specs()


class _ArgumentChecker:
    """Apply options in the parser's order, and track the values on which the valid names depend."""

    def __init__(self, suggested_options: Sequence[str]) -> None:
        self.suggested_options = [*suggested_options, *COMMAND_OPTIONS]
        self.specs: dict[str, list[Any]] = {"--methods": [], "--metrics": []}
        self.data_class: str | None = None
        self.imports_plugin = False

    def apply_argument(self, option: str, text: str | None) -> None:
        option = self._resolve_option("--config" if option == "-c" else option)
        if text is None:
            raise _UndecidableError
        if option != "--config":
            is_spec = option.removesuffix("+") in self.specs
            self._apply_value(option, _load_yaml(text) if is_spec else text)
            return
        config = _load_yaml(Path(text).read_bytes()) if Path(text).is_file() else None
        if not isinstance(config, dict) or "config" in config:
            raise _UndecidableError
        for key, value in _flatten_config(config):
            self._apply_value(self._resolve_option(f"--{key}"), value)

    def check_specs(self) -> None:
        if self.imports_plugin:  # Importing the user's module can register names.
            return
        for spec in self.specs["--methods"]:
            _check_spec("method", spec, METHOD_OPTIONS)
        for spec in self.specs["--metrics"]:
            _check_spec("metric", spec, METRIC_OPTIONS)

    def _resolve_option(self, option: str) -> str:
        """Expand an abbreviated option as argparse does, or reject it."""
        if not option.startswith("--") or ":" in option:
            raise _UndecidableError
        parents = [parent for parent in COMMAND_OPTIONS if option.startswith(f"{parent}.")]
        if option in PARSER_OPTIONS or parents not in ([], ["--model"]):
            return option
        completions = [candidate for candidate in PARSER_OPTIONS if candidate.startswith(option)]
        if len(completions) == 1:
            return completions[0]
        mistyped_part = option if parents else option.partition(".")[0]
        raise make_unknown_name_error("option", mistyped_part, self.suggested_options)

    def _apply_value(self, option: str, value: Any) -> None:
        group, _, key = option.removesuffix("+").partition(".")
        if group in self.specs:
            if key:
                raise _UndecidableError
            previous_specs = self.specs[group] if option.endswith("+") else []
            self.specs[group] = previous_specs + (value if isinstance(value, list) else [value])
        elif group == "--trainer":
            self.imports_plugin |= CLASS_PATH_PATTERN.search(str(value)) is not None
        elif group == "--data" and key in ("", "class_path"):
            self.data_class = str(value).removeprefix("shapeval.data.")
            self.imports_plugin |= self.data_class not in DATA_OPTIONS
        elif group == "--data" and self.data_class in DATA_OPTIONS:
            name = key.removeprefix("init_args.").partition(".")[0]
            valid_names = DATA_OPTIONS[self.data_class]
            if name not in (*valid_names, "init_args", "dict_kwargs"):
                raise make_unknown_name_error(f"--data {self.data_class} option", name, valid_names)


def _is_print_flag(option: str) -> bool:
    """Return whether ``option`` may make the parser print and exit before it validates the other options."""
    is_abbreviation = any(flag.startswith(option) for flag in (*HELP_FLAGS, "--print_config"))
    return is_abbreviation or option.startswith("--print_") or option.endswith(".help")


def _load_yaml(text: str | bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise _UndecidableError from error


def _flatten_config(config: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values by dotted key, with each ``class_path`` before the arguments of its class."""
    for name in sorted(config, key=lambda name: not str(name).endswith("class_path")):
        key = f"{prefix}{name}"
        value = config[name]
        if isinstance(value, dict) and key in ("model", "data", "data.init_args"):
            yield from _flatten_config(value, f"{key}.")
        elif value not in (None, {}) or key in ("methods", "metrics"):  # The parser ignores some empty keys.
            yield key, value


def _check_spec(kind: str, spec: Any, options_by_name: dict[str, list[str]]) -> None:
    """Check the name and the option names of a method, metric or perturbation."""
    entry = spec if isinstance(spec, dict) else {"name": spec}
    name = entry.get("name")
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise _UndecidableError  # Importing a class path can register the names of later specs.
    if kind == "method" and name.startswith("captum-"):
        return  # Its options are those of captum's class.
    if kind == "method" and name.startswith("shap-"):
        perturbation_options = _get_options("perturbation", name.removeprefix("shap-"), PERTURBATION_OPTIONS)
        valid_options = PARTITION_SHAP_OPTIONS + perturbation_options
    else:
        valid_options = _get_options(kind, name, options_by_name)
    init_args = entry.get("init_args")
    options = init_args | entry if isinstance(init_args, dict) else entry
    for option, value in options.items():
        if option not in (*valid_options, "name", "label", "init_args"):
            raise make_unknown_name_error(f"{name} option", str(option), [*valid_options, "label"])
        if option in PERTURBATION_SPEC_KEYS:
            for perturbation in value if isinstance(value, list) else [value]:
                _check_spec("perturbation", perturbation, PERTURBATION_OPTIONS)


def _get_options(kind: str, name: str, options_by_name: dict[str, list[str]]) -> list[str]:
    table_key = re.sub(r"-\d+$", "-K", name)  # blur-15 is listed as blur-K.
    if table_key not in options_by_name:
        shap_names = [f"shap-{perturbation}" for perturbation in PERTURBATION_OPTIONS] if kind == "method" else []
        raise make_unknown_name_error(kind, name, [*shap_names, *options_by_name])
    return options_by_name[table_key]
