"""Occlusion, against captum."""

import pytest
import torch
from captum.attr import Occlusion

import shapeval


@pytest.mark.parametrize(("shape", "patch", "stride"), [((3, 12, 16), 4, 2), ((1, 9, 15), 3, 3)])
def test_occlusion_matches_captum(shape, patch, stride):
    torch.manual_seed(0)
    image = torch.rand(shape)
    weights = torch.randn(image.numel(), 3) / 5

    def compute_scores(pixels):
        return (pixels.flatten(1) @ weights).softmax(1)

    result = shapeval.explain(compute_scores, image, "occlusion", patch=patch, stride=stride, target=[2, 0])
    window_shape = (shape[0], patch, patch)
    strides = (shape[0], stride, stride)
    for values, target in zip(result.values[0], [2, 0], strict=True):
        expected = Occlusion(compute_scores).attribute(image[None], window_shape, strides, baselines=0.5, target=target)
        torch.testing.assert_close(values, expected[0, 0], atol=1e-6, rtol=0)


def test_occlusion_aligns_last_window_with_edge():
    image = torch.tensor([[[0.1, 0.2, 0.3, 0.4, 0.5]]]).expand(1, 2, 5)
    options = {"patch": 2, "stride": 2, "perturbation": "black"}
    result = shapeval.explain(lambda pixels: pixels[:, :, 0].sum(-1), image, "occlusion", **options)
    assert result.values[0, 0, 0].tolist() == pytest.approx([0.3, 0.3, 0.7, 0.8, 0.9])
