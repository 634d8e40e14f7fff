"""PDA, on a Gaussian random field whose conditional distributions are known."""

import numpy as np
import pytest
import torch
from query_helpers import CONTRACT_PROBE_COUNT

import shapeval
from shapeval.explainers.pda import PDA
from shapeval.reference import Reference
from shapeval.seeding import create_generator

SIDE = 8
POINTS = np.indices((SIDE, SIDE)).reshape(2, -1).T
COVARIANCE = 0.01 * np.exp(-np.linalg.norm(POINTS[:, None] - POINTS, axis=-1) / 3)


@pytest.fixture(scope="module")
def field_images():
    """Return greyscale images from a Gaussian field with the covariance ``COVARIANCE``."""
    draws = np.random.default_rng(0).multivariate_normal(np.full(SIDE**2, 0.5), COVARIANCE, 4000)
    return torch.from_numpy(draws).float().view(-1, 1, SIDE, SIDE).clamp(0, 1)


def compute_exact_conditional(image, top, left):
    """Return a 2 x 2 window's mean and covariance given its 1 px ring, from the precision matrix."""
    offsets = POINTS - (top, left)
    in_patch = ((offsets >= -1) & (offsets < 3)).all(1)
    in_window = ((offsets >= 0) & (offsets < 2)).all(1)[in_patch]
    precision = np.linalg.inv(COVARIANCE[in_patch][:, in_patch])
    covariance = np.linalg.inv(precision[in_window][:, in_window])
    ring = image.flatten().numpy()[in_patch][~in_window]
    return 0.5 - covariance @ precision[in_window][:, ~in_window] @ (ring - 0.5), covariance


def test_pda_draws_windows_from_conditional_gaussian(field_images):
    corners = [(3, 3), (0, 0), (6, 2), (2, 4)]
    pda = PDA(patch=2, stride=1, surround=1, samples=20_000)
    means, noises, ring_types = pda.compute_conditionals(
        field_images[0], Reference.from_images(field_images), torch.tensor(corners), create_generator(0)
    )
    for corner, mean, ring_type in zip(corners, means, ring_types, strict=True):
        expected_mean, expected_covariance = compute_exact_conditional(field_images[0], *corner)
        np.testing.assert_allclose(mean[0], expected_mean, atol=0.008)
        np.testing.assert_allclose(np.cov(noises[ring_type, :, 0].T), expected_covariance, atol=3e-4)


def test_pda_matches_closed_form_of_linear_model(field_images):
    weights = torch.linspace(-1, 1, SIDE**2).view(SIDE, SIDE)
    image = field_images[1]
    expected = torch.zeros(SIDE, SIDE)
    for top, left in POINTS[(POINTS % 2 == 0).all(1)]:
        window = np.s_[top : top + 2, left : left + 2]
        mean = torch.from_numpy(compute_exact_conditional(image, top, left)[0]).view(2, 2)
        expected[window] = (weights[window] * (image[0][window] - mean)).sum()
    options = {"patch": 2, "stride": 2, "surround": 1, "samples": 2000, "background": field_images}
    result = shapeval.explain(lambda pixels: (pixels * weights).sum((2, 3)), image, "pda", **options)
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(result.values[0, 0], expected, atol=0.02, rtol=0)
    assert result.evaluations == 16 * 2000 + 1


def test_pda_resamples_each_channel_separately():
    image = torch.tensor([0.1, 0.5, 0.9]).view(3, 1, 1).expand(3, 12, 14)
    batches = []

    def record_and_score(pixels):
        batches.append(pixels)
        return pixels.mean((2, 3))

    shapeval.explain(record_and_score, image, "pda", patch=4, stride=3, samples=2)
    assert 0 < (torch.cat(batches)[CONTRACT_PROBE_COUNT:] - image).abs().max() < 0.01


def test_pda_draws_depend_only_on_seed(field_images):
    def run_pda(**options):
        spec = {"name": "pda", "patch": 3, "stride": 2}
        return shapeval.explain(lambda pixels: pixels.std((2, 3)), field_images[2], spec, **options).values

    torch.testing.assert_close(run_pda(batch_size=3), run_pda(batch_size=64), atol=1e-7, rtol=0)
    assert not torch.allclose(run_pda(seed=1), run_pda())
