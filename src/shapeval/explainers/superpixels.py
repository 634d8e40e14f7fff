"""LIME and Kernel SHAP: linear models of the score over superpixels that are kept or removed."""

from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers.base import ScoreExplainer
from shapeval.inference import ScoreTask, gather_tasks, wait_for_result
from shapeval.perturbations import PerturbationOption
from shapeval.query import Query
from shapeval.seeding import create_generator, seed_global_rng
from shapeval.transfer import upload_tensor

RIDGE_PENALTY = 1.0
MAX_COALITION_ENTRIES = 100_000_000


def segment_image(image: Tensor, segment_count: int) -> Tensor:
    """Return each pixel's SLIC superpixel, ``(H, W)`` on the host. There are roughly ``segment_count``, from 0."""
    from skimage.segmentation import slic

    pixels = image.cpu().numpy()
    # SLIC measures RGB in Lab, whose lightness runs to 100. The same balance on a greyscale image needs 1/100.
    scale = 100 if len(image) == 3 else 1
    for compactness in (0.2, 1, 100):  # On noise, a low compactness gives fragments that are merged into a few.
        labels = slic(pixels, segment_count, compactness * scale, channel_axis=0)
        unique_labels, indices = np.unique(labels, return_inverse=True)
        if len(unique_labels) > segment_count / 2:
            break
    return torch.from_numpy(indices).view(image.shape[1:])


class SuperpixelExplainer(ScoreExplainer):
    """A method that fits one value per superpixel.

    Attributes:
        perturbation: What replaces removed superpixels.
        segments: The approximate number of SLIC superpixels. A sample's own regions replace them.
        max_evals: The number of masks to evaluate.
    """

    perturbation: PerturbationOption = "mean"
    segments: int = Field(50, ge=2, le=10_000)
    max_evals: int = Field(1000, ge=4, le=1_000_000)

    @model_validator(mode="after")
    def _limit_coalition_matrix(self) -> Self:
        if self.segments * self.max_evals > MAX_COALITION_ENTRIES:
            raise ValueError(
                f"segments={self.segments} times max_evals={self.max_evals} exceeds {MAX_COALITION_ENTRIES:,}"
            )
        return self

    @abstractmethod
    def sample_coalitions(self, superpixel_count: int, seed: int) -> Tensor:
        """Return ``(masks, superpixels)`` bool, true where a superpixel is kept."""

    @abstractmethod
    def fit_values(self, coalitions: Tensor, scores: Tensor, areas: Tensor, seed: int) -> Tensor:
        """Return ``(T, superpixels)``, the value of one pixel of each superpixel, from scores ``(masks, T)``."""

    def estimate_evaluations(self, query: Query) -> int:
        return self.max_evals * self.perturbation.count_copies(query.reference)

    def get_input_hash(self, query: Query) -> object:
        return query.host_sample.regions_hash

    def prefetch(self, query: Query) -> None:
        self._start_segmentation(query)

    def create_task(self, query: Query) -> ScoreTask[Tensor]:
        labels, game = yield from gather_tasks(
            wait_for_result(self._start_segmentation(query)), query.bind_perturbation(self.perturbation)
        )
        areas = labels.flatten().bincount()
        seed = self.derive_seed(query)
        coalitions = self.sample_coalitions(len(areas), seed)
        is_removed = upload_tensor(~coalitions, query.image.device)
        device_labels = upload_tensor(labels.flatten(), query.image.device)

        def make_masks(items: slice) -> Tensor:
            rows = is_removed[items]
            return rows.gather(1, device_labels.expand(len(rows), -1)).unflatten(1, labels.shape)

        scores = yield from game.score_masks(len(coalitions), make_masks)
        return self.fit_values(coalitions, scores, areas, seed).float()[:, labels]

    def _start_segmentation(self, query: Query) -> Future[Tensor]:
        if query.host_sample.regions is not None:
            return query.predictor.submit_to_host(query.host_sample.regions.cpu)
        return query.memoize(
            ("superpixels", self.segments),
            lambda: query.predictor.submit_to_host(segment_image, query.host_sample.image, self.segments),
        )


class Lime(SuperpixelExplainer):
    """LIME (Ribeiro et al. 2016), with a cosine kernel and ridge regression. A pixel shows its superpixel's weight."""

    cache_name = "Lime"

    kernel_width: PositiveFloat = 0.25

    def sample_coalitions(self, superpixel_count: int, seed: int) -> Tensor:
        coalitions = torch.randint(2, (self.max_evals, superpixel_count), generator=create_generator(seed)).bool()
        coalitions[0] = True
        return coalitions

    def fit_values(self, coalitions: Tensor, scores: Tensor, areas: Tensor, seed: int) -> Tensor:
        features = coalitions.double()
        cosine_distances = 1 - features.mean(1).sqrt()
        weights = torch.exp(-(cosine_distances**2) / (2 * self.kernel_width**2))[:, None]
        features = features - (weights * features).sum(0) / weights.sum()  # The intercept is not penalised.
        gram = features.T @ (weights * features) + RIDGE_PENALTY * torch.eye(len(areas))
        return torch.linalg.solve(gram, features.T @ (weights * (scores - scores[0]))).T


class KernelShap(SuperpixelExplainer):
    """shap's KernelExplainer, without feature selection. The map sums to ``f(x) - f(all removed)``.

    shap calls its model synchronously. So that batches can span samples, it runs twice with the same seed: first to
    record its coalitions, and then on their scores.
    """

    cache_name = "KernelShap"

    def check(self, query: Query) -> None:
        regions = query.host_sample.regions
        segment_count = self.segments if regions is None else int(regions.max()) + 1
        min_evals = 2 * segment_count + 2
        if self.max_evals < min_evals:
            raise ShapevalError(
                f"segments={segment_count} needs max_evals of at least {min_evals}, not {self.max_evals}."
            )

    def sample_coalitions(self, superpixel_count: int, seed: int) -> Tensor:
        calls = []

        def record_coalitions(coalitions: np.ndarray) -> np.ndarray:
            calls.append(coalitions > 0.5)
            return np.zeros((len(coalitions), 1))

        self._run_shap(record_coalitions, superpixel_count, seed)
        return torch.from_numpy(np.concatenate(calls))

    def fit_values(self, coalitions: Tensor, scores: Tensor, areas: Tensor, seed: int) -> Tensor:
        rows = iter(scores.numpy())
        values = self._run_shap(lambda batch: np.stack([next(rows) for _ in batch]), len(areas), seed)
        return torch.from_numpy(values).reshape(len(areas), -1).T / areas

    def _run_shap(self, model: Callable[[np.ndarray], np.ndarray], superpixel_count: int, seed: int) -> np.ndarray:
        import shap

        all_kept = np.ones((1, superpixel_count), np.float32)
        with seed_global_rng(seed, torch.device("cpu")):
            explainer = shap.KernelExplainer(model, np.zeros_like(all_kept))
            return explainer.shap_values(all_kept, nsamples=self.max_evals - 2, l1_reg=False, silent=True)
