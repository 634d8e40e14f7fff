"""A user's explainers, metrics and perturbations: reproducible in any group, and with their evaluations counted."""

import numpy as np
import pytest
import torch
from query_helpers import CONTRACT_PROBE_COUNT, CountingModel, compute_channel_means, draw_uniform

import shapeval
from shapeval.evaluation import Evaluator, Plan
from shapeval.explainers import Attribution
from shapeval.explainers.occlusion import Occlusion
from shapeval.explainers.superpixels import Lime
from shapeval.metrics import Mass, Measurement, Metric, RelevanceGain
from shapeval.reference import Reference
from shapeval.sample import Sample

IMAGES = draw_uniform(3, 3, 8, 8)
TARGETS = [2, 0]


def draw_noisy_images(image, image_count):
    """Draw from the global generators of both torch and NumPy."""
    return image * torch.rand(image_count, *image.shape) * np.random.uniform()


def expand_to_maps(scores, query):
    return scores[:, None, None].expand(-1, *query.image.shape[1:])


class ClassifierCallExplainer(shapeval.Explainer):
    def attribute(self, query):
        return expand_to_maps(query.classifier(draw_noisy_images(query.image, 5))[:, query.targets].mean(0), query)


class ComputeScoresExplainer(shapeval.Explainer):
    def attribute(self, query):
        def make_images(items):
            return draw_noisy_images(query.image, items.stop - items.start)

        return expand_to_maps(query.compute_scores(7, make_images).mean(0), query)


class BatchExplainer(shapeval.Explainer):
    def attribute(self, query):
        raise AssertionError("attribute_batch must be called instead.")

    def attribute_batch(self, queries):
        scores = queries[0].classifier(torch.stack([query.image for query in queries]))
        return [
            Attribution(expand_to_maps(row[query.targets], query)) for row, query in zip(scores, queries, strict=True)
        ]


class NoisyOcclusion(Occlusion):
    def attribute(self, query):
        return super().attribute(query) + torch.rand(())


class GlobalRngLime(Lime):
    def sample_coalitions(self, superpixel_count, seed):
        return torch.rand(self.max_evals, superpixel_count) < 0.5


class NoisePerturbation(shapeval.Perturbation):
    def filler(self, image, reference):
        scale = torch.rand(())
        return lambda removed: scale * draw_noisy_images(image, len(removed))[:, None]


class NoisyScoreMetric(Metric):
    def __init__(self):
        super().__init__({"noisy_score": True})

    def measure(self, query, maps):
        images = draw_noisy_images(query.image, 4)
        direct_scores = query.classifier(images)[:, query.targets].mean(0)
        batched_scores = query.compute_scores(4, images.__getitem__).mean(0)
        return Measurement({"noisy_score": direct_scores + batched_scores + maps.mean((1, 2))})


class NoisyMass(Mass):
    def measure(self, query, maps):
        return super().measure(query, maps * torch.rand_like(maps))


class NoisyRelevanceGain(RelevanceGain):
    def measure(self, query, maps):
        return super().measure(query, maps + torch.rand_like(maps))


# Each explainer with its evaluations per image, including the unperturbed image.
EXPLAINERS = {
    "classifier": (ClassifierCallExplainer(), 6),
    "compute_scores": (ComputeScoresExplainer(), 8),
    "attribute_batch": (BatchExplainer(), 2),
    "builtin_attribute": (NoisyOcclusion(patch=4, stride=4), 5),
    "builtin_hook": (GlobalRngLime(segments=4, max_evals=20), 21),
    "occlusion_perturbation": (Occlusion(patch=4, stride=4, perturbation=NoisePerturbation()), 5),
    "lime_perturbation": (Lime(segments=4, max_evals=20, perturbation=NoisePerturbation()), 21),
}
# Each metric with its evaluations per image.
METRICS = {
    "subclass": (NoisyScoreMetric(), 8),
    "map_only_builtin": (NoisyMass(), 0),
    "perturbation_builtin": (NoisyRelevanceGain(steps=3), 10),
    "perturbation": (RelevanceGain(NoisePerturbation(), steps=3), 10),
}


def compute_maps(explainer, images, **options):
    return shapeval.explain(compute_channel_means, images, explainer, target=TARGETS, batch_size=3, **options).values


def run_metric(metric, images, seed=0):
    """Return the primary scores ``(N, T)``, and the evaluation count of each image."""
    samples = [Sample(str(index), image, mask=image[0] > 0.5) for index, image in enumerate(images)]
    classifier = shapeval.Classifier(compute_channel_means, 0, 1, head="scores")
    plan = Plan([], [metric], TARGETS, batch_size=3, seed=seed)
    evaluator = Evaluator(plan, classifier, Reference.from_mean(), samples[0])
    step = evaluator.create_steps()[1][0]
    with evaluator.open_group(samples) as queries:
        outcomes = [outcome for _, outcome in evaluator.measure(step, queries, list(images[:, :2]))]
    scores = torch.stack([outcome.get_value().scores[metric.label] for outcome in outcomes])
    return scores, [outcome.evaluation_count for outcome in outcomes]


@pytest.mark.parametrize("name", EXPLAINERS)
def test_custom_explainer_does_not_depend_on_other_images(name):
    explainer = EXPLAINERS[name][0]
    expected = torch.cat([compute_maps(explainer, image) for image in IMAGES])
    torch.testing.assert_close(compute_maps(explainer, IMAGES), expected)
    torch.testing.assert_close(compute_maps(explainer, IMAGES[[2, 0, 1]]), expected[[2, 0, 1]])
    if name != "attribute_batch":  # It draws no random numbers.
        assert not torch.allclose(compute_maps(explainer, IMAGES, seed=1), expected)


@pytest.mark.parametrize("name", EXPLAINERS)
def test_custom_explainer_evaluations_are_counted(name):
    explainer, evaluations_per_image = EXPLAINERS[name]
    model = CountingModel(compute_channel_means)
    result = shapeval.explain(model, IMAGES, explainer, target=TARGETS)
    assert result.evaluations == model.image_count - CONTRACT_PROBE_COUNT == len(IMAGES) * evaluations_per_image


def test_custom_explainer_restores_global_generators():
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    compute_maps(ClassifierCallExplainer(), IMAGES)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


@pytest.mark.parametrize("output", ["probability", "logit"])
def test_query_classifier_returns_requested_output(output):
    classifier = shapeval.Classifier(compute_channel_means, 0, 1)
    result = shapeval.explain(classifier, IMAGES, BatchExplainer(), target=TARGETS, output=output)
    logits = compute_channel_means(IMAGES)
    expected = logits if output == "logit" else logits.softmax(1)
    torch.testing.assert_close(result.values[:, :, 0, 0], expected[:, TARGETS])


@pytest.mark.parametrize("name", METRICS)
def test_custom_metric_does_not_depend_on_other_images_and_is_counted(name):
    metric, evaluations_per_image = METRICS[name]
    expected = torch.cat([run_metric(metric, image[None])[0] for image in IMAGES])
    for order in ([0, 1, 2], [2, 0, 1]):
        scores, evaluation_counts = run_metric(metric, IMAGES[order])
        torch.testing.assert_close(scores, expected[order])
        assert evaluation_counts == [evaluations_per_image] * len(IMAGES)
    assert not torch.allclose(run_metric(metric, IMAGES, seed=1)[0], expected)
