import numpy as np
import pytest
import torch
from patch_dataset import COLOURS, PATCH_SIZE, create_patch_classifier, create_patch_images
from run_builders import build_run
from sklearn.metrics import confusion_matrix, precision_score, recall_score

import shapeval
from shapeval.analysis import mean_maps
from shapeval.report import describe_classes


@pytest.fixture(scope="module")
def tagged_images():
    """The model calls an image class 0 for a red tag in its top right corner, which the mask excludes."""
    images, labels, masks = create_patch_images(36, class_count=3)
    is_tagged = labels == 0
    images[is_tagged] = 0.5
    images[is_tagged, :, :7, -7:] = COLOURS[0][:, None, None]
    masks[is_tagged] = False
    masks[is_tagged, 12 : 12 + PATCH_SIZE, 12 : 12 + PATCH_SIZE] = True
    labels[[0, 3, 4]] = torch.tensor([1, 1, 2])
    return images, labels, masks


@pytest.fixture(scope="module")
def run(tagged_images):
    images, labels, masks = tagged_images
    metrics = [{"name": "relevance_gain", "steps": 4}]
    options = {"labels": labels, "masks": masks, "target": [2, 1, 0], "output": "logit", "progress": False}
    return shapeval.evaluate(create_patch_classifier(3), images, ["gradcam"], metrics, **options)


def test_class_table_matches_scikit_learn(run):
    labels, predictions = run.samples["label"], run.samples["prediction"]
    table = run.classes.table
    assert table["accuracy"].tolist() == pytest.approx(recall_score(labels, predictions, average=None))
    assert table["precision"].tolist() == pytest.approx(precision_score(labels, predictions, average=None))
    assert table["accuracy"].min() < 1
    matrix = run.classes.confusion.pivot(index="label", columns="prediction", values="count").fillna(0)
    np.testing.assert_equal(matrix.to_numpy(), confusion_matrix(labels, predictions))


def test_mean_maps_and_scores_average_samples_by_prediction(run, tagged_images):
    masks = tagged_images[2]
    for class_name, samples in run.samples.groupby("prediction").groups.items():
        maps = torch.stack([run.maps(sample, "gradcam")[2 - int(class_name)] for sample in samples]).clamp(min=0)
        maps /= maps.mean((1, 2), keepdim=True)
        np.testing.assert_allclose(run.classes.mean_maps[class_name], maps.mean(0), atol=1e-4)
        on_object = (maps * masks[[int(sample) for sample in samples]]).mean()
        assert run.classes.table["on_object"][class_name] == pytest.approx(float(on_object), abs=1e-5)
        scores = run.scores.query("metric == 'deletion' and method == 'random'")
        expected = scores["value"][scores["sample"].isin(samples)].mean()
        assert run.classes.scores["deletion", "random"][class_name] == pytest.approx(expected)


def test_findings_name_only_the_tagged_class(run):
    table = run.classes.table
    assert table["corner"].dropna().to_dict() == {"0": "top right"}
    assert table["is_off_object"].tolist() == [True, False, False]
    assert table["off_object_count"].tolist() == [12, 0, 0]
    corner_finding, object_finding = describe_classes(run)
    assert "predicts class 0" in corner_finding
    assert "top right corner" in corner_finding
    assert "covers 10% of the image, but has 0% of the evidence" in object_finding


def test_mean_maps_fit_cell_budget_and_keep_the_tag(run, monkeypatch):
    monkeypatch.setattr(mean_maps, "MAX_TOTAL_CELL_COUNT", 3 * 16)
    maps, _ = mean_maps.compute_mean_maps(run, "gradcam")
    assert {values.shape for values in maps.values()} == {(4, 4)}
    assert maps["0"][0, 3] > 14


def test_mean_maps_skip_samples_whose_prediction_is_not_explained(tmp_path):
    summary = build_run(tmp_path, ["corner"], [], sample_count=2, targets=[0]).classes
    assert summary.mean_maps == {}
    assert summary.table.loc["bright", ["prediction_count", "map_count"]].tolist() == [2, 0]


def test_rejected_method_gives_no_finding(tagged_images):
    corner_maps = torch.zeros(36, *tagged_images[0].shape[2:])
    corner_maps[:, :4, :4] = 1
    images = create_patch_images(36, class_count=3)[0]
    maps = {"corner": corner_maps - images.std(1)}
    run = shapeval.evaluate(create_patch_classifier(3), images, [], [{"name": "relevance_gain", "steps": 4}], maps=maps)
    assert "corner" in run.recommendation.rejected
    assert run.classes.mean_maps == {}
    assert describe_classes(run) == []
