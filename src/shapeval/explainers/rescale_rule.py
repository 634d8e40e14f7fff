"""Layers whose gradient is DeepLIFT's rescale multiplier. A maximum is expressed as ``a + relu(b - a)``."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_INPUT_DIFFERENCE = 1e-6
"""Below it, the quotient of differences is unstable and the derivative is used, as in shap."""
MAX_REDUCTION_DEPTH = 24


class _ReplaceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, outputs: Tensor, multipliers: Tensor) -> Tensor:
        ctx.save_for_backward(multipliers)
        return outputs.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * ctx.saved_tensors[0], None, None


class RescaledActivation(nn.Module):
    """One call of an elementwise ``function``.

    A pass without gradients records the background's values. In the next pass, the gradient is the difference of the
    outputs over that of the inputs.
    """

    def __init__(self, function: Callable[[Tensor], Tensor] = torch.relu) -> None:
        super().__init__()
        self.function = function
        self.references: list[Tensor] = []

    def forward(self, features: Tensor) -> Tensor:
        if not features.requires_grad:
            self.references = [features, self.function(features)]
            return self.references[1].clone()  # The model may modify it in place.
        reference_inputs, reference_outputs = self.references
        self.references = []
        inputs = features.detach().requires_grad_()
        outputs = self.function(inputs)
        derivatives = torch.autograd.grad(outputs, inputs, outputs.new_ones(()).expand_as(outputs))[0]
        outputs = outputs.detach()
        differences = features.detach() - reference_inputs
        quotients = reference_outputs.neg_().add_(outputs).div_(differences)
        multipliers = torch.where(differences.abs_() < MIN_INPUT_DIFFERENCE, derivatives, quotients, out=quotients)
        return _ReplaceGradient.apply(features, outputs, multipliers)


class RescaledMaximum(nn.Module):
    """The elementwise maximum of two tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.relu = RescaledActivation()

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + self.relu(second - first)


class RescaledAmax(nn.Module):
    """``amax`` as a pairwise reduction. Its levels are created before the size is known, and reduce 2 ** 24 values."""

    def __init__(self, dim: Any, keepdim: bool = False) -> None:
        super().__init__()
        self.dims = (dim,) if isinstance(dim, int) else tuple(dim)
        self.keepdim = keepdim
        self.levels = nn.ModuleList(RescaledMaximum() for _ in range(MAX_REDUCTION_DEPTH))

    def forward(self, features: Tensor) -> Tensor:
        dims = [dim % features.ndim for dim in self.dims]
        keepdim_shape = [1 if dim in dims else size for dim, size in enumerate(features.shape)]
        values = features.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
        for maximum in self.levels:
            pair_count = values.shape[-1] // 2
            if pair_count:
                first, second, rest = values.tensor_split([pair_count, 2 * pair_count], dim=-1)
                values = torch.cat([maximum(first, second), rest], -1)
        return values.reshape(keepdim_shape) if self.keepdim else values.squeeze(-1)


class RescaledMaxPool(nn.Module):
    """``max_pool2d`` as pairwise maxima: along the height of each window, and then along its width."""

    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False, **_: Any):
        super().__init__()
        pairs = [
            (size, size) if isinstance(size, int) else size for size in (kernel_size, stride or kernel_size, padding)
        ]
        self.axes = list(zip(*pairs, strict=True))
        self.ceil_mode = ceil_mode
        self.maxima = nn.ModuleList(RescaledMaximum() for size in pairs[0] for _ in range(size - 1))

    def forward(self, features: Tensor) -> Tensor:
        maxima = iter(self.maxima)
        for dim, (size, stride, padding) in zip((2, 3), self.axes, strict=True):
            length = features.shape[dim]
            line = torch.empty(1, length, device="cpu")
            window_count = functional.max_pool1d(line, size, stride, padding, ceil_mode=self.ceil_mode).shape[1]
            span = (window_count - 1) * stride + 1
            # Replicating the edge changes no maximum, and infinite padding would give NaN.
            edges = (padding, max(0, span + size - 1 - length - padding))
            if any(edges):
                features = functional.pad(features, (0, 0, *edges) if dim == 2 else (*edges, 0, 0), "replicate")
            taps = [features[(slice(None),) * dim + (slice(offset, offset + span, stride),)] for offset in range(size)]
            features = taps[0]
            for tap in taps[1:]:
                features = next(maxima)(features, tap)
        return features
