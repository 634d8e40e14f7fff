"""What each stage of the search stores, and what the search returns."""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from shapeval.shortcuts.concepts import Box


class Prediction(BaseModel):
    """An image's predicted class, the score of that class, and the hash of its pixels."""

    class_index: int
    score: float
    digest: str


class PredictionChunk(BaseModel):
    """The predictions and errors by image index, and the sum of the relevance maps by predicted class."""

    content_hash: str
    predictions: dict[int, Prediction] = {}
    failures: dict[int, str] = {}
    map_sums: dict[int, list[list[float]]] = {}


class Concept(BaseModel):
    """One factor of a class's feature vectors.

    Attributes:
        class_index: The predicted class.
        basis_index: Its row in the class's basis.
        crops: By image index, its box in the discovery images that have the highest scores.
        threshold: The score from which an image contains the concept.
        score_gap: The class's mean score on its own discovery images, minus that on those of other classes.
        screening_effect: The rise of the class's score from pasting the crops, as a fraction of ``score_gap``.
    """

    class_index: int
    basis_index: int
    crops: dict[int, Box]
    threshold: float
    score_gap: float
    screening_effect: float


class ClassConcepts(BaseModel):
    """The concepts of one class, and their basis ``(K, C)``."""

    basis: list[list[float]] = []
    concepts: list[Concept] = []


class DetectionChunk(BaseModel):
    """For each tested concept: its box by image index in its own class, and the count of other images with it."""

    boxes: list[dict[int, Box]]
    other_counts: list[int]


class Measurements(BaseModel):
    """The interventions on one concept, and the evidence from its crops.

    Attributes:
        paste_differences: By image, the class's score with a crop pasted, minus that with a control region pasted.
        removal_differences: By image, the score with a control region removed, minus that with the concept removed.
        flip_rate: The fraction of the images that are predicted as the class after a crop is pasted.
        control_flip_rate: That fraction after a control region is pasted.
        pixel_similarity: The result of ``measure_pixel_similarity``.
        off_mask_fraction: The fraction of the crops' area that is off the object, or None without masks.
    """

    paste_differences: list[float]
    removal_differences: list[float]
    flip_rate: float
    control_flip_rate: float
    pixel_similarity: float
    off_mask_fraction: float | None


@dataclass(frozen=True)
class Candidate:
    """A concept that passed the test. ``evidence`` is its row of ``evidence.csv``, and ``crops`` is by image index."""

    evidence: dict[str, str | float | None]
    crops: dict[int, Box]


@dataclass(frozen=True)
class ClassSummary:
    """A predicted class: its images' indices, their mean relevance map ``(h, w)``, and whether it was searched."""

    name: str
    image_indices: list[int]
    mean_map: np.ndarray
    is_searched: bool


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search.

    Attributes:
        candidates: The most suspicious first.
        classes: The predicted classes, the most frequent first.
        sample_names: The name of each image, by its index.
        input_hash: The hash of the model, the settings, the images, the labels and the masks.
        failures: The error message by sample name.
        concept_count: The number of concepts that were screened.
        tested_count: The number of those that were tested on held-out images.
        untested_count: The number of those that passed the screening, but exceeded the limit on tests.
    """

    candidates: list[Candidate]
    classes: list[ClassSummary]
    sample_names: list[str]
    input_hash: str
    failures: dict[str, str]
    concept_count: int
    tested_count: int
    untested_count: int
