"""The callback for a user's own Trainer."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from shapeval.batches import split_batch, undo_normalization
from shapeval.callbacks.evaluation import EvaluationCallback
from shapeval.classifier import Classifier, Head
from shapeval.classifier.classifier import NON_FINITE_MESSAGE
from shapeval.data.base import MAX_LIMIT
from shapeval.data.in_memory import convert_mask
from shapeval.distributed import ProcessGroup
from shapeval.errors import ShapevalError
from shapeval.evaluation import Evaluator, Plan, register_evaluation
from shapeval.hashing import hash_tensors
from shapeval.images import validate_images
from shapeval.images.regions import align_regions
from shapeval.reference import Reference
from shapeval.results import EvaluationRun
from shapeval.sample import Sample
from shapeval.storage import RunDirectory, create_run_directory

NORMALISATION_HINT = "Pass Explain the mean and std that the test images were normalised with."


class Explain(Callback):
    """Explain and score a LightningModule in ``trainer.test``, and write a run directory with its report.

    Test batches are ``images``, ``(images, labels, ...)`` or a mapping, normalised as the module's ``forward`` takes
    them. They may hold masks and names. Without names, samples are named by a hash of their pixels.

    Labels are class indices, class names, or one-hot, soft or multi-hot rows. Of several true classes, the run records
    the one with the highest score, so a prediction is correct if it is any of them.

    Args:
        mean: The mean that the batches were normalised with. It is 0 for pixels in [0, 1].
        std: The standard deviation that they were normalised with. It is 1 for pixels in [0, 1].
        methods: Names, mappings with options, or :class:`shapeval.Explainer` instances.
        metrics: Names, mappings with options, or ``shapeval.metrics.Metric`` instances.
        out: The run directory. The default is a new one under ``runs/``.
        limit: The maximum number of images that each process explains, at most 10,000,000.
        class_names: One name per output.
        head: What the module returns, as for :class:`shapeval.Classifier`.
        background: Typical images ``(N, C, H, W)`` in [0, 1], as the reference set.
        **settings: ``target``, ``output``, ``precision``, ``batch_size`` and ``seed``, as for :func:`shapeval.explain`.

    Attributes:
        run: On rank 0, the finished run.

    Raises:
        ShapevalError: If a method, metric or setting is invalid.

    Example:
        >>> callback = Explain(mean=0.5, std=0.25, methods=["gradcam", "random"], limit=20)
        >>> trainer = Trainer(callbacks=[callback])  # doctest: +SKIP
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        methods: Sequence[Any] = ("shap-mean", "random", "centre"),
        metrics: Sequence[Any] = ("relevance_gain",),
        out: str | Path | None = None,
        limit: int | None = None,
        class_names: Sequence[str] | None = None,
        head: Head = "softmax",
        background: Tensor | None = None,
        **settings: Any,
    ) -> None:
        if limit is not None and not 1 <= limit <= MAX_LIMIT:
            raise ShapevalError(f"limit must be between 1 and {MAX_LIMIT:,}, or None, but got limit={limit}.")
        self.plan = Plan(methods, metrics, **settings)
        if self.plan.until_decided:
            raise ShapevalError("until_decided needs the list of samples in advance. Use shapeval.evaluate().")
        self.out = out
        self.limit = limit
        self.background = background
        self.run: EvaluationRun | None = None
        self._classifier_options: dict[str, Any] = {"mean": mean, "std": std, "class_names": class_names, "head": head}
        self._test: _TestSession | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Join the process group. Unlike the hooks of the test loop, this runs on a rank without batches too."""
        if stage == "test":
            self._test = _TestSession(self, trainer, Classifier(module, **self._classifier_options))

    def on_test_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, *_: Any) -> None:
        assert self._test is not None
        self._test.add_batch(batch)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._test is not None and self._test.evaluation is not None:
            self._test.evaluation.on_test_end(trainer, module)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if self._test is not None:
            with self._test.stack:
                self.run = self._test.finalize_run()
            self._test = None

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if self._test is not None:
            self._test.stack.close()
            self._test = None


class _TestSession:
    """The state of one ``trainer.test`` call. The run starts with the first image, which the checks need."""

    def __init__(self, callback: Explain, trainer: Trainer, classifier: Classifier) -> None:
        self.callback = callback
        self.trainer = trainer
        self.classifier = classifier
        self.process_group = ProcessGroup(trainer)
        self.stack = ExitStack()
        self.evaluation: EvaluationCallback | None = None
        self.sample_count = 0
        self._digests_by_name: dict[str, str] = {}
        self.pending_samples: list[Sample] = []

    def add_batch(self, batch: Any) -> None:
        limit = self.callback.limit
        if limit is not None and self.sample_count >= limit:
            return
        samples = self._convert_batch(batch)[: None if limit is None else limit - self.sample_count]
        self.sample_count += len(samples)
        self.pending_samples += samples
        if self.evaluation is None:
            example = next(filter(self._has_finite_logits, samples), None)
            if example is None:
                return
            self._start_run(example)
        assert self.evaluation is not None
        for sample in self.pending_samples:
            self.evaluation.add_sample(sample)
        self.pending_samples = []

    def finalize_run(self) -> EvaluationRun | None:
        if self.pending_samples:
            raise ShapevalError(f"The model returned NaN or infinity for every test image. {NORMALISATION_HINT}")
        if self.sample_count == 0:
            self._start_run(None)
        return None if self.evaluation is None else self.evaluation.finalize_run()

    def _has_finite_logits(self, sample: Sample) -> bool:
        try:
            self.classifier.compute_logits(sample.image[None].to(self.classifier.device or "cpu"))
        except ShapevalError as error:
            return NON_FINITE_MESSAGE not in str(error)  # The checks of the run raise any other error again.
        return True

    @torch.inference_mode(False)
    def _convert_batch(self, batch: Any) -> list[Sample]:
        images, labels, masks, names, regions = split_batch(batch)
        if not isinstance(images, Tensor):
            raise ShapevalError(f"A test batch must be images or (images, labels), not a {type(images).__name__}.")
        preprocessing = self.classifier.preprocessing
        pixels = validate_images(undo_normalization(images, preprocessing, NORMALISATION_HINT).cpu(), preprocessing)
        self.classifier = self.classifier.with_numbered_classes(pixels[0])
        label_names = [None if index is None else str(index) for index in self._convert_labels(labels, pixels)]
        samples = []
        for index, (image, label) in enumerate(zip(pixels, label_names, strict=True)):
            digest = hash_tensors(image)[:12]
            name = f"image-{digest}" if names is None else self._get_unique_name(names[index], digest)
            mask = None if masks is None else torch.from_numpy(convert_mask(masks[index], name, image.shape[1:]))
            samples.append(Sample(name, image, label=label, mask=mask))
            if regions is not None:
                samples[-1].regions = align_regions(regions[index], samples[-1])
        return samples

    def _get_unique_name(self, name: Any, digest: str) -> str:
        """An absolute path is private, and two images must not share a name."""
        text = str(name.item() if isinstance(name, Tensor) else name)
        text = "/".join(PurePath(text).parts[-2:]) if PurePath(text).is_absolute() else text
        return text if self._digests_by_name.setdefault(text, digest) == digest else f"{text} ({digest})"

    def _convert_labels(self, labels: Any, pixels: Tensor) -> list[int | None]:
        """Return each image's class index, or None. A batch's second element can be something else, such as paths."""
        classes = self.classifier.classes
        assert classes is not None
        unlabelled: list[int | None] = [None] * len(pixels)
        if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
            labels = torch.stack(labels, dim=-1)  # The default collation transposes each sample's list.
        is_sequence = isinstance(labels, list | tuple) or (isinstance(labels, Tensor | np.ndarray) and labels.ndim > 0)
        if not is_sequence or len(labels) != len(pixels):
            return unlabelled
        if isinstance(labels[0], str):
            matches = [classes.find_indices(label) for label in labels]
            return [indices[0] if len(indices) == 1 else None for indices in matches]
        if not isinstance(labels[0], Tensor | np.ndarray | np.generic | int | float):
            return unlabelled
        rows = torch.as_tensor(labels).detach().cpu().double().reshape(len(pixels), -1)
        if self.classifier.head == "scores" and (len(classes) == 1 or rows.frac().any()):  # A regression's targets.
            return unlabelled
        if rows.shape[1] == 1:
            # A negative label, such as the ignore_index -100, marks an unlabelled image.
            return [round(value) if value >= 0 else None for value in self._check_indices(rows)]
        if rows.shape[1] == len(classes) and 0 <= rows.min() <= rows.max() <= 1:
            return self._select_true_classes(rows, pixels)
        return unlabelled

    def _check_indices(self, rows: Tensor) -> list[float]:
        class_count = len(self.classifier.classes or ())
        maximum = float(rows.nan_to_num(0).max().round())
        if maximum >= class_count:
            raise ShapevalError(
                f"A test batch has the label {maximum:g}, but the model has the classes 0 to {class_count - 1}. "
                "Number the labels from 0, or return batches without labels."
            )
        return rows[:, 0].tolist()

    def _select_true_classes(self, rows: Tensor, pixels: Tensor) -> list[int | None]:
        """Reduce one-hot, soft or multi-hot ``rows`` to the true class that the model scores highest."""
        is_true = rows >= 0.5
        is_distribution = ((rows.sum(1) - 1).abs() < 1e-3)[:, None]
        is_true = torch.where(is_distribution, rows == rows.amax(1, keepdim=True), is_true)
        labels: list[int | None] = []
        for image, row in zip(pixels, is_true, strict=True):
            indices = row.nonzero()[:, 0]
            if len(indices) > 1:
                if self.callback.plan.target == "label":
                    raise ShapevalError(
                        f"target='label' is ambiguous for an image with the labels {indices.tolist()}. "
                        "Pass target='predicted', 'top-K' or a list of classes."
                    )
                logits = self.classifier.compute_logits(image[None].to(self.classifier.device or image.device))
                indices = indices[logits[0].cpu()[indices].argmax(0, keepdim=True)]
            labels.append(int(indices[0]) if len(indices) else None)
        return labels

    def _start_run(self, example: Sample | None) -> None:
        """Open the run on all ranks. Each calls this once, with None if it has no images."""
        evaluator = None if example is None else self._create_checked_evaluator(example)
        path = None
        if self.process_group.is_global_zero and evaluator is not None:
            path = Path(self.callback.out or create_run_directory())
            run_directory = self.stack.enter_context(RunDirectory(path).open_exclusive())
            register_evaluation(run_directory, evaluator, {"name": "test loader"}, sample_names=[])
        path = self.process_group.broadcast_object(path)
        if path is None:
            if example is not None:
                raise ShapevalError("Rank 0 has no test images, but other ranks do. Give rank 0 at least one batch.")
            return
        run_directory = RunDirectory(path)
        callback = EvaluationCallback(self.trainer, self.process_group, run_directory, evaluator, self._get_label_index)
        self.evaluation = self.stack.enter_context(callback)

    def _create_checked_evaluator(self, example: Sample) -> Evaluator:
        preprocessing = self.classifier.preprocessing
        reference = Reference.from_mean(preprocessing.mean)
        if self.callback.background is not None:
            reference = Reference.from_images(validate_images(self.callback.background, preprocessing))
        evaluator = Evaluator(
            copy.copy(self.callback.plan), self.classifier, reference, example, self._get_label_index(example.label)
        )
        evaluator.check_plan()
        return evaluator

    def _get_label_index(self, label: str | None) -> int | None:
        return None if label is None else int(label)
