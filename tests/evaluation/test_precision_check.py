"""The precision of each method and metric. Float16 runs on the CPU's own kernels, in place of a GPU's."""

import pytest
import torch
from assertions import assert_close_to_peak
from cli_helpers import assert_same_scores
from reference_cases import create_reference_classifier, create_reference_samples, create_reference_set
from torch import nn

import shapeval
from shapeval import Classifier, ShapevalError
from shapeval.evaluation import Evaluator, Plan, precision_check

IMAGE = create_reference_samples()[0].image
METHODS = ["shap-mean", "occlusion", "gradcam", "gradient", "deep-shap", "random"]
METRICS = ["relevance_gain", "log_odds", {"name": "delta_f", "perturbations": "black"}]


@pytest.fixture
def fp16_device(monkeypatch):
    monkeypatch.setattr(precision_check, "get_fastest_precision", lambda model, device: "fp16")


def list_reduced_steps(classifier, precision):
    plan = Plan(METHODS, METRICS, precision=precision)
    evaluator = Evaluator(plan, classifier, create_reference_set(), create_reference_samples()[0])
    methods, metrics = evaluator.create_steps()
    return [step.label for step in methods + metrics if step.compute_precision != "fp32"]


def create_linear_module(offset=0.0, gain=1.0):
    """Return a model whose one hidden layer is ``gain * red + offset``."""
    module = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Linear(24 * 32, 2))
    module[0].weight.data = torch.tensor([gain, 0, 0]).view(1, 3, 1, 1)
    module[0].bias.data.fill_(offset)
    weights = torch.randn(2, 24 * 32, generator=torch.Generator().manual_seed(0)) / 10
    module[2].weight.data = (weights - weights.mean(1, keepdim=True)) / gain
    return module


@pytest.mark.usefixtures("fp16_device")
@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("auto", ["shap-mean", "occlusion", "gradcam", "relevance_gain"]),
        ("fp16", ["shap-mean", "occlusion", "gradcam", "relevance_gain"]),
        ("bf16", ["shap-mean", "occlusion"]),
        ("fp32", []),
    ],
)
def test_precision_applies_only_where_tolerated(precision, expected):
    assert list_reduced_steps(create_reference_classifier(), precision) == expected


def test_auto_keeps_small_model_in_fp32_on_cpu():
    assert list_reduced_steps(create_reference_classifier(), "auto") == []


@pytest.mark.usefixtures("fp16_device")
def test_auto_stays_in_fp32_where_fp16_loses_differences():
    # Near 300, float16 has steps of 0.25, and the pixels vary by less than 1.
    results = [
        shapeval.explain(Classifier(create_linear_module(offset), 0, 1), IMAGE, "occlusion", patch=4, stride=4)
        for offset in (0, 300)
    ]
    assert [result.precision for result in results] == ["fp16", "fp32"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("bf16", 0.04)])
def test_reduced_map_is_close_but_not_identical(precision, tolerance):
    expected, actual = (
        shapeval.explain(create_reference_classifier(), IMAGE, "occlusion", precision=value).values
        for value in ("fp32", precision)
    )
    assert_close_to_peak(actual, expected, tolerance)
    assert (actual - expected).abs().max() > 1e-5 * expected.abs().max()


@pytest.mark.parametrize("method", [{"name": "integrated-gradients", "steps": 8}, "gradcam"])
def test_fp16_gradients_are_scaled_against_underflow(method):
    module = create_linear_module()
    module[2].weight.data = module[2].weight.abs() * 1e-6
    expected, actual = (
        shapeval.explain(Classifier(module, 0, 1), IMAGE, method, precision=value).values for value in ("fp32", "fp16")
    )
    assert_close_to_peak(actual, expected, 0.01)


def test_overflowing_request_is_repeated_in_fp32():
    module = create_linear_module(gain=50_000.0)
    module[0].weight.data[0, 1] = 20_000  # The sum overflows only for a white fill.
    module[0].weight.data[0, 0] = 46_000
    image = torch.full_like(IMAGE, 0.5)
    expected, actual = (
        shapeval.explain(Classifier(module, 0, 1), image, "occlusion", perturbation="white", precision=value).values
        for value in ("fp32", "fp16")
    )
    assert_close_to_peak(actual, expected, 0.01)


def test_reduced_precision_of_function_raises():
    with pytest.raises(ShapevalError, match=r"precision='fp16' needs an nn\.Module"):
        shapeval.explain(lambda images: images.mean((2, 3)), IMAGE, precision="fp16")


def test_resumed_run_keeps_its_precision(workspace, monkeypatch):
    options = "--methods", "[{name: occlusion, patch: 8, stride: 8}]"
    assert workspace.run_evaluate("exact", *options, "--data.limit", 2) == 0
    with monkeypatch.context() as patch:
        patch.setattr(precision_check, "get_fastest_precision", lambda model, device: "fp16")
        assert workspace.run_evaluate("reduced", *options, "--data.limit", 2) == 0
        assert workspace.run_evaluate("exact", *options) == 0
    reduced = workspace.load_run("reduced")
    assert (
        reduced.manifest.methods["occlusion"].precision
        == reduced.manifest.metrics["relevance_gain"].precision
        == "fp16"
    )
    assert 0 < reduced.manifest.methods["occlusion"].precision_error < 0.1
    assert "fp16" in {backend.precision for backend in reduced.manifest.backends}
    assert {backend.precision for backend in workspace.load_run("exact").manifest.backends} == {"fp32"}

    assert workspace.run_evaluate("reduced", *options) == 0  # On a device without fp16.
    assert len(workspace.load_run("reduced").costs.merge(reduced.costs)) == 2
    assert workspace.run_evaluate("reduced", *options, "--precision", "fp32") == 0
    assert_same_scores(workspace.path / "exact", workspace.path / "reduced")
