"""Ordinary models give the maps of an equivalent plain model, and the others a clear error."""

import copy

import pytest
import torch
from assertions import assert_close_to_peak
from torch import nn
from torch.nn import functional

import shapeval
from shapeval import Classifier, ShapevalError
from shapeval.inference import backend_cache

IMAGES = functional.interpolate(torch.rand(3, 3, 4, 6, generator=torch.Generator().manual_seed(0)), (16, 24))
OCCLUSION = {"name": "occlusion", "patch": 8, "stride": 8}
METHODS = {"occlusion": OCCLUSION, "gradient": "gradient", "gradcam": "gradcam", "deep-shap": "deep-shap"}


class SmallNet(nn.Module):
    """A CNN whose logits pass through ``finish``."""

    def __init__(self, finish=None, class_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
        self.head = nn.Linear(8, class_count)
        self.head.weight.data *= 20
        self.finish = finish or nn.Identity()

    def forward(self, images):
        return self.finish(self.head(self.body(images).mean((2, 3))))


class FrozenBackboneNet(SmallNet):
    def forward(self, images):
        with torch.no_grad():
            features = self.body(images)
        return self.head(features.mean((2, 3)))


class SingleImageNet(SmallNet):
    def forward(self, images):
        return super().forward(images.view(1, 3, 16, 24))


def compute_maps(module, method, head="softmax", **options):
    classifier = Classifier(module, 0.5, 0.25, head=head)
    return shapeval.explain(classifier, IMAGES, method, target=[0, 1], progress=False, **options).values


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(
    ("head", "class_count", "finish"),
    [
        ("softmax", 3, nn.Softmax(1)),
        ("softmax", 3, lambda logits: logits.softmax(-1)),
        ("softmax", 3, lambda logits: functional.log_softmax(logits, dim=1)),
        ("multilabel", 3, nn.Sigmoid()),
        ("binary", 1, lambda logits: torch.sigmoid(logits).squeeze(1)),
    ],
)
def test_final_activation_is_not_applied_twice(head, class_count, finish, method):
    expected = compute_maps(SmallNet(class_count=class_count), method, head)
    assert_close_to_peak(compute_maps(SmallNet(finish, class_count), method, head), expected, 1e-4)


def test_final_activation_is_skipped_by_optimised_backends(monkeypatch):
    expected = compute_maps(SmallNet(), OCCLUSION)
    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_OPTIMIZE", 0)
    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_EXPORT", 0)
    result = shapeval.explain(Classifier(SmallNet(nn.Softmax(1)), 0.5, 0.25), IMAGES, OCCLUSION, target=[0, 1])
    assert result.backends == ["folded+onnxruntime (fp32)"]
    assert_close_to_peak(result.values, expected, 1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("head", "finish"), [("softmax", nn.Softmax(1)), ("multilabel", nn.Sigmoid())])
def test_opaque_probabilities_are_inverted(head, finish):
    scripted = torch.jit.trace(SmallNet(finish).eval(), IMAGES)
    assert_close_to_peak(compute_maps(scripted, OCCLUSION, head), compute_maps(SmallNet(), OCCLUSION, head), 1e-3)


def test_mean_of_softmaxes_keeps_its_probabilities():
    module = SmallNet(lambda logits: (logits.softmax(1) + (2 * logits).softmax(1)) / 2)
    assert_close_to_peak(Classifier(module, 0, 1)(IMAGES), module(IMAGES).detach(), 1e-5)


def test_logits_that_lie_in_unit_interval_stay_logits():
    module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 24, 4), nn.Tanh(), nn.Linear(4, 1))
    module[3].weight.data.fill_(0.05)
    module[3].bias.data.fill_(0.5)
    assert_close_to_peak(
        Classifier(module, 0, 1, head="binary")(IMAGES)[:, 1:], module(IMAGES).sigmoid().detach(), 1e-5
    )


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize(
    "create_module",
    [
        lambda: SmallNet(torch.squeeze),
        lambda: SmallNet(lambda logits: logits[:, :, None, None]),
        lambda: SmallNet().double(),
        lambda: nn.DataParallel(SmallNet()),
        lambda: nn.Sequential(torch.compile(SmallNet(), backend="aot_eager")),
        FrozenBackboneNet,
        SingleImageNet,
    ],
    ids=["squeeze", "convolutional-head", "double", "data-parallel", "compile", "no-grad", "batch-of-one"],
)
def test_ordinary_model_matches_plain_model(create_module, method):
    assert_close_to_peak(compute_maps(create_module(), method), compute_maps(SmallNet(), method), 1e-4)


@pytest.mark.parametrize("method", ["occlusion", "gradient", "gradcam"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_are_explained_in_float32(dtype, method):
    module = SmallNet().to(dtype)
    expected = compute_maps(copy.deepcopy(module).float(), METHODS[method])
    assert_close_to_peak(compute_maps(module, METHODS[method]), expected, 1e-4)
    assert module.head.weight.dtype == dtype


@pytest.mark.parametrize("method", ["occlusion", "gradient"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_static_export_matches_plain_model(batch_size, method):
    exported = torch.export.export(SmallNet(nn.Softmax(1)).eval(), (IMAGES[:batch_size],)).module()
    assert_close_to_peak(compute_maps(exported, METHODS[method]), compute_maps(SmallNet(), METHODS[method]), 1e-4)


@pytest.mark.filterwarnings("ignore")
def test_quantised_model_works_without_gradients_only():
    module = torch.ao.quantization.quantize_dynamic(SmallNet().eval())
    assert_close_to_peak(compute_maps(module, OCCLUSION), compute_maps(SmallNet(), OCCLUSION), 0.5)
    for method in ("gradient", "gradcam", "integrated-gradients"):
        with pytest.raises(ShapevalError, match="quantised"):
            compute_maps(module, method)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (functional.dropout, "not deterministic"),
        (lambda logits: logits - logits.mean(0), "other images of the batch"),
        (lambda logits: logits.flip(0), "other images of the batch"),
        (lambda logits: logits.cumsum(0), "other images of the batch"),
        (lambda logits: logits.argmax(1), "not class indices"),
        (lambda logits: [logits, logits], "returned a list"),
        (lambda logits: {"scores": logits}, "returned a dict"),
        (lambda logits: None, "returned a NoneType"),
        (lambda logits: logits[:, None].expand(-1, 2, -1), r"must return scores \(N, K\)"),
        (torch.sigmoid, "Set head='multilabel'"),
    ],
)
def test_contract_violation_raises(finish, message):
    with pytest.raises(ShapevalError, match=message):
        compute_maps(SmallNet(finish), OCCLUSION)


def test_contract_is_verified_again_after_architecture_change():
    module = SmallNet()
    classifier = Classifier(module, 0, 1)
    expected = classifier(IMAGES)
    module.finish = nn.Softmax(1)
    assert_close_to_peak(classifier(IMAGES), expected, 1e-6)
