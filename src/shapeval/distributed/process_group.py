"""Synchronisation of a job's ranks, and detection of failed ranks."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from lightning import Trainer

from shapeval.distributed.lightning_compat import get_child_processes
from shapeval.errors import ShapevalError

T = TypeVar("T")
BARRIER_TIMEOUT = timedelta(days=30)
"""How long a rank waits for the slowest rank. Lightning's default process group times out after 30 minutes."""
POLL_INTERVAL_SECONDS = 0.05
PEER_FAILURE_MESSAGE = "{cause}. Completed results are saved; resume with the same command and the same --out."


class JobInterrupted(BaseException):
    """Ends the job. It does not derive from Exception, so that it is never recorded as the failure of one method.

    Args:
        message: The text that rank 0 prints.
        exit_code: The exit code of the process.
    """

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class ProcessGroup:
    """Synchronise the ranks of a job over gloo. With a single rank, no method blocks.

    Construction is a collective operation: every rank must construct one at the same point.

    Args:
        trainer: A trainer whose ranks are already connected.

    Attributes:
        rank: The global rank of this process.
        is_global_zero: Whether ``rank`` is 0.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.rank = trainer.global_rank
        self.is_global_zero = trainer.is_global_zero
        self._group: Any = dist.new_group(backend="gloo", timeout=BARRIER_TIMEOUT) if trainer.world_size > 1 else None
        self._child_processes = get_child_processes(trainer)
        self._parent_pid = os.getppid() if trainer.local_rank > 0 else None

    def broadcast_object(self, value: T) -> T:
        """Send rank 0's ``value`` to all ranks.

        Args:
            value: A picklable object. It is ignored on the other ranks.

        Returns:
            Rank 0's ``value``.

        Raises:
            ShapevalError: If the connection to another rank is lost.
        """
        if self._group is None:
            return value
        self.wait_at_barrier()
        objects: list[Any] = [value]
        with _translate_peer_errors():
            dist.broadcast_object_list(objects, src=0, group=self._group)
        return objects[0]

    def wait_at_barrier(self, poll_fn: Callable[[], None] | None = None) -> None:
        """Wait for all ranks. The barrier is polled, so signal handlers still run.

        Args:
            poll_fn: Called repeatedly while this rank waits.

        Raises:
            ShapevalError: If the connection to another rank is lost.
        """
        if self._group is None:
            return
        barrier: Any = dist.barrier(self._group, async_op=True)
        while not barrier.is_completed():
            if poll_fn is not None:
                poll_fn()
            time.sleep(POLL_INTERVAL_SECONDS)
        with _translate_peer_errors():
            barrier.wait()

    def check_peers_alive(self) -> None:
        """Check the parent and child processes of this rank, without blocking.

        Raises:
            JobInterrupted: If the parent process has exited, or a child process has failed.
        """
        if self._parent_pid is not None and os.getppid() != self._parent_pid:
            cause = f"The parent process of rank {self.rank} exited"
            raise JobInterrupted(PEER_FAILURE_MESSAGE.format(cause=cause), exit_code=1)
        for child_rank, process in enumerate(self._child_processes, start=self.rank + 1):
            if process.poll() not in (None, 0):
                cause = f"Rank {child_rank} exited with code {process.returncode}"
                raise JobInterrupted(PEER_FAILURE_MESSAGE.format(cause=cause), exit_code=1)


@contextmanager
def _translate_peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShapevalError(PEER_FAILURE_MESSAGE.format(cause="The connection to another rank was lost")) from error
