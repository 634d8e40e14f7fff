"""The metrics behind the recommendation, each against an independent answer."""

import copy

import numpy as np
import pytest
import timm
import torch
from captum.metrics import sensitivity_max
from patch_dataset import PatchNet, create_patch_classifier, create_patch_images
from query_helpers import CountingModel, create_explainer, draw_uniform, explain_scores, open_query
from scipy import stats
from torch import nn

import shapeval
from shapeval.classifier.random_weights import randomise_classifier
from shapeval.metrics import Faithfulness, FaithfulnessCorrelation, RelevanceGain, Stability
from shapeval.metrics.grid_pointing import tile_images
from shapeval.metrics.randomisation import compute_rank_correlation

IMAGE = draw_uniform(3, 14, 14)
WEIGHTS = draw_uniform(3, 14, 14, seed=1) - 0.5
MAPS = draw_uniform(1, 14, 14, seed=2)
OCCLUSION = {"name": "occlusion", "patch": 8, "stride": 4}


def compute_linear_score(images):
    return (images * WEIGHTS).sum((1, 2, 3))[:, None]


def evaluate_patches(methods, metrics, classifier=None, class_count=4, count=8, **options):
    images = create_patch_images(count, class_count)[0]
    classifier = classifier or create_patch_classifier(class_count)
    run = shapeval.evaluate(classifier, images, methods, metrics, progress=False, **options)
    assert run.failures.empty
    return run


def test_faithfulness_is_mean_gain_over_three_fills():
    with open_query(compute_linear_score, IMAGE) as query:
        scores = Faithfulness(steps=4).measure(query, MAPS).scores
        gains = [RelevanceGain(fill, 4) for fill in ("mean", "blur-51", "road")]
        expected = [float(gain.measure(query, MAPS).scores[gain.label]) for gain in gains]
    assert len(set(expected)) == 3
    assert float(scores["faithfulness"]) == pytest.approx(np.mean(expected))


def test_separate_relevance_gain_replaces_that_of_faithfulness():
    gain = {"name": "relevance_gain", "steps": 3}
    both = evaluate_patches(["gradcam"], ["faithfulness", gain])
    alone = evaluate_patches(["gradcam"], [gain])
    assert both.tabulate_score("relevance_gain").equals(alone.tabulate_score("relevance_gain"))
    assert {name: len(curves["gradcam"]) for name, curves in both.curves().items() if "deletion" in name} == {
        "deletion": 4,
        "deletion@blur-51": 13,
        "deletion@road": 13,
    }


def test_faithfulness_correlation_is_one_for_exact_map_and_shares_evaluations():
    model = CountingModel(compute_linear_score)
    exact = ((IMAGE - 0.5) * WEIGHTS).sum(0)[None]
    metric = FaithfulnessCorrelation(subsets=30)
    with open_query(model, IMAGE) as query:
        assert float(metric.measure(query, exact).scores[metric.label]) == pytest.approx(1)
        image_count = model.image_count
        actual = float(metric.measure(query, MAPS).scores[metric.label])
        cells, subsets = metric.draw_subsets(query)
    assert model.image_count == image_count
    assert 5 <= subsets.sum(1).min() < subsets.sum(1).max() <= 25
    masks = subsets[:, cells]
    drops = compute_linear_score(IMAGE[None]) - compute_linear_score(torch.where(masks[:, None], 0.5, IMAGE))
    assert actual == pytest.approx(stats.pearsonr((masks * MAPS).sum((1, 2)), drops[:, 0]).statistic, abs=1e-5)


def test_stability_matches_captum():
    def compute_score(images):
        return (3 * images * WEIGHTS).sin().sum((1, 2, 3))[:, None]

    metric = Stability(draws=4)
    with open_query(compute_score, IMAGE) as query:
        actual = metric.measure_method(create_explainer("gradient"), [query], [MAPS])[0].scores["stability"]
        draws = torch.stack([metric.draw_image(query, index) for index in range(4)])
    assert 0.015 < (draws - IMAGE).abs().max() <= 0.0201
    expected = sensitivity_max(
        lambda inputs: (explain_scores(compute_score, inputs[0], "gradient").values,),
        IMAGE[None],
        lambda inputs: (draws,),
        n_perturb_samples=4,
    )
    torch.testing.assert_close(actual, expected)


def test_stability_keeps_seed():
    means = evaluate_patches(["random", "gradient"], [{"name": "stability", "draws": 2}]).tabulate_score("stability")
    assert (means["random"] == 0).all()


