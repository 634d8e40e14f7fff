"""The training of FastSHAP (Jethani et al. 2022), and of its optional surrogate."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import kl_div, logsigmoid, mse_loss

from shapeval.classifier import Classifier
from shapeval.explainers.learned import NETWORK_COST, copy_classifier, score_empty_coalition
from shapeval.explainers.learned_checkpoint import SURROGATE_KEY, TrainingSummary
from shapeval.explainers.partition import PartitionShap
from shapeval.hashing import hash_json, hash_tensors
from shapeval.inference import Predictor, ScoreTask, gather_tasks, run_lockstep
from shapeval.models.config import MAX_LEARNING_RATE
from shapeval.models.learned_explainer import Batch, ExplainerModule, ExplainerOptions, GameModule
from shapeval.perturbations import ConstantColour, Marginal, MeanColour, Road
from shapeval.query import Query
from shapeval.seeding import create_generator, seed_global_rng

MIN_SCALE = 1e-12


class FastShapOptions(ExplainerOptions):
    """The options of ``--fastshap``.

    Attributes:
        coalitions: The number of coalitions per image and epoch, in complementary pairs.
        top_classes: The number of each image's highest-scoring classes to train on.
        surrogate: Whether to explain a copy of the classifier that is first trained to imitate it under random masks.
        surrogate_lr: Adam's learning rate for that copy.
    """

    coalitions: int = Field(32, ge=2, le=4096, multiple_of=2)
    top_classes: int = Field(5, ge=1)
    surrogate: bool = False
    surrogate_lr: float = Field(1e-4, ge=0, le=MAX_LEARNING_RATE)


def draw_coalitions(sizes: Tensor, cell_count: int, generator: torch.Generator) -> Tensor:
    """Draw a uniformly random coalition of each of the ``sizes``, as ``(len(sizes), cell_count)`` bool."""
    return torch.rand(len(sizes), cell_count, generator=generator).argsort(1) < sizes[:, None]


def draw_shapley_coalitions(coalition_count: int, cell_count: int, generator: torch.Generator) -> Tensor:
    """Draw coalitions of size ``k`` in proportion to ``1 / (k (d - k))``. The second half complements the first."""
    sizes = torch.arange(1, cell_count)
    indices = torch.multinomial(1 / (sizes * (cell_count - sizes)), coalition_count // 2, True, generator=generator)
    coalitions = draw_coalitions(sizes[indices], cell_count, generator)
    return torch.cat([coalitions, ~coalitions])


def compute_shapley_loss(values: Tensor, coalitions: Tensor, gains: Tensor) -> Tensor:
    """Return the mean squared error of the coalitions' sums of ``values``.

    Args:
        values: ``(N, T, cells)``.
        coalitions: ``(N, S, cells)`` bool.
        gains: ``v(s) - v(0)``, ``(N, S, T)``.
    """
    with torch.autocast(values.device.type, enabled=False):
        return mse_loss(coalitions.to(values) @ values.transpose(1, 2), gains)


class SurrogateModule(GameModule):
    """Train a copy of the classifier to give, on a masked image, the classifier's output on the whole image.

    The loss is the KL divergence or, for plain scores, the squared error. The number of kept cells is uniform. The
    batch norm statistics are frozen.

    Args:
        example: A typical query of the classifier.
        options: The training options.

    Attributes:
        surrogate: The copy, whose weights are updated in place.

    Raises:
        ShapevalError: If the classifier has no weights.
    """

    stage_name = "surrogate"

    def __init__(self, example: Query, options: FastShapOptions) -> None:
        super().__init__(example, options)
        self.lr = options.surrogate_lr
        self.surrogate = copy_classifier(example.predictor.classifier)
        self.network = self.surrogate.network.requires_grad_()

    def on_train_epoch_start(self) -> None:
        """Disable dropout, and freeze the batch norm statistics."""
        self.network.eval()

    def training_step(self, batch: Batch) -> Tensor:
        """Log and return the loss of a batch."""
        pixels = batch[0]
        with torch.autocast(self.device.type, enabled=False):
            expected = self.example.predictor.classifier.compute_logits(pixels)
            masked = torch.stack([self._mask_image(image) for image in pixels])
        loss = self._compute_divergence(self.network(masked).to(expected), expected)
        self._pending_evaluation_count += len(pixels)
        self.count_passes(len(pixels))
        self.log_loss(loss, len(pixels))
        return loss

    def validation_step(self, batch: Batch) -> None:
        """Log the loss of a batch."""
        self.training_step(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Create Adam."""
        return torch.optim.Adam(self.parameters(), self.lr)

    def _mask_image(self, image: Tensor) -> Tensor:
        seed = int(hash_json(self.example.seed, hash_tensors(image), self.get_draw_key())[:8], 16)
        generator = create_generator(seed)
        size = torch.randint(self.grid.cell_count + 1, (1,), generator=generator)
        is_kept = draw_coalitions(size, self.grid.cell_count, generator).to(image.device)
        with seed_global_rng(seed, image.device):
            copies = self.perturbation(image, ~is_kept[:, self.cell_indices], self.example.reference)
        return copies[seed % len(copies)]

    def _compute_divergence(self, logits: Tensor, expected: Tensor) -> Tensor:
        head = self.surrogate.head
        if head == "scores":
            return mse_loss(logits, expected)
        if head == "softmax":
            actual_log, expected_log = (tensor.log_softmax(1) for tensor in (logits, expected))
        else:
            actual_log, expected_log = (logsigmoid(torch.cat([tensor, -tensor], 1)) for tensor in (logits, expected))
        return kl_div(actual_log, expected_log, reduction="batchmean", log_target=True)


