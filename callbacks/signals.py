"""The callback that interrupts a job on SIGINT and SIGTERM."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Self

from lightning import Callback, LightningModule, Trainer

from shapeval.distributed import JobInterrupted

HANDLED_SIGNALS = (signal.SIGINT, signal.SIGTERM)
REPEAT_DELAY_SECONDS = 0.05


class InterruptOnSignal(Callback):
    """Raise :class:`JobInterrupted` as soon as SIGINT or SIGTERM arrives.

    An immediate exit is safe because every file is written atomically. Lightning's own SIGTERM handler would first
    wait for the other ranks.

    Enter it as a context manager to install the handlers, and add it to the trainer's callbacks. After the first
    signal, both signals are ignored so that clean-up can finish. The previous handlers are restored on exit.

    Args:
        get_run_path: Returns the run directory for the message. It is called when the signal arrives, because the
            other ranks receive the path only after they have connected.
    """

    def __init__(self, get_run_path: Callable[[], Path]) -> None:
        self._get_run_path = get_run_path
        self._timers: list[threading.Timer] = []
        self._owner_pid = os.getpid()
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for signal_number in HANDLED_SIGNALS:
            self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        self._previous_unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._repeat_discarded_signal
        return self

    def __exit__(self, *_: object) -> None:
        for timer in self._timers:  # The job is over, so a repeated signal must not reach the previous handlers.
            timer.cancel()
            timer.join()
        sys.unraisablehook = self._previous_unraisable_hook
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Replace the SIGTERM handler that Lightning installs before each loop."""
        signal.signal(signal.SIGTERM, self._handle_signal)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Replace the SIGTERM handler that Lightning installs before each loop."""
        signal.signal(signal.SIGTERM, self._handle_signal)

    def _repeat_discarded_signal(self, unraisable: Any) -> None:
        """Python discards an exception inside ``__del__``, where a DataLoader waits for its workers."""
        if not isinstance(unraisable.exc_value, JobInterrupted):
            self._previous_unraisable_hook(unraisable)
            return
        signal_number = unraisable.exc_value.exit_code - 128
        signal.signal(signal_number, self._handle_signal)
        self._timers.append(threading.Timer(REPEAT_DELAY_SECONDS, signal.raise_signal, [signal_number]))
        self._timers[-1].start()

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner_pid:
            # A forked DataLoader worker inherits this handler. It prints a traceback for any other exception.
            raise KeyboardInterrupt
        for ignored_signal in HANDLED_SIGNALS:
            signal.signal(ignored_signal, signal.SIG_IGN)
        raise JobInterrupted(
            f"Interrupted by {signal.Signals(signal_number).name}. "
            f"To resume, run the same command with --out {self._get_run_path()}",
            exit_code=128 + signal_number,
        )
