"""``shapeval train``."""

import sys
from dataclasses import replace
from typing import Any

from lightning import Trainer

from shapeval.callbacks.checkpoints import ResumableEarlyStopping
from shapeval.callbacks.signals import InterruptOnSignal
from shapeval.commands.explainer_training import EXPLAINER_OPTIONS, ExplainerTraining
from shapeval.commands.fitting import fit_module, replace_damaged_checkpoints
from shapeval.commands.job import EvaluationJob
from shapeval.commands.roar import run_roar
from shapeval.commands.settings import JobCLI, suppress_lightning_messages
from shapeval.distributed import ProcessGroup
from shapeval.distributed.lightning_compat import add_callbacks
from shapeval.errors import ShapevalError
from shapeval.evaluation import build_run_identity
from shapeval.hashing import hash_json
from shapeval.jobs.roar import RoarExperiment, RoarOptions
from shapeval.jobs.training_images import hash_items, hash_training_names, read_training_hashes
from shapeval.storage import RunDirectory, file_names
from shapeval.text import escape_control_characters

RECIPE_IDENTITY_KEYS = ("model", "mean", "std", "size", "head", "data", "seed")


class TrainingJob(EvaluationJob):
    """Fit the model and the learned explainers, then evaluate the weights with the lowest validation loss."""

    is_training = True

    def __init__(self, cli: JobCLI) -> None:
        self.trains_classifier = not cli.config.freeze_classifier
        explainer_names = [name for name in EXPLAINER_OPTIONS if cli.config[name] is not None]
        if not self.trains_classifier:
            if not explainer_names or cli.config.roar is not None:
                raise ShapevalError("--freeze_classifier true needs --fastshap or --cxplain, and excludes --roar.")
            cli.data = cli.data.with_optional_labels()
        super().__init__(cli)
        self.first_explainer_name = None if self.trains_classifier else explainer_names[0]
        self.explainer_trainings = [
            ExplainerTraining(name, cli.config[name], self.evaluation, name == self.first_explainer_name)
            for name in explainer_names
        ]
        self.roar = None if cli.config.roar is None else RoarExperiment(self.evaluation, RoarOptions(**cli.config.roar))
        self._image_hashes: set[str] = set()

    def initialize_run(self, run_directory: RunDirectory) -> None:
        identity = build_run_identity(self.evaluation.create_evaluator(), self.evaluation.get_data_identity())
        recipe = {key: identity[key] for key in RECIPE_IDENTITY_KEYS} | {
            "initial weights": identity["weights"],
            "training images": hash_training_names(self.data),
            "batch size": self.data.batch_size,
        }
        if self.trains_classifier:
            recipe |= {"lr": self.module.lr, "trunk_lr": self.module.trunk_lr}
        else:
            recipe |= {"trained explainer": self.first_explainer_name}
        run_directory.register_training(recipe, identity)
        for training in self.explainer_trainings:
            training.check_recipe(run_directory)
        self.evaluation.restore_reference(run_directory)
        self._register_images(run_directory)
        replace_damaged_checkpoints(run_directory.path, run_directory.path / file_names.CHECKPOINTS_DIRECTORY)

    def run_stages(self, run_directory: RunDirectory, process_group: ProcessGroup) -> int:
        accuracy = self._train_classifier(run_directory, process_group) if self.trains_classifier else None
        self._train_explainers(run_directory, process_group)
        if process_group.is_global_zero:
            self.register_evaluation(run_directory)
            run_directory.update_manifest(test_accuracy=accuracy, not_trained_on=self.datamodule.skipped)
            for name, reason in self.datamodule.skipped.items():
                print(escape_control_characters(f"Skipped {name}: {reason}"), file=sys.stderr)
        process_group.wait_at_barrier()
        exit_code = super().run_stages(run_directory, process_group)
        if self.roar is not None:
            self.module.to(self.trainer.strategy.root_device)
            run_roar(self.roar, run_directory, process_group, self.trainer.world_size)
        return exit_code

    def _train_classifier(self, run_directory: RunDirectory, process_group: ProcessGroup) -> float | None:
        """Fit the classifier, and return its accuracy on the test split, or None if that has no labels."""
        early_stopping = ResumableEarlyStopping("val/loss", patience=int(self.config.patience))
        checkpoint_directory = run_directory.path / file_names.CHECKPOINTS_DIRECTORY
        fit_module(self.trainer, self.module, self.datamodule, checkpoint_directory, early_stopping, process_group)
        results = self.trainer.test(self.module, self.datamodule.build_labelled_loader("test"), verbose=False)
        return results[0].get("test/accuracy") if results else None

    def _train_explainers(self, run_directory: RunDirectory, process_group: ProcessGroup) -> None:
        """Fit the learned explainers, and add them to the plan."""
        for training in self.explainer_trainings:
            self.module.to(self.trainer.strategy.root_device)
            self.evaluation.reference = process_group.broadcast_object(replace(self.evaluation.reference))
            self.evaluation.plan.explainers[training.name] = training.train_explainer(
                run_directory, process_group, self._create_trainer, int(self.config.patience), self._image_hashes
            )

    def _create_trainer(self, max_epochs: int | None) -> Trainer:
        """Return a trainer for an explainer. If the job trains the classifier, the user's callbacks belong to that."""
        overrides: dict[str, Any] = {"logger": self.trainer.loggers or False}
        if self.trains_classifier:
            overrides["callbacks"] = None
        trainer = self.cli.create_trainer(**overrides, max_epochs=max_epochs or self.trainer.max_epochs)
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        add_callbacks(trainer, *(callback for callback in callbacks if isinstance(callback, InterruptOnSignal)))
        return trainer

    def _register_images(self, run_directory: RunDirectory) -> None:
        """Record the contents of the training and validation images, or raise if a checkpoint has used others."""
        items = [*self.data.get_training_items("train"), *self.data.get_training_items("val")]
        item_hashes = hash_items(self.data, items)
        content_hash = hash_json(item_hashes, [item.label for item in items])
        manifest = run_directory.read_manifest()
        if manifest.training_content_hash is not None:
            has_changed = manifest.training_content_hash != content_hash
        else:  # Version 0.1 stored only the training images that are in the reference set.
            reference_entry = run_directory.describe_reference(self.evaluation.reference)
            has_changed = run_directory.read_reference() is not None and reference_entry.changed_hash is not None
        if has_changed and any((run_directory.path / file_names.CHECKPOINTS_DIRECTORY).glob("*.ckpt")):
            run_directory.raise_on_mismatch(
                {"training images": "the training or validation images have changed since the checkpoint was saved"}
            )
        run_directory.update_manifest(training_content_hash=content_hash)
        # A duplicate in the test split stays, so that an evaluation of the checkpoint has this run's samples.
        test_hashes = hash_items(self.data, self.data.get_items("test"))
        inherited_hashes = read_training_hashes(self.cli.model_config)
        self._image_hashes = set(item_hashes).difference(test_hashes)
        self.module.training_image_hashes = self._image_hashes | inherited_hashes


def run_command(arguments: list[str]) -> int:
    """Run ``shapeval train`` with these command-line ``arguments``, and return the exit code."""
    with suppress_lightning_messages():
        return TrainingJob(JobCLI("train", arguments)).run()
