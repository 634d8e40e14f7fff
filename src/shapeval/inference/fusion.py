"""Graph rewrites that merge a convolution with the operations that follow it. They modify the graph in place."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

RELU_TARGETS = (functional.relu, torch.relu, torch.relu_, "relu", "relu_")
ADD_TARGETS = (operator.add, torch.add, "add")
STALE_MEMORY_TOLERANCE = 0.05
SHAPE_ASSERTION_OPS = ("_assert", "eq", "getattr")


def fold_batch_norm(traced: fx.GraphModule) -> None:
    """Remove identity layers and shape assertions, and fold each batch norm into the convolution that feeds it."""
    for node in list(reversed(traced.graph.nodes)):
        if type(_get_module(traced, node)) in (nn.Identity, nn.Dropout, nn.Dropout2d):
            _bypass_node(traced, node)
        elif not node.users and getattr(node.target, "__name__", None) in SHAPE_ASSERTION_OPS:
            traced.graph.erase_node(node)
    for node in list(traced.graph.nodes):
        statistics = _get_batch_norm_arguments(traced, node)
        convolution = _get_exclusive_convolution(traced, node.args[0]) if statistics else None
        if statistics and convolution is not None:
            convolution.weight, convolution.bias = fuse_conv_bn_weights(
                convolution.weight, convolution.bias, *statistics
            )
            _bypass_node(traced, node)
    traced.delete_all_unused_submodules()
    traced.recompile()


def _get_batch_norm_arguments(traced: fx.GraphModule, node: fx.Node) -> tuple[Any, ...] | None:
    """Return ``(mean, variance, eps, weight, bias)`` if ``node`` is a batch norm with constant statistics."""
    module = _get_module(traced, node)
    if type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm) and module.running_mean is not None:
        return module.running_mean, module.running_var, module.eps, module.weight, module.bias
    if node.target is functional.batch_norm and not node.kwargs.get("training"):  # timm's BatchNormAct2d
        tensors = [*node.args[1:], node.kwargs.get("weight"), node.kwargs.get("bias")]
        if len(tensors) == 4 and all(isinstance(tensor, fx.Node) and tensor.op == "get_attr" for tensor in tensors):
            mean, variance, weight, bias = fx.map_arg(tensors, lambda source: _get_attribute(traced, source))
            return mean, variance, node.kwargs["eps"], weight, bias
    return None


class CudnnConvReLU(nn.Module):
    """``relu(convolution(features) + shortcut)`` as one cuDNN kernel. It has no gradient."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias
        self.geometry: Any = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
        self._is_fusable: dict[torch.Size, bool] = {}

    def forward(self, features: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if shortcut is not None:
            return torch.cudnn_convolution_add_relu(features, self.weight, shortcut, 1, self.bias, *self.geometry)
        if features.shape not in self._is_fusable:
            self._is_fusable[features.shape] = self._ignores_stale_memory(features)
        return self._run_fused(features) if self._is_fusable[features.shape] else self._run_separately(features)

    def _ignores_stale_memory(self, features: Tensor) -> bool:
        """PyTorch has cuDNN add 0 times the uninitialised output, so test this shape's kernel on a block of NaN."""
        expected = self._run_separately(features)
        torch.full_like(expected, torch.nan)  # The allocator reuses this block for the next output.
        return bool((self._run_fused(features) - expected).abs().max() <= STALE_MEMORY_TOLERANCE * expected.max())

    def _run_fused(self, features: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(features, self.weight, self.bias, *self.geometry)

    def _run_separately(self, features: Tensor) -> Tensor:
        return functional.conv2d(features, self.weight, self.bias, *self.geometry).relu_()


def fuse_convolution_relu(traced: fx.GraphModule, dtype: torch.dtype) -> None:
    """Replace convolution, optional addition and ReLU by a :class:`CudnnConvReLU`, for weights of this ``dtype``.

    Run separately, the bias, the addition and the ReLU each read and write the whole feature map.
    """
    for node in list(traced.graph.nodes):
        if node.target not in RELU_TARGETS and type(_get_module(traced, node)) is not nn.ReLU:
            continue
        source = node.args[0]
        is_sum = source.target in ADD_TARGETS and len(source.users) == 1 and len(source.all_input_nodes) == 2
        operands = source.all_input_nodes if is_sum and not source.kwargs else [source]
        for operand in operands:
            convolution = _get_exclusive_convolution(traced, operand)
            if convolution is not None and _supports_cudnn_fusion(convolution, dtype):
                shortcuts = [other for other in operands if other is not operand]
                _move_shortcut_bias(traced, shortcuts, convolution)
                name = f"fused_{node.name}"
                traced.add_submodule(name, CudnnConvReLU(convolution))
                with traced.graph.inserting_before(node):
                    node.replace_all_uses_with(traced.graph.call_module(name, (operand.args[0], *shortcuts)))
                for replaced in dict.fromkeys([node, source, operand]):
                    traced.graph.erase_node(replaced)
                break
    traced.delete_all_unused_submodules()
    traced.recompile()


def _supports_cudnn_fusion(convolution: nn.Conv2d, dtype: torch.dtype) -> bool:
    has_zero_padding = convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str)
    has_bias = convolution.bias is not None
    return has_zero_padding and has_bias and convolution.groups == 1 and convolution.weight.dtype == dtype


def _move_shortcut_bias(traced: fx.GraphModule, shortcuts: list[fx.Node], convolution: nn.Conv2d) -> None:
    """Add the bias of a shortcut convolution to that of the fused ``convolution``, which applies it at no cost."""
    for shortcut in shortcuts:
        projection = _get_exclusive_convolution(traced, shortcut)
        if projection is not None and projection.bias is not None and convolution.bias is not None:
            convolution.bias = nn.Parameter(convolution.bias + projection.bias, requires_grad=False)
            projection.bias = None


def _get_exclusive_convolution(traced: fx.GraphModule, node: Any) -> nn.Conv2d | None:
    """Return the convolution that ``node`` calls, if the graph calls it once and its output has one user."""
    module = _get_module(traced, node)
    if type(module) is not nn.Conv2d or len(node.users) != 1:
        return None
    call_count = len(traced.graph.find_nodes(op="call_module", target=node.target))
    return module if call_count == 1 else None


def _get_module(traced: fx.GraphModule, node: fx.Node) -> Any:
    return traced.get_submodule(str(node.target)) if node.op == "call_module" else None


def _get_attribute(traced: fx.GraphModule, node: fx.Node) -> Any:
    path, _, name = str(node.target).rpartition(".")
    return getattr(traced.get_submodule(path), name)


def _bypass_node(traced: fx.GraphModule, node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    traced.graph.erase_node(node)
