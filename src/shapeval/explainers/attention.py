"""Access to the attention weights of a vision transformer, which fused kernels hide. No layer is modified."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shapeval.classifier.contract import translate_model_errors
from shapeval.classifier.function_modes import GradientEnforcer, get_function_name
from shapeval.errors import ShapevalError
from shapeval.explainers.architecture_cache import memoize_by_architecture
from shapeval.explainers.backprop import get_differentiable_backend, replace_inference_tensors
from shapeval.explainers.feature_extraction import Layout
from shapeval.explainers.layer_search import find_feature_layer
from shapeval.inference import Predictor

REQUIREMENT = "This method needs a vision transformer whose blocks all attend over one grid of patches"
BATCH_FIRST_TOKENS = (0, 2, 1)
UNSUPPORTED_MULTI_HEAD_ARGUMENTS = ("bias_k", "key_padding_mask", "attn_mask", "q_proj_weight")


class AttentionMode(TorchFunctionMode):
    """Compute each attention of a forward pass explicitly, and keep its ``weights``, ``(N, heads, tokens, tokens)``."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = get_function_name(func)
        if name == "scaled_dot_product_attention":
            return self._attend(*args, **kwargs)
        if name == "multi_head_attention_forward":
            arguments = inspect.signature(func).bind(*args, **kwargs).arguments
            with self:
                outputs = _run_multi_head_attention(**arguments)
            weights = self.weights[-1]
            return outputs, weights.mean(1) if arguments.get("average_attn_weights", True) else weights
        result = func(*args, **kwargs)
        return self.record_weights(result) if name == "softmax" and result.ndim == 4 else result

    def record_weights(self, weights: Tensor) -> Tensor:
        """Return the tensor that multiplies the attention's values."""
        self.weights.append(weights)
        return weights

    def run_forward(self, predictor: Predictor, images: Tensor) -> Tensor:
        """Return the logits of one batch under this mode, and count the evaluations."""
        forward = get_differentiable_backend(predictor, "layers").forward

        def run_under_mode(batch: Tensor) -> Tensor:
            with self:
                return forward(batch)

        return predictor.run_differentiable(images, run_under_mode)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal or enable_gqa:
            raise ShapevalError(f"{REQUIREMENT}, but this model's attention is causal or has grouped queries.")
        scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
        if attn_mask is not None:
            scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -torch.inf)
        return self.record_weights(scores.softmax(-1)) @ value


def _run_multi_head_attention(query: Tensor, key: Tensor, value: Tensor, num_heads: int, **options: Any) -> Tensor:
    """Compute ``nn.MultiheadAttention`` on ``(tokens, N, C)`` with functions that a mode can intercept."""
    has_extras = options["add_zero_attn"] or any(
        options.get(name) is not None for name in UNSUPPORTED_MULTI_HEAD_ARGUMENTS
    )
    if has_extras or query is not key or key is not value:
        raise ShapevalError(f"{REQUIREMENT}, but this model's nn.MultiheadAttention is not a plain self-attention.")
    projections = functional.linear(query.transpose(0, 1), options["in_proj_weight"], options["in_proj_bias"])
    heads = functional.scaled_dot_product_attention(
        *projections.unflatten(2, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
    )
    outputs = functional.linear(heads.transpose(1, 2).flatten(2), options["out_proj_weight"], options["out_proj_bias"])
    return outputs.transpose(0, 1)


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of a vision transformer.

    Attributes:
        layout: The grid of patches, and the number of tokens that precede them.
        readout: ``(tokens,)``, equal weights that sum to 1 on the prefix tokens that the head reads. If it reads none,
            they are on the patches that it reads.
    """

    layout: Layout
    readout: Tensor

    def to_grids(self, values: Tensor) -> Tensor:
        """Convert ``(N, T, tokens)`` to ``(N, T, h, w)``, without the prefix tokens."""
        return self.layout.to_feature_map(values.mT)


def get_token_layout(predictor: Predictor) -> TokenLayout:
    """Return the layout of the model's tokens, or raise a ShapevalError if it is not a plain vision transformer."""
    network = predictor.classifier.network
    if not isinstance(network.model, nn.Module) or isinstance(network.model, torch.jit.ScriptModule):
        raise ShapevalError(f"{REQUIREMENT}, but a function or an exported model hides its layers.")
    tokens = memoize_by_architecture(network, predictor.example_image, TokenLayout, partial(_probe_tokens, predictor))
    if isinstance(tokens, str):
        raise ShapevalError(f"{REQUIREMENT}, but {tokens}")
    return tokens


def is_vision_transformer(predictor: Predictor) -> bool:
    """Return whether the methods for vision transformers support the model."""
    try:
        get_token_layout(predictor)
    except ShapevalError:
        return False
    return True


def _probe_tokens(predictor: Predictor) -> TokenLayout | str:
    """Return the layout, or the reason why the model has none."""
    network = predictor.classifier.network
    image = predictor.example_image
    with torch.enable_grad(), GradientEnforcer(), translate_model_errors(image[None]), AttentionMode() as mode:
        logits = replace_inference_tensors(network)(image[None].clone().requires_grad_())
    if not mode.weights:
        return "this model has no attention of shape (batch, heads, tokens, tokens). gradcam suits a CNN."
    layout = find_feature_layer(network, image, None).layout
    token_count = layout.prefix_token_count + layout.grid[0] * layout.grid[1]
    shapes = {(len(weights), *weights.shape[2:]) for weights in mode.weights}
    if layout.permutation != BATCH_FIRST_TOKENS or shapes != {(1, token_count, token_count)}:
        return (
            "this model attends within windows, pools by attention, or does not hold its tokens as "
            "(batch, tokens, channels). gradcam supports such models."
        )
    live_weights = [weights for weights in mode.weights if weights.requires_grad]
    gradients = torch.autograd.grad(logits[0, logits.argmax()], live_weights, allow_unused=True) if live_weights else []
    if sum(gradient is not None for gradient in gradients) < len(mode.weights):
        return "this model also computes attention weights that its scores do not depend on."
    is_read = gradients[-1].abs().sum((0, 1, 3)) > 0
    if is_read[: layout.prefix_token_count].any():
        is_read[layout.prefix_token_count :] = False
    return TokenLayout(layout, is_read / is_read.sum())
