"""LibraGrad's FullGrad+ (Mehri et al. 2024): gradients that are balanced so that the attributions sum to the logit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from shapeval.classifier.function_modes import get_function_name
from shapeval.errors import ShapevalError
from shapeval.explainers.architecture_cache import run_trial
from shapeval.explainers.attention import AttentionMode
from shapeval.explainers.rollout import TokenExplainer
from shapeval.query import Query, cache_logits, stack_targets

GATED_FUNCTIONS = ("relu", "gelu", "silu", "mish", "tanh", "normalize", "rms_norm")
"""Each is its input times a factor, which the backward pass holds constant."""
FACTOR_FUNCTIONS = ("sigmoid", "rsqrt")
"""The same factors, where a model computes them itself."""
GAP_TOLERANCE = 1e-3
"""The largest error of the sum of the terms, relative to the sum of their magnitudes."""


class BalancedGradientMode(AttentionMode):
    """Make a transformer affine in the backward pass, without changing its forward pass.

    The attention weights, the denominators of the norms and the gates of the activations are constants. A product of
    two branches that both depend on the image passes half of its gradient to each.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Then requires_grad tells whether a tensor depends on the image.
        args = _detach_parameters(args)
        kwargs = {key: _detach_parameters(value) for key, value in (kwargs or {}).items()}
        name = get_function_name(func)
        if not (args and _depends_on_image(args[0])):
            return super().__torch_function__(func, types, args, kwargs)
        inputs = args[0]
        if name in ("layer_norm", "rms_norm"):
            self.record_norm(inputs)
        if name == "layer_norm":
            return self._normalize_layer(*args, **kwargs)
        if name == "linear":
            return self._apply_linear(*args, **kwargs)
        if name in GATED_FUNCTIONS:
            constants = inputs.detach()
            return inputs * (func(constants.clone(), *args[1:], **kwargs) / constants).nan_to_num_(0.5)
        result = super().__torch_function__(func, types, args, kwargs)
        if name == "mul" and _depends_on_image(args[-1]) and len(args) == 2:
            result.register_hook(lambda gradient: gradient / 2)
        return result.detach() if name in FACTOR_FUNCTIONS and result.ndim > 2 else result

    def record_weights(self, weights: Tensor) -> Tensor:
        return super().record_weights(weights.detach())

    def record_norm(self, inputs: Tensor) -> None:
        """Observe the input of a norm, before its bias is recorded."""

    def record_bias(self, outputs: Tensor, bias: Tensor) -> None:
        """Observe ``outputs``, to whose last dimension ``bias`` has been added."""

    def _apply_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = functional.linear(inputs, weight, bias)
        if bias is not None:
            self.record_bias(outputs, bias)
        return outputs

    def _normalize_layer(
        self,
        inputs: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        dimensions = tuple(range(-len(normalized_shape), 0))
        centred = inputs - inputs.mean(dimensions, keepdim=True)
        factors = (centred.detach().float().square().mean(dimensions, keepdim=True) + eps).rsqrt().to(inputs.dtype)
        outputs = centred * (factors if weight is None else factors * weight)
        if bias is not None:
            outputs = outputs + bias
            self.record_bias(outputs, bias)
        return outputs


def _detach_parameters(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_detach_parameters, value))
    return value.detach() if isinstance(value, nn.Parameter) else value


def _depends_on_image(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class FullGradientMode(BalancedGradientMode):
    """Collect the terms of FullGrad+ in each backward pass, from the first block's input to the head.

    Attributes:
        block_inputs: The tokens ``(N, tokens, C)`` that enter the last norm before each attention.
        input_terms: For each block from the last, input times gradient as ``(N, tokens)``.
        bias_terms: Bias times gradient, as ``(N, tokens)`` for the layers that act on each token.
    """

    def __init__(self) -> None:
        super().__init__()
        self.block_inputs: list[Tensor] = []
        self.input_terms: list[Tensor] = []
        self.bias_terms: list[Tensor] = []
        self._bias_hooks: list[RemovableHandle] = []
        self._last_norm: tuple[Tensor, int] | None = None

    def record_norm(self, inputs: Tensor) -> None:
        if inputs.ndim == 3:
            self._last_norm = inputs, len(self._bias_hooks)

    def record_bias(self, outputs: Tensor, bias: Tensor) -> None:
        terms = self.bias_terms  # A hook that held the mode would keep the graph alive in a reference cycle.
        self._bias_hooks.append(outputs.register_hook(lambda gradient: terms.append((gradient * bias).sum(-1))))

    def record_weights(self, weights: Tensor) -> Tensor:
        if self._last_norm is None:
            raise ShapevalError("libra needs a LayerNorm or RMSNorm before each attention, but this model lacks one.")
        tokens, earlier_hook_count = self._last_norm
        if not self.block_inputs:
            for hook in self._bias_hooks[:earlier_hook_count]:  # These biases are part of the first block's input.
                hook.remove()
        self.block_inputs.append(tokens)
        terms, values = self.input_terms, tokens.detach()
        tokens.register_hook(lambda gradient: terms.append((gradient * values).sum(-1)))
        return super().record_weights(weights)

    def pop_token_values(self, logits: Tensor) -> Tensor:
        """Return ``(N, tokens)`` for the last backward pass, after checking that its terms sum to ``logits``."""
        terms = torch.cat([term.reshape(len(logits), -1) for term in (self.input_terms[-1], *self.bias_terms)], dim=1)
        totals = terms.sum(1)
        is_incomplete = (totals - logits).abs() > GAP_TOLERANCE * terms.abs().sum(1)
        if is_incomplete.any():
            row = is_incomplete.byte().argmax()
            raise ShapevalError(
                f"libra's terms sum to {totals[row]:.4g}, but the logit is {logits[row]:.4g}: "
                "the model has an operation that libra cannot balance. chefer needs only its attention."
            )
        shape = self.input_terms[0].shape
        values = torch.stack([term for term in self.input_terms + self.bias_terms if term.shape == shape]).sum(0)
        self.input_terms.clear()
        self.bias_terms.clear()
        return values


class Libra(TokenExplainer):
    """Per token, the sum over blocks of input times balanced gradient, plus the bias terms."""

    cache_name = "Libra"

    def check(self, query: Query) -> None:
        super().check(query)
        run_trial(self, query)

    def compute_token_values(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        predictor = queries[0].predictor
        mode = FullGradientMode()
        logits = mode.run_forward(predictor, images.requires_grad_())
        cache_logits(queries, logits)
        targets = stack_targets(queries)
        backward_passes = predictor.compute_gradients(logits, targets, mode.block_inputs[0], scale=1)
        columns = logits.detach().gather(1, targets).T
        return torch.stack(
            [mode.pop_token_values(column) for _, column in zip(backward_passes, columns, strict=True)], 1
        )
