"""Lay out panels on a figure. All lengths are in inches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle
from PIL import Image

from shapeval.errors import ShapevalError
from shapeval.plotting.figure import StandaloneFigure
from shapeval.plotting.labels import truncate_label
from shapeval.plotting.panels import Panel, PanelGroup
from shapeval.plotting.tiles import render_colour_bar

MAX_PANEL_COUNT = 400
MAX_COLUMN_COUNT = 6
# At 150 and 300 dpi, each pixel of a 224 px image or a 256 px strip covers a whole number of dots.
TILE_WIDTH = 224 / 150
STRIP_WIDTH = 512 / 150
HORIZONTAL_GAP = 0.12
VERTICAL_MARGIN = 0.06
LINE_HEIGHT = 0.2
COLOUR_BAR_WIDTH = 1.5


def is_strip_shaped(tile: Image.Image) -> bool:
    """Return whether ``tile`` is so wide that panels are stacked vertically rather than arranged in rows."""
    return tile.width >= 3 * tile.height


def render_panel_grid(groups: Sequence[PanelGroup]) -> StandaloneFigure:
    """Draw each group of panels under its heading. Strips are stacked in a column, and other tiles fill rows.

    Args:
        groups: one or more groups, whose tiles all have the same size.

    Returns:
        The figure.

    Raises:
        ShapevalError: there are more than ``MAX_PANEL_COUNT`` panels.
    """
    panel_count = sum(len(group.panels) for group in groups)
    if panel_count > MAX_PANEL_COUNT:
        raise ShapevalError(
            f"{panel_count} panels are too many for one figure: the maximum is {MAX_PANEL_COUNT}. "
            "Select fewer with the images argument."
        )
    grid = _compute_grid_geometry(groups)
    canvas = _Canvas(
        width=grid.groups_per_row * grid.group_width,
        height=math.ceil(len(groups) / grid.groups_per_row) * grid.group_height + VERTICAL_MARGIN,
        dpi=300 if panel_count < 9 else 150,
    )
    for index, group in enumerate(groups):
        row, column = divmod(index, grid.groups_per_row)
        left = HORIZONTAL_GAP + column * grid.group_width
        top = VERTICAL_MARGIN + row * grid.group_height
        _draw_group(canvas, grid, group, left, top)
    return canvas.figure


@dataclass(frozen=True)
class _GridGeometry:
    """The dimensions that all groups of a figure share. A cell is one panel with its caption and colour bar."""

    is_strip: bool
    tile_width: float
    tile_height: float
    cell_width: float
    cell_height: float
    row_count: int
    column_count: int
    heading_height: float
    groups_per_row: int

    @property
    def group_width(self) -> float:
        return self.column_count * self.cell_width + HORIZONTAL_GAP

    @property
    def group_height(self) -> float:
        return self.heading_height + self.row_count * self.cell_height + VERTICAL_MARGIN


def _compute_grid_geometry(groups: Sequence[PanelGroup]) -> _GridGeometry:
    tile = groups[0].panels[0].tile
    largest_group_size = max(len(group.panels) for group in groups)
    is_strip = is_strip_shaped(tile)
    if is_strip:
        max_tile_width = STRIP_WIDTH
        caption_height = LINE_HEIGHT + 0.06
        row_count = largest_group_size
        column_count = 1
        max_groups_per_row = 2
    else:
        max_tile_width = TILE_WIDTH
        caption_height = 2 * LINE_HEIGHT + 0.08
        row_count = math.ceil(largest_group_size / MAX_COLUMN_COUNT)
        column_count = math.ceil(largest_group_size / row_count)
        max_groups_per_row = MAX_COLUMN_COUNT // column_count
    tile_height = min(max_tile_width * tile.height / tile.width, 2 * max_tile_width)
    return _GridGeometry(
        is_strip=is_strip,
        tile_width=min(max_tile_width, tile_height * tile.width / tile.height),
        tile_height=tile_height,
        cell_width=max_tile_width + HORIZONTAL_GAP,
        cell_height=tile_height + caption_height,
        row_count=row_count,
        column_count=column_count,
        heading_height=LINE_HEIGHT + 0.04 if any(group.title for group in groups) else 0,
        groups_per_row=min(len(groups), max_groups_per_row),
    )


class _Canvas:
    """One Axes in inches from the top left. An Axes per panel and colour bar is several times slower to draw."""

    def __init__(self, width: float, height: float, dpi: int) -> None:
        self.figure = StandaloneFigure((width, height), dpi)
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
        self.axes.set_axis_off()

    def draw_text(self, x: float, y: float, text: str, size: float, **text_options: Any) -> None:
        self.axes.text(x, y, text, size=size, color="#1c2128", parse_math=False, usetex=False, **text_options)

    def draw_tile(self, tile: Image.Image, x: float, y: float, width: float, height: float) -> None:
        # Upscale without interpolation. Downscale with it, or isolated pixels would disappear.
        interpolation = "hanning" if tile.width > width * self.figure.dpi + 1 else "none"
        extent = (x, x + width, y + height, y)
        self.axes.imshow(np.asarray(tile), extent=extent, interpolation=interpolation, aspect="auto", origin="upper")
        self.axes.add_artist(Rectangle((x, y), width, height, fill=False, ec="#9aa1a9", lw=0.4, snap=False))

    def draw_colour_bar(self, panel: Panel, x: float, baseline: float) -> None:
        """Draw the colour scale of a map's ``panel``, between labels of its two ends."""
        if panel.limit is None:
            return
        if panel.limit == 0:
            self.draw_text(x + COLOUR_BAR_WIDTH / 2, baseline, "zero everywhere", 6.5, ha="center", style="italic")
            return
        signed = panel.style != "transparency"
        limit_text = f"{panel.limit:.2g}".replace("e-0", "e-")
        lower_label = f"{'≤' if panel.is_clipped else ''}\N{MINUS SIGN}{limit_text}" if signed else "0"
        upper_label = f"{'≥' if panel.is_clipped else '+'}{limit_text}"
        self.draw_tile(render_colour_bar(signed), x + 0.5, baseline - 0.065, COLOUR_BAR_WIDTH - 1, 0.065)
        self.draw_text(x + 0.47, baseline, lower_label, 6, ha="right")
        self.draw_text(x + COLOUR_BAR_WIDTH - 0.47, baseline, upper_label, 6)


def _draw_group(canvas: _Canvas, grid: _GridGeometry, group: PanelGroup, left: float, top: float) -> None:
    heading = truncate_label(group.title, int(12.5 * grid.column_count * grid.cell_width))
    canvas.draw_text(left, top + 0.15, heading, 9, weight="bold")
    # Only some groups have negative evidence. Draw it last, so that the other panels align across groups.
    for index, panel in enumerate(sorted(group.panels, key=lambda panel: panel.is_negative_evidence)):
        row, column = divmod(index, grid.column_count)
        x = left + column * grid.cell_width
        y = top + grid.heading_height + row * grid.cell_height + LINE_HEIGHT
        caption = truncate_label(panel.title, 38 if grid.is_strip else 31)
        canvas.draw_text(x, y - 0.05, caption, 6.5 if len(panel.title) > 24 else 8)
        canvas.draw_tile(panel.tile, x, y, grid.tile_width, grid.tile_height)
        if grid.is_strip:
            canvas.draw_colour_bar(panel, x + STRIP_WIDTH - COLOUR_BAR_WIDTH, y - 0.05)
        else:
            canvas.draw_colour_bar(panel, x, y + grid.tile_height + 0.13)
