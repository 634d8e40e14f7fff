"""A model with its input normalisation and its output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from shapeval.classifier.function_modes import ActivationRecorder
from shapeval.errors import ShapevalError

OutputFormat = Literal["logits", "activation", "probabilities", "sigmoid_probabilities"]
"""What a model returns. After a final ``activation``, its input is used. Other probabilities are inverted."""
PROBABILITY_EPSILON = 2**-24


@dataclass(frozen=True)
class ModelContract:
    """How a model must be called to get logits. :func:`shapeval.classifier.contract.verify_contract` finds it.

    Attributes:
        input_dtype: The dtype of the model's inputs.
        fixed_batch_size: The only batch size that the model supports, if it has one.
        output_format: What the model returns.
    """

    input_dtype: torch.dtype = torch.float32
    fixed_batch_size: int | None = None
    output_format: OutputFormat = "logits"


class Network(nn.Module):
    """Map images ``(N, C, H, W)`` in [0, 1] to logits ``(N, K)``. A binary model's logit ``z`` becomes ``(-z, z)``."""

    def __init__(self, model: Callable[[Tensor], Any], mean: Sequence[float], std: Sequence[float], binary: bool):
        super().__init__()
        self.model = model
        self.binary = binary
        self.contract = ModelContract()
        self.has_normalization = any(mean) or any(value != 1 for value in std)
        # These are not buffers, because buffers would change the state dict and its hash.
        self.mean = torch.tensor(mean).view(-1, 1, 1)
        self.std = torch.tensor(std).view(-1, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.run_model(self.normalize(images))

    def normalize(self, images: Tensor) -> Tensor:
        """Convert images in [0, 1] to the model's input."""
        if self.has_normalization:
            if self.mean.device != images.device:
                with torch.inference_mode(False):
                    self.mean = self.mean.to(images.device)
                    self.std = self.std.to(images.device)
            images = (images - self.mean) / self.std
        return images if self.contract.input_dtype == torch.float32 else images.to(self.contract.input_dtype)

    def run_model(self, inputs: Tensor) -> Tensor:
        """Return the logits for normalised ``inputs``."""
        batch_size = self.contract.fixed_batch_size
        if batch_size is None:
            logits = self._compute_logits(inputs)
        else:
            batches = inputs.split(batch_size)
            logits = torch.cat([self._compute_logits(pad_batch(batch, batch_size)) for batch in batches])[: len(inputs)]
        return torch.cat([-logits, logits], dim=1) if self.binary else logits

    def call_model(self, inputs: Tensor) -> Tensor:
        """Return the model's own output as ``(N, K)``, restoring the dimensions that ``squeeze`` removes."""
        output = self.model(inputs)
        output = getattr(output, "logits", output)  # Hugging Face models return an object with this attribute.
        if isinstance(output, np.ndarray):
            output = torch.as_tensor(output, device=inputs.device)
        if not isinstance(output, Tensor):
            raise ShapevalError(f"The model returned a {type(output).__name__}. Wrap it to return only its scores.")
        if not output.is_floating_point():
            raise ShapevalError(f"The model returned {output.dtype} values. It must return scores, not class indices.")
        if output.ndim < 2 and inputs.shape[0] in (1, output.numel()):
            return output.reshape(inputs.shape[0], -1)
        return output.flatten(1) if output.ndim == 4 and output.shape[2:] == (1, 1) else output

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        output_format = self.contract.output_format
        if output_format == "activation":
            with ActivationRecorder() as recorder:
                shape = self.call_model(inputs).shape
            output = recorder.inputs.reshape(shape)
        else:
            output = self.call_model(inputs)
        output = output if output.dtype == torch.float64 else output.float()
        if output_format == "probabilities":
            return output.clamp(min=torch.finfo(torch.float32).tiny).log()
        return output.logit(PROBABILITY_EPSILON) if output_format == "sigmoid_probabilities" else output


def pad_batch(images: Tensor, batch_size: int) -> Tensor:
    """Append copies of the last image until there are ``batch_size`` rows."""
    if len(images) >= batch_size:
        return images
    return torch.cat([images, images[-1:].detach().expand(batch_size - len(images), -1, -1, -1)])


def list_weighted_layers(module: nn.Module) -> list[tuple[str, nn.Linear | nn.Conv2d]]:
    """List the linear and convolution layers with their names. The last one is treated as the head."""
    return [(name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def describe_architecture(model: object) -> list[tuple[str, type]]:
    """Return the names and types of a model's layers, to detect that they have changed."""
    return [(name, type(layer)) for name, layer in model.named_modules()] if isinstance(model, nn.Module) else []


def is_quantized(model: object) -> bool:
    """Return whether the model has layers of ``torch.ao``'s quantised modules."""
    return any(".quantized." in layer_type.__module__ for _, layer_type in describe_architecture(model))


def make_probe_input(like: Tensor) -> Tensor:
    """Return fixed uniform noise with the shape, dtype and device of ``like``."""
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
