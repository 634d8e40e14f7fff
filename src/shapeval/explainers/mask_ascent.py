"""Mask ascent: a coarse map, improved by gradient ascent on the gap between its insertion and deletion curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize, softplus

from shapeval.classifier.classifier import compute_log_odds
from shapeval.errors import ShapevalError
from shapeval.explainers.backprop import GradientExplainer, get_differentiable_backend
from shapeval.explainers.base import compute_attributions
from shapeval.explainers.cams import GradCAM
from shapeval.explainers.libra import Libra
from shapeval.inference import Predictor, run_lockstep
from shapeval.perturbations.blur import GaussianBlur
from shapeval.query import Query, stack_targets
from shapeval.seeding import create_generator
from shapeval.transfer import upload_stack, upload_tensor

INSERTION_FRACTIONS = (0.03, 0.6)
DELETION_FRACTIONS = (0.05, 0.6)
"""The top fractions of the map that the masks keep or remove. Beyond them, the score hardly depends on the order."""
MASKS_PER_CURVE = 2
SHARPNESS = 4.0
"""The slope of a mask's sigmoid, per standard deviation of the map."""
STEP_SIZES = (0.35, 0.1)
"""The first and the last step, in standard deviations of the map."""
MIN_MASK_WEIGHT = 1e-3
BLUR_FRACTION = 51 / 224
GOLDEN_RATIO_FRACTION = 0.618
MAX_QUANTILE_SIDE = 56
OUTPUT_SHARPNESS = 4.0


def standardise_maps(maps: Tensor) -> Tensor:
    """Give each of ``(N, h, w)`` the mean 0 and the standard deviation 1. A constant map becomes 0, and NaN stays."""
    centred = maps - maps.mean((1, 2), keepdim=True)
    deviations = centred.square().mean((1, 2), keepdim=True).sqrt()
    return centred / deviations.where(deviations != 0, 1)


