"""The stages of ``shapeval train`` that fit the learned explainers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning import Trainer

from shapeval.callbacks.checkpoints import AtomicCheckpointIO, ResumableEarlyStopping
from shapeval.commands.fitting import fit_module, get_checkpoint_paths, replace_damaged_checkpoints
from shapeval.distributed import ProcessGroup
from shapeval.errors import ShapevalError
from shapeval.evaluation import Evaluator, Plan
from shapeval.explainers.learned import CXPlain, FastShap, LearnedExplainer
from shapeval.explainers.learned_checkpoint import METADATA_KEY
from shapeval.explainers.occlusion import Occlusion
from shapeval.explainers.partition import PartitionShap
from shapeval.hashing import hash_json, hash_weights
from shapeval.jobs.dataset_evaluation import DatasetEvaluation
from shapeval.loading.weights import read_checkpoint
from shapeval.models.cxplain import CXPlainModule, CXPlainOptions
from shapeval.models.fastshap import FastShapModule, FastShapOptions, SurrogateModule
from shapeval.models.learned_explainer import EVALUATION_COUNT_KEY, ExplainerModule, ExplainerOptions, GameModule
from shapeval.perturbations import get_perturbation
from shapeval.storage import RunDirectory, archive_stale_results, diff_identities, file_names, read_json, write_json

EXPLAINER_OPTIONS: dict[str, type[ExplainerOptions]] = {"fastshap": FastShapOptions, "cxplain": CXPlainOptions}
STOPPING_OPTIONS = {"max_epochs", "patience"}
"""The options that may change when a run is resumed."""


class ExplainerTraining:
    """Train one learned explainer for the classifier of ``evaluation``. The constructor rejects invalid input.

    Args:
        name: A key of ``EXPLAINER_OPTIONS``.
        options: The value of the command's option of that name.
        evaluation: The classifier, the data and the reference set.
        is_first_model: Whether the job trains no model before it. Its checkpoints then have no subdirectory.
    """

    def __init__(self, name: str, options: dict[str, Any], evaluation: DatasetEvaluation, is_first_model: bool) -> None:
        if name in evaluation.plan.explainers:
            raise ShapevalError(f"--{name} adds the method '{name}'. Give the entry in --methods another label.")
        self.name = name
        self.options = EXPLAINER_OPTIONS[name](**options)
        self.evaluation = evaluation
        self._subdirectory = Path(file_names.CHECKPOINTS_DIRECTORY, "" if is_first_model else name)
        self._create_modules()

    def check_recipe(self, run_directory: RunDirectory) -> None:
        """On rank 0, raise if the run has a checkpoint of this explainer with other options."""
        directory = run_directory.path / self._subdirectory
        recipe_path = directory / file_names.RECIPE_FILE
        if recipe_path.exists() and any(directory.rglob("*.ckpt")):
            run_directory.raise_on_mismatch(
                diff_identities(read_json(recipe_path)["options"], self._describe_options())
            )

    def train_explainer(
        self,
        run_directory: RunDirectory,
        process_group: ProcessGroup,
        create_trainer: Callable[[int | None], Trainer],
        patience: int,
        image_hashes: set[str],
    ) -> LearnedExplainer:
        """Start or resume training on all ranks, and return the method with the lowest validation loss.

        Args:
            run_directory: The run.
            process_group: The ranks.
            create_trainer: Returns a new trainer, with another ``max_epochs`` unless its argument is None.
            patience: The early stopping patience, unless the options set one.
            image_hashes: The hashes of the training and validation images.
        """
        directory = run_directory.path / self._subdirectory
        surrogate_directory = directory / file_names.SURROGATE_DIRECTORY
        patience = self.options.patience or patience

        def fit(module: GameModule, trainer: Trainer, checkpoint_directory: Path) -> int:
            """Train ``module``, and return the cost of all its epochs, including those after the best one."""
            if process_group.is_global_zero:
                checkpoint_directory.mkdir(parents=True, exist_ok=True)
                replace_damaged_checkpoints(run_directory.path, checkpoint_directory)
            process_group.wait_at_barrier()
            early_stopping = ResumableEarlyStopping(module.monitor, patience=patience)
            fit_module(trainer, module, self.evaluation.datamodule, checkpoint_directory, early_stopping, process_group)
            return read_checkpoint(get_checkpoint_paths(checkpoint_directory)[1])[EVALUATION_COUNT_KEY]

        module, surrogate_module = self._create_modules()
        teacher_hashes = {"classifier": module.metadata.model.weights_hash}
        if surrogate_module is not None:
            assert isinstance(module, FastShapModule)
            self._register_recipe(run_directory, surrogate_directory, teacher_hashes, process_group)
            evaluation_count = fit(surrogate_module, create_trainer(self.options.max_epochs), surrogate_directory)
            surrogate_module.to(module.example.image.device)
            module.use_surrogate(surrogate_module.surrogate, evaluation_count)
            teacher_hashes["surrogate"] = hash_weights(surrogate_module.network)
        self._register_recipe(run_directory, directory, teacher_hashes, process_group)
        trainer = create_trainer(self.options.max_epochs)
        module.training_image_hashes = image_hashes
        module.image_count = len(self.evaluation.data.get_training_items("train"))
        self._prepare_engine(module, patience, trainer)
        evaluation_count = fit(module, trainer, directory)
        best_path, _ = get_checkpoint_paths(directory)
        process_group.wait_at_barrier()
        if process_group.is_global_zero:
            _store_total_cost(module, best_path, evaluation_count)
        process_group.wait_at_barrier()
        if isinstance(module, CXPlainModule):
            return CXPlain(checkpoint=best_path)
        is_stored = module.metadata.game.perturbation_name is not None
        return FastShap(checkpoint=best_path, perturbation=None if is_stored else module.perturbation)

    def _create_modules(self) -> tuple[ExplainerModule, SurrogateModule | None]:
        example = self.evaluation.create_evaluator().example
        with example.predictor.activate():
            example.target_indices  # noqa: B018  The variants of a query need its targets.
        if isinstance(self.options, CXPlainOptions):
            return CXPlainModule(example, self.options), None
        assert isinstance(self.options, FastShapOptions)
        surrogate_module = SurrogateModule(example, self.options) if self.options.surrogate else None
        return FastShapModule(example, self.options), surrogate_module

    def _describe_options(self) -> dict[str, Any]:
        options = self.options.model_dump(exclude=STOPPING_OPTIONS)
        options["perturbation"] = get_perturbation(self.options.perturbation).describe()
        if self.name == "fastshap":
            options["output"] = self.evaluation.plan.output
        options["background"] = self.evaluation.use_background
        return {f"{self.name}.{name}": value for name, value in options.items()}

    def _register_recipe(
        self, run_directory: RunDirectory, directory: Path, teacher_hashes: dict[str, str], process_group: ProcessGroup
    ) -> None:
        """Record what the checkpoints in ``directory`` depend on. Archive them if a model was trained further."""
        if not process_group.is_global_zero:
            return
        recipe_path = directory / file_names.RECIPE_FILE
        recipe = {"options": self._describe_options(), "models": hash_json(teacher_hashes)}
        if not recipe_path.exists() or diff_identities(read_json(recipe_path), recipe):
            archive_stale_results(run_directory.path, *get_checkpoint_paths(directory))
            directory.mkdir(parents=True, exist_ok=True)
            write_json(recipe_path, recipe, indent=1)

    def _prepare_engine(self, module: ExplainerModule, patience: int, trainer: Trainer) -> None:
        """Select the precision as for the direct method, and a backend that the shortest training repays."""
        example = module.example
        predictor = example.predictor
        direct_method = Occlusion() if module.has_fixed_targets else PartitionShap(perturbation="mean")
        plan = Plan([direct_method], output=predictor.output, precision=self.evaluation.plan.precision)
        evaluator = Evaluator(plan, predictor.classifier, example.reference, example.host_sample)
        module.compute_precision = evaluator.create_steps()[0][0].compute_precision
        epoch_count = 1 if module.has_fixed_targets else min(patience + 1, max(1, trainer.max_epochs or 1))
        evaluation_count = epoch_count * module.image_count * module.count_evaluations()[0] // trainer.world_size
        predictor.expect_evaluations(module.compute_precision, "scores", evaluation_count)


def _store_total_cost(module: ExplainerModule, best_path: Path, evaluation_count: int) -> None:
    """Make the best checkpoint report the cost of the whole training."""
    checkpoint = read_checkpoint(best_path)
    record = checkpoint[METADATA_KEY]
    summary = module.summarize_training(record["summary"]["loss_ratio"], evaluation_count).model_dump()
    if summary != record["summary"]:
        record["summary"] = summary
        AtomicCheckpointIO().save_checkpoint(checkpoint, best_path)
