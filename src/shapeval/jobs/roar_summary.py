"""The scores of a ROAR experiment, and their rank correlation with the metrics that need no retraining."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from shapeval.analysis import compute_confidence_interval
from shapeval.jobs.roar import BASELINE_LABEL
from shapeval.storage import Run

BOOTSTRAP_COUNT = 2000
MIN_METHOD_COUNT = 3


def compute_gains(accuracies: pd.DataFrame) -> pd.DataFrame:
    """Return each method's advantage over ``random``, by mode, fill and method, with one column per seed.

    It is the accuracy that the method loses (``roar``) or retains (``kar``) beyond random removal, averaged over the
    fractions. Higher is better in both modes.
    """
    means = accuracies.pivot_table("accuracy", ["mode", "fill", "method"], "seed", sort=False)
    differences = means - means.xs(BASELINE_LABEL, level="method").reindex(means.index.droplevel("method")).to_numpy()
    gains = differences.mul(np.where(means.index.get_level_values("mode") == "roar", -1, 1), axis=0)
    return gains.drop(index=BASELINE_LABEL, level="method")


def summarize_gains(gains: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of each row of :func:`compute_gains`, with its 95% interval over the seeds."""
    intervals = [compute_confidence_interval(row) for row in gains.to_numpy()]
    return pd.DataFrame(intervals, gains.index, ["gain", "low", "high"]).reset_index()


def read_oriented_scores(run: Run) -> dict[str, pd.DataFrame]:
    """Return the primary score of each metric, by method and sample, without controls and with higher as better."""
    manifest = run.manifest
    methods = [label for label in manifest.requested.methods if label in manifest.methods]
    methods = [label for label in methods if not manifest.methods[label].control]
    tables = {}
    for label in manifest.requested.metrics:
        name, is_higher_better = next(iter(manifest.metrics[label].higher_is_better.items()))
        rows = run.scores[(run.scores["metric"] == name) & run.scores["method"].isin(methods)]
        table = rows.pivot_table("value", "method", "sample").dropna(axis=1)
        if len(table) >= MIN_METHOD_COUNT and not table.empty:
            tables[name] = table if is_higher_better else -table
    return tables


def correlate_rankings(first: pd.DataFrame, second: pd.DataFrame) -> tuple[float, float, float]:
    """Return Spearman's correlation of the row means of two tables, and its 95% bootstrap interval.

    The columns of each table, such as seeds or samples, are resampled. The rows of ``second`` select the methods.
    A constant ranking has the correlation 0.
    """
    generator = np.random.default_rng(0)
    centred_ranks = []
    for values in (first.loc[second.index].to_numpy(), second.to_numpy()):
        count = values.shape[1]
        weights = np.vstack([np.ones(count), generator.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_COUNT)])
        ranks = rankdata((weights @ values.T / count).round(12), axis=1) - (len(values) + 1) / 2
        centred_ranks.append(ranks / np.linalg.norm(ranks, axis=1, keepdims=True).clip(min=1e-12))
    correlations = (centred_ranks[0] * centred_ranks[1]).sum(1)
    low, high = np.quantile(correlations[1:], [0.025, 0.975])
    return float(correlations[0]), float(low), float(high)


def compare_with_metrics(gains: pd.DataFrame, scores: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Correlate each mode and fill of ``gains`` with each metric in ``scores``. Agreement is positive."""
    rows = [
        (mode, fill, metric, *correlate_rankings(table.droplevel(["mode", "fill"]), metric_scores))
        for (mode, fill), table in gains.groupby(["mode", "fill"], sort=False)
        for metric, metric_scores in scores.items()
    ]
    return pd.DataFrame(rows, columns=["mode", "fill", "metric", "correlation", "low", "high"])
