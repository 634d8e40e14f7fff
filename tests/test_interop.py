"""The masker for shap, and the conversion to a ``shap.Explanation``."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import shap
import torch
from query_helpers import draw_uniform

import shapeval
from shapeval import ShapevalError

SHAPE = (3, 4, 3)
WEIGHTS = torch.randn(36, 2, generator=torch.Generator().manual_seed(0))


def compute_scores(images):
    return torch.tanh((images.flatten(1) - 0.5) @ WEIGHTS)


def compute_channels_last_scores(images):
    return compute_scores(torch.from_numpy(images).permute(0, 3, 1, 2)).numpy()


def draw_images(image_count, seed=1):
    return draw_uniform(image_count, 3, 3, 4, seed=seed)


def to_channels_last(images):
    return images.permute(0, 2, 3, 1).numpy()


def collect_plot_titles(explanation):
    plt.switch_backend("agg")
    shap.plots.image(explanation, show=False)
    titles = [axes.get_title() for axes in plt.gcf().axes if axes.get_title()]
    plt.close()
    return titles


@pytest.mark.parametrize("name", ["mdp", "blur-3", "mean", "marginal"])
def test_shap_masker_gives_partition_shap_values(name):
    images = draw_images(2)
    background = draw_images(3, seed=2)
    masker = shapeval.shap_masker(name, SHAPE, background=to_channels_last(background))
    shap_explainer = shap.Explainer(compute_channels_last_scores, masker, output_names=["a", "b"])
    shap_result = shap_explainer(to_channels_last(images), max_evals=1000, silent=True)
    result = shapeval.explain(compute_scores, images, f"shap-{name}", target=[0, 1], background=background).to_shap()
    assert np.abs(shap_result.values).max() > 0.01
    np.testing.assert_allclose(shap_result.values, result.values, atol=1e-5)
    np.testing.assert_allclose(shap_result.base_values, result.base_values, atol=1e-5)
    assert collect_plot_titles(shap_result) == ["a", "b"]


@pytest.mark.parametrize(("dtype", "peak"), [(np.uint8, None), (np.float64, 255)])
def test_shap_masker_keeps_dtype_and_range(dtype, peak):
    image = np.array([[[10, 200, 90], [30, 250, 170]]], dtype)
    outputs = shapeval.shap_masker("mdp", (1, 2, 3), peak=peak)(np.array([True, False]), image)
    assert len(outputs) == 1
    assert outputs[0].dtype == dtype
    assert outputs[0].tolist() == [[[[10, 200, 90], [255, 0, 0]]]]


def test_shap_masker_detects_image_modified_in_place():
    masker = shapeval.shap_masker("mdp", (1, 2, 1))
    image = np.zeros((1, 2, 1))
    assert masker(False, image)[0].min() == 1
    image += 1
    assert masker(False, image)[0].max() == 0


def test_shap_masker_rejects_wrong_layout_and_range():
    with pytest.raises(ShapevalError, match="channels last"):
        shapeval.shap_masker("mdp", (3, 8, 8))
    masker = shapeval.shap_masker("mdp", SHAPE)
    with pytest.raises(ShapevalError, match=r"not \(3, 3, 4\)"):
        masker(True, np.zeros((3, 3, 4)))
    with pytest.raises(ShapevalError, match="peak=255"):
        masker(True, np.full(SHAPE, 200.0))
    with pytest.raises(ShapevalError, match="inside the model"):
        masker(True, np.full(SHAPE, -1.0))


@pytest.mark.parametrize(("image_count", "target"), [(1, "predicted"), (3, "predicted"), (3, "top-2"), (2, [1, 0])])
def test_to_shap_plots_with_classes_of_each_image(image_count, target):
    image = draw_images(1)
    images = torch.cat([image, 1 - image, image])[:image_count]  # The model is an odd function, so the classes swap.
    result = shapeval.explain(compute_scores, images, "random", target=target, progress=False)
    converted = result.to_shap()
    rows = result.target_names if image_count == 3 else result.target_names[:1]
    assert collect_plot_titles(converted) == [name for row in rows for name in row]
    assert collect_plot_titles(converted[0]) == result.target_names[0]
    assert converted.values[-1, 2, 1, 0, -1] == result.values[-1, -1, 2, 1]
    np.testing.assert_array_equal(converted.data, to_channels_last(images))
