"""Render attribution maps as image tiles and as publication figures, without pyplot's global state."""

from shapeval.plotting.explanations import plot_comparison, plot_explanation, plot_preview
from shapeval.plotting.figure import StandaloneFigure, parse_figure_format
from shapeval.plotting.labels import format_label, truncate_label
from shapeval.plotting.layout import MAX_PANEL_COUNT, is_strip_shaped, render_panel_grid
from shapeval.plotting.panels import Panel, PanelGroup, build_image_panels, build_map_panels
from shapeval.plotting.tiles import Style, compute_colour_limit, render_colour_bar, render_image_tile, render_map_tile

__all__ = [
    "MAX_PANEL_COUNT",
    "Panel",
    "PanelGroup",
    "StandaloneFigure",
    "Style",
    "build_image_panels",
    "build_map_panels",
    "compute_colour_limit",
    "format_label",
    "is_strip_shaped",
    "parse_figure_format",
    "plot_comparison",
    "plot_explanation",
    "plot_preview",
    "render_colour_bar",
    "render_image_tile",
    "render_map_tile",
    "render_panel_grid",
    "truncate_label",
]
