"""Deletion and insertion curves: the score as pixels are removed or restored, most relevant first."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from shapeval.inference import ScoreTask, gather_tasks
from shapeval.metrics.base import Measurement, PerturbationMetric, require_integer
from shapeval.perturbations import instantiate_perturbation
from shapeval.query import Query, RemovalGame
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor

MAX_STEPS = 10_000


def compute_removal_curves(
    game: RemovalGame, maps: Tensor, steps: int, tie_order: Tensor
) -> ScoreTask[dict[str, Tensor]]:
    """Return the ``deletion`` and ``insertion`` curves, ``(T, steps + 1)`` each.

    Args:
        game: The sample's scores under the scoring fill.
        maps: ``(T, H, W)`` on the device.
        steps: The number of equal steps from no pixels to all.
        tie_order: A permutation of the pixels, which orders those with equal values.
    """
    thresholds, is_insertion = _get_step_thresholds(len(tie_order), steps, maps.device)

    def score_steps(values: Tensor) -> ScoreTask[Tensor]:
        order = tie_order[values.flatten()[tie_order].argsort(descending=True, stable=True)]
        ranks = torch.empty_like(order, dtype=torch.int32)
        ranks.scatter_(0, order, torch.arange(len(order), dtype=torch.int32, device=order.device))
        return game.score_masks(
            len(thresholds), lambda items: (ranks.view_as(values) < thresholds[items]) ^ is_insertion[items]
        )

    endpoints, *step_scores = yield from gather_tasks(game.score_endpoints(), *map(score_steps, maps))
    empty, original = endpoints[:, :, None]
    deletion, insertion = torch.stack([scores[:, target] for target, scores in enumerate(step_scores)]).chunk(2, dim=1)
    return {
        "deletion": torch.cat([original, deletion, empty], dim=1),
        "insertion": torch.cat([empty, insertion, original], dim=1),
    }


@lru_cache(maxsize=8)
def _get_step_thresholds(pixel_count: int, steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the pixel count of each inner step of both curves, and whether the step belongs to the insertion curve."""
    counts = (torch.arange(1, steps) * pixel_count / steps).round().int()
    is_insertion = torch.arange(2 * len(counts)) >= len(counts)
    return counts.repeat(2).view(-1, 1, 1).to(device), is_insertion.view(-1, 1, 1).to(device)


def compute_auc(curves: Tensor) -> Tensor:
    """Return the area under curves over [0, 1], by the trapezoid rule.

    >>> compute_auc(torch.tensor([1.0, 0.5, 0.5])).item()
    0.625
    """
    return torch.trapezoid(curves) / (curves.shape[-1] - 1)


class RelevanceGain(PerturbationMetric):
    """The areas under the insertion and deletion curves, and their difference.

    Args:
        fill: The perturbation that removes pixels. Unless it is ``mean``, the score names end in ``@<fill>``.
        steps: The number of steps of each curve.

    Raises:
        ShapevalError: If ``steps`` is not an integer from 2 to 10,000.
    """

    cache_name = "RelevanceGain"
    precision_check = "large_removals"
    reads_annotations = False

    def __init__(self, fill: Any = "mean", steps: int = 50) -> None:
        name, self.perturbation = instantiate_perturbation(fill)
        self.steps = require_integer("steps", steps, 2, MAX_STEPS)
        self.suffix = "" if name == "mean" else f"@{name}"
        directions = {"relevance_gain": True, "insertion": True, "deletion": False}
        higher = {score + self.suffix: is_higher for score, is_higher in directions.items()}
        super().__init__(higher, fill=self.perturbation.describe(), steps=steps)

    def estimate_evaluations(self, query: Query) -> int:
        return 2 * self.steps * len(query.target_indices) * self.perturbation.count_copies(query.reference)

    def create_task(self, query: Query, maps: Tensor) -> ScoreTask[Measurement]:
        device = query.image.device
        seed = self.derive_seed(query)
        tie_order = query.memoize(
            ("tie_order", seed),
            lambda: upload_tensor(torch.randperm(maps[0].numel(), generator=create_generator(seed)), device),
        )
        game = yield from query.bind_perturbation(self.perturbation)
        curves = yield from compute_removal_curves(game, upload_tensor(maps, device), self.steps, tie_order)
        insertion = compute_auc(curves["insertion"])
        deletion = compute_auc(curves["deletion"])
        scores = dict(zip(self.higher, (insertion - deletion, insertion, deletion), strict=True))
        return Measurement(scores, {kind + self.suffix: curve for kind, curve in curves.items()})