@pytest.mark.parametrize(("class_count", "chance"), [(4, 0.25), (2, 0.5)])
def test_grid_pointing_separates_class_specific_from_class_blind_maps(class_count, chance):
    def find_saturation(images, targets):
        return images.std(1)

    run = evaluate_patches(["gradcam", find_saturation], ["grid_pointing"], class_count=class_count)
    pointing = run.tabulate_score("grid_pointing").mean()
    assert pointing["gradcam"] > 0.95
    assert pointing["centre"] == pytest.approx(chance)
    assert run.tabulate_score("grid_specificity")["find_saturation"].abs().max() < 1e-9
    assert list(run.recommendation.rejected) == ["find_saturation"]


def test_tiles_hold_their_images():
    canvas, tiles = tile_images([torch.full((1, 5, 7), value) for value in (0.1, 0.2, 0.3, 0.4)])
    assert (tiles.sum(0) == 1).all()
    torch.testing.assert_close(canvas[0], (tiles * torch.tensor([0.1, 0.2, 0.3, 0.4]).view(4, 1, 1)).sum(0))


def test_rank_correlation_matches_scipy_with_ties():
    first, second = (draw_uniform(1, 9, 9, seed=seed).mul(5).round() for seed in range(2))
    expected = stats.spearmanr(first.flatten(), second.flatten()).statistic
    assert float(compute_rank_correlation(first, second)) == pytest.approx(expected)


def test_randomisation_rejects_eigencam_on_head_test_only():
    run = evaluate_patches(["eigencam", "gradcam", OCCLUSION], ["randomisation"], count=16)
    assert run.tabulate_score("randomisation_head")["eigencam"].min() == pytest.approx(1)
    assert list(run.recommendation.rejected) == ["eigencam"]
    assert "last layer" in run.recommendation.rejected["eigencam"]


def test_randomisation_reaches_model_in_closure_and_restores_it():
    classifier = create_patch_classifier()
    model = classifier.network.model
    other_model = PatchNet()
    weights = copy.deepcopy(model.state_dict())

    def differentiate(images, targets, model=model):
        images.requires_grad_()
        return torch.autograd.grad(model(images).gather(1, targets[:, None]).sum(), images)[0]

    foreign = {"name": lambda images, targets: differentiate(images, targets, other_model), "label": "foreign"}
    run = evaluate_patches([differentiate, "gradient", foreign], ["randomisation"], classifier)
    scores = run.tabulate_score("randomisation")[:6]
    assert list(scores) == ["differentiate", "gradient"]
    np.testing.assert_allclose(scores["differentiate"], scores["gradient"], atol=1e-3)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert run.recommendation.checks["foreign"]["randomisation"] == "not applicable"


def test_randomisation_does_not_blame_method_for_feature_without_weights():
    class HardWiredNet(PatchNet):
        def forward(self, images):
            return super().forward(images) * 1e-4 + 300 * self.detect_colours(images)

        @staticmethod
        def detect_colours(images, detect=PatchNet().detect):  # noqa: B008
            return detect(images).mean((2, 3))

    run = evaluate_patches([OCCLUSION], ["randomisation"], shapeval.Classifier(HardWiredNet(), 0, 1))
    assert run.recommendation.rejected == {}


@pytest.mark.parametrize("is_head_only", [False, True])
def test_randomised_vit_has_no_trained_tensor_left(is_head_only):
    model = timm.create_model("test_vit", num_classes=5)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    trained = copy.deepcopy(model.state_dict())
    randomised = randomise_classifier(shapeval.Classifier(model, 0, 1), 5, is_head_only, seed=0).network.model
    changed = {name for name, tensor in randomised.state_dict().items() if not tensor.equal(trained[name])}
    assert changed == ({"head.weight", "head.bias"} if is_head_only else set(trained))
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)


@pytest.mark.parametrize("is_head_only", [False, True])
@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_model_without_layer_types_is_randomised(kind, is_head_only):
    images = create_patch_images(2)[0]
    model = (
        torch.jit.trace(PatchNet(), images) if kind == "traced" else torch.export.export(PatchNet(), (images,)).module()
    )
    actual, expected = (
        randomise_classifier(shapeval.Classifier(module, 0, 1), 4, is_head_only, seed=0).network(images)
        for module in (model, PatchNet())
    )
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual, model(images))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "faithfulness", "fills": []}, "fills must list"),
        ({"name": "faithfulness_correlation", "subsets": 1}, "subsets must be an integer from 3"),
        ({"name": "stability", "radius": 0}, "radius must be above 0"),
        ("randomisation", "needs the method"),
    ],
)
def test_invalid_metric_is_rejected(spec, message):
    with pytest.raises(shapeval.ShapevalError, match=message):
        shapeval.MapMetric(spec, compute_linear_score)
