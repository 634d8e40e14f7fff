"""The typed contents of ``manifest.json`` and ``record.json``. An alias is the key in the stored JSON."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from shapeval.errors import ShapevalError
from shapeval.frame import Frame

SEARCH_JOB_NAME = "inspect"
FORMAT_VERSION = 1


class StoredModel(BaseModel):
    """A JSON object of the stored format. The constructor takes field names, and the files use the aliases."""

    model_config = ConfigDict(populate_by_name=True)

    @classmethod
    def from_json(cls, content: Any, source: object) -> Self:
        """Validate parsed JSON.

        Args:
            content: the parsed JSON.
            source: the file that ``content`` came from, for the error message.

        Raises:
            ShapevalError: a key is missing or has the wrong type.
        """
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(str(part) for part in first_error["loc"]) or "top level"
            raise ShapevalError(
                f"'{source}' is corrupt ({location}: {first_error['msg']}). Restore or delete the file."
            ) from error

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object to store."""
        return self.model_dump(by_alias=True)


class MapEntry(StoredModel):
    """The cost of one method's maps of one sample.

    Attributes:
        evaluation_count: the number of model evaluations.
        seconds: the wall time.
        input_hash: a hash of the method's external inputs, such as a precomputed map, or None if it has none.
    """

    evaluation_count: int = Field(alias="passes")
    seconds: float
    input_hash: Any = Field(default=None, alias="revision")


class ScoreEntry(StoredModel):
    """One metric's result for one method and sample.

    Attributes:
        values: by score name, one value per target.
        curves: by curve name, one curve per target.
        evaluation_count: the number of model evaluations.
        seconds: the wall time.
        reads_annotations: whether a change to the sample's mask, ground truth or label invalidates the entry.
    """

    values: dict[str, list[float]]
    curves: dict[str, list[list[float]]]
    evaluation_count: int = Field(alias="passes")
    seconds: float
    reads_annotations: bool = Field(alias="annotations")


class SampleRecord(StoredModel):
    """The index of one sample's results. A map file is valid only once the record lists it, so write the record last.

    Attributes:
        name: the sample name.
        digest: the hash of the pixels.
        annotations: the hash of the mask, ground truth and label.
        label: the name of the true class.
        prediction: the name of the predicted class.
        confidence: the probability of the predicted class.
        correct: whether the prediction equals the label, or None if the label is not one of the model's classes.
        targets: the indices of the explained classes.
        target_names: the names of the explained classes.
        mask: whether the object mask is missing, is empty, lies outside the model's crop or marks an object.
        frame: the position of the model's input in the image file.
        error: why the sample could not be read or classified.
        maps: the completed maps, by method key.
        scores: the completed scores, by :func:`make_score_key`.
        failures: error messages, by method key or score key.
    """

    name: str
    digest: str | None = None
    annotations: str | None = None
    label: str | None = None
    prediction: str | None = None
    confidence: float | None = None
    correct: bool | None = None
    targets: list[int] = []
    target_names: list[str] = []
    mask: Literal["none", "empty", "outside", "object"] = "none"
    frame: Frame | None = None
    error: str | None = None
    maps: dict[str, MapEntry] = {}
    scores: dict[str, ScoreEntry] = {}
    failures: dict[str, str] = {}

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object to store, without ``frame`` if that is unknown."""
        return self.model_dump(by_alias=True, exclude=None if self.frame else {"frame"})


def make_score_key(metric_key: str, method_key: str = "") -> str:
    """Build a key of :attr:`SampleRecord.scores`. Omit ``method_key`` for a metric that scores no map.

    >>> make_score_key("eba9", "bf7c")
    'bf7c/eba9'
    """
    return f"{method_key}/{metric_key}"


class _ManifestModel(StoredModel):
    """A part of the manifest. Unknown keys are preserved, and an optional field without a value is not stored."""

    model_config = ConfigDict(extra="allow")

    @model_serializer(mode="wrap")
    def _omit_missing_values(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        optional_keys = {
            field.alias or name for name, field in type(self).model_fields.items() if field.default is None
        }
        return {key: value for key, value in serialize(self).items() if value is not None or key not in optional_keys}

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object to store, without the fields that were never set."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class TrainingEntry(_ManifestModel):
    """The training of a learned explainer.

    Attributes:
        loss_ratio: the loss on the validation images over that of the uniform map. At 1, nothing was learned.
        evaluation_count: the training cost in model evaluations.
        image_count: the number of training images.
        direct_evaluation_count: the evaluations per image of the direct method that the explainer replaces.
        break_even_image_count: the number of images from which the training and the maps cost less than the direct
            method, or None if they never do.
        explains_surrogate: whether the maps explain a surrogate of the model.
    """

    loss_ratio: float
    evaluation_count: int
    image_count: int
    direct_evaluation_count: int
    break_even_image_count: int | None = None
    explains_surrogate: bool


class MethodEntry(_ManifestModel):
    """An attribution method of the run.

    Attributes:
        key: the hash of everything that the maps depend on.
        control: whether the method is a baseline that ignores the model.
        options: the explainer's class name and options.
        precision: the precision of the model evaluations.
        precision_error: the measured relative error of ``precision`` against float32.
        dependency_hash: the part of ``key`` that covers a plug-in's code and a changed reference set.
        training: the training of a learned explainer.
    """

    key: str
    control: bool
    options: dict[str, Any]
    precision: str
    precision_error: float | None = None
    dependency_hash: str | None = None
    training: TrainingEntry | None = None


class MetricEntry(_ManifestModel):
    """A metric of the run.

    Attributes:
        key: the hash of everything that the scores depend on.
        subject: the perturbation that the metric scores, or None if it scores maps.
        higher_is_better: the direction of each score. The first is the primary score.
        options: the metric's class name and options.
        precision: the precision of the model evaluations.
        precision_error: the measured relative error of ``precision`` against float32.
        dependency_hash: as for a method.
    """

    key: str
    subject: str | None
    higher_is_better: dict[str, bool] = Field(alias="higher")
    options: dict[str, Any]
    precision: str = "fp32"
    precision_error: float | None = None
    dependency_hash: str | None = None


class BackendEntry(_ManifestModel):
    """An inference backend that computed results of the run.

    Attributes:
        name: the backend's name.
        precision: the precision that it ran in.
        device: the device that it ran on.
        fallback_reason: why a faster backend was not used.
    """

    name: str
    precision: str
    device: str
    fallback_reason: str | None = None


class Probe(_ManifestModel):
    """The model's output on fixed noise. It distinguishes models that have the same weights but different code.

    Attributes:
        shape: the input shape ``(C, H, W)``.
        logits: the first logits.
    """

    shape: list[int]
    logits: list[float]


class ReferenceEntry(_ManifestModel):
    """The identity of the reference set. Its images are not stored.

    Attributes:
        hash: the hash of the reference set of the latest job.
        initial_hash: the hash of the reference set of the first job.
        sources: the hashes of the names of its images, if they come from the dataset.
    """

    hash: str
    initial_hash: str
    sources: list[str]

    @property
    def changed_hash(self) -> str | None:
        """``hash`` if it differs from ``initial_hash``, otherwise None."""
        return None if self.hash == self.initial_hash else self.hash


class RequestedWork(_ManifestModel):
    """What the latest job was asked to evaluate. The run may also hold results of earlier jobs.

    Attributes:
        methods: the method labels, followed by the metrics' subjects.
        metrics: the metric labels.
        samples: the sample names. Under a user's own Trainer, the list is empty until the job ends.
        until_decided: whether the job stops as soon as the recommendation is decided.
        margin: the recommendation's margin, as a fraction of the best method's lead over the best control.
    """

    methods: list[str]
    metrics: list[str]
    samples: list[str]
    until_decided: bool | None = None
    margin: float | None = None


class ScoreLocation(NamedTuple):
    """The key in :attr:`SampleRecord.scores` of one metric's result for one method or subject."""

    method: str
    metric: str
    key: str