@dataclass(frozen=True)
class _Problems:
    """The optimisation problems of a group, one per sample and target. S counts steps, and M the masks of a step.

    Attributes:
        images: ``(N, C, H, W)``.
        blurred_images: ``(N, C, H, W)``.
        targets: ``(N, T)``.
        fractions: ``(N, S, M)``, the top fraction of the map that each mask selects.
        colours: ``(N, S, M, C)``, each mask's fill, or NaN for the blurred image.
        row_weights: ``(H, h)``. Bicubic enlargement is ``row_weights @ map @ column_weights.T``.
        column_weights: ``(W, w)``.
    """

    images: Tensor
    blurred_images: Tensor
    targets: Tensor
    fractions: Tensor
    colours: Tensor
    row_weights: Tensor
    column_weights: Tensor

    def enlarge_maps(self, maps: Tensor) -> Tensor:
        return self.row_weights @ maps @ self.column_weights.T

    def compute_directions(self, predictor: Predictor, maps: Tensor, step: int, rows: slice) -> Tensor:
        """Return ``(B, h, w)``: for each mask in ``rows``, the weighted direction in which its map improves."""
        indices = torch.arange(rows.start, rows.stop, device=maps.device)
        problems, masks = indices // (2 * MASKS_PER_CURVE), indices % (2 * MASKS_PER_CURVE)
        samples = problems // self.targets.shape[1]
        enlarged = self.enlarge_maps(maps[problems])
        stride = max(1, min(enlarged.shape[1:]) // MAX_QUANTILE_SIDE)
        ordered = enlarged[:, ::stride, ::stride].flatten(1).sort(descending=True).values
        thresholds = ordered.gather(1, (self.fractions[samples, step, masks, None] * ordered.shape[1]).long())
        selected = torch.sigmoid(SHARPNESS * (enlarged - thresholds[:, :, None]))
        kept = selected.where((masks < MASKS_PER_CURVE).view(-1, 1, 1), 1 - selected)
        colours = self.colours[samples, step, masks, :, None, None]
        fills = self.blurred_images[samples].where(colours.isnan(), colours)
        differences = self.images[samples] - fills
        inputs = torch.addcmul(fills, kept[:, None], differences)
        gradients, weights = _differentiate_score(predictor, inputs, self.targets.flatten()[problems])
        # A deletion mask is the complement, and its score should fall. The two signs cancel.
        mask_gradients = (gradients * differences).sum(1) * selected * (1 - selected)
        directions = self.row_weights.T @ mask_gradients @ self.column_weights
        unit_directions = normalize(directions.flatten(1), eps=torch.finfo(torch.float32).tiny)
        return (weights[:, None] * unit_directions).view_as(directions)


def _differentiate_score(predictor: Predictor, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the log-odds, which do not saturate, and each image's weight.

    Where a probability ``p`` is explained, the weight is ``sqrt(p (1 - p))``: a mask matters while it can change ``p``.
    """
    backend = get_differentiable_backend(predictor, "gradients")
    logits = predictor.run_differentiable(images.requires_grad_(), backend.forward)
    head = predictor.classifier.head if predictor.output == "probability" else "scores"
    scores = compute_log_odds(logits, targets, is_softmax=head == "softmax")
    columns = torch.zeros_like(targets)[:, None]
    gradients = next(predictor.compute_gradients(scores[:, None], columns, images, backend.gradient_scale))
    weights = 0.5 / (scores.detach().float() / 2).cosh() + MIN_MASK_WEIGHT
    return gradients, torch.ones_like(weights) if head == "scores" else weights


class MaskAscent(GradientExplainer):
    """An ordering of the pixels: positive, and without a unit. It starts from ``libra`` on a ViT, else ``gradcam``.

    Attributes:
        steps: The number of steps. Each costs four forward and backward passes per target.
        grid: The number of cells along each side of the map that is optimised.
    """

    cache_name = "MaskAscent"
    computes_logits = True
    precision_check = "gradient_map"

    steps: int = Field(8, ge=1, le=1000)
    grid: int = Field(14, ge=2, le=112)

    def check(self, query: Query) -> None:
        self._select_initial_method(query)
        super().check(query)

    def estimate_evaluations(self, query: Query) -> int:
        return 1 + self.steps * 2 * MASKS_PER_CURVE

    def estimate_round_size(self, query: Query) -> int:
        return 2 * MASKS_PER_CURVE

    def attribute_group(self, queries: Sequence[Query]) -> list[Tensor]:
        predictor = queries[0].predictor
        with predictor.use_precision("fp32"):
            initial_maps = compute_attributions(self._select_initial_method(queries[0]), queries)
        problems = self._create_problems(queries)
        grid = problems.row_weights.shape[1], problems.column_weights.shape[1]
        maps = upload_stack([adaptive_avg_pool2d(item.values, grid) for item in initial_maps], predictor.device)
        maps = standardise_maps(maps.flatten(0, 1))
        row_count = len(maps) * 2 * MASKS_PER_CURVE
        for step, step_size in enumerate(torch.linspace(*STEP_SIZES, self.steps).tolist()):
            batches = predictor.map_batches(row_count, partial(problems.compute_directions, predictor, maps, step))
            directions = torch.cat(list(batches)).unflatten(0, (len(maps), -1)).sum(1)
            maps = standardise_maps(maps + step_size * standardise_maps(directions))
        for query in queries:
            query.evaluation_count += self.steps * row_count // len(queries)
        values = softplus(problems.enlarge_maps(maps), OUTPUT_SHARPNESS)
        return list(values.unflatten(0, (len(queries), -1)).cpu())

    def _select_initial_method(self, query: Query) -> Libra | GradCAM:
        try:
            Libra().check(query)
        except ShapevalError:
            GradCAM().check(query)
            return GradCAM()
        return Libra()

    def _create_problems(self, queries: Sequence[Query]) -> _Problems:
        predictor = queries[0].predictor
        size = queries[0].image.shape[1:]
        blur = GaussianBlur(kernel=int(BLUR_FRACTION * min(size) + 0.5) | 1)
        games = run_lockstep(predictor, [query.bind_perturbation(blur) for query in queries])
        everything = torch.ones_like(queries[0].image[:1], dtype=torch.bool)
        fractions, colours = zip(*map(self._draw_masks, queries), strict=True)
        weights = [
            interpolate(torch.eye(min(self.grid, side))[None, None], (side, min(self.grid, side)), mode="bicubic")[0, 0]
            for side in size
        ]
        return _Problems(
            torch.stack([query.image for query in queries]),
            torch.cat([game.remove(everything) for game in games]),
            stack_targets(queries),
            upload_stack(fractions, predictor.device),
            upload_stack(colours, predictor.device),
            *(upload_tensor(matrix, predictor.device) for matrix in weights),
        )

    def _draw_masks(self, query: Query) -> tuple[Tensor, Tensor]:
        """Return the fractions ``(S, M)``, evenly spread over the steps, and the fills ``(S, M, C)``."""
        generator = create_generator(self.derive_seed(query))
        steps = torch.arange(self.steps)[:, None]
        offsets = torch.rand(1, generator=generator) + steps * GOLDEN_RATIO_FRACTION
        positions = (offsets + torch.arange(MASKS_PER_CURVE) / MASKS_PER_CURVE) % 1
        fractions = [low + (high - low) * positions for low, high in (INSERTION_FRACTIONS, DELETION_FRACTIONS)]
        host_image = query.host_sample.image.cpu()
        corners = torch.randint(2, (self.steps, 2 * MASKS_PER_CURVE, len(host_image)), generator=generator).float()
        fill_indices = ((steps + torch.arange(2 * MASKS_PER_CURVE)) % 3)[:, :, None]
        mean_colour = query.reference.colour_for(host_image).flatten()
        return torch.cat(fractions, dim=1), mean_colour.where(
            fill_indices == 0, corners.where(fill_indices == 2, torch.nan)
        )
