"""Symbolic tracing with torch.fx, extended to models that branch on tensor shapes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from shapeval.classifier.modes import is_compiled_wrapper
from shapeval.errors import ShapevalError

MAX_BRANCH_COUNT = 64
"""Each branch costs one more trace and a partial forward pass."""


class _UnresolvedBranch(Exception):
    """Tracing reached a condition whose value is unknown. The argument is the condition's node."""


class _BranchTracer(fx.Tracer):
    def __init__(self, branch_values: list[bool], inlined_types: tuple[type, ...]) -> None:
        super().__init__()
        self.branch_values: Iterator[bool] = iter(branch_values)
        self.inlined_types = inlined_types

    def to_bool(self, obj: fx.Proxy) -> bool:
        value = next(self.branch_values, None)
        if value is None:
            raise _UnresolvedBranch(obj.node)
        return value

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(module, nn.DataParallel) or is_compiled_wrapper(module):
            return next(module.children())(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not isinstance(module, self.inlined_types) and super().is_leaf_module(module, name)


def trace_model(model: nn.Module, example_inputs: Tensor, inlined_types: tuple[type, ...] = ()) -> fx.GraphModule:
    """Trace ``model`` for inputs shaped like ``example_inputs``. The result shares its layers with ``model``.

    Args:
        model: The module to trace.
        example_inputs: A batch on which conditions on shapes, as in timm's VGG, are evaluated.
        inlined_types: Module types that appear as function calls in the graph, not as module calls.

    Raises:
        ShapevalError: If the model branches on tensor values. Other exceptions of torch.fx pass through.
    """
    root = nn.Sequential(model)  # Optional parameters of the model's forward then keep their defaults.
    branch_values: list[bool] = []
    while len(branch_values) <= MAX_BRANCH_COUNT:
        tracer = _BranchTracer(branch_values, inlined_types)
        try:
            return fx.GraphModule(root, tracer.trace(root))
        except _UnresolvedBranch as branch:
            tracer.graph.output(branch.args[0])
            if any(node.target in ("item", "tolist") for node in tracer.graph.nodes):
                raise ShapevalError("it branches on the values of a tensor") from None
            with torch.no_grad():
                condition = fx.GraphModule(root, tracer.graph)(example_inputs.clone())
            if isinstance(condition, Tensor):
                raise ShapevalError("it branches on the values of a tensor") from None
            branch_values.append(bool(condition))
    raise ShapevalError(f"it has more than {MAX_BRANCH_COUNT} branches")
