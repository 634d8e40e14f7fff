"""The cooperative games that label the synthetic tasks, and their exact Shapley values."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import comb

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from shapeval.data.synthetic import LabelFunction

ROW_COUNT = 3
COLUMN_COUNT = 4
CELL_COUNT = ROW_COUNT * COLUMN_COUNT
CELL_SIZE = 8


@dataclass(frozen=True)
class CooperativeGame:
    """A function of independent cells that is a sum of terms, each over a small group of cells.

    Attributes:
        value_function: Maps cell colours ``(N, cells, C)`` in [0, 255] to ``(N,)``. Integers map to integers.
        levels: ``(cells, L, C)``, the equally likely colours of each cell.
        groups: The cells of each term. Groups are disjoint, and a cell in no group has no effect.
    """

    value_function: Callable[[Tensor], Tensor]
    levels: Tensor
    groups: Sequence[Sequence[int]]

    def get_colours(self, level_indices: Tensor) -> Tensor:
        """Look up the colours ``(..., cells, C)`` of ``level_indices``, ``(..., cells)``."""
        return self.levels[torch.arange(CELL_COUNT), level_indices]

    @cached_property
    def value_tables(self) -> list[Tensor]:
        """For each group, the value at every combination of its levels, with all other cells at level 0.

        A table has one axis per cell of its group.
        """
        level_count = self.levels.shape[1]
        tables = []
        for group in self.groups:
            level_indices = torch.zeros(level_count ** len(group), CELL_COUNT, dtype=torch.long)
            level_indices[:, list(group)] = torch.tensor(list(product(range(level_count), repeat=len(group))))
            values = self.value_function(self.get_colours(level_indices).double())
            tables.append(values.view([level_count] * len(group)))
        return tables

    def compute_shapley_values(self, level_indices: Sequence[int]) -> Tensor:
        """Compute the ``(cells,)`` Shapley values of one image, with removed cells marginalised over their levels.

        Shapley values are additive, so each group is solved separately.
        """
        shapley_values = torch.zeros(CELL_COUNT, dtype=torch.float64)
        for group, table in zip(self.groups, self.value_tables, strict=True):
            coalition_values = table
            for axis, cell in enumerate(group):  # Each axis becomes (removed, kept).
                removed = coalition_values.mean(axis)
                kept = coalition_values.select(axis, level_indices[cell])
                coalition_values = torch.stack([removed, kept], axis)
            other_count = len(group) - 1
            weights = shapley_values.new_tensor(
                [1 / (len(group) * comb(other_count, coalition.bit_count())) for coalition in range(2**other_count)]
            )
            for axis, cell in enumerate(group):
                shapley_values[cell] = coalition_values.diff(dim=axis).flatten() @ weights
        return shapley_values

    def compute_distribution(self) -> tuple[Tensor, Tensor]:
        """Return every value of the function in ascending order, and the probability of each."""
        distribution = {float(self.value_tables[0].flatten()[0]): 1.0}
        for table in self.value_tables:
            increments = (table.flatten() - table.flatten()[0]).tolist()
            convolved: dict[float, float] = defaultdict(float)
            for (value, probability), increment in product(distribution.items(), increments):
                convolved[value + increment] += probability / len(increments)
            distribution = convolved
        values, probabilities = torch.tensor(sorted(distribution.items()), dtype=torch.float64).T
        return values, probabilities


class GameLabelFunction(LabelFunction):
    """Evaluate ``game`` on the cells' mean colours, in standard deviations from the most class-balanced threshold."""

    def __init__(self, game: CooperativeGame) -> None:
        values, probabilities = game.compute_distribution()
        median_index = int((probabilities.cumsum(0) - 0.5).abs().argmin())
        threshold = values[median_index : median_index + 2].mean()  # Between two values, so no image is on it.
        std = (probabilities @ (values - probabilities @ values) ** 2).sqrt()
        super().__init__(float(threshold), float(std))
        self.value_function = game.value_function

    def compute_value(self, images: Tensor) -> Tensor:
        return self.value_function(avg_pool2d(images, CELL_SIZE).flatten(2).transpose(1, 2))


PALETTE = ((230, 60, 40), (200, 170, 30), (90, 40, 60), (240, 120, 200), (150, 200, 60))
SPATIAL_WEIGHTS = (
    *(3, 0, -2, 1),
    *(-1, 2, 0, -3),
    *(0, -2, 2, 0),
)
SPATIAL_LEVELS = [(30, 60, 100, 150) if weight else (0, 0, 20, 255) for weight in SPATIAL_WEIGHTS]
SATURATING_CELLS = (0, 3, 5, 10)
SINGLE_CELLS = [(cell,) for cell in range(CELL_COUNT)]
# The cells of a pair are adjacent, because the receptive field of TwoBlockCNN spans no more than that.
ADJACENT_PAIRS = [(cell, cell + 1) for cell in range(0, CELL_COUNT, 2)]


def _compute_colour_value(cells: Tensor) -> Tensor:
    return (4 * cells[..., 0] - 2 * cells[..., 1] - cells[..., 2]).sum(1)


def _compute_spatial_value(cells: Tensor) -> Tensor:
    return torch.stack([weight * cells[:, cell, 0] for cell, weight in enumerate(SPATIAL_WEIGHTS) if weight]).sum(0)


def _compute_saturated_value(cells: Tensor) -> Tensor:
    return torch.stack([cells[:, cell, 0] for cell in SATURATING_CELLS]).amax(0)


def _compute_interaction_value(cells: Tensor) -> Tensor:
    return (cells[:, 0::2, 0] - cells[:, 1::2, 0]).abs().sum(1)


def _make_grey_levels(levels: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor(levels)[..., None]


GAMES = {
    "colour": CooperativeGame(_compute_colour_value, torch.tensor([PALETTE] * CELL_COUNT), SINGLE_CELLS),
    "spatial": CooperativeGame(_compute_spatial_value, _make_grey_levels(SPATIAL_LEVELS), SINGLE_CELLS),
    "saturated": CooperativeGame(
        _compute_saturated_value, _make_grey_levels([(10, 30, 60, 90, 120, 230)] * CELL_COUNT), [SATURATING_CELLS]
    ),
    "interaction": CooperativeGame(
        _compute_interaction_value, _make_grey_levels([(20, 60, 110, 210)] * CELL_COUNT), ADJACENT_PAIRS
    ),
}
