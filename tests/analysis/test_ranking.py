import numpy as np
import pandas as pd
import pytest
from run_builders import make_method_entries
from scipy import stats

from shapeval.analysis import AnalysedRun, compute_rankings
from shapeval.report import describe_ranking
from shapeval.storage import FORMAT_VERSION, Manifest, MetricEntry, RequestedWork

NOISE = np.random.default_rng(0).normal(0, 0.1, (5, 30))
SAMPLE_OFFSETS = np.linspace(0, 10, 30)


def build_memory_run(values_by_metric, higher_is_better=True, requested_methods=None, until_decided=None):
    """Build a run without files. ``values_by_metric[metric][method]`` has one score per sample."""
    rows = [
        (str(sample), method, metric, "class", value)
        for metric, values_by_method in values_by_metric.items()
        for method, values in values_by_method.items()
        for sample, value in enumerate(values)
    ]
    scores = pd.DataFrame(rows, columns=["sample", "method", "metric", "target", "value"])
    methods = make_method_entries(scores["method"].unique())
    metrics = {
        name: MetricEntry(key=name, subject=None, higher_is_better={name: higher_is_better}, options={})
        for name in values_by_metric
    }
    samples = list(scores["sample"].unique())
    requested = RequestedWork(methods=requested_methods or list(methods), metrics=list(metrics), samples=samples)
    manifest = Manifest(format=FORMAT_VERSION, id="test", methods=methods, metrics=metrics, requested=requested)
    manifest.requested.until_decided = until_decided
    run = AnalysedRun.__new__(AnalysedRun)
    run.manifest = manifest
    run.scores = scores
    run.costs = scores[["sample", "method"]].assign(passes=10, seconds=1.0)
    run.failures = pd.DataFrame(columns=["sample", "method", "error"])
    return run


def compute_test_rankings(values_by_metric, **options):
    rankings = compute_rankings(build_memory_run(values_by_metric, **options))
    assert [ranking.metric for ranking in rankings] == list(values_by_metric)
    return rankings


def describe_first_ranking(rankings):
    return describe_ranking(rankings[0])


def test_ranking_names_leader_ties_and_methods_below_controls():
    gains = {"weak": 0, "best": 1.02, "close": 1, "random": 0, "fair": 0.5}
    scores = {method: SAMPLE_OFFSETS + gain + noise for (method, gain), noise in zip(gains.items(), NOISE, strict=True)}
    rankings = compute_test_rankings({"gain": scores})
    assert describe_first_ranking(rankings) == [
        "best has the best mean over 30 samples, but cannot be told apart from close.",
        "Not shown to beat the controls on these samples: weak.",
    ]
    expected_interval = stats.ttest_1samp(scores["fair"], 0).confidence_interval()
    row = rankings[0].table.loc["fair", ["rank", "low", "high", "passes"]]
    assert row.tolist() == pytest.approx([3, *expected_interval, 10], rel=0.01)


def test_ranking_supports_lower_is_better_and_leading_control():
    errors = {"method": SAMPLE_OFFSETS + 1 + NOISE[0], "random": SAMPLE_OFFSETS}
    sentences = describe_first_ranking(compute_test_rankings({"error": errors}, higher_is_better=False))
    assert (
        sentences[0]
        == "The control random has the best mean over 30 samples, and is significantly better than every other."
    )


def test_ranking_with_too_few_samples_has_no_winner():
    rankings = compute_test_rankings({"gain": {"a": [5, 5.1, 5.2], "random": [0, 0.2, 0]}})
    assert "too few to say" in describe_first_ranking(rankings)[0]
    assert rankings[0].table["tied"].isna().all()


def test_ranking_excludes_earlier_method_with_fewer_samples():
    scores = {"a": NOISE[0], "b": NOISE[1], "old": NOISE[2, :3]}
    rankings = compute_test_rankings({"gain": scores}, requested_methods=["a", "b"])
    assert rankings[0].table["n"].to_dict() == {"a": 30, "b": 30}
    assert "old" in describe_first_ranking(rankings)[-1]


def test_ranking_agrees_with_until_decided_after_best_method_changes():
    """``early`` beats ``dropped`` at the first look. ``late`` wins later, but trails ``dropped`` on its samples."""
    noise = np.random.default_rng(0).normal(0, 1, 64)
    late = np.concatenate([0.85 + np.tile([-1, 1], 8), 3 + 0.1 * noise[16:]])
    scores = {"early": np.ones(64), "dropped": np.full(16, 0.9), "late": late, "random": np.full(64, -5.0)}
    run = build_memory_run({"gain": scores}, until_decided=True)
    assert (run.recommendation.best, run.recommendation.decided) == ("late", True)
    assert run.recommendation.worse == ["early", "dropped"]
    table = run.rankings[0].table
    assert table["tied"].to_dict() == {"late": True, "dropped": False, "early": False, "random": False}
    assert table.index[0] == "late"
    assert table["n"]["late"] == run.recommendation.sample_count
    assert (table["p_leader"] >= 0.05).tolist() == table["tied"].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_ranking_ties_equal_those_of_recommendation(seed):
    generator = np.random.default_rng(seed)
    means = {"a": 3, "b": 2.5, "c": 2.2, "d": 1.5, "e": 1, "random": 0}
    scores = {method: generator.normal(mean, 1, 64) for method, mean in means.items()}
    run = build_memory_run({"gain": scores}, until_decided=True)
    table = run.rankings[0].table
    assert set(table.index[table["tied"]]) == {run.recommendation.best, *run.recommendation.tied}
    assert table["beats_controls"][run.recommendation.best] == run.recommendation.beats_controls
