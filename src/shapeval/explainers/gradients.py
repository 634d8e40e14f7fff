"""The gradient of the logit by the pixels in [0, 1], and its variants. Maps are signed, and summed over channels."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shapeval.errors import ShapevalError
from shapeval.explainers.backprop import (
    MAX_SAMPLE_COUNT,
    GradientExplainer,
    Span,
    average_over_points,
    compute_image_gradients,
    differentiate_images,
    split_rows,
)
from shapeval.query import Query
from shapeval.seeding import create_generator

NOISE_CHUNK_SIZE = 256
"""SmoothGrad's noise images per draw. It changes the draws, and is therefore independent of the batch size."""


class Gradient(GradientExplainer):
    """The plain gradient (Simonyan et al. 2014), with its sign."""

    cache_name = "Gradient"
    computes_logits = True

    def check(self, query: Query) -> None:
        # The check costs as much as the map, so only functions and modules without weights get it.
        if next(query.predictor.classifier.network.parameters(), None) is None:
            super().check(query)

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        return list(compute_image_gradients(queries))


class _GuidedReLUMode(TorchFunctionMode):
    """Pass only positive gradients back through every ReLU and ReLU6: module or function, reused or in place."""

    RELU_FUNCTIONS = (functional.relu, functional.relu6, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
    was_applied = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_relu6 = func is functional.hardtanh and (kwargs.get("min_val"), kwargs.get("max_val")) == (0, 6)
        if (is_relu6 or func in self.RELU_FUNCTIONS) and result.requires_grad:
            result.register_hook(self._clamp_gradient)
        return result

    def _clamp_gradient(self, gradient: Tensor) -> Tensor:
        self.was_applied = True
        return gradient.clamp(min=0)


class GuidedBackprop(GradientExplainer):
    """Guided backpropagation (Springenberg et al. 2015). captum's hooks would miss ReLU6 and ``F.relu``."""

    cache_name = "GuidedBackprop"
    computes_logits = True

    def check(self, query: Query) -> None:
        # Some transformers have a ReLU, but only in their position bias.
        if not _has_layer(query, nn.ReLU, nn.ReLU6) or _has_layer(query, nn.LayerNorm):
            self.attribute(query)

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        queries[0].predictor.get_backend("gradients")  # It must not be traced under the mode.
        with _GuidedReLUMode() as mode:
            values = compute_image_gradients(queries)
        if not mode.was_applied:
            is_scripted = _has_layer(queries[0], torch.jit.ScriptModule)
            cause = "TorchScript hides this model's" if is_scripted else "the image passes through none in this model"
            raise ShapevalError(
                f"guided-backprop changes the gradient at ReLUs, but {cause}, so it would be the plain 'gradient'."
            )
        return list(values)


def _has_layer(query: Query, *layer_types: type) -> bool:
    return any(isinstance(layer, layer_types) for layer in query.predictor.classifier.network.modules())


class SmoothGrad(GradientExplainer):
    """SmoothGrad (Smilkov et al. 2017): the mean gradient under Gaussian noise.

    Attributes:
        samples: The number of noisy images.
        noise: The standard deviation, for pixels in [0, 1].
    """

    cache_name = "SmoothGrad"
    precision_check = "gradient_map"

    samples: int = Field(50, ge=1, le=MAX_SAMPLE_COUNT)
    noise: float = Field(0.15, ge=0, allow_inf_nan=False)

    def estimate_evaluations(self, query: Query) -> int:
        return self.samples

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        device = queries[0].image.device
        generator = torch.Generator(device)
        # A batch is built again after an out-of-memory error, so keep the generator's state before each chunk.
        states = {
            (index, 0): create_generator(self.derive_seed(query), device).get_state()
            for index, query in enumerate(queries)
        }

        @lru_cache(maxsize=1)
        def draw_noisy_images(index: int, chunk: int) -> Tensor:
            image = queries[index].image
            generator.set_state(states[index, chunk])
            count = min(NOISE_CHUNK_SIZE, self.samples - chunk * NOISE_CHUNK_SIZE)
            noise = torch.randn(count, *image.shape, generator=generator, device=device)
            states[index, chunk + 1] = generator.get_state()
            return noise.mul_(self.noise).add_(image)

        def process(spans: list[Span], targets: Tensor) -> Iterator[Tensor]:
            images = [
                draw_noisy_images(index, chunk)[rows]
                for index, points in spans
                for chunk, rows in split_rows(points, NOISE_CHUNK_SIZE)
            ]
            return (
                gradient.sum(1) for gradient in differentiate_images(queries[0].predictor, torch.cat(images), targets)
            )

        return list(average_over_points(queries, self.samples, process).cpu())
