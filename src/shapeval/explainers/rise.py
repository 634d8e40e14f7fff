"""RISE (Petsiuk et al. 2018): the mean score of the random smooth masks that keep a pixel."""

from dataclasses import dataclass, replace
from math import ceil

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import interpolate

from shapeval.explainers.base import ScoreExplainer
from shapeval.inference import ScoreTask
from shapeval.perturbations import PerturbationOption
from shapeval.query import Query
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor

SUMMATION_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class SmoothMasks:
    """Masks in [0, 1] that are kept as factors, because bilinear enlargement is separable: ``rows @ grid @ columns.T``.

    Attributes:
        grids: ``(N, g, g)``, 1 where a cell is kept.
        shifts: ``(2, N)``, the vertical and the horizontal offset of each mask.
        row_weights: ``(offsets, H, g)``, the interpolation weights for each vertical offset.
        column_weights: ``(offsets, W, g)``.
    """

    grids: Tensor
    shifts: Tensor
    row_weights: Tensor
    column_weights: Tensor

    def build_masks(self, items: slice) -> Tensor:
        """Return ``(B, H, W)``."""
        left, right = self._get_factors(items)
        return left @ right.mT

    def sum_masks(self, weights: Tensor) -> Tensor:
        """Return the sums ``(T, H, W)`` of the masks for ``weights`` ``(N, T)``, without building any mask."""
        totals = weights.new_zeros(weights.shape[1], self.row_weights.shape[1], self.column_weights.shape[1])
        for start in range(0, len(weights), SUMMATION_CHUNK_SIZE):
            items = slice(start, start + SUMMATION_CHUNK_SIZE)
            left, right = (factor.to(weights) for factor in self._get_factors(items))
            for total, column in zip(totals, weights[items].T, strict=True):
                total += torch.einsum("nhg,nwg->hw", left * column[:, None, None], right)
        return totals

    def _get_factors(self, items: slice) -> tuple[Tensor, Tensor]:
        tops, lefts = self.shifts[:, items]
        return self.row_weights[tops] @ self.grids[items], self.column_weights[lefts]


class RISE(ScoreExplainer):
    """The score-weighted mean mask over the mean mask, less the mean score.

    Attributes:
        perturbation: The image is blended with what this gives when every pixel is removed.
        max_evals: The number of masks.
        grid: The number of cells along each side. Each is kept with probability 0.5.
    """

    cache_name = "RISE"

    perturbation: PerturbationOption = "mean"
    max_evals: int = Field(1000, ge=2, le=100_000)
    grid: int = Field(7, ge=2, le=64)

    def estimate_evaluations(self, query: Query) -> int:
        return self.max_evals * self.perturbation.count_copies(query.reference)

    def draw_masks(self, query: Query) -> SmoothMasks:
        """Return the masks of ``query`` on the host: grids enlarged by one cell more than the image, and shifted."""
        generator = create_generator(self.derive_seed(query))
        grids = torch.randint(2, (self.max_evals, self.grid, self.grid), generator=generator, dtype=torch.float32)
        shifts = []
        weights = []
        for length in query.image.shape[1:]:
            cell_size = ceil(length / self.grid)
            enlarged = interpolate(torch.eye(self.grid)[None], (self.grid + 1) * cell_size, mode="linear")[0]
            weights.append(enlarged.unfold(1, length, 1).permute(1, 2, 0).contiguous())
            shifts.append(torch.randint(cell_size, (self.max_evals,), generator=generator))
        return SmoothMasks(grids, torch.stack(shifts), *weights)

    def create_task(self, query: Query) -> ScoreTask[Tensor]:
        masks = self.draw_masks(query)
        device = query.image.device
        device_masks = replace(masks, **{name: upload_tensor(tensor, device) for name, tensor in vars(masks).items()})
        game = yield from query.bind_perturbation(self.perturbation)
        fills = game.remove(torch.ones_like(query.image[:1], dtype=torch.bool))
        differences = query.image - fills

        def make_images(items: slice) -> Tensor:
            return torch.addcmul(fills, device_masks.build_masks(items)[:, None, None], differences).flatten(0, 1)

        scores = yield from query.score_images(self.max_evals, make_images, game.copy_count)
        sums = masks.sum_masks(torch.cat([torch.ones_like(scores[:, :1]), scores - scores.mean(0)], dim=1))
        return sums[1:] / sums[0].clamp(min=torch.finfo(torch.float32).eps)
