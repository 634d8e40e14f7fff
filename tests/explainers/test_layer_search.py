"""A CAM's layer is chosen by its behaviour. The models detect a red square at a known position."""

import pytest
import timm
import torch
from query_helpers import explain_scores
from torch import nn

from shapeval import Classifier, ShapevalError
from shapeval.explainers.layer_search import find_feature_layer

IMAGE = torch.zeros(1, 3, 32, 32)
IMAGE[:, 0, 4:12, 20:28] = 1
IMAGE[:, 2, 20:28, 4:12] = 1


def create_detector(channel):
    """Return a layer whose cells are the mean of one channel over 4 x 4 pixels."""
    convolution = nn.Conv2d(3, 4, 4, 4, bias=False)
    convolution.weight.data.zero_()[:, channel] = 1 / 16
    return convolution


class Apply(nn.Module):
    """Call ``function`` on the input and the given layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs):
        return self.function(inputs, *self.layers)


def pool_scores(features):
    return features.flatten(1).mean(1, keepdim=True)


def create_pipeline(*functions):
    return nn.Sequential(create_detector(0), *map(Apply, functions), Apply(pool_scores))


def create_gated_model():
    gate = nn.Sequential(create_detector(2), nn.Sigmoid())
    return Apply(lambda x, body, gate: pool_scores(body(x) * gate(0.1 * x)), create_detector(0), gate)


MODELS = {
    "transposed": lambda: create_pipeline(lambda x: x.mT),
    "flipped": lambda: create_pipeline(lambda x: x.flip(3)),
    "reshaped": lambda: create_pipeline(lambda x: x.reshape(len(x), 16, 4, 4)),
    "channels-last": lambda: create_pipeline(lambda x: x.permute(0, 2, 3, 1)),
    "sequence-first": lambda: nn.Sequential(
        create_detector(0), Apply(lambda x: x.flatten(2).permute(2, 0, 1)), Apply(lambda x: x.mean(0))
    ),
    "gate": create_gated_model,
    "minor-branch": lambda: Apply(
        lambda x, red, blue: pool_scores(red(x) + 0.01 * blue(x)), create_detector(0), create_detector(2)
    ),
    "unused-head": lambda: Apply(
        lambda x, red, blue: (pool_scores(red(x)), blue(x))[0], create_detector(0), create_detector(2)
    ),
    "second-call": lambda: Apply(
        lambda x, red: pool_scores(red(x)) + pool_scores(red(IMAGE.flip(2))), create_detector(0)
    ),
    "flip-ensemble": lambda: Apply(
        lambda x, red: pool_scores(red(x)) + 0.1 * pool_scores(red(x.flip(3))), create_detector(0)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradcam_peaks_on_evidence(name):
    values = explain_scores(MODELS[name](), IMAGE, "gradcam", target=0).values[0, 0]
    row, column = divmod(int(values.argmax()), 32)
    assert 4 <= row < 12
    assert 20 <= column < 28


def test_equal_branches_need_layer_option():
    model = Apply(lambda x, red, blue: pool_scores(red(x) + blue(x)), create_detector(0), create_detector(2))
    with pytest.raises(ShapevalError, match="option `layer`"):
        explain_scores(model, IMAGE, "gradcam")
    assert explain_scores(model, IMAGE, "gradcam", layer="layers.1").values[0, 0, 24, 8] > 0


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [("transposed", "1", "do not follow the image's positions"), ("unused-head", "layers.1", "do not depend on")],
)
def test_named_layer_is_verified(name, layer, message):
    with pytest.raises(ShapevalError, match=message):
        explain_scores(MODELS[name](), IMAGE, "gradcam", layer=layer)


def test_transformer_without_conventional_names_skips_patch_embedding():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16), 3, enable_nested_tensor=False)

    def classify(images, embed, encoder, head):
        tokens = embed(images).flatten(2).permute(2, 0, 1)
        return head(encoder(torch.cat([torch.ones_like(tokens[:1]), tokens]))[0])

    model = Apply(classify, nn.Conv2d(3, 16, 8, 8), encoder, nn.Linear(16, 3)).eval()
    layer = find_feature_layer(Classifier(model, 0, 1).network, IMAGE[0], None)
    assert (layer.name, layer.layout.grid, layer.layout.prefix_token_count) == ("layers.1.layers.1", (4, 4), 1)
    assert not layer.is_conventional


@pytest.mark.parametrize(
    ("name", "expected_layer", "grid"),
    [
        ("pit_ti_224", "transformers.2.blocks.3.norm1", (7, 7)),
        ("coat_lite_tiny", "serial_blocks4.1.norm1", (7, 7)),
        ("mambaout_femto", "stages", (7, 7)),
        ("xcit_nano_12_p16_224", "blocks.11", (14, 14)),
    ],
)
def test_timm_families_get_their_last_feature_map(name, expected_layer, grid):
    torch.manual_seed(0)
    network = Classifier(timm.create_model(name, num_classes=3).eval(), 0.5, 0.25).network
    layer = find_feature_layer(network, torch.rand(3, 224, 224), None)
    assert (layer.name, layer.layout.grid) == (expected_layer, grid)
