"""The gradient methods, and the contract of every method that differentiates the model."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import shap
import timm
import torch
import torchvision
from assertions import assert_close_to_peak
from captum import attr
from query_helpers import create_explainer, derive_method_seed, explain_scores, open_query
from torch import nn
from torch.nn import functional

import shapeval
from shapeval.errors import ShapevalError
from shapeval.loading.cnn import TwoBlockCNN
from shapeval.seeding import seed_global_rng

GRADIENTS = ["gradient", "guided-backprop", "integrated-gradients", "smoothgrad", "gradient-shap", "deep-shap"]
CAMS = ["gradcam", "gradcam-pp", "smooth-gradcam-pp", "eigencam"]
FAST_OPTIONS = {"integrated-gradients": {"steps": 6}} | {
    name: {"samples": 6} for name in ("smoothgrad", "gradient-shap", "smooth-gradcam-pp")
}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def check_method(model, images, method):
    """Run the check of ``method``, and return the number of evaluations that it took."""
    with open_query(model, images[0]) as query:
        create_explainer(method).check(query)
        return query.predictor.evaluation_count


def make_cnn(inplace=True):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 5, 3), nn.ReLU(inplace), nn.Dropout(), nn.Flatten(), nn.Linear(5 * 3 * 5, 3)),
    )


def make_smooth_cnn():
    """Return a model whose gradient is continuous, so that rounding an input cannot change it much."""
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 10 * 14, 3)).eval()


def make_vit():
    return timm.models.VisionTransformer(16, 8, num_classes=3, embed_dim=8, depth=1, num_heads=2)


def draw_images(image_count=1):
    return torch.rand(image_count, 3, 12, 16)


def convert_shap_values(values):
    """Convert shap's ``(N, C, H, W, T)`` array to maps ``(N, T, H, W)``."""
    return torch.as_tensor(values).float().sum(1).permute(0, 3, 1, 2)


