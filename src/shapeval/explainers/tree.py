"""Binary trees of image regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from shapeval.transfer import upload_tensor

NO_SPLIT = np.iinfo(np.int16).max


@dataclass(frozen=True)
class RegionTree:
    """A tree whose pixels are ranked so that every region is a span ``[start, stop)`` of ranks.

    Attributes:
        ranks: ``(H, W)``, each pixel's rank.
        device_ranks: The same on the model's device.
        split_depths: ``(H * W,)``, the depth of the split that separates rank ``i`` from rank ``i - 1``.
    """

    ranks: np.ndarray
    device_ranks: Tensor
    split_depths: np.ndarray

    def find_split(self, start: int, stop: int) -> int | None:
        """Return the rank at which a region's second child starts, or None for a leaf."""
        if stop - start == 1:
            return None
        rank = start + 1 + int(self.split_depths[start + 1 : stop].argmin())
        return None if self.split_depths[rank] == NO_SPLIT else rank

    def build_removal_masks(self, kept_spans: Sequence[tuple[int, ...]]) -> Tensor:
        """Return masks ``(B, H, W)`` that remove all but disjoint spans, given as ``(start, stop, start, ...)``."""
        edges, columns = np.unique(np.fromiter(chain.from_iterable(kept_spans), np.int32), return_inverse=True)
        rows = np.repeat(np.arange(len(kept_spans)), [len(spans) for spans in kept_spans])
        # The edges of all masks cut the ranks into a few intervals. Each of its own edges toggles a mask.
        toggles = np.zeros((len(kept_spans), len(edges) + 1), np.int32)
        np.add.at(toggles, (rows, columns + 1), 1)
        device = self.device_ranks.device
        is_removed = upload_tensor(toggles.cumsum(1) % 2 == 0, device)
        intervals = torch.bucketize(self.device_ranks, upload_tensor(edges, device), right=True)
        return is_removed.gather(1, intervals.flatten().expand(len(kept_spans), -1)).view(-1, *self.ranks.shape)

    def distribute_values(self, starts: np.ndarray, stops: np.ndarray, values: np.ndarray) -> Tensor:
        """Divide each span's values ``(spans, T)`` equally among its pixels, and sum them to maps ``(T, H, W)``."""
        pixel_values = values / (stops - starts)[:, None]
        # Accumulate over the few intervals between edges, not over pixels: rounding drift would break ties.
        edges, indices = np.unique(np.concatenate([starts, stops]), return_inverse=True)
        increments = np.zeros((len(edges), values.shape[1]))
        np.add.at(increments, indices, np.concatenate([pixel_values, -pixel_values]))
        values_by_rank = np.repeat(increments.cumsum(0)[:-1], np.diff(edges), axis=0)
        return torch.from_numpy(values_by_rank.T[:, self.ranks])


@lru_cache(maxsize=4)
def build_bisection_tree(height: int, width: int, device: torch.device) -> RegionTree:
    """Build shap's tree: halve the longer side, and the rows on a tie. The top or left half gets an odd pixel."""
    ranks = np.zeros((height, width), np.int32)
    split_depths = np.zeros(height * width, np.int16)
    boxes = np.array([[0, 0, height, width, 0]])  # top, left, row count, column count, first rank
    depth = 0
    while len(boxes):
        is_pixel = boxes[:, 2] * boxes[:, 3] == 1
        ranks[boxes[is_pixel, 0], boxes[is_pixel, 1]] = boxes[is_pixel, 4]
        first = boxes[~is_pixel]
        second = first.copy()
        indices = np.arange(len(first))
        axes = (first[:, 3] > first[:, 2]).astype(int)
        halves = (first[indices, 2 + axes] + 1) // 2
        first[indices, 2 + axes] = halves
        second[indices, axes] += halves
        second[indices, 2 + axes] -= halves
        second[:, 4] += first[:, 2] * first[:, 3]
        split_depths[second[:, 4]] = depth
        boxes = np.concatenate([first, second])
        depth += 1
    return RegionTree(ranks, torch.from_numpy(ranks).to(device), split_depths)


def build_region_tree(regions: np.ndarray, device: torch.device) -> RegionTree:
    """Build a tree whose leaves are ``regions``, by halving each group along the axis in which its centroids spread."""
    labels = regions.ravel()
    areas = np.bincount(labels)
    centroids = np.stack([np.bincount(labels, axis.ravel()) / areas for axis in np.indices(regions.shape)], axis=1)
    split_depths = np.full(labels.size, NO_SPLIT, np.int16)
    starts = np.zeros(len(areas), int)
    groups = [(np.arange(len(areas)), 0, 0)]
    while groups:
        members, start, depth = groups.pop()
        starts[members] = start
        if len(members) > 1:
            axis = np.ptp(centroids[members], axis=0).argmax()
            first, second = np.array_split(members[centroids[members, axis].argsort(kind="stable")], 2)
            middle = start + int(areas[first].sum())
            split_depths[middle] = depth
            groups += [(first, start, depth + 1), (second, middle, depth + 1)]
    ranks = starts[regions].ravel().argsort(kind="stable").argsort().astype(np.int32).reshape(regions.shape)
    return RegionTree(ranks, upload_tensor(ranks, device), split_depths)
