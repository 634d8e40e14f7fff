"""``captum-<ClassName>``, against captum called by hand."""

import captum.attr
import pytest
import torch
from assertions import assert_close_to_peak
from query_helpers import draw_uniform
from torch import nn
from torch.nn.functional import interpolate

import shapeval
from shapeval.errors import ShapevalError
from shapeval.explainers.captum_adapter import MULTI_PASS_CLASSES, SINGLE_PASS_CLASSES

IMAGES = draw_uniform(2, 3, 16, 16)
MEAN, STD = 0.4, 0.2


def create_model(activation=nn.ReLU):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, padding=1), activation(), nn.Conv2d(4, 6, 3, 2, 1), activation()]

    class Model(nn.Sequential):
        def forward(self, images):  # captum's LRP has no rule for nn.Flatten.
            return self[5](self[4](self[3](self[2](self[1](self[0](images))))).flatten(1))

    head = nn.Linear(6, 3)
    head.weight.data *= 100  # captum's Lime has an L1 penalty, which removes small effects.
    return Model(*layers, nn.AdaptiveAvgPool2d(1), head).eval()


def explain_with_captum(class_name, model=None, **options):
    classifier = shapeval.Classifier(model or create_model(), MEAN, STD)
    return shapeval.explain(classifier, IMAGES, f"captum-{class_name}", target=[2, 0], progress=False, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("class_name", "arguments"),
    [
        *((name, {}) for name in SINGLE_PASS_CLASSES if name != "LayerActivation"),
        ("Saliency", {"abs": False}),
        ("IntegratedGradients", {"n_steps": 6, "baselines": 0.5}),
        ("LayerConductance", {"n_steps": 6}),
        ("Occlusion", {"sliding_window_shapes": (3, 8, 8), "strides": 4}),
    ],
)
def test_map_matches_captum_on_normalised_images(class_name, arguments):
    model = create_model()
    modules = [model, model[3]] if "Layer" in class_name or class_name == "GuidedGradCam" else [model]
    method_class = getattr(captum.attr, class_name)
    maps = [
        method_class(*modules).attribute((IMAGES - MEAN) / STD, target=target, **arguments).sum(1) for target in (2, 0)
    ]
    expected = interpolate(torch.stack(maps, dim=1), 16, mode="bilinear").detach().float()
    assert_close_to_peak(explain_with_captum(class_name, **arguments).values, expected, 1e-4)


@pytest.mark.parametrize("class_name", [*MULTI_PASS_CLASSES, "LayerActivation"])
def test_class_runs_without_arguments_and_is_reproducible(class_name):
    first, second = (explain_with_captum(class_name, grid=2).values for _ in range(2))
    assert first.std() > 0
    torch.testing.assert_close(first, second)


def test_feature_ablation_removes_cells_of_grid():
    model = create_model()
    ablated = (IMAGES - MEAN) / STD
    logits = model(ablated)[:, 2]
    ablated[:, :, :8, 8:] = 0
    result = explain_with_captum("FeatureAblation", grid=2)
    torch.testing.assert_close(result.values[:, 0, 0, 15], 3 * (logits - model(ablated)[:, 2]).detach())


@pytest.mark.parametrize(
    ("class_name", "options", "message"),
    [
        ("Salience", {}, "Saliency"),
        ("NeuronGradient", {}, "Pass a function"),
        ("IntegratedGradients", {"steps": 5}, "n_steps"),
        ("IntegratedGradients", {"baselines": IMAGES}, "must be a number"),
        ("ShapleyValues", {}, "needs grid=2"),
        ("GuidedBackprop", {"model": create_model(nn.GELU)}, "this model has none"),
        ("DeepLift", {"model": create_model(nn.Hardswish)}, "has no rule"),
        ("LRP", {"model": create_model(nn.GELU)}, "fails on this model"),
    ],
)
def test_unsuitable_request_is_rejected(class_name, options, message):
    with pytest.raises(ShapevalError, match=message):
        explain_with_captum(class_name, **options)
