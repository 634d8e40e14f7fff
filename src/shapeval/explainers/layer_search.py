"""The search for a CAM's layer. Names and shapes give the candidates, and their gradients decide between them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import ceil, log
from typing import Any

import torch
from torch import Tensor, nn

from shapeval.classifier import Network
from shapeval.classifier.contract import translate_model_errors
from shapeval.classifier.function_modes import GradientEnforcer
from shapeval.classifier.network import is_quantized, make_probe_input
from shapeval.errors import ShapevalError, make_unknown_name_error
from shapeval.explainers.architecture_cache import memoize_by_architecture
from shapeval.explainers.backprop import replace_inference_tensors
from shapeval.explainers.feature_extraction import FeatureLayer, Layout, get_output_tensor, replace_output_tensor
from shapeval.seeding import create_generator

# A transformer block's first norm, in timm, torchvision and Hugging Face. After the last of these the tokens are
# mixed once more, and then the head may read only the class token.
BEFORE_ATTENTION = re.compile(r"(.*\.)?(norm1|ln_1|layernorm_before|layer_norm1)")
INSIDE_ATTENTION = re.compile(r".*(attn|attention)[^.]*\..*")
MAX_PREFIX_TOKEN_COUNT = 9  # A class token and eight registers.
MAX_BYPASS = 0.3
"""The largest part of the input gradient that may bypass the layer, relative to the whole gradient."""
MIN_LOCALITY = 1.15
"""How much more than by chance the cells of a quadrant must depend on the image's same quadrant."""
MAX_ASPECT_ERROR = 0.4
"""The largest absolute log ratio between the aspect ratios of a channels-last grid and of the image."""
MAX_CANDIDATE_COUNT = 24


def find_feature_layer(network: Network, image: Tensor, layer_name: str | None) -> FeatureLayer:
    """Verify the layer ``layer_name`` or, for None, find the last feature map. It runs once per architecture.

    Raises:
        ShapevalError: If no such layer both follows the image's positions and carries the scores.
    """

    def search_layer() -> FeatureLayer:
        _require_hookable_layer(network.model, layer_name)
        differentiable_network = replace_inference_tensors(network)
        try:  # Noise gives the same layer for every image, but it may activate nothing.
            return _LayerSearch(differentiable_network, make_probe_input(image)).find_layer(layer_name)
        except ShapevalError:
            return _LayerSearch(differentiable_network, image).find_layer(layer_name)

    return memoize_by_architecture(network, image, layer_name, search_layer)


def _require_hookable_layer(model: object, layer_name: str | None) -> None:
    if not isinstance(model, nn.Module):
        raise ShapevalError("A CAM needs a model's layers, not a function: pass shapeval.Classifier(module, ...).")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise ShapevalError("A CAM hooks one of the model's layers, which TorchScript does not allow.")
    if is_quantized(model):
        raise ShapevalError("A CAM needs gradients, but the model is quantised. The shap-* methods need none.")
    names = [name for name, _ in model.named_modules() if name]
    if layer_name is not None and layer_name not in names:
        raise make_unknown_name_error("layer", layer_name, names)


@dataclass
class _Call:
    """One call of a layer with a 3-D or 4-D output, and the gradients of the scores by its input and output."""

    name: str
    call_index: int
    module: nn.Module
    inputs: Any
    output: Tensor
    gradient: Tensor | None = None

    @property
    def is_block_norm(self) -> bool:
        return self.output.ndim == 3 and BEFORE_ATTENTION.fullmatch(self.name) is not None


