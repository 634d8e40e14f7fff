"""Gradient passes whose batches span samples. The gradient methods and the CAMs share them."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from shapeval.classifier import Network
from shapeval.errors import ShapevalError, summarize_error
from shapeval.explainers.base import BatchedExplainer
from shapeval.inference import Backend, Predictor, Purpose
from shapeval.query import Query, cache_logits, stack_targets
from shapeval.transfer import Download

DIFFERENTIABLE_PACKAGES = ("torch.nn.", "timm.", "torchvision.", "shapeval.loading.cnn")
MAX_SAMPLE_COUNT = 100_000
Span = tuple[int, slice]
"""The index of a sample in its group, and a slice of that sample's points."""


class GradientExplainer(BatchedExplainer):
    """A method that differentiates the target's logit by the image."""

    backend_purpose = "gradients"

    def check(self, query: Query) -> None:
        """Differentiate once, unless the model consists of layers that are known to be differentiable."""
        model = query.predictor.classifier.network.model
        layers = model.modules() if isinstance(model, torch.nn.Module) else [model]
        if not all(type(layer).__module__.startswith(DIFFERENTIABLE_PACKAGES) for layer in layers):
            compute_image_gradients([query])


class SinglePassExplainer(BatchedExplainer):
    """A method that reads the model's layers in one pass per image. Its coarse maps are enlarged bilinearly."""

    backend_purpose: ClassVar[Purpose | None] = "layers"
    computes_logits = True

    @abstractmethod
    def compute_batch(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        """Return the maps ``(N, T, h, w)`` of one batch, and pass its logits to ``cache_logits``."""

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        def process_batch(rows: slice) -> Download:
            coarse_maps = self.compute_batch(queries[rows], torch.stack([query.image for query in queries[rows]]))
            return Download(interpolate(coarse_maps.float(), queries[0].image.shape[1:], mode="bilinear"))

        downloads = list(queries[0].predictor.map_batches(len(queries), process_batch))
        for query in queries:
            query.evaluation_count += 1
        return [maps for download in downloads for maps in download.get_result()]


def get_differentiable_backend(predictor: Predictor, purpose: Purpose) -> Backend:
    """Return a backend that autograd can record, even if the model was built under ``torch.inference_mode``."""
    backend = predictor.get_backend(purpose)
    if backend.forward is not backend.network:
        return backend

    network = predictor.memoize(("differentiable", backend.network), lambda: replace_inference_tensors(backend.network))
    return replace(backend, network=network, forward=network)


def replace_inference_tensors(network: Network) -> Network:
    """Return ``network`` or, if it holds inference tensors, a copy that has ordinary tensors in their place."""
    has_inference_tensors = any(tensor.is_inference() for tensor in _list_tensors(network))
    return copy_with_shared_weights(network) if has_inference_tensors else network


def copy_with_shared_weights(network: Network) -> Network:
    """Copy the layers, and share their tensors except inference tensors, which autograd cannot save."""
    shared = {id(tensor): tensor for tensor in _list_tensors(network) if not tensor.is_inference()}
    try:
        return copy.deepcopy(network, shared)
    except (TypeError, RuntimeError) as error:
        raise ShapevalError(f"This method needs a copy of the model, which failed: {summarize_error(error)}") from error


def _list_tensors(network: Network) -> list[Tensor]:
    attributes = [value for layer in network.modules() for value in vars(layer).values() if type(value) is Tensor]
    return [*network.parameters(), *network.buffers(), *attributes]


def split_rows(rows: slice, point_count: int) -> list[Span]:
    """Split ``rows`` of a group, which has ``point_count`` consecutive rows per sample, by sample.

    >>> split_rows(slice(2, 5), 3)
    [(0, slice(2, 3, None)), (1, slice(0, 2, None))]
    """
    return [
        (index, slice(max(0, rows.start - index * point_count), min(point_count, rows.stop - index * point_count)))
        for index in range(rows.start // point_count, (rows.stop - 1) // point_count + 1)
    ]


def average_over_points(
    queries: Sequence[Query],
    point_count: int,
    process: Callable[[list[Span], Tensor], Iterator[Tensor]],
    evaluations_per_point: int = 1,
) -> Tensor:
    """Average a per-point result over ``point_count`` points of each sample, in batches that span the samples.

    Args:
        queries: The samples.
        point_count: The number of points per sample.
        process: Takes the spans of one batch and its ``(B, T)`` targets, and yields a ``(B, ...)`` result per target.
        evaluations_per_point: The number of images that go through the model for each point.

    Returns:
        The means ``(N, T, ...)`` on the device.
    """
    predictor = queries[0].predictor
    targets = stack_targets(queries)

    def process_batch(rows: slice) -> tuple[slice, Tensor]:
        spans = split_rows(rows, point_count)
        sizes = [points.stop - points.start for _, points in spans]
        row_targets = targets[torch.arange(rows.start, rows.stop, device=targets.device) // point_count]
        sums = [torch.stack([part.sum(0) for part in result.split(sizes)]) for result in process(spans, row_targets)]
        return slice(spans[0][0], spans[-1][0] + 1), torch.stack(sums, dim=1)

    totals = None
    row_count = len(queries) * point_count
    for samples, sums in predictor.map_batches(row_count, process_batch, copy_count=evaluations_per_point):
        totals = sums.new_zeros(len(queries), *sums.shape[1:]) if totals is None else totals
        totals[samples] += sums
    for query in queries:
        query.evaluation_count += point_count * evaluations_per_point
    assert totals is not None
    return totals / point_count


def differentiate_images(predictor: Predictor, images: Tensor, targets: Tensor) -> Iterator[Tensor]:
    """Yield the gradients ``(B, C, H, W)`` of each column of the ``(B, T)`` targets."""
    backend = get_differentiable_backend(predictor, "gradients")
    inputs = images.detach().requires_grad_()
    logits = predictor.run_differentiable(inputs, backend.forward)
    return predictor.compute_gradients(logits, targets, inputs, backend.gradient_scale)


def compute_image_gradients(queries: Sequence[Query]) -> Tensor:
    """Return the gradients at the unperturbed images, summed over channels: ``(N, T, H, W)`` on the host."""
    predictor = queries[0].predictor

    def process_batch(rows: slice) -> Download:
        backend = get_differentiable_backend(predictor, "gradients")
        inputs = torch.stack([query.image for query in queries[rows]]).requires_grad_()
        logits = predictor.run_differentiable(inputs, backend.forward)
        cache_logits(queries[rows], logits)
        gradients = predictor.compute_gradients(logits, stack_targets(queries[rows]), inputs, backend.gradient_scale)
        return Download(torch.stack([gradient.sum(1) for gradient in gradients], dim=1))

    downloads = list(predictor.map_batches(len(queries), process_batch))
    for query in queries:
        query.evaluation_count += 1
    return torch.cat([download.get_result() for download in downloads])
