"""FastSHAP (Jethani et al. 2022) and CXPlain (Schwab and Karlen 2019): a trained network outputs the map."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor, nn

from shapeval.classifier import Classifier
from shapeval.errors import ShapevalError, summarize_error
from shapeval.explainers.base import BatchedExplainer
from shapeval.explainers.learned_checkpoint import (
    ExplainerCheckpoint,
    GameSettings,
    ModelSignature,
    TrainingRecord,
    read_explainer_checkpoint,
)
from shapeval.hashing import hash_json
from shapeval.inference import Predictor, ScoreTask, run_lockstep
from shapeval.perturbations import Perturbation, get_perturbation
from shapeval.query import Query, predict_queries
from shapeval.reference import Reference

NETWORK_COST = 1
"""The cost of a forward pass of the explainer's network, in model evaluations."""


class LearnedExplainer(BatchedExplainer):
    """A method whose maps come from a network that ``shapeval train`` has fitted to one classifier.

    Attributes:
        checkpoint: The checkpoint file. It is read on construction, and results are stored under its content's hash.
    """

    method_name: ClassVar[str]

    checkpoint: Path
    _stored: ExplainerCheckpoint = PrivateAttr()
    _accepts_any_target: bool = PrivateAttr(False)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._stored = read_explainer_checkpoint(self.checkpoint.expanduser(), self.method_name)

    @property
    def record(self) -> TrainingRecord:
        """The checkpoint's metadata. Its ``summary`` has the held-out loss and the training cost."""
        return self._stored.record

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"checkpoint": self._stored.content_hash}

    def with_any_target(self) -> Self:
        """Return a copy that rejects no target, for a metric that tests whether a map follows the class."""
        explainer = self.model_copy()
        explainer._accepts_any_target = True
        return explainer

    def check(self, query: Query) -> None:
        self._get_network(query.predictor)
        self.check_targets([query])

    def check_targets(self, queries: Sequence[Query]) -> None:
        """Raise a ShapevalError if the network was not trained for a query's targets."""

    def run_network(self, queries: Sequence[Query], *inputs: Tensor) -> Tensor:
        """Return the network's output on the host, for the queries' images and further ``inputs`` with one row each."""
        predictor = queries[0].predictor
        network = self._get_network(predictor)
        inputs = torch.stack([query.image for query in queries]), *(tensor.to(predictor.device) for tensor in inputs)
        for query in queries:
            query.evaluation_count += NETWORK_COST

        def run_batch(rows: slice) -> Tensor:
            with torch.no_grad():
                return network(*(tensor[rows] for tensor in inputs))

        return torch.cat(list(predictor.map_batches(len(queries), run_batch, differentiable=False))).cpu()

    def prepare_group(self, queries: Sequence[Query]) -> None:
        """Validate the model and the targets of ``queries``."""
        self._get_network(queries[0].predictor)
        predict_queries(queries)
        if not self._accepts_any_target:
            self.check_targets(queries)

    def _get_network(self, predictor: Predictor) -> nn.Module:
        """Return the network on the predictor's device, or raise if it was trained for another classifier."""

        def verify_and_copy() -> nn.Module:
            metadata = self.record.metadata
            if predictor.example_image.shape != metadata.image_shape:
                raise ShapevalError(
                    f"The checkpoint '{self.checkpoint}' was trained on images of shape {metadata.image_shape}, but "
                    f"the image has {tuple(predictor.example_image.shape)}."
                )
            difference = metadata.model.find_difference(ModelSignature.from_predictor(predictor))
            if difference is not None:
                raise ShapevalError(
                    f"The checkpoint '{self.checkpoint}' was trained for another classifier: '{metadata.model.name}' "
                    f"and '{predictor.classifier.name}' differ in their {difference}. Train {self.method_name} for "
                    "this one."
                )
            network = self._stored.network
            return network if predictor.device.type == "cpu" else copy.deepcopy(network).to(predictor.device)

        return predictor.memoize(("learned_network", self._stored.content_hash), verify_and_copy)


