"""Class activation maps, against closed forms and torchcam."""

import pytest
import timm
import torch
import torchcam.methods
import torchvision
from assertions import assert_close_to_peak
from query_helpers import create_explainer, open_query
from torch import nn
from torch.nn import functional

import shapeval
from shapeval.errors import ShapevalError
from shapeval.loading.cnn import TwoBlockCNN

RED = torch.tensor([[1, 0.5], [0.5, 0]])
GREEN = torch.tensor([[0, 0], [1, 0.5]])
ANALYTIC_IMAGE = torch.stack([RED, GREEN, 0 * RED])[None]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_cam(model, image, method="gradcam", **options):
    return shapeval.explain(shapeval.Classifier(model, 0, 1), image, method, progress=False, **options)


def make_analytic_model():
    """Return a model whose features are the red and green planes. Class 0 has gradients (1, 1, 0, -1), (2, 0, 0, 0)."""
    model = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.Flatten(), nn.Linear(8, 2, bias=False))
    model[0].weight.data = torch.eye(2, 3).view(2, 3, 1, 1)
    model[2].weight.data = torch.tensor([[1.0, 1, 0, -1, 2, 0, 0, 0], [1, 1, 1, 1, -1, -1, -1, -1]])
    return model


def test_gradcam_matches_closed_form():
    result = compute_cam(make_analytic_model(), ANALYTIC_IMAGE, target=[0, 1])
    torch.testing.assert_close(result.values[0], torch.stack([RED / 4 + GREEN / 2, (RED - GREEN).relu()]))
    assert result.evaluations == 1


@pytest.mark.parametrize("method", ["gradcam-pp", {"name": "smooth-gradcam-pp", "samples": 3}])
def test_gradcam_pp_matches_closed_form(method):
    # alpha = 1 / (2 + sum(A) * g), with the sums 2 and 1.5. The head is linear, so noise changes no gradient.
    expected = torch.stack([2 * 1 / (2 + 2 * 1) * RED + 2 / (2 + 1.5 * 2) * GREEN, 4 * 1 / (2 + 2 * 1) * RED])
    result = compute_cam(make_analytic_model(), ANALYTIC_IMAGE, method, target=[0, 1])
    torch.testing.assert_close(result.values[0], expected)


def test_smooth_gradcam_pp_averages_gradient_powers():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(True))
    head = nn.Sequential(nn.Flatten(), nn.Linear(4 * 64, 8), nn.Tanh(), nn.Linear(8, 2))
    image = torch.rand(1, 3, 8, 8)
    batches = []
    with backbone.register_forward_pre_hook(lambda layer, inputs: batches.append(inputs[0].detach())):
        result = compute_cam(nn.Sequential(backbone, head), image, "smooth-gradcam-pp", target=1)
    noisy_images = batches[-1]  # The set-up and the unperturbed image come first.
    assert len(noisy_images) == 50
    assert result.evaluations == 51
    assert (noisy_images - image).std() == pytest.approx(0.1, rel=0.03)
    original_features = backbone(image)[0]
    noisy_features = backbone(noisy_images)
    gradients = torch.autograd.grad(head(noisy_features)[:, 1].sum(), noisy_features)[0]
    mean_square = (gradients**2).mean(0)
    alpha = mean_square / (2 * mean_square + original_features.sum((1, 2), True) * (gradients**3).mean(0))
    expected = ((alpha * gradients.mean(0).relu()).sum((1, 2), True) * original_features).sum(0).relu()
    torch.testing.assert_close(result.values[0, 0], expected)


def test_eigencam_finds_stronger_of_two_orthogonal_patterns():
    image = torch.zeros(1, 3, 2, 2)
    image[0, :2] = torch.tensor([[[1, 0.5], [0, 0]], [[0, 0], [0.3, 0.4]]])
    result = compute_cam(make_analytic_model(), image, "eigencam", target=[0, 1])
    torch.testing.assert_close(result.values[0], image[0, [0, 0]])


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_eigencam_of_signed_features_follows_predicted_class(sign):
    model = nn.Sequential(nn.Conv2d(3, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[0].weight.data = torch.eye(1, 3).view(1, 3, 1, 1)
    model[0].bias.data = torch.tensor([-0.7])
    model[3].weight.data = torch.tensor([[sign], [-sign]])
    model[3].bias.data = torch.tensor([9.0, 0])
    image = torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(compute_cam(model, image, "eigencam", target=1).values[0, 0], sign * (image[0, 0] - 0.7))


def make_token_reshaper(prefix_count, row_count, column_count):
    return lambda tokens: to_channels_first(tokens[:, prefix_count:].unflatten(1, (row_count, column_count)))


def to_channels_first(features):
    return features.permute(0, 3, 1, 2)


def make_timm_vit(**options):
    return timm.models.VisionTransformer((32, 48), 8, num_classes=4, embed_dim=16, depth=2, num_heads=2, **options)


def make_torchvision_vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 16, num_classes=4)
    nn.init.normal_(model.heads.head.weight)
    return model


def make_timm_swin():
    return timm.models.SwinTransformer((32, 48), 4, embed_dim=8, depths=(1, 1), num_heads=(1, 2), window_size=2)


def make_torchvision_swin():
    return torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [2, 2])


