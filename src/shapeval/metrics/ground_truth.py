"""The distance of a map from the ground truth. Maps and truths are ``(T, H, W)``."""

import torch
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.metrics.base import MapOnlyMetric, Measurement
from shapeval.query import Query


def compute_residual(maps: Tensor, truth: Tensor) -> Tensor:
    """Return ``|truth - map / max|map||`` per pixel, with 0 / 0 = 0.

    >>> compute_residual(torch.tensor([[[4.0, -1.0]]]), torch.tensor([[[1.0, -1.0]]])).tolist()
    [[[0.0, 0.75]]]
    """
    peak = maps.abs().amax((1, 2), keepdim=True)
    return (truth - maps.double() / torch.where(peak > 0, peak, 1)).abs()


def compute_correlation(maps: Tensor, truth: Tensor) -> Tensor:
    """Return Pearson's correlation, ``(T,)``. It is 0 for a constant map."""
    first = maps.flatten(1).double()
    second = truth.flatten(1).double()
    is_constant = (first.amax(1) == first.amin(1)) | (second.amax(1) == second.amin(1))
    first = first - first.mean(1, keepdim=True)
    second = second - second.mean(1, keepdim=True)
    return torch.where(is_constant, 0, (first * second).sum(1) / (first.norm(dim=1) * second.norm(dim=1)))


def compute_sign_agreement(maps: Tensor, truth: Tensor) -> Tensor:
    """Return the fraction of the pixels with a non-zero truth at which the map has the same sign, ``(T,)``."""
    agreement_count = (maps.sign() * truth.sign() > 0).sum((1, 2))
    return agreement_count.double() / (truth != 0).sum((1, 2)).clamp(min=1)


class GroundTruthMetric(MapOnlyMetric):
    """A score of a map against the sample's ground truth."""

    def check(self, query: Query) -> None:
        class_count = len(self._require_truth(query))
        if class_count != len(query.logits):
            raise ShapevalError(f"The truth has {class_count} classes, but the model has {len(query.logits)}.")

    def get_target_truth(self, query: Query, maps: Tensor) -> Tensor:
        """Return the ground truth of the explained classes, on the device of ``maps``."""
        return self._require_truth(query)[query.target_indices].to(maps.device)

    def _require_truth(self, query: Query) -> Tensor:
        sample = query.host_sample
        if sample.truth is None:
            raise ShapevalError(
                f"Metric '{self.label}' requires ground-truth maps, but sample '{sample.name}' has truth=None. "
                "The datasets SHAPEval and Task have them."
            )
        return sample.truth


class Residual(GroundTruthMetric):
    """The residual's mean, sum and standard deviation, and two scores that do not depend on the map's scale."""

    cache_name = "Residual"

    def __init__(self) -> None:
        residuals = dict.fromkeys(["residual", "residual_sum", "residual_std"], False)
        super().__init__(residuals | {"correlation": True, "sign_agreement": True})

    def measure(self, query: Query, maps: Tensor) -> Measurement:
        truth = self.get_target_truth(query, maps)
        residual = compute_residual(maps, truth).flatten(1)
        return Measurement(
            {
                "residual": residual.mean(1),
                "residual_sum": residual.sum(1),
                "residual_std": residual.std(1, correction=0),
                "correlation": compute_correlation(maps, truth),
                "sign_agreement": compute_sign_agreement(maps, truth),
            }
        )


class PositiveResidual(GroundTruthMetric):
    """The mean residual with truth and map clipped at 0, as the MDP paper scores CAMs."""

    cache_name = "PositiveResidual"

    def __init__(self) -> None:
        super().__init__({"residual_positive": False})

    def measure(self, query: Query, maps: Tensor) -> Measurement:
        truth = self.get_target_truth(query, maps)
        return Measurement({self.label: compute_residual(maps.clamp(min=0), truth.clamp(min=0)).mean((1, 2))})
