"""A forward pass that is recorded once as a CUDA graph, and replayed with one launch per batch."""

import warnings

import torch
from torch import Tensor

from shapeval.inference.converted_network import ConvertedNetwork


class CudaGraphRunner:
    """Run ``network`` on batches of up to ``batch_size`` images shaped like ``example_image``.

    Every batch has the same padded shape and so runs the same kernels: an image's logits do not depend on the batch.

    Raises:
        RuntimeError: If the forward pass synchronises with the host, which a graph cannot record.
    """

    def __init__(self, network: ConvertedNetwork, example_image: Tensor, batch_size: int) -> None:
        self.network = network
        self.inputs = network.normalize(example_image[None].expand(batch_size, -1, -1, -1))
        network.run_model(self.inputs)  # cuDNN plans its kernels on the first call.
        self._reject_synchronization()
        self.graph = torch.cuda.CUDAGraph()
        # Worker threads may use CUDA during the capture.
        with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            self.logits = network.run_model(self.inputs)

    def __call__(self, images: Tensor) -> Tensor:
        self.network.normalize_into(images, self.inputs[: len(images)])
        self.graph.replay()
        return self.logits[: len(images)].clone()

    def _reject_synchronization(self) -> None:
        """Find a synchronisation before the capture does: a failed capture leaves the CUDA generator unusable."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            try:
                torch.cuda.set_sync_debug_mode("error")
                self.network.run_model(self.inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
