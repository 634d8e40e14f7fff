"""The CUDA backends against the CPU. tests/evaluation/test_every_component.py covers each method and metric."""

import copy
import gc
import warnings

import pytest
import timm
import torch
from assertions import assert_close_to_peak
from torch import nn

import shapeval
from shapeval.evaluation import Evaluator, Plan
from shapeval.inference.fusion import CudnnConvReLU
from shapeval.reference import Reference
from shapeval.sample import Sample

pytestmark = pytest.mark.gpu
IMAGES = torch.rand(2, 3, 32, 40, generator=torch.Generator().manual_seed(0))
TUNED_BACKEND = "folded+channels-last+cudnn-fused+cuda-graph"


def create_module():
    """Return a CNN that is wide enough for cuDNN to use tensor cores."""
    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, 2), nn.ReLU()
    return nn.Sequential(*backbone, nn.Flatten(), nn.Linear(64 * 7 * 9, 8)).eval()


def explain_on(device, module, method="occlusion", images=IMAGES, **options):
    classifier = shapeval.Classifier(copy.deepcopy(module).to(device), 0.5, 0.25)
    return shapeval.explain(classifier, images, method, target=[0, 3], progress=False, **options)


def test_function_runs_on_device_of_its_images():
    devices = set()

    def predict(images):
        devices.add(images.device.type)
        return images.mean((2, 3))

    shapeval.explain(predict, IMAGES.cuda(), max_evals=9)
    assert devices == {"cuda"}


def test_callers_tf32_setting_is_ignored_and_restored(monkeypatch):
    settings = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    for setting in settings:
        monkeypatch.setattr(setting, "fp32_precision", "tf32")
    results = [explain_on(device, create_module(), output="logit", precision="fp32") for device in ("cuda", "cpu")]
    assert_close_to_peak(results[0].values, results[1].values, 5e-5)
    assert [setting.fp32_precision for setting in settings] == ["tf32", "tf32"]


@pytest.mark.parametrize("method", ["occlusion", "integrated-gradients", "gradcam"])
@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 0.01), ("fp16", 0.03), ("bf16", 0.05)])
def test_reduced_precision_is_close_to_cpu(method, precision, tolerance):
    actual = explain_on("cuda", create_module(), method, precision=precision)
    assert_close_to_peak(actual.values, explain_on("cpu", create_module(), method).values, tolerance)


@pytest.mark.parametrize("name", ["resnet18", "vgg11_bn", "mobilenetv2_100", "convnext_atto", "vit_tiny_patch16_224"])
def test_timm_models_get_cuda_graph_without_fallback(name, caplog):
    torch.manual_seed(0)
    images = torch.rand(1, 3, 224, 224)
    module = timm.create_model(name).eval()
    options = {"patch": 112, "stride": 112, "output": "logit"}
    actual = explain_on("cuda", module, images=images, precision="fp16", **options)
    assert f"{TUNED_BACKEND} (fp16)" in actual.backends
    assert "slower backend" not in caplog.text
    assert_close_to_peak(
        actual.values, explain_on("cuda", module, images=images, precision="fp32", **options).values, 0.1
    )


def test_auto_selects_fp16_and_unchanged_image_scores_exactly_the_same():
    images = IMAGES.clone()
    images[:, :, :16] = 0
    result = explain_on("cuda", create_module(), images=images, perturbation="black", patch=4, stride=4)
    assert result.precision == "fp16"
    assert not result.values[:, :, :16].any()
    assert result.values[:, :, 16:28, :36].all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("channels", "kernel_size"), [(3, 7), (64, 3), (64, 1)])
def test_fused_convolution_ignores_previous_content_of_its_output(dtype, channels, kernel_size):
    convolution = nn.Conv2d(channels, 64, kernel_size).to("cuda", dtype, memory_format=torch.channels_last)
    features = torch.randn(50, channels, 56, 56).to("cuda", dtype, memory_format=torch.channels_last)
    with torch.no_grad():
        expected = convolution(features).relu()
        freed_blocks = [torch.full_like(expected, torch.nan) for _ in range(8)]
        del freed_blocks
        assert_close_to_peak(CudnnConvReLU(convolution)(features), expected, 0.01)


def test_model_that_synchronises_runs_without_cuda_graph(caplog):
    class Branching(nn.Sequential):
        def forward(self, images):
            return super().forward(images) * (2 if images.mean() > 100 else 1)

    result = explain_on("cuda", Branching(*create_module()), precision="fp16")
    assert "cuda-graph failed" in caplog.text
    assert_close_to_peak(result.values, explain_on("cpu", create_module()).values, 0.03)
    assert torch.rand(1, device="cuda").isfinite().all()


def test_backends_are_freed_with_classifier():
    explain_on("cuda", create_module())
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    for _ in range(3):
        explain_on("cuda", create_module())
    gc.collect()
    assert torch.cuda.memory_allocated() <= allocated_bytes + 2**20


def test_default_methods_have_no_hidden_synchronisation():
    classifier = shapeval.Classifier(create_module().cuda(), 0.5, 0.25)
    samples = [Sample(str(index), image) for index, image in enumerate(torch.rand(8, 3, 32, 40))]
    plan = Plan([{"name": "shap-mean", "max_evals": 200}, "lime"], ["relevance_gain"], precision="fp16")
    evaluator = Evaluator(plan, classifier, Reference.from_mean(), samples[0])
    methods, metrics = evaluator.create_steps()

    def run_group():
        with evaluator.open_group(samples) as queries:
            list(evaluator.predict(queries))
            for step in methods:
                maps = [outcome.get_value().values for _, outcome in evaluator.explain(step, queries)]
                assert all(outcome.error is None for _, outcome in evaluator.measure(metrics[0], queries, maps))

    run_group()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run_group()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [(item.filename, item.lineno) for item in caught if "called a synchronizing" in str(item.message)] == []
