"""A loader that reads samples on a thread pool while the model runs."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch

from shapeval.data.items import SampleLoadFailure
from shapeval.data.loaders import SampleDataset
from shapeval.sample import Sample

DEFAULT_BYTE_BUDGET = 2**30
# Decoding holds several temporary copies of an image. This is its peak memory as a multiple of the sample's size.
DECODE_MEMORY_FACTOR = 4
THREAD_NAME_PREFIX = "shapeval-prefetch"


class PrefetchLoader:
    """Yield the samples of ``dataset`` in order, reading ahead on up to ``torch.get_num_threads()`` threads.

    Closing or discarding an iterator starts no further read, and does not wait for the reads in progress.

    Args:
        dataset: The samples. Its read function must be thread-safe.
        prefetch_count: The maximum number of samples that are read but not yet yielded.
        byte_budget: The approximate memory limit of those samples. One sample is read ahead whatever its size.
    """

    def __init__(self, dataset: SampleDataset, prefetch_count: int = 1, byte_budget: int = DEFAULT_BYTE_BUDGET) -> None:
        self.dataset = dataset
        self.prefetch_count = prefetch_count
        self.byte_budget = byte_budget

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Sample | SampleLoadFailure]:
        queue = _PrefetchQueue(self.dataset, self.prefetch_count, self.byte_budget)
        try:
            for _ in range(len(self.dataset)):
                yield queue.pop_sample()
        finally:
            queue.close()


class _PrefetchQueue:
    """The state of one iteration.

    A read is submitted only when a thread and memory are available, and each completed read submits the next ones.
    No thread ever waits for the consumer, so an abandoned queue cannot block the interpreter's exit.
    """

    def __init__(self, dataset: SampleDataset, prefetch_count: int, byte_budget: int) -> None:
        self._dataset = dataset
        self._prefetch_count = prefetch_count
        self._byte_budget = byte_budget
        self._thread_count = min(prefetch_count, torch.get_num_threads())
        self._executor = ThreadPoolExecutor(self._thread_count, THREAD_NAME_PREFIX)
        self._lock = threading.Lock()
        self._futures: deque[Future[Sample | SampleLoadFailure]] = deque()
        self._next_index = 0
        self._running_count = 0
        self._buffered_bytes = 0
        self._max_sample_bytes = 0

    def pop_sample(self) -> Sample | SampleLoadFailure:
        """Wait for the next sample and return it, or raise the exception of its read."""
        with self._lock:
            self._submit_reads()
            future = self._futures[0]
        sample = future.result()
        with self._lock:
            self._futures.popleft()
            self._buffered_bytes -= _count_bytes(sample)
            self._submit_reads()
        return sample

    def close(self) -> None:
        """Reject further reads, and let each thread exit after its current one."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _read_sample(self, index: int) -> Sample | SampleLoadFailure:
        sample = self._dataset[index]
        byte_count = _count_bytes(sample)
        # submit() raises RuntimeError after close(), and while the interpreter exits.
        with self._lock, suppress(RuntimeError):
            self._running_count -= 1
            self._buffered_bytes += byte_count
            self._max_sample_bytes = max(self._max_sample_bytes, byte_count)
            self._submit_reads()
        return sample

    def _submit_reads(self) -> None:
        """Submit as many reads as the limits allow. The caller holds the lock."""
        while self._next_index < len(self._dataset) and self._has_capacity():
            self._futures.append(self._executor.submit(self._read_sample, self._next_index))
            self._next_index += 1
            self._running_count += 1

    def _has_capacity(self) -> bool:
        if not self._futures:
            return True
        if len(self._futures) >= self._prefetch_count or self._running_count >= self._thread_count:
            return False
        # A sample's size is unknown until it is read, so assume the largest so far. The first is read alone.
        if not self._max_sample_bytes:
            return not self._running_count
        reserved_bytes = (self._running_count + 1) * DECODE_MEMORY_FACTOR * self._max_sample_bytes
        return self._buffered_bytes + reserved_bytes <= self._byte_budget


def _count_bytes(sample: Sample | SampleLoadFailure) -> int:
    return sample.byte_count if isinstance(sample, Sample) else 0
