"""Random number generators that are seeded per sample and per method or metric."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def create_generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a private generator. Built-in code uses one per sample, so that samples can be interleaved."""
    return torch.Generator(device).manual_seed(seed)


@contextmanager
def seed_global_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch and NumPy for plug-ins and libraries, and restore them afterwards."""
    cuda_devices = [device] if device.type == "cuda" else []
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(cuda_devices):
        torch.default_generator.manual_seed(seed)
        for cuda_device in cuda_devices:
            torch.cuda.default_generators[cuda_device.index].manual_seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
