"""``explain()``: the maps of some images, in one call."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shapeval.batches import convert_labels
from shapeval.classifier import Classifier, Output, Target
from shapeval.classifier.class_index import is_contrast, split_image_targets
from shapeval.errors import ShapevalError
from shapeval.evaluation import Evaluator, Plan, Step
from shapeval.explainers import Explainer
from shapeval.explanation import Explanation
from shapeval.image_set import Images, ImageSet
from shapeval.inference import Precision
from shapeval.loading import to_classifier
from shapeval.options import Spec
from shapeval.progress import ProgressReporter
from shapeval.reference import Reference
from shapeval.text import make_relative_names
from shapeval.torch_data import is_torch_data, read_torch_data


def explain(
    model: str | Path | Classifier | Callable[[Tensor], Any],
    images: Images,
    method: Spec | Explainer = "shap-mean",
    *,
    target: Target | Tensor = "predicted",
    labels: Any = None,
    regions: Any = None,
    background: Images | None = None,
    value_range: Sequence[float] | None = None,
    output: Output = "probability",
    precision: Precision = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Explanation:
    """Compute attribution maps for a classifier's scores on some images.

    Args:
        model: A name or checkpoint for :func:`shapeval.load`, a :class:`Classifier`, or a function from pixels
            ``(N, C, H, W)`` in [0, 1] to scores ``(N, K)``.
        images: Paths, Pillow images, a tensor in [0, 1], which is explained at its own size, a Dataset, a DataLoader,
            a LightningDataModule, or a CSV file of paths and labels.
        method: A name such as ``shap-mdp`` or ``cpda``, or an :class:`Explainer`.
        target: ``predicted``, ``label``, ``top-K``, ``positive`` (every label that a multi-label model predicts), a
            class index or name, or a list of them. A 1-D tensor or array has one class index per image.
        labels: One class index or name per image, for the target ``label``.
        regions: Label images over the whole image, which replace the superpixels of ``lime`` and ``kernel-shap`` and
            the boxes of ``shap-*``: one ``(H, W)`` array or path for all images, or one per image.
        background: Typical images: the reference set for the mean colour, PDA's statistics and background images.
        value_range: The values of black and white in ``images`` and ``background``, such as ``(0, 4095)``. Values
            beyond them are clipped. By default, each file determines its range.
        output: Whether to explain the ``probability`` or the ``logit``. Gradient methods and CAMs always use the logit.
        precision: ``auto`` selects the fastest precision that passes an accuracy check on this model. The explicit
            values are ``fp32``, ``tf32``, ``bf16`` and ``fp16``.
        batch_size: Images per forward pass. By default it suits the device and the job.
        seed: The seed of the method's random draws.
        progress: Whether to show progress for work that takes over two seconds.
        **options: The method's options, such as ``max_evals``.

    Returns:
        The maps, with the explained classes and their scores.

    Raises:
        ShapevalError: If an argument is invalid, an image is unreadable, or the method does not support the model.

    Example:
        >>> result = explain(lambda pixels: pixels.mean((2, 3)), torch.rand(2, 3, 16, 16), "occlusion", patch=8)
        >>> result.values.shape
        torch.Size([2, 1, 16, 16])
    """
    spec = (method if isinstance(method, dict) else {"name": method}) | options
    plan = Plan([spec], (), "predicted", output, precision, batch_size, seed)
    classifier = to_classifier(model)
    names = None
    needs_labels = "label" in (target if isinstance(target, list | tuple) else [str(target)])
    if is_torch_data(images):
        fields = read_torch_data(images, classifier, is_scaled=value_range is None)
        elements: list[Any] = list(fields.images)
        images = elements
        if isinstance(elements[0], Tensor):
            if len({image.shape for image in elements}) > 1:
                raise ShapevalError("The dataset's images differ in size. Resize them in its transform.")
            images = torch.stack(elements)
        names = fields.names
        regions = fields.regions if regions is None else regions
        labels = fields.labels if labels is None and needs_labels else labels
    elif isinstance(images, str | Path) and Path(images).suffix.lower() in (".csv", ".tsv"):
        from shapeval.data.label_table import read_label_table  # The package imports Lightning, which is slow.

        rows = read_label_table(Path(images))
        names = make_relative_names([row.name for row in rows])
        images = [Path(images).parent / row.name for row in rows]
        labels = [row.label for row in rows] if labels is None and needs_labels else labels
    inputs = ImageSet(images, classifier.preprocessing, value_range, regions)
    inputs.names = names or inputs.names
    plan.target, target_labels = split_image_targets(target, len(inputs))
    labels = target_labels or _resolve_labels(labels, classifier, inputs)
    if background is None:
        reference = Reference.from_mean(classifier.preprocessing.mean)
    else:
        reference = Reference.from_images(ImageSet(background, classifier.preprocessing, value_range).pixels)
    evaluator = Evaluator(
        plan, classifier, reference, inputs.first_sample, labels[0] if labels else None, sample_count=len(inputs)
    )
    step = evaluator.prepare_single_method()
    with ProgressReporter(len(inputs), progress) as reporter:
        return _explain_groups(evaluator, step, inputs, labels, reporter)


def _resolve_labels(labels: Any, classifier: Classifier, inputs: ImageSet) -> list[int] | None:
    if labels is None:
        return None
    values = convert_labels(labels)
    if len(values) != len(inputs):
        raise ShapevalError(f"There are {len(inputs):,} images, but labels has {len(values):,} elements.")
    classes = classifier.with_numbered_classes(inputs.first_sample.image).classes
    assert classes is not None
    return [classes.get_index(value) for value in values]


def _repeat_last_target(tensor: Tensor, target_count: int, dim: int) -> Tensor:
    count = tensor.shape[dim]
    return (
        tensor if count == target_count else tensor.index_select(dim, torch.arange(target_count).clamp(max=count - 1))
    )


def _explain_groups(
    evaluator: Evaluator, step: Step[Explainer], inputs: ImageSet, labels: list[int] | None, reporter: ProgressReporter
) -> Explanation:
    evaluator.on_progress = reporter.set_partial
    tensors: dict[str, Tensor] = {}
    targets: list[list[int]] = []
    logits = []
    for samples in inputs.iterate_groups(evaluator.get_group_size()):
        with evaluator.open_group(samples, labels and labels[len(targets) : len(targets) + len(samples)]) as queries:
            evaluator.announce_work([(step, queries)], len(queries))
            if not step.component.computes_logits:
                for _, prediction in evaluator.predict(queries):
                    prediction.get_value()
            for index, outcome in evaluator.explain(step, queries):
                attribution = outcome.get_value()
                for name, tensor in (attribution.extras | {"values": attribution.values}).items():
                    if name not in tensors:
                        tensors[name] = tensor.new_empty(len(inputs), *tensor.shape)
                    target_count = max(len(tensor), tensors[name].shape[1])
                    tensors[name] = _repeat_last_target(tensors[name], target_count, dim=1)
                    tensors[name][len(targets)] = _repeat_last_target(tensor, target_count, dim=0)
                targets.append(queries[index].target_indices)
                logits.append(queries[index].logits)
        reporter.advance(len(samples))
    target_counts = list(map(len, targets))
    targets = [row + row[-1:] * (max(target_counts) - len(row)) for row in targets]
    class_names = evaluator.classifier.get_class_index(len(logits[0])).names
    scores = evaluator.classifier.convert_logits(torch.stack(logits), evaluator.plan.output)
    return Explanation(
        method=step.label,
        values=tensors.pop("values"),
        targets=torch.tensor(targets),
        target_names=[[class_names[index] for index in row] for row in targets],
        scores=scores.gather(1, torch.tensor(targets)).float(),
        images=inputs.pixels.cpu(),
        extras=tensors,
        evaluations=evaluator.predictor.evaluation_count,
        names=inputs.names,
        precision=step.compute_precision,
        backends=[f"{backend.name} ({backend.precision})" for backend in evaluator.backends],
        target_counts=target_counts,
        is_contrast=is_contrast(evaluator.plan.target),
        frames=inputs.frames,
        overviews=inputs.overviews,
        display_images=evaluator.classifier.preprocessing.select_display(inputs.pixels).cpu(),
    )
