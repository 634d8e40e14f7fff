import numpy as np
import pytest
from scipy import stats

from shapeval.analysis.statistics import (
    compute_confidence_interval,
    compute_fraction_interval,
    compute_paired_p_values,
    compute_sign_flip_p_value,
    compute_skewed_interval,
)


@pytest.mark.parametrize(("distribution", "true_mean"), [("normal", 0), ("uniform", 0.5), ("exponential", 1)])
def test_confidence_interval_has_nominal_coverage(distribution, true_mean):
    trials = getattr(np.random.default_rng(0), distribution)(size=(1500, 50))
    coverage = np.mean([low <= true_mean <= high for _, low, high in map(compute_confidence_interval, trials)])
    assert 0.925 <= coverage <= 0.97


def test_paired_p_values_control_false_positives_and_have_power():
    rng = np.random.default_rng(0)
    trials = rng.normal(size=(400, 30, 4)) + rng.exponential(5, size=(400, 30, 1))
    assert np.mean([(compute_paired_p_values(scores) < 0.05).any() for scores in trials]) < 0.07
    shifted_trials = trials[:100] + np.eye(4)[0] * 1.2
    assert np.mean([compute_paired_p_values(scores)[0, 1] < 0.05 for scores in shifted_trials]) > 0.9


@pytest.mark.parametrize("count", [5, 12])
def test_sign_flip_test_matches_enumeration(count):
    differences = np.random.default_rng(count).normal(0.5, 1, count)
    expected = stats.permutation_test(
        (differences,), np.sum, permutation_type="samples", alternative="greater", n_resamples=np.inf
    )
    assert compute_sign_flip_p_value(differences) == pytest.approx(expected.pvalue, rel=0.05)


@pytest.mark.parametrize(("win_count", "loss_count"), [(10, 0), (9, 1), (70, 50), (330, 270)])
def test_sign_flip_test_is_sign_test_on_binary_scores(win_count, loss_count):
    expected = stats.binomtest(win_count, win_count + loss_count, alternative="greater").pvalue
    assert compute_sign_flip_p_value([1] * win_count + [-1] * loss_count + [0] * 3) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("other_result", [0, -1])
def test_more_wins_give_smaller_p_value(other_result):
    p_values = [compute_sign_flip_p_value([1] * wins + [other_result] * (10 - wins)) for wins in range(1, 11)]
    assert np.all(np.diff(p_values) < 0)


@pytest.mark.parametrize("success_count", [0, 1, 7, 10])
def test_fraction_interval_is_clopper_pearson_on_binary_scores(success_count):
    interval = compute_fraction_interval([1] * success_count + [0] * (10 - success_count))
    assert interval[1:] == pytest.approx(tuple(stats.binomtest(success_count, 10).proportion_ci()))


@pytest.mark.parametrize("count", [10, 40])
@pytest.mark.parametrize(
    ("compute_interval", "distribution"),
    [
        (compute_fraction_interval, stats.bernoulli(0.95)),
        (compute_fraction_interval, stats.beta(0.2, 2)),
        (compute_skewed_interval, stats.norm()),
        (compute_skewed_interval, stats.expon()),
        (compute_skewed_interval, stats.beta(0.5, 3)),
    ],
)
def test_score_intervals_cover_skewed_and_binary_scores(compute_interval, distribution, count):
    true_mean = distribution.mean()
    intervals = map(compute_interval, distribution.rvs((1000, count), random_state=0))
    assert np.mean([low <= true_mean <= high for _, low, high in intervals]) >= 0.93
