"""Mask ascent, against autograd and on models whose best order of the pixels is known."""

import pytest
import torch
from assertions import assert_close_to_peak
from query_helpers import compute_channel_means, create_explainer, draw_uniform, open_query
from torch import nn
from torch.nn import functional

import shapeval
from shapeval.errors import ShapevalError
from shapeval.explainers import mask_ascent

CELL_WEIGHTS = draw_uniform(2, 4, 4, seed=1) - 0.5
IMAGE = ((torch.arange(32)[:, None] + torch.arange(32)) % 2).float()[None]


def create_cell_model(scale=1.0):
    """Return a model that is linear in the checkerboard of 4 x 4 cells, which every fill erases."""
    model = nn.Sequential(nn.Conv2d(1, 1, 8, 8, bias=False), nn.Flatten(), nn.Linear(16, 2, bias=False))
    model[0].weight.data[:] = (IMAGE[0, :8, :8] - 0.5) / 16
    model[2].weight.data = scale * CELL_WEIGHTS.flatten(1)
    return model


def compute_maps(model, images=IMAGE[None], head="scores", **options):
    return shapeval.explain(
        shapeval.Classifier(model, 0, 1, head=head), images, "mask-ascent", progress=False, **options
    )


def compute_gain_ratio(values, weights):
    """Return the area between a linear model's insertion and deletion curves, relative to that of the best order."""
    ranks = torch.arange(16) - 7.5
    order = functional.avg_pool2d(values[None], 8).flatten().argsort()
    return float(weights.flatten()[order] @ ranks / (weights.flatten().sort().values @ ranks))


def test_each_target_gets_order_of_its_weights():
    result = compute_maps(create_cell_model(), target=[1, 0], steps=24, grid=4)
    assert compute_gain_ratio(result.values[0, 0], CELL_WEIGHTS[1]) > 0.8
    assert compute_gain_ratio(result.values[0, 1], CELL_WEIGHTS[0]) > 0.8
    assert result.values.min() > 0
    assert result.evaluations == 1 + 2 * 24 * 4


def test_saturated_softmax_gets_order_of_log_odds():
    values = compute_maps(create_cell_model(1000), head="softmax", target=0, steps=24, grid=4).values
    assert compute_gain_ratio(values[0, 0], CELL_WEIGHTS[0] - CELL_WEIGHTS[1]) > 0.8


def test_directions_match_autograd_through_masks():
    model = nn.Sequential(create_cell_model(), nn.Tanh())
    maps = mask_ascent.standardise_maps(draw_uniform(1, 14, 14, seed=2)).requires_grad_()
    with open_query(model, IMAGE, target=1) as query:
        problems = create_explainer("mask-ascent")._create_problems([query])
        actual = problems.compute_directions(query.predictor, maps.detach(), 0, slice(0, 4))
    for index, direction in enumerate(actual):
        enlarged = functional.interpolate(maps[None], 32, mode="bicubic")[0]
        threshold = (
            enlarged.flatten().detach().sort(descending=True).values[int(problems.fractions[0, 0, index] * 1024)]
        )
        mask = torch.sigmoid(mask_ascent.SHARPNESS * (enlarged - threshold))
        colour = problems.colours[0, 0, index]
        fill = problems.blurred_images[0] if colour.isnan() else colour
        sign, kept = (1, mask) if index < 2 else (-1, 1 - mask)
        expected = torch.autograd.grad(sign * model((kept * IMAGE + (1 - kept) * fill)[None])[0, 1], maps)[0][0]
        assert_close_to_peak(direction, expected / expected.norm(), 1e-4)


def test_model_without_layers_is_rejected():
    with pytest.raises(ShapevalError, match="needs a model's layers"):
        compute_maps(compute_channel_means)


def test_infinite_gradient_is_an_error():
    def overflow_gradient(layer, inputs):
        if inputs[0].requires_grad and len(inputs[0]) > 1:
            inputs[0].register_hook(lambda gradient: gradient * torch.inf)

    model = create_cell_model()
    model.register_forward_pre_hook(overflow_gradient)
    with pytest.raises(ShapevalError, match="NaN or infinity"):
        compute_maps(model)
