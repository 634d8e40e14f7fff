"""Build the report of a large synthetic run, and measure its build time, its size and its response to a filter."""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright
from torch import Tensor
from torch.nn.functional import interpolate

import shapeval
from shapeval.sample import Sample
from shapeval.storage import Run, RunDirectory, SampleDirectory, SampleRecord, file_names

SIZE = 224
TEMPLATE_COUNT = 16
"""The number of distinct images and maps. The sample directories hold hard links to their files."""
METHOD_RESOLUTIONS = {
    "shap-mean": (28, "nearest"),
    "lime": (8, "nearest"),
    "occlusion": (27, "bilinear"),
    "gradcam": (7, "bilinear"),
    "smoothgrad": (SIZE, "nearest"),
    "integrated-gradients": (SIZE, "nearest"),
    "random": (SIZE, "nearest"),
    "centre": (3, "bicubic"),
}
"""The grid and the interpolation of each method's random maps, which make them as compressible as its real ones."""
CHEAP_OPTIONS = {"shap-mean": {"max_evals": 20}, "lime": {"max_evals": 20}, "smoothgrad": {"samples": 2}}
MEASURE_FILTER_SCRIPT = """async ([name, index]) => {
  const select = document.querySelector(`#sample-filters [name=${name}]`);
  const start = performance.now();
  select.selectedIndex = Math.min(index, select.length - 1);
  select.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}"""


def create_template_run(path: Path) -> Run:
    """Evaluate a tiny model with the default metrics, for a real manifest and a real record."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 4, 4), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 4))
    methods = [{"name": name, **CHEAP_OPTIONS.get(name, {})} for name in METHOD_RESOLUTIONS]
    classifier = shapeval.Classifier(model, 0.5, 0.25)
    return shapeval.evaluate(classifier, torch.rand(1, 3, 32, 32), methods, out=path, progress=False)


def draw_field(channel_count: int, resolution: int, mode: str) -> Tensor:
    """Draw normal noise on a grid of ``resolution`` cells per side, and enlarge it to the image size."""
    return interpolate(torch.randn(1, channel_count, resolution, resolution), SIZE, mode=mode)[0]


def write_template_files(run: Run, index: int) -> Path:
    """Write one image with a mask and all maps, outside the run's samples, and return their directory."""
    directory = SampleDirectory(run.path / "templates", str(index))
    image = 0.5 + 0.2 * draw_field(3, 8, "bicubic") + 0.08 * draw_field(1, 64, "bicubic")
    directory.write_sample(Sample(str(index), image.clamp(0, 1), mask=draw_field(1, 4, "bicubic")[0] > 0))
    for method, (resolution, mode) in METHOD_RESOLUTIONS.items():
        directory.write_maps(run.manifest.methods[method].key, {"values": draw_field(1, resolution, mode)})
    return directory.path


def build_large_run(path: Path, sample_count: int, class_count: int) -> None:
    """Write a finished run whose records have the structure of a real one, with random classes, scores and curves."""
    run = create_template_run(path)
    template = run.record(run.samples.index[0])
    template_directories = [write_template_files(run, index) for index in range(TEMPLATE_COUNT)]
    shutil.rmtree(path / file_names.SAMPLES_DIRECTORY)
    generator = np.random.default_rng(0)
    names = [f"images/{index:06}.jpg" for index in range(sample_count)]
    locations = run.manifest.list_score_locations()
    for index, name in enumerate(names):
        label = index % class_count
        prediction = label if generator.random() < 0.8 else (label + int(generator.integers(1, 4))) % class_count
        scores = {}
        for method, metric, key in locations:
            if key in template.scores and (metric == "faithfulness" or index < 16):  # Checks stop after 16 samples.
                entry = template.scores[key]
                mean = 0.5 - 0.06 * run.methods.index(method)
                values = {score: [generator.normal(mean, 0.1)] for score in entry.values}
                curves = {curve: generator.random(np.shape(points)).tolist() for curve, points in entry.curves.items()}
                scores[key] = entry.model_copy(update={"values": values, "curves": curves})
        record = SampleRecord(
            name=name,
            label=f"class {label}",
            prediction=f"class {prediction}",
            confidence=generator.uniform(0.3, 1),
            correct=label == prediction,
            targets=[prediction],
            target_names=[f"class {prediction}"],
            mask="object",
            maps=template.maps,
            scores=scores,
        )
        directory = SampleDirectory(path, name)
        directory.path.mkdir(parents=True)
        directory.record_path.write_text(record.model_dump_json(by_alias=True))
        for source in template_directories[index % TEMPLATE_COUNT].iterdir():
            os.link(source, directory.path / source.name)
    RunDirectory(path).update_manifest(requested=run.manifest.requested.model_copy(update={"samples": names}))


def measure_build(path: Path) -> None:
    """Time ``shapeval report`` in a new process, including its imports and the CSV files."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "shapeval", "report", path], check=True, stdout=subprocess.DEVNULL)
    wall_seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"Build:  {wall_seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU (target: under 30 s)")
    print(f"Size:   {(path / file_names.REPORT_FILE).stat().st_size / 1e6:.1f} MB (target: under 25 MB)")


def measure_filters(report_path: Path) -> None:
    """Time each filter in Chromium, from its input event until after the next frame."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
        for layout in ("table", "maps"):
            page.goto(f"{report_path.resolve().as_uri()}#view=samples&layout={layout}")
            page.wait_for_selector("#sample-list canvas")
            changes = product(("show", "label", "prediction", "method", "metric", "order"), (1, 2, 0))
            durations = [page.evaluate(MEASURE_FILTER_SCRIPT, change) for change in changes]
            print(
                f"Filter: median {statistics.median(durations):.0f} ms, maximum {max(durations):.0f} ms "
                f"in the {layout} layout (target: within 200 ms)"
            )
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--out", type=Path, help="keep the run in this directory, or reuse the run that is in it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = args.out or Path(temporary_directory, "large")
        if not path.exists():
            build_large_run(path, args.samples, args.classes)
        measure_build(path)
        measure_filters(path / file_names.REPORT_FILE)


if __name__ == "__main__":
    main()
