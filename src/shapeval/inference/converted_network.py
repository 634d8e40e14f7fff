"""A copy of a network in another dtype and memory format."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from shapeval.classifier.network import Network, list_weighted_layers

BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class ConvertedNetwork(Network):
    """Convert ``model`` in place, and run it with the normalisation and output format of ``original``.

    The head and batch norm statistics stay in float32: rounded logits would lose the differences that maps are made of.

    Args:
        original: The user's network.
        model: A copy of its model.
        example_image: An image ``(C, H, W)`` on the model's device.
        dtype: The dtype of the backbone.
        memory_format: The layout of inputs and convolution weights.
        autocast: Whether to run under autocast, for models that create float32 tensors of their own.
    """

    def __init__(
        self,
        original: Network,
        model: nn.Module,
        example_image: Tensor,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        autocast: bool = False,
    ) -> None:
        super().__init__(model, [0.0], [1.0], original.binary)
        self.contract = replace(original.contract, input_dtype=torch.float32)
        self.dtype = dtype
        self.memory_format = memory_format
        self.autocast = autocast
        self.scale = 1 / original.std.to(example_image)
        self.shift = -original.mean.to(example_image) * self.scale
        model.float().requires_grad_(False)
        if dtype != torch.float32:
            _convert_backbone(model, dtype)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=memory_format)

    def normalize(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.shift, images, self.scale).to(self.dtype, memory_format=self.memory_format)

    def normalize_into(self, images: Tensor, inputs: Tensor) -> None:
        """Normalise, cast and transpose ``images`` into the buffer ``inputs`` with one kernel."""
        torch.addcmul(self.shift, images, self.scale, out=inputs)

    def run_model(self, inputs: Tensor) -> Tensor:
        if not self.autocast:
            return super().run_model(inputs).float()
        with torch.autocast(inputs.device.type, self.dtype, cache_enabled=False):
            return super().run_model(inputs).float()


def _convert_backbone(model: nn.Module, dtype: torch.dtype) -> None:
    heads = [layer for _, layer in list_weighted_layers(model)[-1:]]
    for layer in model.modules():
        if layer not in heads and not isinstance(layer, BATCH_NORM_TYPES):
            for tensor in [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]:
                if tensor.is_floating_point():
                    tensor.data = tensor.data.to(dtype)
    for head in heads:
        head.forward = partial(_run_in_float32, head.forward)  # type: ignore[method-assign]


def _run_in_float32(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return forward(features.float())
