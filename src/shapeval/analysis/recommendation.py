"""The one answer of a run: which method to use, and how sure that is."""

from dataclasses import dataclass, field

import pandas as pd

from shapeval.analysis.decision import DEFAULT_MARGIN, Decision, decide_methods, list_look_sizes
from shapeval.analysis.sanity_checks import SANITY_CHECKS, run_sanity_checks
from shapeval.analysis.score_roles import select_deciding_score
from shapeval.explainers import EXPLAINERS
from shapeval.explainers.base import BACKWARD_COST
from shapeval.storage import Run
from shapeval.text import strip_absolute_paths

GRADIENT_CLASS_NAMES = {
    vars(cls)["cache_name"]
    for cls in EXPLAINERS.values()
    if getattr(cls, "backend_purpose", None) in ("gradients", "layers")
}


@dataclass
class Recommendation(Decision):
    """Which method to use. It is stored as ``recommendation.json``, with the same fields.

    Attributes:
        best: The method with the best mean among those that are not rejected, or None if there is none.
        cheapest: The method that costs least among ``best`` and those that are shown to be within the margin of it.
        tied: The other methods that cannot be told from ``best``.
        worse: The methods that are shown to be worse than ``best``, and are not rejected.
        within_margin: The methods that are shown to be within the margin of ``best``.
        rejected: The reason for each method that is shown to fail a sanity check or a comparison with a control.
        decided: Whether ``best`` beats the controls and every other method is worse or within the margin, or all
            methods are rejected.
        additional_sample_count: An estimate of how many more samples would decide. It is None if the result is
            decided, or if no practical number would.
        beats_controls: Whether ``best`` is shown to be better than every control.
        metric: The score that ranks the methods, or None if the run has no such score.
        margin: The largest deficit that counts as about as good, in the unit of ``metric``.
        sample_count: The number of samples that the result rests on.
        look_size: The number of samples, complete or not, that the last test covered.
        p_values: The corrected p-value of each method against ``best`` or, for a method that ``until_decided`` has
            dropped, against the best method of that look.
        costs: The mean model evaluations per sample of each method whose cost is known. A backward pass counts as two.
        checks: By method and score, ``pass``, ``fail``, ``undecided`` or ``not applicable``.
        errors: The first error of each method that failed on a sample. Such a sample is left out of the comparison,
            and so is a method without any score.

    Example:
        ``shapeval.load_run("runs/photos").recommendation.best``
    """

    cheapest: str | None = None
    metric: str | None = None
    costs: dict[str, float] = field(default_factory=dict)
    checks: dict[str, dict[str, str]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def compute_recommendation(run: Run, sample_count: int | None = None) -> Recommendation:
    """Decide between the methods of ``run``. The result depends only on the stored scores.

    Args:
        run: A finished or unfinished run.
        sample_count: Take only the looks of ``until_decided`` up to this many samples.
    """
    manifest = run.manifest
    rejected: dict[str, str] = {}
    checks: dict[str, dict[str, str]] = {}
    for method, score_name, status, mean, _ in run_sanity_checks(run, sample_count).itertuples(index=False):
        checks.setdefault(method, {})[score_name] = status
        if status == "fail":
            rejected.setdefault(method, SANITY_CHECKS[score_name].failure.format(mean))
    failures = run.requested_failures.query("method != ''").drop_duplicates("method")
    errors = dict(zip(failures["method"], map(strip_absolute_paths, failures["error"]), strict=True))
    metric = select_deciding_score(manifest)
    if metric is None:
        return Recommendation(rejected=rejected, checks=checks, errors=errors)
    entry = manifest.metrics[manifest.get_score_sources()[metric]]
    scores = select_comparable_methods(run, run.tabulate_score(metric)) * (1 if entry.higher_is_better[metric] else -1)
    controls = [label for label, method in manifest.methods.items() if method.control]
    decision = Decision(rejected=rejected)
    if any(method not in controls for method in scores):
        look_sizes = list_look_sizes(len(scores), bool(manifest.requested.until_decided))
        margin = DEFAULT_MARGIN if manifest.requested.margin is None else manifest.requested.margin
        decision = decide_methods(scores.iloc[:sample_count], controls, rejected, look_sizes, margin)
    costs = _compute_costs(run, controls)
    candidates = [method for method in [decision.best, *decision.within_margin] if method in costs]
    cheapest = min(candidates, key=lambda method: costs[str(method)], default=decision.best)
    return Recommendation(**vars(decision), cheapest=cheapest, metric=metric, costs=costs, checks=checks, errors=errors)


def select_comparable_methods(run: Run, scores: pd.DataFrame) -> pd.DataFrame:
    """Drop each method of an earlier job that lacks a sample which the requested methods have, or may get."""
    requested = [method for method in scores if method in run.manifest.requested.methods] or list(scores)
    complete_rows = scores if run.manifest.requested.until_decided else scores.dropna(subset=requested)
    return scores[[method for method in scores if method in requested or complete_rows[method].notna().all()]]


def _compute_costs(run: Run, controls: list[str]) -> dict[str, float]:
    """A method without evaluations, such as precomputed maps, has an unknown cost."""
    costs = run.costs[run.costs["sample"].isin(run.requested_samples)].groupby("method")["passes"].mean()
    return {
        label: float(costs[label]) * (1 + BACKWARD_COST if entry.options.get("class") in GRADIENT_CLASS_NAMES else 1)
        for label, entry in run.manifest.methods.items()
        if label not in controls and costs.get(label, 0) > 0
    }
