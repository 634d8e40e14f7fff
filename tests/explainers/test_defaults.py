"""The methods that ``auto`` selects for each kind of model."""

import pytest
import timm
from query_helpers import compute_channel_means, draw_uniform, open_query
from torch import nn

import shapeval
from shapeval.explainers import get_explainers
from shapeval.explainers.defaults import expand_default_methods

IMAGE = draw_uniform(3, 32, 32)


def create_vit(**options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=3, **sizes, **options)


def create_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def expand_methods(model, specs):
    with open_query(model, IMAGE) as query:
        return expand_default_methods(get_explainers(specs), query)


@pytest.mark.parametrize(
    ("create_model", "expected"),
    [
        (create_cnn, ["mask-ascent", "shap-mean", "lime", "gradcam"]),
        (create_vit, ["mask-ascent", "libra", "chefer", "shap-mean"]),
        (lambda: create_vit(act_layer=nn.Softplus), ["mask-ascent", "chefer", "shap-mean"]),
        (lambda: compute_channel_means, ["shap-mean", "lime"]),
    ],
)
def test_default_methods_follow_architecture(create_model, expected):
    assert list(expand_methods(create_model(), ["auto", "random"])) == [*expected, "random"]


def test_listed_method_keeps_its_options():
    assert expand_methods(create_cnn(), [{"name": "lime", "max_evals": 9}, "auto"])["lime"].max_evals == 9


def test_explain_takes_first_default_method():
    assert shapeval.explain(shapeval.Classifier(create_vit(), 0, 1), IMAGE[None], "auto").method == "mask-ascent"
