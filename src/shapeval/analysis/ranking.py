"""Rank methods by each score, with confidence intervals and significance tests."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shapeval.analysis.decision import MIN_SAMPLE_COUNT, list_look_sizes
from shapeval.analysis.recommendation import Recommendation, compute_recommendation, select_comparable_methods
from shapeval.analysis.sanity_checks import SANITY_CHECKS
from shapeval.analysis.score_roles import Role, compute_score_interval, get_role, split_score_name
from shapeval.analysis.statistics import ERROR_RATE, compute_paired_p_values
from shapeval.storage import Manifest, Run

RANKING_COLUMNS = [
    "rank",
    "mean",
    "low",
    "high",
    "n",
    "p_leader",
    "tied",
    "control",
    "beats_controls",
    "passes",
    "seconds",
]


@dataclass
class Ranking:
    """The methods of a run, ordered by one score.

    Attributes:
        metric: the score's name, such as ``deletion`` or ``deletion@black``.
        is_primary: whether this is the first score of its metric, as ``residual`` is and ``residual_sum`` is not.
        higher_is_better: the score's direction.
        table: indexed by method, best first. The columns are ``rank``; ``mean``; the 95% confidence interval
            ``low`` to ``high``; the sample count ``n``; ``p_leader``, the corrected p-value against the best
            method; ``tied``, whether that difference is not significant; ``control``; ``beats_controls``; and the
            mean cost in ``passes`` (model evaluations) and ``seconds``. ``tied`` and ``beats_controls`` are NA
            where they cannot be tested.
        role: the question that the score answers. For ``perturbation``, the rows are perturbations.
        uses_fill: whether the metric fills removed pixels with a configurable perturbation.
        incomplete_sample_count: the number of samples that are excluded because a requested method lacks them.
        excluded_methods: methods of earlier jobs that are excluded because they lack some of the samples.
    """

    metric: str
    is_primary: bool
    higher_is_better: bool
    table: pd.DataFrame
    role: Role
    uses_fill: bool
    incomplete_sample_count: int
    excluded_methods: list[str]

    @property
    def is_headline(self) -> bool:
        """Whether the table is shown first. The sanity checks are shown as their outcomes instead."""
        return self.is_primary and self.metric not in {check.metric for check in SANITY_CHECKS.values()}

    @property
    def base_metric(self) -> str:
        """The score's name without its fill."""
        return split_score_name(self.metric)[0]

    @property
    def fill(self) -> str | None:
        """The fill in the score's name, or None for the default."""
        return split_score_name(self.metric)[1]

    def list_ranked_methods(self) -> list[str]:
        """List the methods, best first. Controls are omitted unless all rows are controls."""
        return list(self.table.index[~self.table["control"]]) or list(self.table.index)


def compute_rankings(run: Run, recommendation: Recommendation | None = None) -> list[Ranking]:
    """Rank the methods by each score, over the requested samples. A sample's score is the mean over its targets.

    Args:
        run: a finished or unfinished run.
        recommendation: the result of ``compute_recommendation(run)``, which is computed if omitted. The ranking by
            the deciding score reports its tests.

    Returns:
        One ranking for each score that all requested methods have on at least one sample, in the manifest's order.

    Example:
        ``compute_rankings(load_run("runs/photos"))[0].table``
    """
    recommendation = recommendation or compute_recommendation(run)
    rankings = [_rank_methods(run, metric, recommendation) for metric in run.manifest.get_score_sources()]
    return [ranking for ranking in rankings if ranking is not None]


def build_summary_table(rankings: Iterable[Ranking]) -> pd.DataFrame:
    """Concatenate the tables of ``rankings``, as in ``summary.csv``.

    Returns:
        The columns ``metric`` and ``method``, followed by those of :attr:`Ranking.table`.
    """
    tables = [ranking.table.reset_index().assign(metric=ranking.metric) for ranking in rankings]
    columns = ["metric", "method", *RANKING_COLUMNS]
    return pd.concat(tables, ignore_index=True)[columns] if tables else pd.DataFrame(columns=columns)


