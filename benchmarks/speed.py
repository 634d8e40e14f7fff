"""Time shapeval at its default settings beside its peers, and print Markdown. It needs the `bench` extra.

A ratio is the peer's median time over ours, with the range of the paired repeats. The peer runs at its best batch
size. The correlation is the median between the two results; methods that sample differ by their random draws.
"""

import argparse
import os
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

os.environ["TQDM_DISABLE"] = "1"  # lime has no option to hide its progress bar.

import peers
import processes
import torch
from harness import COLUMNS, DEFAULT_IMAGE_DIRECTORY, Comparison, Inputs, Settings, print_header, run_comparison
from host_time import measure_host_time
from torch import Tensor

import shapeval
from shapeval.perturbations.road import Road

Row = Callable[[Settings], None]
CPU_BATCH_SIZES = (2, 4, 8)
GPU_BATCH_SIZES = (50, 128, 256)
TRANSFORMER_METHODS = ("rollout", "chefer", "libra")
TRANSFORMER_NAME = "vit_tiny_patch16_224"
MOBILE_NAME = "mobilenetv2_100"


def run_method(
    method: str, budget_option: str | None, inputs: Inputs, budget: int, **options: Any
) -> shapeval.Explanation:
    if budget_option is not None:
        options[budget_option] = budget
    if method in ("gradient-shap", "deep-shap"):
        options["background"] = peers.create_backgrounds(inputs, budget if method == "deep-shap" else 4)
    images = inputs.paths if method == "cpda" else inputs.images
    return shapeval.explain(inputs.classifier, images, method, progress=False, **options)


def run_occlusion(inputs: Inputs, stride: int) -> shapeval.Explanation:
    return run_method("occlusion", "stride", inputs, stride, patch=2 * stride, perturbation="grey")


def create_smooth_maps(inputs: Inputs) -> Tensor:
    return peers.create_backgrounds(inputs, len(inputs.images))[:, :1].contiguous()


def run_curves(inputs: Inputs, steps: int) -> list[Tensor]:
    """Return one row with the score of each image."""
    metric = shapeval.MapMetric({"name": "relevance_gain", "fill": "grey", "steps": steps}, inputs.classifier)
    batches = zip(
        *(tensor.split(1) for tensor in (create_smooth_maps(inputs), inputs.images, inputs.targets)), strict=True
    )
    return [torch.stack([metric(*batch)["relevance_gain@grey"] for batch in batches])]


def run_peer_curves(inputs: Inputs, steps: int, batch_size: int) -> list[Any]:
    return [peers.run_quantus_curves(inputs, create_smooth_maps(inputs), steps, batch_size)]


def create_removal_masks(inputs: Inputs, steps: int) -> Tensor:
    """Return the masks of a deletion curve: half for a smooth map, and half for noise."""
    smooth_map = create_smooth_maps(inputs)[0, 0]
    maps = torch.stack([smooth_map, torch.rand(smooth_map.shape, generator=torch.Generator().manual_seed(0))])
    thresholds = maps.flatten(1).quantile(torch.arange(1, steps) / steps, dim=1)
    return (maps > thresholds[:, :, None, None]).flatten(0, 1)


def run_road(inputs: Inputs, steps: int) -> Tensor:
    masks = create_removal_masks(inputs, steps)
    return torch.cat([Road(noise=0)(inputs.images[0], batch) for batch in masks.split(8)])


def run_quantus_road(inputs: Inputs, steps: int, batch_size: int) -> list[Any]:
    from quantus import noisy_linear_imputation

    masks = create_removal_masks(inputs, steps).flatten(1)
    return [noisy_linear_imputation(inputs.images[0].numpy(), mask.nonzero()[:, 0].numpy(), noise=0) for mask in masks]


