"""``captum-<ClassName>``: captum's attribution classes, with the arguments that they need filled in."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn.functional import interpolate

from shapeval.classifier import Network
from shapeval.errors import ShapevalError, make_unknown_name_error, summarize_error
from shapeval.explainers.architecture_cache import run_trial
from shapeval.explainers.backprop import copy_with_shared_weights
from shapeval.explainers.base import BACKWARD_COST, BatchedExplainer
from shapeval.explainers.feature_extraction import FeatureLayer
from shapeval.explainers.layer_search import find_feature_layer
from shapeval.query import Query, stack_targets
from shapeval.seeding import seed_global_rng

RELU_CLASSES = ("GuidedBackprop", "Deconvolution", "GuidedGradCam")
"""Without ``nn.ReLU`` layers, these return the plain gradient."""
SINGLE_PASS_CLASSES = (
    *("Saliency", "InputXGradient", "DeepLift", "LRP", *RELU_CLASSES),
    *("LayerActivation", "LayerGradientXActivation", "LayerGradCam", "LayerDeepLift"),
)
"""These draw nothing at random and evaluate few images per sample, so their batches span samples."""
BACKGROUND_CLASSES = ("DeepLiftShap", "GradientShap", "LayerDeepLiftShap", "LayerGradientShap")
MULTI_PASS_CLASSES = (
    *("IntegratedGradients", "LayerIntegratedGradients", "LayerConductance", "InternalInfluence", *BACKGROUND_CLASSES),
    *("FeatureAblation", "Occlusion", "ShapleyValueSampling", "ShapleyValues", "Lime", "KernelShap"),
)
RESERVED_ARGUMENTS = ("self", "inputs", "target", "return_convergence_delta", "attribute_to_layer_input", "kwargs")
BACKGROUND_COUNT = 8
MAX_EXACT_SHAPLEY_GRID = 2
"""captum's ShapleyValues enumerates all permutations of the cells."""
DEEPLIFT_TOLERANCE = 0.01
"""The largest gap between a map's sum and the logit's change, relative to the sum of the map's magnitudes."""


class _CountedModel(nn.Module):
    """The model on normalised inputs, as captum's users call it. It counts a backward pass as well."""

    def __init__(self, network: Network, query: Query) -> None:
        super().__init__()
        self.network = network
        self.on_batch = query.predictor.add_evaluations
        self.cost = 0

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.network.run_model(inputs)
        self.cost += len(inputs)
        self.on_batch(len(inputs))
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.cost += BACKWARD_COST * len(gradient)


