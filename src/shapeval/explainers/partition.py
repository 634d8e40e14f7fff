"""Partition SHAP: Owen values on a binary tree of regions, refined where they are largest."""

import heapq
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from shapeval.explainers.base import Attribution, ScoreExplainer
from shapeval.explainers.tree import RegionTree, build_bisection_tree, build_region_tree
from shapeval.inference import ScoreTask
from shapeval.perturbations import PerturbationOption
from shapeval.query import Query, RemovalGame

MASKS_PER_ROUND = 50
"""It changes the order of refinement and so the map. It is therefore independent of the batch size."""


class _Term(NamedTuple):
    """The marginal contribution of the region ``[start, stop)`` while the spans in ``context`` are kept.

    The two rows are those of the score table without and with the region.
    """

    priority: float
    sequence_number: int
    start: int
    stop: int
    context: tuple[int, ...]
    weight: float
    row_without: int
    row_with: int


class PartitionShap(ScoreExplainer):
    """Partition SHAP. The map sums to ``f(x) - f(all removed)``, and the extra ``base`` is the latter.

    Attributes:
        perturbation: What replaces removed pixels.
        max_evals: The maximum number of masks to evaluate.
    """

    cache_name = "PartitionShap"

    perturbation: PerturbationOption = "mdp"
    max_evals: int = Field(1000, ge=2, le=10_000_000)

    def estimate_evaluations(self, query: Query) -> int:
        return self.max_evals * self.perturbation.count_copies(query.reference)

    def estimate_round_size(self, query: Query) -> int:
        return min(self.max_evals, MASKS_PER_ROUND) * self.perturbation.count_copies(query.reference)

    def get_input_hash(self, query: Query) -> object:
        return query.host_sample.regions_hash

    def create_task(self, query: Query) -> ScoreTask[Attribution]:
        if query.host_sample.regions is None:
            tree = build_bisection_tree(*query.image.shape[1:], query.image.device)
        else:
            tree = build_region_tree(query.host_sample.regions.numpy(), query.image.device)
        game = yield from query.bind_perturbation(self.perturbation)
        return (yield from compute_owen_values(game, tree, self.max_evals))


def compute_owen_values(game: RemovalGame, tree: RegionTree, budget: int) -> ScoreTask[Attribution]:
    """Split the term with the largest ``|change| * weight`` into four, at a cost of two masks, until the budget ends.

    A term's two halves are each valued with and without the other, at half its weight. The four always sum to the
    term that they replace, so the map is additive wherever the refinement stops.
    """
    endpoints = yield from game.score_endpoints()
    scores = np.empty((budget, endpoints.shape[1]))
    scores[:2] = endpoints.numpy()
    row_count = 2
    sequence_numbers = count()
    queue = [_Term(0, next(sequence_numbers), 0, tree.ranks.size, (), 1, 0, 1)]
    leaf_terms = []
    while queue and row_count + 2 <= budget:
        kept_spans: list[tuple[int, ...]] = []
        children = []
        while queue and len(kept_spans) + 2 <= min(MASKS_PER_ROUND, budget - row_count):
            term = heapq.heappop(queue)
            middle = tree.find_split(term.start, term.stop)
            if middle is None:
                leaf_terms.append(term)
                continue
            first = term.start, middle
            second = middle, term.stop
            first_row = row_count + len(kept_spans)
            second_row = first_row + 1
            weight = term.weight / 2
            kept_spans += [term.context + first, term.context + second]
            children += [
                (*first, term.context, weight, term.row_without, first_row),
                (*second, term.context, weight, term.row_without, second_row),
                (*first, kept_spans[-1], weight, second_row, term.row_with),
                (*second, kept_spans[-2], weight, first_row, term.row_with),
            ]
        if kept_spans:
            masks = tree.build_removal_masks(kept_spans)
            round_scores: Tensor = yield from game.score_masks(len(masks), masks.__getitem__)
            scores[row_count : row_count + len(masks)] = round_scores.numpy()
            row_count += len(masks)
            weights, rows_without, rows_with = map(np.array, zip(*[child[3:] for child in children], strict=True))
            priorities = -np.abs(scores[rows_with] - scores[rows_without]).max(1) * weights
            for child, priority in zip(children, priorities.tolist(), strict=True):
                heapq.heappush(queue, _Term(priority, next(sequence_numbers), *child))
    columns = zip(
        *map(attrgetter("start", "stop", "weight", "row_without", "row_with"), leaf_terms + queue), strict=True
    )
    starts, stops, weights, rows_without, rows_with = map(np.array, columns)
    values = tree.distribute_values(starts, stops, (scores[rows_with] - scores[rows_without]) * weights[:, None])
    return Attribution(values, {"base": torch.tensor(scores[0])})
