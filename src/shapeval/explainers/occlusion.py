"""Occlusion (Zeiler and Fergus 2014): the drop in the score when a window is removed."""

from pydantic import PositiveInt
from torch import Tensor

from shapeval.explainers.windows import SlidingWindowExplainer
from shapeval.inference import ScoreTask, gather_tasks
from shapeval.perturbations import PerturbationOption
from shapeval.query import Query


class Occlusion(SlidingWindowExplainer):
    """Each pixel gets the mean drop in the score over the windows that cover it."""

    cache_name = "Occlusion"
    precision_check = "small_removals"

    patch: PositiveInt = 16
    stride: PositiveInt = 8
    perturbation: PerturbationOption = "mean"

    def estimate_evaluations(self, query: Query) -> int:
        return super().estimate_evaluations(query) * self.perturbation.count_copies(query.reference)

    def create_task(self, query: Query) -> ScoreTask[Tensor]:
        grid = self.get_window_grid(query)
        game = yield from query.bind_perturbation(self.perturbation)
        original, scores = yield from gather_tasks(
            query.score_original(), game.score_masks(len(grid), grid.build_masks)
        )
        return grid.average_over_windows(original - scores)
