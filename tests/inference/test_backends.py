"""Optimised backends equal the user's model, follow changes to it, and never fall back silently."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import pytest
import timm
import torch
import torchvision
from assertions import assert_close_to_peak
from reference_cases import MEAN, STD, create_reference_classifier, create_reference_samples
from torch import nn
from torch.nn import functional

import shapeval
from shapeval import Classifier
from shapeval.inference import backend_cache, backends, fusion
from shapeval.inference.tracing import trace_model

IMAGE = create_reference_samples()[0].image


@pytest.fixture
def always_optimise(monkeypatch):
    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_OPTIMIZE", 0)


@pytest.fixture
def always_export(monkeypatch, always_optimise):
    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_EXPORT", 0)


def explain_occlusion(model, image=IMAGE, **options):
    return shapeval.explain(model, image, "occlusion", patch=8, stride=8, perturbation="black", target=0, **options)


def compute_expected_map(module, image=IMAGE):
    """Explain the module as a function, which is never optimised."""
    network = Classifier(copy.deepcopy(module).eval(), MEAN, STD).network
    return explain_occlusion(lambda images: network(images).double().softmax(1), image).values


def create_module():
    return create_reference_classifier().network.model


def test_backend_follows_job_length(monkeypatch):
    pixel_count = IMAGE[0].numel()
    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_OPTIMIZE", 20 * pixel_count)
    monkeypatch.setattr(backend_cache, "MIN_PIXELS_TO_EXPORT", 30 * pixel_count)
    classifier = create_reference_classifier()
    results = [explain_occlusion(classifier) for _ in range(3)]  # Each call evaluates 12 windows.
    names = [result.backends for result in results]
    assert names == [["eager (fp32)"], ["folded+channels-last (fp32)"], ["folded+onnxruntime (fp32)"]]
    for result in results:
        assert_close_to_peak(result.values, compute_expected_map(create_module()), 1e-4)


@pytest.mark.usefixtures("always_export")
@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_transformers_export_to_onnx(library):
    if library == "timm":
        module = timm.models.VisionTransformer(16, 4, num_classes=3, embed_dim=8, depth=1, num_heads=2)
    else:
        module = torchvision.models.VisionTransformer(16, 4, 1, 2, 8, 16, num_classes=3)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    result = explain_occlusion(Classifier(module, MEAN, STD), IMAGE[:, :16, :16])
    assert "onnxruntime" in result.backends[0]
    assert_close_to_peak(result.values, compute_expected_map(module, IMAGE[:, :16, :16]), 1e-3)


@pytest.mark.usefixtures("always_export")
def test_model_that_branches_on_values_falls_back_with_one_warning(caplog, capfd):
    class Branching(nn.Module):
        def forward(self, images):
            means = images.mean((2, 3))
            return torch.stack(
                [row * 2 if image[0, 0, 0] == -2 else row for image, row in zip(images, means, strict=True)]
            )

    classifier = Classifier(Branching(), MEAN, STD)
    for _ in range(2):
        assert_close_to_peak(explain_occlusion(classifier).values, compute_expected_map(Branching()), 1e-4)
    messages = [record.getMessage() for record in caplog.records if record.name.startswith("shapeval")]
    assert len(messages) == 1
    assert "onnxruntime failed" in messages[0]
    assert capfd.readouterr() == ("", "")


@pytest.mark.usefixtures("always_optimise")
def test_wrong_conversion_is_rejected():
    module = create_module()
    module.norm.register_forward_hook(lambda layer, inputs, output: -output)  # Folding would drop the hook.
    result = explain_occlusion(Classifier(module, MEAN, STD))
    assert result.backends == ["channels-last (fp32)"]
    assert_close_to_peak(result.values, compute_expected_map(module), 1e-4)


@pytest.mark.usefixtures("always_optimise")
def test_model_that_calls_view_keeps_contiguous_format():
    class ViewNet(nn.Sequential):
        def forward(self, images):
            return self[1](self[0](images).view(images.shape[0], -1))

    module = ViewNet(nn.Conv2d(3, 2, 8, 8), nn.Linear(24, 3))
    result = explain_occlusion(Classifier(module, MEAN, STD))
    assert result.backends == ["folded+contiguous (fp32)"]
    assert_close_to_peak(result.values, compute_expected_map(module), 1e-4)


def train_one_step(module):
    module(IMAGE[None])[0, 0].backward()
    torch.optim.SGD(module.parameters(), 0.01).step()


@pytest.mark.usefixtures("always_optimise")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize(
    "modify",
    [
        train_one_step,
        lambda module: module.conv.weight.data.neg_(),
        lambda module: setattr(module, "activation", nn.Tanh()),
        lambda module: setattr(module.norm, "eps", 9.0),
        lambda module: module.conv.register_forward_hook(lambda layer, inputs, output: -output),
    ],
    ids=["training", "data", "layer", "attribute", "hook"],
)
def test_backend_is_rebuilt_after_model_update(modify, precision, tolerance):
    module = create_module()
    classifier = Classifier(module, MEAN, STD)
    previous = explain_occlusion(classifier, precision=precision).values
    modify(module)
    expected = compute_expected_map(module)
    assert (previous - expected).abs().max() > 0.1 * expected.abs().max()
    assert_close_to_peak(explain_occlusion(classifier, precision=precision).values, expected, tolerance)


@pytest.mark.usefixtures("always_optimise")
def test_backend_is_built_once_and_freed_with_classifier(monkeypatch):
    built_networks = []
    build = backends.BackendBuilder.build

    def record_build(builder, *args):
        backend = build(builder, *args)
        built_networks.append(weakref.ref(backend.network))
        return backend

    monkeypatch.setattr(backends.BackendBuilder, "build", record_build)
    classifier = create_reference_classifier()
    explain_occlusion(classifier)
    explain_occlusion(classifier, output="logit")
    assert len(built_networks) == 1
    del classifier
    gc.collect()
    assert built_networks[0]() is None


@pytest.mark.usefixtures("always_export")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_backends_leave_model_and_process_unchanged(precision):
    module = create_module().train()
    module.conv.eval().requires_grad_(False)

    def capture_state():
        layers = [(layer.training, len(layer._forward_hooks)) for layer in module.modules()]
        weights = [(item.requires_grad, item.grad, item.dtype, item.stride()) for item in module.parameters()]
        values = {key: value.tolist() for key, value in module.state_dict().items()}
        environment = {key: value for key, value in os.environ.items() if key.startswith("ORT")}
        return repr(module), layers, weights, values, torch.get_rng_state().tolist(), environment

    expected = capture_state()
    explain_occlusion(Classifier(module, MEAN, STD), precision=precision)
    assert capture_state() == expected


@pytest.mark.parametrize(("name", "fused_count"), [("resnet18", 17), ("resnet26", 25), ("vgg11_bn", 10)])
def test_fused_graph_equals_model(name, fused_count, monkeypatch):
    """cuDNN's fused operators are replaced by their definitions, so that the rewrite is tested without a GPU."""

    def add_relu(features, weight, shortcut, alpha, bias, *geometry):
        return (functional.conv2d(features, weight, bias, *geometry) + alpha * shortcut).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(
        torch, "cudnn_convolution_relu", lambda features, weight, *rest: add_relu(features, weight, 0, 0, *rest)
    )
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=3, **({"mlp_ratio": 0.01} if "vgg" in name else {})).eval()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.2, 1)
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        traced = trace_model(copy.deepcopy(module), images)
        fusion.fold_batch_norm(traced)
        fusion.fuse_convolution_relu(traced, torch.float32)
        assert_close_to_peak(traced(images), module(images), 1e-4)
    assert sum(isinstance(layer, fusion.CudnnConvReLU) for layer in traced.modules()) == fused_count
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in traced.modules())


