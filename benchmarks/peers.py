"""The peers, called as their own guides show, on the plain PyTorch model. Each returns one result per image."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any

import numpy as np
import torch
from harness import Inputs
from torch import Tensor
from torch.nn.functional import interpolate

from shapeval.explainers.hsic import compute_dependence
from shapeval.explainers.superpixels import segment_image
from shapeval.images import load_sample

GREY = 0.5


def _to_arrays(images: Tensor) -> np.ndarray:
    return images.permute(0, 2, 3, 1).contiguous().numpy()


def _wrap_for_arrays(inputs: Inputs, max_value: float = 1) -> Callable[[np.ndarray], np.ndarray]:
    def predict_arrays(arrays: np.ndarray) -> np.ndarray:
        images = torch.from_numpy(arrays).to(inputs.device).permute(0, 3, 1, 2)
        return inputs.predict(images if max_value == 1 else images / max_value).cpu().numpy()

    return predict_arrays


_EXPLAINERS: dict[Any, Any] = {}


def run_shap_partition(inputs: Inputs, max_evals: int, batch_size: int, inpaint: bool = False) -> np.ndarray:
    import shap

    arrays = _to_arrays((inputs.images * 255).round() if inpaint else inputs.images)  # shap inpaints in [0, 255].
    key = inputs.classifier, inpaint
    if key not in _EXPLAINERS:  # Building the tree is set-up, like our backends.
        fill = "inpaint_telea" if inpaint else np.full(arrays.shape[1:], GREY, np.float32)
        model = _wrap_for_arrays(inputs, 255 if inpaint else 1)
        _EXPLAINERS[key] = shap.PartitionExplainer(model, shap.maskers.Image(fill, arrays.shape[1:]))
    top_class = shap.Explanation.argsort.flip[:1]
    result = _EXPLAINERS[key](arrays, max_evals=max_evals, batch_size=batch_size, outputs=top_class, silent=True)
    return result.values.sum((3, 4))


def run_lime(inputs: Inputs, sample_count: int, batch_size: int) -> list[np.ndarray]:
    """Run on our superpixels, so that the maps can be compared. They are faster to compute than lime's own."""
    from lime.lime_image import LimeImageExplainer

    maps = []
    for array in _to_arrays(inputs.images):
        result = LimeImageExplainer(random_state=0).explain_instance(
            array,
            _wrap_for_arrays(inputs),
            hide_color=GREY,
            top_labels=1,
            num_samples=sample_count,
            batch_size=batch_size,
            segmentation_fn=lambda image: segment_image(torch.from_numpy(image).permute(2, 0, 1), 50).numpy(),
        )
        weights = [weight for _, weight in sorted(result.local_exp[result.top_labels[0]])]
        maps.append(np.array(weights)[result.segments])
    return maps


def run_captum_occlusion(inputs: Inputs, stride: int, batch_size: int) -> Tensor:
    from captum.attr import Occlusion

    options = {"baselines": GREY, "perturbations_per_eval": batch_size}
    window = (3, 2 * stride, 2 * stride)
    maps = [
        Occlusion(inputs.predict).attribute(image[None], window, (3, stride, stride), target=target, **options)[0, 0]
        for image, target in zip(inputs.images.to(inputs.device), inputs.targets.tolist(), strict=True)
    ]
    return torch.stack(maps).cpu()


def run_cpda_loop(inputs: Inputs, window_count: int, batch_size: int, patch: int = 20, stride: int = 5) -> Tensor:
    """Crop, resize and classify the first ``window_count`` windows."""
    side = inputs.images.shape[-1]
    corners = list(product([*range(0, side - patch, stride), side - patch], repeat=2))[:window_count]
    totals = torch.zeros(len(inputs.paths), side, side)
    counts = torch.zeros_like(totals)
    for index, path in enumerate(inputs.paths):
        original = load_sample("", path, inputs.classifier.preprocessing).original.to(inputs.device)[None] / 255
        zoom = original.shape[-1] / side
        for start in range(0, len(corners), batch_size):
            batch = corners[start : start + batch_size]
            crops = [original[..., round(top * zoom) :, round(left * zoom) :] for top, left in batch]
            size = round(patch * zoom)
            windows = torch.cat([interpolate(crop[..., :size, :size], side, mode="bicubic") for crop in crops])
            scores = inputs.predict(windows.clamp(0, 1))[:, inputs.targets[index]].tolist()
            for (top, left), score in zip(batch, scores, strict=True):
                totals[index, top : top + patch, left : left + patch] += score
                counts[index, top : top + patch, left : left + patch] += 1
    return totals / counts.clamp(min=1)


