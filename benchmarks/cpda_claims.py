"""Test the CPDA paper's claims on its own model, VGG16. `figure4` resumes, so stop it when time runs out."""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch
from harness import DEFAULT_IMAGE_DIRECTORY, Inputs, Settings, compute_correlation, print_header, print_row
from methods import format_interval, format_lead

import shapeval

MODEL_NAME = "vgg16.tv_in1k"
BUDGET_METHODS = [
    {"name": "cpda", "max_evals": 256},
    {"name": "pda", "patch": 14, "stride": 14, "samples": 1},
    {"name": "lime", "max_evals": 256},
]
"""256 evaluations each, for a CPU."""
FULL_METHODS = ["cpda", "pda", "lime"]
GRADIENT_METHODS = ["gradient", "captum-Saliency"]
"""The paper does not say whether its gradient is signed, so this has both."""
SATURATED_PROBABILITY = 0.99


def reproduce_figure4(args: argparse.Namespace) -> None:
    methods = [*(BUDGET_METHODS if args.device == "cpu" else FULL_METHODS), *GRADIENT_METHODS, "random", "centre"]
    classifier = shapeval.load(MODEL_NAME, device=args.device)
    scores = shapeval.evaluate(classifier, args.photos, methods, ["log_odds"], limit=args.limit, out=args.out).scores
    table = scores.pivot_table(index="sample", columns="method", values="value").dropna()
    print_header(f"Method, {len(table)} photos", "`log_odds`", "CPDA's lead")
    for method in table.mean().sort_values(ascending=False).index:
        print_row(method, format_interval(table[method]), format_lead((table["cpda"] - table[method]).to_numpy()))


def measure_saturation(args: argparse.Namespace) -> None:
    """Table 2: how much a confident prediction drops when one of the four central cells of a 4 x 4 grid is grey."""
    inputs = Inputs.load(Settings(args.photos, args.device), MODEL_NAME, 40)
    drops = []
    for image, target in zip(inputs.images, inputs.targets, strict=True):
        probability = inputs.predict(image[None])[0, target]
        if probability > SATURATED_PROBABILITY:
            variants = image.repeat(4, 1, 1, 1)
            for variant, (top, left) in zip(variants, product((56, 112), repeat=2), strict=True):
                variant[:, top : top + 56, left : left + 56] = 0.5
            drops.append(probability - inputs.predict(variants)[:, target])
    values = torch.cat(drops)
    print(f"{len(drops)} of 40 photos are saturated. Drop: median {values.median():.4f}, below 0.01 in", end=" ")
    print(f"{(values < 0.01).float().mean():.0%} of the removals.")


def measure_lime_consistency(args: argparse.Namespace) -> None:
    """Correlate LIME's maps under two seeds, on a model that is small enough for its full budget."""
    inputs = Inputs.load(Settings(args.photos, args.device), "mobilenetv3_small_100", 10)
    first, second = (shapeval.explain(inputs.classifier, inputs.images, "lime", seed=seed).values for seed in (0, 1))
    print("LIME under two seeds:", format_interval(np.array(list(map(compute_correlation, first, second)))))


EXPERIMENTS = {"saturation": measure_saturation, "consistency": measure_lime_consistency, "figure4": reproduce_figure4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", default=list(EXPERIMENTS), help=", ".join(EXPERIMENTS))
    parser.add_argument("--photos", type=Path, default=DEFAULT_IMAGE_DIRECTORY)
    parser.add_argument("--limit", type=int, help="the number of photos of figure4")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/cpda-figure4"))
    args = parser.parse_args()
    for name in args.experiments:
        EXPERIMENTS[name](args)


if __name__ == "__main__":
    main()
