"""Prediction Difference Analysis (Zintgraf et al. 2017): the drop in the score when a window is resampled."""

from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import pad

from shapeval.explainers.windows import SlidingWindowExplainer
from shapeval.inference import ScoreTask, gather_tasks, wait_for_result
from shapeval.query import Query
from shapeval.reference import Reference
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor

FITTED_PATCH_COUNT = 8192
MAX_DRAWN_PIXELS = 250_000
RIDGE = 1e-6
"""Added to each variance, because the covariance of neighbouring pixels is close to singular."""


class PDA(SlidingWindowExplainer):
    """Draw each window ``samples`` times from a Gaussian per channel, conditioned on a ring of ``surround`` pixels."""

    cache_name = "PDA"
    precision_check = "small_removals"

    patch: int = Field(10, ge=1, le=64)
    stride: PositiveInt = 10
    samples: PositiveInt = 10
    surround: int = Field(2, ge=1, le=16)

    @model_validator(mode="after")
    def _limit_noise_size(self) -> Self:
        if self.samples * self.patch**2 > MAX_DRAWN_PIXELS:
            raise ValueError(f"samples={self.samples} times patch={self.patch} squared exceeds {MAX_DRAWN_PIXELS:,}")
        return self

    def estimate_evaluations(self, query: Query) -> int:
        return super().estimate_evaluations(query) * self.samples

    def create_task(self, query: Query) -> ScoreTask[Tensor]:
        grid = self.get_window_grid(query)
        image = query.image
        generator = create_generator(self.derive_seed(query))
        arguments = query.host_sample.image.cpu(), query.reference, grid.corners, generator
        conditionals = yield from wait_for_result(query.predictor.submit_to_host(self.compute_conditionals, *arguments))
        means, noises, ring_types = (upload_tensor(tensor, image.device) for tensor in conditionals)

        def resample_windows(rows: slice) -> Tensor:
            indices = torch.arange(rows.start, rows.stop, device=image.device)
            windows = indices // self.samples
            draws = (means[windows] + noises[ring_types[windows], indices % self.samples]).clamp(0, 1)
            return image.expand(len(draws), -1, -1, -1).masked_scatter(grid.build_masks(windows)[:, None], draws)

        original, scores = yield from gather_tasks(
            query.score_original(), query.score_images(len(grid) * self.samples, resample_windows)
        )
        return grid.average_over_windows(original - scores.unflatten(0, (len(grid), self.samples)).mean(1))

    def compute_conditionals(
        self, image: Tensor, reference: Reference, corners: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute each window's distribution given its ring. Without reference images, fit on ``image`` itself.

        Windows at the border have only part of a ring. Those with the same part have one ring type and share their
        noise, so that neighbours differ by their content and not by their random draws.

        Returns:
            Means ``(windows, C, patch^2)``, noise ``(ring types, samples, C, patch^2)``, and each window's ring type.
        """
        side = self.patch + 2 * self.surround
        border = (self.surround,) * 4
        images = reference.images
        if images is None:
            mean, covariance = _fit_patch_gaussian(image[None], side)
        else:
            mean, covariance = reference.memoize(
                ("patch_gaussian", side, len(image)),
                lambda: _fit_patch_gaussian(images.cpu().expand(-1, len(image), -1, -1), side),
            )
        inner = pad(torch.ones(self.patch, self.patch), border).bool().flatten()
        views = pad(image, border, value=torch.nan).unfold(1, side, 1).unfold(2, side, 1)
        patches = views[:, corners[:, 0], corners[:, 1]].flatten(2)  # (C, windows, side^2)
        rings, ring_types = (patches[0].isfinite() & ~inner).unique(dim=0, return_inverse=True)
        means = torch.empty(len(image), len(corners), self.patch**2)
        white_noise = torch.randn(len(image), self.samples, self.patch**2, dtype=torch.float64, generator=generator)
        noises = []
        for ring_type, ring in enumerate(rings):
            cross_covariance = covariance[:, ring][:, :, inner]
            gain = torch.linalg.solve(covariance[:, ring][:, :, ring], cross_covariance)
            ring_offsets = patches[:, ring_types == ring_type][:, :, ring] - mean[:, :, ring]
            means[:, ring_types == ring_type] = (mean[:, :, inner] + ring_offsets @ gain).float()
            conditional_covariance = covariance[:, inner][:, :, inner] - cross_covariance.mT @ gain
            noises.append(white_noise @ torch.linalg.cholesky(conditional_covariance).mT)
        return means.transpose(0, 1), torch.stack(noises).transpose(1, 2).float(), ring_types


def _fit_patch_gaussian(images: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Return the mean ``(C, 1, side^2)`` and covariance ``(C, side^2, side^2)`` of a fixed sample of patches."""
    padding = [max(0, side - length) for length in images.shape[2:]]
    if any(padding):
        images = pad(images, (0, padding[1], 0, padding[0]), mode="replicate")
    views = images.transpose(0, 1).unfold(2, side, 1).unfold(3, side, 1)
    generator = create_generator(0)
    indices, tops, lefts = (
        torch.randint(size, (FITTED_PATCH_COUNT,), generator=generator) for size in views.shape[1:4]
    )
    patches = views[:, indices, tops, lefts].flatten(2).double()
    mean = patches.mean(1, keepdim=True)
    return mean, (patches - mean).mT @ (patches - mean) / FITTED_PATCH_COUNT + RIDGE * torch.eye(side**2)
