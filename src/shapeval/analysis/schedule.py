"""Which samples, methods and checks a job runs next, given its results so far."""

from collections.abc import Iterator

from shapeval.analysis.decision import list_look_sizes
from shapeval.analysis.recommendation import compute_recommendation
from shapeval.analysis.sanity_checks import CHECK_SAMPLE_COUNTS, SANITY_CHECKS, run_sanity_checks
from shapeval.evaluation import Plan, Round
from shapeval.storage import Run, RunDirectory


def iterate_rounds(run_directory: RunDirectory, plan: Plan) -> Iterator[Round]:
    """Yield the rounds of a registered job. All ranks must have stored a round before the next one is requested.

    Each round depends only on the scores of the samples before it. So a resumed job, on any number of ranks, takes the
    same rounds.
    """
    names = run_directory.read_manifest().requested.samples
    methods = frozenset(plan.explainers)
    adaptive_metrics = [label for label, metric in plan.metrics.items() if metric.is_adaptive]
    checks = frozenset((method, metric) for method in methods for metric in adaptive_metrics)
    look_sizes = list_look_sizes(len(names), plan.until_decided)
    start = 0
    while start < len(names):
        stop = min(size for size in [*(CHECK_SAMPLE_COUNTS if checks else ()), *look_sizes] if size > start)
        yield Round(frozenset(names[start:stop]), methods, checks)
        start = stop
        if start == len(names):
            return
        run = Run(run_directory.path)
        checks &= _find_open_checks(run, start) if start < CHECK_SAMPLE_COUNTS[-1] else set()
        if start in look_sizes:
            recommendation = compute_recommendation(run, start)
            if recommendation.decided:
                return
            methods = methods.difference(recommendation.worse, recommendation.rejected)


def _find_open_checks(run: Run, sample_count: int) -> set[tuple[str, str]]:
    """Return the pairs of method and metric that are still undecided, for methods that have failed no check."""
    results = run_sanity_checks(run, sample_count)
    failed_methods = results["method"][results["status"] == "fail"]
    undecided = results[(results["status"] == "undecided") & ~results["method"].isin(failed_methods)]
    return {(row.method, SANITY_CHECKS[row.score].metric) for row in undecided.itertuples()}
