"""Estimate a grid of scores from a subset of them, measured where neighbouring scores differ."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from shapeval.inference import ScoreTask

LATTICE_FRACTION = 0.4
ROUND_COUNT = 8
NEIGHBOUR_COUNT = 6


def estimate_grid_scores(
    score_points: Callable[[Tensor], ScoreTask[Tensor]], shape: tuple[int, int], budget: int
) -> ScoreTask[Tensor]:
    """Estimate the ``(rows * columns, T)`` scores of a grid from ``budget`` of them. ``score_points`` takes indices.

    A regular lattice comes first. Each round then measures the points whose nearest measured neighbours differ most,
    weighted by their distance. The rest is interpolated by inverse distance.
    """
    points = np.indices(shape).reshape(2, -1).T
    measured = _build_lattice(shape, int(budget * LATTICE_FRACTION))
    scores = (yield from score_points(torch.from_numpy(measured))).numpy()
    for remaining_rounds in range(ROUND_COUNT, -1, -1):
        distances, neighbours = KDTree(points[measured]).query(points, k=min(NEIGHBOUR_COUNT, len(measured)))
        neighbour_scores = scores[neighbours]  # (points, neighbours, T)
        point_count = (budget - len(measured)) // remaining_rounds if remaining_rounds else 0
        if point_count:
            spread = (np.ptp(neighbour_scores, axis=1) / (np.ptp(scores, axis=0) + 1e-300)).max(1)
            selected = _select_separated_points(points, (spread + 1e-9) * distances[:, 0], distances[:, 0], point_count)
            measured = np.concatenate([measured, selected])
            scores = np.concatenate([scores, (yield from score_points(torch.from_numpy(selected))).numpy()])
    weights = 1 / (distances[..., None] ** 3 + 1e-12)
    return torch.from_numpy((weights * neighbour_scores).sum(1) / weights.sum(1))


def _build_lattice(shape: tuple[int, int], max_count: int) -> np.ndarray:
    """Return at most ``max_count`` evenly spaced flat indices."""
    row_count = int(np.clip(round((max_count * shape[0] / shape[1]) ** 0.5), 1, min(shape[0], max_count)))
    column_count = min(shape[1], max_count // row_count)
    rows = ((np.arange(row_count) + 0.5) * shape[0] / row_count).astype(int)
    columns = ((np.arange(column_count) + 0.5) * shape[1] / column_count).astype(int)
    return (rows[:, None] * shape[1] + columns).ravel()


def _select_separated_points(
    points: np.ndarray, priorities: np.ndarray, distances: np.ndarray, count: int
) -> np.ndarray:
    """Select points by priority, and lower the priority around each one so that they do not cluster."""
    selected = []
    priority_per_distance = priorities / np.maximum(distances, 1)
    for _ in range(count):
        selected.append(int((priority_per_distance * distances).argmax()))
        distances = np.minimum(distances, np.hypot(*(points - points[selected[-1]]).T))
    return np.array(selected)
