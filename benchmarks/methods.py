"""Compare the methods on the photos and models that were not used to develop mask-ascent. It resumes.

mask-ascent was developed on the photos at even indices of the sorted paths, with mobilenetv3_small_100 and
deit_tiny_patch16_224. This uses those at odd indices.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from harness import DEFAULT_IMAGE_DIRECTORY, print_header, print_row

import shapeval
from shapeval.analysis.statistics import compute_confidence_interval, compute_sign_flip_p_value
from shapeval.explainers import get_explainers
from shapeval.results import EvaluationRun

CHUNK_SIZE = 8
STEP_COUNT = 8
SMALL_BUDGET = 128
"""At least as many evaluations as run in the time of mask-ascent."""
FAITHFULNESS = {"name": "faithfulness", "steps": STEP_COUNT}
UNSEEN_FILLS = [
    {"name": "relevance_gain", "fill": fill, "steps": STEP_COUNT, "label": label}
    for label, fill in {"marginal": {"name": "marginal", "backgrounds": 2}, "mdp": "mdp"}.items()
]
SCORES = [
    "faithfulness",
    "relevance_gain",
    *(f"relevance_gain@{fill}" for fill in ("blur-51", "road", "marginal", "mdp")),
]


def limit_budget(*names: str) -> list[dict[str, Any]]:
    return [{"name": name, "max_evals": SMALL_BUDGET, "label": f"{name}-{SMALL_BUDGET}"} for name in names]


SINGLE_PASS_METHODS = {
    "mobilenetv2_100": ["gradcam", "layercam"],
    "vit_tiny_patch16_224": ["libra", "chefer", "rollout", "gradcam"],
}
OTHER_METHODS = {
    "mobilenetv2_100": limit_budget("shap-mean", "lime", "hsic", "rise"),
    "vit_tiny_patch16_224": limit_budget("shap-mean"),
}


def list_methods(model_name: str) -> list[Any]:
    integrated_gradients = {"name": "integrated-gradients", "steps": 50}
    return [
        "mask-ascent",
        *SINGLE_PASS_METHODS[model_name],
        "centre",
        "shap-mean",
        *OTHER_METHODS[model_name],
        integrated_gradients,
    ]


def evaluate_methods(args: argparse.Namespace) -> None:
    """Evaluate a chunk of photos at a time, so that an interrupted run has every score for a seeded sample."""
    paths = sorted(args.photos.rglob("*.JPEG"))[1::2]
    classifier = shapeval.load(args.model, weights=args.weights, device=args.device)
    cheap_methods = ["mask-ascent", *SINGLE_PASS_METHODS[args.model], "centre"]
    final_count = min(args.limit, len(paths))
    for count in [*range(args.chunk, final_count, args.chunk), final_count]:
        options: dict[str, Any] = {"limit": count, "out": args.out / args.model}
        shapeval.evaluate(classifier, paths, ["mask-ascent", "shap-mean", "centre"], UNSEEN_FILLS, **options)
        shapeval.evaluate(classifier, paths, list_methods(args.model), [FAITHFULNESS], **options)
    print(
        shapeval.evaluate(classifier, paths, cheap_methods, [FAITHFULNESS, "grid_pointing", "randomisation"], **options)
    )


def format_interval(values: np.ndarray) -> str:
    mean, _, high = compute_confidence_interval(values)
    return f"{mean:.3f} ± {high - mean:.3f}"


def print_tables(run: EvaluationRun, specs: list[Any]) -> None:
    """Print each method's scores, and mask-ascent's paired lead with the p-value of a two-sided sign-flip test."""
    scores = run.scores.pivot_table(index=["method", "sample"], columns="metric", values="value")
    complete = scores["faithfulness"].unstack("method")[list(get_explainers(specs))].dropna()
    scores = scores[scores.index.get_level_values("sample").isin(complete.index)]
    methods = complete.mean().sort_values(ascending=False).index
    print(f"\n{len(complete)} photos")
    print_header("Method", *SCORES)
    for method in methods:
        columns = [scores.loc[method][name].dropna() for name in SCORES]
        print_row(method, *(format_interval(column) if len(column) else "" for column in columns))
    print_header("mask-ascent less", *SCORES)
    for method in methods.drop("mask-ascent"):
        leads = [(scores.loc["mask-ascent"][name] - scores.loc[method][name]).dropna().to_numpy() for name in SCORES]
        print_row(method, *(format_lead(lead) if len(lead) else "" for lead in leads))


def format_lead(differences: np.ndarray) -> str:
    p_value = min(1, 2 * min(compute_sign_flip_p_value(differences), compute_sign_flip_p_value(-differences)))
    return f"{format_interval(differences)} (p = {p_value:.2g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SINGLE_PASS_METHODS)
    parser.add_argument("--photos", type=Path, default=DEFAULT_IMAGE_DIRECTORY)
    parser.add_argument("--limit", type=int, default=73, help="the number of photos")
    parser.add_argument("--chunk", type=int, default=CHUNK_SIZE, help="the number of photos to finish at a time")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", help="a weights file, to work offline")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument("--tables", action="store_true", help="only print the stored results")
    args = parser.parse_args()
    if not args.tables:
        evaluate_methods(args)
    print_tables(shapeval.load_run(args.out / args.model), list_methods(args.model))


if __name__ == "__main__":
    main()
