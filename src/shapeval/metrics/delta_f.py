"""The drop in the score when the object is removed. It scores a perturbation, not a map."""

from typing import Any

import torch
from torch import Tensor

from shapeval.explainers.windows import compute_cell_indices
from shapeval.inference import ScoreTask, gather_tasks
from shapeval.metrics.base import Measurement, Metric, PerturbationMetric
from shapeval.perturbations import instantiate_perturbation
from shapeval.query import Query
from shapeval.transfer import upload_tensor

GRID_ROWS = 14
GRID_COLUMNS = 11
DEFAULT_PERTURBATIONS = ("mdp", "median-dp", "black", "white", "blur-15", "telea", "navier-stokes")


class DeltaF(PerturbationMetric):
    """The mean drop as the object's pixels in each grid cell are removed, and the drop when all of them are.

    Without a mask, the object is the whole image.

    Args:
        perturbation: The perturbation to score.
    """

    cache_name = "DeltaF"

    def __init__(self, perturbation: Any = "mdp") -> None:
        self.subject, self.perturbation = instantiate_perturbation(perturbation)
        super().__init__({"delta_f": True, "delta_f_object": True}, perturbation=self.perturbation.describe())

    def estimate_evaluations(self, query: Query) -> int:
        cell_count = GRID_ROWS * GRID_COLUMNS // (1 if query.host_sample.mask is None else 2)
        return cell_count * self.perturbation.count_copies(query.reference)

    def create_task(self, query: Query, maps: Tensor) -> ScoreTask[Measurement]:
        height, width = query.image.shape[1:]
        mask = query.host_sample.mask
        mask = torch.ones(height, width, dtype=torch.bool) if mask is None else mask.cpu()
        if not mask.any():
            return Measurement()
        cells = compute_cell_indices(height, width, GRID_ROWS, GRID_COLUMNS).masked_fill(~mask, -1)
        object_cells = upload_tensor(cells[mask].bincount().nonzero()[:, :, None], query.image.device)
        cells = upload_tensor(cells, query.image.device)
        game = yield from query.bind_perturbation(self.perturbation)
        original, cell_scores, object_scores = yield from gather_tasks(
            query.score_original(),
            game.score_masks(len(object_cells), lambda items: cells == object_cells[items]),
            game.score_masks(1, lambda _: cells[None] >= 0),
        )
        return Measurement({"delta_f": original - cell_scores.mean(0), "delta_f_object": original - object_scores[0]})


def create_delta_f_metrics(perturbations: Any = DEFAULT_PERTURBATIONS) -> list[Metric]:
    """Return one metric per perturbation. The default is the seven of the MDP paper's Table 3."""
    return [DeltaF(spec) for spec in (perturbations if isinstance(perturbations, list | tuple) else [perturbations])]
