import numpy as np
import pandas as pd
import pytest

from shapeval.analysis.decision import decide_methods, list_look_sizes


def draw_scores(means, sample_count, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    difficulty = rng.normal(0, 0.1, (sample_count, 1))
    values = np.array(list(means.values())) + difficulty + rng.normal(0, noise, (sample_count, len(means)))
    return pd.DataFrame(values, columns=list(means))


def decide_scores(scores, until_decided=False, rejected=None):
    return decide_methods(scores, ["control"], rejected or {}, list_look_sizes(len(scores), until_decided))


def test_each_method_gets_its_outcome():
    means = {"best": 0.8, "close": 0.78, "weak": 0.4, "empty": 0.0, "inverted": -0.5, "insane": 0.9, "control": 0.0}
    decision = decide_scores(draw_scores(means, 60, noise=0.02), rejected={"insane": "reason"})
    assert (decision.best, decision.within_margin, decision.worse) == ("best", ["close"], ["close", "weak"])
    assert decision.rejected == {
        "insane": "reason",
        "inverted": "it is worse than the control control",
        "empty": "it is no better than the control control",
    }
    assert decision.decided
    assert decision.margin == pytest.approx(0.08, abs=0.002)


def test_few_samples_reject_nothing():
    decision = decide_scores(draw_scores({"good": 0.8, "inverted": -0.5, "control": 0.0}, 7))
    assert (decision.best, decision.rejected, decision.decided) == ("good", {}, False)
    assert 3 <= decision.additional_sample_count <= 10


def test_all_methods_rejected_gives_no_best():
    decision = decide_scores(draw_scores({"inverted": -0.5, "control": 0.0}, 20))
    assert (decision.best, list(decision.rejected), decision.decided) == (None, ["inverted"], True)


def test_estimated_sample_count_usually_decides():
    outcomes = []
    for seed in range(40):
        scores = draw_scores({"a": 0.5, "b": 0.42, "control": 0.0}, 1000, noise=0.15, seed=seed)
        decision = decide_scores(scores[:30])
        if not decision.decided:
            outcomes.append(decide_scores(scores[: 30 + decision.additional_sample_count]).decided)
    assert len(outcomes) > 10
    assert np.mean(outcomes) > 0.6


def test_until_decided_stops_at_first_sufficient_look_and_ignores_dropped_methods():
    scores = draw_scores({"a": 0.8, "b": 0.75, "weak": 0.2, "control": 0.0}, 500, noise=0.07)
    decision = decide_scores(scores, until_decided=True)
    assert decision.decided
    assert decision.sample_count in (32, 64, 128)
    scores.loc[16:, "weak"] = np.nan
    scores.loc[decision.sample_count :] = np.nan
    assert decide_scores(scores, until_decided=True) == decision


def test_dropped_method_stays_within_margin():
    scores = draw_scores({"a": 0.6, "noisy": 0.5, "control": 0.0}, 200, noise=0.15)
    decision = decide_scores(scores.assign(close=scores["a"] - 0.02), until_decided=True)
    assert decision.sample_count > 16
    assert decision.within_margin == ["close"]


@pytest.mark.parametrize("until_decided", [False, True])
@pytest.mark.parametrize("distribution", ["normal", "skewed", "binary"])
def test_equal_methods_rarely_differ(distribution, until_decided):
    """The true rate is at most 5%. With 200 trials, 8% is two standard errors above that."""
    rng = np.random.default_rng(0)
    size = (200, 40, 4)
    trials = {"normal": rng.normal(size=size), "skewed": rng.lognormal(size=size), "binary": rng.random(size) < 0.8}
    false_findings = []
    for values in trials[distribution]:
        decision = decide_scores(pd.DataFrame(values.astype(float), columns=[*"abc", "control"]), until_decided)
        false_findings.append(bool(decision.worse or decision.rejected or decision.beats_controls))
    assert np.mean(false_findings) <= 0.08