class FastShap(LearnedExplainer):
    """Shapley values of a grid's cells, which sum to ``v(1) - v(0)`` under the perturbation of training.

    Attributes:
        perturbation: Only if training used a user's perturbation: that perturbation. A checkpoint names no class.
    """

    cache_name = "FastShap"
    method_name = "fastshap"

    perturbation: Any = None

    def __init__(self, **options: Any) -> None:
        if options.get("perturbation") is not None:
            options["perturbation"] = get_perturbation(options["perturbation"])
        super().__init__(**options)
        game = self._game
        if self.perturbation is None and game.perturbation_name is None:
            raise ShapevalError(
                f"The checkpoint '{self.checkpoint}' was trained with a user's perturbation. Pass it as the option "
                "perturbation."
            )
        if self.perturbation is not None and hash_json(self.perturbation.describe()) != game.perturbation_hash:
            raise ShapevalError(
                f"perturbation={self.perturbation!r} is not the one that the checkpoint '{self.checkpoint}' was "
                f"trained with ({game.perturbation_name or 'a class of the user'})."
            )

    @property
    def _game(self) -> GameSettings:
        return self.record.metadata.game

    def check_targets(self, queries: Sequence[Query]) -> None:
        game = self._game
        predictor = queries[0].predictor
        if predictor.output != game.output and predictor.classifier.head != "scores":
            raise ShapevalError(
                f"The checkpoint '{self.checkpoint}' explains output='{game.output}', but got '{predictor.output}'."
            )
        trained_classes = set(self.record.trained_classes)
        for query in queries:
            for target in set(query.target_indices) - trained_classes:
                if (query.logits > query.logits[target]).sum() >= game.top_class_count:
                    raise ShapevalError(
                        f"fastshap was trained on each image's top {game.top_class_count} classes. Class {target} is "
                        "not among those of this image, nor of a training image. Train with a larger "
                        "--fastshap.top_classes."
                    )

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        self.prepare_group(queries)
        rows = [query.target_indices for query in queries]
        target_count = max(map(len, rows))
        targets = torch.tensor([row + row[-1:] * (target_count - len(row)) for row in rows])
        totals = self._compute_totals(queries, targets)
        maps = self._stored.grid.spread_values(self.run_network(queries, targets, totals.float()))
        return [values[: len(row)] for values, row in zip(maps, rows, strict=True)]

    def _compute_totals(self, queries: Sequence[Query], targets: Tensor) -> Tensor:
        """Return ``v(1) - v(0)``, ``(N, T)``. The mean colour and the backgrounds are those of training."""
        game = self._game
        predictor = self._get_game_predictor(queries[0].predictor)
        variants = queries
        if predictor is not queries[0].predictor or game.empty_scores is None:
            variants = [self._create_variant(query, predictor) for query in queries]
        with predictor.activate():
            predict_queries(variants)
            logits = torch.stack([variant.logits for variant in variants])
            if game.empty_scores is not None:
                empty_scores = torch.tensor(game.empty_scores, dtype=torch.float64)[targets]
            else:
                spec = {"name": game.perturbation_name, **game.perturbation_options}
                perturbation = self.perturbation or get_perturbation(spec)
                rows = run_lockstep(predictor, [score_empty_coalition(variant, perturbation) for variant in variants])
                empty_scores = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        for query, variant in zip(queries, variants, strict=True):
            query.evaluation_count += 1 + (0 if variant is query else variant.evaluation_count)
        return predictor.classifier.convert_logits(logits, game.output).gather(1, targets) - empty_scores

    def _create_variant(self, query: Query, predictor: Predictor) -> Query:
        """Return ``query`` for the game's model and reference set."""
        variant = query.create_variant(predictor=predictor)
        variant.known_logits = query.known_logits if predictor is query.predictor else None
        if not self.uses_plugin():  # A built-in perturbation that reads more of the reference set has a constant v(0).
            variant.reference = Reference(query.reference.colour, cell=self._game.mdp_cell_size)
        return variant

    def _get_game_predictor(self, predictor: Predictor) -> Predictor:
        """Return the predictor of the surrogate, if there is one, and otherwise ``predictor``."""

        def create_predictor() -> Predictor:
            surrogate = copy_classifier(predictor.classifier)
            surrogate.network.load_state_dict(self._stored.surrogate_weights)
            batch_size = predictor.get_batch_size()
            return Predictor(surrogate, predictor.example_image, self._game.output, batch_size, predictor.on_batch)

        if not self._stored.surrogate_weights:
            return predictor
        return predictor.memoize(("surrogate", self._stored.content_hash), create_predictor)


class CXPlain(LearnedExplainer):
    """Each cell's share of the increase in the loss when it is removed alone. The map is positive and sums to 1."""

    cache_name = "CXPlain"
    method_name = "cxplain"
    backend_purpose = None

    def check_targets(self, queries: Sequence[Query]) -> None:
        for query in queries:
            check_single_class_target(query)

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        self.prepare_group(queries)
        maps = self._stored.grid.spread_values(self.run_network(queries).exp())
        return [values.expand(len(query.target_indices), -1, -1) for values, query in zip(maps, queries, strict=True)]


def check_single_class_target(query: Query) -> None:
    """Raise a ShapevalError unless the only target is the label or the prediction, as ``cxplain`` requires."""
    if query.target_indices not in ([query.label], [int(query.logits.argmax())]):
        raise ShapevalError(
            f"cxplain has one map per image, for its label or its prediction, but the targets are "
            f"{query.target_indices}. Set target to 'predicted' or 'label'."
        )


def score_empty_coalition(query: Query, perturbation: Perturbation) -> ScoreTask[Tensor]:
    """Return ``v(0)``, the ``(T,)`` scores with every pixel removed."""
    game = yield from query.bind_perturbation(perturbation)
    scores = yield from game.score_masks(1, lambda _: torch.ones_like(query.image[:1], dtype=torch.bool))
    return scores[0]


def copy_classifier(classifier: Classifier) -> Classifier:
    """Return a copy with its own weights, to become a surrogate."""
    if next(classifier.network.parameters(), None) is None:
        raise ShapevalError(f"surrogate=true needs a model with trainable weights, but '{classifier.name}' has none.")
    surrogate = copy.copy(classifier)
    try:
        surrogate.network = copy.deepcopy(classifier.network)
    except (TypeError, RuntimeError) as error:
        raise ShapevalError(f"Cannot copy the model to make a surrogate: {summarize_error(error)}") from error
    return surrogate
