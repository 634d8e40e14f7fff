"""Rows that time whole processes, with imports, model loading and set-up. As a script, it runs one peer's side."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import peers
import torch
from harness import Inputs, Settings, format_timings, measure_seconds, print_row
from PIL import Image
from torch.fx.experimental.optimization import fuse

import shapeval

EXPLAIN_SCRIPT = "import json, sys, shapeval; shapeval.explain(*sys.argv[1:3], json.loads(sys.argv[3]), progress=False)"
CPU_BATCH_SIZE = 4
"""The fastest batch size of a plain ResNet on a CPU, for every library of the glued evaluation."""


def measure_process(arguments: Sequence[object], expected_code: int = 0) -> tuple[float, float]:
    """Run Python with ``arguments``, and return its wall time and its peak memory in MB."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) != expected_code:
            output.seek(0)
            raise RuntimeError(output.read().decode()[-3000:])
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def _compare_processes(title: str, ours: Sequence[object], peer_name: str, peer: Sequence[object], count: int) -> None:
    seconds = [(measure_process(ours)[0], measure_process([__file__, *peer])[0]) for _ in range(count)]
    print_row(title, peer_name, *format_timings(*np.transpose(seconds)), "", "")


def time_first_explain(settings: Settings, model_name: str, method: str) -> None:
    """Time one ``explain()`` of a model by name in a new process."""
    spec = {"name": "cpda", "max_evals": 800} if method == "cpda" else {"name": "shap-grey"}
    ours = ["-c", EXPLAIN_SCRIPT, model_name, settings.list_images(1)[0], json.dumps(spec)]
    title = "CPDA, 800 windows" if method == "cpda" else "Partition SHAP"
    peer_name = "a loop over all windows, batch 64" if method == "cpda" else "shap, default batch"
    peer = [method, model_name, settings.image_directory, 1]
    _compare_processes(f"{title}, {model_name}, new process", ours, peer_name, peer, settings.repeat_count or 1)


def _build_evaluate_arguments(settings: Settings, model_name: str, images: Path, output: Path) -> list[object]:
    model = [f"--model.{name}={value}" for name, value in settings.get_load_arguments(model_name).items()]
    accelerator = torch.device(settings.device).type
    options = ["--data.root", images, "--out", output, "--trainer.accelerator", accelerator, "--wandb", "disabled"]
    return ["-m", "shapeval", "evaluate", *model, *options]


def _copy_images(settings: Settings, count: int, directory: Path) -> Path:
    """Write ``count`` JPEG files. A repeated image is cropped differently each time."""
    directory.mkdir()
    paths = settings.list_images(count)
    for index, path in enumerate(paths):
        margin = index // len(set(paths))
        with Image.open(path) as image:
            cropped = image.convert("RGB").crop((margin, margin, image.width, image.height))
            cropped.save(directory / f"{index}.jpg", quality=92)
    return directory


def time_glued_evaluation(settings: Settings, model_name: str, image_count: int) -> None:
    """Time three methods against the same maps and curves from four libraries, which store nothing."""
    with tempfile.TemporaryDirectory() as directory:
        images = _copy_images(settings, image_count, Path(directory, "images"))
        ours = _build_evaluate_arguments(settings, model_name, images, Path(directory, "run"))
        ours.append("--methods=[shap-mean, lime, gradcam, random, centre]")
        ours.append("--metrics=[relevance_gain, {name: relevance_gain, fill: blur-51}]")
        title = f"`evaluate` under two fills, {model_name}, {image_count} images, new process"
        peer_name = f"shap, lime, torchcam and Quantus, batch {CPU_BATCH_SIZE}"
        _compare_processes(title, ours, peer_name, ["evaluate", model_name, images, image_count], 1)


