"""Which question each score answers, and the range of its values."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from shapeval.analysis.statistics import Interval, compute_fraction_interval, compute_skewed_interval
from shapeval.storage import Manifest

Role = Literal["ranking", "check", "localisation", "perturbation"]
"""A score ranks methods, checks a method's sanity, locates the model's evidence, or ranks perturbations."""

CHECK_SCORES = ("grid_pointing", "grid_specificity", "randomisation", "randomisation_head", "stability")
LOCALISATION_SCORES = ("pointing", "mass")
DECIDING_SCORES = ("residual", "faithfulness", "relevance_gain")
"""In the order of preference. Without any of them, the first primary score that ranks methods decides."""
FRACTION_SCORES = ("pointing", "mass", "grid_pointing", "sign_agreement")
BOUNDS = {
    **dict.fromkeys(["residual", "residual_sum", "residual_std", "residual_positive", "stability"], (0, np.inf)),
    **dict.fromkeys(["correlation", "faithfulness_correlation", "grid_specificity"], (-1, 1)),
    **dict.fromkeys(["randomisation", "randomisation_head"], (-1, 1)),
}
PROBABILITY_BOUNDS = {
    **dict.fromkeys(["insertion", "deletion"], (0, 1)),
    **dict.fromkeys(["faithfulness", "relevance_gain", "delta_f", "delta_f_object"], (-1, 1)),
}


def split_score_name(name: str) -> tuple[str, str | None]:
    """Split the name of a score or curve into its base name and its fill, which is None for the default.

    >>> split_score_name("deletion@black"), split_score_name("deletion")
    (('deletion', 'black'), ('deletion', None))
    """
    base_name, _, fill = name.partition("@")
    return base_name, fill or None


def get_role(manifest: Manifest, score_name: str) -> Role:
    """Return the question that a score of the run answers."""
    if manifest.metrics[manifest.get_score_sources()[score_name]].subject:
        return "perturbation"
    if score_name in CHECK_SCORES:
        return "check"
    return "localisation" if score_name in LOCALISATION_SCORES else "ranking"


def select_deciding_score(manifest: Manifest) -> str | None:
    """Return the score that the recommendation rests on. The latest job's metrics come before those of earlier jobs."""
    for labels in manifest.requested.metrics, manifest.metrics:
        primary_names = [next(iter(manifest.metrics[label].higher_is_better)) for label in labels]
        names = [name for name in primary_names if get_role(manifest, name) == "ranking"]
        preferred = [name for base_name in DECIDING_SCORES for name in names if split_score_name(name)[0] == base_name]
        if names:
            return (preferred or names)[0]
    return None


def describe_model_output(manifest: Manifest) -> str:
    """Name the explained output: ``probability``, ``logit``, or ``score`` if the output is used unchanged."""
    identity = manifest.identity or {}
    return "score" if identity.get("head", "scores") == "scores" else identity["output"]


def compute_score_interval(manifest: Manifest, score_name: str, values: ArrayLike) -> Interval:
    """Return the mean of a score's ``values``, with a 95% confidence interval that stays inside the score's range."""
    base_name = split_score_name(score_name)[0]
    bounds = BOUNDS | (PROBABILITY_BOUNDS if describe_model_output(manifest) == "probability" else {})
    is_binary = base_name not in BOUNDS | PROBABILITY_BOUNDS and bool(np.isin(values, (0, 1)).all())
    if base_name in FRACTION_SCORES or is_binary:
        return compute_fraction_interval(values)
    mean, *limits = compute_skewed_interval(values)
    low, high = np.clip(limits, *bounds.get(base_name, (-np.inf, np.inf))).tolist()
    return mean, low, high
