"""What the LightningModules of the learned explainers share: targets from the engine, the cost and the checkpoint."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from pydantic import Field, field_validator
from torch import Tensor

from shapeval.explainers.base import BACKWARD_COST
from shapeval.explainers.cell_networks import CellGrid
from shapeval.explainers.learned import NETWORK_COST
from shapeval.explainers.learned_checkpoint import (
    METADATA_KEY,
    ExplainerMetadata,
    GameSettings,
    GridSize,
    ModelSignature,
    TrainingRecord,
    TrainingSummary,
)
from shapeval.hashing import hash_json, hash_tensors
from shapeval.inference import ComputePrecision, ScoreTask, run_lockstep
from shapeval.models.config import MAX_LEARNING_RATE
from shapeval.options import Options
from shapeval.perturbations import Perturbation, get_perturbation
from shapeval.query import Query, create_queries, predict_queries
from shapeval.sample import Sample
from shapeval.seeding import seed_global_rng
from shapeval.transfer import upload_tensor

EVALUATION_COUNT_KEY = "evaluation_count"
Batch = tuple[Tensor, Tensor]
"""Pixels ``(N, C, H, W)``, and class indices ``(N,)`` that are negative where unknown."""


class ExplainerOptions(Options):
    """The training options that the learned explainers share.

    Attributes:
        perturbation: What replaces removed cells.
        grid: The number of cells along each side, or ``[rows, columns]``.
        backbone: The name of a pretrained timm CNN whose frozen features the network also receives.
        lr: Adam's learning rate.
        max_epochs: It replaces ``--trainer.max_epochs``, which then applies to the classifier alone.
        patience: It replaces ``--patience`` in the same way.
    """

    perturbation: str | dict[str, Any] = "mean"
    grid: GridSize | tuple[GridSize, GridSize] | None = None
    backbone: str | None = None
    lr: float = Field(2e-3, ge=0, le=MAX_LEARNING_RATE)
    max_epochs: int | None = Field(None, ge=1)
    patience: int | None = Field(None, ge=1)

    @field_validator("perturbation")
    @classmethod
    def _require_perturbation(cls, spec: str | dict[str, Any]) -> str | dict[str, Any]:
        get_perturbation(spec)
        return spec


class GameModule(LightningModule):
    """Train a network on a frozen classifier's response to removed cells, and count the model evaluations.

    Args:
        example: A typical query. Its predictor runs the classifier, and it gives the reference set and the seed.
        options: The training options.

    Attributes:
        evaluation_count: The model evaluations of all ranks up to the last validation.
    """

    stage_name: ClassVar[str]

    def __init__(self, example: Query, options: ExplainerOptions) -> None:
        super().__init__()
        self.example = example
        self.options = options
        self.perturbation: Perturbation = get_perturbation(options.perturbation)
        self.copy_count = self.perturbation.count_copies(example.reference)
        self.grid = CellGrid(example.image.shape[1:], options.grid)
        self.cell_indices = self.grid.cell_indices.to(example.image.device)
        self.evaluation_count = 0
        self._pending_evaluation_count = 0

    @property
    def monitor(self) -> str:
        """The logged value that early stopping and the best checkpoint minimise."""
        return f"val/{self.stage_name}_loss"

    def count_passes(self, image_count: int) -> None:
        """Add the forward passes of the trained network, and in training its backward passes, to the cost."""
        self._pending_evaluation_count += image_count * (NETWORK_COST + BACKWARD_COST * self.trainer.training)

    def get_draw_key(self) -> tuple[str, int | None]:
        """Return what seeds the random masks. Validation uses the same ones in every epoch."""
        return self.stage_name, self.current_epoch if self.trainer.training else None

    def log_loss(self, loss: Tensor, image_count: int) -> None:
        """Log the epoch's mean of ``loss`` for the current split."""
        name = f"train/{self.stage_name}_loss" if self.trainer.training else self.monitor
        self.log(name, loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=image_count)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Return the sum of every rank's ``values``, on the host."""
        return self.trainer.strategy.reduce(values.to(self.device, copy=True), reduce_op="sum").cpu()

    def on_validation_epoch_end(self) -> None:
        """Add this epoch's evaluations to ``evaluation_count``."""
        self.evaluation_count += int(self.sum_over_ranks(torch.tensor(self._pending_evaluation_count)))
        self._pending_evaluation_count = 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the cost."""
        checkpoint[EVALUATION_COUNT_KEY] = self.evaluation_count

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the cost."""
        self.evaluation_count = checkpoint[EVALUATION_COUNT_KEY]