def _run_glued_evaluation(inputs: Inputs) -> None:
    controls = [shapeval.explain(inputs.predict, inputs.images, name).values for name in ("random", "centre")]
    all_maps = [
        torch.from_numpy(peers.run_shap_partition(inputs, 1000, CPU_BATCH_SIZE))[:, None],
        torch.from_numpy(np.stack(peers.run_lime(inputs, 1000, CPU_BATCH_SIZE)))[:, None],
        peers.run_torchcam(inputs, 1, CPU_BATCH_SIZE),
        *controls,
    ]
    planes = inputs.images.flatten(0, 1).numpy()
    blurred = np.stack([cv2.GaussianBlur(plane, (51, 51), 0) for plane in planes]).reshape(len(inputs.images), -1)

    def fill_with_blur(arr: np.ndarray, indices: np.ndarray, **_: object) -> np.ndarray:
        filled = arr.copy()
        np.put_along_axis(filled, indices, np.take_along_axis(blurred, indices, 1), 1)
        return filled

    for maps in all_maps:
        peers.run_quantus_curves(inputs, maps.float(), 48, CPU_BATCH_SIZE)
        peers.run_quantus_curves(inputs, maps.float(), 48, len(blurred), perturb_func=fill_with_blur)


def measure_bare_forward_rate(settings: Settings, model_name: str) -> float:
    """Return the images per second of the forward pass in float16, with folded batch norm and channels-last."""
    model = fuse(settings.load_classifier(model_name).network.model).half().to(memory_format=torch.channels_last)
    images = torch.randn(256, 3, 224, 224, device=settings.device).half().contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        seconds = [measure_seconds(lambda: [model(images) for _ in range(10)])[0] for _ in range(4)]
    return 10 * len(images) / float(np.median(seconds[1:]))


def time_gpu_evaluation(settings: Settings, model_name: str, image_count: int) -> None:
    """Time a default ``evaluate``, as a share of the time that its evaluations take at the bare float16 rate."""
    rate = measure_bare_forward_rate(settings, model_name)
    with tempfile.TemporaryDirectory() as directory:
        images = _copy_images(settings, image_count, Path(directory, "images"))
        output = Path(directory, "run")
        seconds, _ = measure_process(_build_evaluate_arguments(settings, model_name, images, output))
        run = shapeval.load_run(output)
        records = [run.record(name) for name in run.samples.index]
        record_times = [path.stat().st_mtime for path in output.glob("samples/*/record.json")]
        storing_seconds = max(record_times) - (output / "config.yaml").stat().st_mtime
    entries = [entry for record in records for entry in [*record.maps.values(), *record.scores.values()]]
    bare_seconds = sum(entry.evaluation_count for entry in entries) / rate
    print_row(
        f"A default `evaluate`, {model_name}, {image_count:,} JPEGs, new process",
        f"the bare forward pass, {rate:,.0f} images/s",
        *format_timings([seconds], [bare_seconds]),
        f"{bare_seconds / storing_seconds:.2f}x without start-up and report",
        ", ".join(f"{backend.name} ({backend.precision})" for backend in run.manifest.backends),
    )


def time_typo_rejection(settings: Settings) -> None:
    """Time the rejection of a mistyped method."""
    arguments = ["-m", "shapeval", "explain", settings.list_images(1)[0], "--model", "resnet18", "--method", "cdpa"]
    seconds = [measure_process(arguments, expected_code=1)[0] for _ in range(3)]
    print_row("Rejecting a mistyped method", "", f"{np.median(seconds):.2f}", "", "", "", "")


def run_peer_side(method: str, model_name: str, image_directory: str, image_count: str) -> None:
    inputs = Inputs.load(Settings(Path(image_directory), "cpu"), model_name, int(image_count))
    if method == "evaluate":
        _run_glued_evaluation(inputs)
    elif method == "cpda":
        peers.run_cpda_loop(inputs, 1764, 64)
    else:
        peers.run_shap_partition(inputs, 1000, 50)


if __name__ == "__main__":
    run_peer_side(*sys.argv[1:])
