"""The figures of ``Explanation.plot`` and ``compare``."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Protocol

import numpy as np

from shapeval.errors import ShapevalError
from shapeval.plotting.figure import StandaloneFigure
from shapeval.plotting.labels import format_label
from shapeval.plotting.layout import render_panel_grid
from shapeval.plotting.panels import Panel, PanelGroup, build_image_panels, build_map_panels
from shapeval.plotting.tiles import Style

MAX_PREVIEW_COUNT = 4
"""The maximum number of images, and of targets per image, in a notebook preview."""


class ExplanationLike(Protocol):
    """The attributes of ``Explanation`` that are drawn."""

    method: str
    names: list[str]
    target_names: list[list[str]]
    values: Any
    scores: Any
    display_images: Any
    overviews: Sequence[Any]
    target_counts: list[int]
    is_contrast: bool
    extras: dict[str, Any]


def plot_explanation(
    explanation: ExplanationLike,
    path: str | PathLike[str] | None = None,
    style: Style = "overlay",
    *,
    images: int | Sequence[int] | None = None,
    truth: Any = None,
    mask: Any = None,
    limit: float | None = None,
) -> StandaloneFigure:
    """Draw each image with the maps of all its targets.

    Args:
        explanation: the result of ``explain``.
        path: where to save the figure, as PNG, SVG or PDF by its suffix.
        style: ``overlay``, ``map`` or ``transparency``.
        images: the indices of the images to draw. The default is all.
        truth: ground-truth maps, shaped like ``explanation.values``.
        mask: object masks, ``(N, H, W)``.
        limit: the magnitude at which the colours saturate. The default excludes outliers.

    Returns:
        The figure.

    Raises:
        ShapevalError: an argument is invalid, there are too many panels, or ``path`` cannot be written.
    """
    builder = PanelBuilder(explanation, style, truth, mask, limit)
    target_count = explanation.values.shape[1]
    groups = [builder.build_image_group(index, target_count) for index in builder.resolve_image_indices(images)]
    return _render_and_save(groups, path)


def plot_preview(explanation: ExplanationLike) -> StandaloneFigure:
    """Draw the first images and targets of ``explanation``, as a figure of bounded size for a notebook."""
    builder = PanelBuilder(explanation)
    image_count, target_count = explanation.values.shape[:2]
    groups = [
        builder.build_image_group(index, min(target_count, MAX_PREVIEW_COUNT))
        for index in range(min(image_count, MAX_PREVIEW_COUNT))
    ]
    if max(image_count, target_count) > MAX_PREVIEW_COUNT:
        title = f"{groups[0].title} (plot() has all {image_count * target_count} maps)"
        groups[0] = PanelGroup(title, groups[0].panels)
    return render_panel_grid(groups)


def plot_comparison(
    explanations: Sequence[ExplanationLike],
    titles: Sequence[str],
    path: str | PathLike[str] | None = None,
    style: Style = "overlay",
    *,
    images: int | Sequence[int] | None = None,
    truth: Any = None,
    mask: Any = None,
) -> StandaloneFigure:
    """Draw methods side by side for each image and target. Each method has its own colour scale.

    Args:
        explanations: one or more results for the same images and targets.
        titles: a caption for each explanation.
        path: where to save the figure, as PNG, SVG or PDF by its suffix.
        style: ``overlay``, ``map`` or ``transparency``.
        images: the indices of the images to draw. The default is all.
        truth: ground-truth maps, shaped like the ``values`` of each explanation.
        mask: object masks, ``(N, H, W)``.

    Returns:
        The figure.

    Raises:
        ShapevalError: an argument is invalid, there are too many panels, or ``path`` cannot be written.
    """
    builders = [PanelBuilder(explanation, style, truth, mask) for explanation in explanations]
    first = builders[0]
    groups = []
    for image_index in first.resolve_image_indices(images):
        for target_index in range(explanations[0].target_counts[image_index]):
            panels = first.build_input_panels(image_index)
            panels += first.build_truth_panels(image_index, target_index, "truth")
            for title, builder in zip(titles, builders, strict=True):
                panels += builder.build_attribution_panels(image_index, target_index, title)
            heading = f"{first.format_image_label(image_index)}: {first.format_target_label(image_index, target_index)}"
            groups.append(PanelGroup(heading, panels))
    return _render_and_save(groups, path)


class PanelBuilder:
    """Build the panels of one explanation. The arguments are those of :func:`plot_explanation`."""

    def __init__(
        self,
        explanation: ExplanationLike,
        style: Style = "overlay",
        truth: Any = None,
        mask: Any = None,
        limit: float | None = None,
    ) -> None:
        if limit is not None and not 0 < limit < np.inf:
            raise ShapevalError(f"Expected limit to be a finite number above 0, but got {limit}.")
        self.explanation = explanation
        self.style = style
        self.limit = limit
        self.truth = _broadcast_to_shape("truth", truth, tuple(explanation.values.shape))
        self.mask = _broadcast_to_shape("mask", mask, tuple(explanation.values[:, 0].shape))

    def resolve_image_indices(self, images: int | Sequence[int] | None) -> list[int]:
        """Validate the ``images`` argument and return it as a list. None selects all images."""
        count = len(self.explanation.values)
        indices = list(range(count)) if images is None else np.ravel(images).tolist()
        if not indices or not all(isinstance(index, int) and -count <= index < count for index in indices):
            raise ShapevalError(f"Expected images to be indices from 0 to {count - 1}, but got {images}.")
        return indices

    def format_image_label(self, image_index: int) -> str:
        """Format the image's name."""
        return format_label("image", self.explanation.names[image_index])

    def format_target_label(self, image_index: int, target_index: int) -> str:
        """Format the target's class name with the model's score for it."""
        class_name = format_label("class", self.explanation.target_names[image_index][target_index])
        return f"{class_name} ({self.explanation.scores[image_index, target_index]:.2g})"

    def build_input_panels(self, image_index: int) -> list[Panel]:
        """Build the panels of the image and of its mask."""
        mask = None if self.mask is None else self.mask[image_index]
        return build_image_panels(
            self.explanation.display_images[image_index], mask, self.explanation.overviews[image_index]
        )

    def build_truth_panels(self, image_index: int, target_index: int, title: str) -> list[Panel]:
        """Build the panel of the ground truth, if there is one."""
        if self.truth is None:
            return []
        image = self.explanation.display_images[image_index]
        return build_map_panels(title, image, self.truth[image_index], target_index, style=self.style)

    def build_attribution_panels(self, image_index: int, target_index: int, title: str) -> list[Panel]:
        """Build the panels of the map and of its negative evidence."""
        negative = self.explanation.extras.get("negative")
        return build_map_panels(
            title,
            self.explanation.display_images[image_index],
            self.explanation.values[image_index],
            target_index,
            negative=None if negative is None else negative[image_index],
            style=self.style,
            limit=self.limit,
        )

    def build_image_group(self, image_index: int, target_count: int) -> PanelGroup:
        """Build all panels of one image, for its first ``target_count`` targets."""
        panels = self.build_input_panels(image_index)
        for target_index in range(min(target_count, self.explanation.target_counts[image_index])):
            class_name = self.explanation.target_names[image_index][target_index]
            target_label = self.format_target_label(image_index, target_index)
            panels += self.build_truth_panels(image_index, target_index, f"truth: {class_name}")
            panels += self.build_attribution_panels(image_index, target_index, target_label)
        if self.explanation.is_contrast and self.explanation.target_counts[image_index] == 2:
            values = self.explanation.values[image_index]
            title = ", not ".join(format_label("class", name) for name in self.explanation.target_names[image_index])
            image = self.explanation.display_images[image_index]
            panels += build_map_panels(title, image, values[:1] - values[1:], 0, style=self.style, limit=self.limit)
        return PanelGroup(f"{self.format_image_label(image_index)}: {self.explanation.method}", panels)


def _render_and_save(groups: Sequence[PanelGroup], path: str | PathLike[str] | None) -> StandaloneFigure:
    figure = render_panel_grid(groups)
    if path is not None:
        figure.save(path)
    return figure


def _broadcast_to_shape(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """Repeat the array or tensor ``value`` along its missing leading axes. ``name`` is the parameter's name."""
    if value is None:
        return None
    array = np.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value, np.float32)
    if array.ndim < 2 or array.shape != shape[-array.ndim :]:
        raise ShapevalError(f"Expected {name} to have the shape {shape}, but got {array.shape}.")
    if not np.isfinite(array).all():
        raise ShapevalError(f"Expected {name} to be finite, but it contains NaN or infinity.")
    return np.broadcast_to(array, shape)
