"""Time fastshap against Partition SHAP, per image, on the linear tasks. It first trains, or resumes, the explainers."""

import argparse
import shlex
from functools import partial
from pathlib import Path

import torch
from experiments import BEST_PATH, LINEAR_TASKS
from harness import format_timings, measure_seconds, print_header, print_row

import shapeval
from shapeval.commands.train import run_command
from shapeval.data import Task
from shapeval.explainers.learned import FastShap
from shapeval.metrics.ground_truth import compute_correlation

SAMPLE_COUNT = 256
SHAP_IMAGE_COUNT = 32
TRAINING_OPTIONS = (
    f"--config tasks --data.samples {SAMPLE_COUNT} --data.limit 1 --methods [] --metrics [] --wandb disabled "
    "--pictures 0 --trainer.enable_progress_bar false --fastshap '{coalitions: 8, max_epochs: 15}'"
)


def train_models(task: str, model_name: str, run_path: Path) -> tuple[shapeval.Classifier, FastShap]:
    arguments = [*shlex.split(TRAINING_OPTIONS), "--data.name", task, "--out", str(run_path)]
    if model_name == "generator":
        run_command([*arguments, "--model.name", "generator", "--freeze_classifier", "true"])
        return Task(task).build_generator(), FastShap(checkpoint=run_path / BEST_PATH)
    run_command(arguments)
    return shapeval.load(run_path / BEST_PATH), FastShap(checkpoint=run_path / "checkpoints/fastshap/best.ckpt")


def compare_methods(task: str, classifier: shapeval.Classifier, explainer: FastShap, args: argparse.Namespace) -> list:
    """Return both median times in milliseconds per image, their ratio, and both correlations with the truth."""
    data = Task(task, samples=5 * args.images).with_split_settings(seed=1, training=False)
    samples = [data.read(item) for item in data.get_items("test")]
    images = torch.stack([sample.image for sample in samples])
    truths = torch.stack([sample.truth[1] for sample in samples])
    explain = partial(shapeval.explain, target=1, output="logit", background=images[:256], progress=False)
    methods = [(explainer, images), ("shap-mean", images[:SHAP_IMAGE_COUNT])]
    maps = [explain(classifier, batch, method).values[:, 0] for method, batch in methods]  # It also warms up.
    timings = [
        [1000 * measure_seconds(explain, classifier, batch, method)[0] / len(batch) for method, batch in methods]
        for _ in range(args.repeats)
    ]
    correlations = [f"{compute_correlation(values, truths[: len(values)]).mean():.3f}" for values in maps]
    return [*format_timings(*zip(*timings, strict=True)), *correlations]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/learned-speed")
    parser.add_argument("--tasks", nargs="+", default=LINEAR_TASKS)
    parser.add_argument("--models", nargs="+", default=["generator", "cnn"])
    parser.add_argument("--images", type=int, default=1024, help="the number of images per call of fastshap")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    models = {
        (task, name): train_models(task, name, args.out / f"{task}-{name}")
        for task in args.tasks
        for name in args.models
    }
    print_header("Task", "Model", "fastshap, ms", "shap-mean, ms", "Ratio (range)", "r, fastshap", "r, shap-mean")
    for (task, name), (classifier, explainer) in models.items():
        print_row(task, name, *compare_methods(task, classifier, explainer, args))


if __name__ == "__main__":
    main()