def define_comparisons(model_name: str, batch_sizes: tuple[int, ...]) -> dict[str, Comparison]:
    """Return the comparisons on one image at each method's default budget."""
    rows = {
        "partition": ("Partition SHAP", "shap-grey", "max_evals", "shap", peers.run_shap_partition, 1000),
        "telea": (
            *("Partition SHAP with Telea, 200 evaluations", "shap-telea", "max_evals", "shap"),
            *(partial(peers.run_shap_partition, inpaint=True), 200),
        ),
        "integrated-gradients": (
            *("Integrated gradients", "integrated-gradients", "steps", "captum"),
            *(peers.run_captum_integrated_gradients, 50),
        ),
        "smoothgrad": ("SmoothGrad, 8 samples", "smoothgrad", "samples", "captum", peers.run_captum_smoothgrad, 8),
        "gradient-shap": ("Gradient SHAP, 8 samples", "gradient-shap", "samples", "shap", peers.run_shap_gradient, 8),
        "deep-shap": ("Deep SHAP, 2 backgrounds", "deep-shap", None, "shap", peers.run_shap_deep, 2),
        "gradcam": ("Grad-CAM", "gradcam", None, "torchcam", peers.run_torchcam, 1),
        "gradcam-pp": (
            *("Grad-CAM++", "gradcam-pp", None, "torchcam"),
            *(partial(peers.run_torchcam, class_name="GradCAMpp"), 1),
        ),
        "layercam": ("LayerCAM", "layercam", None, "torchcam", partial(peers.run_torchcam, class_name="LayerCAM"), 1),
        "scorecam": ("Score-CAM", "scorecam", None, "torchcam", peers.run_torchcam_scorecam, 1),
        "captum": ("captum-Saliency", "captum-Saliency", None, "captum", peers.run_captum_saliency, 1),
        "mask-ascent": ("mask-ascent", "mask-ascent", None, "shap's Partition", peers.run_shap_partition, 1000),
        "rollout": ("Rollout", "rollout", None, "hooks", partial(peers.run_attention_hooks, use_gradients=False), 1),
        "chefer": ("Chefer", "chefer", None, "hooks", partial(peers.run_attention_hooks, use_gradients=True), 1),
        "libra": ("libra", "libra", None, "captum's plain gradient", peers.run_captum_saliency, 1),
        "cpda": ("Full CPDA", "cpda", None, "a batched loop", peers.run_cpda_loop, 1764),
    }
    comparisons = {
        name: Comparison(title, model_name, partial(run_method, method, option), peer_name, peer, budget, batch_sizes)
        for name, (title, method, option, peer_name, peer, budget) in rows.items()
    }
    for name, peer in {"rise": peers.run_rise_loop, "hsic": peers.run_hsic_loop}.items():
        run_ours = partial(run_method, name, "max_evals", perturbation="grey")
        comparisons[name] = Comparison(name.upper(), model_name, run_ours, "a batched loop", peer, 1000, batch_sizes)
    for name in TRANSFORMER_METHODS:
        comparisons[name] = replace(comparisons[name], model_name=TRANSFORMER_NAME)
    run_lime = partial(run_method, "lime", "max_evals", perturbation="grey")
    return comparisons | {
        "lime": Comparison("LIME", model_name, run_lime, "lime", peers.run_lime, 1000, batch_sizes),
        "occlusion": Comparison(
            "Occlusion", model_name, run_occlusion, "captum", peers.run_captum_occlusion, 8, batch_sizes
        ),
        "deletion": Comparison(
            "Deletion and insertion", model_name, run_curves, "Quantus", run_peer_curves, 48, batch_sizes
        ),
    }


def create_row(comparison: Comparison, **changes: Any) -> Row:
    comparison = replace(comparison, **changes)
    images = "1 image" if comparison.image_count == 1 else f"{comparison.image_count:,} images"
    title = f"{comparison.title}, {comparison.model_name.removeprefix('torchvision/')}, {images}"
    return partial(run_comparison, replace(comparison, title=title))


