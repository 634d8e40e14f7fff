import subprocess
import sys
from dataclasses import replace
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import shapeval
from shapeval import ShapevalError
from shapeval.plotting import compute_colour_limit, render_image_tile, render_map_tile


def make_explanation(count=1, shape=(3, 12, 16), method="mine", **overrides):
    """Class 0's map is 2 on the left half, and class 1's is -1 there."""
    values = torch.zeros(count, 2, *shape[1:])
    values[..., : shape[2] // 2] = torch.tensor([2.0, -1.0])[:, None, None]
    explanation = shapeval.Explanation(
        method=method,
        values=values,
        targets=torch.tensor([[0, 1]] * count),
        target_names=[["cat", "dog"]] * count,
        scores=torch.tensor([[0.75, 0.25]] * count),
        images=torch.full((count, *shape), 0.5),
        extras={},
        evaluations=0,
        names=[f"{index}.jpg" for index in range(count)],
    )
    return replace(explanation, **overrides)


def list_texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def list_tiles(figure):
    return [image for image in figure.axes[0].images if image.get_array().shape[0] > 1]


def test_map_tile_colours_diverge_from_neutral_zero():
    negative, zero, positive = np.asarray(render_map_tile(np.zeros((1, 1, 3)), [[-1, 0, 1]], "map"), int)[0]
    assert negative[2] > negative[0] + 80
    assert positive[0] > positive[2] + 80
    assert zero.min() > 240
    assert np.ptp(zero) <= 1


def test_overlay_shows_luminance_under_weak_and_strong_colours():
    image = np.array([[[1.0, 0, 1, 0]], [[0, 0, 0, 0]], [[0, 0, 0, 0]]])
    values = [[0, 0, 1, 1]]
    overlay = np.asarray(render_map_tile(image, values), int)[0]
    assert np.ptp(overlay[0]) <= 1
    assert overlay[0, 0] > overlay[1, 0] > 128
    assert (overlay[2] > overlay[3]).all()
    assert overlay[2, 0] > overlay[2, 2] + 60


def test_transparency_shows_image_where_map_is_positive():
    tile = render_map_tile(np.full((1, 1, 4), 55, np.uint8), [[-2, 0, 1, 2]], "transparency")
    assert np.asarray(tile)[0, :, 0].tolist() == [255, 255, 155, 55]


def test_image_tile_fades_pixels_outside_mask():
    inside, outside = np.asarray(render_image_tile(np.array([[[1.0, 1]], [[0, 0]], [[0, 0]]]), [[True, False]]))[0]
    assert inside.tolist() == [255, 0, 0]
    assert np.ptp(outside) == 0


def test_colour_limit_ignores_outliers_but_not_sparse_values():
    assert compute_colour_limit(np.r_[np.ones(999), -500]) == 1
    assert compute_colour_limit(np.r_[np.zeros(9999), -3]) == 3
    assert compute_colour_limit(np.linspace(-2, 1, 1000)) == 2
    assert compute_colour_limit(np.zeros(5)) == 0


def test_colour_scale_is_shared_by_targets_but_not_methods():
    assert list_texts(make_explanation().plot()).count("+2") == 2
    assert {"≥0.5", "cat (0.75)", "dog (0.25)", "0.jpg: mine"} <= set(list_texts(make_explanation().plot(limit=0.5)))
    others = [
        make_explanation(method="large", values=make_explanation().values * 100),
        make_explanation(method="flat", values=make_explanation().values * 0),
    ]
    labels = list_texts(shapeval.compare([make_explanation(), *others]))
    assert [labels.count(text) for text in ("mine", "large", "+2", "+2e+02", "zero everywhere")] == [2] * 5


def test_saved_figure_preserves_map_orientation(tmp_path):
    values = torch.zeros(1, 2, 12, 16)
    values[0, 0, :6, :8] = 1
    values[0, 0, 6:, 8:] = -1
    figure = make_explanation(values=values).plot(tmp_path / "new" / "maps.PNG", "map")
    saved = np.asarray(Image.open(tmp_path / "new" / "maps.PNG"), int)
    left, right, bottom, top = (round(inches * figure.dpi) for inches in list_tiles(figure)[1].get_extent())
    assert saved[top + 9, left + 9, :3].argmax() == 0
    assert saved[bottom - 9, right - 9, :3].argmax() == 2


def test_layout_stacks_strips_and_puts_images_in_rows():
    def list_corners(shape):
        return np.array([tile.get_extent() for tile in list_tiles(make_explanation(shape=shape).plot())])[:, [0, 3]]

    assert [len(set(column)) for column in list_corners((1, 20, 256)).T] == [1, 3]
    assert [len(set(column)) for column in list_corners((3, 24, 32)).T] == [3, 1]


def test_plot_adds_truth_mask_and_negative_panels():
    negative = torch.zeros(1, 2, 12, 16)
    negative[0, 1] = -3
    explanation = make_explanation(extras={"negative": negative})
    labels = list_texts(explanation.plot(truth=explanation.values[0], mask=np.ones((12, 16), bool)))
    assert {"mask", "truth: cat", "truth: dog", "negative: dog (0.25)"} <= set(labels)
    assert "negative: cat (0.75)" not in labels


def test_labels_are_literal_text_in_every_format(tmp_path):
    explanation = make_explanation(target_names=[["$\\oops{$", "<b>\x07猫"]])
    for suffix in ("png", "svg", "pdf"):
        figure = explanation.plot(tmp_path / f"maps.{suffix}")
    assert "$\\oops{$ (0.75)" in list_texts(figure)
    assert ElementTree.parse(tmp_path / "maps.svg").getroot().tag.endswith("svg")
    assert b"/Type3" not in (tmp_path / "maps.pdf").read_bytes()


def test_notebook_preview_has_bounded_size():
    def get_preview_size(count):
        return Image.open(BytesIO(make_explanation(count)._repr_png_()[0])).size

    assert get_preview_size(4) == get_preview_size(300)
    assert make_explanation().plot()._repr_png_()[0].startswith(b"\x89PNG")


def test_plotting_does_not_import_pyplot():
    script = "import sys; from shapeval.plotting import *; tile = render_image_tile([[[0.]]]); "
    script += "render_panel_grid([PanelGroup('', [Panel('a', tile)])]).to_bytes('png'); "
    script += "print('matplotlib.pyplot' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda: make_explanation().plot("maps.bmp"), "but got '.bmp'"),
        (lambda: make_explanation().plot(style="overlai"), "Did you mean overlay"),
        (lambda: make_explanation().plot(images=1), "from 0 to 0"),
        (lambda: make_explanation().plot(limit=0), "above 0"),
        (lambda: make_explanation().plot(mask=np.ones((5, 5))), r"\(1, 12, 16\)"),
        (lambda: make_explanation(150).plot(), "too many"),
        (lambda: shapeval.compare([]), "one or more"),
        (lambda: shapeval.compare([make_explanation(), make_explanation(2)]), "different images"),
        (
            lambda: shapeval.compare([make_explanation(), make_explanation(targets=torch.tensor([[1, 0]]))]),
            "different classes",
        ),
    ],
)
def test_plot_rejects_invalid_arguments(plot, message):
    with pytest.raises(ShapevalError, match=message):
        plot()
