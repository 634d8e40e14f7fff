"""LIME and Kernel SHAP, against linear models, scikit-learn and shap."""

import numpy as np
import pytest
import shap
import torch
from assertions import assert_close_to_peak
from query_helpers import derive_method_seed, draw_uniform
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_distances

import shapeval
from shapeval.explainers.superpixels import segment_image
from shapeval.seeding import seed_global_rng


def make_linear_case(channel_count):
    """Return an image, a linear model of two classes, the superpixel labels, and their contributions over black."""
    torch.manual_seed(0)
    image = torch.rand(channel_count, 24, 30)
    weights = torch.randn(2, channel_count, 24, 30) / 10
    labels = segment_image(image, 12)
    contributions = torch.zeros(2, int(labels.max()) + 1)
    contributions.index_add_(1, labels.flatten(), (weights * image).sum(1).flatten(1))
    return image, lambda pixels: pixels.flatten(1) @ weights.flatten(1).T, labels, contributions


@pytest.mark.parametrize("channel_count", [1, 3])
def test_lime_recovers_linear_model(channel_count):
    image, model, labels, contributions = make_linear_case(channel_count)
    result = shapeval.explain(model, image, "lime", segments=12, perturbation="black", target=[0, 1])
    assert_close_to_peak(result.values[0], contributions[:, labels], 0.02)
    assert result.evaluations == 1001


@pytest.mark.parametrize("kernel_width", [0.25, 0.1])
def test_lime_matches_sklearn_ridge_on_same_coalitions(kernel_width):
    image, linear_model, labels, _ = make_linear_case(3)
    batches = []

    def record_and_score(pixels):
        batches.append(pixels.clone())
        return linear_model(pixels).sin()

    options = {"segments": 12, "max_evals": 80, "kernel_width": kernel_width, "perturbation": "black"}
    result = shapeval.explain(record_and_score, image, "lime", target=[1, 0], **options)
    perturbed_images = torch.cat(batches)[-80:]
    is_kept = [perturbed_images[:, 0, labels == label].any(1) for label in labels.unique()]
    coalitions = torch.stack(is_kept, dim=1).double().numpy()
    assert coalitions[0].all()
    assert coalitions[1:].mean() == pytest.approx(0.5, abs=0.06)
    distances = cosine_distances(coalitions, coalitions[:1])[:, 0]
    sample_weights = np.sqrt(np.exp(-(distances**2) / kernel_width**2))  # The kernel of the lime package.
    ridge = Ridge(alpha=1).fit(coalitions, linear_model(perturbed_images).sin()[:, [1, 0]].numpy(), sample_weights)
    assert_close_to_peak(result.values[0], torch.from_numpy(ridge.coef_)[:, labels], 1e-5)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_kernel_shap_recovers_linear_model(channel_count):
    image, model, labels, contributions = make_linear_case(channel_count)
    options = {"segments": 12, "max_evals": 200, "perturbation": "black", "target": [0, 1]}
    result = shapeval.explain(model, image, "kernel-shap", **options)
    expected = (contributions / labels.flatten().bincount())[:, labels]
    torch.testing.assert_close(result.values[0], expected, atol=1e-6, rtol=0)
    assert result.evaluations <= 201


def test_kernel_shap_matches_direct_shap_call():
    first_image, linear_model, _, _ = make_linear_case(3)
    images = torch.stack([first_image, draw_uniform(3, 24, 30, seed=1)])
    spec = {"name": "kernel-shap", "segments": 12, "max_evals": 100, "perturbation": "black"}

    def compute_scores(pixels):
        return linear_model(pixels).sin()

    def compute_reference_map(image):
        labels = segment_image(image, 12)
        areas = labels.flatten().bincount()
        all_kept = np.ones((1, len(areas)), np.float32)

        def score_coalitions(coalitions):
            return compute_scores(image * torch.from_numpy(coalitions).float()[:, None, labels]).numpy()

        with seed_global_rng(derive_method_seed(spec, image), image.device):
            shap_explainer = shap.KernelExplainer(score_coalitions, 0 * all_kept)
            values = shap_explainer.shap_values(all_kept, nsamples=98, l1_reg=False, silent=True)
        return (torch.from_numpy(values[0]).T / areas)[:, labels]

    result = shapeval.explain(compute_scores, images, spec, target=[0, 1])
    assert_close_to_peak(result.values, torch.stack([compute_reference_map(image) for image in images]), 1e-4)


@pytest.mark.parametrize("method", ["lime", "kernel-shap"])
def test_superpixel_masks_depend_only_on_seed(method):
    image, linear_model, _, _ = make_linear_case(3)

    def compute_map(seed):
        options = {"segments": 12, "max_evals": 60, "seed": seed}
        return shapeval.explain(lambda pixels: linear_model(pixels).sin(), image, method, **options).values

    assert torch.equal(compute_map(0), compute_map(0))
    assert not torch.equal(compute_map(0), compute_map(1))


@pytest.mark.parametrize("make_image", [torch.rand, torch.zeros])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 20, 256)])
def test_segment_image_approximates_segment_count_on_noise_and_constant_images(make_image, shape):
    torch.manual_seed(0)
    assert 25 < len(segment_image(make_image(shape), 50).unique()) < 100


def test_kernel_shap_rejects_underdetermined_budget():
    image, model, _, _ = make_linear_case(1)
    with pytest.raises(shapeval.ShapevalError, match="at least 102"):
        shapeval.explain(model, image, "kernel-shap", max_evals=50)
