"""Background threads that encode and store results, so that the thread that feeds the device never waits for a disk."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

THREAD_COUNT = 8
"""Most of a write is waiting for ``fsync``, so there can be more threads than cores."""
MAX_PENDING_JOBS = 512


class ResultWriter:
    """Run write operations in the background. Those of one sample run in order, and none runs after a failure."""

    def __init__(self) -> None:
        self._executors = [ThreadPoolExecutor(1, "shapeval-writer") for _ in range(THREAD_COUNT)]
        self._pending: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Finish the queued writes, also when the job is interrupted: their results are complete."""
        for executor in self._executors:
            executor.shutdown()

    def submit(self, sample_name: str, operations: Sequence[Callable[[], object]]) -> None:
        """Queue ``operations``. It blocks if the disk is too far behind.

        Raises:
            OSError: If an earlier write failed.
        """
        while self._pending and (self._pending[0].done() or len(self._pending) >= MAX_PENDING_JOBS):
            self._pending.popleft().result()
        self.raise_if_failed()
        executor = self._executors[hash(sample_name) % THREAD_COUNT]
        self._pending.append(executor.submit(self._run_operations, operations))

    def wait_until_idle(self) -> None:
        """Block until all queued writes are done, and raise the error of a failed one."""
        while self._pending:
            self._pending.popleft().result()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raise the error of the first failed write, if there is one."""
        if self._error is not None:
            raise self._error

    def _run_operations(self, operations: Sequence[Callable[[], object]]) -> None:
        for operation in operations:
            if self._error is not None:  # A later record would list a file that was not written.
                return
            try:
                operation()
            except Exception as error:
                self._error = error
