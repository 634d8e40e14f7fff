"""The last feature map of a model, and the relevance of its cells to the predicted class."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shapeval.classifier.classifier import compute_log_odds
from shapeval.errors import ShapevalError
from shapeval.explainers.cams import FeaturePass
from shapeval.explainers.layer_search import find_feature_layer
from shapeval.inference import Predictor

MAX_GRID_SIDE = 16
"""A finer feature map is average-pooled to this many cells per side."""
MIN_NORMALIZED_CHANNEL_COUNT = 8
"""With fewer channels, a vector's length can be all that distinguishes a region, so it is kept."""
MIN_RELATIVE_NORM = 0.25
"""A vector below this fraction of its image's mean norm stays shorter than 1, so that noise is not amplified."""


class FeatureBatch(NamedTuple):
    """The result of one forward pass, on the host.

    Attributes:
        logits: ``(N, K)``.
        features: ``(N, h, w, C)``, clipped at 0 and, unless there are few channels, scaled to unit length.
        relevance: ``(N, h, w)``, non-negative. Each map sums to 1, or is all zero. It is zero if it was not requested.
    """

    logits: Tensor
    features: Tensor
    relevance: Tensor


class FeatureExtractor:
    """Run images through ``predictor``, which must be active, and capture the layer that a CAM would use.

    Raises:
        ShapevalError: If the model has no such layer, or ``layer_name`` is not one.
    """

    def __init__(self, predictor: Predictor, layer_name: str | None) -> None:
        self.predictor = predictor
        self._is_named_layer = layer_name is not None
        try:
            self.layer = find_feature_layer(predictor.classifier.network, predictor.example_image, layer_name)
        except ShapevalError as error:
            raise ShapevalError(f"The shortcut search reads the model's feature map, as a CAM does. {error}") from error

    def extract_features(self, images: list[Tensor], with_relevance: bool) -> FeatureBatch:
        """Run one forward pass per image ``(C, H, W)`` and, ``with_relevance``, one backward pass to the layer."""
        batches = self.predictor.map_batches(len(images), lambda rows: self._run_batch(images[rows], with_relevance))
        return FeatureBatch(*map(torch.cat, zip(*batches, strict=True)))

    def _run_batch(self, images: list[Tensor], with_relevance: bool) -> FeatureBatch:
        predictor = self.predictor
        batch = torch.stack(images).to(predictor.device)
        feature_pass = FeaturePass(predictor, self.layer, self._is_named_layer, batch)
        logits, features = feature_pass.logits, feature_pass.features
        relevance = torch.zeros_like(features[:, 0])
        if with_relevance:
            with torch.enable_grad():  # The log-odds ignore a shift of all logits.
                log_odds = compute_log_odds(logits, logits.argmax(1), predictor.classifier.head == "softmax")[:, None]
                gradient = next(feature_pass.compute_gradients(torch.zeros_like(log_odds, dtype=torch.long), log_odds))
            relevance = (gradient * features).sum(1).relu()
        grid = min(features.shape[2], MAX_GRID_SIDE), min(features.shape[3], MAX_GRID_SIDE)
        relevance = functional.adaptive_avg_pool2d(relevance, grid)
        relevance = (relevance / relevance.sum((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
        features = _normalize_vectors(functional.adaptive_avg_pool2d(features.relu(), grid).permute(0, 2, 3, 1))
        return FeatureBatch(logits.detach().cpu(), features.cpu(), relevance.cpu())


def _normalize_vectors(features: Tensor) -> Tensor:
    """Scale ``(N, h, w, C)`` to unit vectors. Otherwise the object's large activations hide a faint artefact."""
    if features.shape[3] < MIN_NORMALIZED_CHANNEL_COUNT:
        return features
    norms = features.norm(dim=3, keepdim=True)
    min_norms = MIN_RELATIVE_NORM * norms.mean((1, 2), keepdim=True)
    return features / norms.maximum(min_norms).clamp(min=torch.finfo(features.dtype).tiny)