class ExplainerModule(GameModule):
    """Train the network of a learned explainer, and write the checkpoint that its method reads.

    Args:
        example: A typical query of the classifier.
        options: The training options.

    Attributes:
        compute_precision: The precision of the model evaluations.
        training_image_hashes: The hashes of the training and validation images, for the checkpoint.
        image_count: The number of training images, for the checkpoint.
    """

    has_fixed_targets: ClassVar[bool]
    """Whether an image's training targets are equal in every epoch, and so are computed once."""

    def __init__(self, example: Query, options: ExplainerOptions) -> None:
        super().__init__(example, options)
        self.compute_precision: ComputePrecision = "fp32"
        self.training_image_hashes: set[str] = set()
        self.image_count = 0
        self.metadata = ExplainerMetadata.model_validate(
            {
                "method": self.stage_name,
                "model": ModelSignature.from_predictor(example.predictor),
                "image_shape": tuple(example.image.shape),
                "grid": self.grid.shape,
                "backbone": options.backbone,
                "game": self._describe_game(),
            }
        )
        with seed_global_rng(example.seed, torch.device("cpu")):
            self.network = self.metadata.create_network(is_pretrained=True)
        self.is_class_trained = torch.zeros(len(self.metadata.model.probe_logits), dtype=torch.long)
        self.loss_ratio = 1.0
        self._loss_sums = torch.zeros(2, dtype=torch.float64)
        self._cached_targets: dict[str, tuple[Tensor, ...]] = {}

    @abstractmethod
    def create_target_task(self, query: Query) -> ScoreTask[tuple[Tensor, ...]]:
        """Return the task that computes one image's training targets."""

    @abstractmethod
    def compute_losses(self, pixels: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss of the network and that of the uniform map, for the stacked ``targets``."""

    @abstractmethod
    def count_evaluations(self) -> tuple[int, int, int]:
        """Return the evaluations per image of a training step, of the trained method, and of the direct method."""

    def select_target(self, label: int | None) -> str:
        """Return the classes to train on, for an image with this ``label``."""
        return "predicted" if label is None else "label"

    def training_step(self, batch: Batch) -> Tensor:
        """Log and return the loss of a batch."""
        loss, _ = self._run_batch(batch)
        self.log_loss(loss, len(batch[0]))
        return loss

    def validation_step(self, batch: Batch) -> None:
        """Log the loss of a batch, and accumulate it with that of the uniform map."""
        losses = torch.stack(self._run_batch(batch))
        self._loss_sums += losses.cpu() * len(batch[0])
        self.log_loss(losses[0], len(batch[0]))

    def on_validation_epoch_end(self) -> None:
        """Log the held-out loss over that of the uniform map, and the cost so far."""
        super().on_validation_epoch_end()
        self.is_class_trained = self.sum_over_ranks(self.is_class_trained).clamp(max=1)
        loss, uniform_loss = self._loss_sums.tolist()
        self._loss_sums = torch.zeros(2, dtype=torch.float64)
        self.loss_ratio = loss / uniform_loss if uniform_loss > 0 else 1.0
        self.log(f"{self.monitor}_ratio", self.loss_ratio, prog_bar=True, sync_dist=True)
        self.log(f"val/{self.stage_name}_evaluations", float(self.evaluation_count), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Create Adam for the weights that are not frozen."""
        return torch.optim.Adam(filter(lambda weight: weight.requires_grad, self.parameters()), self.options.lr)

    def summarize_training(self, loss_ratio: float, evaluation_count: int) -> TrainingSummary:
        """Return the summary of a network with this held-out loss and this training cost."""
        _, learned_count, direct_count = self.count_evaluations()
        saved_count = direct_count - learned_count
        return TrainingSummary(
            loss_ratio=loss_ratio,
            evaluation_count=evaluation_count,
            image_count=self.image_count,
            direct_evaluation_count=direct_count,
            break_even_image_count=-(-evaluation_count // saved_count) if saved_count > 0 else None,
            explains_surrogate=False,
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what the method needs to run without this class."""
        super().on_save_checkpoint(checkpoint)
        checkpoint[METADATA_KEY] = TrainingRecord(
            metadata=self.metadata,
            summary=self.summarize_training(self.loss_ratio, self.evaluation_count),
            trained_classes=self.is_class_trained.nonzero()[:, 0].tolist(),
            training_images=" ".join(sorted(self.training_image_hashes)),
        ).model_dump()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the cost and the trained classes."""
        super().on_load_checkpoint(checkpoint)
        self.is_class_trained[checkpoint[METADATA_KEY]["trained_classes"]] = 1

    def _describe_game(self) -> GameSettings:
        spec = self.options.perturbation
        entry = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
        name = entry.pop("name", None)
        is_builtin = isinstance(name, str) and "." not in name and not self.perturbation.uses_plugin()
        return GameSettings(
            output=self.example.predictor.output,
            perturbation_name=name if is_builtin else None,
            perturbation_options=entry if is_builtin else {},
            perturbation_hash=hash_json(self.perturbation.describe()),
            mdp_cell_size=self.example.reference.cell,
        )

    def _run_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pixels, labels = batch
        samples = [Sample("training", image) for image in pixels.cpu()]
        label_indices = [None if label < 0 else label for label in labels.tolist()]
        keys = [
            hash_json(hash_tensors(sample.image), label) for sample, label in zip(samples, label_indices, strict=True)
        ]
        targets = self._cached_targets if self.has_fixed_targets or not self.trainer.training else {}
        missing = {key: index for index, key in enumerate(keys) if key not in targets}
        if missing:
            results = self.run_tasks(
                self.create_target_task,
                [samples[index] for index in missing.values()],
                [label_indices[index] for index in missing.values()],
            )
            targets.update(zip(missing, results, strict=True))
        self.count_passes(len(pixels))
        columns = zip(*(targets[key] for key in keys), strict=True)
        return self.compute_losses(pixels, *(torch.stack(column).to(self.device) for column in columns))

    def run_tasks(
        self, create_task: Callable[[Query], ScoreTask[Any]], samples: Sequence[Sample], labels: Sequence[int | None]
    ) -> list[Any]:
        """Run one task per sample on the engine, in batches that span the samples."""
        example = self.example
        predictor = example.predictor
        with (
            torch.autocast(predictor.device.type, enabled=False),  # Mixed precision is for the trained network.
            predictor.activate(),
            predictor.use_precision(self.compute_precision),
        ):
            queries = create_queries(predictor, samples, example.reference, labels=labels, seed=example.seed)
            for query in queries:
                query.target = self.select_target(query.label)
            predict_queries(queries)
            # A user's perturbation may draw from the global generators.
            with seed_global_rng(queries[0].derive_seed(self.get_draw_key()), predictor.device):
                results = run_lockstep(predictor, list(map(create_task, queries)))
        self._pending_evaluation_count += sum(query.evaluation_count for query in queries)
        return results

    def score_coalitions(self, query: Query, is_kept: Tensor) -> ScoreTask[Tensor]:
        """Return the ``(S, T)`` scores of the coalitions ``is_kept``, which is ``(S, cells)`` bool on the host."""
        game = yield from query.bind_perturbation(self.perturbation)
        is_removed = upload_tensor(~is_kept, query.image.device)
        return (yield from game.score_masks(len(is_removed), lambda rows: is_removed[rows][:, self.cell_indices]))
