"""Perturbations and maps in the forms that the shap library takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import shap
import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers.tree import build_bisection_tree
from shapeval.images import validate_pixel_range
from shapeval.options import Spec
from shapeval.perturbations import Perturbation, get_perturbation
from shapeval.reference import Reference


def shap_masker(
    perturbation: Spec | Perturbation,
    shape: Sequence[int],
    *,
    background: np.ndarray | None = None,
    peak: float | None = None,
) -> "PixelMasker":
    """Wrap a perturbation as a masker for ``shap.Explainer``.

    It removes whole pixels, where shap's own masker also splits channels, so the values have one channel:
    ``(N, H, W, 1, outputs)``. The model receives images of the dtype and range that were passed in.

    Args:
        perturbation: A name such as ``mdp`` or ``blur-15``, a mapping with options, or a Perturbation.
        shape: ``(H, W, C)``, with channels last as everywhere in shap.
        background: Typical images ``(N, H, W, C)``, for ``mean`` and ``marginal``.
        peak: The value of white. The default is 255 for uint8 and 1 for other images. Normalise inside the model.

    Returns:
        A ``shap.maskers.Masker``.

    Raises:
        ShapevalError: If ``shape``, ``peak`` or ``background`` is invalid.

    Example:
        >>> masker = shap_masker("white", (1, 2, 1))
        >>> masker(np.array([True, False]), np.zeros((1, 2, 1)))[0].ravel().tolist()
        [0.0, 1.0]
    """
    shape = tuple(shape)
    if len(shape) != 3 or shape[2] not in (1, 3) or min(shape) < 1 or shape[0] * shape[1] < 2:
        raise ShapevalError(f"shape must be (H, W, C) with 1 or 3 channels last, but got {shape}.")
    if peak is not None and not peak > 0:
        raise ShapevalError(f"peak must be above 0, but got {peak}.")
    return PixelMasker(get_perturbation(perturbation), shape, background, peak)


class PixelMasker(shap.maskers.Masker):
    """shap's masker interface, with one feature per pixel. Create it with :func:`shap_masker`."""

    image_data = True
    immutable_outputs = True

    def __init__(
        self, perturbation: Perturbation, shape: tuple[int, ...], background: np.ndarray | None, peak: float | None
    ) -> None:
        self.perturbation = perturbation
        self.input_shape = shape
        self.peak = peak
        self.reference = Reference.from_mean()
        if background is not None:
            if not len(background):
                raise ShapevalError("background is empty. Pass at least one image, or None.")
            self.reference = Reference.from_images(torch.stack([self._to_tensor(image) for image in background]))
        self.shape = (perturbation.count_copies(self.reference), shape[0] * shape[1])
        self.clustering = _build_linkage_matrix(shape[0], shape[1])
        self._bound_image = np.empty(0)
        self._remove: Callable[[Tensor], Tensor] | None = None

    def mask_shapes(self, image: Any) -> list[tuple[int, ...]]:
        return [(*self.input_shape[:2], 1)]

    def __call__(self, mask: Any, image: Any) -> tuple[np.ndarray]:
        """Return copies of the image, ``(copies, H, W, C)``, that keep the pixels where the flat ``mask`` is true."""
        image = np.asarray(image)
        is_kept = np.broadcast_to(np.asarray(mask, bool).ravel(), self.shape[1]).reshape(self.input_shape[:2])
        # shap passes one mask at a time, and a blurred copy should be computed once per image.
        is_bound = image.dtype == self._bound_image.dtype and np.array_equal(image, self._bound_image)
        if self._remove is None or not is_bound:
            self._remove = self.perturbation.bind(self._to_tensor(image), self.reference)
            self._bound_image = image.copy()
        filled = self._remove(torch.from_numpy(~is_kept)[None]).permute(0, 2, 3, 1).numpy() * self._get_peak(image)
        filled = filled if image.dtype.kind == "f" else np.rint(filled)
        return (np.where(is_kept[..., None], image, filled.astype(image.dtype)),)

    def _get_peak(self, image: np.ndarray) -> float:
        return self.peak or (255 if image.dtype == np.uint8 else 1)

    def _to_tensor(self, image: Any) -> Tensor:
        image = np.asarray(image)
        if image.shape != self.input_shape:
            raise ShapevalError(f"The masker takes images of shape {self.input_shape}, not {image.shape}.")
        peak = self._get_peak(image)
        validate_pixel_range(
            image, peak, scale_hint="Pass peak=255.", normalisation_hint="Normalise them inside the model."
        )
        return torch.from_numpy(image / peak).float().clamp(0, 1).permute(2, 0, 1).contiguous()


def _build_linkage_matrix(height: int, width: int) -> np.ndarray:
    """Return Partition SHAP's tree as a SciPy linkage matrix. shap reads only the sign of the third column."""
    tree = build_bisection_tree(height, width, torch.device("cpu"))
    pixels_by_rank = tree.ranks.flatten().argsort().tolist()
    rows: list[tuple[int, int, int, int]] = []

    def add_region(start: int, stop: int) -> int:
        middle = tree.find_split(start, stop)
        if middle is None:
            return pixels_by_rank[start]
        rows.append((add_region(start, middle), add_region(middle, stop), 0, stop - start))
        return len(pixels_by_rank) + len(rows) - 1

    add_region(0, len(pixels_by_rank))
    return np.array(rows, dtype=np.float64)


def create_shap_explanation(
    values: Tensor, images: Tensor, target_names: list[list[str]], base: Tensor | None
) -> shap.Explanation:
    """Convert maps ``(N, T, H, W)`` to ``(N, H, W, 1, T)``, and their images to channels last."""
    has_same_targets = all(row == target_names[0] for row in target_names)
    return shap.Explanation(
        values.permute(0, 2, 3, 1)[:, :, :, None].numpy().copy(),
        base_values=None if base is None else base.numpy().copy(),
        data=images.permute(0, 2, 3, 1).numpy().copy(),
        output_names=target_names[0] if has_same_targets else np.array(target_names),
    )
