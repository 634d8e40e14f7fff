"""The interface of an explainer."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from shapeval.errors import NonFiniteMapError, ShapevalError
from shapeval.inference import PrecisionCheck, Purpose, ScoreTask, run_lockstep
from shapeval.options import Options
from shapeval.query import Query, predict_queries
from shapeval.seeding import seed_global_rng

BACKWARD_COST = 2
"""The cost of a backward pass, in model evaluations."""
SATURATION_MARGIN = 1e-12
ROUNDING_RANGE = 1e-15
"""Float64 probabilities near 1 differ by multiples of 1e-16."""


@dataclass
class Attribution:
    """The result of a method for one sample.

    Attributes:
        values: ``(T, H, W)``, one map per target.
        extras: Further outputs of the method, with T as their first dimension.
    """

    values: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)


class Explainer(Options):
    """Compute attribution maps. A subclass declares its options as fields and implements :meth:`attribute`.

    Example:
        >>> class Brightness(Explainer):
        ...     power: float = 1
        ...
        ...     def attribute(self, query):
        ...         return (query.image.mean(0) ** self.power).expand(len(query.targets), -1, -1)
        >>> Brightness(power=2).power
        2.0
    """

    # How precision="auto" tests this method. With None, it always runs in float32.
    precision_check: ClassVar[PrecisionCheck | None] = None
    # The kind of backend that its evaluations use, if any.
    backend_purpose: ClassVar[Purpose | None] = "scores"
    # Whether its own forward pass gives the logits of the unperturbed image.
    computes_logits: ClassVar[bool] = False

    @abstractmethod
    def attribute(self, query: Query) -> Tensor | Attribution:
        """Compute the maps of one sample. The global generators of torch and NumPy are seeded for it.

        Args:
            query: The sample, with its ``image``, ``targets``, ``classifier`` and ``reference``.

        Returns:
            One map per target, ``(T, H, W)``, on any device.
        """

    def attribute_batch(self, queries: Sequence[Query]) -> Sequence[Tensor | Attribution]:
        """Compute the maps of several samples of one shape. The default is a seeded loop over :meth:`attribute`.

        Args:
            queries: The samples. A sample's maps must not depend on the other samples.

        Returns:
            One result per query.
        """
        results = []
        for query in queries:
            with seed_global_rng(self.derive_seed(query), query.image.device):
                results.append(self.attribute(query))
        return results

    def check(self, query: Query) -> None:
        """Raise a ShapevalError if this method does not support such a model or image. It runs before any slow work."""

    def estimate_evaluations(self, query: Query) -> int:
        """Return roughly how many images the method evaluates per sample, to size groups and show progress."""
        return 1

    def estimate_round_size(self, query: Query) -> int:
        """Return how many images the method can evaluate before it needs their scores."""
        return self.estimate_evaluations(query)

    def get_input_hash(self, query: Query) -> object:
        """Return JSON that identifies any input besides the options, the model and the sample, such as a file."""
        return None

    def prefetch(self, query: Query) -> None:
        """Start host work for ``query`` on the predictor's pool, while earlier methods run."""

    def is_batched(self) -> bool:
        """Return whether :meth:`attribute_batch` does more than loop over the samples."""
        return type(self).attribute_batch is not Explainer.attribute_batch

    def derive_seed(self, query: Query) -> int:
        """Return the seed of this method's random draws for ``query``."""
        return query.derive_seed(self.describe())


class BatchedExplainer(Explainer):
    """A built-in method whose batches span samples.

    A subclass by a user, or a method with a user's perturbation, runs one sample at a time under seeded global
    generators.
    """

    @abstractmethod
    def attribute_group(self, queries: Sequence[Query]) -> Sequence[Tensor | Attribution]:
        """Compute the maps of ``queries`` without drawing from the global generators."""

    def attribute(self, query: Query) -> Tensor | Attribution:
        return self.attribute_group([query])[0]

    def attribute_batch(self, queries: Sequence[Query]) -> Sequence[Tensor | Attribution]:
        if not self.is_batched():
            return super().attribute_batch(queries)
        if queries[0].target != "positive":
            return self.attribute_group(queries)
        predict_queries(queries)  # A batch needs equal target counts, and here they depend on the predictions.
        results: dict[int, Tensor | Attribution] = {}
        for target_count in {len(query.target_indices) for query in queries}:
            group = {index: query for index, query in enumerate(queries) if len(query.target_indices) == target_count}
            results.update(zip(group, self.attribute_group(list(group.values())), strict=True))
        return [results[index] for index in range(len(queries))]

    def is_batched(self) -> bool:
        return not self.uses_plugin()


class ScoreExplainer(BatchedExplainer):
    """A method that needs only the model's scores. It is per-sample code that yields requests."""

    precision_check: ClassVar[PrecisionCheck | None] = "large_removals"

    @abstractmethod
    def create_task(self, query: Query) -> ScoreTask[Tensor | Attribution]:
        """Return the task that computes the maps of one sample."""

    def attribute_group(self, queries: Sequence[Query]) -> Sequence[Tensor | Attribution]:
        results = run_lockstep(queries[0].predictor, [self.create_task(query) for query in queries])
        for query, result in zip(queries, results, strict=True):
            _reject_saturated_maps(query, result.values if isinstance(result, Attribution) else result)
        return results


def _reject_saturated_maps(query: Query, maps: Tensor) -> None:
    """Raise if a map holds only rounding error, because the probability is 0 or 1 on every perturbed image."""
    classifier = query.predictor.classifier
    if query.predictor.output == "logit" or classifier.head == "scores":
        return
    for target, values in zip(query.target_indices, maps, strict=True):
        minimum, maximum = map(float, values.float().aminmax())
        if maximum - minimum < ROUNDING_RANGE:
            probability = float(classifier.convert_logits(query.logits)[target])
            if probability > 1 - SATURATION_MARGIN or (probability < SATURATION_MARGIN and maximum == minimum):
                raise ShapevalError(
                    f"The probability of class {target} is saturated at {probability:.0f}, so no perturbation changes "
                    "it and the map is empty. Set output='logit' (--output logit)."
                )


def compute_attributions(explainer: Explainer, queries: Sequence[Query]) -> list[Attribution]:
    """Run ``explainer``, and return its validated results as float32 on the host."""
    name = type(explainer).__name__
    results = explainer.attribute_batch(queries)
    if len(results) != len(queries):
        raise ShapevalError(f"{name}.attribute_batch must return {len(queries)} results, but returned {len(results)}.")
    attributions = []
    for query, result in zip(queries, results, strict=True):
        attribution = result if isinstance(result, Attribution) else Attribution(torch.as_tensor(result))
        values = _to_host(attribution.values)
        expected_shape = (len(query.target_indices), *query.image.shape[1:])
        if values.shape != expected_shape:
            raise ShapevalError(f"{name} must return maps of shape {expected_shape}, not {tuple(values.shape)}.")
        if not math.isfinite(values.sum()):
            raise NonFiniteMapError(f"{name} returned a map with NaN or infinity.")
        attributions.append(Attribution(values, {key: _to_host(extra) for key, extra in attribution.extras.items()}))
    return attributions


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()
