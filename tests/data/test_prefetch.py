import signal
import threading
import time

import pytest
import torch

from shapeval.data import ImageDataModule, Item, SampleLoadFailure, Task
from shapeval.data.loaders import SampleDataset
from shapeval.data.prefetch import PrefetchLoader
from shapeval.errors import ShapevalError
from shapeval.sample import Sample

TIMEOUT_SECONDS = 10
SETTLE_SECONDS = 0.1
THREAD_COUNT = 3
SAMPLE_BYTES = 3 * 8 * 8 * 4


@pytest.fixture(autouse=True)
def fixed_thread_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: THREAD_COUNT)


class RecordingReader:
    """Record the index and thread of each read, and call ``on_read(index)`` before returning the sample."""

    def __init__(self, on_read=lambda index: None):
        self.on_read = on_read
        self.indices = []
        self.threads = set()

    def __call__(self, item):
        self.threads.add(threading.current_thread())
        self.indices.append(int(item.name))
        self.on_read(int(item.name))
        return Sample(item.name, torch.zeros(3, 8, 8))

    def assert_threads_exit(self):
        for thread in self.threads:
            thread.join(TIMEOUT_SECONDS)
            assert not thread.is_alive()


def make_loader(reader, item_count=40, **options):
    return PrefetchLoader(SampleDataset([Item(str(index)) for index in range(item_count)], reader), **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_prefetch_preserves_order_and_limits_threads():
    reader = RecordingReader(lambda index: time.sleep(0.01 * (index % 3 == 0)))
    loader = make_loader(reader, prefetch_count=16)
    assert len(loader) == 40
    assert [sample.name for sample in loader] == [str(index) for index in range(40)]
    assert sorted(reader.indices) == list(range(40))
    assert 1 < len(reader.threads) <= THREAD_COUNT
    assert threading.current_thread() not in reader.threads
    reader.assert_threads_exit()


def test_prefetch_computes_hashes_before_yielding():
    sample = next(iter(make_loader(RecordingReader())))
    assert {"digest", "annotations"} <= vars(sample).keys()


@pytest.mark.parametrize("prefetch_count", [1, 8])
def test_prefetch_reads_prefetch_count_ahead_of_idle_consumer(prefetch_count):
    reader = RecordingReader()
    iterator = iter(make_loader(reader, prefetch_count=prefetch_count))
    next(iterator)
    wait_until(lambda: len(reader.indices) >= 1 + prefetch_count)
    time.sleep(SETTLE_SECONDS)
    assert len(reader.indices) == 1 + prefetch_count


@pytest.mark.parametrize(("byte_budget", "max_read_ahead"), [(1, 1), (10 * SAMPLE_BYTES, 10)])
def test_prefetch_respects_byte_budget(byte_budget, max_read_ahead):
    reader = RecordingReader()
    iterator = iter(make_loader(reader, prefetch_count=256, byte_budget=byte_budget))
    next(iterator)
    wait_until(lambda: len(reader.indices) > 1 + max_read_ahead // 2)
    time.sleep(SETTLE_SECONDS)
    assert len(reader.indices) <= 1 + max_read_ahead
    assert len(list(iterator)) == 39


def test_prefetch_yields_failures_and_raises_other_errors_in_order():
    def raise_errors(index):
        if index == 0:
            raise ShapevalError("corrupt")
        if index == 3:
            raise ZeroDivisionError

    reader = RecordingReader(raise_errors)
    iterator = iter(make_loader(reader, prefetch_count=8))
    assert next(iterator) == SampleLoadFailure("0", "corrupt")
    assert [next(iterator).name for _ in range(2)] == ["1", "2"]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    reader.assert_threads_exit()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="requires POSIX signals")
def test_prefetch_interrupt_does_not_wait_for_running_read():
    release = threading.Event()
    timed_out = threading.Event()

    def interrupt_and_block(index):
        time.sleep(SETTLE_SECONDS)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not release.wait(TIMEOUT_SECONDS):
            timed_out.set()

    reader = RecordingReader(interrupt_and_block)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(make_loader(reader, prefetch_count=256))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        release.set()
    reader.assert_threads_exit()
    assert not timed_out.is_set()
    assert reader.indices == [0]


def test_prefetch_equals_sequential_reads_of_builtin_data():
    data = Task("saturated", samples=200)
    loader = ImageDataModule(data, None, prefetch_count=32).test_dataloader()
    assert isinstance(loader, PrefetchLoader)
    actual = [(sample.name, sample.digest, sample.annotations) for sample in loader]
    assert actual == [
        (sample.name, sample.digest, sample.annotations) for sample in map(data.read, data.select_test_items())
    ]


def test_prefetch_count_below_one_is_rejected():
    with pytest.raises(ShapevalError, match="prefetch_count must be at least 1, but got 0"):
        ImageDataModule(Task(), None, prefetch_count=0)