def define_cpu_rows() -> dict[str, Row]:
    base = define_comparisons("resnet18", CPU_BATCH_SIZES)
    base["deep-shap"] = replace(
        base["deep-shap"], model_name="torchvision/vgg11", batch_sizes=[4]
    )  # shap raises on a ResNet.
    rows = {
        "cnn": create_row(base["partition"], model_name="cnn", batch_sizes=(20, 50, 250), repeat_count=30),
        "partition": create_row(base["partition"], tuning_budget=48, repeat_count=1),
        "telea": create_row(base["telea"], tuning_budget=24, repeat_count=2),
        "lime": create_row(base["lime"], tuning_budget=48, repeat_count=1),
        "occlusion": create_row(base["occlusion"], tuning_budget=32, repeat_count=1),
        "deletion": create_row(base["deletion"], tuning_budget=3, image_count=8, tuning_image_count=8, repeat_count=1),
        "road": create_row(Comparison("ROAD, 22 masks", "resnet18", run_road, "Quantus", run_quantus_road, 12, [1], 2)),
        "integrated-gradients": create_row(base["integrated-gradients"], tuning_budget=16),
    }
    for name in ("gradcam", "gradcam-pp", "smoothgrad", "gradient-shap", "deep-shap"):
        rows[name] = create_row(base[name], repeat_count=20 if "cam" in name else 5)
        tuning_image_count = 16 if "cam" in name else 2
        rows[f"{name}-100"] = create_row(
            base[name], image_count=100, tuning_image_count=tuning_image_count, repeat_count=1
        )
    for name in ("layercam", "captum", *TRANSFORMER_METHODS):
        rows[name] = create_row(base[name], repeat_count=10)
        rows[f"{name}-32"] = create_row(base[name], image_count=32, tuning_image_count=8, repeat_count=2)
    for name in ("rise", "hsic", "mask-ascent"):
        rows[name] = create_row(base[name], tuning_budget=48, repeat_count=1)
        rows[f"{name}-mobile"] = create_row(base[name], model_name=MOBILE_NAME, tuning_budget=48, repeat_count=2)
    rows["mask-ascent-vit"] = create_row(
        base["mask-ascent"], model_name=TRANSFORMER_NAME, tuning_budget=48, repeat_count=1
    )
    rows["scorecam"] = create_row(base["scorecam"], batch_sizes=[4], repeat_count=1)
    return rows | {
        "first-resnet18": partial(processes.time_first_explain, model_name="resnet18", method="shap"),
        "first-resnet50": partial(processes.time_first_explain, model_name="resnet50", method="shap"),
        "first-cpda": partial(processes.time_first_explain, model_name="resnet18", method="cpda"),
        "evaluate": partial(processes.time_glued_evaluation, model_name="resnet18", image_count=2),
        "host-time": measure_host_time,
        "typo": processes.time_typo_rejection,
    }


def define_gpu_rows() -> dict[str, Row]:
    base = define_comparisons("resnet50", GPU_BATCH_SIZES)
    rows = {}
    for name in ("partition", "lime", "occlusion", "integrated-gradients", "rise", "scorecam", "mask-ascent", "libra"):
        rows[name] = create_row(base[name])
        rows[f"{name}-16"] = create_row(base[name], image_count=16, repeat_count=1)
    peer = {"peer_name": "captum", "run_peer": peers.run_captum_gradcam}
    return rows | {
        "gradcam-1000": create_row(base["gradcam"], **peer, image_count=1000, tuning_image_count=256),
        "cpda": create_row(base["cpda"], model_name="vgg16", batch_sizes=[128]),
        "evaluate-resnet18": partial(processes.time_gpu_evaluation, model_name="resnet18", image_count=1000),
        "evaluate-resnet50": partial(processes.time_gpu_evaluation, model_name="resnet50", image_count=1000),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the default is all rows of the device")
    parser.add_argument("--list", action="store_true", help="list the rows of the device")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--photos", type=Path, default=DEFAULT_IMAGE_DIRECTORY, help="a directory of images")
    parser.add_argument("--repeats", type=int, help="replaces each row's own repeat count")
    parser.add_argument("--weights", type=Path, help="offline: <model>.safetensors files; other models are random")
    args = parser.parse_args()
    rows = define_cpu_rows() if args.device == "cpu" else define_gpu_rows()
    if args.list or set(args.rows) - rows.keys():
        parser.exit(0 if args.list else 2, f"The rows are: {' '.join(rows)}\n")
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.exit(2, "There is no CUDA device.\n")
    warnings.simplefilter("ignore")
    settings = Settings(args.photos, args.device, args.repeats, args.weights)
    device_name = "CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"torch {torch.__version__}, {device_name}, {torch.get_num_threads()} threads")
    print_header(*COLUMNS)
    failed_rows = []
    for name in args.rows or rows:
        try:
            rows[name](settings)
        except Exception:  # One broken peer must not end a long run.
            traceback.print_exc()
            failed_rows.append(name)
    if failed_rows:
        parser.exit(1, f"These rows failed: {' '.join(failed_rows)}\n")


if __name__ == "__main__":
    main()
