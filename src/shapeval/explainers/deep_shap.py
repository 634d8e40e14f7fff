"""Deep SHAP (Lundberg and Lee 2017): DeepLIFT's rescale rule, averaged over background images."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn

from shapeval.classifier import Network
from shapeval.errors import ShapevalError
from shapeval.explainers.backprop import Span, average_over_points, copy_with_shared_weights
from shapeval.explainers.base import Attribution, BatchedExplainer
from shapeval.explainers.fx_transform import apply_rescale_rule
from shapeval.explainers.gradient_shap import load_backgrounds
from shapeval.inference import Predictor
from shapeval.query import Query
from shapeval.reference import MAX_BACKGROUND_COUNT

SUM_TOLERANCE = 1e-3
UNSUPPORTED_LAYERS = (nn.MultiheadAttention, nn.LayerNorm, nn.GroupNorm)


class DeepShap(BatchedExplainer):
    """Deep SHAP. Each map is checked to sum to the logit minus the extra ``base``, the backgrounds' mean logit.

    Attributes:
        backgrounds: The maximum number of background images.
    """

    cache_name = "DeepShap"
    backend_purpose = None

    backgrounds: int = Field(10, ge=1, le=MAX_BACKGROUND_COUNT)

    def check(self, query: Query) -> None:
        if query.reference.images is not None:
            query.reference.backgrounds(query.image, self.backgrounds)  # Raises for backgrounds of another size.
        _, unsupported_ops = _get_rescaled_network(query.predictor)
        if unsupported_ops:  # They may be linear, which the sum check decides.
            DeepShap(backgrounds=1).attribute(query)

    def estimate_evaluations(self, query: Query) -> int:
        return 2 * query.reference.count_backgrounds(self.backgrounds)

    def attribute_group(self, queries: Sequence[Query]) -> list[Attribution]:
        predictor = queries[0].predictor
        network, unsupported_ops = _get_rescaled_network(predictor)
        backgrounds = load_backgrounds(queries, self.backgrounds)

        def process(spans: list[Span], targets: Tensor) -> Iterator[Tensor]:
            """Yield rows of the background's logit followed by the flattened map."""
            references = torch.cat([backgrounds[index][points] for index, points in spans])
            images = torch.cat([queries[index].image.expand_as(backgrounds[index][points]) for index, points in spans])
            with torch.no_grad():  # The activations record their inputs for the next pass.
                bases = predictor.run_differentiable(references, network).gather(1, targets)
            logits = predictor.run_differentiable(images.requires_grad_(), network)
            for column, multipliers in enumerate(predictor.compute_gradients(logits, targets, images, scale=1)):
                values = (multipliers * (images.detach() - references)).sum(1)
                yield torch.cat([bases[:, column, None], values.flatten(1)], dim=1).double()

        means = average_over_points(queries, len(backgrounds[0]), process, evaluations_per_point=2).cpu()
        for query, mean in zip(queries, means, strict=True):
            _verify_sum(mean[:, 1:], query.logits[query.target_indices], mean[:, 0], unsupported_ops)
        return [
            Attribution(mean[:, 1:].unflatten(1, queries[0].image.shape[1:]), {"base": mean[:, 0]}) for mean in means
        ]


def _get_rescaled_network(predictor: Predictor) -> tuple[Network, list[str]]:
    """Return a copy of the network whose gradient follows the rescale rule, and its operations that have no rule."""

    def rewrite_network() -> tuple[Network, list[str]]:
        if not isinstance(predictor.classifier.network.model, nn.Module):
            raise ShapevalError(
                "deep-shap needs a model's layers, not a function: pass shapeval.Classifier(module, ...)."
            )
        for layer in predictor.classifier.network.modules():
            if isinstance(layer, UNSUPPORTED_LAYERS):
                raise ShapevalError(
                    f"deep-shap has no rule for this model's {type(layer).__name__}, which mixes its features "
                    "nonlinearly, so its maps would not add up. Use gradient-shap."
                )
        network = copy_with_shared_weights(predictor.classifier.network)
        if network.contract.input_dtype != torch.float32:
            network = copy.deepcopy(network).float()
            network.contract = replace(network.contract, input_dtype=torch.float32)
        assert isinstance(network.model, nn.Module)
        example_inputs = network.normalize(predictor.example_image.repeat(2, 1, 1, 1))
        ends_in_activation = network.contract.output_format == "activation"
        network.model, unsupported_ops = apply_rescale_rule(network.model, example_inputs, ends_in_activation)
        return network, unsupported_ops

    return predictor.memoize("rescaled_network", rewrite_network)


def _verify_sum(values: Tensor, logits: Tensor, base: Tensor, unsupported_ops: list[str]) -> None:
    """Compare with the model's own ``logits``, which also detects a rewritten copy that computes something else."""
    actual = values.sum(1)
    expected = logits - base
    rounding = 1e-5 * (logits.abs() + base.abs() + values.abs().sum(1))
    excess = (actual - expected).abs() - SUM_TOLERANCE * expected.abs() - rounding
    worst = excess.argmax()
    if excess[worst] > 0:
        cause = f" It has no rule for: {', '.join(unsupported_ops)}." if unsupported_ops else ""
        raise ShapevalError(
            f"deep-shap does not add up on this model: a map sums to {actual[worst]:.4g}, but the logit changes by "
            f"{expected[worst]:.4g}.{cause} Use gradient-shap."
        )
