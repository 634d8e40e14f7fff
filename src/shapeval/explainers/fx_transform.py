"""Rewrite a model with torch.fx so that every call of an activation or a maximum follows the rescale rule."""

import operator

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from shapeval.classifier.function_modes import ACTIVATION_NAMES
from shapeval.errors import ShapevalError, summarize_error
from shapeval.explainers.rescale_rule import RescaledActivation, RescaledAmax, RescaledMaximum, RescaledMaxPool
from shapeval.inference.tracing import trace_model

# Operations are identified by name, which is the same in torch, in torch.nn.functional and as a method.
ELEMENTWISE_OPS = {
    *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "hardswish"),
    *("sigmoid", "hardsigmoid", "tanh", "softplus", "abs", "clamp", "square"),
}
LINEAR_OPS = {
    *("add", "sub", "neg", "sum", "mean", "cat", "stack", "getitem", "chunk", "split", "pad", "contiguous", "clone"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("dropout", "batch_norm", "avg_pool2d", "adaptive_avg_pool2d"),
}
BILINEAR_OPS = {"mul", "matmul", "linear", "conv2d", "einsum"}
LINEAR_LAYERS = (
    *(nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.Identity, nn.Dropout, nn.Dropout2d, nn.Flatten, nn.ZeroPad2d),
)
ACTIVATION_LAYERS = (
    *(nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish),
    *(nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.Softplus),
)
SHAPE_OPS = {"size", "dim", "getattr"}


def apply_rescale_rule(
    model: nn.Module, example_inputs: Tensor, ends_in_activation: bool = False
) -> tuple[fx.GraphModule, list[str]]:
    """Rewrite ``model`` for inputs shaped like ``example_inputs``.

    If it ``ends_in_activation``, the last softmax or sigmoid stays as it is, because the logits are its input.

    Returns:
        The rewritten model, which shares its linear layers with ``model``, and the names of the operations that have
        no rule and may be nonlinear.

    Raises:
        ShapevalError: If torch.fx cannot trace the model.
    """
    try:
        traced = trace_model(
            model, example_inputs, inlined_types=(*ACTIVATION_LAYERS, nn.MaxPool2d, nn.Softmax, nn.LogSoftmax)
        )
    except Exception as error:
        raise ShapevalError(
            f"deep-shap rewrites the model with torch.fx, which cannot trace this one ({summarize_error(error)}). "
            "Use gradient-shap."
        ) from error
    image_dependent = set(traced.graph.find_nodes(op="placeholder"))  # By the pixels' values, not by their shape.
    unsupported_ops = []
    nodes = list(traced.graph.nodes)
    if ends_in_activation:
        nodes = nodes[: max(index for index, node in enumerate(nodes) if _get_op_name(node) in ACTIVATION_NAMES)]
    for node in nodes:
        inputs = [argument for argument in _list_inputs(node) if argument in image_dependent]
        name = _get_op_name(node)
        if not inputs or node.op == "output" or name in SHAPE_OPS:
            continue
        image_dependent.add(node)
        if node.op == "call_module":
            layer = traced.get_submodule(node.target)
            if not isinstance(layer, LINEAR_LAYERS):
                unsupported_ops.append(type(layer).__name__)
        elif not _replace_node(traced, node) and not _is_linear(node, inputs):
            unsupported_ops.append("a product of two features" if name in BILINEAR_OPS else name)
    traced.recompile()
    return traced, list(dict.fromkeys(unsupported_ops))


def _get_op_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _list_inputs(node: fx.Node) -> list[fx.Node]:
    """List a node's inputs with repeats, because ``x * x`` is not linear."""
    inputs: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), inputs.append)
    return inputs


def _is_linear(node: fx.Node, inputs: list[fx.Node]) -> bool:
    if node.target is operator.truediv:
        return node.args[1] not in inputs
    return _get_op_name(node) in LINEAR_OPS or (_get_op_name(node) in BILINEAR_OPS and len(inputs) == 1)


def _replace_node(traced: fx.GraphModule, node: fx.Node) -> bool:
    """Turn ``node`` into a call of a new module if it is an activation or a maximum, and return whether it is."""
    name = _get_op_name(node).removesuffix("_")
    inputs = node.args[:1]
    args = node.args[1:]
    kwargs = dict(node.kwargs)
    is_in_place = kwargs.pop("inplace", False) or _get_op_name(node).endswith("_")
    module: nn.Module
    if name == "maximum" and len(node.args) == 2:
        module = RescaledMaximum()
        inputs = node.args
    elif _list_inputs(node) != list(inputs):
        return False
    elif name in ELEMENTWISE_OPS:
        function = getattr(functional, name, None) or getattr(torch, name)
        module = RescaledActivation(lambda features: function(features, *args, **kwargs))
    elif name == "amax" and (args or "dim" in kwargs):
        module = RescaledAmax(*args, **kwargs)  # type: ignore[arg-type]
    elif name == "max_pool2d" and len(args) < 4 and kwargs.get("dilation", 1) in (1, (1, 1)):
        module = RescaledMaxPool(*args, **kwargs)  # type: ignore[arg-type]
    else:
        return False
    if is_in_place and isinstance(inputs[0], fx.Node):
        inputs[0].replace_all_uses_with(node, lambda user: user > node)
    node.op = "call_module"
    node.target = f"rescaled_{node.name}"
    node.args = inputs
    node.kwargs = {}
    traced.add_submodule(node.target, module)
    return True
