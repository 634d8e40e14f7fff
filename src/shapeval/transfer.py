"""Copies between the host and a device that do not block the thread that feeds the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapeval.errors import ShapevalError


def require_supported_device(device: str | torch.device) -> torch.device:
    """Return ``device`` as a ``torch.device``, or raise a ShapevalError unless it is the CPU or a CUDA device."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ShapevalError(
            f"device='{device}' is not supported: scores are computed in float64, which needs 'cpu' or 'cuda'."
        )
    return device


def upload_tensor(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy ``values`` to ``device`` through pinned memory. A copy from pageable memory would wait for the device."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_stack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack tensors of one shape, and copy them to ``device`` in one transfer."""
    first = tensors[0]
    if device.type == "cuda" and first.is_cpu:
        staging = torch.empty(len(tensors), *first.shape, dtype=first.dtype, pin_memory=True)
        return torch.stack(list(tensors), out=staging).to(device, non_blocking=True)
    return torch.stack(list(tensors)).to(device)


class Download:
    """A copy of a tensor to the host. It starts on construction, and waits for no work that is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        self._is_complete = False

    def get_result(self) -> Tensor:
        """Return the host tensor. The first call synchronises with the device."""
        if not self._is_complete:
            self.synchronize()
        return self._tensor

    def synchronize(self) -> None:
        """Block until the copy is complete."""
        if self._event is not None:
            self._event.synchronize()
        self._is_complete = True


def convert_to_tensor(values: Any) -> Tensor:
    """Detach a tensor, or convert an array or nested list. The copy removes negative strides."""
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
