"""Prepare the ranking and comparison tables for the page's templates."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shapeval.analysis import MIN_SAMPLE_COUNT, AnalysedRun, Ranking, Recommendation
from shapeval.report.comparison import compare_runs
from shapeval.report.encoding import encode_table
from shapeval.report.numbers import choose_decimal_count
from shapeval.report.published import get_published_scores
from shapeval.report.sentences import describe_ranking

EXPORTED_COLUMNS = ["method", "mean", "low", "high", "n", "control", "passes", "seconds"]


def build_ranking_context(run: AnalysedRun, ranking: Ranking) -> dict[str, Any]:
    """Describe ``ranking`` for the template. Keys that end in ``_x`` are percentages of the plot's width."""
    table = ranking.table
    low = table["low"].fillna(table["mean"])
    high = table["high"].fillna(table["mean"])
    axis_span = (high.max() - low.min()) or 1

    def to_percent(value: Any) -> Any:
        return np.round(3 + 94 * (value - low.min()) / axis_span, 1)

    best = run.recommendation.best
    is_ranking = ranking.role in ("ranking", "perturbation")
    rows = table.assign(
        mean_x=to_percent(table["mean"]),
        low_x=to_percent(low),
        high_x=to_percent(high),
        tied=table["tied"].fillna(False) & is_ranking,
        outcome=[_get_outcome(run.recommendation, ranking.metric, method) for method in table.index],
    )
    rows = rows.rename_axis("method").reset_index()
    return {
        "ranking": ranking,
        "sentences": describe_ranking(ranking),
        "rows": rows.to_dict("records"),
        "export": encode_table(rows[EXPORTED_COLUMNS]),
        "zero_x": to_percent(0) if low.min() < 0 < high.max() else None,
        "decimal_count": choose_decimal_count(table["mean"]),
        "best_method": best if best in table.index else ranking.list_ranked_methods()[0],
        "published": get_published_scores(run.manifest, ranking),
    }


def list_cost_charts(ranking_contexts: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Select the primary scores that rank at least two methods, to be plotted against the methods' cost."""
    charts = []
    for context in ranking_contexts:
        ranking = context["ranking"]
        if ranking.is_headline and ranking.role != "localisation" and (~ranking.table["control"]).sum() > 1:
            charts.append(
                {"metric": ranking.metric, "higherIsBetter": ranking.higher_is_better, "table": context["export"]}
            )
    return charts


def build_comparison_contexts(runs: Sequence[AnalysedRun]) -> list[dict[str, Any]]:
    """Build a table per score, with a row per method and a column per run. The first column orders the rows."""
    rankings_by_metric = {ranking.metric: ranking for run in runs for ranking in run.rankings}
    controls = {label for run in runs for label, entry in run.manifest.methods.items() if entry.control}
    contexts = []
    for metric, means in compare_runs(runs).groupby("metric", sort=False):
        ranking = rankings_by_metric[metric]
        means = means.assign(control=means["method"].isin(controls))
        oriented_means = means["mean"] * (1 if ranking.higher_is_better else -1)
        method_means = oriented_means.mask(means["control"])
        is_best = method_means == method_means.groupby(means["run"]).transform("max")
        cells = means.assign(
            oriented_mean=oriented_means, is_best=is_best & (ranking.role in ("ranking", "perturbation"))
        )
        columns = [
            column.sort_values("oriented_mean", ascending=False) for _, column in cells.groupby("run", sort=False)
        ]
        contexts.append(
            {
                "ranking": ranking,
                "decimal_count": choose_decimal_count(cells["mean"]),
                "columns": [column.nlargest(1, "n").iloc[0] for column in columns],
                "methods": list(dict.fromkeys(method for column in columns for method in column["method"])),
                "controls": controls,
                "cells": {(cell.method, cell.run): cell for cell in cells.itertuples()},
                "export": encode_table(means.drop(columns="metric")),
            }
        )
    return contexts


def _get_outcome(recommendation: Recommendation, metric: str, method: str) -> str:
    """Return what the recommendation says about ``method``, if anything. Only a rejection holds for all scores."""
    if method in recommendation.rejected:
        return "rejected"
    is_supported = recommendation.beats_controls and recommendation.sample_count >= MIN_SAMPLE_COUNT
    outcomes: dict[str, Sequence[str | None]] = {
        "recommended": [recommendation.best] if is_supported else [],
        "about as good": recommendation.within_margin,
        "tied": recommendation.tied,
        "worse": recommendation.worse,
    }
    matches = [outcome for outcome, methods in outcomes.items() if method in methods]
    return matches[0] if matches and metric == recommendation.metric else ""
