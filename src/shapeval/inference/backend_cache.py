"""The backends of a model, kept between calls for as long as the model exists and is unchanged."""

import copy
import logging
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shapeval.classifier import Network
from shapeval.classifier.network import make_probe_input
from shapeval.errors import ShapevalError
from shapeval.inference.backends import EAGER, Backend, BackendBuilder, Purpose
from shapeval.inference.precision import ComputePrecision

IMAGE_PIXELS = 224 * 224
MIN_PIXELS_TO_OPTIMIZE = 64 * IMAGE_PIXELS
"""The float32 work that repays copying and folding a model."""
MIN_PIXELS_TO_EXPORT = 600 * IMAGE_PIXELS
"""The work that repays an ONNX export. The export time and the gain per image both grow with the model's depth."""

logger = logging.getLogger(__name__)


@dataclass
class _ModelState:
    """What is known about one model for one image shape and device."""

    input_key: Hashable
    fingerprint: Any = None
    backends: dict[Hashable, Backend] = field(default_factory=dict)
    precision_errors: dict[Hashable, float] = field(default_factory=dict)
    evaluation_counts: Counter[Hashable] = field(default_factory=Counter)


_STATES: WeakKeyDictionary[Network, _ModelState] = WeakKeyDictionary()


class BackendCache:
    """Give access to the backends of ``network`` during one job, in which the model must not change."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._validated_state: _ModelState | None = None

    def get_backend(
        self, image: Tensor, precision: ComputePrecision, purpose: Purpose, batch_size: int, evaluation_count: int
    ) -> Backend:
        """Return the fastest backend that ``evaluation_count`` more evaluations, added to earlier ones, repay.

        Raises:
            ShapevalError: If ``precision`` is reduced and the model cannot run in it.
        """
        is_float32 = precision in ("fp32", "tf32")
        eager = Backend(EAGER, precision, self.network, self.network)
        if not isinstance(self.network.model, nn.Module):
            if not is_float32:
                raise ShapevalError(
                    f"precision='{precision}' needs an nn.Module: pass shapeval.Classifier(module, ...)."
                )
            return eager
        counts = self._get_state(image).evaluation_counts
        counts[precision, purpose] += evaluation_count
        pixel_count = counts[precision, purpose] * image.shape[1:].numel()
        has_half_weights = self.network.contract.input_dtype.itemsize < 4  # They run as a float32 copy.
        if is_float32 and pixel_count < MIN_PIXELS_TO_OPTIMIZE and not has_half_weights:
            return eager
        use_onnx = image.is_cpu and is_float32 and purpose == "scores" and pixel_count >= MIN_PIXELS_TO_EXPORT
        backends = self._get_validated_state(image).backends
        key = precision, purpose, batch_size, use_onnx
        if key not in backends:
            backends.pop((precision, purpose, batch_size, False), None)  # Each holds a copy of the weights.
            # A reference from a cached backend to this very object would keep its own weak key alive.
            backend = BackendBuilder(copy.copy(self.network), image, precision, batch_size).build(purpose, use_onnx)
            if backend.fallback_reason:
                logger.warning("Using the slower backend '%s': %s.", backend.name, backend.fallback_reason)
            backends[key] = backend
        return backends[key]

    def get_precision_errors(self, image: Tensor) -> dict[Hashable, float]:
        """Return the mutable table of measured precision errors for images like ``image``."""
        return self._get_validated_state(image).precision_errors

    def release_backends(self) -> None:
        """Free the weights and CUDA graphs of all backends."""
        if self.network in _STATES:
            _STATES[self.network].backends.clear()

    def _get_state(self, image: Tensor) -> _ModelState:
        input_key = image.shape, image.device
        if self.network not in _STATES or _STATES[self.network].input_key != input_key:
            _STATES[self.network] = _ModelState(input_key)
        return _STATES[self.network]

    def _get_validated_state(self, image: Tensor) -> _ModelState:
        state = self._get_state(image)
        if state is not self._validated_state:
            fingerprint = compute_model_fingerprint(self.network, image)
            if fingerprint != state.fingerprint:
                state.fingerprint = fingerprint
                state.backends.clear()
                state.precision_errors.clear()
            self._validated_state = state
        return state


@torch.no_grad()
def compute_model_fingerprint(network: Network, image: Tensor) -> list[float]:
    """Return values that change when the model does.

    The sum of each weight tensor shows writes, also through ``.data``. The logits for a fixed noise image show
    changed layers, attributes and hooks.
    """
    tensors = chain(network.parameters(), network.buffers())
    sums = [
        tensor.sum(dtype=torch.float32)
        for tensor in tensors
        if tensor.is_floating_point() and tensor.device == image.device
    ]
    logits = network(make_probe_input(image[None])).flatten()
    return torch.cat([logits, torch.stack(sums)] if sums else [logits]).tolist()
