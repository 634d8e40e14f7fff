"""Hash the inputs of stored results that their options do not describe: users' code, and the reference set."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from shapeval.explainers import Explainer
from shapeval.fingerprint import compute_fingerprint, get_package_version
from shapeval.hashing import hash_json
from shapeval.metrics import Metric
from shapeval.options import Options, is_plugin

REFERENCE_FREE_CLASSES = {
    *("PartitionShap", "Lime", "KernelShap", "Occlusion", "CPDA", "StoredMaps", "Zero", "Random", "Centre"),
    *("ArrayMaps", "RISE", "HSIC", "LayerCAM", "ScoreCAM", "Rollout", "Chefer", "Libra"),
    *("Gradient", "GuidedBackprop", "SmoothGrad", "GradCAM", "GradCAMpp", "SmoothGradCAMpp", "EigenCAM"),
    *("MDP", "MedianDP", "Colour", "Gaussian", "Box", "Inpaint"),
    *("Residual", "PositiveResidual", "Pointing", "Mass", "RelevanceGain"),
}
"""The cache names of the built-in classes that never read the reference set. Any other class is assumed to."""


def hash_dependencies(component: Explainer | Metric, changed_reference_hash: str | None) -> str | None:
    """Return the addition to a component's storage key. It is None for a built-in one on the initial reference set.

    Args:
        component: A method or metric.
        changed_reference_hash: The hash of the reference set, if it differs from the run's initial one.
    """
    if _uses_plugin(component):
        return hash_json(compute_fingerprint(component), changed_reference_hash)
    if REFERENCE_FREE_CLASSES.issuperset(_list_class_names(component.describe())):
        return None
    return changed_reference_hash


def _uses_plugin(value: object) -> bool:
    if isinstance(value, Options):
        return value.uses_plugin()
    if isinstance(value, Metric):
        return is_plugin(type(value)) or any(map(_uses_plugin, vars(value).values()))
    return isinstance(value, list) and any(map(_uses_plugin, value))


def hash_model_code(model: object) -> str:
    """Hash a function, or the classes and the scalar and function attributes of the user-defined submodules."""
    if not isinstance(model, nn.Module):
        return compute_fingerprint(model)
    definitions = [
        (type(module), {name: value for name, value in vars(module).items() if _is_setting(name, value)})
        for module in model.modules()
        if get_package_version(type(module).__module__) is None
    ]
    return compute_fingerprint(definitions)


def _is_setting(name: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(_is_setting(name, element) for element in value)
    return name != "training" and not name.startswith("_") and isinstance(value, int | float | str | FunctionType)


def _list_class_names(description: dict[str, Any]) -> Iterator[str]:
    yield description.get("class", "")
    for value in description.values():
        if isinstance(value, dict):
            yield from _list_class_names(value)
