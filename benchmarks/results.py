"""Print the tables of docs/results.md from the runs of experiments.py."""

import argparse
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import pandas as pd
from experiments import BEST_PATH, LEARNED_EPOCHS, LEARNED_SEEDS, LINEAR_TASKS, SEEDS, TASKS
from harness import compute_correlation

from shapeval import load_run
from shapeval.analysis import compute_confidence_interval, compute_rankings
from shapeval.explainers.learned_checkpoint import read_explainer_checkpoint
from shapeval.report import describe_ranking
from shapeval.storage import Run

LEARNED_METHODS = ("fastshap", "cxplain")
LEARNED_SCORES = ("residual", "residual_positive", "correlation")


def format_interval(values: Iterable[float], digits: int = 2) -> str:
    mean, _, high = compute_confidence_interval(list(values))
    return f"{mean:.{digits}f} ± {high - mean:.{digits}f}"


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    table = pd.DataFrame(columns).fillna("")
    print(f"\n{title}\n\n| | {' | '.join(table)} |\n{'|---' * (len(columns) + 1)}|")
    for name, row in table.iterrows():
        print(f"| {name} | {' | '.join(row)} |")


def tabulate_scores(run: Run, metric: str) -> pd.DataFrame:
    scores = run.scores[run.scores["metric"] == metric]
    return scores.pivot_table("value", "sample", "method")[scores["method"].unique()].dropna()


def summarize_seeds(runs_directory: Path, prefix: str, metric: str, seeds: range = SEEDS) -> dict[str, str]:
    means = pd.DataFrame(
        [tabulate_scores(load_run(runs_directory / f"{prefix}{seed}"), metric).mean() for seed in seeds]
    )
    return {method: format_interval(means[method]) for method in means}


def summarize_accuracy(runs_directory: Path, prefix: str) -> dict[str, str]:
    return {
        "accuracy, %": format_interval(
            (100 * load_run(runs_directory / f"{prefix}{seed}").manifest.test_accuracy for seed in SEEDS), 1
        )
    }


def print_shapeval_tables(runs_directory: Path) -> None:
    columns = {
        grey: summarize_seeds(runs_directory, f"ramp/{grey}-", "residual")
        | summarize_accuracy(runs_directory, f"ramp/{grey}-")
        for grey in "LT"
    }
    print_table(
        "Residual on the ramp",
        columns | {"L, positive": summarize_seeds(runs_directory, "ramp/L-", "residual_positive")},
    )


def print_tasks(runs_directory: Path) -> None:
    for model in ("generator", "cnn"):
        columns = {task: summarize_seeds(runs_directory, f"tasks/{task}-{model}-", "residual") for task in TASKS}
        for task in TASKS if model == "cnn" else ():
            columns[task] |= summarize_accuracy(runs_directory, f"tasks/{task}-cnn-")
        print_table(f"Residual on the {model}", columns)
    print_table(
        "Saturation",
        {metric: summarize_seeds(runs_directory, "saturation/", metric) for metric in ("residual", "correlation")},
    )


def print_photos(runs_directory: Path) -> None:
    run = load_run(runs_directory / "photos")
    metrics = {
        metric: tabulate_scores(run, metric) for metric in ("relevance_gain", "relevance_gain@blur-51", "log_odds")
    }
    columns = {
        metric: {method: format_interval(table[method], 3) for method in table} for metric, table in metrics.items()
    }
    evaluation_counts = run.costs.groupby("method")["passes"].mean()
    print_table(
        f"{len(run.samples)} images",
        columns | {"evaluations": {method: f"{evaluation_counts[method]:,.0f}" for method in run.methods}},
    )
    rankings = compute_rankings(run)
    for ranking in rankings:
        if ranking.is_primary:
            print(f"\n{ranking.metric}:", *describe_ranking(ranking))
    differences = {
        metric: {
            f"{first} minus {other}": format_interval(table[first] - table[other], 3)
            for first, others in [
                ("shap-mdp", ["shap-mean", "shap-black", "shap-blur-51"]),
                ("cpda", ["pda", "lime", "centre"]),
            ]
            for other in others
            if other in table
        }
        for metric, table in metrics.items()
    }
    confident = metrics["log_odds"].loc[run.samples.index[run.samples["confidence"] > 0.9]]
    differences[f"log_odds where p > 0.9 (n={len(confident)})"] = {
        f"cpda minus {other}": format_interval(confident["cpda"] - confident[other], 3)
        for other in ("pda", "lime", "centre")
    }
    print_table("Paired differences", differences)