class Manifest(_ManifestModel):
    """The run's metadata.

    Attributes:
        format: the version of the stored format.
        id: a random identifier, which is also the W&B run id.
        methods: the methods of all jobs so far, by label.
        metrics: the metrics of all jobs so far, by label.
        requested: the methods, metrics and samples of the latest job.
        training: the training recipe, if the model was trained in this run.
        identity: the model, data and settings that all results depend on.
        probe: the model's output on fixed noise.
        versions: the versions of Python and the main libraries.
        finished: whether the latest job completed.
        listing: the hash of the names of all samples in the dataset.
        test_accuracy: the trained model's accuracy on the test split.
        not_trained_on: the error message of each sample that training skipped.
        backends: the inference backends that computed the results.
        reference: the identity of the reference set.
        model_code_hash: the hash of the user's code in the model.
        training_content_hash: the hash of the contents and labels of the training and validation images.
        excluded_training_count: the number of images that were not evaluated because the model was trained on them.
    """

    format: int
    id: str
    methods: dict[str, MethodEntry]
    metrics: dict[str, MetricEntry]
    requested: RequestedWork = Field(alias="asked")
    training: dict[str, Any] | None = None
    identity: dict[str, Any] | None = None
    probe: Probe | None = None
    versions: dict[str, str] = {}
    finished: bool = False
    listing: str | None = None
    test_accuracy: float | None = None
    not_trained_on: dict[str, str] = {}
    backends: list[BackendEntry] = []
    reference: ReferenceEntry | None = None
    model_code_hash: str | None = None
    training_content_hash: str | None = None
    excluded_training_count: int | None = None

    @property
    def is_search(self) -> bool:
        """Whether the directory holds a shortcut search, and not an evaluation."""
        return (self.identity or {}).get("job") == SEARCH_JOB_NAME

    def get_score_sources(self) -> dict[str, str]:
        """Return the label of the metric that supplies each score, in the order of the metrics.

        Where several give one name, as ``faithfulness`` and ``relevance_gain`` do, a requested metric takes precedence
        over an earlier job's, and then the one with fewer scores.
        """
        sources: dict[str, list[str]] = {}
        for label, metric in self.metrics.items():
            for name in metric.higher_is_better:
                sources.setdefault(name, []).append(label)

        def get_precedence(label: str) -> tuple[bool, int]:
            return label not in self.requested.metrics, len(self.metrics[label].higher_is_better)

        return {name: min(labels, key=get_precedence) for name, labels in sources.items()}

    def list_shadowed_scores(self) -> set[tuple[str, str]]:
        """Return the pairs of metric label and score name for which another metric is the source."""
        sources = self.get_score_sources()
        return {
            (label, name)
            for label, metric in self.metrics.items()
            for name in metric.higher_is_better
            if sources[name] != label and not metric.subject
        }

    def list_score_locations(self) -> list[ScoreLocation]:
        """List every entry that a record's ``scores`` can have, ordered by metric and then by method."""
        locations = []
        for label, metric in self.metrics.items():
            if metric.subject:
                locations.append(ScoreLocation(metric.subject, label, make_score_key(metric.key)))
                continue
            for method, entry in self.methods.items():
                locations.append(ScoreLocation(method, label, make_score_key(metric.key, entry.key)))
        return locations
