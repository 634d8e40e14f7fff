"""``shapeval.explain``: its inputs, its result and its errors."""

import numpy as np
import pytest
import torch
from PIL import Image
from query_helpers import CONTRACT_PROBE_COUNT, CountingModel, compute_channel_means, draw_uniform
from torch import nn

import shapeval
from shapeval import Classifier, ShapevalError

IMAGES = draw_uniform(2, 3, 8, 10)


def test_explanation_describes_each_image_and_target():
    model = CountingModel(compute_channel_means)
    classifier = Classifier(model, 0, 1, class_names=["r", "g", "b"], head="scores")
    result = shapeval.explain(classifier, IMAGES, "shap-black", target="top-2", max_evals=20)
    scores, targets = compute_channel_means(IMAGES).topk(2)
    assert result.values.shape == (2, 2, 8, 10)
    assert torch.equal(result.targets, targets)
    assert result.target_names == [["rgb"[index] for index in row] for row in targets]
    torch.testing.assert_close(result.scores, scores)
    torch.testing.assert_close(result.values.sum((2, 3)), scores)
    assert result.evaluations == model.image_count - CONTRACT_PROBE_COUNT == 2 * 20


@pytest.mark.parametrize(
    ("target", "expected"),
    [(2, [2]), ("green", [1]), (["Dark_Blue", 0], [2, 0]), (torch.tensor(1), [1]), (np.int64(1), [1])],
)
def test_explain_selects_targets_by_index_or_name(target, expected):
    classifier = Classifier(compute_channel_means, 0, 1, class_names=["red", "green", "dark blue"])
    assert shapeval.explain(classifier, IMAGES, "zero", target=target).targets.tolist() == [expected] * 2


def test_explain_gives_one_result_for_files_pillow_images_and_arrays(tmp_path):
    pixels = (IMAGES[0] * 255).byte()
    pillow_image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    pillow_image.save(tmp_path / "a.png")
    expected = shapeval.explain(compute_channel_means, pixels / 255, max_evals=40).values
    for images in tmp_path / "a.png", [str(tmp_path / "a.png")], pillow_image, pixels.numpy() / 255:
        torch.testing.assert_close(shapeval.explain(compute_channel_means, images, max_evals=40).values, expected)


def test_explain_map_does_not_depend_on_other_images():
    grouped = shapeval.explain(compute_channel_means, IMAGES, "random").values
    alone = shapeval.explain(compute_channel_means, IMAGES[1], "random").values
    assert torch.equal(grouped[1], alone[0])
    assert not torch.equal(grouped[0], grouped[1])


def test_explain_takes_mean_colour_from_background_or_else_model():
    def compute_base_scores(model, **options):
        result = shapeval.explain(model, IMAGES[0], "shap-mean", target=[0, 1, 2], max_evals=2, **options)
        return result.extras["base"][0]

    torch.testing.assert_close(compute_base_scores(compute_channel_means, background=IMAGES), IMAGES.mean((0, 2, 3)))
    assert compute_base_scores(compute_channel_means).tolist() == [0.5] * 3
    classifier = Classifier(compute_channel_means, [0.25, 0.5, 0.75], 1, head="scores")
    assert compute_base_scores(classifier).tolist() == [0] * 3


def test_stored_maps_are_read_and_validated(tmp_path):
    np.save(tmp_path / "0.npy", IMAGES[0, 0].numpy())
    np.save(tmp_path / "1.npy", np.ones((10, 8)))
    result = shapeval.explain(compute_channel_means, IMAGES[0], "maps", root=tmp_path)
    assert torch.equal(result.values[0, 0], IMAGES[0, 0])
    with pytest.raises(ShapevalError, match=r"1\.npy has the shape"):
        shapeval.explain(compute_channel_means, IMAGES, "maps", root=tmp_path)
    (tmp_path / "0.npy").write_text("not an array")
    with pytest.raises(ShapevalError, match=r"Cannot read the map .*0\.npy"):
        shapeval.explain(compute_channel_means, IMAGES, "maps", root=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "cdpa"}, "Unknown method 'cdpa'. Did you mean cpda"),
        ({"method": "shap-mpd"}, "Did you mean mdp"),
        ({"method": "cdpa", "model": "absent.ckpt"}, "Unknown method"),
        ({"method": "cpda", "pach": 4}, "'pach': no such option"),
        ({"max_eval": 10}, "'max_eval': no such option"),
        ({"max_evals": 0}, "max_evals"),
        ({"model": "resnet19"}, "Unknown model"),
        ({"model": nn.Flatten()}, r"shapeval\.Classifier\(module, mean="),
        ({"model": Classifier(nn.Linear(3, 2), 0, 1)}, r"failed on images of shape \(1, 3, 8, 10\)"),
        (
            {"model": Classifier(compute_channel_means, 0, 1, class_names=["a", "b"])},
            "2 class names, but the model has 3",
        ),
        ({"model": lambda pixels: pixels}, r"must return scores \(N, K\)"),
        ({"model": lambda pixels: compute_channel_means(pixels) * torch.nan}, "NaN"),
        ({"model": lambda pixels: compute_channel_means(pixels).log(), "method": "shap-black"}, "NaN or infinity"),
        ({"images": "absent.jpg"}, "Cannot read the image 'absent.jpg'"),
        ({"images": __file__}, r"Cannot read the image .*test_api\.py"),
        ({"images": []}, "at least one image"),
        ({"images": IMAGES * 255}, "pass images / 255"),
        ({"images": (IMAGES * 255).byte()}, "pass images / 255"),
        ({"images": IMAGES * 4 - 2}, "before normalisation"),
        ({"images": IMAGES * torch.nan}, "NaN"),
        ({"images": IMAGES.permute(0, 2, 3, 1)}, "channels last"),
        ({"images": [Image.new("RGB", (4, 4)), Image.new("RGB", (5, 4))]}, "differ in size"),
        ({"target": 3}, "Class 3 is out of range"),
        ({"target": -1}, "out of range"),
        ({"target": "top-4"}, "out of range"),
        ({"target": "cat"}, "Unknown class 'cat'"),
        ({"target": "label"}, "needs an image whose label"),
        ({"output": "logits"}, "Did you mean logit"),
        ({"precision": "fp64"}, "Unknown precision"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_explain_rejects_bad_input_with_short_message(arguments, message):
    with pytest.raises(ShapevalError, match=message) as exception_info:
        shapeval.explain(**{"model": compute_channel_means, "images": IMAGES} | arguments)
    assert len(str(exception_info.value)) < 300
    assert "\n" not in str(exception_info.value)


def test_explain_rejects_unreadable_last_file_before_any_evaluation(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "valid.png")
    model = CountingModel(compute_channel_means)
    with pytest.raises(ShapevalError, match=r"absent\.png"):
        shapeval.explain(model, [tmp_path / "valid.png", tmp_path / "absent.png"])
    assert model.image_count == 0
