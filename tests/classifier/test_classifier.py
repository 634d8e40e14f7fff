"""Heads, and the restoration of the model's and the process's state."""

import subprocess
import sys

import pytest
import torch
from assertions import assert_close_to_peak
from torch import nn

import shapeval
from shapeval import Classifier, ShapevalError
from shapeval.inference import backend_cache

IMAGE = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))


def create_module(class_count=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, class_count))


def compute_maps(model, target=0, **options):
    return shapeval.explain(
        model, IMAGE, "occlusion", patch=4, stride=4, perturbation="black", target=target, **options
    ).values


def test_binary_head_has_two_classes():
    module = create_module(1)
    actual = compute_maps(Classifier(module, 0, 1, head="binary", class_names=["no", "yes"]), ["yes", "no"])
    expected = compute_maps(lambda images: module(images).sigmoid())[0, 0]
    assert_close_to_peak(actual[0], torch.stack([expected, -expected]), 1e-4)
    with pytest.raises(ShapevalError, match="head='binary'"):
        compute_maps(Classifier(module, 0, 1))


def test_multilabel_head_has_independent_sigmoids():
    module = create_module()
    expected = compute_maps(lambda images: module(images).sigmoid(), [3, 1])
    assert_close_to_peak(compute_maps(Classifier(module, 0, 1, head="multilabel"), [3, 1]), expected, 1e-4)


def test_output_logit_explains_logits():
    module = create_module()
    expected = compute_maps(lambda images: module((images - 0.5) / 0.25))
    assert_close_to_peak(compute_maps(Classifier(module, 0.5, 0.25), output="logit"), expected, 1e-4)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_callers_autograd_and_autocast_modes_change_nothing(context):
    classifier = Classifier(create_module(), 0.5, 0.25)
    with context():
        actual = compute_maps(classifier)
    assert_close_to_peak(actual, compute_maps(classifier), 1e-6)


def test_unsupported_device_raises():
    with pytest.raises(ShapevalError, match="device='meta' is not supported"):
        compute_maps(Classifier(create_module().to("meta"), 0, 1))


def test_layer_that_merges_weights_in_eval_mode_is_restored_exactly(monkeypatch):
    class MergingLinear(nn.Linear):
        update = 0.1

        def train(self, mode=True):
            if mode != self.training:
                self.weight.data[0] += -self.update if mode else self.update
            return super().train(mode)

    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_OPTIMIZE", 0)
    module = nn.Sequential(nn.Flatten(), MergingLinear(192, 2))
    weights = module[1].weight.detach().clone()
    actual = compute_maps(Classifier(module, 0, 1), output="logit")
    assert module[1].training
    assert torch.equal(module[1].weight, weights)
    assert_close_to_peak(actual, compute_maps(lambda images: images.flatten(1) @ (weights + 0.1).T), 1e-4)


def test_fp32_precision_flags_are_restored_with_their_inheritance():
    """It runs in a new process, because the flags cannot be reset to their defaults."""
    code = """
import torch
from shapeval.classifier.modes import set_fp32_precision

backends = torch.backends
operations = [backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul]

def read_flags():
    return [operation.fp32_precision for operation in operations]

for parent_value in ("none", "tf32", "none"):
    backends.fp32_precision = parent_value
    expected = read_flags()
    for device, affected in [("cuda", slice(2)), ("cpu", slice(2, 4))]:
        with set_fp32_precision(torch.device(device)):
            assert set(read_flags()[affected]) <= {"ieee", "none"}
        assert read_flags() == expected
assert backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)
