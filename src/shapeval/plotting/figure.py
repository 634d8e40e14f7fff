"""A matplotlib figure that works without pyplot."""

import warnings
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from shapeval.errors import ShapevalError, summarize_error

FIGURE_FORMATS = ("png", "svg", "pdf")


class StandaloneFigure(Figure):
    """A figure that displays itself in a notebook and is garbage-collected, because pyplot does not track it.

    Args:
        size: the width and height in inches.
        dpi: the resolution in dots per inch.
    """

    def __init__(self, size: tuple[float, float], dpi: int) -> None:
        super().__init__(size, dpi, facecolor="white")
        self.set_layout_engine("none")  # All positions are explicit: ignore the layout engine in matplotlibrc.

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.to_bytes("png"), {"width": round(100 * self.get_figwidth())}

    def show(self, warn: bool = True) -> None:
        """Open the figure in the system's image viewer."""
        Image.open(BytesIO(self.to_bytes("png"))).show()

    def to_bytes(self, figure_format: str) -> bytes:
        """Encode the figure as ``png``, ``svg`` or ``pdf``."""
        buffer = BytesIO()
        encoder_options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}} if figure_format == "png" else {}
        # Embed TrueType fonts, because publishers reject Type 3 fonts.
        with matplotlib.rc_context({"pdf.fonttype": 42, "savefig.bbox": None}), warnings.catch_warnings():
            # A missing glyph is already visible as a box.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self.savefig(buffer, format=figure_format, dpi=self.dpi, facecolor="white", **encoder_options)
        return buffer.getvalue()

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the figure, creating parent directories as needed.

        Args:
            path: the output file. Its suffix selects PNG, SVG or PDF.

        Returns:
            The path of the file.

        Raises:
            ShapevalError: the suffix is unsupported, or the file cannot be written.
        """
        path = Path(path)
        content = self.to_bytes(parse_figure_format(path.suffix))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise ShapevalError(f"Cannot write '{path}': {summarize_error(error)}") from error
        return path


def parse_figure_format(suffix: str) -> str:
    """Normalise a format name or file ``suffix`` to ``png``, ``svg`` or ``pdf``.

    Raises:
        ShapevalError: ``suffix`` names another format.
    """
    figure_format = suffix.lower().removeprefix(".")
    if figure_format not in FIGURE_FORMATS:
        raise ShapevalError(f"Expected the figure format or file suffix to be png, svg or pdf, but got '{suffix}'.")
    return figure_format
