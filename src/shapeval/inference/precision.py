"""The floating-point precisions, and the fastest one for a model on a device."""

from typing import Literal

import torch
from torch import nn

ComputePrecision = Literal["fp32", "tf32", "bf16", "fp16"]
Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
PrecisionCheck = Literal["large_removals", "small_removals", "gradient_map"]
"""How ``precision="auto"`` tests a method or metric: on scores with large or small regions removed, or on its map."""

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIN_BF16_PARAMETER_COUNT = 10_000_000
"""A smaller model is limited by memory traffic on a CPU, not by the matrix products that bfloat16 accelerates."""


def get_fastest_precision(model: object, device: torch.device) -> ComputePrecision:
    """Return the precision that ``auto`` tests: fp16 on CUDA, bf16 on a CPU that has it, and otherwise fp32."""
    if not isinstance(model, nn.Module):
        return "fp32"
    if device.type == "cuda":
        return "fp16" if next(model.parameters(), None) is not None else "fp32"
    if has_native_bf16() and sum(parameter.numel() for parameter in model.parameters()) >= MIN_BF16_PARAMETER_COUNT:
        return "bf16"
    return "fp32"


def has_native_bf16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Older versions of torch have no public query for it."""
    capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
