"""Run the experiments behind docs/results.md. They resume, so they can be interrupted.

python benchmarks/experiments.py [GROUP ...] --data DIRECTORY --out runs/experiments
"""

import argparse
import shlex
from collections.abc import Iterator
from importlib import import_module
from itertools import product

SEEDS = range(5)
TASKS = ("colour", "spatial", "saturated", "interaction")
LINEAR_TASKS = TASKS[:2]
LEARNED_SEEDS = range(3)
LEARNED_EPOCHS = {256: 15, 2560: 3}
"""By the number of images."""
BEST_PATH = "checkpoints/best.ckpt"
IMAGE_OPTIONS = "--data.root {data}/imagenet-sample --model.name mobilenetv2_100 --data.limit 50"
PET_OPTIONS = "--data.root {data}/oxford-iiit-pet"


def list_shapeval_tables_jobs() -> Iterator[tuple[str, str]]:
    for seed in SEEDS:
        for grey_range in "LT":
            options = f"--data.range {grey_range} --data.limit 1 --seed {seed}"
            yield f"ramp/{grey_range}-{seed}", f"train --config mdp_table1 {options}"
            if grey_range == "L":
                yield f"ramp/{grey_range}-{seed}", f"train --config mdp_table2 {options}"


def list_tasks_jobs() -> Iterator[tuple[str, str]]:
    for seed in SEEDS:
        for task in TASKS:
            options = f"--config tasks --data.name {task} --data.limit 10 --seed {seed}"
            yield f"tasks/{task}-cnn-{seed}", f"train {options}"
            yield f"tasks/{task}-generator-{seed}", f"evaluate {options} --model.name generator"
        yield f"saturation/{seed}", f"evaluate --config cpda_saturation --seed {seed}"


def list_photos_jobs() -> Iterator[tuple[str, str]]:
    yield "photos", f"evaluate --config cpda_figure4 {IMAGE_OPTIONS}"
    yield "photos", f"evaluate --config photo_methods {IMAGE_OPTIONS}"


def list_cpda_figures_jobs() -> Iterator[tuple[str, str]]:
    coarse, wide = (f"{{{{name: cpda, patch: {side}, stride: 10, label: patch-{side}}}}}" for side in (20, 40))
    yield "photos", f"evaluate --config cpda_figure5 {IMAGE_OPTIONS} --methods '[cpda, {coarse}, {wide}]'"
    yield "two-classes", f"evaluate --config cpda_figure6 {IMAGE_OPTIONS} --methods '[{{{{name: cpda, stride: 20}}}}]'"


def list_pets_jobs() -> Iterator[tuple[str, str]]:
    yield "pets/resnet18", f"evaluate --config mdp_table3_pets {PET_OPTIONS} --model.name resnet18 --data.limit 50"
    yield "pets/vit", f"evaluate --config mdp_table3_pets {PET_OPTIONS} --data.limit 10"


def list_roar_jobs() -> Iterator[tuple[str, str]]:
    for task in TASKS:
        yield f"roar/{task}", f"train --config roar --data.name {task}"


def list_learned_ramp_jobs() -> Iterator[tuple[str, str]]:
    """Train each explainer on the paper's 256 images with its CNN, and then on 2,560 noisy images for that CNN."""
    for seed in LEARNED_SEEDS:
        for method, config in (("fastshap", "mdp_table2"), ("cxplain", "mdp_table2_cxplain")):
            options = f"train --config {config} --data.limit 1 --seed {seed}"
            yield f"learned/ramp-{method}-256-{seed}", f"{options} --methods [lime,gradcam,zero]"
            options += f" --freeze_classifier true --model.name {{out}}/learned/ramp-{method}-256-{seed}/{BEST_PATH}"
            options += f" --data.samples 2560 --data.noise 20 --{method}.max_epochs 2 --methods [zero]"
            yield f"learned/ramp-{method}-2560-{seed}", options


def list_learned_tasks_jobs() -> Iterator[tuple[str, str]]:
    """Train each explainer on the linear tasks, whose cells vary. CXPlain explains the CNNs of the group roar."""
    for task, (image_count, epoch_count) in product(LINEAR_TASKS, LEARNED_EPOCHS.items()):
        options = f"--data Task --data.name {task} --data.samples {image_count} --data.limit 50"
        options += f" --trainer.max_epochs {epoch_count} --methods [zero] --metrics [residual,residual_positive]"
        name = f"{task}-{image_count}"
        yield (
            f"learned/fastshap-{name}",
            f"train --config fastshap {options} --model.name generator --fastshap.coalitions 8",
        )
        yield (
            f"learned/cxplain-{name}",
            f"train --config cxplain {options} --model.name {{out}}/roar/{task}/{BEST_PATH}",
        )


GROUPS = {
    "shapeval_tables": list_shapeval_tables_jobs,
    "tasks": list_tasks_jobs,
    "photos": list_photos_jobs,
    "cpda_figures": list_cpda_figures_jobs,
    "pets": list_pets_jobs,
    "roar": list_roar_jobs,
    "learned_ramp": list_learned_ramp_jobs,
    "learned_tasks": list_learned_tasks_jobs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--data", default="../shared/data", help="holds imagenet-sample/ and oxford-iiit-pet/")
    parser.add_argument("--out", default="runs/experiments")
    args = parser.parse_args()
    for group in args.groups:
        for run_name, line in GROUPS[group]():
            command, *arguments = shlex.split(line.format(data=shlex.quote(args.data), out=shlex.quote(args.out)))
            arguments += ["--out", f"{args.out}/{run_name}", "--wandb", "disabled", "--pictures", "2"]
            print("shapeval", command, shlex.join(arguments), flush=True)
            exit_code = import_module(f"shapeval.commands.{command}").run_command(arguments)
            if exit_code:
                raise SystemExit(exit_code)


if __name__ == "__main__":
    main()
