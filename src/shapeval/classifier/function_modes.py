"""Torch function modes that change how a user's forward pass runs, without changing the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ACTIVATION_NAMES = {
    **dict.fromkeys(["softmax", "special_softmax", "_softmax"], "softmax"),
    **dict.fromkeys(["log_softmax", "special_log_softmax", "_log_softmax"], "log_softmax"),
    **dict.fromkeys(["sigmoid", "special_expit"], "sigmoid"),
}


def get_function_name(function: object) -> str:
    """Return the name that an operation has as a torch function, a method and an ATen overload."""
    return str(getattr(function, "__name__", function)).partition(".")[0]


class ActivationRecorder(TorchFunctionMode):
    """Keep the name, input and output of the last softmax, log-softmax or sigmoid, be it a module or a function."""

    def __init__(self) -> None:
        super().__init__()
        self.name: str | None = None
        self.inputs = self.output = torch.empty(0)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = ACTIVATION_NAMES.get(get_function_name(func))
        if name is not None and args:
            self.name = name
            self.inputs = args[0]
            self.output = result
        return result


class GradientEnforcer(TorchFunctionMode):
    """Record every operation on a differentiable activation, also inside a model's own ``torch.no_grad()``."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() or not any(map(_is_differentiable_activation, args)):
            return func(*args, **(kwargs or {}))
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **(kwargs or {}))


def _is_differentiable_activation(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_differentiable_activation, value))
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)