def run_quantus_curves(inputs: Inputs, maps: Tensor, steps: int, batch_size: int, **options: Any) -> np.ndarray:
    """Return the area under the insertion curve minus that under the deletion curve. Quantus batches over images."""
    from quantus import PixelFlipping

    maps = maps - maps.mean()  # Quantus rejects maps without a positive value.
    options = options or {"perturb_baseline": GREY}
    metric = PixelFlipping(inputs.images[0].numel() // steps, normalise=False, disable_warnings=True, **options)
    arrays = inputs.classifier.network.eval(), inputs.images.numpy(), inputs.targets.numpy()
    deletion, reversed_insertion = (
        np.array(
            metric(*arrays, (sign * maps).numpy(), channel_first=True, device=inputs.device, batch_size=batch_size)
        )
        for sign in (1, -1)
    )
    return (reversed_insertion - deletion).mean(1)


def _map_batches(inputs: Inputs, batch_size: int, compute: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    batches = zip(inputs.images.split(batch_size), inputs.targets.split(batch_size), strict=True)
    return torch.cat(
        [compute(images.to(inputs.device), targets.to(inputs.device)).detach().cpu() for images, targets in batches]
    )


def run_captum_integrated_gradients(inputs: Inputs, steps: int, batch_size: int) -> Tensor:
    from captum.attr import IntegratedGradients

    method = IntegratedGradients(inputs.classifier.network)
    mean = torch.tensor(inputs.classifier.preprocessing.mean, device=inputs.device).view(1, -1, 1, 1)

    def compute(images: Tensor, targets: Tensor) -> Tensor:
        baselines = mean.expand_as(images)
        return method.attribute(images, baselines, targets, n_steps=steps, internal_batch_size=batch_size).sum(1)

    return _map_batches(inputs, max(1, batch_size // steps), compute)


def run_captum_smoothgrad(inputs: Inputs, sample_count: int, batch_size: int) -> Tensor:
    from captum.attr import NoiseTunnel, Saliency

    method = NoiseTunnel(Saliency(inputs.classifier.network))
    options = {"nt_samples": sample_count, "nt_samples_batch_size": min(batch_size, sample_count), "stdevs": 0.15}
    return _map_batches(
        inputs,
        max(1, batch_size // sample_count),
        lambda images, targets: method.attribute(images, target=targets, abs=False, **options).sum(1),
    )


def run_captum_gradcam(inputs: Inputs, budget: int, batch_size: int) -> Tensor:
    from captum.attr import LayerGradCam

    network = inputs.classifier.network
    method = LayerGradCam(network, network.get_submodule("model.layer4"))

    def compute(images: Tensor, targets: Tensor) -> Tensor:
        return interpolate(method.attribute(images, targets, relu_attributions=True), images.shape[2:], mode="bilinear")

    return _map_batches(inputs, batch_size, compute)


def run_torchcam(inputs: Inputs, budget: int, batch_size: int, class_name: str = "GradCAM") -> Tensor:
    from torchcam import methods

    network = inputs.classifier.network
    options = {"num_samples": budget, "std": 0.1} if class_name == "SmoothGradCAMpp" else {}
    with getattr(methods, class_name)(network, "model.layer4", **options) as method:

        def compute(images: Tensor, targets: Tensor) -> Tensor:
            coarse_maps = method(targets.tolist(), network(images))[0]
            return interpolate(coarse_maps[:, None], images.shape[2:], mode="bilinear")

        return _map_batches(inputs, batch_size, compute)


def create_backgrounds(inputs: Inputs, count: int) -> Tensor:
    """Return smooth random images."""
    coarse = torch.rand(count, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return interpolate(coarse, inputs.images.shape[2:], mode="bilinear")


def run_shap_gradient(inputs: Inputs, sample_count: int, batch_size: int) -> np.ndarray:
    import shap

    key = inputs.classifier, "gradient", batch_size
    if key not in _EXPLAINERS:
        backgrounds = create_backgrounds(inputs, 4).to(inputs.device)
        _EXPLAINERS[key] = shap.GradientExplainer(inputs.classifier.network, backgrounds, batch_size=batch_size)
    return _compute_shap_values(_EXPLAINERS[key], inputs, nsamples=sample_count)


def run_shap_deep(inputs: Inputs, background_count: int, batch_size: int) -> np.ndarray:
    import shap

    key = inputs.classifier, "deep"
    if key not in _EXPLAINERS:
        for layer in inputs.classifier.network.modules():
            if isinstance(layer, torch.nn.ReLU):
                layer.inplace = False  # shap's hooks raise otherwise.
        backgrounds = create_backgrounds(inputs, background_count).to(inputs.device)
        _EXPLAINERS[key] = shap.DeepExplainer(inputs.classifier.network, backgrounds)
    return _compute_shap_values(_EXPLAINERS[key], inputs, check_additivity=False)


def _compute_shap_values(explainer: Any, inputs: Inputs, **options: Any) -> np.ndarray:
    batches = inputs.images.to(inputs.device).split(4)
    values = [explainer.shap_values(images, ranked_outputs=1, **options)[0] for images in batches]
    return np.concatenate(values).reshape(inputs.images.shape).sum(1)


def run_torchcam_scorecam(inputs: Inputs, budget: int, batch_size: int) -> Tensor:
    """torchcam masks the model's own input, so it gets the normalised images and the model without normalisation."""
    from torchcam.methods import ScoreCAM

    network = inputs.classifier.network
    with ScoreCAM(network.model, "layer4", batch_size) as method, torch.no_grad():

        def compute(images: Tensor, targets: Tensor) -> Tensor:
            coarse_maps = method(targets.tolist(), network.model(network.normalize(images)))[0]
            return interpolate(coarse_maps[:, None], images.shape[2:], mode="bilinear")

        return _map_batches(inputs, 1, compute)


def _score_masks(inputs: Inputs, masks: Tensor, batch_size: int) -> Tensor:
    """Return ``(images, masks)``, the targets' probabilities with each image blended with grey."""
    return torch.stack(
        [
            torch.cat([inputs.predict(GREY + batch * (image - GREY))[:, target] for batch in masks.split(batch_size)])
            for image, target in zip(inputs.images.to(inputs.device), inputs.targets, strict=True)
        ]
    )


def run_rise_loop(inputs: Inputs, mask_count: int, batch_size: int) -> Tensor:
    """Build the masks once for all images, as the paper's code does."""
    side = inputs.images.shape[-1]
    cell_size = -(-side // 7)
    enlarged = interpolate(torch.randint(2, (mask_count, 1, 7, 7)).float(), 8 * cell_size, mode="bilinear")
    shifts = torch.randint(cell_size, (mask_count, 2)).tolist()
    crops = [mask[:, top : top + side, left : left + side] for mask, (top, left) in zip(enlarged, shifts, strict=True)]
    masks = torch.stack(crops).to(inputs.device)
    scores = _score_masks(inputs, masks, batch_size)
    return (scores @ masks.flatten(1) / masks.flatten(1).sum(0)).cpu()


def run_hsic_loop(inputs: Inputs, mask_count: int, batch_size: int) -> Tensor:
    cells = (torch.quasirandom.SobolEngine(64, scramble=True).draw(mask_count) >= 0.5).float()
    masks = interpolate(cells.view(-1, 1, 8, 8).to(inputs.device), inputs.images.shape[2:])
    values = [compute_dependence(cells, scores) for scores in _score_masks(inputs, masks, batch_size).cpu().double()]
    return interpolate(torch.stack(values).view(-1, 1, 8, 8), inputs.images.shape[2:], mode="bilinear")


def run_attention_hooks(inputs: Inputs, budget: int, batch_size: int, use_gradients: bool) -> Tensor:
    """Rollout or Chefer's method on a timm ViT, by hooks on unfused attention and products of whole matrices."""
    key = inputs.classifier, "unfused"
    if key not in _EXPLAINERS:
        _EXPLAINERS[key] = copy.deepcopy(inputs.classifier.network)
    network = _EXPLAINERS[key]
    attentions: list[Tensor] = []

    def compute(images: Tensor, targets: Tensor) -> Tensor:
        attentions.clear()
        with torch.set_grad_enabled(use_gradients):
            logits = network(images)
        matrices = attentions
        if use_gradients:
            gradients = torch.autograd.grad(logits.gather(1, targets[:, None]).sum(), attentions)
            matrices = [(weights.detach() * part).relu() for weights, part in zip(attentions, gradients, strict=True)]
        relevance = torch.eye(attentions[0].shape[-1], device=images.device)
        for matrix in matrices:
            relevance = relevance + matrix.mean(1) @ relevance
        return interpolate(relevance[:, 0, 1:].view(-1, 1, 14, 14), images.shape[2:], mode="bilinear")

    with ExitStack() as hooks:
        for block in network.model.blocks:
            block.attn.fused_attn = False
            hooks.enter_context(block.attn.attn_drop.register_forward_hook(lambda *call: attentions.append(call[2])))
        return _map_batches(inputs, batch_size, compute)


def run_captum_saliency(inputs: Inputs, budget: int, batch_size: int) -> Tensor:
    from captum.attr import Saliency

    network = inputs.classifier.network
    method = Saliency(network.model)
    return _map_batches(
        inputs, batch_size, lambda images, targets: method.attribute(network.normalize(images), targets).sum(1)
    )
