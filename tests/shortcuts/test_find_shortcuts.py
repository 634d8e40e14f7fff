"""``find_shortcuts`` on a model whose shortcut is known."""

import pandas as pd
import pytest
import timm
import torch
from cli_helpers import pop_evaluation_count
from shortcut_fixtures import TaggedImages, create_classifier
from torch.utils.data import TensorDataset

import shapeval
from shapeval import ShapevalError, find_shortcuts
from shapeval.inference import Predictor
from shapeval.shortcuts.concepts import Box, choose_box_size, fit_concepts, locate_concept
from shapeval.shortcuts.evidence import measure_pixel_similarity
from shapeval.shortcuts.features import FeatureExtractor

COLUMNS = [
    "candidate",
    "class_name",
    "effect",
    "p_value",
    "sample_fraction",
    "sample",
    "top",
    "left",
    "height",
    "width",
]


@pytest.fixture(scope="module")
def dataset():
    return TaggedImages()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and ".live" not in path.parts}


def test_tag_at_random_positions_is_first_candidate(dataset):
    candidates = find_shortcuts(create_classifier(), dataset.images)
    assert list(candidates.columns) == COLUMNS
    assert dataset.list_tag_candidates(candidates) == [1]
    first = candidates.iloc[0]
    assert first["class_name"] == "green"
    # The 18 tagged images and the 18 other green images are predicted as green.
    assert first["sample_fraction"] == 18 / 36
    assert first["effect"] > 0.8
    assert first["p_value"] < 0.001


def test_ignored_tag_is_not_reported(dataset):
    candidates = find_shortcuts(create_classifier(tag_weight=0), dataset.images)
    assert set(candidates["class_name"]) == {"red", "green", "<b>blue"}
    for row in candidates.itertuples():
        assert dataset.masks[int(row.sample)][Box(row.top, row.left, row.height, row.width).slices].all()


def test_labels_and_masks_are_used_as_evidence(dataset, tmp_path):
    find_shortcuts(create_classifier(), dataset.images, labels=dataset.labels, masks=dataset.masks, out=tmp_path)
    evidence = pd.read_csv(tmp_path / "evidence.csv")
    tag = evidence.iloc[0]
    assert tag[["misclassified_count", "misclassified_fraction", "off_mask_fraction"]].tolist() == [12, 1, 1]
    assert tag[["flip_rate", "other_fraction", "area_fraction"]].tolist() == [1, 0, 1 / 16]
    assert tag["removal_effect"] < -0.3
    assert (evidence["off_mask_fraction"][1:] == 0).all()


def test_dataset_and_batch_size_give_same_candidates(dataset):
    expected = find_shortcuts(create_classifier(), dataset.images)
    with torch.inference_mode():
        actual = find_shortcuts(create_classifier(), TensorDataset(dataset.images), batch_size=5)
    pd.testing.assert_frame_equal(expected, actual, atol=1e-5)


