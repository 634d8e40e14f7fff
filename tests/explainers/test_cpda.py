"""CPDA, against a loop over the windows that resizes with Pillow."""

from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from query_helpers import draw_uniform

import shapeval
from shapeval.classifier import ResizeCrop
from shapeval.explainers import cpda


def make_softmax_model(*shape):
    weights = (draw_uniform(int(np.prod(shape)), 3, seed=1) - 0.5) / 2
    return lambda pixels: ((pixels.flatten(1) - 0.5) @ weights).softmax(1)


def resize_with_pillow(window, height, width, resample=Image.Resampling.BILINEAR):
    planes = [np.array(Image.fromarray(plane.numpy()).resize((width, height), resample)) for plane in window]
    return torch.from_numpy(np.stack(planes)).clamp(0, 1)


def compute_window_relevance(model, image, patch, stride, original=None, **resize_options):
    """Return each window's relevance ``(windows, K)``, and its mask ``(windows, H, W)``."""
    source = image if original is None else original
    height, width = image.shape[1:]
    zoom = source.shape[1] // height
    starts = [sorted({*range(0, side - patch + 1, stride), side - patch}) for side in (height, width)]
    relevance = []
    masks = []
    for top, left in product(*starts):
        window = source[:, top * zoom : (top + patch) * zoom, left * zoom : (left + patch) * zoom]
        resized_window = resize_with_pillow(window, height, width, **resize_options)
        relevance.append(model(image[None])[0] - model(resized_window[None])[0])
        masks.append(torch.zeros(height, width))
        masks[-1][top : top + patch, left : left + patch] = 1
    return torch.stack(relevance), torch.stack(masks)


def compute_reference_map(relevance, masks, patch, stride):
    """Return the paper's sum, with the border pixels weighted as if as many windows covered them as the interior."""
    mean = torch.einsum("jk,jhw->khw", relevance, masks) / masks.sum(0)
    return (relevance.sum(0)[:, None, None] - (patch / stride) ** 2 * mean) / (masks[0].numel() - patch**2)


def add_offset(result):
    return result.values[0] + result.extras["offset"][0, :, None, None]


def test_cpda_solves_saturated_example_of_paper():
    def compute_maximum(pixels):
        return pixels.flatten(1).amax(1, keepdim=True)

    image = torch.tensor([[[1.0, 1.0, 0.0]]])
    result = shapeval.explain(compute_maximum, image, "cpda", patch=1, stride=1)
    assert add_offset(result).flatten().tolist() == [0.5, 0.5, 0]
    assert not shapeval.explain(compute_maximum, image, "occlusion", patch=1, stride=1).values.any()


@pytest.mark.parametrize(("shape", "patch", "stride"), [((3, 12, 16), 4, 4), ((1, 15, 11), 4, 2), ((3, 13, 13), 5, 3)])
def test_cpda_matches_reference_loop(shape, patch, stride):
    image = draw_uniform(*shape)
    model = make_softmax_model(*shape)
    relevance, masks = compute_window_relevance(model, image, patch, stride)
    result = shapeval.explain(model, image, "cpda", patch=patch, stride=stride, target=[0, 1, 2])
    expected = compute_reference_map(relevance, masks, patch, stride)
    torch.testing.assert_close(add_offset(result), expected, atol=1e-6, rtol=0)
    assert (relevance < 0).any()
    negative = compute_reference_map(relevance.clamp(max=0), masks, patch, stride)
    torch.testing.assert_close(result.extras["negative"][0], negative, atol=1e-6, rtol=0)
    assert result.evaluations == len(masks) + 1


def test_cpda_interior_matches_formula_of_paper():
    image = draw_uniform(1, 16, 16)
    model = make_softmax_model(1, 16, 16)
    relevance, masks = compute_window_relevance(model, image, 4, 2)
    expected = torch.einsum("jk,jhw->khw", relevance, 1 - masks) / (16 * 16 - 4 * 4)
    result = shapeval.explain(model, image, "cpda", patch=4, stride=2, target=[0, 1, 2])
    torch.testing.assert_close(add_offset(result)[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("zoom", "interpolation"), [(3, "bilinear"), (3, "bicubic"), (8, "bicubic")])
def test_cpda_crops_windows_from_original(zoom, interpolation, monkeypatch):
    monkeypatch.setattr(cpda, "MAX_CROP_PIXELS", 1000)
    original = (draw_uniform(3, 12 * zoom, 12 * zoom) * 255).byte()
    model = make_softmax_model(3, 12, 12)
    resize_crop = ResizeCrop(size=(12, 12), resize=(12, 12), interpolation=interpolation)
    classifier = shapeval.Classifier(model, 0, 1, size=resize_crop, head="scores")
    pillow_image = Image.fromarray(original.permute(1, 2, 0).numpy())
    result = shapeval.explain(classifier, pillow_image, "cpda", patch=4, stride=2, target=[0, 1, 2])
    relevance, masks = compute_window_relevance(
        model, result.images[0], 4, 2, original / 255, resample=Image.Resampling[interpolation.upper()]
    )
    torch.testing.assert_close(add_offset(result), compute_reference_map(relevance, masks, 4, 2), atol=1e-6, rtol=0)


def test_cpda_approximates_exact_map_from_quarter_of_windows():
    def score_brightness(pixels):
        return torch.sigmoid(20 * pixels.mean((1, 2, 3)) - 10)[:, None]

    def run_cpda(**options):
        return shapeval.explain(score_brightness, image, "cpda", patch=8, stride=2, **options)

    image = resize_with_pillow(draw_uniform(1, 5, 5), 64, 64, Image.Resampling.BICUBIC)
    exact = run_cpda()
    approximate = run_cpda(max_evals=210)
    assert approximate.evaluations == 210
    assert exact.evaluations == 29 * 29 + 1
    assert np.corrcoef(exact.values.flatten(), approximate.values.flatten())[0, 1] > 0.99
    assert torch.equal(run_cpda(max_evals=900).values, exact.values)


@pytest.mark.parametrize("shape", [(1, 4, 200), (1, 200, 4), (1, 7, 7)])
def test_cpda_budget_supports_constant_scores_and_thin_grids(shape):
    options = {"patch": 4, "stride": 1, "max_evals": 16}
    result = shapeval.explain(lambda pixels: torch.ones(len(pixels), 1), draw_uniform(*shape), "cpda", **options)
    torch.testing.assert_close(result.values, torch.full_like(result.values, 16 / (shape[1] * shape[2] - 16)))


@pytest.mark.parametrize(("options", "message"), [({"stride": 21}, "would skip pixels"), ({"patch": 32}, "too large")])
def test_cpda_rejects_invalid_windows(options, message):
    with pytest.raises(shapeval.ShapevalError, match=message):
        shapeval.explain(make_softmax_model(1, 32, 32), draw_uniform(1, 32, 32), "cpda", **options)
