"""The training of CXPlain (Schwab and Karlen 2019)."""

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from shapeval.errors import ShapevalError
from shapeval.explainers.learned import NETWORK_COST, check_single_class_target
from shapeval.inference import Predictor, ScoreTask, gather_tasks
from shapeval.models.learned_explainer import ExplainerModule, ExplainerOptions
from shapeval.query import Query

MIN_LOSS_INCREASE = 1e-7


class CXPlainOptions(ExplainerOptions):
    """The options of ``--cxplain``."""


class CXPlainModule(ExplainerModule):
    """Train a network, by KL divergence, to each cell's share of the increase in the loss when it is removed alone.

    Args:
        example: A typical query of the classifier, with the targets that the method will be asked for.
        options: The training options.

    Raises:
        ShapevalError: If the model has no probabilities, or the target is neither the label nor the prediction.
    """

    stage_name = "cxplain"
    has_fixed_targets = True

    def __init__(self, example: Query, options: CXPlainOptions) -> None:
        original = example.predictor
        if original.classifier.head == "scores":
            raise ShapevalError(f"cxplain needs probabilities, but '{original.classifier.name}' has head='scores'.")
        with original.activate():
            check_single_class_target(example)
        predictor = Predictor(original.classifier, original.example_image, "probability", original.get_batch_size())
        super().__init__(example.create_variant(predictor=predictor), options)

    def count_evaluations(self) -> tuple[int, int, int]:
        occlusion_count = self.grid.cell_count * self.copy_count + 1
        return occlusion_count, NETWORK_COST, occlusion_count

    def create_target_task(self, query: Query) -> ScoreTask[tuple[Tensor, ...]]:
        coalitions = ~torch.eye(self.grid.cell_count, dtype=torch.bool)
        original, scores = yield from gather_tasks(query.score_original(), self.score_coalitions(query, coalitions))
        log_probabilities = torch.cat([original, scores[:, 0]]).clamp(min=torch.finfo(torch.float64).tiny).log()
        increases = (log_probabilities[0] - log_probabilities[1:]).clamp(min=MIN_LOSS_INCREASE)
        return ((increases / increases.sum()).float(),)

    def compute_losses(self, pixels: Tensor, *targets: Tensor) -> tuple[Tensor, Tensor]:
        (shares,) = targets
        uniform = torch.zeros_like(shares).log_softmax(1)
        return kl_div(self.network(pixels), shares, reduction="batchmean"), kl_div(
            uniform, shares, reduction="batchmean"
        )
