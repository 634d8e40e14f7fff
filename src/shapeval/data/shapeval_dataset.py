"""SHAPEval, the task of the MDP paper: classify an image as dark or bright."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from shapeval.data.base import require_in_range
from shapeval.data.items import Item
from shapeval.data.synthetic import MAX_SAMPLE_COUNT, LabelFunction, SyntheticData
from shapeval.errors import make_unknown_name_error

HEIGHT = 20
WIDTH = 256
BLOCK_WIDTH = 16
GREY_RANGES = {"L": (0, 255), "T": (50, 200)}
BRIGHT_THRESHOLD = 127


@dataclass(frozen=True, kw_only=True)
class FlatItem(Item):
    """A uniform image with ``grey_level`` in [0, 255], before noise."""

    grey_level: int


@dataclass(frozen=True, kw_only=True)
class RampItem(Item):
    """A horizontal grey ramp whose column blocks are arranged in ``block_order``."""

    block_order: tuple[int, ...]


class MeanGreyFunction(LabelFunction):
    """Label an image as bright if its mean grey level is at least ``BRIGHT_THRESHOLD``."""

    def __init__(self) -> None:
        # The boundary is halfway between a mean of exactly 127 and the next lower one, one level of one pixel less.
        super().__init__(threshold=-0.5 / (HEIGHT * WIDTH), scale=127.5)

    def compute_value(self, images: Tensor) -> Tensor:
        return (images - BRIGHT_THRESHOLD).mean((1, 2, 3))  # Subtracting first keeps the sum exact near the boundary.


class SHAPEval(SyntheticData):
    """Generate flat grey images to train on, and grey ramps with known ground-truth attributions to explain.

    Args:
        range: The grey levels of the flat images: L is 0 to 255, T is 50 to 200.
        samples: The number of flat images, evenly spaced over the range. By default, one per grey level. From
            10 to 100,000.
        noise: The standard deviation of the Gaussian noise on the flat images, in grey levels. At most 255.
        shuffles: The number of permutations of the ramp's 16 px column blocks to explain after the ramp. At most
            100,000.

    Raises:
        ShapevalError: If ``range`` is unknown, or another option is out of range.

    Example:
        >>> [item.name for item in SHAPEval(shuffles=2).select_test_items()]
        ['ramp', 'shuffle-1', 'shuffle-2']
    """

    cache_name = "SHAPEval"
    mdp_cell_size = 1
    image_shape = (1, HEIGHT, WIDTH)
    label_names = ("dark", "bright")

    def __init__(
        self,
        range: Literal["L", "T"] = "L",
        samples: int | None = None,
        noise: float = 0.0,
        shuffles: int = 15,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if range not in GREY_RANGES:
            raise make_unknown_name_error("range", range, GREY_RANGES)
        require_in_range("samples", samples, 10, MAX_SAMPLE_COUNT)
        require_in_range("noise", noise, 0, 255)
        require_in_range("shuffles", shuffles, 0, MAX_SAMPLE_COUNT)
        self.range = range
        self.samples = samples
        self.noise = float(noise)
        self.shuffles = shuffles

    def identity(self) -> dict[str, Any]:
        """Add the options that change the images. Like ``limit``, ``shuffles`` only sets how many are explained."""
        return super().identity() | {"range": self.range, "samples": self.samples, "noise": self.noise}

    def generate_items(self) -> Sequence[Item]:
        low, high = GREY_RANGES[self.range]
        grey_levels = np.linspace(low, high, self.samples or high - low + 1).round().astype(int).tolist()
        items = []
        for index, grey_level in enumerate(grey_levels):
            name = f"flat-{index:04}"
            mean = self._render_flat_image(name, grey_level).mean() if self.noise else grey_level
            items.append(FlatItem(name, self.label_names[int(mean >= BRIGHT_THRESHOLD)], grey_level=grey_level))
        return items

    def select_test_items(self) -> list[Item]:
        """Return the ramp and its permutations, in place of the test split's flat images."""
        blocks = np.arange(WIDTH // BLOCK_WIDTH)
        items: list[Item] = [RampItem("ramp", block_order=tuple(blocks.tolist()))]
        for index in range(1, self.shuffles + 1):
            block_order = self.create_rng("shuffle", index).permutation(blocks)
            items.append(RampItem(f"shuffle-{index}", block_order=tuple(block_order.tolist())))
        return items[: self.limit]

    def read_pixels(self, item: FlatItem | RampItem) -> Tensor:
        if isinstance(item, FlatItem):
            return torch.from_numpy(self._render_flat_image(item.name, item.grey_level)).float() / 255
        row = torch.arange(WIDTH).view(-1, BLOCK_WIDTH)[list(item.block_order)].flatten()
        return row.repeat(1, HEIGHT, 1) / 255

    def compute_ground_truth(self, item: FlatItem | RampItem) -> Tensor:
        centred_pixels = self.read_pixels(item)[0] - 0.5
        return centred_pixels / centred_pixels.abs().max()

    def build_label_function(self) -> LabelFunction:
        return MeanGreyFunction()

    def _render_flat_image(self, name: str, grey_level: int) -> np.ndarray:
        if not self.noise:
            return np.full(self.image_shape, grey_level)
        return self.create_rng(name).normal(grey_level, self.noise, self.image_shape).round().clip(0, 255)
