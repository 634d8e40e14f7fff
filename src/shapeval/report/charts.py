"""The ranking, cost and curve charts of a run."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from shapeval.analysis import AnalysedRun, Ranking, describe_model_output, split_score_name
from shapeval.plotting import StandaloneFigure, truncate_label
from shapeval.report.sentences import describe_direction
from shapeval.storage import Run

LEADER_COLOUR = "#0b62c4"
METHOD_COLOUR = "#3d4650"
CONTROL_COLOUR = "#9aa1a9"
LINE_COLOURS = ("#1f6fb4", "#e06c00", "#238b33", "#cf2a2b", "#8557b5", "#86523f", "#d04fa8", "#8a8a10", "#0f9aa8")
DASH_PATTERNS = ("-", "-.", ":", "--")
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Keeps matplotlib from interpreting user-supplied names as TeX."""
MAX_LABEL_LENGTH = 100
MIN_AXES_WIDTH = 3
CURVE_X_LABELS = {"deletion": "fraction of pixels removed", "insertion": "fraction of pixels restored"}
CURVE_TITLE_SUFFIXES = {"deletion": " (lower is better)", "insertion": " (higher is better)"}


class LineStyle(NamedTuple):
    """A method's colour and matplotlib line style."""

    colour: str
    dash_pattern: str


def plot_run_charts(run: AnalysedRun) -> dict[str, StandaloneFigure]:
    """Plot every chart of a run, by the names ``ranking/<metric>``, ``cost/<metric>`` and ``curves/<curve>``."""
    charts = {}
    for ranking in run.rankings:
        if ranking.is_primary:
            charts[f"ranking/{ranking.metric}"] = plot_ranking_chart(ranking)
            charts[f"cost/{ranking.metric}"] = plot_cost_chart(ranking)
    for curve_name, curves in run.curves().items():
        charts[f"curves/{curve_name}"] = plot_curve_chart(run, curve_name, curves)
    return charts


