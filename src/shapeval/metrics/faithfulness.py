"""How well a map predicts the model's response to removed pixels, by measures that no single fill decides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers.windows import compute_cell_indices
from shapeval.inference import ScoreRequest, ScoreTask, gather_tasks, wait_for_result
from shapeval.metrics.base import Measurement, PerturbationMetric, require_integer
from shapeval.metrics.curves import RelevanceGain
from shapeval.metrics.ground_truth import compute_correlation
from shapeval.options import is_plugin
from shapeval.perturbations import get_perturbation
from shapeval.query import Query
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor

DEFAULT_FILLS = ("mean", "blur-51", "road")
SUBSET_FRACTIONS = (0.1, 0.5)


class Faithfulness(PerturbationMetric):
    """The mean ``relevance_gain`` over several fills. It also gives each fill's scores and curves.

    Args:
        fills: The perturbations. Each favours the methods that use it.
        steps: The number of steps of each curve.

    Raises:
        ShapevalError: If ``fills`` is empty or repeats a name, or ``steps`` is out of range.
    """

    cache_name = "Faithfulness"
    precision_check = "large_removals"
    reads_annotations = False

    def __init__(self, fills: Sequence[Any] = DEFAULT_FILLS, steps: int = 12) -> None:
        self.gains = [RelevanceGain(fill, steps) for fill in (fills if isinstance(fills, list | tuple) else [fills])]
        if not self.gains or len({gain.label for gain in self.gains}) < len(self.gains):
            raise ShapevalError(f"fills must list perturbations with distinct names or labels, but got {fills!r}.")
        higher = {name: is_higher for gain in self.gains for name, is_higher in gain.higher.items()}
        descriptions = [gain.perturbation.describe() for gain in self.gains]
        super().__init__({"faithfulness": True} | higher, fills=descriptions, steps=steps)

    def is_batched(self) -> bool:
        return not is_plugin(type(self)) and all(gain.is_batched() for gain in self.gains)

    def estimate_evaluations(self, query: Query) -> int:
        return sum(gain.estimate_evaluations(query) for gain in self.gains)

    def create_task(self, query: Query, maps: Tensor) -> ScoreTask[Measurement]:
        maps = upload_tensor(maps, query.image.device)
        parts = yield from gather_tasks(*(gain.create_task(query, maps) for gain in self.gains))
        scores = {name: values for part in parts for name, values in part.scores.items()}
        mean_gain = torch.stack([scores[gain.label] for gain in self.gains]).mean(0)
        curves = {name: curve for part in parts for name, curve in part.curves.items()}
        return Measurement({"faithfulness": mean_gain} | scores, curves)


class FaithfulnessCorrelation(PerturbationMetric):
    """The correlation between a map's sum over random sets of cells and the logit's drop when they are removed.

    It follows Bhatt et al. (2020). One set of evaluations serves every method.

    Args:
        perturbation: What replaces the removed cells.
        subsets: The number of sets, each of 10 to 50% of the cells.
        grid: The number of cells along each side.

    Raises:
        ShapevalError: If ``subsets`` or ``grid`` is out of range.
    """

    cache_name = "FaithfulnessCorrelation"
    precision_check = "large_removals"
    reads_annotations = False

    def __init__(self, perturbation: Any = "mean", subsets: int = 100, grid: int = 7) -> None:
        self.perturbation = get_perturbation(perturbation)
        self.subset_count = require_integer("subsets", subsets, 3, 10_000)
        self.grid_size = require_integer("grid", grid, 2, 64)
        description = self.perturbation.describe()
        super().__init__({"faithfulness_correlation": True}, perturbation=description, subsets=subsets, grid=grid)

    def estimate_evaluations(self, query: Query) -> int:
        return self.subset_count * self.perturbation.count_copies(query.reference)

    def draw_subsets(self, query: Query) -> tuple[Tensor, Tensor]:
        """Return each pixel's cell, ``(H, W)``, and the removed cells of each set, ``(subsets, cells)`` bool."""
        height, width = query.image.shape[1:]
        row_count = min(self.grid_size, height)
        column_count = min(self.grid_size, width)
        cells = compute_cell_indices(height, width, row_count, column_count)
        cell_count = row_count * column_count
        generator = create_generator(self.derive_seed(query))
        sizes = torch.empty(self.subset_count, 1).uniform_(*SUBSET_FRACTIONS, generator=generator) * cell_count
        ranks = torch.rand(self.subset_count, cell_count, generator=generator).argsort(1)
        return cells, ranks < sizes.round().clamp(min=1)

    def create_task(self, query: Query, maps: Tensor) -> ScoreTask[Measurement]:
        cells, subsets = self.draw_subsets(query)
        logits_by_precision: dict[str, Tensor] = query.memoize(self, dict)
        precision = query.predictor.precision
        if precision not in logits_by_precision:
            game = yield from query.bind_perturbation(self.perturbation)
            device_cells, device_subsets = (upload_tensor(tensor, query.image.device) for tensor in (cells, subsets))
            query.evaluation_count += len(subsets) * game.copy_count
            request = ScoreRequest(
                len(subsets), lambda items: game.remove(device_subsets[items][:, device_cells]), None, game.copy_count
            )
            logits_by_precision[precision] = (yield from wait_for_result(request))[:, query.target_indices].T
        cell_sums = torch.zeros(len(maps), subsets.shape[1], dtype=torch.float64)
        cell_sums.index_add_(1, cells.flatten(), maps.cpu().double().flatten(1))
        # The drop is the unperturbed logit, a constant, minus these logits.
        correlations = compute_correlation(cell_sums @ subsets.double().T, -logits_by_precision[precision])
        return Measurement({self.label: correlations})
