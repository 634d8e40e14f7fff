"""Contextual Prediction Difference Analysis (Gu and Tresp): classify each window alone, and credit its context."""

from collections.abc import Callable

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import interpolate

from shapeval.explainers.base import Attribution
from shapeval.explainers.coarse_to_fine import estimate_grid_scores
from shapeval.explainers.windows import SlidingWindowExplainer, WindowGrid
from shapeval.inference import ScoreTask, gather_tasks
from shapeval.query import Query
from shapeval.transfer import upload_tensor

MAX_CROP_PIXELS = 2**22
"""The pixels of the original to resize at once. A batch is sized for the model's input, which can be far smaller."""


class CPDA(SlidingWindowExplainer):
    """The paper's relevance is ``values + offset``, a small variation on a large constant. The map is the variation.

    The extras are that ``offset``, and the ``negative`` evidence: the relevance from windows that score above the
    whole image.

    Attributes:
        max_evals: Classify at most this many windows, and interpolate the rest. With None, CPDA is exact.
    """

    cache_name = "CPDA"

    patch: PositiveInt = 20
    stride: PositiveInt = 5
    max_evals: int | None = Field(None, ge=16, le=10_000_000)

    def estimate_evaluations(self, query: Query) -> int:
        return min(super().estimate_evaluations(query), self.max_evals or 2**63)

    def create_task(self, query: Query) -> ScoreTask[Attribution]:
        grid = self.get_window_grid(query)
        crop_windows = self.make_crop_function(query, grid)

        def score_windows(indices: Tensor) -> ScoreTask[Tensor]:
            return query.score_images(len(indices), lambda items: crop_windows(indices[items]))

        if self.max_evals is None or self.max_evals > len(grid):
            task = score_windows(torch.arange(len(grid)))
        else:
            task = estimate_grid_scores(score_windows, grid.shape, self.max_evals - 1)
        original, scores = yield from gather_tasks(query.score_original(), task)
        coverage = (self.patch / self.stride) ** 2
        context_area = query.image[0].numel() - self.patch**2
        relevance = original - scores
        negative_relevance = relevance.clamp(max=0)
        negative = negative_relevance.sum(0)[:, None, None] - coverage * grid.average_over_windows(negative_relevance)
        offset = relevance.sum(0) - coverage * original
        extras = {"offset": offset / context_area, "negative": negative / context_area}
        return Attribution(coverage * grid.average_over_windows(scores) / context_area, extras)

    def make_crop_function(self, query: Query, grid: WindowGrid) -> Callable[[Tensor], Tensor]:
        """Return a function from window indices to those windows, cropped from the original and resized to the input.

        A window is a whole number of the original's pixels, and no pixel outside it has any weight.
        """
        image = query.image
        original = query.sample.original
        source = image if original is None else original
        max_value = 1 if source.is_floating_point() else 255
        source_size = torch.tensor(source.shape[1:])
        zoom = source_size.double() / torch.tensor(image.shape[1:])
        sides = (self.patch * zoom).round().long().clamp(min=1)
        corners = (grid.corners * zoom).round().long().minimum(source_size - sides)
        height, width = sides.tolist()
        views = source.unfold(1, height, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4)
        resize_crop = query.predictor.classifier.preprocessing.resize_crop
        mode = "bicubic" if resize_crop and resize_crop.interpolation in ("bicubic", "lanczos") else "bilinear"
        row_matrix = upload_tensor(_build_resize_matrix(height, image.shape[1], mode) / max_value, image.device)
        column_matrix = upload_tensor(_build_resize_matrix(width, image.shape[2], mode).T, image.device)

        def crop_windows(indices: Tensor) -> Tensor:
            chunks = upload_tensor(corners[indices], image.device).split(max(1, MAX_CROP_PIXELS // (height * width)))
            windows = [row_matrix @ (views[chunk[:, 0], chunk[:, 1]].float() @ column_matrix) for chunk in chunks]
            return (windows[0] if len(windows) == 1 else torch.cat(windows)).clamp_(0, 1)

        return crop_windows


def _build_resize_matrix(input_size: int, output_size: int, mode: str) -> Tensor:
    """Return Pillow's resize along one axis as a matrix. Two matrix products are faster than resizing each window."""
    return interpolate(torch.eye(input_size)[None, None], (output_size, input_size), mode=mode, antialias=True)[0, 0]
