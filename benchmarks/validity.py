"""Test the recommendation on real photos. `savings` runs first, because the other experiments reuse its maps."""

import argparse
from pathlib import Path

import numpy as np
import torch
from harness import DEFAULT_IMAGE_DIRECTORY, print_header, print_row
from methods import format_interval
from torch import Tensor, nn

import shapeval
from shapeval.commands.train import run_command
from shapeval.metrics.curves import compute_auc
from shapeval.metrics.log_odds import find_peak
from shapeval.metrics.randomisation import compute_rank_correlation
from shapeval.results import EvaluationRun

SAVINGS_METHODS = ["shap-mean", "lime", "gradcam"]
NOISE_LEVELS = (0.5, 1.5, 4)
FINE_STEP_COUNT = 24
TAG_SIZE = 32


def count_evaluations(run: EvaluationRun) -> int:
    records = map(run.record, run.samples.index)
    return sum(
        entry.evaluation_count for record in records for entry in [*record.maps.values(), *record.scores.values()]
    )


def measure_savings(args: argparse.Namespace) -> None:
    """Run an evaluation until it is decided, and then resume it on all photos."""
    for until_decided in True, False:
        run = shapeval.evaluate(args.model, args.photos, SAVINGS_METHODS, until_decided=until_decided, out=args.out)
        print(f"\n{until_decided=}: {count_evaluations(run):,} evaluations on {len(run.samples)} samples\n{run}")


def read_stored_maps(args: argparse.Namespace, count: int) -> tuple[Tensor, dict[str, Tensor]]:
    run = shapeval.load_run(args.out)
    names = run.requested_samples[:count]
    maps = {method: torch.cat([run.maps(name, method) for name in names]) for method in run.methods}
    return torch.stack([run.image(name) for name in names]), maps


def detect_edges(images: Tensor, targets: Tensor) -> Tensor:
    return torch.stack(torch.gradient(images.mean(1), dim=(1, 2))).norm(dim=0)


def rank_degraded_maps(args: argparse.Namespace) -> None:
    """Rank Partition SHAP's maps, noisy and negated copies of them, and an edge detector."""
    images, stored = read_stored_maps(args, 32)
    good = stored["shap-mean"] / stored["shap-mean"].std((1, 2), keepdim=True)
    noise = torch.randn(good.shape, generator=torch.Generator().manual_seed(0))
    maps = {"good": good, **{f"noise-{level}": good + level * noise for level in NOISE_LEVELS}, "negated": -good}
    run = shapeval.evaluate(args.model, images, [detect_edges], maps=maps)
    print(run, run.summary.query("metric == 'faithfulness'")[["method", "mean", "low", "high"]], sep="\n")


def compare_step_counts(args: argparse.Namespace) -> None:
    """Subsample fine curves to find how few steps keep the methods' order."""
    images, maps = read_stored_maps(args, 16)
    methods = {label: values for label, values in maps.items() if label not in ("random", "centre")}
    run = shapeval.evaluate(args.model, images, [], [{"name": "faithfulness", "steps": FINE_STEP_COUNT}], maps=methods)
    keys = {location.method: location.key for location in run.manifest.list_score_locations()}
    entries = [[run.record(name).scores[key].curves for key in keys.values()] for name in run.samples.index]
    curves = torch.tensor([[list(entry.values()) for entry in row] for row in entries])[:, :, :, 0]
    signs = torch.tensor([1 if name.startswith("insertion") else -1 for name in entries[0][0]])
    print_header("Steps", *keys, "Pairs in the order of the finest curves")
    gains = {
        steps: 2 * (compute_auc(curves[..., :: FINE_STEP_COUNT // steps]) * signs).mean(2)
        for steps in (FINE_STEP_COUNT, 12, 8, 6, 4)
    }
    rows, columns = np.triu_indices(len(keys), 1)
    orders = {steps: values[:, rows] > values[:, columns] for steps, values in gains.items()}
    for steps, values in gains.items():
        agreement = (orders[steps] == orders[FINE_STEP_COUNT]).float().mean()
        print_row(steps, *(f"{mean:.3f}" for mean in values.mean(0)), f"{agreement:.1%}")


def evaluate_planted_tag(args: argparse.Namespace) -> None:
    """Fit a head that detects a corner tag, and evaluate it with masks that exclude the tag."""
    images = read_stored_maps(args, 120)[0]
    labels = torch.arange(len(images)) % 2
    images[labels == 1, :, 4 : 4 + TAG_SIZE, 4 : 4 + TAG_SIZE] = (torch.arange(TAG_SIZE) // 4 % 2).float()
    images[labels == 1, 0, 4 : 4 + TAG_SIZE, 4 : 4 + TAG_SIZE] = 1
    classifier = shapeval.load(args.model, new_classes=["plain", "tagged"])
    model = classifier.network.model.eval()
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4)
    for _ in range(8):
        for batch, targets in zip(images[24:].split(16), labels[24:].split(16), strict=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(classifier.network(batch), targets).backward()
            optimiser.step()
    masks = torch.zeros(24, *images.shape[2:], dtype=torch.bool)
    masks[:, 48:-48, 48:-48] = True
    methods = [{"name": "shap-mean", "max_evals": 200}, "gradcam", "mask-ascent"]
    run = shapeval.evaluate(classifier, images[:24], methods, labels=labels[:24], masks=masks, target="tagged")
    print(f"Accuracy {run.samples['correct'].mean():.0%}", run, run.recommendation.checks, sep="\n")
    tagged_names = run.samples.index[run.samples["label"] == "tagged"]
    for method in run.methods:
        peaks = torch.stack([find_peak(run.maps(name, method)[0]) for name in tagged_names])
        print(f"{method}: the peak is on the tag in {(peaks < 8 + TAG_SIZE).all(1).sum()} of {len(peaks)} photos")


def correlate_with_truth(args: argparse.Namespace) -> None:
    """Rank-correlate maps of a trained CNN with the linear tasks' ground truth. `residual` needs a map with a unit."""
    methods = ["mask-ascent", "gradcam", "shap-mean", "centre"]
    print_header("Task", *methods)
    for task in "colour", "spatial":
        path = args.out.with_name(f"{args.out.name}-{task}")
        options = ["--config", "tasks", "--data.name", task, "--data.limit", "30", "--methods", str(methods)]
        run_command([*options, "--out", str(path), "--wandb", "disabled"])
        run = shapeval.load_run(path)
        columns = [
            torch.cat([compute_rank_correlation(run.maps(name, method), run.truth(name)) for name in run.samples.index])
            for method in methods
        ]
        print_row(task, *(format_interval(column.numpy()) for column in columns))


EXPERIMENTS = {
    "savings": measure_savings,
    "degraded": rank_degraded_maps,
    "steps": compare_step_counts,
    "tag": evaluate_planted_tag,
    "truth": correlate_with_truth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--model", default="mobilenetv3_small_100")
    parser.add_argument("--photos", type=Path, default=DEFAULT_IMAGE_DIRECTORY, help="a directory of images")
    parser.add_argument("--out", type=Path, default=Path("runs/validity"), help="the run directory of `savings`")
    args = parser.parse_args()
    for name in args.experiments:
        EXPERIMENTS[name](args)


if __name__ == "__main__":
    main()
