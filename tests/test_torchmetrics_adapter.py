"""``MapMetric`` in a user's own loop."""

import pickle

import pytest
import torch
from query_helpers import compute_pixel_sum
from torch import nn
from torchmetrics import MetricCollection

from shapeval import Classifier, MapMetric, ShapevalError
from shapeval.metrics import Measurement, Metric

MAPS = torch.tensor([[[3.0, 1.0]], [[1.0, 3.0]]])
MASKS = torch.tensor([[[True, False]], [[True, False]]])
IMAGE = torch.tensor([[[[0.1, 0.4, 0.2, 0.3]]]])
BLACK_CURVES = {"name": "relevance_gain", "fill": "black", "steps": 4}
IMAGE_INPUTS = {"maps": IMAGE[:, 0], "images": IMAGE}


class TruthOverlap(Metric):
    def __init__(self):
        super().__init__({"overlap": True})

    def measure(self, query, maps):
        return Measurement({"overlap": (maps * query.sample.truth[query.targets]).sum((1, 2))})


def compute_scaled_sums(images):
    """Return three classes, which score 1, 2 and -1 times the sum of the pixels."""
    return compute_pixel_sum(images) * torch.tensor([1.0, 2.0, -1.0])


def to_floats(scores):
    return {name: score.item() for name, score in scores.items()}


def test_map_metric_averages_over_images_with_non_empty_mask():
    metric = MapMetric("mass")
    metric.update(MAPS[[0, 0]], masks=torch.tensor([[[True, False]], [[False, False]]]))
    metric.update(MAPS[:1], masks=torch.tensor([[[True, True]]]))
    assert to_floats(metric.compute()) == {"mass": (0.75 + 1) / 2}


def test_map_metric_forward_returns_batch_value_and_accumulates():
    metric = MapMetric("mass")
    assert to_floats(metric(MAPS, masks=MASKS)) == {"mass": 0.5}
    assert to_floats(metric(MAPS[:1], masks=MASKS[:1])) == {"mass": 0.75}
    assert to_floats(metric.compute()) == {"mass": pytest.approx(1.75 / 3)}


def test_map_metric_reset_discards_earlier_batches():
    metric = MapMetric("mass")
    metric.update(MAPS[:1], masks=MASKS[:1])
    metric.reset()
    metric.update(MAPS[1:], masks=MASKS[1:])
    assert to_floats(metric.compute()) == {"mass": 0.25}


@pytest.mark.parametrize("copy_metric", [MapMetric.clone, lambda metric: pickle.loads(pickle.dumps(metric))])
def test_map_metric_copy_has_independent_state(copy_metric):
    metric = MapMetric("mass")
    metric.update(MAPS[:1], masks=MASKS[:1])
    copied_metric = copy_metric(metric)
    copied_metric.update(MAPS[1:], masks=MASKS[1:])
    assert to_floats(metric.compute()) == {"mass": 0.75}
    assert to_floats(copied_metric.compute()) == {"mass": 0.5}


def test_map_metric_works_in_metric_collection():
    metrics = MetricCollection({"a": MapMetric("mass"), "b": MapMetric(BLACK_CURVES, compute_pixel_sum)})
    scores = metrics(**IMAGE_INPUTS, masks=torch.tensor([[[False, True, False, False]]]))
    expected = {"mass": 0.4, "relevance_gain@black": 0.25, "insertion@black": 0.625, "deletion@black": 0.375}
    assert to_floats(scores) == pytest.approx(expected)
    assert to_floats(metrics.compute()) == pytest.approx(expected)


def test_map_metrics_with_equal_first_batch_stay_separate_in_collection():
    # MetricCollection merges the metrics whose states are equal after the first update.
    metrics = MetricCollection({"a": MapMetric("mass"), "b": MapMetric("pointing")})
    metrics.update(MAPS[:1], masks=torch.tensor([[[True, True]]]))
    metrics.update(MAPS[:1], masks=MASKS[:1])
    assert to_floats(metrics.compute()) == {"mass": (1 + 0.75) / 2, "pointing": 1}


def test_map_metrics_of_two_models_stay_separate_in_collection():
    metrics = MetricCollection(
        {"a": MapMetric(BLACK_CURVES, compute_pixel_sum), "b": MapMetric(BLACK_CURVES, compute_scaled_sums)}
    )
    metrics.update(maps=IMAGE[:, 0], images=0 * IMAGE)
    metrics.update(**IMAGE_INPUTS)
    scores = to_floats(metrics.compute())
    assert scores["a_insertion@black"] == pytest.approx(0.625 / 2)
    assert scores["b_insertion@black"] == pytest.approx(0.625)


@pytest.mark.parametrize(
    ("targets", "factor"), [(None, 2), (torch.tensor([2]), -1), (torch.tensor([[0, 1]]), (1 + 2) / 2)]
)
def test_map_metric_scores_given_or_predicted_targets(targets, factor):
    metric = MapMetric(BLACK_CURVES, compute_scaled_sums)
    maps = IMAGE.expand(-1, 1 if targets is None else targets.numel(), -1, -1)
    scores = metric(maps, IMAGE, targets)
    assert list(to_floats(scores).values()) == pytest.approx([0.25 * factor, 0.625 * factor, 0.375 * factor])


