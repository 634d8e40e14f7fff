"""Optimised copies of a network. Each optimisation is verified against the user's model, and skipped if it differs."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, fx, nn

from shapeval.classifier import Network
from shapeval.classifier.network import make_probe_input, pad_batch
from shapeval.errors import ShapevalError, summarize_error
from shapeval.inference.converted_network import ConvertedNetwork
from shapeval.inference.cuda_graph import CudaGraphRunner
from shapeval.inference.fusion import fold_batch_norm, fuse_convolution_relu
from shapeval.inference.onnx_runtime import OnnxRunner
from shapeval.inference.precision import DTYPES, ComputePrecision
from shapeval.inference.tracing import trace_model

Forward = Callable[[Tensor], Tensor]
F = TypeVar("F", bound=Forward)
Purpose = Literal["scores", "gradients", "layers"]
"""What a backend must support: logits only, gradients by the input, or also hooks on the model's own layers."""

EAGER = "eager"
TOLERANCES = {"fp32": 1e-4, "tf32": 0.03, "fp16": 0.03, "bf16": 0.15}
"""The largest accepted error of a logit, relative to the largest logit. It detects a wrong conversion."""
FP16_GRADIENT_SCALE = 256.0
"""Gradients by pixels are around 1e-5, which is subnormal in float16."""


@dataclass
class Backend:
    """One way to run a classifier.

    Attributes:
        name: ``eager`` for the user's own model, otherwise the applied optimisations.
        precision: The precision of the backbone.
        network: The module that runs, for hooks.
        forward: Maps images in [0, 1] to logits.
        fallback_reason: Why an optimisation was skipped, if one was.
    """

    name: str
    precision: ComputePrecision
    network: Network
    forward: Forward
    fallback_reason: str | None = None

    @property
    def gradient_scale(self) -> float:
        """The factor to multiply logits by before a backward pass, and to divide its gradients by."""
        return FP16_GRADIENT_SCALE if self.precision == "fp16" else 1.0


class BackendBuilder:
    """Build backends of ``network`` for images shaped like ``example_image``. Use it in eval mode under ``no_grad``."""

    def __init__(self, network: Network, example_image: Tensor, precision: ComputePrecision, batch_size: int) -> None:
        self.network = network
        self.example_image = example_image
        self.precision = precision
        self.batch_size = batch_size
        self.probe = torch.stack([example_image, make_probe_input(example_image), 1 - example_image])[:batch_size]
        self.expected_logits = network(self.probe)
        weight_precision = {dtype: name for name, dtype in DTYPES.items()}.get(network.contract.input_dtype, "fp32")
        self.min_tolerance = TOLERANCES[weight_precision] if network.contract.input_dtype != torch.float32 else 0
        self.steps: list[str] = []
        self.failures: list[str] = []

    def build(self, purpose: Purpose, use_onnx: bool = False) -> Backend:
        """Apply every optimisation that suits ``purpose`` and passes verification.

        Raises:
            ShapevalError: If the precision is reduced and the model cannot run in it.
        """
        model = self.network.model
        if purpose != "layers" and any(isinstance(layer, nn.Conv2d) for layer in self.network.modules()):
            folded = self._try_step("folded", self._fold, TOLERANCES["fp32"], is_optional=True)
            model = model if folded is None else folded.model
        if use_onnx:
            runner = self._try_step("onnxruntime", partial(self._export, model))
            if runner is not None:
                return self._finish(self.network, runner)
        on_cuda = self.example_image.is_cuda
        network = self._convert(model, fuse=on_cuda and purpose == "scores")
        if network is None:
            if DTYPES[self.precision] != torch.float32:
                raise ShapevalError(f"The model cannot run with precision='{self.precision}': {self.failures[-1]}")
            self.steps = [EAGER]
            return self._finish(self.network, self.network)
        if on_cuda and purpose == "scores":
            graph = self._try_step("cuda-graph", partial(CudaGraphRunner, network, self.example_image, self.batch_size))
            if graph is not None:
                return self._finish(network, graph)
        if on_cuda and self.precision != "fp32":
            return self._finish(network, partial(_run_padded, network, self.batch_size))
        return self._finish(network, network)

    def _fold(self) -> ConvertedNetwork:
        model: Any = copy.deepcopy(self.network.model)
        traced = trace_model(model.float(), self.network.normalize(self.probe[:2]).float())
        fold_batch_norm(traced)
        return ConvertedNetwork(self.network, traced, self.example_image)

    def _export(self, model: Any) -> OnnxRunner:
        network = ConvertedNetwork(self.network, copy.deepcopy(model), self.example_image)
        return OnnxRunner(network, self.example_image, self.batch_size)

    def _convert(self, model: Any, fuse: bool) -> ConvertedNetwork | None:
        """Return the fastest variant that passes: a model that calls ``view`` may need the contiguous format."""
        dtype = DTYPES[self.precision]

        def convert(memory_format: torch.memory_format, fuse: bool = False, autocast: bool = False) -> ConvertedNetwork:
            network = ConvertedNetwork(
                self.network, copy.deepcopy(model), self.example_image, dtype, memory_format, autocast
            )
            if fuse:
                assert isinstance(network.model, fx.GraphModule)
                fuse_convolution_relu(network.model, dtype)
            return network

        variants = {
            "channels-last+cudnn-fused": partial(convert, torch.channels_last, fuse=True),
            "channels-last": partial(convert, torch.channels_last),
            "contiguous": partial(convert, torch.contiguous_format),
            "autocast": partial(convert, torch.contiguous_format, autocast=True),
        }
        if not (fuse and isinstance(model, fx.GraphModule)):
            del variants["channels-last+cudnn-fused"]
        if dtype == torch.float32:
            del variants["autocast"]
        for name, create in variants.items():
            network = self._try_step(name, create, is_optional=name == "channels-last")
            if network is not None:
                return network
        return None

    def _try_step(
        self, name: str, create: Callable[[], F], tolerance: float | None = None, is_optional: bool = False
    ) -> F | None:
        """Return what ``create`` builds if its logits match the model's, and otherwise record the failure.

        An optional step is one that ordinary models do not allow. Its absence shows in the backend's name only.
        """
        try:
            forward = create()
            error = float((forward(self.probe) - self.expected_logits).abs().max())
            tolerance = max(tolerance or TOLERANCES[self.precision], self.min_tolerance)
            limit = tolerance * float(self.expected_logits.abs().max())
            if not error <= limit:
                raise ShapevalError(f"its logits differ by {error:.2g}, above the limit of {limit:.2g}")
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Tracers and exporters raise many types.
            if not is_optional:
                self.failures.append(f"{name} failed ({summarize_error(failure.__cause__ or failure)[:160]})")
            return None
        self.steps.append(name)
        return forward

    def _finish(self, network: Network, forward: Forward) -> Backend:
        return Backend("+".join(self.steps), self.precision, network, forward, "; ".join(self.failures) or None)


def _run_padded(network: Network, batch_size: int, images: Tensor) -> Tensor:
    """Run at a fixed batch size, because in reduced precision the kernel choice visibly changes the rounding."""
    return network(pad_batch(images, batch_size))[: len(images)]
