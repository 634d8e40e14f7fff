"""The model randomisation test (Adebayo et al. 2018): whether a map changes when the model's weights do."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import interpolate
from torch.nn.modules.module import register_module_forward_pre_hook

from shapeval.classifier.random_weights import randomise_classifier, use_weights
from shapeval.explainers import Control, Explainer
from shapeval.explainers.learned import LearnedExplainer
from shapeval.inference import Predictor, ScoreRequest
from shapeval.metrics.base import Measurement
from shapeval.metrics.ground_truth import compute_correlation
from shapeval.metrics.method_metric import MethodMetric, explain_variants
from shapeval.query import Query
from shapeval.transfer import upload_tensor

SCORE_NAMES = {False: "randomisation", True: "randomisation_head"}
"""By whether only the head is reinitialised."""
MAX_DRAW_COUNT = 3
PROBE_GRID_SIZE = 4
MAX_RESPONSE_CORRELATION = 0.6
"""A copy whose response to occlusion follows the trained model's more closely may rightly get the same map."""


class Randomisation(MethodMetric):
    """The Spearman correlation of a map of the logit with that of a copy whose weights, or whose head, are random.

    A map that only changes its sign, as Eigen-CAM's can, counts as unchanged, unless the copy's response does the same.
    A sample gets no score if every copy responds to occlusion as the trained model does, as through a fixed feature
    that has no weights. Nor do controls, plug-ins that never call this model, and learned explainers, which would have
    to be trained again for the copy.

    Args:
        adaptive: Whether to run on only as many samples as decide the check.
    """

    cache_name = "Randomisation"

    def __init__(self, adaptive: bool = True) -> None:
        self.is_adaptive = adaptive
        super().__init__(dict.fromkeys(SCORE_NAMES.values(), False))

    def measure_method(
        self, explainer: Explainer, queries: Sequence[Query], maps: Sequence[Tensor]
    ) -> list[Measurement]:
        measurements = [Measurement() for _ in queries]
        trained = queries[0].predictor
        has_weights = next(trained.classifier.network.parameters(), None) is not None
        if isinstance(explainer, Control | LearnedExplainer) or not has_weights:
            return measurements
        with trained.use_output("logit"):
            originals = explain_variants(explainer, [(query, query.create_variant()) for query in queries])
        for is_head_only, name in SCORE_NAMES.items():
            predictors = [_select_randomised_predictor(query, is_head_only) for query in queries]
            for predictor in filter(None, dict.fromkeys(predictors)):
                indices = [index for index, other in enumerate(predictors) if other is predictor]
                randomised_maps = _explain_on_copy(explainer, [queries[index] for index in indices], predictor)
                for index, values in zip(indices, randomised_maps, strict=False):
                    correlations = compute_rank_correlation(values, originals[index])
                    is_inverted = _correlate_responses(queries[index], predictor) < -MAX_RESPONSE_CORRELATION
                    measurements[index].scores[name] = correlations.where(is_inverted, correlations.abs())
        return measurements


def compute_rank_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Spearman's correlation of maps ``(T, H, W)``. It is 0 for a constant map.

    >>> compute_rank_correlation(torch.tensor([[[1.0, 2.0, 9.0]]]), torch.tensor([[[3.0, 2.0, 1.0]]])).round().item()
    -1.0
    """
    first, second = (torch.from_numpy(rankdata(maps.flatten(1), axis=1)) for maps in (first, second))
    return compute_correlation(first, second)


def _explain_on_copy(explainer: Explainer, queries: Sequence[Query], predictor: Predictor) -> list[Tensor]:
    """Return the maps under the copy's ``predictor``, or none if ``explainer`` is a plug-in with another model."""
    variants = [(query, query.create_variant(predictor=predictor)) for query in queries]
    if not explainer.uses_plugin():
        if explainer.backend_purpose is not None:
            expected_count = len(queries) * explainer.estimate_evaluations(queries[0])
            predictor.expect_evaluations("fp32", explainer.backend_purpose, expected_count)
        with predictor.activate():
            return explain_variants(explainer, variants)
    # A plug-in may hold its own reference to the trained model.
    networks = queries[0].predictor.classifier.network, predictor.classifier.network
    called_ids: set[int] = set()
    evaluation_count = predictor.evaluation_count
    with ExitStack() as stack:
        stack.enter_context(predictor.activate())
        stack.enter_context(use_weights(*networks))
        stack.enter_context(register_module_forward_pre_hook(lambda module, _: called_ids.add(id(module))))
        maps = explain_variants(explainer, variants)
    was_called = any(id(module) in called_ids for network in networks for module in network.modules())
    return maps if was_called or predictor.evaluation_count > evaluation_count else []


def _select_randomised_predictor(query: Query, is_head_only: bool) -> Predictor | None:
    """Return the first of a few copies whose response to this image is unrelated to the trained one, or inverted."""
    trained = query.predictor

    def create_predictor(draw_index: int) -> Predictor:
        seed = query.seed * MAX_DRAW_COUNT + draw_index + 1
        classifier = randomise_classifier(trained.classifier, len(query.logits), is_head_only, seed)
        return Predictor(classifier, query.image, "logit", trained.get_batch_size(), trained.on_batch)

    inverted = None
    for draw_index in range(MAX_DRAW_COUNT):
        predictor = trained.memoize(("randomised", is_head_only, draw_index), partial(create_predictor, draw_index))
        correlations = _correlate_responses(query, predictor)
        if correlations.abs().mean() <= MAX_RESPONSE_CORRELATION:
            return predictor
        if inverted is None and correlations.max() <= MAX_RESPONSE_CORRELATION:
            inverted = predictor
    return inverted


def _correlate_responses(query: Query, predictor: Predictor) -> Tensor:
    return compute_correlation(_get_occluded_logits(query, predictor), _get_occluded_logits(query, query.predictor))


def _get_occluded_logits(query: Query, predictor: Predictor) -> Tensor:
    """Return the targets' logits, ``(T, cells)``, with each cell of a coarse grid replaced by the mean colour."""

    def compute_logits() -> Tensor:
        cells = torch.eye(PROBE_GRID_SIZE**2).view(-1, 1, PROBE_GRID_SIZE, PROBE_GRID_SIZE)
        masks = upload_tensor(interpolate(cells, query.image.shape[1:]).bool(), query.image.device)
        colour = query.reference.colour_for(query.image)
        query.evaluation_count += len(masks)
        request = ScoreRequest(len(masks), lambda items: colour.where(masks[items], query.image), targets=None)
        with predictor.activate():
            return predictor.compute_scores([request])[0][:, query.target_indices].T

    return query.memoize(("occluded_logits", predictor), compute_logits)
