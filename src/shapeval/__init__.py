"""Explain image classifiers, and find out which explanation to trust."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shapeval.api import explain as explain
    from shapeval.classifier import Classifier as Classifier
    from shapeval.errors import ShapevalError as ShapevalError
    from shapeval.explainers import Explainer as Explainer
    from shapeval.explanation import Explanation as Explanation
    from shapeval.explanation import compare as compare
    from shapeval.interop import shap_masker as shap_masker
    from shapeval.jobs.evaluate import evaluate as evaluate
    from shapeval.jobs.find_shortcuts import find_shortcuts as find_shortcuts
    from shapeval.loading import load as load
    from shapeval.perturbations import Perturbation as Perturbation
    from shapeval.results import load_run as load_run
    from shapeval.torchmetrics_adapter import MapMetric as MapMetric

# Each export is imported from its submodule on first access, so that the command line starts without torch.
_LAZY_IMPORTS = {
    "Classifier": "classifier",
    "Explainer": "explainers",
    "Explanation": "explanation",
    "MapMetric": "torchmetrics_adapter",
    "Perturbation": "perturbations",
    "ShapevalError": "errors",
    "compare": "explanation",
    "evaluate": "jobs.evaluate",
    "explain": "api",
    "find_shortcuts": "jobs.find_shortcuts",
    "load": "loading",
    "load_run": "results",
    "shap_masker": "interop",
}
__all__ = list(_LAZY_IMPORTS)


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'shapeval' has no attribute '{name}'")
    return getattr(import_module(f"shapeval.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])