def test_kernel_that_reads_stale_memory_is_not_used(monkeypatch):
    convolution = nn.Conv2d(3, 4, 1)
    features = torch.randn(2, 3, 4, 4)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *_: torch.zeros(2, 4, 4, 4))  # cuDNN's ReLU of NaN.
    torch.testing.assert_close(fusion.CudnnConvReLU(convolution)(features), convolution(features).relu())


def test_fold_batch_norm_handles_timm_norm_act_layers():
    module = nn.Sequential(nn.Conv2d(3, 4, 1), timm.layers.BatchNormAct2d(4)).train()
    images = torch.randn(8, 3, 4, 4) + 1
    module(images)
    traced = trace_model(copy.deepcopy(module.eval()), images)
    fusion.fold_batch_norm(traced)
    assert "batch_norm" not in traced.code
    torch.testing.assert_close(traced(images), module(images))


def test_onnx_runtime_writes_no_telemetry(tmp_path):
    code = (
        "import torch, shapeval\n"
        "shapeval.explain\n"
        "shapeval.inference.backend_cache.MIN_PIXELS_TO_OPTIMIZE = 0\n"
        "shapeval.inference.backend_cache.MIN_PIXELS_TO_EXPORT = 0\n"
        "model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))\n"
        "result = shapeval.explain(shapeval.Classifier(model, 0, 1), torch.rand(3, 4, 4), max_evals=10)\n"
        "assert result.backends == ['onnxruntime (fp32)'], result.backends"
    )
    # ONNX Runtime disables its telemetry where it detects CI, so pass on only the paths.
    paths = {key: value for key, value in os.environ.items() if key.endswith("PATH")}
    subprocess.run([sys.executable, "-c", code], env=paths | {"HOME": str(tmp_path)}, cwd=tmp_path, check=True)
    assert [path for path in tmp_path.rglob("*") if "microsoft" in str(path).lower()] == []


@pytest.mark.usefixtures("always_export")
def test_pretrained_resnet_map_survives_optimisation(load_pretrained, example_image_path):
    classifier = load_pretrained("resnet18")
    options = {"method": "occlusion", "patch": 56, "stride": 56, "perturbation": "black", "output": "logit"}
    result = shapeval.explain(classifier, example_image_path, precision="fp32", **options)
    expected = shapeval.explain(lambda images: classifier.network(images), result.images, **options)
    assert result.backends == ["folded+onnxruntime (fp32)"]
    assert_close_to_peak(result.values, expected.values, 1e-4)
