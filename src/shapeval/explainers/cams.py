"""Class activation maps. They are not normalised, and are upsampled bilinearly to the image."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from shapeval.errors import ShapevalError
from shapeval.explainers.backprop import (
    MAX_SAMPLE_COUNT,
    SinglePassExplainer,
    Span,
    average_over_points,
    get_differentiable_backend,
)
from shapeval.explainers.feature_extraction import FeatureLayer, capture_features
from shapeval.explainers.layer_search import find_feature_layer
from shapeval.inference import Predictor, ScoreRequest, ScoreTask, run_lockstep, wait_for_result
from shapeval.perturbations import get_perturbation
from shapeval.query import Query, cache_logits, stack_targets
from shapeval.seeding import create_generator
from shapeval.transfer import upload_stack, upload_tensor

SCORECAM_EPSILON = 1e-8


class FeaturePass:
    """One forward pass that captures a layer's ``features``, ``(N, K, h, w)``, and the ``logits``."""

    def __init__(self, predictor: Predictor, layer: FeatureLayer, is_named_layer: bool, images: Tensor) -> None:
        self.predictor = predictor
        self.layer = layer
        self.backend = get_differentiable_backend(predictor, "layers")
        with capture_features(self.backend.network.model, layer, before_in_place_ops=is_named_layer) as captured:
            self.logits = predictor.run_differentiable(images, self.backend.forward)
        if not captured or not self.logits.requires_grad:
            raise ShapevalError(f"The scores have no gradient by the layer '{layer.name}'. Set another `layer`.")
        self.output = captured[0]
        self.features = self._to_feature_map(self.output.detach())

    def compute_gradients(self, targets: Tensor, scores: Tensor | None = None) -> Iterator[Tensor]:
        """Yield the gradient by the features for each column of the ``(N, T)`` targets.

        The targets index the logits, or the ``scores`` that are derived from them.
        """
        scores = self.logits if scores is None else scores
        gradients = self.predictor.compute_gradients(scores, targets, self.output, self.backend.gradient_scale)
        return map(self._to_feature_map, gradients)

    def _to_feature_map(self, tensor: Tensor) -> Tensor:
        return self.layer.layout.to_feature_map(tensor)[: len(self.logits)].float()  # The backend may pad the batch.


class CAM(SinglePassExplainer):
    """A class activation map.

    Attributes:
        layer: A name from ``named_modules()``. The default is the last feature map that carries the scores: in a ViT,
            the tokens before the last attention.
    """

    layer: str | None = Field(None, coerce_numbers_to_str=True)

    @abstractmethod
    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        """Return the maps ``(N, T, h, w)`` from the pass over the unperturbed images."""

    def check(self, query: Query) -> None:
        self._get_layer(query.predictor)

    def get_input_hash(self, query: Query) -> object:
        """Invalidate stored maps of a layer that names and shapes suggest, but that fails the verification."""
        layer = self._get_layer(query.predictor)
        return None if layer.is_conventional else [layer.name, layer.call_index]

    def compute_batch(self, queries: Sequence[Query], images: Tensor) -> Tensor:
        feature_pass = self._run_pass(queries[0].predictor, images)
        cache_logits(queries, feature_pass.logits)
        return self.compute_coarse_maps(queries, feature_pass)

    def _get_layer(self, predictor: Predictor) -> FeatureLayer:
        return predictor.memoize(
            ("feature_layer", self.layer),
            lambda: find_feature_layer(predictor.classifier.network, predictor.example_image, self.layer),
        )

    def _run_pass(self, predictor: Predictor, images: Tensor) -> FeaturePass:
        return FeaturePass(predictor, self._get_layer(predictor), self.layer is not None, images)


class GradCAM(CAM):
    """Grad-CAM (Selvaraju et al. 2017): channels weighted by their mean gradient, followed by a ReLU."""

    cache_name = "GradCAM"
    precision_check = "gradient_map"

    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        return _compute_gradcam(feature_pass, stack_targets(queries))


def _compute_gradcam(feature_pass: FeaturePass, targets: Tensor) -> Tensor:
    weights = torch.stack([gradient.mean((2, 3)) for gradient in feature_pass.compute_gradients(targets)], dim=1)
    return torch.einsum("ntk,nkhw->nthw", weights, feature_pass.features).relu()


class LayerCAM(CAM):
    """LayerCAM (Jiang et al. 2021): each feature weighted by its own positive gradient, followed by a ReLU."""

    cache_name = "LayerCAM"
    precision_check = "gradient_map"

    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        gradients = feature_pass.compute_gradients(stack_targets(queries))
        return torch.stack([(gradient.relu() * feature_pass.features).sum(1) for gradient in gradients], dim=1).relu()


class ScoreCAM(CAM):
    """Score-CAM (Wang et al. 2020): channels weighted by the softmax of the logits of the images that they mask.

    A mask is a channel scaled to [0, 1]. It multiplies the normalised image. Constant channels share one evaluation.
    """

    cache_name = "ScoreCAM"
    backend_purpose = "scores"
    precision_check = "large_removals"

    def estimate_evaluations(self, query: Query) -> int:
        return self._get_layer(query.predictor).channel_count + 1

    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        features = feature_pass.features
        masks = features - features.amin((2, 3), keepdim=True)
        ranges = masks.amax((2, 3), keepdim=True)
        masks = masks / (ranges + SCORECAM_EPSILON)
        tasks = map(_score_channels, queries, masks, ranges.flatten(1).cpu() == 0)
        with feature_pass.predictor.use_output("logit"):
            logits = torch.stack(run_lockstep(feature_pass.predictor, list(tasks)))
        weights = upload_tensor(logits.softmax(1).float(), features.device)
        return torch.einsum("nkt,nkhw->nthw", weights, features).relu()