class FastShapModule(ExplainerModule):
    """Train a network whose values sum, over a coalition ``s`` of cells, to ``v(s) - v(0)``.

    Args:
        example: A typical query of the classifier.
        options: The training options.
    """

    stage_name = "fastshap"
    has_fixed_targets = False

    def __init__(self, example: Query, options: FastShapOptions) -> None:
        super().__init__(example, options)
        self.coalition_count = options.coalitions
        self.surrogate: Classifier | None = None
        self.surrogate_evaluation_count = 0
        self.metadata.game.top_class_count = min(options.top_classes, len(self.is_class_trained))
        self._store_empty_scores()

    def use_surrogate(self, surrogate: Classifier, evaluation_count: int) -> None:
        """Explain ``surrogate``, whose training has cost ``evaluation_count``, in place of the classifier."""
        original = self.example.predictor
        predictor = Predictor(surrogate, original.example_image, original.output, original.get_batch_size())
        self.example = self.example.create_variant(predictor=predictor)
        self.surrogate = surrogate
        self.surrogate_evaluation_count = evaluation_count
        self._store_empty_scores()

    def select_target(self, label: int | None) -> str:
        return f"top-{self.metadata.game.top_class_count}"

    def count_evaluations(self) -> tuple[int, int, int]:
        empty_count = self.copy_count if self.metadata.game.empty_scores is None else 0
        direct_count = PartitionShap(perturbation=self.perturbation).estimate_evaluations(self.example)
        return self.coalition_count * self.copy_count + empty_count + 1, NETWORK_COST + empty_count + 1, direct_count

    def create_target_task(self, query: Query) -> ScoreTask[tuple[Tensor, ...]]:
        generator = create_generator(query.derive_seed(self.get_draw_key()))
        coalitions = draw_shapley_coalitions(self.coalition_count, self.grid.cell_count, generator)
        scores, original, empty = yield from gather_tasks(
            self.score_coalitions(query, coalitions), query.score_original(), self._score_empty(query)
        )
        if self.trainer.training:
            self.is_class_trained[query.target_indices] = 1
        return torch.tensor(query.target_indices), (original - empty).float(), coalitions, (scores - empty).float()

    def compute_losses(self, pixels: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return both losses, in units of the uniform map's loss on the first batch."""
        classes, totals, coalitions, gains = targets
        uniform_values = totals[..., None].expand(-1, -1, self.grid.cell_count) / self.grid.cell_count
        uniform_loss = compute_shapley_loss(uniform_values, coalitions, gains)
        scale = self.network.get_buffer("scale")
        if not scale:
            error = float(self.sum_over_ranks(uniform_loss) / self.trainer.world_size) ** 0.5
            scale.fill_(error if error > MIN_SCALE else 1)
        loss = compute_shapley_loss(self.network(pixels, classes, totals), coalitions, gains)
        return loss / scale**2, uniform_loss / scale**2

    def summarize_training(self, loss_ratio: float, evaluation_count: int) -> TrainingSummary:
        summary = super().summarize_training(loss_ratio, evaluation_count + self.surrogate_evaluation_count)
        return summary.model_copy(update={"explains_surrogate": self.surrogate is not None})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the surrogate's weights, which give ``v(1)`` and ``v(0)``."""
        super().on_save_checkpoint(checkpoint)
        if self.surrogate is not None:
            checkpoint[SURROGATE_KEY] = self.surrogate.network.state_dict()

    def _score_empty(self, query: Query) -> ScoreTask[Tensor]:
        empty_scores = self.metadata.game.empty_scores
        if empty_scores is None:
            return (yield from score_empty_coalition(query, self.perturbation))
        return torch.tensor([empty_scores[index] for index in query.target_indices], dtype=torch.float64)

    def _store_empty_scores(self) -> None:
        """Record ``v(0)`` if it is equal for all images, so that the method needs no reference set."""
        has_backgrounds = type(self.perturbation) is Marginal and self.example.reference.images is not None
        if has_backgrounds or type(self.perturbation) in (ConstantColour, MeanColour, Road):
            query = self.example.create_variant(targets=list(range(len(self.is_class_trained))))
            with query.predictor.activate():
                scores = run_lockstep(query.predictor, [score_empty_coalition(query, self.perturbation)])[0]
            self.metadata.game.empty_scores = scores.tolist()