ARCHITECTURES = {
    "cnn": (lambda: TwoBlockCNN(1, 20, 256, 4), (1, 20, 256), "5", None),
    "timm-resnet": (lambda: timm.create_model("test_resnet"), (3, 64, 96), "layer4", None),
    "torchvision-resnet": (torchvision.models.resnet18, (3, 64, 96), "layer4", None),
    "convnext": (lambda: timm.create_model("test_convnext"), (3, 64, 96), "stages", None),
    "timm-vit": (make_timm_vit, (3, 32, 48), "blocks.1.norm1", make_token_reshaper(1, 4, 6)),
    "registers": (
        lambda: make_timm_vit(reg_tokens=4, qk_norm=True),
        (3, 32, 48),
        "blocks.1.norm1",
        make_token_reshaper(5, 4, 6),
    ),
    "torchvision-vit": (
        make_torchvision_vit,
        (3, 32, 32),
        "encoder.layers.encoder_layer_1.ln_1",
        make_token_reshaper(1, 4, 4),
    ),
    "timm-swin": (make_timm_swin, (3, 32, 48), "norm", to_channels_first),
    "torchvision-swin": (make_torchvision_swin, (3, 32, 48), "norm", to_channels_first),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gradcam_finds_layer_and_matches_torchcam(architecture):
    make_model, shape, layer, reshape = ARCHITECTURES[architecture]
    model = make_model().eval()
    image = torch.rand(1, *shape)
    with torchcam.methods.GradCAM(model, layer, reshape_transform=reshape) as extractor:
        logits = model(image)
        coarse_maps = [extractor(target, logits, normalized=False, retain_graph=True)[0] for target in range(4)]
    expected = functional.interpolate(torch.stack(coarse_maps), shape[1:], mode="bilinear")[:, 0]
    assert expected.any()
    for options in ({}, {"layer": layer}):
        assert_close_to_peak(compute_cam(model, image, target=[0, 1, 2, 3], **options).values[0], expected, 1e-3)
    noiseless = compute_cam(model, image, "smooth-gradcam-pp", noise=0, samples=2).values
    assert_close_to_peak(compute_cam(model, image, "gradcam-pp").values, noiseless, 1e-2)


def test_gradcam_reads_named_layer_before_in_place_relu():
    model = TwoBlockCNN(3, 8, 8, 4)
    image = torch.rand(1, 3, 8, 8)
    features = model[0](image)
    gradient = torch.autograd.grad(nn.Sequential(*list(model)[1:])(features)[0, 1], features)[0]
    expected = (gradient.mean((2, 3), True) * features).sum(1).relu()
    model[1].inplace = True
    assert expected.any()
    torch.testing.assert_close(compute_cam(model, image, layer=0, target=1).values[0], expected)


@pytest.mark.parametrize(
    ("make_model", "layer", "message"),
    [
        (lambda: lambda x: x.sum((2, 3)), None, "not a function"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 48, 2)), None, "needs a spatial feature map"),
        (lambda: nn.Sequential(nn.Conv2d(3, 2, (32, 48)), nn.Flatten()), None, "needs a spatial feature map"),
        (make_timm_vit, "blocks.1.nrom1", "Did you mean blocks.1.norm1"),
        (make_timm_vit, "head", "gives no spatial feature map"),
        (make_timm_vit, "blocks.1", "do not depend on the patch tokens"),
    ],
)
def test_cam_check_rejects_unsupported_model_or_layer(make_model, layer, message):
    explainer = create_explainer({"name": "smooth-gradcam-pp", "layer": layer})
    with open_query(make_model(), torch.rand(3, 32, 48), "softmax") as query:
        with pytest.raises(ShapevalError, match=message):
            explainer.check(query)
        assert query.predictor.evaluation_count <= 1


@pytest.mark.parametrize("class_name", ["LayerCAM", "ScoreCAM"])
def test_layercam_and_scorecam_match_torchcam(class_name):
    model = timm.create_model("resnet10t", num_classes=5, channels=(8, 8, 16, 16)).eval()
    model.layer4[0].bn2.bias.data[:3] = -100  # Three constant channels.
    model.fc.weight.data *= 100
    mean, std = torch.tensor([[0.2, 0.5, 0.6], [0.3, 0.2, 0.1]])
    images = torch.rand(2, 3, 96, 96)
    classifier = shapeval.Classifier(model, mean.tolist(), std.tolist())
    result = shapeval.explain(classifier, images, class_name.lower(), target=[1, 3], progress=False)
    inputs = (images - mean.view(3, 1, 1)) / std.view(3, 1, 1)
    with getattr(torchcam.methods, class_name)(model, "layer4", input_shape=(3, 96, 96)) as method:
        expected = torch.stack([method(target, model(inputs), normalized=False)[0] for target in (1, 3)], dim=1)
    assert_close_to_peak(result.values, functional.interpolate(expected, 96, mode="bilinear"), 1e-4)
    assert result.evaluations <= 2 * (1 + 14)
