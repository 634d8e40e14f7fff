from itertools import product

import numpy as np
import pytest
import torch
from query_helpers import draw_uniform
from scipy import sparse

from shapeval.perturbations import get_perturbation
from shapeval.reference import Reference

NOISELESS = get_perturbation({"name": "road", "noise": 0})


def create_masks(height, width):
    masks = torch.zeros(5, height, width, dtype=torch.bool)
    masks[0] = draw_uniform(height, width) < 0.5
    masks[1, height // 4 :, : width - 2] = True
    masks[2] = draw_uniform(height, width, seed=1) < 0.97
    masks[3] = True
    masks[:, -1, -1] = False
    return masks


def solve_directly(image, removed):
    height, width = removed.shape
    matrix = sparse.eye(height * width, format="lil")
    for row, column in removed.nonzero().tolist():
        weights = {
            (row + down) * width + column + right: 1 / 12 if down and right else 1 / 6
            for down, right in product((-1, 0, 1), repeat=2)
            if (down or right) and 0 <= row + down < height and 0 <= column + right < width
        }
        for index, weight in weights.items():
            matrix[row * width + column, index] = -weight / sum(weights.values())
    known = (image * ~removed).flatten(1).T.double().numpy()
    return torch.from_numpy(sparse.linalg.spsolve(matrix.tocsr(), known).T).float().reshape(image.shape)


@pytest.mark.parametrize("shape", [(3, 40, 40), (1, 21, 67), (3, 1, 30), (1, 2, 3)])
def test_road_matches_direct_solution(shape):
    image = draw_uniform(*shape)
    masks = create_masks(*shape[1:])
    for actual, mask in zip(NOISELESS(image, masks), masks, strict=True):
        torch.testing.assert_close(actual, solve_directly(image, mask), rtol=0, atol=2e-3)


def test_road_matches_quantus():
    quantus = pytest.importorskip("quantus")
    image = draw_uniform(3, 24, 24)
    mask = draw_uniform(24, 24, seed=1) < 0.6
    mask[[0, -1]] = mask[:, [0, -1]] = False  # At the left and right border, Quantus wraps around to the next row.
    expected = quantus.noisy_linear_imputation(image.numpy(), np.flatnonzero(mask), noise=0)
    np.testing.assert_allclose(NOISELESS(image, mask[None])[0], expected, atol=2e-3)


def test_road_does_not_depend_on_batch_or_removed_pixels():
    image = draw_uniform(3, 32, 32)
    masks = create_masks(32, 32)
    alone = NOISELESS(image.masked_fill(masks[1], 0), masks[1:2])
    torch.testing.assert_close(NOISELESS(image, masks)[1:2], alone, rtol=0, atol=1e-5)


def test_road_adds_fixed_noise_and_fills_empty_image_with_mean_colour():
    image = torch.full((3, 64, 64), 0.5)
    masks = torch.ones(2, 64, 64, dtype=torch.bool)
    masks[0, 0] = False
    reference = Reference(torch.tensor([0.1, 0.2, 0.3]))
    partial, empty = get_perturbation("road")(image, masks, reference)
    assert partial[:, 0].equal(image[:, 0])
    assert float((partial[:, 1:] - 0.5).std()) == pytest.approx(0.01, rel=0.05)
    assert empty.equal(reference.colour.view(3, 1, 1).expand_as(image))
    assert partial.equal(get_perturbation("road")(image, masks, reference)[0])