def _score_channels(query: Query, masks: Tensor, is_constant: Tensor) -> ScoreTask[Tensor]:
    """Return the targets' scores ``(K, T)`` under the masks ``(K, h, w)``."""
    device = query.image.device
    channels = torch.arange(len(masks)).where(~is_constant, is_constant.byte().argmax())
    distinct_channels, indices = channels.unique(return_inverse=True)
    masks = masks[upload_tensor(distinct_channels, device), None]
    mean = upload_tensor(torch.tensor(query.predictor.classifier.preprocessing.mean), device).view(-1, 1, 1)
    centred = query.image - mean

    def make_images(items: slice) -> Tensor:
        return torch.addcmul(mean, functional.interpolate(masks[items], centred.shape[1:], mode="bilinear"), centred)

    return (yield from query.score_images(len(masks), make_images))[indices]


class GradCAMpp(CAM):
    """Grad-CAM++ (Chattopadhay et al. 2018) of ``exp(logit)``, without that factor, which only scales the map."""

    cache_name = "GradCAMpp"

    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        gradients = feature_pass.compute_gradients(stack_targets(queries))
        maps = [_compute_gradcam_pp(feature_pass.features, _stack_powers(gradient)) for gradient in gradients]
        return torch.stack(maps, dim=1)


class SmoothGradCAMpp(CAM):
    """Smooth Grad-CAM++ (Omeiza et al. 2019): the powers of the gradient are means over noisy images.

    Attributes:
        samples: The number of noisy images.
        noise: The standard deviation, for pixels in [0, 1]. With 0, this is Grad-CAM++.
    """

    cache_name = "SmoothGradCAMpp"

    samples: int = Field(50, ge=1, le=MAX_SAMPLE_COUNT)
    noise: float = Field(0.1, ge=0, allow_inf_nan=False)

    def estimate_evaluations(self, query: Query) -> int:
        return self.samples + 1

    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        predictor = feature_pass.predictor
        # One seed per noisy image, so that the draws do not depend on the batch size.
        seeds = [
            torch.randint(2**31, (self.samples,), generator=create_generator(self.derive_seed(query))).tolist()
            for query in queries
        ]

        def draw_noise(seed: int) -> Tensor:
            return torch.randn(queries[0].image.shape, generator=create_generator(seed))

        def process(spans: list[Span], targets: Tensor) -> Iterator[Tensor]:
            futures = [
                predictor.submit_to_host(draw_noise, seed) for index, points in spans for seed in seeds[index][points]
            ]
            noise = upload_stack([future.result() for future in futures], predictor.device)
            images = torch.stack([queries[index].image for index, points in spans for _ in seeds[index][points]])
            return map(_stack_powers, self._run_pass(predictor, images + self.noise * noise).compute_gradients(targets))

        powers = average_over_points(queries, self.samples, process)
        return torch.stack([_compute_gradcam_pp(feature_pass.features, part) for part in powers.unbind(1)], dim=1)


def _stack_powers(gradients: Tensor) -> Tensor:
    """Return the first three powers of ``(N, K, h, w)`` as ``(N, 3, K, h, w)``."""
    gradients = gradients.double()
    squares = gradients * gradients
    return torch.stack([gradients, squares, squares * gradients], dim=1)


def _compute_gradcam_pp(features: Tensor, powers: Tensor) -> Tensor:
    first, second, third = powers.unbind(1)
    features = features.double()
    denominator = 2 * second + features.sum((2, 3), keepdim=True) * third
    alpha = torch.where(denominator != 0, second / denominator, 0)
    return torch.einsum("nk,nkhw->nhw", (alpha * first.relu()).sum((2, 3)), features).relu()


class EigenCAM(CAM):
    """Eigen-CAM (Muhammad and Yeasin 2020): the features along their first singular vector, equal for every class.

    That vector's sign is arbitrary. For non-negative features it is chosen to give non-negative values. For signed
    features, such as a ViT's, two more evaluations decide it: the high half of the map is the half that supports the
    predicted class more.
    """

    cache_name = "EigenCAM"

    def get_input_hash(self, query: Query) -> object:
        """Invalidate stored maps of signed features whose sign was not measured."""
        layer_hash = super().get_input_hash(query)
        return [layer_hash, "measured sign"] if self._get_layer(query.predictor).is_signed else layer_hash

    def compute_coarse_maps(self, queries: Sequence[Query], feature_pass: FeaturePass) -> Tensor:
        features = feature_pass.features
        left_vectors, singular_values, _ = torch.linalg.svd(features.flatten(2).mT, full_matrices=False)
        values = (left_vectors[:, :, 0] * singular_values[:, :1]).unflatten(1, features.shape[2:])
        values = torch.where(values.sum((1, 2), keepdim=True) < 0, -values, values)
        return values[:, None].expand(-1, len(queries[0].target_indices), -1, -1)

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        maps = super().attribute_group(queries)
        predictor = queries[0].predictor
        if not self._get_layer(predictor).is_signed:
            return maps
        return run_lockstep(predictor, [_orient_maps(*pair) for pair in zip(queries, maps, strict=True)])


def _orient_maps(query: Query, maps: Tensor) -> ScoreTask[Tensor]:
    """Negate ``maps`` if their low half contributes more to the predicted class's logit than their high half."""
    masks = upload_tensor(torch.stack([maps[0] > maps[0].median(), maps[0] < maps[0].median()]), query.image.device)
    game = yield from query.bind_perturbation(get_perturbation("mean"))
    query.evaluation_count += len(masks)
    logits = yield from wait_for_result(ScoreRequest(len(masks), lambda items: game.remove(masks[items]), targets=None))
    without_high, without_low = logits[:, query.logits.argmax()]
    return -maps if without_low < without_high else maps
