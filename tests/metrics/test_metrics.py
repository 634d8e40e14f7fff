"""Every metric, against closed forms and reference loops."""

import math

import numpy as np
import pytest
import torch
from query_helpers import compute_pixel_sum, open_query
from scipy import stats
from torch import nn

from shapeval import Classifier
from shapeval.metrics import (
    DeltaF,
    LogOdds,
    Mass,
    Pointing,
    PositiveResidual,
    RelevanceGain,
    Residual,
    compute_measurements,
    get_metrics,
)
from shapeval.perturbations import get_perturbation


def run_metric(metric, image, maps=None, model=compute_pixel_sum, **query_options):
    """Return the Measurement of one image. By default, the target is class 0 and the mean colour is black."""
    with open_query(model, image, **{"target": 0, "colour": 0.0} | query_options) as query:
        return compute_measurements(metric, [query], None if maps is None else [maps])[0]


def compute_scores(*args, **kwargs):
    return {name: scores.tolist() for name, scores in run_metric(*args, **kwargs).scores.items()}


def test_residuals_match_closed_form():
    image = torch.ones(1, 1, 4)
    truth = torch.tensor([[[1.0, 0.5, -1.0, 0.0]]])
    maps = torch.tensor([[[2.0, -2.0, -4.0, 1.0]]])
    assert compute_scores(Residual(), image, maps, truth=truth) == {
        "residual": [pytest.approx(1.75 / 4)],
        "residual_sum": [pytest.approx(0.5 + 1 + 0 + 0.25)],
        "residual_std": [pytest.approx(np.std([0.5, 1, 0, 0.25]))],
        "correlation": [pytest.approx(stats.pearsonr(maps.flatten(), truth.flatten()).statistic)],
        "sign_agreement": [pytest.approx(2 / 3)],
    }
    positive_scores = compute_scores(PositiveResidual(), image, maps, truth=truth)
    assert positive_scores == {"residual_positive": [pytest.approx((0 + 0.5 + 0 + 0.5) / 4)]}
    zero_map_scores = compute_scores(Residual(), image, torch.zeros(1, 1, 4), truth=truth)
    assert zero_map_scores["residual"] == [0.625]
    assert zero_map_scores["correlation"] == [0]


def test_delta_f_matches_closed_form():
    # Cells are 2 x 2. The object has three pixels in one cell and one in another, and each contributes 0.75.
    image = torch.full((1, 28, 22), 0.75)
    mask = torch.zeros(28, 22, dtype=torch.bool)
    mask[0, :3] = True
    mask[1, 0] = True
    assert compute_scores(DeltaF("mdp"), image, mask=mask) == {"delta_f": [1.5], "delta_f_object": [3]}
    assert compute_scores(DeltaF("white"), image) == {"delta_f": [-1], "delta_f_object": [-154]}
    assert compute_scores(DeltaF("mdp"), image, mask=mask & False) == {}


@pytest.mark.parametrize(("head", "expected"), [("softmax", 81 / 2), ("multilabel", 81 / 2), ("binary", -81 / 2)])
def test_log_odds_is_exact_where_probability_rounds_to_one(head, expected):
    def compute_logits(pixels):
        sums = compute_pixel_sum(pixels)
        return sums if head == "binary" else torch.cat([sums, 0 * sums], 1)

    image = torch.ones(1, 20, 20)
    maps = torch.zeros(1, 20, 20)
    options = {"model": compute_logits, "head": head, "colour": 0.5}
    assert Classifier(compute_logits, 0, 1, head=head)(image[None]).max() == 1
    assert compute_scores(LogOdds(), image, maps, **options) == {"log_odds": [pytest.approx(expected)]}
    maps[0, 0, 1] = 1  # At the edge, 5 x 6 pixels of the patch remain.
    assert compute_scores(LogOdds(), image, maps, **options) == {"log_odds": [pytest.approx(expected * 30 / 81)]}


def test_log_odds_matches_formula_on_probabilities():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 4))
    image = torch.rand(1, 12, 12)
    maps = torch.zeros(2, 12, 12)
    maps[0, 4, 4] = 1
    maps[1, 7, 7] = 1
    expected = []
    for target, corner in [(3, 0), (1, 3)]:
        covered_image = image.clone()
        covered_image[:, corner : corner + 9, corner : corner + 9] = 0
        original, covered = model(torch.stack([image, covered_image])).softmax(1)[:, target].tolist()
        expected.append(math.log(original / (1 - original) / (covered / (1 - covered))))
    scores = compute_scores(LogOdds(), image, maps, model, head="softmax", target=[3, 1])
    assert scores["log_odds"] == pytest.approx(expected, abs=1e-5)


def test_relevance_gain_matches_closed_form():
    image = torch.tensor([[[0.1, 0.4, 0.2, 0.3]]])
    result = run_metric(RelevanceGain(steps=4), image, image)
    assert result.curves["deletion"][0].tolist() == pytest.approx([1, 0.6, 0.3, 0.1, 0])
    assert result.curves["insertion"][0].tolist() == pytest.approx([0, 0.4, 0.7, 0.9, 1])
    assert [float(score) for score in result.scores.values()] == pytest.approx([0.25, 0.625, 0.375])


def test_removal_curves_match_reference_loop_for_each_class():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(90, 8), nn.Tanh(), nn.Linear(8, 3))
    image = torch.rand(3, 5, 6)
    maps = torch.randn(2, 5, 6)
    curves = run_metric(RelevanceGain("mdp", steps=5), image, maps, model, head="softmax", target=[2, 0]).curves
    for row, target in enumerate([2, 0]):
        thresholds = [math.inf, *maps[row].flatten().sort(descending=True).values[5::6]]
        top_masks = torch.stack([maps[row] >= threshold for threshold in thresholds])
        for name, removed in [("deletion@mdp", top_masks), ("insertion@mdp", ~top_masks)]:
            expected = model(get_perturbation("mdp")(image, removed)).softmax(1)[:, target]
            torch.testing.assert_close(curves[name][row].float(), expected)


def test_relevance_gain_breaks_ties_in_seeded_random_order():
    image = torch.linspace(1, 0, 900).view(1, 30, 30)  # In row-major order, a constant map would be perfect.
    constant_map = torch.zeros(1, 30, 30)

    def score_map(maps):
        return compute_scores(RelevanceGain(), image, maps, lambda pixels: compute_pixel_sum(pixels) / 450)

    assert abs(score_map(constant_map)["relevance_gain"][0]) < 0.04
    assert score_map(image)["relevance_gain"] == [pytest.approx(1 / 3, abs=0.01)]
    assert score_map(constant_map) == score_map(constant_map)


def test_pointing_and_mass_match_closed_form():
    image = torch.ones(1, 1, 4)
    maps = torch.tensor([[[3.0, -9.0, 3.0, 2.0]], [[-1.0, -2.0, -3.0, -3.0]]])
    mask = torch.tensor([[True, True, False, False]])
    options = {"model": lambda pixels: pixels.flatten(1), "target": [0, 1], "mask": mask}
    assert compute_scores(Pointing(), image, maps, **options) == {"pointing": [0.5, 1]}
    assert compute_scores(Mass(), image, maps, **options) == {"mass": [0.375, 0]}


def test_get_metrics_merges_curves_with_same_fill():
    specs = ["insertion", "deletion", "relevance_gain", {"name": "deletion", "fill": "black"}]
    assert list(get_metrics(specs)) == ["relevance_gain", "relevance_gain@black"]