class CaptumMethod(BatchedExplainer):
    """A class of ``captum.attr`` on the logit and the normalised image. Its result is summed over the channels.

    Attributes:
        class_name: The name of the class.
        layer: For a layer method, a name from ``named_modules()``. The default is that of a CAM.
        grid: For a method that removes features, the number of cells along each side.
        arguments: Further arguments of the class's ``attribute``.
    """

    cache_name = "Captum"
    backend_purpose = None

    class_name: str
    layer: str | None = Field(None, coerce_numbers_to_str=True)
    grid: int = Field(7, ge=1, le=64)
    arguments: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_name(cls, name: str, **options: Any) -> Self:
        """Create the method ``captum-<ClassName>``. Options other than ``layer`` and ``grid`` go to captum."""
        fields = {key: options.pop(key) for key in ("layer", "grid") if key in options}
        return cls(class_name=name.removeprefix("captum-"), arguments=options, **fields)

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        class_names = SINGLE_PASS_CLASSES + MULTI_PASS_CLASSES
        if self.class_name not in class_names:
            error = make_unknown_name_error("captum class", self.class_name, class_names)
            raise ValueError(f"{error} Pass a function to use any other class, such as one that needs a neuron.")
        valid_names = [name for name in self._get_parameter_names() if name not in RESERVED_ARGUMENTS]
        for name, value in self.arguments.items():
            if name not in valid_names:
                raise ValueError(str(make_unknown_name_error(f"{self.class_name} argument", name, valid_names)))
            if not isinstance(value, int | float | str | list | tuple):
                raise ValueError(f"{name} must be a number, a string or a list. For other values, pass a function.")
        if self.layer is not None and not self._takes_layer():
            raise ValueError(f"{self.class_name} takes no layer, but got layer='{self.layer}'.")
        if self.class_name == "ShapleyValues" and self.grid > MAX_EXACT_SHAPLEY_GRID:
            raise ValueError(f"ShapleyValues needs grid={MAX_EXACT_SHAPLEY_GRID}. Use ShapleyValueSampling for more.")
        return self

    def is_batched(self) -> bool:
        return super().is_batched() and self.class_name in SINGLE_PASS_CLASSES

    def check(self, query: Query) -> None:
        network = query.predictor.classifier.network
        if self.class_name in RELU_CLASSES and not any(type(layer) is nn.ReLU for layer in network.modules()):
            raise ShapevalError(f"{self.class_name} changes the gradient at nn.ReLU layers, but this model has none.")
        layer = self._find_layer(query)
        if layer is not None and "GradCam" in self.class_name and layer.layout.permutation != (0, 1, 2, 3):
            raise ShapevalError(f"{self.class_name} needs a layer of shape (N, C, h, w). Use gradcam on this model.")
        if self.is_batched():
            run_trial(self, query)

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        def process_batch(rows: slice) -> Tensor:
            batch = queries[rows]
            model = _CountedModel(self._get_network(batch[0]), batch[0])
            inputs = model.network.normalize(torch.stack([query.image for query in batch]))
            maps = [self._run_captum(model, batch[0], inputs, targets) for targets in stack_targets(batch).T]
            for query in batch:
                query.evaluation_count += model.cost // len(batch)
            return torch.stack(maps, dim=1).cpu()

        return [maps for batch in queries[0].predictor.map_batches(len(queries), process_batch) for maps in batch]

    def _run_captum(self, model: _CountedModel, query: Query, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return ``(N, H, W)`` for one target per image."""
        layer = self._find_layer(query)
        modules = [model] if layer is None else [model, model.network.get_submodule(f"model.{layer.name}")]
        arguments = self._build_arguments(model.network, query, targets)
        try:
            with warnings.catch_warnings(action="ignore"), seed_global_rng(self.derive_seed(query), inputs.device):
                values = self._get_class()(*modules).attribute(inputs.detach().requires_grad_(), **arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, AssertionError, AttributeError, ValueError) as error:
            raise ShapevalError(f"captum's {self.class_name} fails on this model: {summarize_error(error)}") from error
        if "return_convergence_delta" in arguments:
            values, gaps = values
            if gaps.abs().max() > DEEPLIFT_TOLERANCE * values.abs().flatten(1).sum(1).max():
                raise ShapevalError(
                    f"captum's {self.class_name} misses the change of the logit by {gaps.abs().max():.3g}: the model "
                    "has a nonlinearity for which it has no rule. Use deep-shap or integrated-gradients."
                )
        if layer is not None and self.class_name != "GuidedGradCam":
            values = layer.layout.to_feature_map(values)
        return interpolate(values.detach().float().sum(1, keepdim=True), inputs.shape[2:], mode="bilinear")[:, 0]

    def _build_arguments(self, network: Network, query: Query, targets: Tensor) -> dict[str, Any]:
        channel_count, height, width = query.image.shape
        cells = torch.arange(self.grid**2, device=targets.device).view(1, 1, self.grid, self.grid)
        cell_shape = channel_count, -(-height // self.grid), -(-width // self.grid)
        window = tuple(self.arguments.get("sliding_window_shapes", cell_shape))
        defaults = {
            "target": targets,
            "feature_mask": interpolate(cells.float(), (height, width), mode="nearest-exact").long(),
            "sliding_window_shapes": window,
            "strides": window,
            "perturbations_per_eval": query.predictor.get_batch_size(),
            "internal_batch_size": query.predictor.get_batch_size(differentiable=True),
        }
        if self.class_name in ("Lime", "KernelShap"):  # captum's default of 25 or 50 leaves the fit underdetermined.
            defaults["n_samples"] = 20 * self.grid**2
        if self.class_name in BACKGROUND_CLASSES:
            defaults["baselines"] = network.normalize(query.reference.backgrounds(query.image, BACKGROUND_COUNT))
        if "DeepLift" in self.class_name:
            defaults["return_convergence_delta"] = True
        parameter_names = self._get_parameter_names()
        arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in self.arguments.items()}
        return {name: value for name, value in defaults.items() if name in parameter_names} | arguments

    def _find_layer(self, query: Query) -> FeatureLayer | None:
        if not self._takes_layer():
            return None
        return find_feature_layer(query.predictor.classifier.network, query.predictor.example_image, self.layer)

    def _get_network(self, query: Query) -> Network:
        """Return a copy without in-place layers, because captum attaches hooks and attributes to the layers."""
        network = query.predictor.classifier.network

        def copy_network() -> Network:
            copied = copy_with_shared_weights(network)
            for layer in copied.modules():
                if getattr(layer, "inplace", False):
                    vars(layer)["inplace"] = False
            return copied

        if not isinstance(network.model, nn.Module):
            return network
        return query.predictor.memoize(CaptumMethod, copy_network)

    def _takes_layer(self) -> bool:
        return "layer" in inspect.signature(self._get_class()).parameters

    def _get_class(self) -> Any:
        import captum.attr

        return getattr(captum.attr, self.class_name)

    def _get_parameter_names(self) -> list[str]:
        return list(inspect.signature(self._get_class().attribute).parameters)
