"""The grid pointing game (Böhle et al. 2021): whether a class's map finds that class among the images of others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from shapeval.explainers import Explainer
from shapeval.inference import ScoreRequest
from shapeval.metrics.base import Measurement
from shapeval.metrics.method_metric import MethodMetric, explain_variants
from shapeval.query import Query
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor

CANDIDATE_COUNT = 8
"""The number of grids per sample. The one in which the model detects the most classes is explained."""
MAX_PARTNER_CLASS_COUNT = 12
MAX_VISIBLE_RANK = 10
MIN_VISIBLE_PROBABILITY = 0.01


@dataclass
class Grid:
    """Images of different classes in one input of the model.

    Attributes:
        image: ``(C, H, W)``.
        classes: The classes that the model detects in it.
        tiles: ``(classes, H, W)`` bool on the host, the tile of each of those classes.
    """

    image: Tensor
    classes: list[int]
    tiles: Tensor


class GridPointing(MethodMetric):
    """The share of a class's positive attribution inside its tile, among four tiles or, with few classes, two.

    The tiles are the sample and confidently classified reference images. ``grid_specificity`` is that share minus the
    share that the other classes' maps put on the same tile. It is exactly 0 for a map that ignores the class.
    A sample gets no score if the model detects fewer than two classes in its grid.

    Args:
        adaptive: Whether to run on only as many samples as decide the check.
    """

    cache_name = "GridPointing"
    uses_method_precision = True

    def __init__(self, adaptive: bool = True) -> None:
        self.is_adaptive = adaptive
        super().__init__({"grid_pointing": True, "grid_specificity": True})

    def measure_method(
        self, explainer: Explainer, queries: Sequence[Query], maps: Sequence[Tensor]
    ) -> list[Measurement]:
        measurements = [Measurement() for _ in queries]
        grids = [self.get_grid(query) for query in queries]
        for class_count in range(2, 5):  # A batch needs an equal number of targets.
            selected = {index: grid for index, grid in enumerate(grids) if grid and len(grid.classes) == class_count}
            variants = [
                (queries[index], queries[index].create_variant(grid.image, grid.classes))
                for index, grid in selected.items()
            ]
            for (index, grid), values in zip(selected.items(), explain_variants(explainer, variants), strict=True):
                scores = compute_grid_scores(values, grid.tiles)[:, None].expand(-1, len(maps[index]))
                measurements[index] = Measurement(dict(zip(self.higher, scores, strict=True)))
        return measurements

    def get_grid(self, query: Query) -> Grid | None:
        """Return the sample's grid, which is the same for all methods, or None without a partner of another class."""
        with query.predictor.use_precision("fp32"):
            return query.memoize("grid", lambda: self._select_grid(query))

    def _select_grid(self, query: Query) -> Grid | None:
        own_class = int(query.logits.argmax())
        partners = query.predictor.memoize("grid_partners", lambda: _find_confident_images(query))
        images = {own_class: query.image} | {index: image for index, image in partners.items() if index != own_class}
        if len(images) < 2 or min(query.image.shape[1:]) < 2:
            return None
        tile_count = 4 if len(images) >= 4 else 2
        generator = create_generator(self.derive_seed(query))
        candidates = []
        for _ in range(CANDIDATE_COUNT):
            indices = [0, *(torch.randperm(len(images) - 1, generator=generator)[: tile_count - 1] + 1).tolist()]
            classes = [list(images)[indices[tile]] for tile in torch.randperm(tile_count, generator=generator).tolist()]
            candidates.append((classes, *tile_images([images[index] for index in classes])))
        all_logits = _compute_logits(query, torch.stack([image for _, image, _ in candidates]))
        query.evaluation_count += len(candidates)
        grids = []
        for (classes, image, tiles), logits in zip(candidates, all_logits, strict=True):
            is_visible = (logits > logits[classes, None]).sum(1) < MAX_VISIBLE_RANK
            if query.predictor.classifier.head != "scores":
                is_visible &= query.predictor.classifier.convert_logits(logits)[classes] >= MIN_VISIBLE_PROBABILITY
            grids.append(Grid(image, torch.tensor(classes)[is_visible].tolist(), tiles[is_visible]))
        return max(grids, key=lambda grid: len(grid.classes))


def tile_images(images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Shrink two or four images into one of their size, and return it with the ``(tiles, H, W)`` masks of the tiles."""
    canvas = torch.empty_like(images[0])
    tiles = torch.zeros(len(images), *canvas.shape[1:], dtype=torch.bool)

    def split_tiles(tensor: Tensor) -> list[Tensor]:
        return [tile for row in tensor.chunk(len(images) // 2, dim=-2) for tile in row.chunk(2, dim=-1)]

    for index, (image, tile) in enumerate(zip(images, split_tiles(canvas), strict=True)):
        tile.copy_(interpolate(image[None], tile.shape[1:], mode="bilinear", antialias=True)[0].clamp(0, 1))
        split_tiles(tiles[index])[index].fill_(True)
    return canvas, tiles


def compute_grid_scores(maps: Tensor, tiles: Tensor) -> Tensor:
    """Return the pointing score and the specificity of ``maps``, one per tile. No positive value counts as uniform.

    >>> maps = torch.tensor([[[3.0, 1.0]], [[1.0, 1.0]]])
    >>> compute_grid_scores(maps, torch.tensor([[[True, False]], [[False, True]]])).tolist()
    [0.625, 0.25]
    """
    positive = maps.double().clamp(min=0).flatten(1)
    positive = positive.where(positive.any(1, keepdim=True), 1)
    shares = positive @ tiles.flatten(1).double().T / positive.sum(1, keepdim=True)
    is_own = torch.eye(len(maps), dtype=torch.bool)
    return torch.stack([shares[is_own].mean(), shares[is_own].mean() - shares[~is_own].mean()])


def _find_confident_images(query: Query) -> dict[int, Tensor]:
    """Return the most confidently classified reference image of each predicted class, most confident first."""
    images = query.reference.images
    if images is None or images.shape[1:] != query.image.shape:
        return {}
    confidences, classes = query.predictor.classifier.convert_logits(_compute_logits(query, images)).max(1)
    indices: dict[int, int] = {}
    for index in confidences.argsort(descending=True, stable=True).tolist():
        indices.setdefault(int(classes[index]), index)
    selected = list(indices.items())[:MAX_PARTNER_CLASS_COUNT]
    return {class_index: upload_tensor(images[index], query.image.device) for class_index, index in selected}


def _compute_logits(query: Query, images: Tensor) -> Tensor:
    request = ScoreRequest(len(images), lambda items: upload_tensor(images[items], query.image.device), targets=None)
    return query.predictor.compute_scores([request])[0]
