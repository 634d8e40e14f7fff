"""The feature map of a CAM: how a layer's output is laid out over the image, and its capture in a forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layout:
    """How a tensor is laid out over the image.

    Attributes:
        permutation: The order of its dimensions as ``(N, K, h, w)`` or, for tokens, as ``(N, K, tokens)``.
        grid: The rows and columns of the map.
        prefix_token_count: For tokens, how many precede the patches.
    """

    permutation: tuple[int, ...]
    grid: tuple[int, int]
    prefix_token_count: int = 0

    def to_feature_map(self, tensor: Tensor) -> Tensor:
        """Return a view of the tensor, or of its gradient, as ``(N, K, h, w)``."""
        tensor = tensor.permute(self.permutation)
        return tensor if tensor.ndim == 4 else tensor[:, :, self.prefix_token_count :].unflatten(2, self.grid)


@dataclass(frozen=True)
class FeatureLayer:
    """One call of a layer whose output is a spatial feature map.

    Attributes:
        name: The layer's name in ``named_modules()``.
        call_index: Which of its calls in a forward pass gives the map.
        layout: The layout of its output.
        channel_count: The number of its channels.
        is_signed: Whether the features take negative values.
        is_conventional: Whether names and shapes alone select it. Maps of format 1 are valid only for such a layer.
    """

    name: str
    call_index: int
    layout: Layout
    channel_count: int
    is_signed: bool = False
    is_conventional: bool = True


@contextmanager
def capture_features(model: Any, layer: FeatureLayer, before_in_place_ops: bool) -> Iterator[list[Tensor]]:
    """Capture the output of ``layer`` in one forward pass. Autograd records only what follows it.

    Yields:
        A list that holds the output after the pass. Unless ``before_in_place_ops``, in-place operations modify it.
    """
    captured: list[Tensor] = []
    call_indices = count()

    def capture_output(module: nn.Module, inputs: Any, output: Any) -> Any:
        if next(call_indices) != layer.call_index:
            return None
        torch.set_grad_enabled(True)
        with torch.inference_mode(False):
            features = get_output_tensor(output).detach().clone().requires_grad_()
            replacement = features.clone()
        captured.append(features if before_in_place_ops else replacement)
        return replace_output_tensor(output, replacement)

    with model.get_submodule(layer.name).register_forward_hook(capture_output), torch.no_grad():
        yield captured


def get_output_tensor(output: Any) -> Any:
    """Return a layer's output or, for a tuple as in Hugging Face's blocks, its first element."""
    return output[0] if type(output) is tuple and output else output


def replace_output_tensor(output: Any, tensor: Tensor) -> Any:
    """Return a layer's output with ``tensor`` in place of :func:`get_output_tensor`."""
    return (tensor, *output[1:]) if type(output) is tuple else tensor
