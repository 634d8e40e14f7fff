"""RISE and HSIC, against their definitions on the masks that the model received."""

import pytest
import torch
from assertions import assert_close_to_peak
from query_helpers import create_explainer, draw_uniform, explain_scores, open_query
from torch.nn.functional import interpolate

import shapeval
from shapeval.errors import ShapevalError

WEIGHTS = draw_uniform(2, 1, 20, 27, seed=1)
WHITE = torch.ones(1, 1, 20, 27)


def compute_nonlinear_scores(images):
    return (images[:, None] * WEIGHTS).mean((2, 3, 4)).square()


def record_masks(method, mask_count, **options):
    """On a white image with a black fill, the model's inputs are the masks."""
    batches = []

    def score_and_record(images):
        batches.append(images.clone())
        return compute_nonlinear_scores(images)

    options |= {"max_evals": mask_count, "perturbation": "black", "target": [0, 1]}
    values = explain_scores(score_and_record, WHITE, method, **options).values[0]
    masks = torch.cat(batches)[-mask_count:]
    return values, masks[:, 0].double(), compute_nonlinear_scores(masks).double()


def test_rise_matches_weighted_mean_of_masks():
    values, masks, scores = record_masks("rise", 1100)
    expected = torch.einsum("nt,nhw->thw", scores, masks) / masks.sum(0) - scores.mean(0)[:, None, None]
    assert_close_to_peak(values, expected.float(), 1e-4)


def test_rise_masks_are_shifted_crops_of_enlarged_grids():
    with open_query(compute_nonlinear_scores, WHITE[0]) as query:
        masks = create_explainer({"name": "rise", "max_evals": 200}).draw_masks(query)
    enlarged = interpolate(masks.grids[:, None], (8 * 3, 8 * 4), mode="bilinear")[:, 0]
    expected = [grid[top : top + 20, left : left + 27] for grid, top, left in zip(enlarged, *masks.shifts, strict=True)]
    torch.testing.assert_close(masks.build_masks(slice(None)), torch.stack(expected))
    assert masks.shifts.amax(1).tolist() == [2, 3]
    assert masks.grids.mean() == pytest.approx(0.5, abs=0.02)


def test_hsic_matches_centred_kernel_formula():
    values, masks, scores = record_masks("hsic", 64, grid=4)
    cells = masks[:, 2::5, 3::7].flatten(1)
    centring = torch.eye(64, dtype=torch.float64) - 1 / 64
    expected = []
    for column in scores.T:
        distances = (column[:, None] - column).abs()
        score_kernel = torch.exp(-(distances**2) / (2 * distances[distances > 0].median() ** 2))
        cell_kernels = 0.5 + (cells.T[:, :, None] == cells.T[:, None]).double()
        expected.append([torch.trace(kernel @ centring @ score_kernel @ centring) / 64 for kernel in cell_kernels])
    expected = interpolate(torch.tensor(expected).view(1, 2, 4, 4), (20, 27), mode="bilinear")[0]
    assert_close_to_peak(values, expected.float(), 1e-4)


@pytest.mark.parametrize("method", ["rise", "hsic"])
def test_constant_model_gives_zero(method):
    values = explain_scores(lambda images: torch.full((len(images), 1), 3.0), WHITE, method, max_evals=32).values
    assert not values.any()


@pytest.mark.parametrize("method", ["rise", "hsic"])
def test_peak_is_on_the_only_relevant_pixel(method):
    values = explain_scores(
        lambda images: images[:, :, 3, 22], WHITE, method, perturbation="marginal", background=0 * WHITE
    ).values
    row, column = divmod(int(values.argmax()), 27)
    assert abs(row - 3) <= 2 and abs(column - 22) <= 2


@pytest.mark.parametrize("method", ["rise", "hsic"])
def test_saturated_probability_is_rejected(method):
    def compute_logits(images):
        return torch.stack([60 + images.mean((1, 2, 3)), torch.zeros(len(images))], dim=1)

    with pytest.raises(ShapevalError, match="saturated"):
        shapeval.explain(shapeval.Classifier(compute_logits, 0, 1), WHITE, method, max_evals=32, progress=False)