class FunctionModule(nn.Module):
    """Call ``function(x, *layers)``."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.mark.parametrize("method", ["gradient", "integrated-gradients", "smoothgrad", "gradient-shap", "deep-shap"])
def test_gradient_methods_recover_linear_weights(method):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 16, 7))
    image = draw_images()
    background = draw_images()
    classifier = shapeval.Classifier(model, 0.3, 0.5)
    targets = [6, 0, 1, 2, 3, 5]
    options = FAST_OPTIONS.get(method, {})
    values = explain_scores(classifier, image, method, target=targets, background=background, **options).values
    weights = model[1].weight.detach().view(7, 3, 12, 16)[targets] / 0.5
    baseline = background.mean((2, 3), keepdim=True) if method == "integrated-gradients" else background
    expected = weights if method in ("gradient", "smoothgrad") else weights * (image - baseline)
    torch.testing.assert_close(values[0], expected.sum(1))


def test_gradient_matches_captum_in_one_evaluation():
    model = make_cnn().eval()
    image = draw_images()
    result = explain_scores(model, image, "gradient", target="top-3")
    expected = attr.Saliency(model).attribute(image.repeat(3, 1, 1, 1).requires_grad_(), result.targets[0], abs=False)
    torch.testing.assert_close(result.values[0], expected.sum(1))
    assert result.evaluations == 1


def test_integrated_gradients_satisfy_completeness():
    model = make_cnn().eval()
    image = draw_images()
    result = explain_scores(model, image, "integrated-gradients", target=[0, 2], steps=300)
    logit_change = (model(image) - model(torch.full_like(image, 0.5)))[0, [0, 2]]
    torch.testing.assert_close(result.values[0].sum((1, 2)), logit_change, atol=3e-4, rtol=0)
    assert result.evaluations == 2 * 300 + 2  # Both ends of the path give the gap.


def test_smoothgrad_uses_requested_noise():
    # The gradient of x^3 / 3 is x^2, whose mean is x^2 + noise^2.
    image = torch.full((1, 1, 8, 8), 0.5)
    values = explain_scores(lambda x: (x**3 / 3).sum((2, 3)), image, "smoothgrad", noise=0.3, samples=600).values
    assert values.mean() == pytest.approx(0.25 + 0.09, abs=0.01)


@pytest.mark.parametrize("sample_count", [7, 300, 600])
def test_smoothgrad_matches_captum_noise_tunnel(sample_count):
    model = make_smooth_cnn()
    images = draw_images(2)
    spec = {"name": "smoothgrad", "samples": sample_count, "noise": 0.4}
    result = explain_scores(model, images, spec, target=[2, 0], batch_size=100)
    noise_tunnel = attr.NoiseTunnel(attr.Saliency(model))
    options = {"nt_samples": sample_count, "nt_samples_batch_size": 256, "stdevs": 0.4, "abs": False}
    for image, maps in zip(images, result.values, strict=True):
        for target, values in zip([2, 0], maps, strict=True):
            torch.manual_seed(derive_method_seed(spec, image))
            expected = noise_tunnel.attribute(image[None].requires_grad_(), target=target, **options)
            assert_close_to_peak(values, expected[0].sum(0), 1e-5)
    assert result.evaluations == 2 * (sample_count + 1)


@pytest.mark.parametrize("sample_count", [7, 300])
def test_gradient_shap_matches_shap_gradient_explainer(sample_count):
    model = make_smooth_cnn()
    images = draw_images(2)
    backgrounds = draw_images(12)
    spec = {"name": "gradient-shap", "samples": sample_count}
    result = explain_scores(model, images, spec, target=[0, 1, 2], background=backgrounds, batch_size=64)
    shap_explainer = shap.GradientExplainer(model, backgrounds[:10])
    for image, maps in zip(images, result.values, strict=True):
        with seed_global_rng(derive_method_seed(spec, image), image.device):
            rseed = np.random.randint(2**31 - 1)
            expected = shap_explainer.shap_values(image[None], nsamples=sample_count, rseed=rseed)
        assert_close_to_peak(maps, convert_shap_values(expected)[0], 1e-5)
    assert result.evaluations == 2 * (sample_count + 1)


def test_gradient_shap_converges_to_shapley_values_of_product():
    image = torch.tensor([[[[1.0, 0.8]]]])
    backgrounds = torch.tensor([[[[0.0, 0.4]]], [[[0.5, 0.0]]]])
    result = explain_scores(
        lambda x: x[..., 0, 0] * x[..., 0, 1], image, "gradient-shap", background=backgrounds, samples=3000
    )
    expected = [(1.0 * 0.6 + 0.5 * 0.4) / 2, (0.4 * 0.5 + 0.8 * 0.75) / 2]
    assert result.values.flatten().tolist() == pytest.approx(expected, abs=0.02)


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
@pytest.mark.parametrize(
    "relu", [nn.ReLU(), nn.ReLU(True), nn.ReLU6(True), functional.relu, torch.relu_, torch.Tensor.relu]
)
def test_guided_backprop_with_reused_relu_matches_captum(relu):
    sequential = make_cnn(inplace=False).eval()
    image = draw_images()
    expected = attr.GuidedBackprop(sequential).attribute(image.clone().requires_grad_(), 1).sum(1)
    model = FunctionModule(lambda x, a, b, c: c(relu(b(relu(a(x))))), sequential[:2], sequential[3:5], sequential[6:])
    torch.testing.assert_close(explain_scores(model, image, "guided-backprop", target=1).values[0], expected)
    assert not torch.allclose(explain_scores(model, image, "gradient", target=1).values[0], expected)


def test_guided_backprop_rejects_model_without_relu_on_image_path():
    image = torch.rand(1, 3, 16, 16)
    bias_branch = nn.Sequential(nn.Linear(1, 3), nn.ReLU())
    model_with_relu_bias = FunctionModule(lambda x, a, b: a(x) + b(torch.ones(1, 1)), make_vit(), bias_branch)
    for model in (make_vit(), model_with_relu_bias):
        with pytest.raises(ShapevalError, match="passes through none"):
            check_method(model, image, "guided-backprop")


def test_deep_shap_matches_shap_deep_explainer():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(140, 6), nn.ReLU())
    model.append(nn.Linear(6, 2))
    images = draw_images(2)
    backgrounds = draw_images(12)
    result = explain_scores(model, images, "deep-shap", target=[0, 1], background=backgrounds)
    shap_explainer = shap.DeepExplainer(model, backgrounds[:10])
    torch.testing.assert_close(result.values, convert_shap_values(shap_explainer.shap_values(images)))
    assert result.extras["base"][0].tolist() == pytest.approx(shap_explainer.expected_value, abs=1e-6)
    assert result.evaluations == 2 * 21


def apply_functional_activations(x, conv, head):
    x = conv(x)
    x.relu_()
    return head(torch.maximum(x[:, :2], x[:, 2:].abs() - 0.1).mean((2, 3)))


def make_pooling_cnn(pool):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), pool, nn.SiLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    )


DEEP_SHAP_MODELS = {
    "timm": lambda: timm.create_model("resnet18"),
    "torchvision": torchvision.models.resnet18,
    "relu6": lambda: nn.Sequential(
        timm.layers.BatchNormAct2d(3, act_layer=nn.ReLU6, eps=1e-5), make_pooling_cnn(nn.ReLU6(True))
    ),
    "ceil": lambda: make_pooling_cnn(nn.MaxPool2d((3, 4), (2, 3), (0, 1), ceil_mode=True)),
    "functions": lambda: FunctionModule(apply_functional_activations, nn.Conv2d(3, 4, 3), nn.Linear(2, 2)),
    "amax": lambda: FunctionModule(lambda x: torch.stack([x[:, 0], 1 - x[:, 1], x[:, 2]]).amax(0)[:, :2, :5].amax(-1)),
    "keepdim": lambda: FunctionModule(lambda x, a: a(x).amax((2, 3), keepdim=True).flatten(1), nn.Conv2d(3, 2, 3)),
    "branch": lambda: FunctionModule(
        lambda x, a: a(x).relu() if a(x).shape[1] < 3 else a(x).exp(), make_pooling_cnn(nn.Identity())
    ),
    "flip": lambda: FunctionModule(lambda x, a: a(x.flip(3)), make_pooling_cnn(nn.Identity())),
}


@pytest.mark.parametrize("name", DEEP_SHAP_MODELS)
def test_deep_shap_sums_to_logit_change(name):
    model = DEEP_SHAP_MODELS[name]().eval()
    image, backgrounds = torch.rand(3, 3, 32, 40).split([1, 2])
    classifier = shapeval.Classifier(model, 0.2, 0.1)
    result = explain_scores(classifier, image, "deep-shap", target=1, background=backgrounds)
    logit_change = model((image - 0.2) / 0.1)[0, 1] - model((backgrounds - 0.2) / 0.1)[:, 1].mean()
    assert result.values.sum().item() == pytest.approx(logit_change.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (make_vit, "LayerNorm"),
        (lambda: FunctionModule(lambda x: (x * x.sigmoid()).sum((2, 3))), "a product of two features"),
        (lambda: FunctionModule(lambda x: (3 * x).exp().sum((2, 3))), "no rule for: exp"),
        (lambda: FunctionModule(lambda x: x.sum((2, 3)) if x.sum() > 0 else x.mean((2, 3))), "branches on the values"),
        (lambda: lambda x: x.sum((2, 3)), "not a function"),
    ],
)
def test_deep_shap_rejects_unsupported_model(make_model, message):
    with pytest.raises(ShapevalError, match=message):
        check_method(make_model(), torch.rand(1, 3, 16, 16), "deep-shap")


def test_deep_shap_verifies_sum_of_each_map():
    model = make_cnn()
    model[4].register_forward_hook(lambda layer, inputs, output: output**2)
    with pytest.raises(ShapevalError, match="does not add up"):
        explain_scores(model, draw_images(), "deep-shap")


@pytest.mark.parametrize("method", GRADIENTS[:-1])
@pytest.mark.parametrize("function", [lambda x: x.numpy().sum((2, 3)), lambda x: x.detach().sum((2, 3))])
def test_gradient_check_rejects_non_differentiable_function(method, function):
    with pytest.raises(ShapevalError, match="cannot differentiate"):
        check_method(function, draw_images(), method)


def test_gradient_reports_forward_failure_as_model_error():
    with pytest.raises(ShapevalError, match="failed on images of shape"):
        explain_scores(make_cnn(), torch.rand(1, 3, 30, 30), "gradient")


@pytest.mark.parametrize("method", GRADIENTS + CAMS)
class TestEveryMethod:
    def run_method(self, model, image, method, **options):
        return explain_scores(model, image, method, **{"target": [2, 0]} | FAST_OPTIONS.get(method, {}) | options)

    def test_check_takes_no_evaluation_on_builtin_cnn(self, method):
        model = TwoBlockCNN(1, 20, 256, 3)
        image = torch.rand(1, 1, 20, 256)
        assert check_method(model, image, method) == 0
        assert self.run_method(model, image, method).values.any()

    def test_method_supports_frozen_model_and_inference_mode(self, method):
        model = make_cnn()
        image = draw_images()
        classifier = shapeval.Classifier(model, 0.4, 0.5)
        expected = self.run_method(classifier, image, method).values
        with torch.inference_mode():
            for variant in (model, copy.deepcopy(model)):
                values = self.run_method(shapeval.Classifier(variant, 0.4, 0.5), image.clone(), method).values
                torch.testing.assert_close(values, expected)
        model.requires_grad_(False)
        torch.testing.assert_close(self.run_method(classifier, image, method).values, expected)

    def test_map_does_not_depend_on_other_targets_or_batch_size(self, method):
        model = make_cnn()
        image = draw_images()
        two_targets = self.run_method(model, image, method)
        one_target = self.run_method(model, image, method, target=0, batch_size=1)
        torch.testing.assert_close(two_targets.values[:, 1:], one_target.values)
        evaluations_per_target = FAST_OPTIONS.get(method, {}).get("steps", 0)
        assert two_targets.evaluations == one_target.evaluations + evaluations_per_target

    @pytest.mark.parametrize("phase", ["forward", "backward"])
    def test_batch_size_is_halved_when_out_of_memory(self, method, phase):
        def raise_above_two_rows(tensor):
            if len(tensor) > 2:
                raise torch.OutOfMemoryError

        def limit_memory(layer, inputs, output):
            if phase == "forward":
                raise_above_two_rows(output)
            elif output.requires_grad:
                output.register_hook(raise_above_two_rows)

        model = make_cnn()
        image = draw_images()
        expected = self.run_method(model, image, method).values
        model[-1].register_forward_hook(limit_memory)
        torch.testing.assert_close(self.run_method(model, image, method, batch_size=8).values, expected)

    def test_method_leaves_model_unmodified(self, method):
        def snapshot_model():
            layers = [{key: repr(value) for key, value in vars(layer).items()} for layer in model.modules()]
            return layers, [(weight.requires_grad, repr(weight.grad), weight.stride()) for weight in model.parameters()]

        def inject_failure(layer, inputs, output):
            if should_fail and output.requires_grad:
                raise KeyError

        model = make_cnn()
        image = draw_images()
        should_fail = False
        model(image).sum().backward()
        model[0].requires_grad_(False).eval()
        model[-1].register_forward_hook(inject_failure)
        expected = snapshot_model()
        self.run_method(model, image, method)
        assert snapshot_model() == expected
        should_fail = True
        with pytest.raises(KeyError):
            self.run_method(model, image, method)
        assert snapshot_model() == expected
        assert torch.is_grad_enabled()


def test_gradient_supports_model_that_calls_view():
    conv = nn.Conv2d(3, 2, 1)
    head = nn.Linear(2 * 12 * 16, 2)
    model = FunctionModule(lambda x, a, b: b(a(x).view(len(x), -1)), conv, head)
    expected = torch.einsum("khw,kc->hw", head.weight[0].view(2, 12, 16), conv.weight[..., 0, 0])
    torch.testing.assert_close(explain_scores(model, draw_images(), "gradient", target=0).values[0, 0], expected)


def test_explainers_import_libraries_lazily():
    code = "import sys, shapeval.explainers; assert not {'captum', 'shap', 'torchcam'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