def print_cpda_figures(runs_directory: Path) -> None:
    run = load_run(runs_directory / "photos")
    two_class_run = load_run(runs_directory / "two-classes")
    columns = {}
    for method in ("patch-20", "patch-40"):
        pairs = [
            (run.maps(name, method)[0].numpy(), run.maps(name, "cpda")[0].numpy()) for name in run.requested_samples
        ]
        columns[method] = {
            "correlation with the default": format_interval(compute_correlation(*pair) for pair in pairs),
            "correlation with itself, shifted by 10 px": format_interval(
                compute_correlation(values[:, 10:], values[:, :-10]) for values, _ in pairs
            ),
        }
    print_table("At a stride of 10", columns)
    print(
        "\nCorrelation of two classes' maps:",
        format_interval(
            compute_correlation(*two_class_run.maps(name, "cpda").numpy()) for name in two_class_run.requested_samples
        ),
    )
    has_negative = [bool(run.extras(name, "cpda")["negative"].any()) for name in run.requested_samples]
    print(f"Images with negative evidence: {sum(has_negative)} of {len(has_negative)}")


def print_pets(runs_directory: Path) -> None:
    tables = {
        model: tabulate_scores(load_run(runs_directory / "pets" / model), "delta_f") for model in ("resnet18", "vit")
    }
    columns = {
        f"{model} (n={len(table)})": {fill: format_interval(table[fill], 4) for fill in table}
        | {
            f"mdp minus {fill}": format_interval(table["mdp"] - table[fill], 4)
            for fill in ("black", "white", "blur-15")
        }
        for model, table in tables.items()
    }
    print_table("delta_f on Pets", columns)


def summarize_learned_runs(run_paths: list[Path], method: str) -> dict[str, str]:
    """Describe one learned explainer over the images of runs that differ in their seed. A ramp run has one image."""
    summaries = []
    for path in run_paths:
        checkpoint_path = next(path.glob(f"checkpoints/{method}/best.ckpt"), path / BEST_PATH)
        summaries.append(read_explainer_checkpoint(checkpoint_path, method).record.summary.model_dump())
    runs = list(map(load_run, run_paths))
    intervals = {
        name: format_interval(pd.concat(tabulate_scores(run, name)[method] for run in runs), 3)
        for name in LEARNED_SCORES
    }
    means = pd.DataFrame(summaries).mean()
    counts = {name: f"{means[name]:,.0f}" for name in ("image_count", "evaluation_count", "break_even_image_count")}
    return intervals | {"loss_ratio": f"{means['loss_ratio']:.3g}"} | counts


def print_learned_ramp(runs_directory: Path) -> None:
    directory = runs_directory / "learned"
    columns = {
        f"{method}, {count}": summarize_learned_runs(
            [directory / f"ramp-{method}-{count}-{seed}" for seed in LEARNED_SEEDS], method
        )
        for method, count in product(LEARNED_METHODS, LEARNED_EPOCHS)
    }
    print_table("Learned explainers on the ramp, by the number of images", columns)
    for method in LEARNED_METHODS:
        columns = {
            name: summarize_seeds(directory, f"ramp-{method}-256-", name, LEARNED_SEEDS) for name in LEARNED_SCORES
        }
        print_table(f"The methods beside {method}", columns)


def print_learned_tasks(runs_directory: Path) -> None:
    for method in LEARNED_METHODS:
        columns = {
            f"{task}, {count}": summarize_learned_runs([runs_directory / f"learned/{method}-{task}-{count}"], method)
            for task, count in product(LINEAR_TASKS, LEARNED_EPOCHS)
        }
        print_table(f"{method} on the linear tasks, by the number of images", columns)


def print_roar(runs_directory: Path) -> None:
    """Print each task's tables."""
    directories = {task: runs_directory / "roar" / task / "roar" for task in TASKS}
    correlations = {}
    for task, directory in directories.items():
        if not (directory / "correlations.csv").exists():
            print(f"\nThe task {task} has not finished.")
            continue
        gains = pd.read_csv(directory / "gains.csv")
        columns = {
            f"{mode}, {fill}": {row.method: f"{row.gain:.3f} ± {row.high - row.gain:.3f}" for row in rows.itertuples()}
            for (mode, fill), rows in gains.groupby(["mode", "fill"], sort=False)
        }
        print_table(f"Gain over random removal on {task}", columns)
        table = pd.read_csv(directory / "correlations.csv")
        correlations[task] = table.set_index(table["metric"] + ": " + table["mode"] + ", " + table["fill"]).sort_index()
    columns = {
        task: {row.Index: f"{row.correlation:.2f} ({row.low:.2f} to {row.high:.2f})" for row in table.itertuples()}
        for task, table in correlations.items()
    }
    print_table("Rank correlations", columns)


def main() -> None:
    printers = print_shapeval_tables, print_tasks, print_photos, print_cpda_figures, print_pets
    printers += print_roar, print_learned_ramp, print_learned_tasks
    groups = {printer.__name__.removeprefix("print_"): printer for printer in printers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(groups), help=", ".join(groups))
    parser.add_argument("--runs", type=Path, default="runs/experiments")
    args = parser.parse_args()
    print("Means ± half the 95% interval: over the seeds on synthetic data, and over images elsewhere.")
    for group in args.groups:
        groups[group](args.runs)


if __name__ == "__main__":
    main()
