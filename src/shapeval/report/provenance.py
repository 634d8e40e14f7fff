"""What made a run: its model, data, options and command, without private paths."""

import shlex
from typing import Any

import yaml

from shapeval.report.sentences import describe_inference
from shapeval.storage import Run, file_names
from shapeval.text import redact_config, strip_absolute_paths

OMITTED_OPTIONS = ("model", "data", "trainer", "patience", "out", "pictures", "format", "save_values", "wandb")
"""The top-level options that the command takes apart, or that the results do not depend on."""


def describe_provenance(run: Run) -> dict[str, Any]:
    """Collect what made ``run``.

    Returns:
        The ``sections`` of name and value pairs, and the options of the ``methods`` and ``metrics`` by label. The
        ``command`` and the ``config`` text are None if the run has no readable ``config.yaml``. The
        ``earlier_labels`` are the methods and metrics that this command omits.
    """
    manifest = run.manifest
    identity = redact_config(manifest.identity or {})
    config = _read_config(run)
    data_config = (config or {}).get("data", {})
    is_training = manifest.training is not None or bool((config or {}).get("freeze_classifier"))
    sections = {
        "Model": {
            "name": identity.get("model"),
            "weights file": (config or {}).get("model", {}).get("weights"),
            "weights hash": identity.get("weights"),
            "input": identity.get("size"),
            **{key: identity.get(key) for key in ("mean", "std", "head")},
        },
        "Data": {
            **identity.get("data", {}),
            "class": data_config.get("class_path"),
            **{key: value for key, value in data_config.get("init_args", {}).items() if key != "files"},
            "hash of the file names": manifest.listing,
        },
        "Evaluation": {
            **{key: identity.get(key) for key in ("target", "output", "seed")},
            "until_decided": manifest.requested.until_decided,
            "margin": manifest.requested.margin,
            "inference": strip_absolute_paths(describe_inference(manifest)) or None,
        },
        "Training": redact_config(manifest.training or {}),
        "Versions": manifest.versions,
    }
    return {
        "sections": {title: _format_values(values) for title, values in sections.items() if _format_values(values)},
        "methods": {label: _format_value(redact_config(entry.options)) for label, entry in manifest.methods.items()},
        "metrics": {label: _format_metric(entry.options) for label, entry in manifest.metrics.items()},
        "command": config and format_command(config, is_training),
        "earlier_labels": [
            *(label for label in manifest.methods if label not in manifest.requested.methods),
            *(label for label in manifest.metrics if label not in manifest.requested.metrics),
        ],
        "config": config and yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
    }


def format_command(config: dict[str, Any], is_training: bool) -> str:
    """Format a shell command with the options of ``config`` that determine the results, one per line."""
    data = config.get("data", {})
    options = {
        **{f"model.{key}": value for key, value in config.get("model", {}).items() if is_training or "lr" not in key},
        "data": data.get("class_path"),
        **{f"data.{key}": value for key, value in data.get("init_args", {}).items()},
        **{key: value for key, value in config.items() if key not in OMITTED_OPTIONS},
    }
    if is_training:
        options["patience"] = config.get("patience")
        options["trainer.max_epochs"] = config.get("trainer", {}).get("max_epochs")
    arguments = [f"--{name} {shlex.quote(value)}" for name, value in _format_values(options).items()]
    return " \\\n  ".join([f"shapeval {'train' if is_training else 'evaluate'}", *arguments])


def _read_config(run: Run) -> dict[str, Any] | None:
    try:
        config = yaml.safe_load((run.path / file_names.CONFIG_FILE).read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    is_valid = isinstance(config, dict) and all(isinstance(config.get(key), dict) for key in ("model", "data"))
    return redact_config(config) if is_valid else None


def _format_metric(options: dict[str, Any]) -> str:
    return _format_value(redact_config({key: value for key, value in options.items() if key != "scores"}))


def _format_values(values: dict[str, Any]) -> dict[str, str]:
    return {name: _format_value(value) for name, value in values.items() if value is not None}


def _format_value(value: Any) -> str:
    """Format ``value`` as the one line of YAML that the command line accepts."""
    if isinstance(value, str):
        return value
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, allow_unicode=True, width=float("inf"))
    return text.removesuffix("...\n").strip()
