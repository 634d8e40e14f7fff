"""Lockstep scheduling: per-sample tasks request scores, and their images are packed into shared batches."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.transfer import Download

T = TypeVar("T")


@dataclass(frozen=True)
class ScoreRequest:
    """Images to score. They are built on demand, so memory depends on the batch size and not on ``item_count``.

    Attributes:
        item_count: The number of items, at least 1.
        make_images: Builds ``(B * copy_count, C, H, W)`` on the device for a slice of B items.
        targets: The ``(T,)`` class indices on the device, or None to get all logits instead of scores.
        copy_count: The number of consecutive images per item. Their scores are averaged.
    """

    item_count: int
    make_images: Callable[[slice], Tensor]
    targets: Tensor | None
    copy_count: int = 1


ScoreTask = Generator[Sequence[ScoreRequest | Future[Any]], list[Any], T]
"""A generator that yields a list of requests and futures, and is sent their results.

The result of a request is ``(item_count, T)`` float64 on the host. A task must not synchronise with the device.
"""


class BatchRunner(Protocol):
    """What the scheduler needs from a Predictor."""

    def get_batch_size(self) -> int: ...

    def halve_batch_size(self) -> None: ...

    def score_batch(self, images: Tensor, row_counts: list[int], targets: list[Tensor | None]) -> list[Tensor]: ...

    def recover_scores(self, request: ScoreRequest) -> Tensor: ...


@dataclass
class _PendingRequest:
    request: ScoreRequest
    on_dispatched: Callable[[], None] | None = None
    next_item: int = 0
    unsent_images: Tensor | None = None
    unsent_row_count: int = field(init=False)
    outputs: list[tuple[Download, slice]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.unsent_row_count = self.request.item_count * self.request.copy_count

    def peek_images(self, max_row_count: int) -> Tensor:
        """Return the next images without consuming them. The copies of one item can span batches."""
        if self.unsent_images is None:
            item_count = max(1, max_row_count // self.request.copy_count)
            items = slice(self.next_item, min(self.request.item_count, self.next_item + item_count))
            images = self.request.make_images(items)
            expected_count = (items.stop - items.start) * self.request.copy_count
            if len(images) != expected_count:
                raise ShapevalError(f"Expected {expected_count} perturbed images, but got {len(images)}.")
            self.unsent_images = images
            self.next_item = items.stop
        return self.unsent_images[:max_row_count]

    def consume_rows(self, row_count: int) -> None:
        assert self.unsent_images is not None
        self.unsent_images = self.unsent_images[row_count:] if row_count < len(self.unsent_images) else None
        self.unsent_row_count -= row_count


class _BatchQueue:
    """Pack the rows of requests into batches, first in, first out."""

    def __init__(self, runner: BatchRunner) -> None:
        self.runner = runner
        self.requests: deque[_PendingRequest] = deque()
        self.row_count = 0
        self.parts: list[tuple[_PendingRequest, Tensor]] = []

    def add_request(self, pending: _PendingRequest) -> None:
        self.requests.append(pending)
        self.row_count += pending.unsent_row_count

    def dispatch_batch(self) -> None:
        """Queue one batch on the device, and start the download of its scores."""
        while True:
            try:
                self._fill_batch()
                images = self.parts[0][1] if len(self.parts) == 1 else torch.cat([part for _, part in self.parts])
                row_counts = [len(part) for _, part in self.parts]
                targets = [pending.request.targets for pending, _ in self.parts]
                scores = self.runner.score_batch(images, row_counts, targets)
                break
            except torch.OutOfMemoryError:
                pass  # The traceback holds the activations, so retry outside this block.
            self.runner.halve_batch_size()
        download = Download(torch.cat([part.flatten() for part in scores]))
        offset = 0
        for (pending, _), part in zip(self.parts, scores, strict=True):
            pending.outputs.append((download, slice(offset, offset + part.numel())))
            offset += part.numel()
        for pending in {id(pending): pending for pending, _ in self.parts}.values():
            if pending.on_dispatched is not None and not pending.unsent_row_count:
                pending.on_dispatched()
        self.row_count -= len(images)
        self.parts = []

    def _fill_batch(self) -> None:
        free_row_count = self.runner.get_batch_size() - sum(len(part) for _, part in self.parts)
        while self.requests and free_row_count > 0:
            pending = self.requests[0]
            images = pending.peek_images(free_row_count)
            pending.consume_rows(len(images))
            self.parts.append((pending, images))
            free_row_count -= len(images)
            if not pending.unsent_row_count:
                self.requests.popleft()


def run_lockstep(runner: BatchRunner, tasks: Sequence[ScoreTask[T]]) -> list[T]:
    """Run ``tasks`` to completion on one thread, and return their results in order.

    A batch is dispatched as soon as it is full, and a partial batch only when no task can proceed without it. Tasks
    resume in the order of their requests, so the host plans one sample's next round while the device runs the others.
    That order, and so each batch, does not depend on timing.
    """
    results: list[Any] = [None] * len(tasks)
    queue = _BatchQueue(runner)
    resumable: deque[tuple[int, Callable[[], Any]]] = deque((index, lambda: None) for index in range(len(tasks)))
    while resumable or queue.row_count:
        if not resumable or queue.row_count >= runner.get_batch_size():
            queue.dispatch_batch()
            continue
        index, collect_results = resumable.popleft()
        try:
            work = tasks[index].send(collect_results())
        except StopIteration as stop:
            results[index] = stop.value
            continue
        pending = [_PendingRequest(item) if isinstance(item, ScoreRequest) else item for item in work]
        requests = [item for item in pending if isinstance(item, _PendingRequest)]
        resume = partial(resumable.append, (index, partial(_collect_results, runner, pending)))
        if requests:
            requests[-1].on_dispatched = resume
        else:
            resume()
        for request in requests:
            queue.add_request(request)
    return results


def _collect_results(runner: BatchRunner, pending: list[_PendingRequest | Future[Any]]) -> list[Any]:
    results = [item.result() if isinstance(item, Future) else _collect_scores(runner, item) for item in pending]
    pending.clear()  # Breaks the reference cycle through on_dispatched, which would keep device memory allocated.
    return results


def _collect_scores(runner: BatchRunner, pending: _PendingRequest) -> Tensor:
    request = pending.request
    scores = torch.cat([download.get_result()[values] for download, values in pending.outputs])
    scores = scores.view(request.item_count, request.copy_count, -1).mean(1)
    return scores if scores.isfinite().all() else runner.recover_scores(request)


def wait_for_result(item: ScoreRequest | Future[Any]) -> ScoreTask[Any]:
    """Suspend a task until one request or future is done, and return its result."""
    results = yield [item]
    return results[0]


def gather_tasks(*tasks: ScoreTask[Any]) -> ScoreTask[list[Any]]:
    """Run ``tasks`` concurrently as one task, and return their results in order."""
    results: list[Any] = [None] * len(tasks)
    inputs: dict[int, Any] = dict.fromkeys(range(len(tasks)))
    while inputs:
        work = {}
        for index, value in inputs.items():
            try:
                work[index] = tasks[index].send(value)
            except StopIteration as stop:
                results[index] = stop.value
        outputs = iter((yield [item for items in work.values() for item in items]) if work else ())
        inputs = {index: [next(outputs) for _ in items] for index, items in work.items()}
    return results
