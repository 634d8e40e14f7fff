"""Partition SHAP, against brute-force Owen values and shap."""

from itertools import permutations, product

import numpy as np
import pytest
import shap
import torch
from query_helpers import draw_uniform

import shapeval
from shapeval.explainers.tree import build_bisection_tree


def make_interacting_model(image):
    """Return a model with two classes in which every pixel interacts with every other."""
    hidden_weights = draw_uniform(image.numel(), 8, seed=1).double() - 0.5
    output_weights = draw_uniform(8, 2, seed=2).double() - 0.5
    return lambda pixels: torch.sin(3 * pixels.flatten(1).double() @ hidden_weights) @ output_weights


def list_pixel_orders(rows, columns):
    """Return every order of the pixels in which each region of the bisection tree is contiguous."""
    if len(rows) * len(columns) == 1:
        return [[(rows[0], columns[0])]]
    middle = (max(len(rows), len(columns)) + 1) // 2
    if len(columns) > len(rows):
        halves = list_pixel_orders(rows, columns[:middle]), list_pixel_orders(rows, columns[middle:])
    else:
        halves = list_pixel_orders(rows[:middle], columns), list_pixel_orders(rows[middle:], columns)
    return [first + second for pair in product(*halves) for first, second in permutations(pair)]


def apply_mdp(image, removed):
    if not removed.any():
        return image
    return torch.where(removed, (image[:, removed].mean(1) < 0.5).float()[:, None, None], image)


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 2, 3), (1, 1, 5), (3, 4, 2), (1, 3, 3)])
def test_partition_shap_at_full_depth_matches_brute_force_owen_values(shape):
    image = draw_uniform(*shape)
    model = make_interacting_model(image)
    orders = list_pixel_orders(range(shape[1]), range(shape[2]))
    expected = torch.zeros(2, *shape[1:], dtype=torch.float64)
    for order in orders:
        removed = torch.ones(shape[1:], dtype=torch.bool)
        for row, column in order:
            previous_scores = model(apply_mdp(image, removed)[None])[0]
            removed[row, column] = False
            expected[:, row, column] += (model(apply_mdp(image, removed)[None])[0] - previous_scores) / len(orders)
    result = shapeval.explain(model, image, "shap-mdp", target=[0, 1], max_evals=1000)
    torch.testing.assert_close(result.values[0], expected.float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("budget", [2, 3, 4, 5, 10, 51, 52, 53, 200, 1001])
def test_partition_shap_is_additive_within_every_budget(budget):
    image = draw_uniform(3, 23, 37)
    model = make_interacting_model(image)
    result = shapeval.explain(model, image, "shap-mdp", target=[1, 0], max_evals=budget)
    base = model(apply_mdp(image, torch.ones(23, 37, dtype=torch.bool))[None])[0, [1, 0]].float()
    torch.testing.assert_close(result.extras["base"][0], base)
    torch.testing.assert_close(result.values[0].sum((1, 2)), model(image[None])[0, [1, 0]].float() - base)
    assert result.evaluations == budget // 2 * 2


@pytest.mark.parametrize(("height", "width", "budget"), [(4, 4, 10_000), (3, 7, 10_000), (6, 5, 10_000), (16, 12, 200)])
def test_partition_shap_matches_shap(height, width, budget):
    image = draw_uniform(1, height, width)
    model = make_interacting_model(image)
    masker = shap.maskers.Image(np.full((height, width, 1), 0.5))
    shap_explainer = shap.PartitionExplainer(lambda pixels: model(torch.from_numpy(pixels)).numpy(), masker)
    expected = shap_explainer(image[..., None].numpy(), max_evals=budget, batch_size=50, silent=True).values[0, :, :, 0]
    result = shapeval.explain(model, image, "shap-grey", target=[0, 1], max_evals=budget)
    np.testing.assert_allclose(result.values[0].permute(1, 2, 0), expected, atol=1e-5, rtol=0)


def test_partition_shap_does_not_depend_on_batch_size():
    image = draw_uniform(3, 16, 16)
    model = make_interacting_model(image)
    maps = [shapeval.explain(model, image, max_evals=300, batch_size=size).values for size in (1, 7, 500)]
    for values in maps[1:]:
        torch.testing.assert_close(values, maps[0], atol=1e-7, rtol=0)


def test_partition_shap_refines_down_to_only_relevant_pixel():
    image = torch.ones(1, 32, 32)
    values = shapeval.explain(lambda pixels: pixels[:, :, 5, 9], image, "shap-black", max_evals=20_000).values
    assert values[0, 0, 5, 9] == pytest.approx(1)
    assert values.abs().sum() == pytest.approx(1)


def test_partition_shap_with_marginal_matches_closed_form_of_linear_model():
    image = draw_uniform(3, 3, 4)
    background = draw_uniform(5, 3, 3, 4, seed=1)
    weights = draw_uniform(3, 3, 4, seed=2) - 0.5
    result = shapeval.explain(
        lambda pixels: (pixels * weights).sum((1, 2, 3))[:, None], image, "shap-marginal", background=background
    )
    torch.testing.assert_close(result.values[0, 0], (weights * (image - background.mean(0))).sum(0))


def test_removal_masks_keep_exactly_their_spans():
    tree = build_bisection_tree(5, 7, torch.device("cpu"))
    kept_spans = [(), (0, 35), (20, 30, 3, 9), (4, 6, 6, 11, 34, 35)]
    for mask, edges in zip(tree.build_removal_masks(kept_spans), kept_spans, strict=True):
        ranks = [rank for start, stop in zip(edges[::2], edges[1::2], strict=True) for rank in range(start, stop)]
        assert sorted(tree.ranks[~mask.numpy()].tolist()) == sorted(ranks)
