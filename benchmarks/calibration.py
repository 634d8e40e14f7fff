"""Simulate how often equal methods are reported as different, and how often the intervals cover the true mean."""

import argparse

import numpy as np
import pandas as pd
from harness import print_header, print_row
from scipy import stats

from shapeval.analysis.decision import decide_methods, list_look_sizes
from shapeval.analysis.statistics import compute_fraction_interval, compute_skewed_interval

DISTRIBUTIONS = {
    "normal": (stats.norm(), compute_skewed_interval),
    "exponential": (stats.expon(), compute_skewed_interval),
    "lognormal": (stats.lognorm(1), compute_skewed_interval),
    "beta(0.2, 2)": (stats.beta(0.2, 2), compute_fraction_interval),
    "0/1 at 0.8": (stats.bernoulli(0.8), compute_fraction_interval),
}
COLUMNS = ["a", "b", "c", "random", "centre"]


def measure_false_findings(trials: np.ndarray, until_decided: bool) -> float:
    look_sizes = list_look_sizes(trials.shape[1], until_decided)
    decisions = [decide_methods(pd.DataFrame(trial, columns=COLUMNS), COLUMNS[3:], {}, look_sizes) for trial in trials]
    return float(np.mean([bool(item.worse or item.rejected or item.beats_controls) for item in decisions]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args()
    print_header("Scores", "False findings", "With until_decided", "Coverage, 10 samples", "30", "100")
    for name, (distribution, compute_interval) in DISTRIBUTIONS.items():
        trials = distribution.rvs((args.trials, args.samples, len(COLUMNS)), random_state=0).astype(float)
        rates = [measure_false_findings(trials, until_decided) for until_decided in (False, True)]
        true_mean = distribution.mean()
        for count in 10, 30, 100:
            intervals = map(compute_interval, distribution.rvs((args.trials, count), random_state=count))
            rates.append(np.mean([low <= true_mean <= high for _, low, high in intervals]))
        print_row(name, *(f"{rate:.1%}" for rate in rates))
    generator = np.random.default_rng(0)
    for count in 16, args.samples:  # Equal means, but the differences are not symmetric as the test assumes.
        trials = generator.normal(0.6, 0.05, (args.trials, count, len(COLUMNS)))
        trials[:, :, 0] *= (generator.random((args.trials, count)) < 0.9) / 0.9
        rates = [measure_false_findings(trials, until_decided) for until_decided in (False, True)]
        print_row(f"one method is 0 on a tenth of {count} samples", *(f"{rate:.1%}" for rate in rates), "", "", "")


if __name__ == "__main__":
    main()
