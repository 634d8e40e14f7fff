"""Defaults that would give a wrong map: too few integration steps, a saturated probability, unbounded options."""

import math

import pytest
import torch
from query_helpers import create_explainer, explain_scores

import shapeval
from shapeval import Classifier, ShapevalError


def compute_steep_score(images):
    return torch.tanh(300 * (images.mean((2, 3)) - 0.7))


def test_integrated_gradients_add_steps_only_for_samples_that_need_them():
    images = torch.stack([torch.ones(1, 4, 4), torch.full((1, 4, 4), 0.6)])
    result = explain_scores(compute_steep_score, images, "integrated-gradients")
    expected_changes = torch.tensor([[2.0], [0.0]])
    torch.testing.assert_close(result.values.sum((2, 3)), expected_changes, rtol=0.05, atol=1e-5)
    torch.testing.assert_close(result.extras["gap"], result.values.sum((2, 3)) - expected_changes, rtol=0, atol=1e-5)
    alone = explain_scores(compute_steep_score, images[0], "integrated-gradients")
    assert result.evaluations == alone.evaluations + 1 + 50 > 200


def test_integrated_gradients_keep_explicit_steps_and_report_gap():
    result = explain_scores(compute_steep_score, torch.ones(1, 4, 4), "integrated-gradients", steps=50)
    assert result.evaluations == 50 + 2 + 1  # The steps, both endpoints, and a test that the function has gradients.
    assert abs(result.extras["gap"].item()) > 0.2
    keys = [create_explainer({"name": "integrated-gradients", "steps": steps}).describe() for steps in (None, 50)]
    assert keys[0] != keys[1]


def test_integrated_gradients_fail_on_discontinuous_model():
    def compute_step_score(images):
        return images.mean((2, 3)) + (images.mean((2, 3)) > 0.7)

    with pytest.raises(ShapevalError, match="did not converge in 1,600 steps"):
        explain_scores(compute_step_score, torch.ones(1, 2, 2), "integrated-gradients")


@pytest.mark.parametrize(
    "method",
    ["shap-mean", "lime", {"name": "occlusion", "patch": 4, "stride": 4}, {"name": "cpda", "patch": 4, "stride": 4}],
)
def test_saturated_probability_fails_with_remedy(method):
    def compute_logits(images):
        logit = 100 + images.mean((1, 2, 3))
        return torch.stack([logit, -logit], dim=1)

    classifier = Classifier(compute_logits, 0, 1)
    image = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))
    with pytest.raises(ShapevalError, match=r"saturated at 1.*output='logit'"):
        shapeval.explain(classifier, image, method)
    assert shapeval.explain(classifier, image, method, output="logit").values.std() > 0


def test_tiny_probability_is_still_explained():
    def compute_logits(images):
        return torch.stack([torch.zeros(len(images)), images[:, 0, 0, 0] - 40], dim=1)

    options = {"patch": 1, "stride": 1, "perturbation": "black", "target": 1}
    values = shapeval.explain(Classifier(compute_logits, 0, 1), torch.ones(1, 2, 2), "occlusion", **options).values
    assert values[0, 0, 0, 0].item() == pytest.approx(math.exp(-39) - math.exp(-40), rel=1e-4, abs=0)


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "integrated-gradients", "steps": 10**6},
        *({"name": name, "samples": 10**9} for name in ("smoothgrad", "gradient-shap", "smooth-gradcam-pp", "pda")),
        *({"name": name, "backgrounds": 10**9} for name in ("deep-shap", "gradient-shap", "shap-marginal")),
        *({"name": name, "max_evals": 10**9} for name in ("cpda", "lime", "kernel-shap", "shap-mean")),
        {"name": "lime", "segments": 10**4, "max_evals": 10**6},
        {"name": "shap-telea", "radius": 10**6},
    ],
    ids=lambda spec: "-".join(map(str, spec.values())),
)
def test_count_option_above_limit_raises(spec):
    with pytest.raises(ShapevalError, match=list(spec)[-1]):
        create_explainer(spec)


def test_pda_builds_at_most_one_batch_of_images():
    largest_sizes = []

    def record_storage(images):
        largest_sizes.append(images.untyped_storage().nbytes() // images[0].nbytes)
        return images.mean((2, 3))

    explain_scores(record_storage, torch.rand(1, 4, 4), "pda", patch=2, stride=2, samples=500, batch_size=8)
    assert max(largest_sizes) == 8
