"""ROAR and KAR (Hooker et al. 2019): remove or keep each method's top pixels, retrain, and measure the accuracy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from shapeval.classifier import Classifier
from shapeval.classifier.random_weights import randomise_classifier
from shapeval.data import SPLITS
from shapeval.errors import ShapevalError
from shapeval.evaluation import Evaluator, Step
from shapeval.evaluation.registration import load_registered_steps
from shapeval.explainers import Explainer
from shapeval.hashing import hash_json, hash_tensors
from shapeval.jobs.dataset_evaluation import DatasetEvaluation
from shapeval.options import Options
from shapeval.perturbations import Perturbation, instantiate_perturbation
from shapeval.sample import Sample
from shapeval.seeding import create_generator, seed_global_rng
from shapeval.storage import RunDirectory, file_names, read_json, write_json

BASELINE_LABEL = "random"
TRUTH_LABEL = "ground-truth"
MAX_VALUE_COUNT = 2**27
"""The limit of the pixel values in the dataset, and in the perturbed copies of it that are in memory at a time."""
Mode = Literal["roar", "kar"]


class RoarOptions(Options):
    """The options of ``--roar``.

    Attributes:
        fractions: The fractions of the pixels to remove (``roar``) or to keep (``kar``).
        modes: ``roar``, ``kar`` or both.
        fills: The perturbations that replace the removed pixels.
        seeds: The number of models that are trained on each perturbed dataset.
        epochs: The number of epochs of each training.
        lr: The peak learning rate of Adam's one-cycle schedule.
    """

    fractions: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field((0.1, 0.3, 0.5, 0.7, 0.9), min_length=1)
    modes: tuple[Mode, ...] = Field(("roar", "kar"), min_length=1)
    fills: tuple[str, ...] = Field(("mean", "road"), min_length=1)
    seeds: int = Field(3, ge=2, le=100)
    epochs: int = Field(4, ge=1, le=10_000)
    lr: float = Field(3e-3, gt=0, le=10)


@dataclass(frozen=True)
class Condition:
    """One perturbed copy of the dataset."""

    method: str
    fill: str
    mode: Mode
    fraction: float


def rank_pixels(maps: Tensor, seed: int) -> Tensor:
    """Return each pixel's rank in its map ``(N, H, W)``, 0 for the highest value. Ties are in a seeded random order.

    >>> rank_pixels(torch.tensor([[[0.5, -2.0, 3.0]]]), seed=0).tolist()
    [[[1, 2, 0]]]
    """
    values = maps.flatten(1)
    tie_order = torch.rand(values.shape, generator=create_generator(seed)).argsort(1)
    order = tie_order.gather(1, values.gather(1, tie_order).argsort(dim=1, descending=True, stable=True))
    return order.argsort(1).int().view_as(maps)


def build_removal_mask(ranks: Tensor, mode: Mode, fraction: float) -> Tensor:
    """Return the removed pixels: the top ``fraction`` of ``ranks`` for ``roar``, the others for ``kar``."""
    is_top = ranks < round(fraction * ranks.numel())
    return is_top if mode == "roar" else ~is_top


def retrain_classifier(
    classifier: Classifier, images: Tensor, labels: Tensor, options: RoarOptions, batch_size: int, seed: int
) -> Classifier:
    """Train a copy of ``classifier`` from random weights. A Trainer would take longer to start than this to finish."""
    assert classifier.classes is not None
    retrained = randomise_classifier(classifier, len(classifier.classes), is_head_only=False, seed=seed)
    network = retrained.network.train().requires_grad_()
    optimizer = torch.optim.Adam(network.parameters(), options.lr, fused=True)
    with seed_global_rng(seed, images.device), torch.enable_grad():
        batches = [batch for _ in range(options.epochs) for batch in torch.randperm(len(images)).split(batch_size)]
        batches = [batch for batch in batches if len(batch) > 1] or batches  # Batch norm cannot train on one image.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, len(batches) + 1)
        for batch in batches:
            optimizer.zero_grad()
            cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
            scheduler.step()
    return retrained


class RoarExperiment:
    """Retrain the model of ``evaluation`` for each of its methods, and for the ground truth if the data has one.

    The constructor validates the input and reads the data. Models are trained on the training split, and tested on
    the validation and test splits.

    Raises:
        ShapevalError: If the methods lack ``random``, there are several targets, or the data is too large.
    """

    def __init__(self, evaluation: DatasetEvaluation, options: RoarOptions) -> None:
        self.evaluation = evaluation
        self.options = options
        self.fills: dict[str, Perturbation] = dict(map(instantiate_perturbation, options.fills))
        if BASELINE_LABEL not in evaluation.plan.explainers or TRUTH_LABEL in evaluation.plan.explainers:
            raise ShapevalError(
                f"--roar needs the control '{BASELINE_LABEL}' in --methods, and no method labelled '{TRUTH_LABEL}'."
            )
        example = evaluation.create_evaluator().example
        with example.predictor.activate():
            if len(example.target_indices) != 1:
                raise ShapevalError(f"--roar needs one map per image, but --target is {evaluation.plan.target}.")
        data = evaluation.data
        items = {split: data.get_training_items(split) for split in SPLITS}
        value_count = sum(map(len, items.values())) * example.image.numel()
        if value_count > MAX_VALUE_COUNT:
            raise ShapevalError(
                f"--roar keeps the dataset in memory, and supports {MAX_VALUE_COUNT:,} pixel values, but the data has "
                f"{value_count:,}. Use fewer images or a smaller --model.size."
            )
        self.training_count = len(items["train"])
        self.samples = [data.read(item) for split in SPLITS for item in items[split]]
        if any(sample.image.shape != example.image.shape for sample in self.samples):
            raise ShapevalError("--roar needs images of one shape. Set --model.size.")
        self.labels = [evaluation.datamodule.get_label_index(sample.label) for sample in self.samples]
        self._data_hash = hash_json(hash_tensors(*(sample.image for sample in self.samples)), self.labels)

    @property
    def methods(self) -> list[str]:
        """The labels to test. Training adds the learned explainers to the plan after construction."""
        has_truth = all(sample.truth is not None for sample in self.samples)
        return [*self.evaluation.plan.explainers, *([TRUTH_LABEL] if has_truth else [])]

    def list_conditions(self) -> list[Condition]:
        """List every combination of method, fill, mode and fraction."""
        combinations = product(self.methods, self.fills, self.options.modes, self.options.fractions)
        return [Condition(*combination) for combination in dict.fromkeys(combinations)]

    def run(
        self, run_directory: RunDirectory, rank: int, world_size: int, on_progress: Callable[[int, int], None]
    ) -> None:
        """Store the accuracies of this rank's methods that the run lacks.

        Args:
            run_directory: The run, with the evaluation registered.
            rank: The index of this process.
            world_size: The number of processes.
            on_progress: Called with the number of finished conditions and their total, on this rank.
        """
        paths = self._get_result_paths(run_directory)
        methods = self.methods[rank::world_size]
        pending = [condition for condition, path in paths.items() if condition.method in methods and not path.exists()]
        evaluator = self.evaluation.create_evaluator()
        evaluator.sample_count = len(self.samples)
        steps = {step.label: step for step in load_registered_steps(evaluator, run_directory.read_manifest())[0]}
        ranks = {}
        for method in dict.fromkeys(condition.method for condition in pending):
            on_progress(0, len(pending))
            ranks[method] = rank_pixels(torch.stack(list(self._compute_maps(evaluator, steps.get(method)))), seed=0)
        datasets = self._perturb_datasets(pending, ranks)
        for index, (condition, images) in enumerate(datasets, start=1):
            paths[condition].parent.mkdir(parents=True, exist_ok=True)
            write_json(paths[condition], self._measure_accuracies(images))
            on_progress(index, len(pending))

    def read_accuracies(self, run_directory: RunDirectory) -> pd.DataFrame:
        """Return the stored results, with the columns method, fill, mode, fraction, seed and accuracy."""
        return pd.DataFrame(
            asdict(condition) | {"seed": seed, "accuracy": accuracy}
            for condition, path in self._get_result_paths(run_directory).items()
            for seed, accuracy in enumerate(read_json(path))
        )

    def _get_result_paths(self, run_directory: RunDirectory) -> dict[Condition, Path]:
        """Name each result by the hash of everything that it depends on."""
        manifest = run_directory.read_manifest()
        recipe = self.options.model_dump(include={"seeds", "epochs", "lr"})
        shared_hash = hash_json(manifest.identity, manifest.model_code_hash, self._data_hash, recipe)
        method_keys = {label: entry.key for label, entry in manifest.methods.items()} | {TRUTH_LABEL: TRUTH_LABEL}
        directory = run_directory.path / file_names.ROAR_DIRECTORY / file_names.ROAR_CONDITIONS_DIRECTORY
        paths = {}
        for condition in self.list_conditions():
            fill = self.fills[condition.fill].describe()
            key = hash_json(shared_hash, method_keys[condition.method], fill, condition.mode, condition.fraction)
            paths[condition] = directory / f"{key}.json"
        return paths

    def _compute_maps(self, evaluator: Evaluator, step: Step[Explainer] | None) -> Iterator[Tensor]:
        """Yield the ``(H, W)`` map of each sample or, without a ``step``, its ground truth."""
        group_size = evaluator.get_group_size()
        for start in range(0, len(self.samples), group_size):
            group = slice(start, start + group_size)
            with evaluator.open_group(self.samples[group], self.labels[group]) as queries:
                if step is not None:
                    evaluator.announce_work([(step, queries)], len(queries))
                targets = [outcome.get_value()[0] for _, outcome in evaluator.predict(queries)]
                if step is None:
                    maps = list(map(_get_truth, self.samples[group], targets))
                else:
                    maps = [outcome.get_value().values[0] for _, outcome in evaluator.explain(step, queries)]
            yield from maps

    def _perturb_datasets(
        self, conditions: Sequence[Condition], ranks: dict[str, Tensor]
    ) -> Iterator[tuple[Condition, Tensor]]:
        """Yield each condition with its images. An image's masks are filled together, which suits ``road``."""
        image_shape = self.samples[0].image.shape
        chunk_size = MAX_VALUE_COUNT // (len(self.samples) * image_shape.numel())
        for fill_name, fill in self.fills.items():
            selected = [condition for condition in conditions if condition.fill == fill_name]
            for start in range(0, len(selected), chunk_size):
                chunk = selected[start : start + chunk_size]
                datasets = torch.empty(len(chunk), len(self.samples), *image_shape)
                for index, sample in enumerate(self.samples):
                    masks = [build_removal_mask(ranks[item.method][index], item.mode, item.fraction) for item in chunk]
                    with seed_global_rng(index, sample.image.device):
                        images = fill(sample.image, torch.stack(masks), self.evaluation.reference)
                    copies = images.unflatten(0, (len(chunk), -1))
                    datasets[:, index] = copies[:, index % copies.shape[1]]
                yield from zip(chunk, datasets, strict=True)

    def _measure_accuracies(self, images: Tensor) -> list[float]:
        """Return the held-out accuracy of each seed's model. All conditions share the seeds, so they are paired."""
        classifier = self.evaluation.classifier
        batch_size = self.evaluation.data.batch_size
        sizes = [self.training_count, len(images) - self.training_count]
        training_images, test_images = images.to(classifier.device).split(sizes)
        training_labels, test_labels = torch.tensor(self.labels, device=classifier.device).split(sizes)
        accuracies = []
        for index in range(self.options.seeds):
            seed = int(hash_json(self.evaluation.plan.seed, "roar", index)[:8], 16)
            model = retrain_classifier(classifier, training_images, training_labels, self.options, batch_size, seed)
            logits = torch.cat([model.compute_logits(batch) for batch in test_images.split(batch_size)])
            accuracies.append((logits.argmax(1) == test_labels).double().mean().item())
        return accuracies


def _get_truth(sample: Sample, target: int) -> Tensor:
    assert sample.truth is not None
    return sample.truth[target]
