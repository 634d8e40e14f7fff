"""Mean-Distance Perturbation: removed pixels take the colour farthest from their original colour."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d

from shapeval.perturbations.base import Filler, Perturbation
from shapeval.reference import Reference

# A mean of exactly one half is a tie. The margin keeps float rounding from deciding it.
DARK_THRESHOLD = 0.5 - 1e-6


def find_farthest_colour(colour: Tensor) -> Tensor:
    """Return the corner of the colour cube farthest from ``colour``. Euclidean distance separates by channel."""
    return (colour < DARK_THRESHOLD).float()


class MDP(Perturbation):
    """One colour for all removed pixels, the farthest from their common mean."""

    cache_name = "MDP"

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        pixels = image.flatten(1).double()
        pixels_and_ones = torch.cat([pixels, torch.ones_like(pixels[:1])]).T.contiguous()

        def fill(removed: Tensor) -> Tensor:
            sums = removed.flatten(1).view(torch.uint8).double() @ pixels_and_ones
            return find_farthest_colour(sums[:, :-1] / sums[:, -1:].clamp(min=1))[:, None, :, None, None]

        return fill


class MedianDP(Perturbation):
    """As MDP, from the median of each channel: the midpoint of the middle two values."""

    cache_name = "MedianDP"

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        sorted_values, order = image.flatten(1).sort()

        def fill(removed: Tensor) -> Tensor:
            removed_counts = removed.flatten(1)[:, order].cumsum(-1, dtype=torch.int32)  # (B, C, pixels)
            total_count = removed_counts[..., -1:]
            middle_indices = torch.searchsorted(
                removed_counts, torch.cat([(total_count + 1) // 2, total_count // 2 + 1], dim=-1)
            )
            values = sorted_values.expand_as(removed_counts).gather(
                -1, middle_indices.clamp(max=removed_counts.shape[-1] - 1)
            )
            return find_farthest_colour(values.double().mean(-1))[:, None, :, None, None]

        return fill


class CellMDP(Perturbation):
    """A colour per grid cell, the farthest from that cell's own mean. ``cell`` defaults to the dataset's."""

    cache_name = "CellMDP"

    cell: int | None = Field(None, ge=1, le=4096)

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        cell = self.cell or reference.cell
        colours = find_farthest_colour(avg_pool2d(image.double(), cell, ceil_mode=True))
        rows = torch.arange(image.shape[1], device=image.device) // cell
        columns = torch.arange(image.shape[2], device=image.device) // cell
        fill = colours[:, rows[:, None], columns]
        return lambda removed: fill
