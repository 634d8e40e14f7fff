"""The outcome of each method's sanity checks."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from shapeval.analysis.statistics import ERROR_RATE, compute_sign_flip_p_value
from shapeval.storage import Run

CheckStatus = Literal["pass", "fail", "undecided", "not applicable"]
CHECK_SAMPLE_COUNTS = (6, 16)
"""A check is tested on this many samples, and then on all. Six is the fewest that can be significant."""


@dataclass(frozen=True)
class SanityCheck:
    """A threshold on one score.

    Attributes:
        metric: The label of the metric that gives the score.
        threshold: A method fails if its mean is significantly on the bad side of it.
        is_higher_better: The score's direction.
        failure: What a failure means. It is formatted with the mean.
    """

    metric: str
    threshold: float
    is_higher_better: bool
    failure: str


SANITY_CHECKS = {
    "grid_specificity": SanityCheck(
        "grid_pointing", 0.01, True, "its map does not follow the class in a grid of images (specificity {:z.2f})"
    ),
    "randomisation": SanityCheck(
        "randomisation", 0.9, False, "its map stays the same when all weights are random (correlation {:.2f})"
    ),
    "randomisation_head": SanityCheck(
        "randomisation", 0.9, False, "its map stays the same when the last layer is random (correlation {:.2f})"
    ),
}


def run_sanity_checks(run: Run, sample_count: int | None = None) -> pd.DataFrame:
    """Test each method that is not a control on each check that the run has.

    Args:
        run: A finished or unfinished run.
        sample_count: Use only this many of the requested samples.

    Returns:
        The columns ``method, score, status, mean, n``, where ``n`` counts the samples that the status rests on.
    """
    methods = [label for label, entry in run.manifest.methods.items() if not entry.control]
    rows = []
    for score_name, check in SANITY_CHECKS.items():
        if check.metric in run.manifest.metrics:
            scores = run.tabulate_score(score_name).reindex(columns=methods).iloc[:sample_count]
            rows += [(method, score_name, *_test_threshold(check, scores[method].to_numpy())) for method in methods]
    return pd.DataFrame(rows, columns=["method", "score", "status", "mean", "n"])


def _test_threshold(check: SanityCheck, scores: np.ndarray) -> tuple[CheckStatus, float, int]:
    look_sizes = (*CHECK_SAMPLE_COUNTS, len(scores))
    if np.isnan(scores).all():
        return "not applicable", np.nan, 0
    for size in look_sizes:
        values = scores[:size][~np.isnan(scores[:size])]
        surpluses = (values - check.threshold) * (1 if check.is_higher_better else -1)
        if compute_sign_flip_p_value(surpluses) < ERROR_RATE / len(look_sizes):
            return "pass", values.mean(), len(values)
        if compute_sign_flip_p_value(-surpluses) < ERROR_RATE / len(look_sizes):
            return "fail", values.mean(), len(values)
    return "undecided", values.mean(), len(values)
