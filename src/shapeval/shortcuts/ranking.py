"""The significance test, and the order of the candidates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shapeval.analysis.statistics import (
    ERROR_RATE,
    apply_holm_correction,
    compute_confidence_interval,
    compute_sign_flip_p_value,
)
from shapeval.shortcuts.concepts import Box
from shapeval.shortcuts.evidence import compute_suspicion, measure_position_consistency
from shapeval.shortcuts.records import Candidate, Concept, Measurements

MIN_RELATIVE_EFFECT = 0.1
"""The smallest paste effect that is reported, as a fraction of the concept's ``score_gap``."""


@dataclass(frozen=True)
class MeasuredConcept:
    """A concept with all its evidence.

    Attributes:
        boxes: By image index, its box in each image of its class that contains it.
        class_size: The number of images that are predicted as its class.
        other_fraction: The fraction of the other images that contain it.
        misclassified_indices: The images of its class whose label is another class.
    """

    concept: Concept
    measurements: Measurements
    class_name: str
    image_size: tuple[int, int]
    boxes: dict[int, Box]
    class_size: int
    other_fraction: float
    misclassified_indices: list[int]

    def is_duplicate(self, other: "MeasuredConcept") -> bool:
        """Return whether ``other`` covers the same region in most images that contain this concept."""
        match_count = sum(
            index in other.boxes and box.compute_overlap(other.boxes[index]) >= 0.5 for index, box in self.boxes.items()
        )
        return 2 * match_count > len(self.boxes)


def rank_candidates(concepts: list[MeasuredConcept]) -> list[Candidate]:
    """Return the concepts with a significant and large paste effect, by descending suspicion and without duplicates."""
    p_values = [compute_sign_flip_p_value(concept.measurements.paste_differences) for concept in concepts]
    passed = [
        (concept, _build_evidence(concept, p_value))
        for concept, p_value in zip(concepts, apply_holm_correction(np.array(p_values)).tolist(), strict=True)
        if p_value <= ERROR_RATE
        and np.mean(concept.measurements.paste_differences) >= MIN_RELATIVE_EFFECT * concept.concept.score_gap
        and len(concept.boxes) / concept.class_size > concept.other_fraction
    ]
    candidates: list[Candidate] = []
    reported_concepts: list[MeasuredConcept] = []
    for concept, evidence in sorted(passed, key=lambda pair: -pair[1]["suspicion"]):
        if not any(map(concept.is_duplicate, reported_concepts)):
            reported_concepts.append(concept)
            candidates.append(Candidate({"candidate": len(candidates) + 1} | evidence, concept.concept.crops))
    return candidates


def _build_evidence(measured: MeasuredConcept, p_value: float) -> dict[str, Any]:
    measurements = measured.measurements
    box = next(iter(measured.concept.crops.values()))
    area_fraction = box.height * box.width / (measured.image_size[0] * measured.image_size[1])
    is_detected = [index in measured.boxes for index in measured.misclassified_indices]
    artefact_evidence: dict[str, Any] = {
        "pixel_similarity": measurements.pixel_similarity,
        "position_consistency": measure_position_consistency(list(measured.boxes.values())),
        "misclassified_fraction": float(np.mean(is_detected)) if is_detected else None,
        "off_mask_fraction": measurements.off_mask_fraction,
    }
    relative_effect = float(np.mean(measurements.paste_differences)) / measured.concept.score_gap
    return {
        "class_name": measured.class_name,
        "suspicion": compute_suspicion(relative_effect / area_fraction, **artefact_evidence),
        **_summarize_differences("effect", measurements.paste_differences),
        "p_value": p_value,
        "flip_rate": measurements.flip_rate,
        "control_flip_rate": measurements.control_flip_rate,
        **_summarize_differences("removal_effect", [-drop for drop in measurements.removal_differences]),
        "removal_p_value": compute_sign_flip_p_value(measurements.removal_differences),
        "sample_fraction": len(measured.boxes) / measured.class_size,
        "class_size": measured.class_size,
        "other_fraction": measured.other_fraction,
        "area_fraction": area_fraction,
        "misclassified_count": len(is_detected),
        **artefact_evidence,
    }


def _summarize_differences(name: str, differences: list[float]) -> dict[str, Any]:
    """Return the mean, its 95% interval and the image count. What too few images leave undefined is None."""
    interval = compute_confidence_interval(differences) if differences else (np.nan,) * 3
    mean, low, high = (None if np.isnan(value) else value for value in interval)
    return {name: mean, f"{name}_low": low, f"{name}_high": high, f"{name}_image_count": len(differences)}
