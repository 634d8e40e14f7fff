"""HSIC attribution (Novello et al. 2022): the statistical dependence between each cell's presence and the score."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import interpolate
from torch.quasirandom import SobolEngine

from shapeval.errors import ShapevalError
from shapeval.explainers.base import ROUNDING_RANGE, ScoreExplainer
from shapeval.inference import ScoreTask
from shapeval.perturbations import PerturbationOption
from shapeval.query import Query
from shapeval.transfer import upload_tensor


def compute_dependence(coalitions: Tensor, scores: Tensor) -> Tensor:
    """Return ``2 z' L z / N`` for each centred column ``z`` of ``(N, cells)``, with a kernel ``L`` of the scores.

    The Gaussian kernel's width is the median of the distances between unequal scores.
    """
    distances = (scores[:, None] - scores).abs_()
    # The kernel has no scale, so it would turn the rounding error of a saturated probability into a map.
    distances[distances <= ROUNDING_RANGE * scores.abs().max()] = 0
    if not distances.any():
        return scores.new_zeros(coalitions.shape[1])
    kernel = distances.div_(distances[distances > 0].median()).square_().div_(-2).exp_()
    centred = coalitions.double() - coalitions.double().mean(0)
    return 2 * (centred * (kernel @ centred)).sum(0) / len(scores)


class HSIC(ScoreExplainer):
    """An unsigned value per cell of a grid, enlarged bilinearly.

    Attributes:
        perturbation: What replaces removed cells.
        max_evals: The number of masks, from a scrambled Sobol sequence. Memory grows with its square.
        grid: The number of cells along each side.
    """

    cache_name = "HSIC"

    perturbation: PerturbationOption = "mean"
    max_evals: int = Field(1000, ge=4, le=8192)
    grid: int = Field(8, ge=2, le=64)

    def check(self, query: Query) -> None:
        if self.grid > min(query.image.shape[1:]):
            raise ShapevalError(f"grid={self.grid} exceeds the image's size of {tuple(query.image.shape[1:])}.")

    def estimate_evaluations(self, query: Query) -> int:
        return self.max_evals * self.perturbation.count_copies(query.reference)

    def draw_coalitions(self, query: Query) -> Tensor:
        """Return ``(masks, cells)`` bool, true where a cell is kept."""
        return SobolEngine(self.grid**2, scramble=True, seed=self.derive_seed(query)).draw(self.max_evals) >= 0.5

    def create_task(self, query: Query) -> ScoreTask[Tensor]:
        size = query.image.shape[1:]
        coalitions = self.draw_coalitions(query)
        is_removed = upload_tensor((~coalitions).view(-1, 1, self.grid, self.grid).byte(), query.image.device)
        game = yield from query.bind_perturbation(self.perturbation)
        scores = yield from game.score_masks(
            self.max_evals, lambda items: interpolate(is_removed[items], size, mode="nearest-exact")[:, 0].bool()
        )
        values = torch.stack([compute_dependence(coalitions, column) for column in scores.T])
        return interpolate(values.view(1, -1, self.grid, self.grid), size, mode="bilinear")[0]