def test_map_metric_uses_targets_of_each_image():
    metric = MapMetric(BLACK_CURVES, compute_scaled_sums)
    images = torch.cat([IMAGE, IMAGE / 2])
    scores = metric(images[:, 0], images, torch.tensor([1, 2]))
    assert scores["insertion@black"].item() == pytest.approx((2 * 0.625 - 0.625 / 2) / 2)


def test_map_metric_fills_with_mean_colour_of_background():
    metric = MapMetric({"name": "deletion", "steps": 2}, compute_pixel_sum, torch.ones(2, 1, 1, 4))
    assert metric(**IMAGE_INPUTS)["deletion"].item() == pytest.approx((1 / 2 + 2.3 + 4 / 2) / 2)


def test_map_metric_scores_logits_of_module_in_inference_mode():
    module = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(4, 2, bias=False))
    nn.init.ones_(module[2].weight)
    metric = MapMetric(BLACK_CURVES, Classifier(module, 0, 1), output="logit")
    with torch.inference_mode():
        scores = metric(IMAGE[:, 0].clone(), IMAGE.clone())
    assert scores["insertion@black"].item() == pytest.approx(0.625)
    assert module.training


def test_map_metric_compares_each_map_with_its_truth():
    maps = torch.tensor([[[[2.0, 1.0]], [[-1.0, 4.0]]]])
    truths = torch.tensor([[[[1.0, 0.0]], [[1.0, 1.0]]]])
    assert to_floats(MapMetric("residual_positive")(maps, truths=truths)) == {"residual_positive": (0.25 + 0.5) / 2}


@pytest.mark.parametrize("model", [None, compute_scaled_sums])
def test_map_metric_passes_truths_to_custom_metric(model):
    truths = torch.tensor([[[1.0, 1.0, 0.0, 0.0]]])
    scores = MapMetric(TruthOverlap(), model)(**IMAGE_INPUTS, targets=torch.tensor([2]), truths=truths)
    assert to_floats(scores) == {"overlap": pytest.approx(0.5)}


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("mas", {}, "Did you mean mass"),
        ({"name": "mass", "steps": 2}, {}, "no option 'steps'"),
        ("delta_f", {}, "scores perturbations, not maps"),
        ("mass", {"precision": "fp64"}, "Unknown precision"),
        ("mass", {"background": IMAGE * 255}, "images / 255"),
    ],
)
def test_map_metric_rejects_invalid_arguments(spec, options, message):
    with pytest.raises(ShapevalError, match=message):
        MapMetric(spec, **options)


@pytest.mark.parametrize(
    ("spec", "model", "inputs", "message"),
    [
        ("mass", None, {"maps": MAPS[0]}, r"\(N, H, W\) or \(N, T, H, W\), but got \(1, 2\)"),
        ("mass", None, {"maps": MAPS[:0]}, r"but got \(0, 1, 2\)"),
        ("mass", None, {"maps": MAPS * torch.nan, "masks": MASKS}, "NaN"),
        ("mass", None, {"maps": MAPS}, "mask"),
        ("mass", None, {"maps": MAPS, "masks": MASKS[:1]}, r"masks must have the shape \(2, 1, 2\)"),
        ("residual", None, {"maps": MAPS}, "truth"),
        ("residual", None, {"maps": MAPS, "truths": MAPS[:1]}, "truths must have the shape"),
        ("deletion", None, IMAGE_INPUTS, "model=None"),
        ("log_odds", None, IMAGE_INPUTS, "model=None"),
        ("log_odds", compute_scaled_sums, IMAGE_INPUTS, "requires probabilities"),
        ("deletion", compute_scaled_sums, {"maps": MAPS}, "images=None"),
        ("deletion", compute_scaled_sums, {"maps": MAPS, "images": IMAGE}, "images, without their channels, must"),
        ("deletion", compute_scaled_sums, IMAGE_INPUTS | {"images": IMAGE * 255}, "images / 255"),
        ("deletion", compute_scaled_sums, IMAGE_INPUTS | {"maps": IMAGE.expand(1, 2, 1, 4)}, "targets=None"),
        ("deletion", compute_scaled_sums, IMAGE_INPUTS | {"targets": torch.tensor([0, 1])}, "targets must have"),
        ("deletion", compute_scaled_sums, IMAGE_INPUTS | {"targets": torch.tensor([3])}, "out of range"),
        ("deletion", compute_scaled_sums, IMAGE_INPUTS | {"targets": torch.tensor([-1])}, "out of range"),
        ("deletion", compute_scaled_sums, IMAGE_INPUTS | {"targets": torch.tensor([0.5])}, "must be a class index"),
    ],
)
def test_map_metric_rejects_invalid_batch_and_keeps_state(spec, model, inputs, message):
    metric = MapMetric(spec, model)
    with pytest.raises(ShapevalError, match=message):
        metric.update(**inputs)
    assert metric.sample_count == 0
