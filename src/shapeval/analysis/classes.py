"""What a run shows about each class: its accuracy, its confusions, its scores, and where its evidence lies."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from shapeval.analysis.decision import MIN_SAMPLE_COUNT
from shapeval.analysis.mean_maps import CORNER_DIVISOR, CORNERS, compute_mean_maps
from shapeval.analysis.recommendation import Recommendation
from shapeval.analysis.statistics import (
    ERROR_RATE,
    apply_holm_correction,
    compute_fraction_interval,
    compute_sign_flip_p_value,
)
from shapeval.storage import Run

MAX_OBJECT_THRESHOLD = 0.5
CORNER_THRESHOLD = 2 / CORNER_DIVISOR**2
"""A corner is reported if it has significantly more than this fraction of the evidence, which is twice its area."""


@dataclass
class ClassSummary:
    """The requested samples of a run, grouped by class.

    Attributes:
        method: The method whose maps are summarised: the recommended one or, without one, the first that is neither
            a control nor rejected. It is None if there is no such method.
        table: A row per class that is a label or a prediction. Over the samples with that label, it has
            ``label_count``, ``accuracy``, and its 95% interval ``accuracy_low`` to ``accuracy_high``. Over those with
            that prediction, it has ``prediction_count``, ``precision``, the ``map_count`` of the mean map, the means
            of ``on_object`` and ``object_area``, and ``off_object_count``. ``is_off_object`` is whether the samples
            tend significantly to be so. ``corner`` names a corner whose fraction of the evidence is significantly more
            than twice its area, and ``corner_fraction`` is that fraction.
        confusion: ``label, prediction, count`` of each pair that occurs, most frequent first.
        scores: By predicted class, the mean of each column ``(metric, method)``.
        mean_maps: By predicted class, the mean of the maps' positive parts, each divided by its own mean.
        evidence: By sample, the fraction of the positive attribution ``on_object`` and in each corner, the mask's
            ``object_area``, and ``is_off_object``: whether ``on_object`` is below both that area and one half.

    Example:
        ``shapeval.load_run("runs/pets").classes.table.sort_values("accuracy")``
    """

    method: str | None
    table: pd.DataFrame
    confusion: pd.DataFrame
    scores: pd.DataFrame
    mean_maps: dict[str, np.ndarray]
    evidence: pd.DataFrame


def summarise_classes(run: Run, recommendation: Recommendation) -> ClassSummary:
    """Summarise each class of ``run``, with the maps of the method that ``recommendation`` selects."""
    samples = run.samples[run.samples.index.isin(run.requested_samples)]
    candidates = [label for label, entry in run.manifest.methods.items() if not entry.control]
    method = recommendation.best or next((label for label in candidates if label not in recommendation.rejected), None)
    mean_maps, evidence = compute_mean_maps(run, method)
    evidence["is_off_object"] = _compute_object_deficits(evidence) > 0
    table = _tabulate_predictions(samples).join(_tabulate_evidence(evidence, samples["prediction"]))
    table = table.fillna({"map_count": 0, "is_off_object": False}).astype({"map_count": int, "is_off_object": bool})
    pair_counts = samples.groupby(["label", "prediction"]).size().sort_values(ascending=False, kind="stable")
    return ClassSummary(
        method=method,
        table=table.rename_axis("class"),
        confusion=pair_counts.reset_index(name="count"),
        scores=run.sample_scores.reindex(samples.index).groupby(samples["prediction"]).mean(),
        mean_maps=mean_maps,
        evidence=evidence,
    )


def _compute_object_deficits(evidence: pd.DataFrame) -> pd.Series:
    """Return how far the evidence on the object is below the object's area, or below half if the area is larger."""
    return evidence["object_area"].clip(upper=MAX_OBJECT_THRESHOLD) - evidence["on_object"]


def _tabulate_predictions(samples: pd.DataFrame) -> pd.DataFrame:
    names = sorted({*samples["label"].dropna(), *samples["prediction"]})
    correctness = samples["correct"].dropna().astype(float)
    intervals = {name: compute_fraction_interval(values) for name, values in correctness.groupby(samples["label"])}
    columns = ["accuracy", "accuracy_low", "accuracy_high"]
    table = pd.DataFrame(list(intervals.values()), index=list(intervals), columns=columns, dtype=float).reindex(names)
    table.insert(0, "label_count", samples["label"].value_counts().reindex(names, fill_value=0))
    table["prediction_count"] = samples["prediction"].value_counts().reindex(names, fill_value=0)
    table["precision"] = correctness.groupby(samples["prediction"]).mean()
    return table


def _tabulate_evidence(evidence: pd.DataFrame, predictions: pd.Series) -> pd.DataFrame:
    predictions = predictions.reindex(evidence.index)
    groups = evidence.groupby(predictions)
    table = groups[["on_object", "object_area"]].mean()
    table.insert(0, "map_count", groups.size())
    table["off_object_count"] = groups["is_off_object"].sum().where(table["on_object"].notna())
    deficits = _compute_object_deficits(evidence).to_frame()
    table["is_off_object"] = _test_positive_means(deficits, predictions).any(axis="columns")
    is_significant = _test_positive_means(evidence[list(CORNERS)] - CORNER_THRESHOLD, predictions)
    corner_fractions = groups[list(CORNERS)].mean().where(is_significant).dropna(how="all")
    table["corner"] = corner_fractions.idxmax(axis="columns")
    table["corner_fraction"] = corner_fractions.max(axis="columns")
    return table


def _test_positive_means(differences: pd.DataFrame, predictions: pd.Series) -> pd.DataFrame:
    """Test each column in each class that has enough samples. Holm's correction covers all of these tests."""
    groups = differences.groupby(predictions)
    is_testable = (groups.count() >= MIN_SAMPLE_COUNT).to_numpy()
    means = groups.mean()
    p_values = np.ones(means.shape)
    values = differences.to_numpy()
    for row, column in zip(*np.nonzero(is_testable & (means.to_numpy() > 0)), strict=True):
        class_values = values[groups.indices[means.index[row]], column]
        p_values[row, column] = compute_sign_flip_p_value(class_values[~np.isnan(class_values)])
    p_values[is_testable] = apply_holm_correction(p_values[is_testable])
    return pd.DataFrame(p_values < ERROR_RATE, means.index, means.columns)
