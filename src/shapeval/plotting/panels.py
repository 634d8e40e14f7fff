"""Panels: tiles with a title and a colour scale."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from shapeval.plotting.tiles import Style, compute_colour_limit, render_image_tile, render_map_tile


@dataclass
class Panel:
    """A tile with its title.

    Attributes:
        title: the caption.
        tile: the rendered image or map.
        limit: the magnitude at which a map's colours saturate, or None for an image.
        is_clipped: whether some magnitudes exceed ``limit``.
        style: how the map is rendered.
        is_negative_evidence: whether the map is a method's separate ``negative`` output.
    """

    title: str
    tile: Image.Image
    limit: float | None = None
    is_clipped: bool = False
    style: Style = "overlay"
    is_negative_evidence: bool = False

    @classmethod
    def from_map(cls, title: str, image: ArrayLike, values: ArrayLike, style: Style, limit: float) -> "Panel":
        """Render the map ``values``. The arguments are those of :func:`render_map_tile`."""
        is_clipped = bool(np.abs(np.asarray(values, np.float32)).max() > limit)
        return cls(title, render_map_tile(image, values, style, limit), limit, is_clipped, style)


class PanelGroup(NamedTuple):
    """Panels under one heading."""

    title: str
    panels: list[Panel]


def build_image_panels(image: ArrayLike, mask: ArrayLike | None, overview: ArrayLike | None = None) -> list[Panel]:
    """Build a panel of ``image``, and those of its object ``mask`` and the whole photo if they are given."""
    panels = [Panel("image", render_image_tile(image))]
    if overview is not None:
        panels.append(Panel("crop of the photo", render_image_tile(overview)))
    if mask is not None:
        panels.append(Panel("mask", render_image_tile(image, mask)))
    return panels


def build_map_panels(
    title: str,
    image: ArrayLike,
    maps: ArrayLike,
    target_index: int,
    negative: ArrayLike | None = None,
    style: Style = "overlay",
    limit: float | None = None,
) -> list[Panel]:
    """Build the panels of one method and target.

    Args:
        title: the caption.
        image: ``(C, H, W)``.
        maps: the maps of all targets, ``(T, H, W)``.
        target_index: the index into ``maps``.
        negative: the method's negative evidence, ``(T, H, W)``.
        style: ``overlay``, ``map`` or ``transparency``.
        limit: the magnitude at which the colours saturate. By default, all ``T`` maps share one scale.

    Returns:
        The map's panel, followed by a panel of the negative evidence unless that is zero everywhere.
    """
    maps = np.asarray(maps)
    limit = limit or max(compute_colour_limit(values) for values in maps)
    panels = [Panel.from_map(title, image, maps[target_index], style, limit)]
    if negative is None:
        return panels
    negative_values = np.asarray(negative)[target_index]
    if negative_values.any():
        if style == "transparency":  # This style shows only positive values.
            negative_values = -negative_values
        negative_limit = compute_colour_limit(negative_values)
        panel = Panel.from_map(f"negative: {title}", image, negative_values, style, negative_limit)
        panels.append(replace(panel, is_negative_evidence=True))
    return panels
