"""Compare ``precision="auto"`` with float32 on pretrained models: the maps' correlation and the mean scores' shift.

On a CPU, --emulate-fp16 rounds the backbone's weights, activations and gradients to float16, in float32 kernels.
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from harness import DEFAULT_IMAGE_DIRECTORY, Settings, compute_correlation, print_header, print_row
from torch import Tensor, nn

from shapeval.analysis import compute_confidence_interval
from shapeval.classifier.network import list_weighted_layers
from shapeval.evaluation import Evaluator, Plan, precision_check
from shapeval.images import load_sample
from shapeval.inference import backend_cache, converted_network
from shapeval.reference import Reference

MODELS = ["resnet18", "resnet50", "vgg16", "vit_small_patch16_224"]
METHODS = ["shap-mean", "lime", "occlusion", "cpda", "gradcam", "integrated-gradients", "smoothgrad", "gradient-shap"]


def round_to_fp16(tensor: Tensor) -> Tensor:
    """Round to float16. Autograd rounds the gradient in the same way."""
    return tensor.half().float()


def round_backbone(model: nn.Module, dtype: torch.dtype) -> None:
    head = list_weighted_layers(model)[-1][1]
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    for layer in model.modules():
        if layer is not head and not list(layer.children()):
            layer.register_forward_hook(lambda _, inputs, output: round_to_fp16(output))
            for parameter in layer.parameters():
                parameter.data = round_to_fp16(parameter.data)


def evaluate_methods(settings: Settings, model_name: str, args: Any, precision: str) -> dict[str, Any]:
    """Return, by method, its step, its maps and its ``relevance_gain`` per image, and the metric's step."""
    classifier = settings.load_classifier(model_name)
    samples = [load_sample("", path, classifier.preprocessing) for path in settings.list_images(args.count + 2)]
    reference = Reference.from_images(torch.stack([sample.image for sample in samples[args.count :]]))
    plan = Plan(args.methods, [{"name": "relevance_gain", "steps": args.steps}], precision=precision)
    evaluator = Evaluator(plan, classifier, reference, samples[0], sample_count=args.count)
    methods, metrics = evaluator.create_steps()
    results = {}
    with evaluator.open_group(samples[: args.count]) as queries:
        evaluator.announce_work([(step, queries) for step in methods + metrics], len(queries))
        list(evaluator.predict(queries))
        for step in methods:
            maps = [outcome.get_value().values for _, outcome in evaluator.explain(step, queries)]
            outcomes = evaluator.measure(metrics[0], queries, maps)
            scores = [float(outcome.get_value().scores["relevance_gain"]) for _, outcome in outcomes]
            results[step.label] = step, maps, scores, metrics[0]
    return results


def format_step(step: Any) -> str:
    return step.precision + ("" if step.precision_error is None else f" ({step.precision_error:.4f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--photos", type=Path, default=DEFAULT_IMAGE_DIRECTORY, help="a directory of images")
    parser.add_argument("--weights", type=Path, help="offline: a directory of <model>.safetensors files")
    parser.add_argument("--count", type=int, default=50, help="the number of images")
    parser.add_argument("--steps", type=int, default=50, help="the steps of relevance_gain")
    parser.add_argument("--methods", type=json.loads, default=METHODS, help="a JSON list")
    parser.add_argument("--precision", default="auto", help="the precision to compare with fp32")
    parser.add_argument("--emulate-fp16", action="store_true")
    args = parser.parse_args()
    settings = Settings(args.photos, args.device, weights_directory=args.weights)
    columns = "Model", "Method", "Precision (measured error)", "Metric's", "Median correlation", "Least"
    print_header(*columns, "Score shift over the interval's width")
    for model_name in args.models:
        expected = evaluate_methods(settings, model_name, args, "fp32")
        with ExitStack() as stack:
            if args.emulate_fp16:
                stack.enter_context(mock.patch.object(precision_check, "get_fastest_precision", lambda *_: "fp16"))
                stack.enter_context(mock.patch.object(converted_network, "_convert_backbone", round_backbone))
                stack.enter_context(mock.patch.object(backend_cache, "MIN_PIXELS_TO_EXPORT", float("inf")))
            actual = evaluate_methods(settings, model_name, args, args.precision)
        for label, (step, maps, scores, metric_step) in actual.items():
            correlations = list(map(compute_correlation, maps, expected[label][1]))
            mean, low, high = compute_confidence_interval(expected[label][2])
            shift = abs(np.mean(scores) - mean) / (high - low)
            statistics = f"{np.nanmedian(correlations):.4f}", f"{np.nanmin(correlations):.4f}", f"{shift:.4f}"
            print_row(model_name, label, format_step(step), format_step(metric_step), *statistics)


if __name__ == "__main__":
    main()
