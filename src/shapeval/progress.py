"""Progress reporting on stderr: a bar in a terminal or notebook, and plain lines elsewhere."""

import math
import sys
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.console import Console

MIN_COUNT_TO_ESTIMATE = 0.05
"""Before this fraction of an image, the elapsed time is mostly set-up."""
INITIAL_DELAY_SECONDS = 2.0
BAR_INTERVAL_SECONDS = 0.5
LINE_INTERVAL_SECONDS = 5.0
LINE_COUNT = 10
MAX_BAR_WIDTH = 30


class ProgressReporter:
    """Report how many images are finished. Work that ends within two seconds prints nothing.

    Without a terminal, it prints a line for each tenth of ``total``, or each time the count doubles if ``total`` is
    unknown, at least five seconds apart. A last line gives the final count.

    Args:
        total: The number of images, or None if it is unknown.
        enabled: Whether to print. A disabled reporter still counts.
        label: The name of the stage, which precedes the count.

    Attributes:
        completed: The number of finished images, including the cached ones.

    Example:
        >>> with ProgressReporter(total=3) as progress:
        ...     progress.set_partial(1.5)
        ...     progress.advance(2)
        ...     progress.advance(cached=True)
        >>> progress.completed
        3
    """

    def __init__(self, total: int | None, enabled: bool = True, label: str = "") -> None:
        self._prefix = f"{label}: " if label else ""
        self.total = total
        self.completed = 0
        self._cached_count = 0
        self._partial_count = 0.0
        self._start_time = monotonic()
        self._next_update_time = self._start_time + INITIAL_DELAY_SECONDS if enabled else math.inf
        self._console: Console | None = None
        self._reported_count: int | None = None
        self._status_width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advance(self, image_count: int = 1, cached: bool = False) -> None:
        """Count finished images, and reset the partial progress.

        Args:
            image_count: The number of images that finished since the last call.
            cached: Whether their results were already stored. Cached images do not enter the time estimate.
        """
        self.completed += image_count
        if cached:
            self._cached_count += image_count
        self.set_partial(0.0)

    def set_partial(self, image_count: float) -> None:
        """Set the progress of the unfinished images. It is cheap enough to call after every batch.

        Args:
            image_count: The work done since the last :meth:`advance`, in images.
        """
        self._partial_count = image_count
        if monotonic() >= self._next_update_time:
            self._update_display()

    def close(self) -> None:
        """Print the final count if any progress was shown. Later calls print nothing."""
        if self._console is not None:
            self._draw_bar(self._console)
            print(file=sys.stderr, flush=True)
        elif self._reported_count not in (None, self.completed):
            self._print_line()
        self._console = None
        self._reported_count = None
        self._next_update_time = math.inf

    def _update_display(self) -> None:
        if self._console is None and self._reported_count is None:
            self._console = _create_bar_console()
        if self._console is not None:
            self._draw_bar(self._console)
            self._next_update_time = monotonic() + BAR_INTERVAL_SECONDS
        elif self._is_line_due():
            self._print_line()
            self._next_update_time = monotonic() + LINE_INTERVAL_SECONDS

    def _is_line_due(self) -> bool:
        if self._reported_count is None:
            return True
        if self.total:
            return self.completed * LINE_COUNT // self.total > self._reported_count * LINE_COUNT // self.total
        return self.completed >= max(1, 2 * self._reported_count)

    def _print_line(self) -> None:
        print(self._format_status(), file=sys.stderr, flush=True)
        self._reported_count = self.completed

    def _draw_bar(self, console: "Console") -> None:
        # A carriage return redraws the line. rich's Live would need ipywidgets in a notebook, and it hides the
        # cursor, which a killed job never restores.
        from rich.progress_bar import ProgressBar

        status = self._format_status()
        self._status_width = max(self._status_width, len(status))
        line = status.ljust(self._status_width)[: console.width - 1]
        bar_width = min(MAX_BAR_WIDTH, console.width - len(line) - 2)
        if self.total and bar_width > 0:
            with console.capture() as capture:
                console.print(ProgressBar(self.total, self.completed + self._partial_count, bar_width), end="")
            line = f"{capture.get()} {line}"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def _format_status(self) -> str:
        elapsed_seconds = monotonic() - self._start_time
        elapsed = f"{timedelta(seconds=round(elapsed_seconds))} elapsed"
        if not self.total:
            return f"{self._prefix}{self.completed} images, {elapsed}"
        status = f"{self._prefix}{self.completed}/{self.total} images, {elapsed}"
        computed_count = self.completed - self._cached_count + self._partial_count
        remaining_count = self.total - self.completed - self._partial_count
        if computed_count >= MIN_COUNT_TO_ESTIMATE and remaining_count > 0:
            status += f", {timedelta(seconds=round(elapsed_seconds * remaining_count / computed_count))} remaining"
        return status


def _create_bar_console() -> "Console | None":
    """Create the console that renders the bar, or return None if stderr is neither a terminal nor a notebook."""
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_jupyter or (console.file.isatty() and not console.is_dumb_terminal):
        return Console(stderr=True, force_terminal=True, force_jupyter=False)
    return None
