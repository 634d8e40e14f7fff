"""Compare the model, data and settings of a stored run with those of the current job."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from shapeval.hashing import hash_json, hash_tensors
from shapeval.reference import Reference
from shapeval.storage.schema import Probe

PROBE_RELATIVE_TOLERANCE = 1e-3
PROBE_ABSOLUTE_TOLERANCE = 1e-5


def diff_identities(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """Describe each key whose JSON value differs. A missing key equals None.

    >>> diff_identities({"seed": 0, "mean": [0.5]}, {"seed": 1, "mean": (0.5,)})
    {'seed': 'stored 0, current 1'}
    """
    return {
        key: f"stored {stored.get(key)}, current {current.get(key)}"
        for key in {**stored, **current}
        if hash_json(stored.get(key)) != hash_json(current.get(key))
    }


def diff_probes(stored: Probe, current: Probe) -> dict[str, str]:
    """Describe a difference in the logits beyond rounding error. Probes of different input shapes are not compared."""
    if stored.shape != current.shape:
        return {}
    tolerance = PROBE_RELATIVE_TOLERANCE * np.abs(stored.logits).max() + PROBE_ABSOLUTE_TOLERANCE
    if np.abs(np.subtract(stored.logits, current.logits)).max() <= tolerance:
        return {}
    return {"model": "the same weights give different logits, so the model's code or init_args have changed"}


def hash_reference_image(image: Tensor) -> str:
    """Hash an image at the 8 bits per value in which version 0.1 stored the reference set."""
    return hash_tensors((image * 255).round().byte())


def hash_reference(reference: Reference, is_quantized: bool = False) -> str:
    """Hash the images or, without images, the colour. With ``is_quantized``, images are rounded to 8 bits."""
    if reference.images is None:
        return hash_json(hash_tensors(reference.colour), reference.cell)
    return hash_json((hash_reference_image if is_quantized else hash_tensors)(reference.images), reference.cell)
