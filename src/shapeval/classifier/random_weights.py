"""Copies of a classifier with newly drawn weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from math import sqrt

import torch
from torch import Tensor, nn

from shapeval.classifier.classifier import Classifier
from shapeval.errors import ShapevalError, summarize_error


def randomise_classifier(classifier: Classifier, class_count: int, is_head_only: bool, seed: int) -> Classifier:
    """Return a copy whose head, or whose every parameter, is reinitialised.

    Tensors are found by their names, because TorchScript and exported modules have no layer types.

    Args:
        classifier: The trained model. It is not changed.
        class_count: The number of its logits. The head is the last layer with that many outputs, if there is one.
        is_head_only: Whether to keep the backbone.
        seed: The seed of the draws.

    Raises:
        ShapevalError: If the model cannot be copied.
    """
    randomised = copy.copy(classifier)
    try:
        randomised.network = network = copy.deepcopy(classifier.network)
    except (TypeError, RuntimeError) as error:
        raise ShapevalError(f"Cannot copy the model to randomise it: {summarize_error(error)}") from error
    prefixes = _find_head_prefixes(network, 1 if network.binary else class_count) if is_head_only else ("",)
    generator = torch.Generator().manual_seed(seed)
    for path, tensor in network.named_parameters():
        if path.startswith(prefixes) and tensor.is_floating_point():
            tensor.data = _draw_parameter(path.rpartition(".")[2], tensor.detach(), generator)
    for path, buffer in network.named_buffers():
        if path.startswith(prefixes) and path.endswith(("running_mean", "running_var")):
            buffer.data = torch.full_like(buffer, path.endswith("running_var"))
    return randomised


def _find_head_prefixes(network: nn.Module, output_count: int) -> tuple[str, ...]:
    shapes = {path: tensor.shape for path, tensor in network.named_parameters() if tensor.ndim > 1}
    heads = [path for path, shape in shapes.items() if shape[0] == output_count] or list(shapes)[-1:]
    # A distilled model has two heads of one shape.
    return tuple(path.removesuffix("weight") for path in heads if shapes[path] == shapes[heads[-1]])


def _draw_parameter(name: str, trained: Tensor, generator: torch.Generator) -> Tensor:
    """Initialise so that activations keep their scale. With PyTorch's defaults, a deep model's output is its bias."""
    if name.endswith("bias"):
        return torch.zeros_like(trained)
    if name == "weight" and trained.ndim == 1:  # The scale of a normalisation layer.
        return torch.ones_like(trained)
    if name.endswith("weight") and trained.ndim > 1:
        std = sqrt((2 if trained.ndim > 2 else 1) / trained[0].numel())
    else:  # Tokens, position embeddings and layer scales.
        std = float(trained.float().square().mean().sqrt())
    return torch.empty_like(trained).copy_(torch.randn(trained.shape, generator=generator) * std)


@contextmanager
def use_weights(network: nn.Module, source: nn.Module) -> Iterator[None]:
    """Point the tensors of ``network`` at those of its copy ``source``, and back on exit. No value is overwritten."""
    tensors = list(chain(network.parameters(), network.buffers()))
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, replacement in zip(tensors, chain(source.parameters(), source.buffers()), strict=True):
            tensor.data = replacement.data
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original
