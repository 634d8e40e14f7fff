"""Concepts: the non-negative factors of a class's feature vectors, and their locations in images."""

import warnings
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from sklearn.decomposition import non_negative_factorization
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

CONCEPT_COUNT = 8
MAX_VECTORS_PER_IMAGE = 16
ENCODING_ITERATION_COUNT = 30
RANK_TOLERANCE = 1e-4
MIN_SIDE_FRACTION = 0.25
MAX_SIDE_FRACTION = 0.5


class Box(NamedTuple):
    """A rectangle in the pixels of the model's input."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[EllipsisType, slice, slice]:
        """The index that selects the box from the last two dimensions of an array."""
        return ..., slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def compute_overlap(self, other: "Box") -> float:
        """Return the area of the intersection, as a fraction of the smaller box.

        >>> Box(0, 0, 4, 4).compute_overlap(Box(3, 0, 2, 2))
        0.5
        """
        height = min(self.top + self.height, other.top + other.height) - max(self.top, other.top)
        width = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        return max(height, 0) * max(width, 0) / min(self.height * self.width, other.height * other.width)


def fit_concepts(features: np.ndarray, relevance: np.ndarray) -> np.ndarray:
    """Factor the most relevant feature vectors by NMF.

    Args:
        features: ``(N, h, w, C)``, non-negative.
        relevance: ``(N, h, w)``, non-negative. It weights the squared error of each vector.

    Returns:
        Up to ``CONCEPT_COUNT`` unit vectors ``(K, C)``. There are none if no relevant feature is positive.
    """
    weights = relevance.reshape(len(features), -1)
    cell_indices = np.argsort(-weights, axis=1, kind="stable")[:, :MAX_VECTORS_PER_IMAGE, None]
    vectors = np.take_along_axis(features.reshape(*weights.shape, -1), cell_indices, axis=1)
    vectors = np.concatenate(vectors * np.sqrt(np.take_along_axis(weights[..., None], cell_indices, axis=1)))
    if not vectors.any():
        return vectors[:0]
    # The initialisation divides by zero for a component beyond the rank.
    singular_values = randomized_svd(vectors, CONCEPT_COUNT, random_state=0)[1]
    rank = int((singular_values > RANK_TOLERANCE * singular_values[0]).sum())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        _, basis, _ = non_negative_factorization(
            vectors / vectors.max(), n_components=rank, init="nndsvd", random_state=0
        )
    basis = basis[basis.any(axis=1)]
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)


def compute_concept_maps(features: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the non-negative least-squares coefficients ``(N, K, h, w)`` of ``features`` in ``basis``."""
    coefficients, _, _ = non_negative_factorization(
        features.reshape(-1, features.shape[-1]),
        H=basis.astype(features.dtype),
        n_components=len(basis),
        update_H=False,
        tol=0,  # With a fixed iteration count, an image's result does not depend on the other images.
        max_iter=ENCODING_ITERATION_COUNT,
    )
    return coefficients.reshape(*features.shape[:3], -1).transpose(0, 3, 1, 2)


def choose_box_size(concept_maps: np.ndarray, image_size: tuple[int, int]) -> tuple[int, int]:
    """Return the median ``(height, width)`` in pixels of the peaks of ``(N, h, w)``, within the side limits."""
    extents = [np.ptp(np.argwhere(_select_peak(concept_map)), axis=0) + 1 for concept_map in concept_maps]
    fractions = (np.median(extents, axis=0) / concept_maps.shape[1:]).clip(MIN_SIDE_FRACTION, MAX_SIDE_FRACTION)
    height, width = np.ceil(fractions * image_size).astype(int).tolist()
    return height, width


def locate_concept(concept_map: np.ndarray, box_size: tuple[int, int], image_size: tuple[int, int]) -> Box:
    """Centre a box on the peak of ``(h, w)``, and shift it into the image.

    >>> locate_concept(np.array([[0.0, 0.0], [0.0, 1.0]]), (4, 4), (16, 16))
    Box(top=10, left=10, height=4, width=4)
    """
    is_peak = _select_peak(concept_map)
    centroid = np.average(np.argwhere(is_peak), axis=0, weights=concept_map[is_peak] if concept_map.any() else None)
    origin = (centroid + 0.5) / concept_map.shape * image_size - np.divide(box_size, 2)
    top, left = origin.round().clip(0, np.subtract(image_size, box_size)).astype(int).tolist()
    return Box(top, left, *box_size)


def _select_peak(concept_map: np.ndarray) -> np.ndarray:
    """Return the mask of the connected cells around the maximum that reach half of it."""
    components, _ = ndimage.label(concept_map >= concept_map.max() / 2)
    return components == components.flat[concept_map.argmax()]
