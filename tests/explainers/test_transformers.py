"""rollout, chefer and libra, against a transformer whose formulas are written out, and on the libraries' ViTs."""

from functools import partial

import pytest
import timm
import torch
import torchvision
from assertions import assert_close_to_peak
from query_helpers import compute_channel_means, create_explainer, draw_uniform, open_query
from torch import nn
from torch.nn import functional

import shapeval
from shapeval.errors import ShapevalError
from shapeval.explainers.attention import get_token_layout

METHODS = ["rollout", "chefer", "libra"]
IMAGES = draw_uniform(3, 3, 32, 32)
WIDTH = 16
VIT_OPTIONS = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": 2, "num_classes": 3}


def randomise_parameters(model):
    """Libraries start biases at 0, and some heads too."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def create_timm_vit(name="vit_tiny_patch16_224", **options):
    torch.manual_seed(0)
    return randomise_parameters(timm.create_model(name, **VIT_OPTIONS | options))


def create_torchvision_vit():
    torch.manual_seed(0)
    return randomise_parameters(torchvision.models.VisionTransformer(32, 8, 2, 2, WIDTH, 4 * WIDTH, num_classes=3))


def create_hugging_face_vit(family, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(image_size=32, patch_size=8, num_labels=3, **sizes, **options)
    return randomise_parameters(getattr(transformers, f"{family}ForImageClassification")(config))


def compute_maps(model, method, images=IMAGES, **options):
    return shapeval.explain(shapeval.Classifier(model, 0, 1), images, method, progress=False, **options)


def enlarge_patches(values, prefix_count=1):
    return functional.interpolate(values[prefix_count:].view(1, 1, 4, 4), 32, mode="bilinear")[0, 0]


def run_by_hand(model, image, is_balanced=False):
    """Return a timm ViT's logits, attention weights, block inputs, and pairs of a layer's output and its bias."""
    hold = torch.Tensor.detach if is_balanced else lambda tensor: tensor
    attentions, inputs, biased = [], [], []

    def add_bias(values, layer):
        biased.append((values + layer.bias, layer.bias))
        return biased[-1][0]

    def normalize(values, layer):
        centred = values - values.mean(-1, keepdim=True)
        return add_bias(
            centred / hold((centred.square().mean(-1, keepdim=True) + layer.eps).sqrt()) * layer.weight, layer
        )

    def project(values, layer):
        return add_bias(values @ layer.weight.T, layer)

    tokens = torch.cat([model.cls_token[0], model.patch_embed(image[None])[0]]) + model.pos_embed[0]
    for block in model.blocks:
        inputs.append(tokens)
        query, key, value = (
            project(normalize(tokens, block.norm1), block.attn.qkv).view(17, 3, 2, 8).permute(1, 2, 0, 3)
        )
        attentions.append((query @ key.mT / 8**0.5).softmax(-1))
        tokens = tokens + project((hold(attentions[-1]) @ value).transpose(0, 1).flatten(1), block.attn.proj)
        hidden = project(normalize(tokens, block.norm2), block.mlp.fc1)
        tokens = tokens + project(hidden * hold(torch.special.ndtr(hidden)), block.mlp.fc2)
    logits = model.head(normalize(tokens, model.norm)[0])
    torch.testing.assert_close(logits, model(image[None])[0])
    return logits, attentions, inputs, biased


def compute_expected_values(model, method, target):
    logits, attentions, inputs, biased = run_by_hand(model, IMAGES[0], method == "libra")
    logit = logits[target]
    if method == "libra":
        input_terms, bias_terms = (
            [(torch.autograd.grad(logit, output, retain_graph=True)[0] * factor).sum(1) for output, factor in pairs]
            for pairs in (zip(inputs, inputs, strict=True), biased)
        )
        torch.testing.assert_close(input_terms[0].sum() + sum(bias_terms).sum() + model.head.bias[target], logit)
        return sum(input_terms + bias_terms)
    relevance = torch.eye(17)
    for weights, gradient in zip(attentions, torch.autograd.grad(logit, attentions), strict=True):
        if method == "rollout":
            relevance = (weights.mean(0) + torch.eye(17)) / 2 @ relevance
        else:
            relevance = relevance + (weights * gradient).relu().mean(0) @ relevance
    return relevance[0]


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_method_matches_written_out_formula(method, is_fused):
    model = create_timm_vit()
    for block in model.blocks:
        block.attn.fused_attn = is_fused
    result = compute_maps(model, method, IMAGES[:1], target=[2, 0])
    expected = torch.stack([enlarge_patches(compute_expected_values(model, method, target)) for target in (2, 0)])
    assert_close_to_peak(result.values[0], expected.detach(), 1e-4)
    assert result.evaluations == 1


@pytest.mark.parametrize("method", METHODS)
def test_torchvision_vit_matches_timm_vit_with_same_weights(method):
    model, twin = create_torchvision_vit(), create_timm_vit()
    tensors = list(model.state_dict().values())
    order = [0, 3, 1, 2, *range(4, len(tensors))]  # Only the position embedding is declared elsewhere.
    twin.load_state_dict({name: tensors[index] for name, index in zip(twin.state_dict(), order, strict=True)})
    assert_close_to_peak(compute_maps(model, method).values, compute_maps(twin, method).values, 1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_hugging_face_attention_implementations_agree(method):
    eager, fused = (create_hugging_face_vit("ViT", attn_implementation=name) for name in ("eager", "sdpa"))
    assert_close_to_peak(compute_maps(fused, method).values, compute_maps(eager, method).values, 1e-4)


def test_rollout_matches_hugging_face_attention_outputs():
    model = create_hugging_face_vit("ViT", attn_implementation="eager")
    first, second = (
        (weights[0].mean(0) + torch.eye(17)) / 2 for weights in model(IMAGES[:1], output_attentions=True).attentions
    )
    assert_close_to_peak(
        compute_maps(model, "rollout").values[0, 0], enlarge_patches((second @ first)[0]).detach(), 1e-4
    )


VARIANTS = {
    "registers": (lambda: create_timm_vit(reg_tokens=4), 5, [0]),
    "distilled": (lambda: create_timm_vit("deit_tiny_distilled_patch16_224"), 2, [0, 1]),
    "mean-pooled": (lambda: create_timm_vit(class_token=False, global_pool="avg"), 0, range(16)),
    "unread-class-token": (lambda: create_timm_vit(global_pool="avg"), 1, range(1, 17)),
    "swiglu": (lambda: create_timm_vit(mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU, init_values=1.0), 1, [0]),
    "clip": (lambda: create_timm_vit(pre_norm=True, act_layer="quick_gelu", qk_norm=True), 1, [0]),
    "in-place-relu": (lambda: create_timm_vit(act_layer=partial(nn.ReLU, inplace=True)), 1, [0]),
    "rms-norm": (lambda: create_timm_vit(norm_layer="rmsnorm"), 1, [0]),
    "dinov2": (lambda: create_hugging_face_vit("Dinov2"), 1, [0]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_has_its_prefix_tokens_and_complete_libra_terms(variant):
    create_model, prefix_count, read_tokens = VARIANTS[variant]
    model = create_model()
    with open_query(model, IMAGES[0]) as query:
        tokens = get_token_layout(query.predictor)
    assert (tokens.layout.grid, tokens.layout.prefix_token_count) == ((4, 4), prefix_count)
    assert tokens.readout.nonzero()[:, 0].tolist() == list(read_tokens)
    result = compute_maps(model, "libra", output="logit")  # It raises unless the terms sum to the logit.
    logits = model(IMAGES)
    torch.testing.assert_close(result.scores[:, 0], getattr(logits, "logits", logits).amax(1).detach())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", METHODS)
def test_map_does_not_depend_on_batch(method, device):
    model = create_timm_vit()
    expected = compute_maps(model, method, batch_size=1).values
    assert_close_to_peak(compute_maps(model.to(device), method, IMAGES.flip(0)).values.flip(0), expected, 1e-4)


def test_libra_rejects_operation_that_it_cannot_balance():
    model = create_timm_vit(act_layer=nn.Softplus)
    with pytest.raises(ShapevalError, match="cannot balance"):
        compute_maps(model, "libra")


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: timm.create_model("resnet10t", num_classes=3), "has no attention"),
        (lambda: create_timm_vit(global_pool="map"), "pools by attention"),
        (
            lambda: timm.models.SwinTransformer(32, 2, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4),
            "within windows",
        ),
        (lambda: compute_channel_means, "hides its layers"),
    ],
)
def test_other_model_is_rejected(create_model, message):
    with pytest.raises(ShapevalError, match=message):
        compute_maps(create_model(), "chefer")


def test_samples_with_unequal_target_counts_are_batched():
    model = create_timm_vit()
    model.head.bias.data -= model(IMAGES).detach().mean(0)
    classifier = shapeval.Classifier(model, 0, 1, head="multilabel")
    result = shapeval.explain(classifier, IMAGES, "libra", target="positive", progress=False)
    assert len(set(result.target_counts)) > 1
    for index, count in enumerate(result.target_counts):
        alone = shapeval.explain(classifier, IMAGES[index, None], "libra", target="positive", progress=False)
        assert_close_to_peak(result.values[index, :count], alone.values[0], 1e-4)
    assert result.evaluations == 2 * len(IMAGES)


@pytest.mark.parametrize("method", METHODS)
def test_method_does_not_read_reference(method):
    with open_query(create_timm_vit(), IMAGES[0]) as query:
        query.reference = None
        assert create_explainer(method).attribute(query).std() > 0
