"""``evaluate()``: a whole evaluation in one call."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.resources import files
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml
from torch import Tensor

from shapeval.analysis import iterate_rounds
from shapeval.analysis.decision import DEFAULT_MARGIN
from shapeval.classifier import Classifier, Output, Target
from shapeval.data import Data, Folder, SampleLoadFailure
from shapeval.errors import ShapevalError
from shapeval.evaluation import CompletedSample, Plan, ResultWriter, RunEvaluator
from shapeval.evaluation.registration import load_registered_steps
from shapeval.explainers import Control, get_explainers
from shapeval.explainers.external import ArrayMaps
from shapeval.inference import Precision
from shapeval.jobs.dataset_evaluation import DatasetEvaluation
from shapeval.jobs.inputs import create_data
from shapeval.jobs.training_images import find_training_images
from shapeval.loading import to_classifier
from shapeval.models import ModelConfig
from shapeval.progress import ProgressReporter
from shapeval.report import write_run_outputs
from shapeval.results import EvaluationRun, finish_run
from shapeval.storage import RunDirectory
from shapeval.torch_data import is_torch_data
from shapeval.transfer import convert_to_tensor

CONTROLS = ("random", "centre")
LOCALISATION_METRICS = ("pointing", "mass")


def evaluate(
    model: str | Path | Classifier | Callable[[Tensor], Any],
    images: Any,
    methods: Sequence[Any] | None = None,
    metrics: Sequence[Any] | None = None,
    *,
    maps: Mapping[str, Any] | None = None,
    labels: Any = None,
    masks: Any = None,
    boxes: str | PathLike[str] | None = None,
    regions: Any = None,
    limit: int | None = None,
    until_decided: bool = False,
    margin: float = DEFAULT_MARGIN,
    out: str | PathLike[str] | None = None,
    target: Target = "predicted",
    output: Output = "probability",
    precision: Precision = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> EvaluationRun:
    """Explain a classifier on some images with several methods, score the maps, and recommend a method.

    Args:
        model: As for :func:`shapeval.explain`. A checkpoint's own training images are excluded from a directory.
        images: A directory, a CSV file, paths, Pillow images, a tensor ``(N, C, H, W)`` in [0, 1], a Dataset, a
            DataLoader, a LightningDataModule or a ``shapeval.data.Data``.
        methods: Names, mappings with options, :class:`shapeval.Explainer` instances, or functions from
            ``images`` in [0, 1] and ``targets`` ``(N,)`` to maps ``(N, H, W)``. The default is that of
            ``shapeval evaluate``. Unless a control is listed, ``random`` and ``centre`` are added.
        metrics: Names, mappings with options, or ``shapeval.metrics.Metric`` instances. The default is that of
            ``shapeval evaluate`` and, with ``masks``, also ``pointing`` and ``mass``.
        maps: By label, precomputed maps ``(N, H, W)`` or ``(N, T, H, W)`` over the model's input, in the order of
            ``images``. For a directory, that is the order of its sorted ``Path`` objects; a mapping from relative
            path to map also works.
        labels: One class index or name per image. A directory takes its labels from its subdirectories.
        masks: One object mask per image, as a path or an ``(H, W)`` array of 0 and 1. For a directory, a directory.
        boxes: For a directory or a CSV file, a COCO file or a directory of VOC or YOLO files, in place of ``masks``.
        regions: Label images that replace superpixels and the boxes of Partition SHAP, given as ``masks`` are.
        limit: Evaluate a seeded sample of this many images.
        until_decided: Whether to stop as soon as the recommendation is decided, and to drop methods that are worse.
        margin: The deficit that counts as about as good, as a fraction of the best method's lead over the best control.
        out: A run directory, which gets the report and is resumed. By default, the results are deleted with the
            returned object.
        target: ``predicted``, ``label``, ``top-K``, a class index or name, or a list of them.
        output: Whether to explain the ``probability`` or the ``logit``.
        precision: As for :func:`shapeval.explain`.
        batch_size: Images per forward pass. By default it suits the device.
        seed: The seed of the sample order and of all random draws.
        progress: Whether to show progress for work that takes over two seconds.

    Returns:
        The run, as :func:`shapeval.load_run` returns it. Errors on single samples are in its ``failures``.

    Raises:
        ShapevalError: If an argument is invalid, a method does not support the model, or ``out`` holds another run.

    Example:
        >>> import torch
        >>> def take_brightness(images, targets):
        ...     return images[:, 0]
        >>> images = torch.rand(12, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        >>> run = evaluate(lambda pixels: pixels.mean((2, 3)), images, [take_brightness], ["faithfulness"])
        >>> run.recommendation.best, run.recommendation.decided
        ('take_brightness', True)
    """
    if isinstance(target, Tensor | np.ndarray) and target.ndim:
        raise ShapevalError("To explain one class per image, pass the classes as labels, and target='label'.")
    target = int(target) if isinstance(target, Tensor | np.ndarray | np.integer) else target
    classifier = to_classifier(model)
    if maps and limit and is_torch_data(images):
        raise ShapevalError(f"A {type(images).__name__} takes no maps with limit.")
    data, has_masks = create_data(classifier, images, seed, labels, masks, boxes, regions, limit)
    defaults = yaml.safe_load(files("shapeval.configs").joinpath("folder.yaml").read_text("utf-8"))
    if methods is None:
        methods = defaults["methods"]
    if metrics is None:
        metrics = [*defaults["metrics"], *(LOCALISATION_METRICS if has_masks else ())]
    methods = [*_list_specs(methods), *(_create_array_spec(*item, data) for item in (maps or {}).items())]
    if not any(isinstance(explainer, Control) for explainer in get_explainers(methods).values()):
        methods += CONTROLS
    plan = Plan(methods, _list_specs(metrics), target, output, precision, batch_size, seed, until_decided, margin)
    excluded_names: set[str] = set()
    if isinstance(data, Folder):
        model_config = ModelConfig(name=str(model)) if isinstance(model, str | Path) else ModelConfig()
        excluded_names = find_training_images(data, model_config, plan.explainers.values())
    evaluation = DatasetEvaluation(plan, classifier, data, excluded_names=excluded_names)
    if out is not None:
        return _run_evaluation(evaluation, Path(out).expanduser(), progress, write_outputs=True)
    with ExitStack() as cleanup:
        path = tempfile.mkdtemp(prefix="shapeval-")
        cleanup.callback(shutil.rmtree, path, ignore_errors=True)
        run = _run_evaluation(evaluation, Path(path), progress, write_outputs=False)
        weakref.finalize(run, cleanup.pop_all().close)
    return run


def _list_specs(specs: Any) -> list[Any]:
    return list(specs) if isinstance(specs, list | tuple) else [specs]


def _create_array_spec(label: str, maps: Any, data: Data) -> dict[str, Any]:
    names = [item.name for item in data.get_items("test")]
    if not isinstance(maps, Mapping):
        if len(maps) != len(names):
            raise ShapevalError(f"There are {len(names):,} images, but maps['{label}'] has {len(maps):,} maps.")
        maps = dict(zip(sorted(names, key=PurePosixPath) if isinstance(data, Folder) else names, maps, strict=True))
    missing_names = [name for name in names if name not in maps]
    if missing_names:
        raise ShapevalError(f"maps['{label}'] has no map for the image '{missing_names[0]}'.")
    tensors = {name: convert_to_tensor(maps[name]).cpu() for name in names}
    return {"name": ArrayMaps(label=str(label), maps=tensors), "label": label}


def _run_evaluation(evaluation: DatasetEvaluation, path: Path, progress: bool, write_outputs: bool) -> EvaluationRun:
    with RunDirectory(path).open_exclusive() as run_directory:
        evaluation.restore_reference(run_directory)
        evaluation.register_plan(run_directory)
        manifest = run_directory.read_manifest()
        evaluator = evaluation.create_evaluator()
        datamodule = evaluation.datamodule
        datamodule.prefetch_count = evaluator.get_group_size()
        completed: list[CompletedSample] = []  # The writer's threads append to it.
        with ProgressReporter(len(manifest.requested.samples), progress) as reporter, ResultWriter() as writer:

            def report_progress(partial_count: float) -> None:
                while completed:
                    reporter.advance(cached=not completed.pop().was_computed)
                reporter.set_partial(partial_count)

            evaluator.on_progress = report_progress
            steps = load_registered_steps(evaluator, manifest)
            rounds = iterate_rounds(run_directory, evaluation.plan)
            run_evaluator = RunEvaluator(evaluator, *steps, path, writer, completed.append, rounds)
            for sample in datamodule.test_dataloader():
                if not run_evaluator.advance_to_sample(sample.name):
                    break
                if isinstance(sample, SampleLoadFailure):
                    run_evaluator.record_sample_failure(sample.name, sample.reason)
                else:
                    run_evaluator.add_sample(sample, datamodule.get_label_index(sample.label))
            run_evaluator.flush()
            report_progress(0)
        run = finish_run(run_directory, evaluator.backends, ())
        if write_outputs:
            write_run_outputs(run)
    return run
