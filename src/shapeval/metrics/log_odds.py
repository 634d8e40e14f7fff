"""The drop in the log-odds when a small patch covers the map's maximum."""

import torch
from torch import Tensor

from shapeval.classifier.classifier import compute_log_odds
from shapeval.errors import ShapevalError
from shapeval.inference import ScoreRequest, ScoreTask, gather_tasks, wait_for_result
from shapeval.metrics.base import Measurement, PerturbationMetric
from shapeval.perturbations import get_perturbation
from shapeval.query import Query
from shapeval.transfer import upload_tensor

PATCH_SIZE = 9


def find_peak(values: Tensor) -> Tensor:
    """Return the row and column of the maximum of ``(H, W)``. Among tied maxima, it is the one nearest their centroid.

    >>> find_peak(torch.ones(3, 5)).tolist()
    [1, 2]
    """
    maxima = (values == values.max()).nonzero()
    return maxima[(maxima - maxima.double().mean(0)).square().sum(1).argmin()]


class LogOdds(PerturbationMetric):
    """The CPDA paper's test, with a 9 x 9 patch of the mean colour."""

    cache_name = "LogOdds"
    reads_annotations = False

    def __init__(self) -> None:
        super().__init__({"log_odds": True})
        self.perturbation = get_perturbation("mean")

    def check(self, query: Query) -> None:
        if query.predictor.classifier.head == "scores":
            raise ShapevalError("Metric 'log_odds' requires probabilities, but the model has head='scores'.")

    def estimate_evaluations(self, query: Query) -> int:
        return len(query.target_indices)

    def create_task(self, query: Query, maps: Tensor) -> ScoreTask[Measurement]:
        self.check(query)
        masks = torch.zeros(maps.shape, dtype=torch.bool)
        for mask, values in zip(masks, maps, strict=True):
            top, left = (find_peak(values) - PATCH_SIZE // 2).tolist()
            mask[max(top, 0) : top + PATCH_SIZE, max(left, 0) : left + PATCH_SIZE] = True
        masks = upload_tensor(masks, query.image.device)
        game = yield from query.bind_perturbation(self.perturbation)
        query.evaluation_count += len(masks)
        request = ScoreRequest(len(masks), lambda items: game.remove(masks[items]), targets=None)
        original, covered = yield from gather_tasks(query.fetch_original_logits(), wait_for_result(request))
        targets = torch.tensor(query.target_indices)
        is_softmax = query.predictor.classifier.head == "softmax"
        original_odds = compute_log_odds(original.expand_as(covered), targets, is_softmax)
        return Measurement({self.label: original_odds - compute_log_odds(covered, targets, is_softmax)})