class _LayerSearch:
    """One recorded forward pass on ``image``, with tests of its layers' outputs."""

    def __init__(self, network: Network, image: Tensor) -> None:
        self.image = image[None].clone().requires_grad_()
        self.calls: list[_Call] = []
        self._call_counts: Counter[str] = Counter()
        self._generator = create_generator(0)
        model: Any = network.model
        with ExitStack() as hooks, torch.enable_grad(), GradientEnforcer(), translate_model_errors(self.image):
            for name, module in islice(model.named_modules(), 1, None):
                hooks.enter_context(module.register_forward_hook(partial(self._record_call, name)))
            logits = network(self.image)
        self.score = (logits * self._draw_weights(logits)).sum()
        self.calls = [call for call in self.calls if call.output.requires_grad and self.score.requires_grad]
        self.image_gradient: Tensor | None = None
        if self.calls:
            self.image_gradient, *gradients = self._differentiate(
                self.score, [self.image, *(c.output for c in self.calls)]
            )
            for call, gradient in zip(self.calls, gradients, strict=True):
                call.gradient = gradient

    def find_layer(self, layer_name: str | None) -> FeatureLayer:
        """Return the named layer, or else the conventional one or the last one that passes all tests."""
        if layer_name is not None:
            return self._verify_named_layer(layer_name)
        calls = [call for call in self.calls if not INSIDE_ATTENTION.fullmatch(call.name) and self._list_layouts(call)]
        by_convention = [call for call in calls if call.output.ndim == 4 or call.is_block_norm][-1:]
        candidates = (call for call in [*by_convention, *reversed(calls)] if self._reaches_scores(call))
        for call in islice(candidates, MAX_CANDIDATE_COUNT):
            if self._is_late(call) and self._carries_scores(call):
                layer = self._match_layout(call)
                if layer is not None:
                    is_conventional = layer.is_conventional and any(call is other for other in by_convention)
                    is_conventional &= not call.name.endswith("layer_norm1")  # Format 1 took CLIP's patch embedding.
                    return replace(layer, is_conventional=is_conventional)
        raise ShapevalError(
            "A CAM needs a spatial feature map that carries the scores, but no late layer of this model gives one. "
            "To explain one branch or an earlier layer, name it with the option `layer`."
        )

    def _verify_named_layer(self, layer_name: str) -> FeatureLayer:
        calls = [call for call in reversed(self.calls) if call.name == layer_name and self._list_layouts(call)]
        if not calls:
            raise ShapevalError(f"layer='{layer_name}' gives no spatial feature map, and no grid of tokens.")
        live_calls = list(filter(self._reaches_scores, calls))
        if not live_calls:
            cells = "patch tokens" if calls[0].output.ndim == 3 else "output"
            raise ShapevalError(
                f"The scores do not depend on the {cells} of layer='{layer_name}', so its map would be zero. "
                "Set `layer` to one that feeds the scores: in a ViT, one before the last attention."
            )
        for call in live_calls:
            layer = self._match_layout(call)
            if layer is not None:
                return replace(layer, is_conventional=layer.is_conventional and call is calls[0])
        raise ShapevalError(
            f"The cells of layer='{layer_name}' do not follow the image's positions. Set another `layer`."
        )

    def _record_call(self, name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        call_index = self._call_counts[name]
        self._call_counts[name] += 1
        tensor = get_output_tensor(output)
        if not isinstance(tensor, Tensor) or tensor.ndim not in (3, 4):
            return None
        self.calls.append(_Call(name, call_index, module, inputs[0] if inputs else None, tensor))
        return replace_output_tensor(output, tensor.clone())  # What follows may work in place.

    def _list_layouts(self, call: _Call) -> list[Layout]:
        """List the layouts that the output's shape allows, the most plausible first."""
        height, width = self.image.shape[2:]
        shape = call.output.shape
        layouts = []
        if len(shape) == 4:
            layouts.append(Layout((0, 1, 2, 3), (shape[2], shape[3])))
            channels_last = Layout((0, 3, 1, 2), (shape[1], shape[2]))
            if self._compute_aspect_error(channels_last) <= MAX_ASPECT_ERROR:
                layouts.append(channels_last)
        else:
            grids = dict.fromkeys((ceil(height / size), ceil(width / size)) for size in range(1, max(height, width)))
            grids |= dict.fromkeys((height // size, width // size) for size in range(1, min(height, width) + 1))
            for order in (0, 2, 1), (1, 2, 0), (0, 1, 2):
                prefix_counts = {grid: shape[order[2]] - grid[0] * grid[1] for grid in grids}
                layouts += [
                    Layout(order, grid, prefix_count)
                    for grid, prefix_count in sorted(prefix_counts.items(), key=lambda item: item[1])
                    if 0 <= prefix_count <= MAX_PREFIX_TOKEN_COUNT
                ]
        layouts = [
            layout
            for layout in layouts
            if shape[layout.permutation[0]] == 1
            and (layout.grid[0] > 1 or height == 1)
            and (layout.grid[1] > 1 or width == 1)
        ]
        return sorted(layouts, key=self._compute_aspect_error)

    def _compute_aspect_error(self, layout: Layout) -> float:
        height, width = self.image.shape[2:]
        return round(abs(log(layout.grid[0] * width / (layout.grid[1] * height))), 1)

    def _reaches_scores(self, call: _Call) -> bool:
        return call.gradient is not None and bool(self._list_layouts(call)[0].to_feature_map(call.gradient).any())

    def _is_late(self, call: _Call) -> bool:
        """Return whether at most half of the weighted spatial layers follow the call, unlike for a stem."""
        position = next(index for index, other in enumerate(self.calls) if other is call)
        is_weighted = [
            isinstance(other.module, nn.Conv2d | nn.Linear) and other.gradient is not None for other in self.calls
        ]
        return call.is_block_norm or 2 * sum(is_weighted[position + 1 :]) <= sum(is_weighted)

    def _carries_scores(self, call: _Call) -> bool:
        """Return whether the scores depend on the image through this call, and not through a parallel branch."""
        if self.image_gradient is None or not self.image_gradient.any():
            return False
        tensor = call.inputs if call.is_block_norm else call.output  # A block's shortcut bypasses its norm.
        gradient = self._differentiate(self.score, [tensor])[0] if call.is_block_norm else call.gradient
        through_call = self._differentiate(tensor, [self.image], gradient)[0]
        return (
            through_call is not None
            and (through_call - self.image_gradient).norm() <= MAX_BYPASS * self.image_gradient.norm()
        )

    def _match_layout(self, call: _Call) -> FeatureLayer | None:
        for index, layout in enumerate(self._list_layouts(call)):
            features = layout.to_feature_map(call.output)
            if self._follows_positions(features):
                is_signed = bool(call.output.min() < 0)
                return FeatureLayer(call.name, call.call_index, layout, features.shape[1], is_signed, index == 0)
        return None

    def _follows_positions(self, features: Tensor) -> bool:
        """Return whether each quadrant of the image affects the same quadrant of the map more than the others."""
        energies = []
        for cells in _split_quadrants(features):
            gradient = self._differentiate(cells, [self.image], self._draw_weights(cells))[0]
            if gradient is None:
                return False
            energies.append(torch.stack([part.double().square().sum() for part in _split_quadrants(gradient)]))
        shares = torch.stack(energies)
        shares = shares / shares.sum(1, keepdim=True).clamp(min=1e-300)
        is_used = shares.sum(1) > 0
        shares = shares / shares.sum(0).clamp(min=1e-300)
        is_diagonal = (shares.argmax(0) == torch.arange(len(shares), device=shares.device))[is_used].all()
        return bool(is_diagonal and shares.diagonal()[is_used].mean() * len(shares) >= MIN_LOCALITY)

    def _draw_weights(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator).to(like)

    @staticmethod
    def _differentiate(output: Tensor, inputs: list[Tensor], weights: Tensor | None = None) -> tuple[Any, ...]:
        return torch.autograd.grad(output, inputs, weights, retain_graph=True, allow_unused=True)


def _split_quadrants(tensor: Tensor) -> Iterator[Tensor]:
    return (quadrant for half in tensor.chunk(2, dim=2) for quadrant in half.chunk(2, dim=3))
