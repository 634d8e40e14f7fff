"""A plan, a model and a dataset that are validated together, and their registration in a run directory."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from shapeval.classifier import Classifier, ClassIndex
from shapeval.classifier.classifier import NON_FINITE_MESSAGE
from shapeval.data import SPLITS, Data, ImageDataModule, SampleLoadFailure
from shapeval.errors import ShapevalError
from shapeval.evaluation import Evaluator, Plan, register_evaluation
from shapeval.hashing import hash_json
from shapeval.jobs.reference_selection import build_reference, find_reference_items
from shapeval.reference import Reference
from shapeval.sample import Sample
from shapeval.storage import RunDirectory

MAX_EXAMPLE_ATTEMPTS = 100


class DatasetEvaluation:
    """What the commands and ``evaluate()`` share. The constructor rejects invalid input, and writes nothing.

    Args:
        plan: The methods, metrics and settings.
        classifier: The model, on its device.
        data: The dataset, with its split settings and the model's preprocessing.
        use_background: Whether to draw the reference set from the data.
        excluded_names: The test items that the model was trained on.
        prefer_names: Whether a number in the plan's target selects the class of that name, as on the command line.

    Attributes:
        classifier: The model with named or numbered classes.
        datamodule: The loaders, and the class index of each label.
        reference: The reference set.
    """

    def __init__(
        self,
        plan: Plan,
        classifier: Classifier,
        data: Data,
        use_background: bool = True,
        excluded_names: Collection[str] = (),
        prefer_names: bool = False,
    ) -> None:
        self._prefers_names = prefer_names
        self.plan = plan
        self.data = data.without_test_items(excluded_names)
        self.use_background = use_background
        self._excluded_count = len(excluded_names)
        self.reference = Reference.from_mean(classifier.preprocessing.mean)
        self._reference_sources: list[str] = []
        load_failures: list[SampleLoadFailure] = []
        if use_background:
            candidates = self.data.list_reference_candidates()
            self.reference, self._reference_sources = build_reference(self.data, candidates, load_failures.append)
        if classifier.classes is None and data.output_names:
            classifier = classifier.with_classes(ClassIndex(data.output_names))
        self._select_example(classifier)
        for failure in load_failures:
            self.datamodule.record_failure(failure)

    def restore_reference(self, run_directory: RunDirectory) -> None:
        """Rebuild the reference set from the images that the run has used, if the data still has them all."""
        has_reference = self.use_background and run_directory.read_manifest().identity is not None
        items = find_reference_items(self.data, run_directory) if has_reference else None
        if items and [hash_json(item.name) for item in items] != self._reference_sources:
            with suppress(ShapevalError):  # None of them is readable any more.
                self.reference, self._reference_sources = build_reference(self.data, items)

    def create_evaluator(self, world_size: int = 1) -> Evaluator:
        """Return an evaluator for one of ``world_size`` ranks."""
        sample_count = -(-len(self.data.select_test_items()) // world_size)
        label = self.datamodule.get_label_index(self._example.label)
        return Evaluator(self.plan, self.classifier, self.reference, self._example, label, sample_count)

    def register_plan(self, run_directory: RunDirectory, is_trained: bool = False) -> None:
        """Add the methods, metrics and samples to the manifest, or raise if that belongs to another run."""
        if run_directory.read_manifest().is_search:
            raise ShapevalError(f"'{run_directory.path}' holds a shortcut search. Set --out to another directory.")
        sample_names = [item.name for item in self.data.select_test_items()]
        all_names = {item.name for split in SPLITS for item in self.data.get_items(split)}
        stored_names = run_directory.read_manifest().requested.samples
        if stored_names and self.use_background and all_names.union(sample_names).isdisjoint(stored_names):
            run_directory.raise_on_mismatch(
                {"data": f"it has '{stored_names[0]}' and others, and none of them is here"}
            )
        evaluator = self.create_evaluator()
        register_evaluation(
            run_directory, evaluator, self.get_data_identity(), sample_names, is_trained, self._reference_sources
        )
        run_directory.update_manifest(
            listing=hash_json(sorted(all_names)), excluded_training_count=self._excluded_count or None
        )

    def get_data_identity(self) -> dict[str, Any]:
        """Return the ``data`` entry of the run's identity."""
        return self.data.identity() | {"background": self.use_background}

    def _select_example(self, classifier: Classifier) -> None:
        """Check the plan on the first sample with finite logits. The evaluation records the others as failures."""
        non_finite_names = []
        for sample in islice(self._read_samples(), MAX_EXAMPLE_ATTEMPTS):
            try:
                self._example = sample
                self.classifier = classifier.with_numbered_classes(sample.image)
                assert self.classifier.classes is not None
                if self._prefers_names:
                    self.plan.target = self.classifier.classes.prefer_names(self.plan.target)
                self.datamodule = ImageDataModule(self.data, self.classifier.classes)
                self.create_evaluator().check_plan()
                return
            except ShapevalError as error:
                if NON_FINITE_MESSAGE not in str(error):
                    raise
                non_finite_names.append(sample.name)
        raise ShapevalError(
            f"The model returned NaN or infinity for every image that was tried ({len(non_finite_names)}, such as "
            f"'{non_finite_names[0]}'). Check its weights, --model.mean and --model.std."
        )

    def _read_samples(self) -> Iterator[Sample]:
        """Yield the readable samples, or raise if there is none."""
        items = self.data.select_test_items()
        errors = []
        for item in items:
            try:
                yield self.data.read(item)
            except ShapevalError as error:
                errors.append(error)
        if len(errors) == len(items):
            raise errors[0] if errors else ShapevalError("There are no samples to explain.")
