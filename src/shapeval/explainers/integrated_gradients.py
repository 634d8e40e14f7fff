"""Integrated gradients (Sundararajan et al. 2017) by captum, with a check of their completeness."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from shapeval.errors import ShapevalError
from shapeval.explainers.backprop import GradientExplainer, get_differentiable_backend
from shapeval.explainers.base import Attribution
from shapeval.inference import Predictor, ScoreRequest
from shapeval.query import Query, predict_queries
from shapeval.transfer import upload_tensor

INITIAL_STEPS = 50
MAX_ADAPTIVE_STEPS = 1600
MAX_STEPS = 5000
"""The time to compute the quadrature nodes grows with the cube of their number."""
GAP_TOLERANCE = 0.05
MIN_RELATIVE_CHANGE = 0.02
"""Where a map's positive and negative parts nearly cancel, the tolerance refers to this fraction of their size."""


class IntegratedGradients(GradientExplainer):
    """The path integral of the gradient from the mean colour to the image, by Gauss-Legendre quadrature.

    The extra ``gap`` is the map's sum minus the change of the logit along the path. It tends to 0 with more steps.

    Attributes:
        steps: The number of points. With None, it starts at 50 and doubles until the gap is within 5% of the change.
            A sample that needs more than 1,600 fails.
    """

    cache_name = "IntegratedGradients"
    precision_check = "gradient_map"

    steps: int | None = Field(None, ge=1, le=MAX_STEPS)

    def describe(self) -> dict[str, Any]:
        """Give the default the key and the seed that it has in stored runs, where its ``steps`` is 50."""
        fixed_steps = {"adaptive": False} if self.steps == INITIAL_STEPS else {}
        return super().describe() | {"steps": self.steps or INITIAL_STEPS} | fixed_steps

    def get_input_hash(self, query: Query) -> object:
        """Invalidate stored maps of the default that were not checked for completeness."""
        return "adaptive" if self.steps is None else None

    def estimate_evaluations(self, query: Query) -> int:
        return self.steps or INITIAL_STEPS

    def attribute_group(self, queries: Sequence[Query]) -> list[Attribution]:
        predictor = queries[0].predictor
        predict_queries(queries)
        baseline = queries[0].reference.colour_for(queries[0].image).expand_as(queries[0].image)[None]
        baseline_logits = predictor.memoize("baseline_logits", lambda: _compute_logits(predictor, baseline))
        rows = [(query, target) for query in queries for target in query.target_indices]
        changes = torch.stack([query.logits[target] - baseline_logits[target] for query, target in rows])
        values = torch.empty(len(rows), *baseline.shape[2:])
        pending = list(range(len(rows)))
        steps = self.steps or INITIAL_STEPS
        while pending:
            values[pending] = _integrate_rows(predictor, [rows[index] for index in pending], baseline, steps)
            gaps = values.sum((1, 2), dtype=torch.float64) - changes
            if self.steps is not None:
                break
            limits = GAP_TOLERANCE * torch.maximum(changes.abs(), MIN_RELATIVE_CHANGE * values.abs().sum((1, 2)))
            pending = (gaps.abs() > limits + 1e-5 * baseline_logits.abs().max()).nonzero()[:, 0].tolist()
            if pending and steps >= MAX_ADAPTIVE_STEPS:
                change = changes[pending[0]]
                raise ShapevalError(
                    f"integrated-gradients did not converge in {steps:,} steps: the map sums to "
                    f"{change + gaps[pending[0]]:.4g}, but the logit changes by {change:.4g}. The model may be "
                    "discontinuous. Set `steps` to accept the map as it is."
                )
            steps *= 2
        shape = len(queries), -1
        pairs = zip(values.unflatten(0, shape), gaps.unflatten(0, shape), strict=True)
        return [Attribution(maps, {"gap": gap}) for maps, gap in pairs]


def _compute_logits(predictor: Predictor, image: Tensor) -> Tensor:
    with predictor.use_precision("fp32"):
        return predictor.compute_scores([ScoreRequest(1, lambda _: image.contiguous(), targets=None)])[0][0]


def _integrate_rows(predictor: Predictor, rows: Sequence[tuple[Query, int]], baseline: Tensor, steps: int) -> Tensor:
    """Return the maps ``(rows, H, W)`` on the host, for pairs of a sample and a class."""
    from captum.attr import IntegratedGradients as CaptumIntegratedGradients

    targets = upload_tensor(torch.tensor([target for _, target in rows]), predictor.device)

    def process_batch(indices: slice) -> Tensor:
        backend = get_differentiable_backend(predictor, "gradients")
        batch_size = predictor.get_batch_size(differentiable=True)
        method = CaptumIntegratedGradients(
            lambda points: predictor.run_differentiable(points, backend.forward) * backend.gradient_scale
        )
        maps = []
        start = indices.start
        while start < indices.stop:
            # captum evaluates batch_size // row_count steps per batch, so a divisor gives full batches.
            stop = start + max(size for size in range(1, indices.stop - start + 1) if batch_size % size == 0)
            images = torch.stack([query.image for query, _ in rows[start:stop]])
            values = method.attribute(
                images, baseline, targets[start:stop], n_steps=steps, internal_batch_size=batch_size
            )
            maps.append(values.detach().sum(1))
            start = stop
        return torch.cat(maps) / backend.gradient_scale

    maps = torch.cat(list(predictor.map_batches(len(rows), process_batch)))
    for query, _ in rows:
        query.evaluation_count += steps
    return maps.float().cpu()
