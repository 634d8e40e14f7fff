"""Every perturbation, against a NumPy or OpenCV reference."""

from itertools import product

import cv2
import numpy as np
import pytest
import torch

from shapeval import ShapevalError
from shapeval.perturbations import PERTURBATIONS, get_perturbation
from shapeval.reference import Reference


def find_farthest_corner(colour):
    corners = np.array(list(product([0, 1], repeat=len(colour))))
    return corners[np.linalg.norm(corners - colour, axis=1).argmax()]


def compute_cell_fill(image, cell_size):
    fill = np.empty_like(image)
    for top, left in product(range(0, image.shape[0], cell_size), range(0, image.shape[1], cell_size)):
        cell = np.s_[top : top + cell_size, left : left + cell_size]
        fill[cell] = find_farthest_corner(image[cell].mean((0, 1)))
    return fill


def inpaint_with_opencv(image, mask, flag):
    if mask.all():
        return image.mean((0, 1))
    return cv2.inpaint(np.rint(image * 255).astype(np.uint8), mask.astype(np.uint8), 3, flag).reshape(image.shape) / 255


# From an (H, W, C) image, a mask and the (N, H, W, C) background images, to the fill.
REFERENCE_FILLS = {
    "mdp": lambda image, mask, backgrounds: find_farthest_corner(image[mask].mean(0)),
    "median-dp": lambda image, mask, backgrounds: find_farthest_corner(np.median(image[mask], axis=0)),
    "mdp-cell": lambda image, mask, backgrounds: compute_cell_fill(image, 4),
    "black": lambda image, mask, backgrounds: 0,
    "white": lambda image, mask, backgrounds: 1,
    "grey": lambda image, mask, backgrounds: 0.5,
    "mean": lambda image, mask, backgrounds: backgrounds.mean((0, 1, 2)),
    "blur-5": lambda image, mask, backgrounds: cv2.GaussianBlur(image, (5, 5), 0).reshape(image.shape),
    "blur-51": lambda image, mask, backgrounds: cv2.GaussianBlur(image, (51, 51), 0).reshape(image.shape),
    "box-4": lambda image, mask, backgrounds: cv2.blur(image, (4, 4)).reshape(image.shape),
    "telea": lambda image, mask, backgrounds: inpaint_with_opencv(image, mask, cv2.INPAINT_TELEA),
    "navier-stokes": lambda image, mask, backgrounds: inpaint_with_opencv(image, mask, cv2.INPAINT_NS),
    "marginal": lambda image, mask, backgrounds: backgrounds,
}


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", REFERENCE_FILLS)
def test_perturbation_matches_reference_loop(name, channel_count):
    generator = np.random.default_rng(0)
    image = generator.random((11, 14, channel_count), np.float32)
    backgrounds = generator.random((3, 11, 14, channel_count), np.float32)
    masks = generator.random((12, 11, 14)) < np.linspace(0, 1, 12)[:, None, None] ** 2
    expected = []
    for mask in masks:
        fill = REFERENCE_FILLS[name](image, mask, backgrounds) if mask.any() or name == "marginal" else 0
        expected.append(np.where(mask[..., None], fill, image).reshape(-1, *image.shape))
    reference = Reference.from_images(torch.from_numpy(backgrounds).permute(0, 3, 1, 2), cell=4)
    result = get_perturbation(name)(torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(masks), reference)
    assert result.dtype == torch.float32
    np.testing.assert_allclose(result.permute(0, 2, 3, 1), np.concatenate(expected), atol=1e-6)


def test_reference_fills_cover_every_perturbation():
    covered_names = {name.rstrip("0123456789") for name in REFERENCE_FILLS} | {"colour", "road"}  # See test_road.py.
    assert covered_names == {name.rstrip("K") for name in PERTURBATIONS}


def test_mdp_finds_farthest_colour_in_rgb_cube():
    cube = torch.cartesian_prod(*[torch.linspace(0, 1, 11)] * 3)
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(3, 4, 4, generator=generator)
    masks = torch.rand(50, 4, 4, generator=generator) < 0.4
    masks[:, 0, 0] = True
    for mask, result in zip(masks, get_perturbation("mdp")(image, masks), strict=True):
        expected = cube[(cube - image[:, mask].mean(1)).norm(dim=1).argmax()]
        assert (expected == result[:, mask].T).all()


@pytest.mark.parametrize("name", ["mdp", "median-dp"])
@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_mdp_breaks_ties_towards_black(name, batch_size):
    ramp = (torch.arange(256) / 255).expand(1, 20, 256)
    masks = torch.zeros(batch_size, 20, 256, dtype=torch.bool)
    for margin, mask in enumerate(masks):
        mask[:, margin : 256 - margin] = True
    assert not get_perturbation(name)(ramp, masks)[:, 0][masks].any()


def test_constant_colour_fills_with_its_option():
    perturbation = get_perturbation({"name": "colour", "colour": [1, 0, 0.25]})
    result = perturbation(torch.zeros(3, 1, 2), torch.tensor([[[True, False]]]))
    assert result[0, :, 0].T.tolist() == [[1, 0, 0.25], [0, 0, 0]]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("blur-4", "must be odd"),
        ("telia", "Did you mean telea"),
        ({"name": "colour", "colour": 128}, "less than or equal to 1"),
        ({"name": "colour", "colour": [1, 0, 0]}, "cannot fill a greyscale image"),
        ({"name": "mdp", "kernel": 3}, "no such option"),
    ],
)
def test_perturbation_rejects_invalid_options(spec, message):
    with pytest.raises(ShapevalError, match=message):
        get_perturbation(spec)(torch.zeros(1, 4, 4), torch.ones(1, 4, 4, dtype=torch.bool))
