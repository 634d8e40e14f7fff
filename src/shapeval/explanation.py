"""The result of ``explain()``, and the figures that show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.frame import Frame

if TYPE_CHECKING:
    import shap

    from shapeval.plotting import StandaloneFigure, Style


@dataclass(repr=False)
class Explanation:
    """The maps of N images for T classes each, as :func:`shapeval.explain` returns them. All tensors are on the CPU.

    Attributes:
        method: The method's name.
        values: ``(N, T, H, W)``, the attribution maps.
        targets: ``(N, T)``, the indices of the explained classes.
        target_names: Their names.
        scores: ``(N, T)``, their scores on the unperturbed images.
        images: ``(N, C, H, W)`` in [0, 1], the model's inputs. It can share memory with a tensor that was passed in.
        extras: Further outputs, with N and T first: SHAP's ``base``, and CPDA's ``offset`` and ``negative``.
        evaluations: The number of images that went through the model, without set-up and padding.
        names: Each image's file name, or its index if it has none.
        precision: The precision that the method ran in.
        backends: The inference backends that ran, each as ``<name> (<precision>)``.
        target_counts: The number of classes of each image. If it is below T, the last class is repeated.
        is_contrast: Whether the targets are the predicted class and the label.
        frames: The position of each model input in its file.
        overviews: Each whole photo with its crop marked, or None if the crop keeps most of it.
        display_images: The one or three channels of ``images`` that figures show.
    """

    method: str
    values: Tensor
    targets: Tensor
    target_names: list[list[str]]
    scores: Tensor
    images: Tensor
    extras: dict[str, Tensor]
    evaluations: int
    names: list[str]
    precision: str = "fp32"
    backends: Sequence[str] = ()
    target_counts: list[int] = field(default_factory=list)
    is_contrast: bool = False
    frames: Sequence[Frame] = ()
    overviews: Sequence[Tensor | None] = ()
    display_images: Any = None

    def __post_init__(self) -> None:
        image_count, target_count, *size = self.values.shape
        self.target_counts = self.target_counts or [target_count] * image_count
        self.frames = self.frames or [Frame.from_image_size(*size)] * image_count
        self.overviews = self.overviews or [None] * image_count
        self.display_images = self.images if self.display_images is None else self.display_images

    def to_original(self, index: int) -> Tensor:
        """Resample one image's maps to the pixels of its upright file.

        Args:
            index: The image's index.

        Returns:
            ``(T, height, width)``, with NaN outside the model's crop.
        """
        return self.frames[index].project_to_image(self.values[index])

    @property
    def contrast(self) -> Tensor:
        """``(N, H, W)``, the first class's map minus the second's: why the one and not the other."""
        if self.values.shape[1] > 2 or not (self.is_contrast or self.values.shape[1] == 2):
            raise ShapevalError("A contrast needs two classes per image, such as target=['predicted', 'label'].")
        return self.values[:, 0] - self.values[:, -1]

    def __repr__(self) -> str:
        return f"Explanation({self.method}, values={tuple(self.values.shape)}, evaluations={self.evaluations})"

    def plot(
        self,
        path: str | PathLike[str] | None = None,
        style: "Style" = "overlay",
        *,
        images: int | Sequence[int] | None = None,
        truth: Tensor | np.ndarray | None = None,
        mask: Tensor | np.ndarray | None = None,
        limit: float | None = None,
    ) -> "StandaloneFigure":
        """Draw each image with its classes side by side on one colour scale, and any negative evidence.

        Args:
            path: Where to save the figure. The suffix selects PNG, SVG or PDF.
            style: ``overlay`` on the faded image, the ``map`` alone, or the map as the image's ``transparency``.
            images: The indices of the images to draw. The default is all.
            truth: Ground-truth maps shaped like ``values``, to draw beside the maps.
            mask: Object masks ``(N, H, W)``, to draw beside the maps.
            limit: The value at the end of the colour scale. The default excludes a few outliers.

        Returns:
            A matplotlib figure, which a notebook displays. In a script, pass ``path`` or call its ``show()``.

        Raises:
            ShapevalError: If an argument is invalid, or ``path`` cannot be written.
        """
        from shapeval.plotting import plot_explanation

        return plot_explanation(self, path, style, images=images, truth=truth, mask=mask, limit=limit)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        from shapeval.plotting import plot_preview

        return plot_preview(self)._repr_png_()

    def to_shap(self) -> "shap.Explanation":
        """Convert the result for ``shap.plots.image``.

        Returns:
            A ``shap.Explanation`` with values ``(N, H, W, 1, T)``, and the images with channels last.
        """
        from shapeval.interop import create_shap_explanation

        return create_shap_explanation(self.values, self.display_images, self.target_names, self.extras.get("base"))


def compare(
    results: Sequence[Explanation] | Mapping[str, Explanation],
    path: str | PathLike[str] | None = None,
    style: "Style" = "overlay",
    *,
    images: int | Sequence[int] | None = None,
    truth: Tensor | np.ndarray | None = None,
    mask: Tensor | np.ndarray | None = None,
) -> "StandaloneFigure":
    """Draw methods side by side, for each image and class. Each method has its own units and colour scale.

    Args:
        results: Results of :func:`shapeval.explain` for the same images and classes. A mapping's keys are the titles.
        path: Where to save the figure. The suffix selects PNG, SVG or PDF.
        style: ``overlay``, ``map`` or ``transparency``, as for :meth:`Explanation.plot`.
        images: The indices of the images to draw. The default is all.
        truth: Ground-truth maps ``(N, T, H, W)``, to draw beside the maps.
        mask: Object masks ``(N, H, W)``, to draw beside the maps.

    Returns:
        A matplotlib figure.

    Raises:
        ShapevalError: If ``results`` is empty, or the results differ in their images or classes.

    Example:
        >>> import shapeval, torch
        >>> image = torch.rand(3, 16, 16)
        >>> results = [shapeval.explain(lambda x: x.mean((2, 3)), image, name) for name in ("gradient", "centre")]
        >>> figure = compare(results)
    """
    from shapeval.plotting import plot_comparison

    explanations = list(results.values()) if isinstance(results, Mapping) else results
    is_valid = isinstance(explanations, Sequence) and all(isinstance(item, Explanation) for item in explanations)
    if not is_valid or not explanations:
        raise ShapevalError("compare() takes a list of one or more results of explain().")
    titles = [str(title) for title in results] if isinstance(results, Mapping) else [item.method for item in results]
    for title, explanation in zip(titles, explanations, strict=True):
        if not explanation.images.equal(explanations[0].images):
            raise ShapevalError(f"'{titles[0]}' and '{title}' explain different images.")
        if not explanation.targets.equal(explanations[0].targets):
            raise ShapevalError(f"'{titles[0]}' and '{title}' explain different classes. Pass the same target to both.")
    return plot_comparison(explanations, titles, path, style, images=images, truth=truth, mask=mask)
