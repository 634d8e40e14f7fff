"""Attribution methods, under one interface."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shapeval.errors import make_unknown_name_error
from shapeval.explainers.base import Attribution, Explainer, compute_attributions
from shapeval.explainers.cams import EigenCAM, GradCAM, GradCAMpp, LayerCAM, ScoreCAM, SmoothGradCAMpp
from shapeval.explainers.captum_adapter import CaptumMethod
from shapeval.explainers.controls import Centre, Control, Random, Zero
from shapeval.explainers.cpda import CPDA
from shapeval.explainers.deep_shap import DeepShap
from shapeval.explainers.defaults import DefaultMethods
from shapeval.explainers.external import FunctionExplainer
from shapeval.explainers.gradient_shap import GradientShap
from shapeval.explainers.gradients import Gradient, GuidedBackprop, SmoothGrad
from shapeval.explainers.hsic import HSIC
from shapeval.explainers.integrated_gradients import IntegratedGradients
from shapeval.explainers.learned import CXPlain, FastShap
from shapeval.explainers.libra import Libra
from shapeval.explainers.mask_ascent import MaskAscent
from shapeval.explainers.occlusion import Occlusion
from shapeval.explainers.partition import PartitionShap
from shapeval.explainers.pda import PDA
from shapeval.explainers.rise import RISE
from shapeval.explainers.rollout import Chefer, Rollout
from shapeval.explainers.stored import StoredMaps
from shapeval.explainers.superpixels import KernelShap, Lime
from shapeval.options import instantiate_specs
from shapeval.perturbations import PERTURBATIONS

__all__ = ["EXPLAINERS", "Attribution", "Control", "Explainer", "compute_attributions", "get_explainers"]

EXPLAINERS: dict[str, Callable[..., Explainer]] = {
    "auto": DefaultMethods,
    "cpda": CPDA,
    "pda": PDA,
    "occlusion": Occlusion,
    "lime": Lime,
    "kernel-shap": KernelShap,
    "rise": RISE,
    "hsic": HSIC,
    "gradient-shap": GradientShap,
    "deep-shap": DeepShap,
    "gradient": Gradient,
    "guided-backprop": GuidedBackprop,
    "integrated-gradients": IntegratedGradients,
    "smoothgrad": SmoothGrad,
    "gradcam": GradCAM,
    "gradcam-pp": GradCAMpp,
    "smooth-gradcam-pp": SmoothGradCAMpp,
    "eigencam": EigenCAM,
    "layercam": LayerCAM,
    "scorecam": ScoreCAM,
    "rollout": Rollout,
    "chefer": Chefer,
    "libra": Libra,
    "mask-ascent": MaskAscent,
    "fastshap": FastShap,
    "cxplain": CXPlain,
    "maps": StoredMaps,
    "zero": Zero,
    "random": Random,
    "centre": Centre,
}


def _create_builtin(name: str, **options: Any) -> Explainer:
    if name.startswith("shap-"):
        shap_option_names = PartitionShap.model_fields.keys() - {"perturbation"}
        shap_options = {key: options.pop(key) for key in shap_option_names & options.keys()}
        return PartitionShap(perturbation={"name": name.removeprefix("shap-"), **options}, **shap_options)
    if name.startswith("captum-"):
        return CaptumMethod.from_name(name, **options)
    if name not in EXPLAINERS:
        raise make_unknown_name_error("method", name, [*(f"shap-{fill}" for fill in PERTURBATIONS), *EXPLAINERS])
    return EXPLAINERS[name](**options)


def _wrap_function(spec: Any) -> Any:
    """Convert a function, alone or as the ``name`` of a mapping, to a spec that is labelled with its name."""
    entry = spec if isinstance(spec, Mapping) else {"name": spec}
    function = entry.get("name")
    if not callable(function) or isinstance(function, type | Explainer):
        return spec
    label = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return {"label": label, **entry, "name": FunctionExplainer(function=function)}


def get_explainers(specs: Iterable[Any]) -> dict[str, Explainer]:
    """Return explainers by label, for names, mappings such as ``{name: cpda, patch: 40}``, instances or functions."""
    return instantiate_specs(map(_wrap_function, specs), Explainer, _create_builtin)  # type: ignore[type-abstract]
