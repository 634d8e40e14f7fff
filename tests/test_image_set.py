"""``ImageSet``: originals beyond its byte limit are dropped and decoded again."""

import pytest
import torch
from PIL import Image
from query_helpers import compute_channel_means, draw_uniform

import shapeval
from shapeval import image_set

CLASSIFIER = shapeval.Classifier(compute_channel_means, 0, 1, size=12, head="scores")
ORIGINAL_BYTES = 3 * 36 * 36


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(5)]
    for index, path in enumerate(paths):
        Image.fromarray((draw_uniform(36, 36, 3, seed=index) * 255).byte().numpy()).save(path)
    return paths


def test_image_set_gives_equal_cpda_maps_beyond_byte_limit(image_paths, monkeypatch):
    options = {"method": "cpda", "patch": 4, "stride": 4, "target": 0}
    expected = shapeval.explain(CLASSIFIER, image_paths, **options)
    decoded_names = []
    load_sample = image_set.load_sample

    def record_and_load(name, *args):
        decoded_names.append(name)
        return load_sample(name, *args)

    monkeypatch.setattr(image_set, "load_sample", record_and_load)
    monkeypatch.setattr(image_set, "MAX_ORIGINAL_BYTES", 2 * ORIGINAL_BYTES)
    actual = shapeval.explain(CLASSIFIER, image_paths, **options)
    assert [decoded_names.count(path.name) for path in image_paths] == [1, 1, 2, 2, 2]
    assert actual.names == expected.names
    torch.testing.assert_close(actual.values, expected.values, atol=1e-8, rtol=0)
    without_originals = shapeval.explain(CLASSIFIER, expected.images, **options)
    assert not torch.allclose(without_originals.values, expected.values, atol=1e-6, rtol=0)


def test_image_set_ends_group_at_byte_limit(image_paths, monkeypatch):
    monkeypatch.setattr(image_set, "MAX_ORIGINAL_BYTES", 2 * ORIGINAL_BYTES)
    groups = list(image_set.ImageSet(image_paths, CLASSIFIER.preprocessing).iterate_groups(5))
    assert [len(group) for group in groups] == [4, 1]
    assert [sample.original.nbytes for group in groups for sample in group] == [ORIGINAL_BYTES] * 5
