"""Square windows that slide over an image."""

from functools import lru_cache
from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers.base import ScoreExplainer
from shapeval.query import Query


class WindowGrid:
    """The windows of an image, in row-major order. The last window of each axis is flush with the edge.

    Attributes:
        shape: The number of windows along each axis.
        corners: ``(windows, 2)`` on the host, the top and left of each window.
    """

    def __init__(self, height: int, width: int, patch: int, stride: int, device: torch.device) -> None:
        tops, self._row_coverage = _place_windows(height, patch, stride)
        lefts, self._column_coverage = _place_windows(width, patch, stride)
        self.shape = len(tops), len(lefts)
        self.corners = torch.cartesian_prod(tops, lefts)
        self._device_rows = self._row_coverage.to(device)
        self._device_columns = self._column_coverage.to(device)

    def __len__(self) -> int:
        return len(self.corners)

    def build_masks(self, indices: slice | Tensor) -> Tensor:
        """Return ``(B, H, W)`` on the device, true inside each window."""
        if isinstance(indices, slice):
            indices = torch.arange(indices.start, indices.stop, device=self._device_rows.device)
        rows = self._device_rows[indices // self.shape[1], :, None]
        return rows & self._device_columns[indices % self.shape[1], None, :]

    def average_over_windows(self, scores: Tensor) -> Tensor:
        """Convert host scores ``(windows, T)`` to ``(T, H, W)``: at each pixel, the mean of its windows."""
        row_weights = self._row_coverage.double() / self._row_coverage.sum(0)
        column_weights = self._column_coverage.double() / self._column_coverage.sum(0)
        return row_weights.T @ scores.T.unflatten(1, self.shape) @ column_weights


def _place_windows(length: int, patch: int, stride: int) -> tuple[Tensor, Tensor]:
    """Return the windows' starts along one axis, and ``(windows, length)`` bool of the pixels that each covers."""
    starts = torch.tensor([*range(0, length - patch, stride), length - patch])
    offsets = torch.arange(length) - starts[:, None]
    return starts, (offsets >= 0) & (offsets < patch)


_get_cached_grid = lru_cache(maxsize=8)(WindowGrid)


class SlidingWindowExplainer(ScoreExplainer):
    """A method that slides a ``patch`` x ``patch`` window in steps of ``stride`` pixels."""

    patch: PositiveInt
    stride: PositiveInt

    @model_validator(mode="after")
    def _require_full_coverage(self) -> Self:
        if self.stride > self.patch:
            raise ValueError(f"stride={self.stride} exceeds patch={self.patch}, and would skip pixels")
        return self

    def check(self, query: Query) -> None:
        height, width = query.image.shape[1:]
        if self.patch > min(height, width) or self.patch == height == width:
            raise ShapevalError(f"patch={self.patch} is too large for an image of {height} x {width}.")

    def get_window_grid(self, query: Query) -> WindowGrid:
        """Return the windows for the image of ``query``."""
        self.check(query)
        return _get_cached_grid(*query.image.shape[1:], self.patch, self.stride, query.image.device)

    def estimate_evaluations(self, query: Query) -> int:
        return len(self.get_window_grid(query))


def compute_cell_indices(height: int, width: int, row_count: int, column_count: int) -> Tensor:
    """Return the row-major index of each pixel's cell, ``(H, W)``, in a grid of nearly equal cells.

    >>> compute_cell_indices(2, 3, 2, 2).tolist()
    [[0, 0, 1], [2, 2, 3]]
    """
    rows = torch.arange(height) * row_count // height
    return rows[:, None] * column_count + torch.arange(width) * column_count // width
