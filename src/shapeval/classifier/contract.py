"""Verification of what the engine assumes about a model, by running it on a few probe images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shapeval.classifier.function_modes import ActivationRecorder
from shapeval.classifier.network import (
    ModelContract,
    Network,
    OutputFormat,
    describe_architecture,
    is_quantized,
    list_weighted_layers,
    make_probe_input,
    pad_batch,
)
from shapeval.errors import ShapevalError, summarize_error

TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}
DEFAULT_TOLERANCE = 1e-4
"""The accepted difference between batch sizes, relative to the largest output."""
EXTREME_INPUT_SCALE = 1000

_VERIFIED_KEYS: WeakKeyDictionary[Network, object] = WeakKeyDictionary()


@contextmanager
def translate_model_errors(images: Tensor) -> Iterator[None]:
    """Raise a ShapevalError with the shape of ``images`` if the model fails on them. Out-of-memory errors pass."""
    try:
        yield
    except (torch.OutOfMemoryError, ShapevalError):
        raise
    except (RuntimeError, AssertionError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise ShapevalError(
            f"The model failed on images of shape {tuple(images.shape)}: {summarize_error(error)}"
        ) from error


@torch.no_grad()
def verify_contract(network: Network, head: str, image: Tensor) -> None:
    """Set ``network.contract``, unless it is known for this architecture and image shape. Call it in eval mode.

    Raises:
        ShapevalError: If the model fails, is not deterministic, mixes the images of a batch, or its last activation
            contradicts ``head``.
    """
    input_dtype = _get_input_dtype(network.model)
    key = image.shape, input_dtype, describe_architecture(network.model)
    if _VERIFIED_KEYS.get(network) == key:
        return
    _VERIFIED_KEYS.pop(network, None)
    network.contract = ModelContract(input_dtype, _get_exported_batch_size(network.model))
    # Noise, not the image: an image on which the model returns NaN is the failure of one sample.
    noise = make_probe_input(image)
    probes = network.normalize(torch.stack([noise.flip(-1) ** 2, noise]))
    with translate_model_errors(image[None]):
        recorder = ActivationRecorder()
        single = pad_batch(probes[1:], network.contract.fixed_batch_size or 1)
        with recorder:
            output = network.call_model(single.clone())
        if output.ndim != 2 or len(output) != len(single):
            raise ShapevalError(
                f"The model must return scores (N, K), but returned {tuple(output.shape)} for a batch of {len(single)}."
            )
        batch_size = _verify_batching(network, probes, single, output)
        output_format = "logits" if head == "scores" else _find_output_format(network, head, single, output, recorder)
    network.contract = replace(network.contract, fixed_batch_size=batch_size, output_format=output_format)
    _VERIFIED_KEYS[network] = key


def _get_input_dtype(model: object) -> torch.dtype:
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return next((item.dtype for item in parameters if item.is_floating_point() and item.ndim > 1), torch.float32)


def _get_exported_batch_size(model: Any) -> int | None:
    """Return the static batch size of a ``torch.export`` module."""
    if not isinstance(model, torch.fx.GraphModule):
        return None
    examples = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
    batch_size = examples[0].shape[0] if examples and isinstance(examples[0], Tensor) else None
    return batch_size if isinstance(batch_size, int) else None


def _verify_batching(network: Network, probes: Tensor, single: Tensor, output: Tensor) -> int | None:
    """Compare the output for one probe with that in a batch of two, and return the model's fixed batch size, if any."""
    batch_size = network.contract.fixed_batch_size
    batch_output = None
    if batch_size != 1 and not is_quantized(network.model):  # Dynamic quantisation scales by the batch's range.
        try:
            batch_output = network.call_model(pad_batch(probes, batch_size or 2).clone())
        except (RuntimeError, AssertionError, ValueError):
            batch_output = None
    has_all_rows = batch_output is not None and batch_output.shape == (batch_size or 2, output.shape[1])
    tolerance = TOLERANCES.get(network.contract.input_dtype, DEFAULT_TOLERANCE)
    if batch_output is not None and has_all_rows and _is_close(batch_output[1], output[0], tolerance):
        return batch_size
    if not _is_close(network.call_model(single.clone()), output, tolerance):
        raise ShapevalError(
            "The model is not deterministic: it returns different scores for the same image. The usual cause is "
            "functional dropout without training=self.training, or noise that eval() does not switch off."
        )
    if has_all_rows:
        raise ShapevalError(
            "The model's scores for an image depend on the other images of the batch. The usual causes are batch norm "
            "with track_running_stats=False, a transformer without batch_first=True, and a reduction over dimension 0."
        )
    return 1


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)


def _find_output_format(
    network: Network, head: str, single: Tensor, output: Tensor, recorder: ActivationRecorder
) -> OutputFormat:
    """Detect a model that returns probabilities, which ``head`` would otherwise normalise again."""
    output_format: OutputFormat
    if (
        recorder.name
        and recorder.output.numel() == output.numel()
        and recorder.output.flatten().equal(output.flatten())
    ):
        activation = "sigmoid" if recorder.name == "sigmoid" else "softmax"
        output_format = "activation"
    elif _is_always_probability(network, single, output):  # TorchScript, or a mean of several softmaxes.
        sums_to_one = output.shape[1] > 1 and _is_close(output.sum(1), torch.ones_like(output[:, 0]), 1e-2)
        activation = "softmax" if sums_to_one else "sigmoid"
        output_format = "probabilities" if sums_to_one else "sigmoid_probabilities"
    else:
        return "logits"
    if (activation == "softmax") != (head == "softmax"):
        expected_head = "softmax" if activation == "softmax" else "binary" if output.shape[1] == 1 else "multilabel"
        raise ShapevalError(
            f"The model returns {activation} probabilities, but head='{head}'. Set head='{expected_head}', "
            "or head='scores' to explain its outputs as they are."
        )
    return output_format


def _is_always_probability(network: Network, single: Tensor, output: Tensor) -> bool:
    """Return whether the outputs stay in [0, 1] on extreme inputs, and are not those of the last linear layer."""

    def is_bounded(values: Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    if not is_bounded(output):
        return False
    head_outputs: list[Tensor] = []
    heads = list_weighted_layers(network)[-1:]
    hooks = [layer.register_forward_hook(lambda *call: head_outputs.append(call[2].clone())) for _, layer in heads]
    try:
        outputs = [network.call_model(single * scale) for scale in (-EXTREME_INPUT_SCALE, EXTREME_INPUT_SCALE)]
    finally:
        for hook in hooks:
            hook.remove()
    if any(values.flatten().equal(outputs[-1].flatten()) for values in head_outputs):
        return False
    return all(map(is_bounded, outputs)) and not all(values.equal(output) for values in outputs)