def _rank_methods(run: Run, metric: str, recommendation: Recommendation) -> Ranking | None:
    """Rank the methods by one score, or return None if no sample is complete."""
    manifest = run.manifest
    entry = manifest.metrics[manifest.get_score_sources()[metric]]
    role = get_role(manifest, metric)
    all_scores = run.tabulate_score(metric)
    decision = recommendation if metric == recommendation.metric and recommendation.best is not None else None
    # The run can hold more samples than until_decided needed, if an earlier job evaluated them.
    look_size = None if decision is None else decision.look_size
    scores = select_comparable_methods(run, all_scores).iloc[:look_size].dropna(how="all")
    # Checks and until_decided stop each method on its own, so a method keeps the samples that it has.
    paired_scores = scores if role == "check" or manifest.requested.until_decided else scores.dropna()
    if paired_scores.empty:
        return None
    higher_is_better = entry.higher_is_better[metric]
    look_count = len(list_look_sizes(len(all_scores), bool(manifest.requested.until_decided)))
    table = _compare_methods(manifest, metric, paired_scores, higher_is_better, look_count, decision)
    if decision is not None:
        _apply_decision(table, decision)
    costs = run.costs[run.costs["sample"].isin(paired_scores.index)]
    mean_costs = costs.groupby("method")[["passes", "seconds"]].mean()
    return Ranking(
        metric=metric,
        is_primary=metric == next(iter(entry.higher_is_better)),
        higher_is_better=higher_is_better,
        table=table.join(mean_costs)[RANKING_COLUMNS],
        role=role,
        uses_fill=split_score_name(metric)[0] in ("relevance_gain", "insertion", "deletion"),
        incomplete_sample_count=len(scores) - len(paired_scores),
        excluded_methods=[method for method in all_scores if method not in paired_scores],
    )


def _compare_methods(
    manifest: Manifest,
    metric: str,
    scores: pd.DataFrame,
    higher_is_better: bool,
    look_count: int,
    decision: Recommendation | None,
) -> pd.DataFrame:
    """Compute the statistical columns of :attr:`Ranking.table`. Methods are compared on the samples that both have."""
    oriented = scores if higher_is_better else -scores
    leads = oriented.mean()
    if scores.isna().any(axis=None):
        reference = leads[scores.count() == scores.count().max()].idxmax()
        leads = oriented.sub(oriented[reference], axis="index").mean().fillna(-float("inf"))
    if decision is not None:  # A dropped method can lead the final best method on the few samples that it has.
        leads[decision.worse] = leads[decision.worse].clip(upper=np.nextafter(leads[decision.best], -np.inf))
    leads = leads.sort_values(ascending=False, kind="stable")
    methods = list(leads.index)
    intervals = [compute_score_interval(manifest, metric, scores[method].dropna()) for method in methods]
    table = pd.DataFrame(intervals, index=leads.index, columns=["mean", "low", "high"])

    p_values = (compute_paired_p_values(scores[methods].to_numpy()) * look_count).clip(max=1)
    is_significant = p_values < ERROR_RATE
    is_testable = len(scores) >= MIN_SAMPLE_COUNT
    is_control = [method in manifest.methods and manifest.methods[method].control for method in methods]
    control_indices = [index for index in range(len(methods)) if is_control[index]]
    beats_controls = [
        all(index < control_index and is_significant[index, control_index] for control_index in control_indices)
        for index in range(len(methods))
    ]
    untested = [None] * len(methods)
    return table.assign(
        rank=leads.rank(method="min", ascending=False).astype(int),
        n=scores.count(),
        p_leader=p_values[0],
        tied=pd.array(~is_significant[0] if is_testable else untested, dtype="boolean"),
        control=is_control,
        beats_controls=pd.array(beats_controls if is_testable and control_indices else untested, dtype="boolean"),
    )


def _apply_decision(table: pd.DataFrame, decision: Recommendation) -> None:
    """Replace the tests in ``table`` that the recommendation has also made by its results.

    They can differ, because the recommendation corrects for fewer pairs once it has rejected or dropped a method.
    """
    if table["tied"].isna().all():
        return
    if table["control"].any():
        table.loc[decision.best, "beats_controls"] = decision.beats_controls
        passed_checks = [
            method for method in decision.rejected if "fail" not in decision.checks.get(method, {}).values()
        ]
        table.loc[table.index.isin(passed_checks), "beats_controls"] = False  # So a control has rejected them.
    if table.index[0] == decision.best:
        p_values = pd.Series(decision.p_values).reindex(table.index).dropna()
        table.loc[p_values.index, "p_leader"] = p_values
        table.loc[p_values.index, "tied"] = p_values >= ERROR_RATE
