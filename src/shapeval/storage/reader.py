"""Read a finished or unfinished run into DataFrames and tensors."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from shapeval.errors import ShapevalError, make_unknown_name_error
from shapeval.storage.run_directory import RunDirectory
from shapeval.storage.sample_directory import SampleDirectory, read_all_records
from shapeval.storage.schema import Manifest, SampleRecord

SAMPLE_COLUMNS = ("sample", "label", "prediction", "confidence", "correct", "mask")
SCORE_COLUMNS = ("sample", "method", "metric", "target", "value")
COST_COLUMNS = ("sample", "method", "passes", "seconds")
FAILURE_COLUMNS = ("sample", "method", "error")


class Run:
    """The results in a run directory. The tables are read on construction, and images and maps on demand.

    Args:
        path: the run directory.

    Attributes:
        path: the run directory.
        name: the directory's name.
        manifest: the contents of ``manifest.json``.
        samples: ``label, prediction, confidence, correct, mask``, indexed by sample name. ``mask`` is ``none``,
            ``empty``, ``outside`` (the model's crop) or ``object``.
        scores: ``sample, method, metric, target, value``. For ``delta_f``, ``method`` is the perturbation.
        costs: ``sample, method, passes, seconds`` of each map and each ``delta_f``. ``passes`` counts model
            evaluations.
        failures: ``sample, method, error``. ``method`` is empty if the sample could not be read or classified,
            or its record is corrupt.
        target_names: by sample name, the explained classes in the order of the maps.

    Raises:
        ShapevalError: ``path`` is not a run directory, or has a newer format.

    Example:
        .. code-block:: python

            run = shapeval.load_run("runs/photos")
            run.scores.groupby(["metric", "method"])["value"].mean()
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.resolve().name
        self.manifest = RunDirectory(path).read_manifest()
        if self.manifest.is_search:
            raise ShapevalError(f"'{path}' holds a shortcut search, not an evaluation. Open its shortcuts.html.")

        rows = _TableRows(self.manifest)
        self._requested_curves = _CurveAccumulator(self.manifest)
        requested_names = set(self.manifest.requested.samples)
        for record in read_all_records(path, requested_names):
            rows.add_record(record)
            if not requested_names or record.name in requested_names:
                self._requested_curves.add_record(record)

        self.samples = _build_table(rows.samples, SAMPLE_COLUMNS).astype({"correct": "boolean"}).set_index("sample")
        self.scores = _build_table(rows.scores, SCORE_COLUMNS).astype({"value": float})
        self.costs = _build_table(rows.costs, COST_COLUMNS).astype({"passes": int, "seconds": float})
        self.failures = _build_table(rows.failures, FAILURE_COLUMNS)
        self.target_names = rows.target_names

    def __repr__(self) -> str:
        return f"Run('{self.path}', {len(self.samples)} samples, methods={self.methods})"

    @property
    def methods(self) -> list[str]:
        """The labels of the attribution methods."""
        return list(self.manifest.methods)

    @cached_property
    def requested_samples(self) -> list[str]:
        """The sample names that the latest job requested, or all stored names if it has not listed them yet."""
        return self.manifest.requested.samples or sorted({*self.samples.index, *self.failures["sample"]})

    @property
    def requested_failures(self) -> pd.DataFrame:
        """The rows of ``failures`` for the samples and methods that the latest job requested."""
        is_requested_sample = self.failures["sample"].isin(self.requested_samples)
        is_requested_method = self.failures["method"].isin(["", *self.manifest.requested.methods])
        return self.failures[is_requested_sample & is_requested_method]

    @cached_property
    def sample_scores(self) -> pd.DataFrame:
        """The mean over each requested sample's targets, with a column per ``(metric, method)`` that has a score."""
        means = self.scores.groupby(["sample", "metric", "method"])["value"].mean()
        table = means.unstack(["metric", "method"]).sort_index(axis="columns")
        return table.reindex(self.requested_samples).dropna(axis="columns", how="all")

    def tabulate_score(self, metric: str) -> pd.DataFrame:
        """Tabulate one score, averaged over each sample's targets.

        Args:
            metric: a name in ``scores["metric"]``.

        Returns:
            A row per requested sample, in the order of evaluation, and a column per method. A missing score is NaN.

        Example:
            ``run.tabulate_score("faithfulness").describe()``
        """
        table = self.sample_scores
        return table.loc[:, table.columns.get_level_values("metric") == metric].droplevel("metric", axis="columns")

    def record(self, sample: str) -> SampleRecord:
        """Read a sample's ``record.json``.

        Args:
            sample: a name in ``samples.index``.

        Returns:
            The prediction, the explained classes and the index of the results.

        Raises:
            ShapevalError: the run has no such sample.

        Example:
            ``run.record("cat/0.jpg").target_names``
        """
        record = SampleDirectory(self.path, sample).read_record()
        if record is None:
            raise make_unknown_name_error("sample", sample, self.samples.index)
        return record

    def image(self, sample: str) -> Tensor:
        """Read a sample's image after resizing and cropping, quantised to 8 bits.

        Args:
            sample: a name in ``samples.index``.

        Returns:
            ``(3, H, W)`` in [0, 1].

        Raises:
            ShapevalError: the image file is missing or corrupt.

        Example:
            ``plt.imshow(run.image("cat/0.jpg").permute(1, 2, 0))``
        """
        return SampleDirectory(self.path, sample).read_image()

    def mask(self, sample: str) -> Tensor | None:
        """Read a sample's object mask.

        Args:
            sample: a name in ``samples.index``.

        Returns:
            ``(H, W)`` bool, true on the object, or None if the sample has no mask.

        Example:
            ``run.image("cat/0.jpg") * run.mask("cat/0.jpg")``
        """
        return SampleDirectory(self.path, sample).read_annotations().get("mask")

    def truth(self, sample: str) -> Tensor | None:
        """Read a sample's ground-truth maps.

        Args:
            sample: a name in ``samples.index``.

        Returns:
            ``(T, H, W)``, one map per explained class, or None if the sample has no ground truth.

        Example:
            ``run.truth("ramp")[0]``
        """
        truth = SampleDirectory(self.path, sample).read_annotations().get("truth")
        return None if truth is None else truth[self.record(sample).targets]

    def list_completed_methods(self, sample: str) -> list[str]:
        """List the methods that have stored maps for a sample.

        Args:
            sample: a name in ``samples.index``.

        Returns:
            Method labels, in the order of ``methods``.

        Raises:
            ShapevalError: the run has no such sample.

        Example:
            ``"gradcam" in run.list_completed_methods("cat/0.jpg")``
        """
        map_entries = self.record(sample).maps
        return [method for method, entry in self.manifest.methods.items() if entry.key in map_entries]

    def maps(self, sample: str, method: str) -> Tensor:
        """Read a method's attribution maps for a sample.

        Args:
            sample: a name in ``samples.index``.
            method: a label in ``methods``.

        Returns:
            ``(T, H, W)`` float32, one map per explained class.

        Raises:
            ShapevalError: the run has no such sample, or ``method`` has no maps for it.

        Example:
            ``plt.imshow(run.maps("cat/0.jpg", "gradcam")[0])``
        """
        return self._read_attribution(sample, method)["values"]

    def to_original(self, sample: str, method: str) -> Tensor:
        """Resample a method's maps to the pixels of the upright image file.

        Args:
            sample: a name in ``samples.index``.
            method: a label in ``methods``.

        Returns:
            ``(T, height, width)``, with NaN outside the model's crop.

        Raises:
            ShapevalError: the run has no such maps, or did not store the position of the crop.

        Example:
            ``plt.imshow(run.to_original("cat/0.jpg", "gradcam")[0])``
        """
        frame = self.record(sample).frame
        if frame is None:
            raise ShapevalError(f"The run does not store the crop of '{sample}'. Resume it once to add that.")
        return frame.project_to_image(self.maps(sample, method))

    def extras(self, sample: str, method: str) -> dict[str, Tensor]:
        """Read a method's additional outputs for a sample.

        Args:
            sample: a name in ``samples.index``.
            method: a label in ``methods``.

        Returns:
            Tensors by name, such as SHAP's ``base``, or CPDA's ``offset`` and ``negative``.

        Raises:
            ShapevalError: the run has no such sample, or ``method`` has no maps for it.

        Example:
            ``run.extras("cat/0.jpg", "shap-mean")["base"]``
        """
        return {name: tensor for name, tensor in self._read_attribution(sample, method).items() if name != "values"}

    def read_attributions(self, sample: str) -> dict[str, dict[str, Tensor]]:
        """Read the outputs of all completed methods for a sample, opening each file once.

        Args:
            sample: a name in ``samples.index``.

        Returns:
            By method label, the :meth:`maps` under ``values`` and the :meth:`extras` under their names.

        Raises:
            ShapevalError: the run has no such sample.

        Example:
            ``run.read_attributions("cat/0.jpg")["gradcam"]["values"]``
        """
        directory = SampleDirectory(self.path, sample)
        return {
            method: directory.read_maps(self.manifest.methods[method].key)
            for method in self.list_completed_methods(sample)
        }

    def curves(self, samples: Sequence[str] | None = None) -> dict[str, dict[str, np.ndarray]]:
        """Average the perturbation curves over targets and samples.

        A sample is included in a curve only if every method that has this curve completed the sample.

        Args:
            samples: the sample names to average. The default is ``requested_samples``, which reads no files.

        Returns:
            The mean curves, by curve name and then by method.

        Example:
            ``plt.plot(run.curves()["deletion"]["gradcam"])``
        """
        if samples is None:
            samples = self.requested_samples
            accumulator = self._requested_curves
        else:
            accumulator = _CurveAccumulator(self.manifest)
            for sample in self.samples.index.intersection(samples):
                accumulator.add_record(self.record(sample))
        method_counts = self.scores[self.scores["sample"].isin(samples)].groupby("metric")["method"].nunique()
        return accumulator.compute_means(method_counts.to_dict())

    def _read_attribution(self, sample: str, method: str) -> dict[str, Tensor]:
        completed_methods = self.list_completed_methods(sample)
        if method not in completed_methods:
            raise ShapevalError(
                f"Sample '{sample}' has no map for method='{method}'. Choose from: {', '.join(completed_methods)}."
            )
        return SampleDirectory(self.path, sample).read_maps(self.manifest.methods[method].key)


class _TableRows:
    """Flatten records into the rows of the four tables of a :class:`Run`."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.score_locations = manifest.list_score_locations()
        self.shadowed_scores = manifest.list_shadowed_scores()
        self.samples: list[tuple[Any, ...]] = []
        self.scores: list[tuple[Any, ...]] = []
        self.costs: list[tuple[Any, ...]] = []
        self.failures: list[tuple[Any, ...]] = []
        self.target_names: dict[str, list[str]] = {}

    def add_record(self, record: SampleRecord) -> None:
        if record.error:
            self.failures.append((record.name, "", record.error))
            return
        self.samples.append(
            (record.name, record.label, record.prediction, record.confidence, record.correct, record.mask)
        )
        self.target_names[record.name] = record.target_names
        self._add_maps(record)
        self._add_scores(record)

    def _add_maps(self, record: SampleRecord) -> None:
        for method, method_entry in self.manifest.methods.items():
            map_entry = record.maps.get(method_entry.key)
            if map_entry is not None:
                self.costs.append((record.name, method, map_entry.evaluation_count, map_entry.seconds))
            error = record.failures.get(method_entry.key)
            if error:
                self.failures.append((record.name, method, error))

    def _add_scores(self, record: SampleRecord) -> None:
        for method, metric, key in self.score_locations:
            error = record.failures.get(key)
            if error and metric in self.manifest.requested.metrics:
                self.failures.append((record.name, method, f"{metric}: {error}"))
            score_entry = record.scores.get(key)
            if score_entry is None:
                continue
            metric_entry = self.manifest.metrics[metric]
            for score_name in metric_entry.higher_is_better:
                if (metric, score_name) in self.shadowed_scores:
                    continue
                for target, value in zip(record.target_names, score_entry.values.get(score_name, ()), strict=False):
                    self.scores.append((record.name, method, score_name, target, value))
            if metric_entry.subject and score_entry.values:
                self.costs.append((record.name, method, score_entry.evaluation_count, score_entry.seconds))


class _CurveAccumulator:
    """Sum the curves of records in constant memory.

    Which samples are complete is known only after the last record. So there is one sum for each group of samples
    that have the same curve from the same methods, with the same lengths. It holds their curves end to end.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.score_locations = manifest.list_score_locations()
        self.shadowed_scores = manifest.list_shadowed_scores()
        self.sums: dict[tuple[str, tuple[tuple[str, int], ...]], np.ndarray] = {}
        self.sample_counts: Counter[tuple[str, tuple[tuple[str, int], ...]]] = Counter()

    def add_record(self, record: SampleRecord) -> None:
        if record.error:
            return
        sample_curves: dict[str, dict[str, list[float]]] = defaultdict(dict)
        for method, metric, key in self.score_locations:
            if key in record.scores:
                for curve_name, target_curves in record.scores[key].curves.items():
                    if (metric, curve_name) not in self.shadowed_scores:
                        sample_curves[curve_name][method] = _average_targets(target_curves)
        for curve_name, curves in sample_curves.items():
            group = (curve_name, tuple((method, len(curve)) for method, curve in curves.items()))
            self.sums[group] = self.sums.get(group, 0) + np.fromiter(chain.from_iterable(curves.values()), float)
            self.sample_counts[group] += 1

    def compute_means(self, min_method_counts: Mapping[str, int]) -> dict[str, dict[str, np.ndarray]]:
        """Average each curve over the samples that have it from at least ``min_method_counts[name]`` methods."""
        totals: dict[str, dict[str, np.ndarray]] = {}
        sample_counts: Counter[str] = Counter()
        for group, concatenated_sums in self.sums.items():
            curve_name = group[0]
            methods, lengths = zip(*group[1], strict=True)
            sums = dict(zip(methods, np.split(concatenated_sums, np.cumsum(lengths)[:-1]), strict=True))
            if len(sums) >= min_method_counts.get(curve_name, 0):
                totals[curve_name] = _add_curves(totals.get(curve_name, {}), sums)
                sample_counts[curve_name] += self.sample_counts[group]
        return {
            curve_name: {method: total / sample_counts[curve_name] for method, total in method_totals.items()}
            for curve_name, method_totals in totals.items()
        }


def _average_targets(curves: list[list[float]]) -> list[float]:
    return curves[0] if len(curves) == 1 else np.mean(curves, axis=0).tolist()


def _add_curves(totals: dict[str, np.ndarray], curves: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return totals | {method: totals.get(method, 0) + curve for method, curve in curves.items()}


def _build_table(rows: list[tuple[Any, ...]], columns: Sequence[str]) -> pd.DataFrame:
    """Build a DataFrame that is sorted, stably, by its first column."""
    return pd.DataFrame(sorted(rows, key=lambda row: row[0]), columns=list(columns))
