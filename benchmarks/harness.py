"""Time shapeval and a peer alternately, on the same model, images and budget, and print a Markdown row."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import shapeval
from shapeval.images import load_sample

DEFAULT_IMAGE_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data" / "imagenet-sample"
COLUMNS = ("Work", "Peer", "Ours, s", "Peer, s", "Ratio (range)", "Correlation", "Our backend")


@dataclass(frozen=True)
class Settings:
    """The command-line options."""

    image_directory: Path
    device: str
    repeat_count: int | None = None
    weights_directory: Path | None = None

    def list_images(self, count: int) -> list[Path]:
        """Return a seeded sample of the images, repeated if there are fewer than ``count``."""
        suffixes = (".jpg", ".jpeg", ".png")
        paths = sorted(path for path in self.image_directory.rglob("*") if path.suffix.lower() in suffixes)
        if not paths:
            raise SystemExit(f"There are no images in {self.image_directory}. Set --photos.")
        random.Random(0).shuffle(paths)
        return [paths[index % len(paths)] for index in range(count)]

    def get_load_arguments(self, model_name: str) -> dict[str, Any]:
        """Return the arguments of ``shapeval.load``. With a weights directory, a model without a file is random."""
        if model_name == "cnn":
            return {"name": "cnn", "size": (20, 256), "new_classes": ["dark", "bright"]}
        if self.weights_directory is None:
            return {"name": model_name, "pretrained": not model_name.startswith("torchvision/")}
        path = self.weights_directory / f"{model_name}.safetensors"
        return (
            {"name": model_name, "weights": str(path)} if path.exists() else {"name": model_name, "pretrained": False}
        )

    def load_classifier(self, model_name: str) -> shapeval.Classifier:
        torch.manual_seed(0)
        return shapeval.load(**self.get_load_arguments(model_name), device=self.device)


@dataclass(frozen=True)
class Inputs:
    """What both sides get: the model, the images on the host, and their predicted classes."""

    classifier: shapeval.Classifier
    device: str
    paths: list[Path]
    images: Tensor
    targets: Tensor

    @classmethod
    def load(cls, settings: Settings, model_name: str, image_count: int) -> "Inputs":
        classifier = settings.load_classifier(model_name)
        paths = settings.list_images(image_count)
        pixels = {path: load_sample("", path, classifier.preprocessing).image for path in set(paths)}
        images = torch.stack([pixels[path] for path in paths])
        targets = torch.cat([classifier(batch.to(settings.device)).argmax(1).cpu() for batch in images.split(8)])
        return cls(classifier, settings.device, paths, images, targets)

    def select(self, rows: slice) -> "Inputs":
        return replace(self, paths=self.paths[rows], images=self.images[rows], targets=self.targets[rows])

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Run the plain PyTorch model at PyTorch's default precision, as a peer's user would."""
        return self.classifier.network(images.to(self.device, torch.float32)).softmax(1)


@dataclass(frozen=True)
class Comparison:
    """One row.

    Attributes:
        run_ours: Maps inputs and a budget to an Explanation or a tensor.
        run_peer: Maps inputs, a budget and a batch size to an array.
        budget: The evaluations, windows or steps per image.
        batch_sizes: The peer's batch sizes to try, on ``tuning_budget`` and ``tuning_image_count``.
    """

    title: str
    model_name: str
    run_ours: Callable[[Inputs, int], Any]
    peer_name: str
    run_peer: Callable[[Inputs, int, int], Any]
    budget: int
    batch_sizes: Sequence[int]
    tuning_budget: int | None = None
    image_count: int = 1
    tuning_image_count: int = 1
    repeat_count: int = 3


def measure_seconds(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Return the wall time of a call, including the device's queued work, and its result."""

    def read_clock() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = read_clock()
    result = function(*args)
    return read_clock() - start, result


def run_comparison(comparison: Comparison, settings: Settings) -> None:
    """Warm both sides up on other images, find the peer's best batch size, and time them alternately."""
    repeat_count = settings.repeat_count or comparison.repeat_count
    image_count = comparison.image_count
    inputs = Inputs.load(settings, comparison.model_name, image_count * repeat_count + comparison.tuning_image_count)
    tuning_inputs = inputs.select(slice(-comparison.tuning_image_count, None))
    tuning_budget = comparison.tuning_budget or comparison.budget

    def time_peer(batch_size: int) -> float:
        if settings.device != "cpu":  # cuDNN plans its kernels for each new shape.
            comparison.run_peer(tuning_inputs, tuning_budget, batch_size)
        return measure_seconds(comparison.run_peer, tuning_inputs, tuning_budget, batch_size)[0]

    comparison.run_peer(tuning_inputs, tuning_budget, comparison.batch_sizes[0])
    batch_size = min(comparison.batch_sizes, key=time_peer)
    is_short_job = settings.device != "cpu" or image_count == 1
    comparison.run_ours(inputs.select(slice(-image_count, None)) if is_short_job else tuning_inputs, comparison.budget)
    our_seconds = []
    peer_seconds = []
    correlations = []
    for index in range(repeat_count):
        selected = inputs.select(slice(index * image_count, (index + 1) * image_count))
        seconds, result = measure_seconds(comparison.run_ours, selected, comparison.budget)
        our_seconds.append(seconds)
        seconds, expected = measure_seconds(comparison.run_peer, selected, comparison.budget, batch_size)
        peer_seconds.append(seconds)
        actual = result.values if isinstance(result, shapeval.Explanation) else result
        correlations += map(compute_correlation, actual, expected)
    print_row(
        comparison.title,
        f"{comparison.peer_name}, batch {batch_size}",
        *format_timings(our_seconds, peer_seconds),
        f"{np.nanmedian(correlations):.3f}",
        result.backends[-1] if isinstance(result, shapeval.Explanation) else "",
    )


def format_timings(our_seconds: Sequence[float], peer_seconds: Sequence[float]) -> list[str]:
    """Return both medians, and their ratio with the range of the paired ratios."""
    ours = statistics.median(our_seconds)
    peer = statistics.median(peer_seconds)
    ratios = np.divide(peer_seconds, our_seconds)
    spread = f" ({ratios.min():.2f} to {ratios.max():.2f})" if len(ratios) > 1 else ""
    return [f"{ours:.3g}", f"{peer:.3g}", f"{peer / ours:.2f}x{spread}"]


def compute_correlation(first: Any, second: Any) -> float:
    return float(np.corrcoef(np.ravel(first), np.ravel(second))[0, 1])


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))
