"""The statistical decision between methods, from a table of their scores."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from shapeval.analysis.statistics import (
    ERROR_RATE,
    compute_paired_p_values,
    compute_sign_flip_p_value,
    estimate_required_count,
    subtract_scores,
)

MIN_SAMPLE_COUNT = 10
"""With fewer samples, no difference is reported as significant."""
FIRST_LOOK_SIZE = 16
DEFAULT_MARGIN = 0.1
MAX_ESTIMATED_COUNT = 10**6


@dataclass
class Decision:
    """What the scores show. Each list is ordered from the best method to the worst.

    Attributes:
        best: The method with the highest mean among those that are not rejected.
        beats_controls: Whether ``best`` is shown to be better than every control. It is true without controls.
        tied: The methods that cannot be told from ``best``.
        within_margin: The methods that are shown to be within ``margin`` of it.
        worse: The methods that are shown to be worse than it.
        rejected: The reason for each rejected method.
        margin: The largest deficit that counts as about as good, in the score's unit.
        sample_count: The number of samples of the last test.
        decided: Whether ``best`` beats the controls, and every other method is worse or within the margin.
        additional_sample_count: An estimate of how many more samples would decide.
        look_size: The number of samples, complete or not, that the last test covered.
        p_values: The p-value of each method and control against the best method of the last test that it took part in,
            corrected for all pairs and looks.
    """

    best: str | None = None
    beats_controls: bool = False
    tied: list[str] = field(default_factory=list)
    within_margin: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)
    margin: float = 0
    sample_count: int = 0
    decided: bool = False
    additional_sample_count: int | None = None
    look_size: int = 0
    p_values: dict[str, float] = field(default_factory=dict)


def list_look_sizes(sample_count: int, until_decided: bool) -> list[int]:
    """Return the sample counts at which the methods are tested.

    >>> list_look_sizes(100, until_decided=True), list_look_sizes(100, until_decided=False)
    ([16, 32, 64, 100], [100])
    """
    sizes = [FIRST_LOOK_SIZE << exponent for exponent in range(sample_count.bit_length() if until_decided else 0)]
    return [*(size for size in sizes if size < sample_count), sample_count]


def decide_methods(
    scores: pd.DataFrame,
    controls: Collection[str],
    rejected: Mapping[str, str],
    look_sizes: Sequence[int],
    relative_margin: float = DEFAULT_MARGIN,
) -> Decision:
    """Test the methods at each look, with an equal share of the error rate, until the result is decided.

    A method that is rejected or shown to be worse at one look takes no part in the later ones.

    Args:
        scores: A row per sample in the order of evaluation, and a column per method. Higher is better. The looks
            beyond its last row are not taken.
        controls: The columns that are controls.
        rejected: The reason for each method that has failed a sanity check.
        look_sizes: The result of :func:`list_look_sizes`.
        relative_margin: The margin as a fraction of the best method's lead over the best control.
    """
    decision = Decision(rejected=dict(rejected))
    for size in look_sizes:
        if size > len(scores):
            break
        table = scores.iloc[:size].drop(columns=[*decision.rejected, *decision.worse], errors="ignore").dropna()
        if table.columns.empty:
            return Decision(rejected=decision.rejected, sample_count=len(table), decided=True)
        if table.empty:
            continue
        analysis = _InterimAnalysis(table, controls, len(look_sizes))
        decision = replace(analysis.update_decision(decision, relative_margin), look_size=size)
        if decision.decided:
            break
    return decision


class _InterimAnalysis:
    """The tests on one complete table of scores."""

    def __init__(self, table: pd.DataFrame, controls: Collection[str], look_count: int) -> None:
        self.means = table.mean().sort_values(ascending=False, kind="stable")
        self.scores = {str(name): table[name].to_numpy() for name in self.means.index}
        self.methods = [name for name in self.scores if name not in controls]
        self.controls = [name for name in self.scores if name in controls]
        self.sample_count = len(table)
        self.look_count = look_count
        self.nominal_error_rate = ERROR_RATE / look_count
        self.error_rate = self.nominal_error_rate if len(table) >= MIN_SAMPLE_COUNT else 0
        self.p_values = pd.DataFrame(compute_paired_p_values(table.to_numpy()), table.columns, table.columns)

    def update_decision(self, previous: Decision, relative_margin: float) -> Decision:
        rejected = dict(previous.rejected)
        for method in self.methods:
            better_control = next((control for control in self.controls if self.is_better(control, method)), None)
            if better_control is not None:
                rejected[method] = f"it is worse than the control {better_control}"
        methods = [method for method in self.methods if method not in rejected]
        if not methods:
            return Decision(rejected=rejected, worse=previous.worse, sample_count=self.sample_count, decided=True)
        best, *others = methods
        lead = self.means[best] - self.means[self.controls[0]] if self.controls else abs(self.means[best])
        margin = relative_margin * max(0.0, float(lead))
        beats_controls = all(self.is_better(best, control) for control in self.controls)
        if beats_controls and self.controls:
            for method in others:
                control = self.controls[0]
                if not self.is_better(method, control) and self.is_within_margin(method, control, margin):
                    rejected[method] = f"it is no better than the control {control}"
        others = [method for method in others if method not in rejected]
        worse = [method for method in others if self.is_better(best, method)]
        tied = [method for method in others if method not in worse]
        within_margin = [method for method in others if self.is_within_margin(best, method, margin)]
        if best == previous.best:
            within_margin += [method for method in previous.within_margin if method in previous.worse]
        open_methods = [method for method in tied if method not in within_margin]
        decided = beats_controls and not open_methods and self.sample_count >= MIN_SAMPLE_COUNT
        return Decision(
            best=best,
            beats_controls=beats_controls,
            tied=tied,
            within_margin=within_margin,
            worse=worse + previous.worse,
            rejected=rejected,
            margin=margin,
            sample_count=self.sample_count,
            decided=decided,
            additional_sample_count=None if decided else self.estimate_additional_count(best, open_methods, margin),
            p_values=previous.p_values | (self.p_values[best] * self.look_count).clip(upper=1).to_dict(),
        )

    def is_better(self, first: str, second: str) -> bool:
        return bool(self.means[first] > self.means[second] and self.p_values[first][second] < self.error_rate)

    def is_within_margin(self, first: str, second: str, margin: float) -> bool:
        """Return whether ``first`` is shown to lead ``second`` by less than ``margin``."""
        differences = subtract_scores(self.scores[first], self.scores[second])
        return compute_sign_flip_p_value(margin - differences) < self.error_rate / max(1, len(self.methods) - 1)

    def estimate_additional_count(self, best: str, open_methods: list[str], margin: float) -> int | None:
        """Assume that the observed means are the true ones. Return None if no practical count would decide."""
        pair_error_rate = self.nominal_error_rate / max(2, math.perm(len(self.scores), 2))
        margin_error_rate = self.nominal_error_rate / max(1, len(self.methods) - 1)
        counts: list[float] = [MIN_SAMPLE_COUNT, self.sample_count + 1]
        for other in [*open_methods, *(control for control in self.controls if not self.is_better(best, control))]:
            differences = subtract_scores(self.scores[best], self.scores[other])
            lead = float(np.mean(differences))
            count = estimate_required_count(differences, abs(lead), pair_error_rate)
            if other in open_methods:
                count = min(count, estimate_required_count(differences, margin - lead, margin_error_rate))
            counts.append(count if self.sample_count > 1 else 0)
        return math.ceil(max(counts)) - self.sample_count if max(counts) <= MAX_ESTIMATED_COUNT else None
