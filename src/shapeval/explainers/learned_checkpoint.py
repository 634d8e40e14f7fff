"""The checkpoint of a learned explainer. Reading it runs no code from the file, and does not import Lightning."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from shapeval.classifier import Output
from shapeval.classifier.network import make_probe_input
from shapeval.errors import ShapevalError, summarize_error
from shapeval.explainers.cell_networks import CellEncoder, CellGrid, ImportanceNetwork, ShapleyNetwork
from shapeval.hashing import hash_json, hash_tensors, hash_weights
from shapeval.inference import Predictor

METADATA_KEY = "shapeval_explainer"
SURROGATE_KEY = "surrogate_state_dict"
NETWORK_PREFIX = "network."
EXPLAINER_FORMAT_VERSION = 1
MAX_GRID_SIZE = 64
PROBE_TOLERANCE = 1e-3
GridSize = Annotated[int, Field(ge=1, le=MAX_GRID_SIZE)]


class ModelSignature(BaseModel):
    """What identifies a classifier. The logits of fixed noise also cover its code and its normalisation."""

    name: str
    head: str
    weights_hash: str
    probe_logits: list[float]

    @classmethod
    def from_predictor(cls, predictor: Predictor) -> Self:
        """Describe the classifier of ``predictor``."""
        classifier = predictor.classifier
        logits = classifier.compute_logits(make_probe_input(predictor.example_image[None]))[0].tolist()
        weights_hash = hash_weights(classifier.network)
        return cls(name=classifier.name, head=classifier.head, weights_hash=weights_hash, probe_logits=logits)

    def find_difference(self, other: "ModelSignature") -> str | None:
        """Return what differs from ``other``, or None if both describe one classifier."""
        if self.weights_hash != other.weights_hash:
            return "weights"
        if self.head != other.head or len(self.probe_logits) != len(other.probe_logits):
            return "outputs"
        expected, actual = torch.tensor([self.probe_logits, other.probe_logits])
        is_equal = (expected - actual).abs().max() <= PROBE_TOLERANCE * expected.abs().max()
        return None if is_equal else "normalisation or code"


class GameSettings(BaseModel):
    """The game that an explainer was trained on.

    Attributes:
        output: The explained score.
        perturbation_name: The name of a built-in perturbation. A user's class is not stored, so it is never imported.
        perturbation_options: Its options.
        perturbation_hash: The hash of the perturbation's description.
        mdp_cell_size: The reference set's default cell size for ``mdp-cell``.
        empty_scores: Each class's ``v(0)``, if that is equal for all images.
        top_class_count: The number of each image's top classes that were trained.
    """

    output: Output
    perturbation_name: str | None = Field(pattern=r"^[\w-]+$")
    perturbation_options: dict[str, Any]
    perturbation_hash: str
    mdp_cell_size: int = Field(ge=1)
    empty_scores: list[float] | None = None
    top_class_count: int = 1


class TrainingSummary(BaseModel):
    """What training has cost and achieved.

    Attributes:
        loss_ratio: The loss on the validation images, divided by that of the uniform map.
        evaluation_count: The model evaluations of all ranks, including those for a surrogate.
        image_count: The number of training images.
        direct_evaluation_count: The evaluations per image of the method that the explainer approximates.
        break_even_image_count: The number of images from which training and explaining cost less than that method.
        explains_surrogate: Whether the maps explain a surrogate of the model.
    """

    loss_ratio: float
    evaluation_count: int
    image_count: int
    direct_evaluation_count: int
    break_even_image_count: int | None
    explains_surrogate: bool


class ExplainerMetadata(BaseModel):
    """Everything in a checkpoint that the maps depend on, besides the weights."""

    method: Literal["fastshap", "cxplain"]
    model: ModelSignature
    image_shape: tuple[int, int, int]
    grid: tuple[GridSize, GridSize]
    backbone: str | None
    game: GameSettings

    def create_network(self, is_pretrained: bool = False) -> ShapleyNetwork | ImportanceNetwork:
        """Build the untrained network. It draws from torch's global generator."""
        encoder = CellEncoder(self.image_shape, self.grid, self.backbone, is_pretrained)
        if self.method == "cxplain":
            return ImportanceNetwork(encoder)
        return ShapleyNetwork(encoder, len(self.model.probe_logits))


class TrainingRecord(BaseModel):
    """The entry ``METADATA_KEY`` of a checkpoint.

    Attributes:
        format: The version of this structure.
        metadata: What the maps depend on.
        summary: The cost and the held-out loss.
        trained_classes: The indices of the classes that were among a training image's top classes.
        training_images: The space-separated hashes of the training and validation images.
    """

    format: int = EXPLAINER_FORMAT_VERSION
    metadata: ExplainerMetadata
    summary: TrainingSummary
    trained_classes: list[int]
    training_images: str


@dataclass(frozen=True)
class ExplainerCheckpoint:
    """A loaded checkpoint, on the CPU.

    Attributes:
        record: Its metadata.
        network: The trained network, in eval mode.
        grid: The cells of its maps.
        surrogate_weights: The state dict of the surrogate, or an empty one.
        content_hash: The hash of everything that the maps depend on.
    """

    record: TrainingRecord
    network: ShapleyNetwork | ImportanceNetwork
    grid: CellGrid
    surrogate_weights: dict[str, Tensor]
    content_hash: str


def read_explainer_checkpoint(path: Path, method: str) -> ExplainerCheckpoint:
    """Read a checkpoint of ``method``, with ``weights_only=True``.

    Raises:
        ShapevalError: If the file is missing or corrupt, belongs to another method, or has a newer format.
    """
    hint = f"Pass a best.ckpt from 'shapeval train --config {method}'."
    if not path.is_file():
        raise ShapevalError(f"The checkpoint '{path}' is not a file. {hint}")
    try:
        content = torch.load(path, "cpu", weights_only=True)
        if not isinstance(content, dict) or METADATA_KEY not in content:
            raise ShapevalError("it holds no learned explainer")
        if content[METADATA_KEY]["format"] > EXPLAINER_FORMAT_VERSION:
            raise ShapevalError("a newer shapeval wrote it")
        record = TrainingRecord.model_validate(content[METADATA_KEY])
        metadata = record.metadata
        if metadata.method != method:
            raise ShapevalError(f"it belongs to {metadata.method}")
        with torch.random.fork_rng([]), torch.inference_mode(False):
            network = metadata.create_network().eval().requires_grad_(False)
        weights = {key.removeprefix(NETWORK_PREFIX): tensor for key, tensor in content["state_dict"].items()}
        network.load_state_dict(weights)
    except Exception as error:  # The deserializer and the validator have their own exception types.
        reason = summarize_error(error).split(". ")[0]
        raise ShapevalError(f"Cannot use the checkpoint '{path}': {reason}. {hint}") from error
    surrogate_weights = content.get(SURROGATE_KEY, {})
    content_hash = hash_json(metadata.model_dump(), hash_tensors(*weights.values(), *surrogate_weights.values()))
    grid = CellGrid(metadata.image_shape[1:], metadata.grid)
    return ExplainerCheckpoint(record, network, grid, surrogate_weights, content_hash)