def test_no_candidate_gives_empty_table_and_says_so(tmp_path):
    # The class is the colour cast of the whole image, so a crop acts like any other region.
    images = 0.2 * torch.rand(60, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    images += 0.5 * torch.eye(3).repeat(20, 1)[..., None, None]
    candidates = find_shortcuts(create_classifier(), images, out=tmp_path)
    assert candidates.empty
    assert list(pd.read_csv(tmp_path / "candidates.csv").columns) == COLUMNS
    assert "No candidate" in (tmp_path / "shortcuts.html").read_text()


def test_rerun_reuses_tasks_and_repairs_corrupt_ones(dataset, tmp_path):
    log_path = tmp_path / "batches.log"
    classifier = create_classifier(batch_log_path=log_path)
    expected = find_shortcuts(classifier, dataset.images, out=tmp_path / "out")
    assert pop_evaluation_count(log_path) > 300
    (tmp_path / "out/tasks/predict-1.json").write_text("{")
    pd.testing.assert_frame_equal(expected, find_shortcuts(classifier, dataset.images, out=tmp_path / "out"))
    assert 8 <= pop_evaluation_count(log_path) < 16  # The last 8 images, and the checks of the model.
    assert not (tmp_path / "out/replaced").exists()


def test_changed_images_are_recomputed_and_old_results_archived(dataset, tmp_path):
    previous = find_shortcuts(create_classifier(), dataset.images, out=tmp_path)
    previous_table = (tmp_path / "candidates.csv").read_bytes()
    flipped_images = dataset.images.flip(3)
    actual = find_shortcuts(create_classifier(), flipped_images, out=tmp_path)
    pd.testing.assert_frame_equal(find_shortcuts(create_classifier(), flipped_images), actual)
    assert not actual.equals(previous)
    assert [path.read_bytes() for path in tmp_path.glob("replaced/*/candidates.csv")] == [previous_table]


def test_changed_model_or_seed_is_rejected(dataset, tmp_path):
    find_shortcuts(create_classifier(), dataset.images, out=tmp_path)
    expected_files = read_files(tmp_path)
    with pytest.raises(ShapevalError, match=r"belongs to another run \(weights"):
        find_shortcuts(create_classifier(tag_weight=0), dataset.images, out=tmp_path)
    with pytest.raises(ShapevalError, match="seed: stored 0, current 1"):
        find_shortcuts(create_classifier(), dataset.images, out=tmp_path, seed=1)
    classifier = create_classifier()
    classifier.network.model.features[1] = torch.nn.Softplus()
    with pytest.raises(ShapevalError, match="the same weights give different logits"):
        find_shortcuts(classifier, dataset.images, out=tmp_path)
    assert read_files(tmp_path) == expected_files


def test_search_and_evaluation_reject_each_others_directory(dataset, tmp_path):
    def run_evaluation(name):
        shapeval.evaluate(create_classifier(), dataset.images[:2], ["random"], [], out=tmp_path / name)

    run_evaluation("evaluation")
    find_shortcuts(create_classifier(), dataset.images, out=tmp_path / "search")
    expected_files = read_files(tmp_path)
    with pytest.raises(ShapevalError, match="holds a shortcut search"):
        run_evaluation("search")
    with pytest.raises(ShapevalError, match="holds an evaluation"):
        find_shortcuts(create_classifier(), dataset.images, out=tmp_path / "evaluation")
    (tmp_path / "evaluation/manifest.json").unlink()
    del expected_files[tmp_path / "evaluation/manifest.json"]
    with pytest.raises(ShapevalError, match="is not the directory of a shortcut search"):
        find_shortcuts(create_classifier(), dataset.images, out=tmp_path / "evaluation")
    assert read_files(tmp_path) == expected_files


def test_users_file_is_not_overwritten(dataset, tmp_path):
    (tmp_path / "candidates.csv").write_text("mine")
    with pytest.raises(ShapevalError, match=r"has 'candidates\.csv'"):
        find_shortcuts(create_classifier(), dataset.images, out=tmp_path)
    assert read_files(tmp_path) == {tmp_path / "candidates.csv": b"mine"}


def test_unreadable_image_is_skipped_with_warning(dataset, tmp_path, caplog):
    directory = dataset.save_files(tmp_path / "images")
    (directory / "1.png").write_bytes(b"not an image")
    assert dataset.list_tag_candidates(find_shortcuts(create_classifier(), directory)) == [1]
    assert "Images that failed: 1. The first is '1.png'" in caplog.text


def test_insufficient_input_is_rejected(dataset):
    with pytest.raises(ShapevalError, match="at least 36 images, but got 35"):
        find_shortcuts(create_classifier(), dataset.images[:35])
    with pytest.raises(ShapevalError, match="12 distinct images"):
        find_shortcuts(create_classifier(), dataset.images[:6].repeat(10, 1, 1, 1))
    with pytest.raises(ShapevalError, match="reads the model's feature map"):
        find_shortcuts(lambda pixels: pixels.mean((2, 3)), dataset.images)


def test_relevance_of_vit_matches_autograd():
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(32, 8, num_classes=2, embed_dim=16, depth=2, num_heads=2).eval()
    image = torch.rand(3, 32, 32)
    tokens = []
    with model.blocks[-1].norm1.register_forward_hook(lambda module, inputs, output: tokens.append(output)):
        logits = model(image[None])[0]
    gradient = torch.autograd.grad(logits.max() - logits.min(), tokens[0])[0]
    expected = (gradient * tokens[0])[0, 1:].sum(1).relu().view(4, 4)
    predictor = Predictor(shapeval.Classifier(model, 0, 1), image)
    with predictor.activate():
        batch = FeatureExtractor(predictor, None).extract_features([image], with_relevance=True)
    torch.testing.assert_close(batch.relevance[0], expected / expected.sum(), atol=1e-4, rtol=0)
    torch.testing.assert_close(batch.features.flatten(0, 2), torch.nn.functional.normalize(tokens[0][0, 1:].relu()))


def test_low_rank_features_give_one_concept_per_direction():
    features = torch.eye(10)[[3, 3, 3, 7]].view(1, 2, 2, 10).repeat(6, 1, 1, 1)
    basis = fit_concepts(features.numpy(), torch.ones(6, 2, 2).numpy())
    torch.testing.assert_close(torch.from_numpy(basis), torch.eye(10)[[3, 7]])


def test_box_follows_extent_of_strongest_peak():
    concept_map = torch.zeros(8, 8).numpy()
    concept_map[6:8, 1:4] = 1
    concept_map[0, 7] = 0.9
    box_size = choose_box_size(concept_map[None], (64, 128))
    assert locate_concept(concept_map, box_size, (64, 128)) == Box(top=48, left=16, height=16, width=48)


def test_pixel_similarity_finds_shifted_copies_only():
    generator = torch.Generator().manual_seed(0)
    crops = 0.3 * torch.rand(5, 3, 32, 32, generator=generator)
    assert measure_pixel_similarity(crops) < 0.4
    assert measure_pixel_similarity(torch.ones(5, 3, 32, 32)) == 0
    pattern = torch.rand(3, 18, 18, generator=generator)
    for index, crop in enumerate(crops):
        crop[:, 3 * index : 3 * index + 18, 12 - index : 30 - index] = pattern
    assert measure_pixel_similarity(crops) > 0.9
