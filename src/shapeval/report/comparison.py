"""Compare several runs in one table."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from shapeval.analysis import AnalysedRun, build_summary_table, compute_confidence_interval
from shapeval.hashing import hash_json
from shapeval.storage import Run
from shapeval.text import strip_absolute_paths

COMPARISON_COLUMNS = ["metric", "run", "method", "mean", "low", "high", "n", "over"]
SEED_DEPENDENT_KEYS = ("seed", "initial weights", "training images")
"""The seed, and the keys of the manifest's ``training`` whose values it determines."""


def make_unique_run_names(runs: Sequence[Run]) -> list[str]:
    """Name each run by its directory, with as many parent directories as are needed to distinguish the runs."""
    paths = [run.path.resolve().parts for run in runs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return _number_duplicates(["/".join(path[-depth:]) for path in paths])


def compare_runs(runs: Sequence[AnalysedRun]) -> pd.DataFrame:
    """Tabulate the means of several runs, and pool the runs that differ only in their seed.

    Args:
        runs: the runs to compare.

    Returns:
        The columns ``metric, run, method, mean, low, high, n, over``. ``over`` names what ``n`` counts and the
        confidence interval is over: ``seeds`` in the pooled rows, which come first, and ``samples`` in the others.
    """
    names = make_unique_run_names(runs)
    tables = [
        build_summary_table(run.rankings).assign(run=name, over="samples")[COMPARISON_COLUMNS]
        for name, run in zip(names, runs, strict=True)
    ]
    seed_groups = _group_seed_replicates(runs)
    group_names = [
        f"{_find_common_name([names[index] for index in group], runs[group[0]])}, {len(group)} seeds"
        for group in seed_groups
    ]
    rows = []
    for group, group_name in zip(seed_groups, _number_duplicates(group_names), strict=True):
        pooled_table = pd.concat([tables[index] for index in group])
        for (metric, method), means in pooled_table.groupby(["metric", "method"], sort=False)["mean"]:
            rows.append((metric, group_name, method, *compute_confidence_interval(means), len(means), "seeds"))
    for table in tables:
        rows.extend(table.itertuples(index=False, name=None))
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)


def _group_seed_replicates(runs: Sequence[Run]) -> list[list[int]]:
    """Group the indices of runs that differ only in their seed. A repeated seed is not independent, and is skipped."""
    indices_by_setting: dict[str, dict[int, int]] = {}
    for index, run in enumerate(runs):
        manifest = run.manifest
        if manifest.identity is None:
            continue
        identity = dict(manifest.identity)
        if manifest.training is not None:  # The recipe and the seed determine the trained weights.
            identity["weights"] = manifest.training
        setting_hash = hash_json(
            _drop_seed_dependent_keys(identity),
            {label: method.key for label, method in manifest.methods.items()},
            {label: metric.key for label, metric in manifest.metrics.items()},
            manifest.listing,
            len(run.requested_samples),
        )
        indices_by_setting.setdefault(setting_hash, {}).setdefault(identity["seed"], index)
    return [list(indices.values()) for indices in indices_by_setting.values() if len(indices) > 1]


def _drop_seed_dependent_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _drop_seed_dependent_keys(item) for key, item in value.items() if key not in SEED_DEPENDENT_KEYS}


def _find_common_name(names: list[str], run: Run) -> str:
    """Return ``blur`` for ``blur-seed1`` and ``blur-seed2``, or the model's name if ``names`` share no such stem."""
    stems = {re.sub(r"[-_./ ]*(seed[-_=]?)?\d+$", "", name) for name in names}
    if len(stems) == 1 and "" not in stems:
        return stems.pop()
    return strip_absolute_paths((run.manifest.identity or {})["model"])


def _number_duplicates(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
