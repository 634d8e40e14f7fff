"""Select the samples to show when a run has too many."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Literal

import pandas as pd

from shapeval.analysis import AnalysedRun, Ranking
from shapeval.hashing import hash_json
from shapeval.storage import Run

SelectionReason = Literal["worst", "misclassified", "off object", "failed", "random"]


def list_displayable_samples(run: Run) -> list[str]:
    """List the requested samples that have a stored image, in the requested order."""
    stored_samples = set(run.samples.index)
    return [sample for sample in run.requested_samples if sample in stored_samples]


def select_samples(run: AnalysedRun, limit: int | None) -> dict[str, SelectionReason]:
    """Select the most informative samples.

    The reasons alternate, so every prefix of the result is balanced. Each round has two ``worst`` samples: one of a
    primary score's best method, and one of another method. The ``random`` samples cycle through the predicted classes.

    Args:
        run: the run to select from.
        limit: the maximum number of samples, or None for all.

    Returns:
        The reason for each selected sample, in order of priority.
    """
    names = list_displayable_samples(run)
    limit = len(names) if limit is None else limit
    samples = run.samples.loc[names]
    misclassified = samples[~samples["correct"].fillna(True)].sort_values("confidence", ascending=False, kind="stable")
    failed_samples = set(run.failures["sample"])
    off_object = run.classes.evidence.query("is_off_object").sort_values("on_object", kind="stable")
    shuffled = samples.loc[sorted(names, key=hash_json), "prediction"]
    stratified = shuffled.groupby(shuffled).cumcount().sort_values(kind="stable")
    reasons: dict[str, SelectionReason] = {}

    def take_unselected(reason: SelectionReason, candidates: Iterable[str]) -> Iterator[str]:
        for name in candidates:
            if name not in reasons:
                reasons[name] = reason
                yield name

    queues = [
        take_unselected("worst", _iterate_worst_samples(run.rankings, run.sample_scores, slice(1), limit)),
        take_unselected("misclassified", misclassified.index),
        take_unselected("worst", _iterate_worst_samples(run.rankings, run.sample_scores, slice(1, None), limit)),
        take_unselected("off object", off_object.index),
        take_unselected("failed", [name for name in names if name in failed_samples]),
        take_unselected("random", stratified.index),
    ]
    return {name: reasons[name] for name in islice(_iterate_round_robin(queues), limit)}


def _iterate_worst_samples(
    rankings: Sequence[Ranking], sample_scores: pd.DataFrame, ranks: slice, limit: int
) -> Iterator[str]:
    """Interleave the ``limit`` worst samples of the methods at ``ranks`` in each primary ranking."""
    queues = []
    for ranking in rankings:
        if not ranking.is_headline:
            continue
        for rank, method in enumerate(ranking.list_ranked_methods()[ranks]):
            means = sample_scores[ranking.metric, method].dropna().sort_index()
            worst_first = means.sort_values(ascending=ranking.higher_is_better, kind="stable")
            queues.append((rank, worst_first.index[:limit]))
    return _iterate_round_robin(names for _, names in sorted(queues, key=lambda queue: queue[0]))


def _iterate_round_robin(queues: Iterable[Iterable[str]]) -> Iterator[str]:
    return (name for name in chain.from_iterable(zip_longest(*queues)) if name is not None)
