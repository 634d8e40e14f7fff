"""The metrics as torchmetrics objects, for a user's own loop."""

from collections.abc import Callable
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from shapeval.classifier import Classifier, Output
from shapeval.errors import ShapevalError
from shapeval.evaluation import Evaluator, Plan
from shapeval.images import validate_images
from shapeval.inference import Precision
from shapeval.loading import to_classifier
from shapeval.metrics import MethodMetric, Metric
from shapeval.metrics.base import PerturbationMetric
from shapeval.options import Spec, is_plugin
from shapeval.query import Query, predict_queries
from shapeval.reference import Reference
from shapeval.sample import Sample

MISSING_MODEL_MESSAGE = "This metric runs the model, but model=None. Pass the model to MapMetric."


class MapMetric(torchmetrics.Metric):
    """Score batches of maps with any shapeval metric, and average the scores over images and processes.

    Args:
        metric: A name such as ``relevance_gain``, a mapping with options, or a ``shapeval.metrics.Metric``.
        model: The model, as for :func:`shapeval.explain`. Metrics against masks or ground truth need none.
        background: Typical images ``(N, C, H, W)`` in [0, 1], as the reference set.
        output: Whether the model's ``probability`` or its ``logit`` is scored.
        precision: As for :func:`shapeval.explain`.
        seed: The seed of the metric's random draws.
        **kwargs: Arguments of ``torchmetrics.Metric``.

    Raises:
        ShapevalError: If ``metric`` is invalid, or scores no maps.

    Example:
        >>> metric = MapMetric("mass")
        >>> metric.update(torch.tensor([[[3.0, 1.0]]]), masks=torch.tensor([[[True, False]]]))
        >>> metric.compute()
        {'mass': tensor(0.7500, dtype=torch.float64)}
    """

    is_differentiable = False
    full_state_update = False
    total: Tensor
    sample_count: Tensor

    def __init__(
        self,
        metric: Spec | Metric,
        model: str | Classifier | Callable[[Tensor], Any] | None = None,
        background: Tensor | None = None,
        output: Output = "probability",
        precision: Precision = "auto",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.plan = Plan([], [metric], output=output, precision=precision, seed=seed)
        self.metric = next(iter(self.plan.metrics.values()))
        if self.metric.subject:
            raise ShapevalError(f"metric={metric!r} scores perturbations, not maps. Run it with `shapeval evaluate`.")
        if isinstance(self.metric, MethodMetric):
            raise ShapevalError(f"metric={metric!r} needs the method, not only its maps. Use shapeval.evaluate().")
        self.has_model = model is not None
        self.classifier = _MissingClassifier() if model is None else to_classifier(model)
        preprocessing = self.classifier.preprocessing
        self.reference = Reference.from_mean(preprocessing.mean)
        if background is not None:
            self.reference = Reference.from_images(validate_images(background, preprocessing))
        self.add_state("total", torch.zeros(len(self.metric.higher), dtype=torch.float64), "sum")
        self.add_state("sample_count", torch.tensor(0), "sum")
        # MetricCollection merges metrics whose states are equal after the first update. NaN equals nothing.
        self.add_state("compute_group_guard", torch.tensor(torch.nan), "sum")

    def update(
        self,
        maps: Tensor,
        images: Tensor | None = None,
        targets: Tensor | None = None,
        masks: Tensor | None = None,
        truths: Tensor | None = None,
    ) -> None:
        """Add a batch.

        Args:
            maps: ``(N, H, W)``, or ``(N, T, H, W)`` for T classes per image.
            images: ``(N, C, H, W)`` in [0, 1], for metrics that run the model.
            targets: ``(N,)`` or ``(N, T)``, the class of each map. The default is the predicted class.
            masks: ``(N, H, W)``, true on the object, for ``pointing`` and ``mass``.
            truths: Ground-truth maps shaped like ``maps``, for ``residual`` and ``residual_positive``.

        Raises:
            ShapevalError: If the shapes do not match, or an input that the metric needs is missing.
        """
        if not self.has_model and isinstance(self.metric, PerturbationMetric):
            raise ShapevalError(MISSING_MODEL_MESSAGE)
        maps = _add_target_axis(torch.as_tensor(maps)).detach().float().cpu()
        uses_model = self.has_model and self.metric.backend_purpose is not None
        samples = self._create_samples(maps, images, masks, truths, uses_model)
        target_rows = self._resolve_targets(maps, targets, uses_model)
        evaluator = Evaluator(self.plan, self.classifier, self.reference, samples[0], sample_count=len(samples))
        step = evaluator.create_steps()[1][0]
        with evaluator.open_group(samples) as queries:
            if uses_model:
                predict_queries(queries)
            for index, query in enumerate(queries):
                if target_rows is not None:
                    query.target_indices = target_rows[index]
                if uses_model:
                    self._index_by_class(query)
            evaluator.announce_work([(step, queries)], len(queries))
            measurements = [outcome.get_value() for _, outcome in evaluator.measure(step, queries, list(maps))]
        for measurement in measurements:
            if measurement.scores:
                means = [measurement.scores[name].double().mean() for name in self.metric.higher]
                self.total += torch.stack(means).to(self.total.device)
                self.sample_count += 1

    def compute(self) -> dict[str, Tensor]:
        """Average the scores.

        Returns:
            By score name, the mean over the images to which the metric applies.
        """
        return dict(zip(self.metric.higher, self.total / self.sample_count, strict=True))

    def _create_samples(
        self, maps: Tensor, images: Tensor | None, masks: Tensor | None, truths: Tensor | None, uses_model: bool
    ) -> list[Sample]:
        spatial_shape = (len(maps), *maps.shape[2:])
        if not maps.isfinite().all():
            raise ShapevalError("maps contains NaN or infinity.")
        if images is None and uses_model:
            raise ShapevalError(f"The metric '{self.metric.label}' runs the model, but images=None.")
        if images is None:
            images = torch.zeros(()).expand(len(maps), 1, *maps.shape[2:])
        images = validate_images(images, self.classifier.preprocessing)
        _require_shape("images, without their channels,", images[:, 0].shape, spatial_shape)
        samples = [Sample(str(index), image) for index, image in enumerate(images)]
        if masks is not None:
            _require_shape("masks", masks.shape, spatial_shape)
            for sample, mask in zip(samples, masks.bool().cpu(), strict=True):
                sample.mask = mask
        if truths is not None and (not uses_model or is_plugin(type(self.metric))):
            _require_shape("truths", _add_target_axis(truths).shape, tuple(maps.shape))
            for sample, truth in zip(samples, _add_target_axis(truths).cpu(), strict=True):
                sample.truth = truth
        return samples

    def _index_by_class(self, query: Query) -> None:
        """Validate the targets of ``query``, and move each ground-truth map to the row of its class."""
        classes = self.classifier.get_class_index(len(query.logits))
        indices = [classes.get_index(target) for target in query.target_indices]
        sample = query.host_sample
        if sample.truth is not None:
            truth = sample.truth.new_zeros(len(classes), *sample.truth.shape[1:])
            truth[indices] = sample.truth
            sample.truth = truth

    def _resolve_targets(self, maps: Tensor, targets: Tensor | None, uses_model: bool) -> list[list[int]] | None:
        """Return each image's classes, or None for the predicted class. Without a model, they index the maps."""
        if not uses_model:
            return [list(range(maps.shape[1]))] * len(maps)
        if targets is None and maps.shape[1] == 1:
            return None
        if targets is None:
            raise ShapevalError(f"maps has {maps.shape[1]} maps per image, but targets=None. Pass their classes.")
        targets = torch.as_tensor(targets)
        targets = targets[:, None] if targets.ndim == 1 else targets
        _require_shape("targets", targets.shape, tuple(maps.shape[:2]))
        return targets.tolist()


def _add_target_axis(maps: Tensor) -> Tensor:
    if maps.ndim not in (3, 4) or not maps.numel():
        raise ShapevalError(f"Maps must be (N, H, W) or (N, T, H, W), but got {tuple(maps.shape)}.")
    return maps[:, None] if maps.ndim == 3 else maps


def _require_shape(name: str, actual: torch.Size, expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise ShapevalError(f"{name} must have the shape {expected} to match maps, but got {tuple(actual)}.")


def _reject_missing_model(images: Tensor) -> Tensor:
    raise ShapevalError(MISSING_MODEL_MESSAGE)


class _MissingClassifier(Classifier):
    """The classifier for ``model=None``. It raises only when a metric calls it."""

    def __init__(self) -> None:
        super().__init__(_reject_missing_model, 0, 1, head="scores")

    def verify_model(self, image: Tensor) -> None:
        pass
