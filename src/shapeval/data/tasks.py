"""Four synthetic tasks whose exact Shapley values are known."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from shapeval.data.base import require_in_range
from shapeval.data.games import CELL_SIZE, COLUMN_COUNT, GAMES, ROW_COUNT, GameLabelFunction
from shapeval.data.items import Item
from shapeval.data.synthetic import MAX_SAMPLE_COUNT, LabelFunction, SyntheticData
from shapeval.errors import make_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class GridItem(Item):
    """A grid of uniform cells. ``level_indices`` selects the level of each cell, in row-major order."""

    level_indices: tuple[int, ...]


class Task(SyntheticData):
    """Generate images of 3 x 4 uniform cells, drawn independently from a few levels and labelled by a known function.

    Args:
        name: The label function. colour is linear in RGB, spatial is linear with bright cells of zero weight,
            saturated is the maximum of four cells, and interaction is the sum of differences between adjacent cells.
        samples: The number of images before the 70/10/20 split, from 10 to 100,000.

    Raises:
        ShapevalError: If ``name`` is unknown, or ``samples`` is out of range.

    Example:
        >>> data = Task("spatial", samples=20)
        >>> data.read(data.select_test_items()[0]).truth.shape
        torch.Size([2, 24, 32])
    """

    cache_name = "Task"
    mdp_cell_size = CELL_SIZE
    label_names = ("low", "high")

    def __init__(
        self,
        name: Literal["colour", "spatial", "saturated", "interaction"] = "colour",
        samples: int = 3000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if name not in GAMES:
            raise make_unknown_name_error("task", name, GAMES)
        require_in_range("samples", samples, 10, MAX_SAMPLE_COUNT)
        self.name = name
        self.samples = samples
        self.game = GAMES[name]
        self.image_shape = (self.game.levels.shape[-1], ROW_COUNT * CELL_SIZE, COLUMN_COUNT * CELL_SIZE)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"task": self.name, "samples": self.samples}

    def generate_items(self) -> Sequence[Item]:
        cell_count, level_count, _ = self.game.levels.shape
        level_indices = self.create_rng(self.name).integers(level_count, size=(self.samples, cell_count))
        is_high = self.game.value_function(self.game.get_colours(torch.from_numpy(level_indices))) > self._threshold
        return [
            GridItem(f"{self.name}-{index:04}", self.label_names[class_index], level_indices=tuple(row))
            for index, (row, class_index) in enumerate(zip(level_indices.tolist(), is_high.tolist(), strict=True))
        ]

    def read_pixels(self, item: GridItem) -> Tensor:
        return _upsample_cells(self.game.get_colours(torch.tensor(item.level_indices)).T) / 255

    def compute_ground_truth(self, item: GridItem) -> Tensor:
        values = self.game.compute_shapley_values(item.level_indices)
        return _upsample_cells(values / values.abs().max()).float()

    def build_label_function(self) -> LabelFunction:
        return GameLabelFunction(self.game)

    @cached_property
    def _threshold(self) -> float:
        return float(self.build_label_function().threshold)


def _upsample_cells(cells: Tensor) -> Tensor:
    """Expand ``(..., cells)`` to ``(..., H, W)``."""
    grid = cells.unflatten(-1, (ROW_COUNT, COLUMN_COUNT))
    return grid.repeat_interleave(CELL_SIZE, -1).repeat_interleave(CELL_SIZE, -2)
