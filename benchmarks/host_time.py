"""The CPU time per image of the thread that feeds the device, in a default evaluation with a trivial model."""

import ctypes
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import Settings, print_row
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import shapeval
from shapeval.evaluation import Evaluator, Plan, ResultWriter, RunEvaluator
from shapeval.images import load_sample
from shapeval.reference import Reference

METHODS = ["shap-mean", "lime", "gradcam", "random", "centre"]
METRICS = ["relevance_gain", {"name": "relevance_gain", "fill": "blur-51"}]
IMAGE_COUNT = 32
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


class TrivialModel(nn.Module):
    """A 1 x 1 convolution on 49 pixels. It makes no use of the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(3, 1, 1)
        self.head = nn.Linear(49, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.convolution(images[:, :, ::32, ::32]).flatten(1))


class DeviceWorkTimer(TorchFunctionMode):
    """Sum the CPU time of what a GPU would do: sorting, and operations that give several images or masks."""

    seconds = 0.0
    call_count = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.call_count += 1
        start = time.thread_time()
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and (result.numel() > 3 * 224**2 or func in (Tensor.argsort, torch.bucketize)):
            self.seconds += time.thread_time() - start
        return result


def measure_timer_overhead() -> float:
    """Return the seconds that the timer adds to one tensor operation."""
    tensor = torch.zeros(1)
    plain_seconds = timeit.timeit(tensor.neg, number=10_000)
    with DeviceWorkTimer():
        return (timeit.timeit(tensor.neg, number=10_000) - plain_seconds) / 10_000


def measure_host_time(settings: Settings) -> None:
    # Make glibc keep freed batches, as CUDA's allocator does. This lasts, so it is the last row that runs a model.
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    classifier = shapeval.Classifier(TrivialModel(), 0, 1, size=224)
    paths = settings.list_images(IMAGE_COUNT)
    samples = [load_sample(str(index), path, classifier.preprocessing) for index, path in enumerate(paths)]
    for sample in samples:
        assert sample.digest  # The loader's threads compute it.
    # With a sample count of 0, the model stays unoptimised, so that the timer sees its operations.
    plan = Plan(METHODS, METRICS, precision="fp32", batch_size=256)
    evaluator = Evaluator(plan, classifier, Reference.from_mean(), samples[0], sample_count=0)
    with tempfile.TemporaryDirectory() as directory, ResultWriter() as writer:
        run_evaluator = RunEvaluator(evaluator, *evaluator.create_steps(), Path(directory), writer)
        with DeviceWorkTimer() as timer:
            start = time.thread_time()
            for sample in samples:
                run_evaluator.add_sample(sample)
            run_evaluator.flush()
            seconds = time.thread_time() - start - timer.seconds
    seconds -= timer.call_count * measure_timer_overhead()
    title = "The feeding thread per image, for shap-mean, lime and gradcam under two fills"
    print_row(title, "", f"{seconds / IMAGE_COUNT:.3f}", "", "", "", "a trivial model")