def plot_ranking_chart(ranking: Ranking) -> StandaloneFigure:
    """Plot each method's mean and 95% confidence interval, best first. The leader and its ties are blue."""
    table = ranking.table
    x_label = f"{_shorten_label(ranking.metric)}: mean and 95% interval, {describe_direction(ranking)}"
    figure, axes = _create_chart(ranking.metric, x_label, len(table), left_margin=0.2 + _measure_labels(table.index))
    rows = np.arange(len(table))
    method_colours = np.where(table["tied"].fillna(False), LEADER_COLOUR, METHOD_COLOUR)
    colours = np.where(table["control"], CONTROL_COLOUR, method_colours)
    axes.hlines(rows, table["low"], table["high"], list(colours))
    axes.scatter(table["mean"], rows, 22, colours, zorder=3)
    axes.set_yticks(rows, [_shorten_label(method) for method in table.index], **LITERAL_TEXT)
    axes.set_ylim(len(table) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure


def plot_cost_chart(ranking: Ranking) -> StandaloneFigure:
    """Plot each method's score against its seconds per sample. Controls are horizontal reference lines."""
    table = ranking.table
    is_control = table["control"].to_numpy(bool)
    is_method = ~is_control
    line_styles = assign_line_styles(table.index, list(table.index[is_control]))
    colours = np.array([line_styles[method].colour for method in table.index])
    seconds = table["seconds"].fillna(0).clip(lower=1e-4)
    log_seconds = np.log10(seconds[is_method] if is_method.any() else seconds)
    x_min = 10 ** np.floor(log_seconds.min() - 0.05)
    x_max = 10 ** np.ceil(log_seconds.max() + 0.05)

    figure, axes = _create_chart(
        f"{ranking.metric} against cost",
        "seconds per sample",
        len(table),
        right_margin=0.3 + _measure_labels(table.index),
    )
    axes.set_ylabel(f"{_shorten_label(ranking.metric)}\n({describe_direction(ranking)})", size=9, **LITERAL_TEXT)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(x_min, x_max)
    axes.vlines(seconds[is_method], table["low"][is_method], table["high"][is_method], colours[is_method], lw=1)
    axes.scatter(seconds[is_method], table["mean"][is_method], 22, colours[is_method], zorder=3)
    axes.hlines(table["mean"][is_control], x_min, x_max, CONTROL_COLOUR, "dashed", lw=1)

    # Label each method in the right margin, and connect the label to its point.
    y_min, y_max = axes.get_ylim()
    point_heights = ((table["mean"] - y_min) / (y_max - y_min)).to_numpy()
    label_heights = _separate_labels(point_heights, min_gap=0.15 * figure.dpi / axes.bbox.height)
    for index, method in enumerate(table.index):
        x = x_max if is_control[index] else seconds[method]
        y = table["mean"][method]
        colour = colours[index]
        connector: dict[str, Any] = {"color": colour, "alpha": 0.4, "lw": 0.5, "scalex": False, "scaley": False}
        axes.plot([x, x_max], [y, y], zorder=1, **connector)
        heights = [point_heights[index], label_heights[index]]
        axes.plot([1, 1.05], heights, transform=axes.transAxes, clip_on=False, **connector)
        label = _shorten_label(method)
        axes.text(1.06, heights[1], label, transform=axes.transAxes, va="center", size=8, c=colour, **LITERAL_TEXT)
    return figure


def plot_curve_chart(run: Run, curve_name: str, curves: Mapping[str, np.ndarray]) -> StandaloneFigure:
    """Plot ``curves``, which is ``run.curves()[curve_name]``. The legend lists the highest curve first."""
    title, x_label = describe_curve(curve_name)
    figure, axes = _create_chart(title, x_label, len(curves), right_margin=0.6 + _measure_labels(curves))
    controls = [method for method, entry in run.manifest.methods.items() if entry.control]
    line_styles = assign_line_styles(curves, controls)
    methods = sorted(curves, key=lambda method: -curves[method].mean())
    lines = []
    for method in methods:
        style = line_styles[method]
        fractions = np.linspace(0, 1, len(curves[method]))
        lines += axes.plot(fractions, curves[method], color=style.colour, ls=style.dash_pattern, lw=1.3)
    axes.set_xlim(0, 1)
    axes.set_ylabel(f"mean {describe_model_output(run.manifest)} of the class", size=9)
    # Set the labels afterwards, because legend() drops those that start with an underscore.
    legend = axes.legend(
        lines,
        [""] * len(lines),
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize=8,
        handlelength=1.6,
        labelspacing=0.3,
    )
    for text, method in zip(legend.get_texts(), methods, strict=True):
        text.set(text=_shorten_label(method), **LITERAL_TEXT)
    return figure


def describe_curve(curve_name: str) -> tuple[str, str]:
    """Return the title and the x-axis label of a curve's chart."""
    base_name, _ = split_score_name(curve_name)
    return curve_name + CURVE_TITLE_SUFFIXES.get(base_name, ""), CURVE_X_LABELS.get(base_name, "fraction of the steps")


def _shorten_label(text: str) -> str:
    return truncate_label(text, MAX_LABEL_LENGTH)


def _measure_labels(labels: Iterable[str], size: int = 8) -> float:
    """Return the width of the longest label in inches."""
    with warnings.catch_warnings(action="ignore"):  # A missing glyph is measured as its box.
        font = FontProperties(size=size)
        widths = [text_to_path.get_text_width_height_descent(_shorten_label(label), font, False)[0] for label in labels]
    return max(widths, default=0) / 72


def _create_chart(
    title: str, x_label: str, method_count: int, left_margin: float = 0.85, right_margin: float = 0.25
) -> tuple[StandaloneFigure, Axes]:
    """Create empty axes. The margins are fixed, in inches, because matplotlib's layout engines draw twice."""
    width = left_margin + right_margin + max(MIN_AXES_WIDTH, _measure_labels([title, x_label], size=10) - 0.5)
    height = max(3, 0.9 + 0.165 * method_count)
    figure = StandaloneFigure((width, height), dpi=150)
    axes_width = 1 - (left_margin + right_margin) / width
    axes = figure.add_axes((left_margin / width, 0.5 / height, axes_width, 1 - 0.9 / height))
    figure.text(0.02, 1 - 0.22 / height, _shorten_label(title), size=10, weight="bold", **LITERAL_TEXT)
    axes.set_xlabel(x_label, size=9, **LITERAL_TEXT)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(CONTROL_COLOUR)
    axes.tick_params(labelsize=8, color=CONTROL_COLOUR)
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return figure, axes


def assign_line_styles(methods: Iterable[str], controls: list[str]) -> dict[str, LineStyle]:
    """Assign styles in name order rather than rank order, so that a method looks the same in every chart."""
    method_styles = cycle(LineStyle(colour, pattern) for pattern in DASH_PATTERNS for colour in LINE_COLOURS)
    control_styles = cycle(LineStyle(CONTROL_COLOUR, pattern) for pattern in reversed(DASH_PATTERNS))
    styles = {method: next(method_styles) for method in sorted(set(methods) - set(controls))}
    return styles | {control: next(control_styles) for control in sorted(controls)}


def _separate_labels(heights: np.ndarray, min_gap: float) -> np.ndarray:
    """Move label ``heights`` within [0, 1] until they are at least ``min_gap`` apart, preserving their order."""
    order = heights.argsort(kind="stable")
    offsets = min_gap * np.arange(len(heights))
    # The labels are far enough apart if the heights minus the offsets do not decrease.
    residuals = heights[order] - offsets
    monotonic = (np.maximum.accumulate(residuals) + np.minimum.accumulate(residuals[::-1])[::-1]) / 2
    separated = np.empty_like(heights)
    separated[order] = monotonic.clip(0, 1 - offsets[-1]) + offsets
    return separated
