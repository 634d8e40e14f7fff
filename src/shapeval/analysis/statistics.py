"""Confidence intervals and paired significance tests over samples."""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE_LEVEL = 0.95
ERROR_RATE = 1 - CONFIDENCE_LEVEL
RELATIVE_TOLERANCE = 1e-6
"""Score differences below this fraction of the largest score are rounding error."""
MAX_EXACT_COUNT = 128
MAX_QUANTISED_SUM = 2**14
POWER = 0.8
Interval = tuple[float, float, float]
"""A mean, with the lower and the upper bound of its 95% confidence interval."""


def compute_confidence_interval(values: ArrayLike) -> Interval:
    """Compute the mean and its 95% Student's t confidence interval.

    Args:
        values: One or more observations that are roughly normal, such as the means of several runs.

    Returns:
        The mean, the lower bound and the upper bound. The bounds are NaN for a single observation.

    Example:
        >>> [round(value, 2) for value in compute_confidence_interval([1, 2, 3])]
        [2.0, -0.48, 4.48]
    """
    observations = np.asarray(values, dtype=float)
    count = len(observations)
    mean = float(observations.mean())
    if count < 2:
        return mean, np.nan, np.nan
    half_width = float(stats.t.isf(ERROR_RATE / 2, count - 1) * observations.std(ddof=1) / count**0.5)
    return mean, mean - half_width, mean + half_width


def compute_skewed_interval(values: ArrayLike) -> Interval:
    """Widen Student's t interval on the side of the longer tail, by Hall's (1992) transformation.

    >>> [round(value, 2) for value in compute_skewed_interval([1, 2, 3])]
    [2.0, -0.48, 4.48]
    """
    observations = np.asarray(values, dtype=float)
    mean, low, high = compute_confidence_interval(observations)
    count = len(observations)
    if count < 3 or high - low <= RELATIVE_TOLERANCE * abs(mean):
        return mean, low, high
    skewness = float(stats.skew(observations, bias=False)) / count**0.5
    if abs(skewness) < RELATIVE_TOLERANCE:
        return mean, low, high
    quantiles = stats.t.isf(ERROR_RATE / 2, count - 1) * np.array([1, -1])
    pivots = 3 / skewness * (np.cbrt(1 + skewness * (quantiles - skewness / 6)) - 1)
    skewed_low, skewed_high = mean - pivots * observations.std(ddof=1) / count**0.5
    return mean, min(low, float(skewed_low)), max(high, float(skewed_high))


def compute_fraction_interval(values: ArrayLike) -> Interval:
    """Compute the interval of scores in [0, 1]. For scores of 0 and 1 it is the Clopper-Pearson interval.

    Each bound adds one observation at that end of the range, and is a quantile of the mean under uniform Dirichlet
    weights (Gaffke 2005), approximated by the beta distribution with its mean and variance.

    >>> [round(value, 3) for value in compute_fraction_interval([1] * 10)]
    [1.0, 0.692, 1.0]
    """
    observations = np.asarray(values, dtype=float).clip(0, 1)
    if len(observations) < 2:
        return float(observations.mean()), np.nan, np.nan
    bounds = []
    for extreme, probability in (0.0, ERROR_RATE / 2), (1.0, 1 - ERROR_RATE / 2):
        points = np.append(observations, extreme)
        mean = points.mean()
        variance = points.var() / (len(points) + 1)
        if variance < RELATIVE_TOLERANCE**2:
            bounds.append(extreme)
        else:
            concentration = mean * (1 - mean) / variance - 1
            bounds.append(float(stats.beta.ppf(probability, mean * concentration, (1 - mean) * concentration)))
    return float(observations.mean()), bounds[0], bounds[1]


def compute_sign_flip_p_value(differences: ArrayLike) -> float:
    """Test whether paired ``differences`` tend to be positive, against all assignments of their signs.

    Up to 128 nonzero differences, the test is exact for their magnitudes rounded up to at least 128 levels. Beyond
    that it uses the normal approximation.

    >>> compute_sign_flip_p_value([1, 1, 1]), compute_sign_flip_p_value([1, 1, -1])
    (0.125, 0.5)
    """
    values = np.asarray(differences, dtype=float)
    values = values[values != 0]
    if not len(values):
        return 1.0
    magnitudes = np.abs(values)
    if len(values) > MAX_EXACT_COUNT:
        return float(stats.norm.sf((values.sum() - magnitudes.min()) / np.linalg.norm(values)))
    levels = np.ceil(magnitudes / magnitudes.max() * (MAX_QUANTISED_SUM // len(values))).astype(int)
    probabilities = np.zeros(levels.sum() + 1)  # Of each sum of the positive levels.
    probabilities[0] = 1
    for level in levels:
        probabilities[level:] += probabilities[:-level].copy()
        probabilities /= 2
    return min(1.0, float(probabilities[levels[values > 0].sum() :].sum()))


def subtract_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return ``first - second`` where neither is NaN, with rounding error set to 0."""
    is_paired = ~(np.isnan(first) | np.isnan(second))
    differences = (first - second)[is_paired]
    tolerance = RELATIVE_TOLERANCE * np.abs([first[is_paired], second[is_paired]]).max(initial=0)
    return np.where(np.abs(differences) > tolerance, differences, 0)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's step-down correction, which controls the family-wise error rate.

    Args:
        p_values: The uncorrected p-values.

    Returns:
        The corrected p-values, in the same order.

    Example:
        >>> apply_holm_correction(np.array([0.04, 0.01, 0.03])).round(2).tolist()
        [0.06, 0.03, 0.06]
    """
    order = p_values.argsort()
    corrected = np.empty_like(p_values)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def compute_paired_p_values(scores: np.ndarray) -> np.ndarray:
    """Run a two-sided sign-flip test on every pair of methods, over the samples that both have.

    The Holm correction covers all pairs, because the best method is selected after the scores are known.

    Args:
        scores: ``(sample_count, method_count)``, with NaN where a method lacks a sample.

    Returns:
        The symmetric ``(method_count, method_count)`` matrix of corrected p-values.
    """
    method_count = scores.shape[1]
    uncorrected = []
    for row, column in combinations(range(method_count), 2):
        differences = subtract_scores(scores[:, row], scores[:, column])
        uncorrected.append(2 * compute_sign_flip_p_value(differences if differences.sum() >= 0 else -differences))
    p_values = np.ones((method_count, method_count))
    rows, columns = np.triu_indices(method_count, 1)
    p_values[rows, columns] = p_values[columns, rows] = apply_holm_correction(np.array(uncorrected, dtype=float))
    return p_values


def estimate_required_count(differences: np.ndarray, effect: float, error_rate: float) -> float:
    """Estimate how many samples detect ``effect`` with a power of 80%, in a one-sided test at ``error_rate``.

    >>> round(estimate_required_count(np.array([-1.0, 0.0, 1.0]), effect=0.5, error_rate=0.025))
    35
    """
    if effect <= 0 or len(differences) < 2:
        return np.inf
    critical_value = stats.norm.isf(error_rate)
    normal_count = ((critical_value + stats.norm.ppf(POWER)) * differences.std(ddof=1) / effect) ** 2
    # The statistic divides by the root mean square, so even equal differences need this many samples.
    return float(max(normal_count + critical_value**2, -np.log2(error_rate)))
