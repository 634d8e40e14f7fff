"""Context managers that set a model's mode and torch's float32 precision, and restore the caller's settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def use_eval_mode(model: object) -> Iterator[None]:
    """Run ``model`` in eval mode, uncompiled and on one device. Restore each submodule's mode and weights on exit."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    with ExitStack() as stack:
        if any(map(is_compiled_wrapper, modules)):  # Each batch size and hook would recompile it.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            if isinstance(module, nn.DataParallel):  # Without devices, it calls its module directly.
                stack.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = []
        saved_modes = [module.training for module in modules]
        if any(saved_modes):
            stack.callback(_restore_weights, _copy_mode_dependent_weights(modules))
            stack.callback(_set_modes, modules, saved_modes)
            _set_modes(modules, [False] * len(modules))
        yield


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Return whether ``module`` is what ``torch.compile`` returns. Its class is not public."""
    return type(module).__name__ == "OptimizedModule"


def _copy_mode_dependent_weights(modules: list[nn.Module]) -> list[tuple[Tensor, Tensor]]:
    """Copy the weights of layers that override ``train()``. Merging and unmerging them, as LoRA does, rounds them."""
    layers = [module for module in modules if type(module).train is not nn.Module.train]
    parameters = dict.fromkeys(parameter for layer in layers for parameter in layer.parameters())
    return [(parameter, parameter.detach().clone()) for parameter in parameters]


def _restore_weights(saved_weights: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, values in saved_weights:
        if not parameter.equal(values):
            parameter.data.copy_(values)


def _set_modes(modules: list[nn.Module], modes: list[bool]) -> None:
    for module, mode in zip(modules, modes, strict=True):  # Parents come first, and train() is recursive.
        if module.training != mode:
            try:
                module.train(mode)
            except NotImplementedError:  # The mode of a torch.export module is fixed in its graph.
                module.training = mode


@contextmanager
def set_fp32_precision(device: torch.device, tf32: bool = False) -> Iterator[None]:
    """Disable autocast, and compute float32 as IEEE or, with ``tf32`` on CUDA, as TensorFloat-32.

    CUDA's default is TF32 convolutions. Their 10-bit mantissa gives errors as large as the differences that
    ``delta_f`` measures.
    """
    backends: Any = torch.backends
    if device.type == "cuda":
        operations = [backends.cudnn.conv, backends.cuda.matmul]
        parents = [backends.cudnn]
    else:
        operations = [backends.mkldnn.conv, backends.mkldnn.matmul]
        parents = []
    accepted_values = ("tf32",) if tf32 and device.type == "cuda" else ("ieee", "none")
    with ExitStack() as stack:
        # cuDNN's default cannot be written back once it is assigned, but it yields to an assigned parent.
        for setting in [*parents, *operations]:
            affected = operations if setting in parents else [setting]
            if any(operation.fp32_precision not in accepted_values for operation in affected):
                stack.callback(_restore_fp32_precision, setting, setting.fp32_precision)
                setting.fp32_precision = accepted_values[0]
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _restore_fp32_precision(setting: Any, value: str) -> None:
    """Restore a value that was read. If it was inherited from a parent, assigning it would stop that inheritance."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != value:
        setting.fp32_precision = value
