"""A forward pass in ONNX Runtime, whose fused CPU kernels run close to the processor's peak rate."""

import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from shapeval.classifier.network import pad_batch

EXPORT_OPSET = 18
"""The exporter's native version, which needs no conversion."""
PIXELS_PER_THREAD = 224 * 224
"""With more pixels per call, the activations no longer fit in the cache."""


def create_session(path: Path) -> Any:
    """Load an ONNX file into a CPU session that shares the cores with torch."""
    # ONNX Runtime sends usage data to its maker unless this variable is set when the library initialises.
    with mock.patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Torch needs the cores in between.
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxRunner:
    """Export ``network`` with ``torch.export`` for images shaped like ``example_image``, and run it in chunks.

    Raises:
        Exception: Of any type, if the model branches on tensor values or uses an operator that ONNX lacks.
    """

    def __init__(self, network: nn.Module, example_image: Tensor, batch_size: int) -> None:
        with tempfile.TemporaryDirectory() as directory:
            fitting_count = max(1, torch.get_num_threads() * PIXELS_PER_THREAD // example_image.shape[1:].numel())
            # A power of two, like the default batch size, so that a full batch needs no padding.
            self.chunk_size = min(batch_size, 1 << (fitting_count.bit_length() - 1))
            path = Path(directory, "model.onnx")  # A session created from bytes would keep a copy of the weights.
            with _silence_exporter():
                program = torch.export.export(network, (example_image.repeat(self.chunk_size, 1, 1, 1),))
                torch.onnx.export(program, f=path, opset_version=EXPORT_OPSET, optimize=False, verbose=False)
            self.session = create_session(path)
        self.input_name = self.session.get_inputs()[0].name

    def __call__(self, images: Tensor) -> Tensor:
        outputs = [
            self.session.run(None, {self.input_name: pad_batch(chunk, self.chunk_size).contiguous().numpy()})[0]
            for chunk in images.split(self.chunk_size)
        ]
        return torch.cat([torch.from_numpy(output) for output in outputs])[: len(images)]


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the graph dumps that a failed export prints. The caller reports the exception in one line."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
