"""The input of explainers and metrics: one sample, its target classes, and access to the model."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from shapeval.classifier import Classifier, Output, Target
from shapeval.classifier.classifier import NON_FINITE_MESSAGE
from shapeval.errors import ShapevalError
from shapeval.hashing import hash_json, hash_tensors
from shapeval.inference import Predictor, ScoreRequest, ScoreTask, gather_tasks, wait_for_result
from shapeval.perturbations import Perturbation
from shapeval.reference import Reference
from shapeval.sample import Sample
from shapeval.transfer import upload_stack, upload_tensor

T = TypeVar("T")
MakeTensor = Callable[[slice], Tensor]
"""Builds a slice of a sequence of images or masks on the device. A mask is true where a pixel is removed."""

HOST_FILL_CHUNK_SIZE = 16
"""The masks per sample whose fill is computed on the host pool at a time."""
TIE_MARGIN = 0.01
"""Float16 logits select the targets only if their gaps exceed this fraction of the largest magnitude."""


class Query:
    """One sample to explain or score. It is the argument of ``Explainer.attribute`` and ``Metric.measure``.

    Args:
        predictor: Runs the model. It must be active while the query is used.
        sample: The sample, usually on the host.
        reference: The reference set.
        target: Which classes to explain.
        label: The index of the true class among the model's outputs, if known.
        seed: The job's seed.
        image: ``sample.image`` on the device, if it is there already.

    Attributes:
        image: ``(C, H, W)`` in [0, 1], on the model's device.
        reference: The reference set, with the mean ``colour`` and the background ``images``.
        host_sample: The sample as it was read.
        evaluation_count: The evaluations requested so far. A score that is reused counts each time.
    """

    def __init__(
        self,
        predictor: Predictor,
        sample: Sample,
        reference: Reference,
        target: Target = "predicted",
        label: int | None = None,
        seed: int = 0,
        image: Tensor | None = None,
    ) -> None:
        self.predictor = predictor
        self.host_sample = sample
        self.reference = reference
        self.target = target
        self.label = label
        self.seed = seed
        self.image = upload_tensor(sample.image, predictor.device) if image is None else image
        self.evaluation_count = 0
        self.known_logits: Tensor | None = None
        self._memo: dict[Hashable, Any] = {}

    @cached_property
    def sample(self) -> Sample:
        """The sample with its mask, truth and original on the model's device."""
        tensors: dict[str, Any] = {"image": self.image}
        for name in ("original", "mask", "truth"):
            tensor = getattr(self.host_sample, name)
            tensors[name] = None if tensor is None else upload_tensor(tensor, self.image.device)
        return replace(self.host_sample, **tensors)

    @property
    def classifier(self) -> Classifier:
        """The model. Calling it on images in [0, 1] returns the explained scores, and counts towards the cost."""
        return _CountingClassifier(self)

    @property
    def logits(self) -> Tensor:
        """The ``(K,)`` logits of the unperturbed image, on the host."""
        predict_queries([self])
        assert self.known_logits is not None
        return self.known_logits

    @cached_property
    def target_indices(self) -> list[int]:
        """The indices of the T explained classes."""
        classifier = self.predictor.classifier
        classes = classifier.get_class_index(len(self.logits))
        if self.target == "positive" and classifier.head == "softmax" and not classes.find_indices("positive"):
            raise ShapevalError("Target 'positive' needs independent outputs. Set head='multilabel', or use top-K.")
        return classes.select_targets(self.target, self.logits, self.label)

    @cached_property
    def targets(self) -> Tensor:
        """The indices of the explained classes as a ``(T,)`` tensor on the model's device."""
        return upload_tensor(torch.tensor(self.target_indices), self.image.device)

    def compute_scores(self, item_count: int, make_images: MakeTensor) -> Tensor:
        """Score many images on the optimised backend, in full batches.

        Args:
            item_count: The number of images.
            make_images: Builds the images ``(B, C, H, W)`` of a slice of ``range(item_count)`` on the device.

        Returns:
            The targets' scores, ``(item_count, T)`` float64 on the host.

        Raises:
            ShapevalError: If the model fails, or returns NaN or infinity.
        """
        if item_count < 1:
            raise ShapevalError(f"item_count must be at least 1, but got {item_count}.")
        return self.predictor.compute_scores([self.create_request(item_count, make_images)])[0]

    def derive_seed(self, description: object) -> int:
        """Return the seed of a method or metric. It depends on the pixels, and not on the rank, order or group."""
        return int(hash_json(self.seed, self._image_hash, description)[:8], 16)

    @cached_property
    def _image_hash(self) -> str:
        return hash_tensors(self.host_sample.image)

    def create_variant(
        self, image: Tensor | None = None, targets: list[int] | None = None, predictor: Predictor | None = None
    ) -> "Query":
        """Return a query with the same seeds, and with another image on the device, other classes or another model."""
        sample = (
            self.host_sample
            if image is None
            else Sample(
                self.host_sample.name, image.cpu(), regions=self.host_sample.regions if targets is None else None
            )
        )
        targets = targets or self.target_indices
        image = self.image if image is None else image
        query = Query(predictor or self.predictor, sample, self.reference, targets, self.label, self.seed, image)
        query.target_indices = targets
        query._image_hash = self._image_hash
        return query

    def memoize(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of ``compute``, which runs once per sample for each ``key``."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def create_request(self, item_count: int, make_images: MakeTensor, copy_count: int = 1) -> ScoreRequest:
        """Return a request for the targets' scores, and add it to this sample's cost."""
        self.evaluation_count += item_count * copy_count
        return ScoreRequest(item_count, make_images, self.targets, copy_count)

    def score_images(self, item_count: int, make_images: MakeTensor, copy_count: int = 1) -> ScoreTask[Tensor]:
        """Return a task for the ``(item_count, T)`` scores of items of ``copy_count`` images each."""
        return wait_for_result(self.create_request(item_count, make_images, copy_count))

    def score_original(self) -> ScoreTask[Tensor]:
        """Return ``f(x)`` as ``(T,)``, by the backend of the perturbed images so that no change gives a drop of 0."""
        self.evaluation_count += 1
        logits = yield from self.fetch_original_logits()
        return self.predictor.classifier.convert_logits(logits, self.predictor.output)[self.target_indices]

    def fetch_original_logits(self) -> ScoreTask[Tensor]:
        """Return the ``(K,)`` logits of the unperturbed image in the precision in effect. They are computed once."""
        key = "logits", self.predictor.precision
        if self.predictor.precision == "fp32" and self.known_logits is not None:
            return self.known_logits
        if key not in self._memo:
            self._memo[key] = (yield from wait_for_result(self.create_logits_request()))[0]
        return self._memo[key]

    def create_logits_request(self) -> ScoreRequest:
        """Return a request for all logits of the unperturbed image."""
        return ScoreRequest(1, lambda _: self.image[None], targets=None)

    def bind_perturbation(self, perturbation: Perturbation) -> ScoreTask["RemovalGame"]:
        """Return the game of this sample under ``perturbation``. A built-in one is prepared once per sample."""
        if perturbation.uses_plugin():  # It may draw from the global generators, which are seeded for each use.
            return RemovalGame(self, perturbation, perturbation.bind(self.image, self.reference), {})
        key = "perturbation", perturbation
        if key not in self._memo:
            if perturbation.host_stage is None:
                remove = perturbation.bind(self.image, self.reference)
            else:
                future = self.predictor.submit_to_host(perturbation.bind, self.image, self.reference)
                remove = yield from wait_for_result(future)
            self._memo[key] = remove, {}
        return RemovalGame(self, perturbation, *self._memo[key])


class RemovalGame:
    """The cooperative game of one sample: the targets' scores with sets of pixels removed."""

    def __init__(
        self,
        query: Query,
        perturbation: Perturbation,
        remove: Callable[[Tensor], Tensor],
        empty_scores: dict[str, Tensor],
    ) -> None:
        self.query = query
        self.remove = remove
        self.copy_count = perturbation.count_copies(query.reference)
        self.fills_on_host = perturbation.host_stage == "fill" and not perturbation.uses_plugin()
        self.empty_scores = empty_scores

    def score_masks(self, mask_count: int, make_masks: MakeTensor) -> ScoreTask[Tensor]:
        """Return the ``(mask_count, T)`` scores. ``make_masks`` builds ``(B, H, W)`` bool, true where removed."""
        query = self.query
        if not self.fills_on_host:
            return (
                yield from query.score_images(mask_count, lambda items: self.remove(make_masks(items)), self.copy_count)
            )
        scores = []
        for start in range(0, mask_count, HOST_FILL_CHUNK_SIZE):
            masks = make_masks(slice(start, min(mask_count, start + HOST_FILL_CHUNK_SIZE)))
            images = torch.cat((yield [query.predictor.submit_to_host(self.remove, mask[None]) for mask in masks]))
            scores.append((yield from query.score_images(len(images), images.__getitem__)))
        return torch.cat(scores)

    def score_endpoints(self) -> ScoreTask[Tensor]:
        """Return the ``(2, T)`` scores with everything removed and with nothing removed. Each is computed once."""
        return torch.stack((yield from gather_tasks(self._score_empty(), self.query.score_original())))

    def _score_empty(self) -> ScoreTask[Tensor]:
        image = self.query.image
        precision = self.query.predictor.precision
        if precision in self.empty_scores:
            self.query.evaluation_count += self.copy_count
        else:
            scores = yield from self.score_masks(1, lambda _: torch.ones_like(image[:1], dtype=torch.bool))
            self.empty_scores[precision] = scores[0]
        return self.empty_scores[precision]


class _CountingClassifier(Classifier):
    """The classifier as a plug-in sees it: it returns the job's ``output``, and counts the evaluations."""

    def __init__(self, query: Query) -> None:
        classifier = query.predictor.classifier
        vars(self).update(vars(classifier), classes=classifier.classes or classifier.get_class_index(len(query.logits)))
        self._query = query

    def compute_logits(self, images: Tensor) -> Tensor:
        logits = super().compute_logits(images)
        self._query.evaluation_count += len(images)
        self._query.predictor.add_evaluations(len(images))
        return logits

    def convert_logits(self, logits: Tensor, output: Output | None = None) -> Tensor:
        return super().convert_logits(logits, output or self._query.predictor.output)


def create_queries(
    predictor: Predictor,
    samples: Sequence[Sample],
    reference: Reference,
    target: Target = "predicted",
    labels: Sequence[int | None] | None = None,
    seed: int = 0,
) -> list[Query]:
    """Create a query per sample, and upload the images in one transfer."""
    images = upload_stack([sample.image for sample in samples], predictor.device)
    return [
        Query(predictor, sample, reference, target, label, seed, image)
        for sample, label, image in zip(samples, labels or [None] * len(samples), images, strict=True)
    ]


def predict_queries(queries: Sequence[Query]) -> None:
    """Compute in float32, in shared batches, the logits that the queries lack."""
    missing = [query for query in queries if query.known_logits is None]
    if missing:
        predictor = missing[0].predictor
        with predictor.use_precision("fp32"):
            results = predictor.compute_scores([query.create_logits_request() for query in missing])
        for query, logits in zip(missing, results, strict=True):
            query.known_logits = logits[0]


def cache_logits(queries: Sequence[Query], logits: Tensor) -> None:
    """Keep the ``(N, K)`` logits of the unperturbed images from a method's own forward pass, to save another pass."""
    if all(query.known_logits is not None for query in queries):
        return
    logits = logits.detach().cpu().double()
    is_reliable = logits.isfinite().all(1)
    if queries[0].predictor.precision == "fp32":
        if not is_reliable.all():
            raise ShapevalError(NON_FINITE_MESSAGE)
    elif queries[0].target == "predicted" and logits.shape[1] > 1:
        top_two = logits.topk(2).values
        is_reliable &= top_two[:, 0] - top_two[:, 1] > TIE_MARGIN * logits.abs().amax(1)
    elif str(queries[0].target).startswith("top"):
        is_reliable[:] = False
    for query, row, is_row_reliable in zip(queries, logits, is_reliable.tolist(), strict=True):
        if is_row_reliable and query.known_logits is None:
            query.known_logits = row
    predict_queries(queries)


def stack_targets(queries: Sequence[Query]) -> Tensor:
    """Return the queries' targets as ``(N, T)`` on the device."""
    return upload_tensor(torch.tensor([query.target_indices for query in queries]), queries[0].image.device)
