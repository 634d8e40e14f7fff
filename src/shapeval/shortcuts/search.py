"""The four stages of the search: predict, discover concepts, detect them in all images, and intervene."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapeval.classifier import Classifier, ClassIndex
from shapeval.classifier.classifier import NON_FINITE_MESSAGE
from shapeval.data import Data, SampleLoadFailure
from shapeval.data.items import derive_seed
from shapeval.errors import ShapevalError
from shapeval.hashing import hash_json
from shapeval.inference import Predictor
from shapeval.sample import Sample
from shapeval.shortcuts.concepts import Box, choose_box_size, compute_concept_maps, fit_concepts, locate_concept
from shapeval.shortcuts.evidence import measure_pixel_similarity
from shapeval.shortcuts.features import FeatureExtractor
from shapeval.shortcuts.images import ImageReader, hash_samples
from shapeval.shortcuts.interventions import Edit, create_removal, draw_control_box, score_edits
from shapeval.shortcuts.ranking import MIN_RELATIVE_EFFECT, MeasuredConcept, rank_candidates
from shapeval.shortcuts.records import (
    ClassConcepts,
    ClassSummary,
    Concept,
    DetectionChunk,
    Measurements,
    Prediction,
    PredictionChunk,
    SearchResult,
)
from shapeval.shortcuts.tasks import Task, TaskRunner

CHUNK_SIZE = 64
MIN_CLASS_SIZE = 12
MIN_OTHER_COUNT = 24
"""Half of these images are held out. With fewer, the test could hardly reach significance after its correction."""
MAX_DISCOVERY_COUNT = 128
CROP_COUNT = 6
CLASS_IMAGES_PER_SCREENING_IMAGE = 6
MAX_TESTED_COUNT = 20
PASTE_COUNT = 24
REMOVAL_COUNT = 12


@dataclass
class _Dataset:
    """The model's predictions, and the split of each predicted class. Images are identified by their index."""

    content_hash: str = ""
    predictions: dict[int, Prediction] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    map_sums: dict[int, np.ndarray] = field(default_factory=dict)
    class_members: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    discovery_indices: set[int] = field(default_factory=set)
    held_out_indices: set[int] = field(default_factory=set)
    searched_classes: list[int] = field(default_factory=list)

    def add_chunk(self, chunk: PredictionChunk) -> None:
        self.content_hash = hash_json(self.content_hash, chunk.content_hash)
        self.predictions |= chunk.predictions
        self.failures |= chunk.failures
        for index, prediction in chunk.predictions.items():
            self.class_members[prediction.class_index].append(index)
        for class_index, map_sum in chunk.map_sums.items():
            self.map_sums[class_index] = self.map_sums.get(class_index, 0) + np.array(map_sum)

    def split_classes(self) -> None:
        """Assign each class's images alternately to discovery and to the test. Copies of an image count once."""
        distinct_count = len({prediction.digest for prediction in self.predictions.values()})
        for class_index, members in sorted(self.class_members.items()):
            indices = list({self.predictions[index].digest: index for index in members}.values())
            self.discovery_indices.update(indices[1::2][:MAX_DISCOVERY_COUNT])
            self.held_out_indices.update(indices[::2])
            if len(indices) >= MIN_CLASS_SIZE and distinct_count - len(indices) >= MIN_OTHER_COUNT:
                self.searched_classes.append(class_index)

    def list_discovery_indices(self, class_index: int) -> list[int]:
        return [index for index in self.class_members[class_index] if index in self.discovery_indices]


class ShortcutSearch:
    """Search a model for shortcuts. The constructor rejects invalid input, and writes nothing.

    Args:
        classifier: The model, on its device.
        data: The dataset, with its split settings and the model's preprocessing. Its seed is the search's.
        layer: The name of the feature layer. The default is the one that a CAM uses.
        batch_size: Images per forward pass. By default it suits the device.

    Raises:
        ShapevalError: If there are too few images, or the model has no feature map.
    """

    def __init__(
        self, classifier: Classifier, data: Data, layer: str | None = None, batch_size: int | None = None
    ) -> None:
        self.data = data
        self.reader = ImageReader(data)
        if len(self.reader.items) < MIN_CLASS_SIZE + MIN_OTHER_COUNT:
            raise ShapevalError(
                f"The shortcut search needs at least {MIN_CLASS_SIZE + MIN_OTHER_COUNT} images, "
                f"but got {len(self.reader.items)}."
            )
        if classifier.classes is None and data.output_names:
            classifier = classifier.with_classes(ClassIndex(data.output_names))
        self.classifier = classifier.with_numbered_classes(self.reader.example.image)
        assert self.classifier.classes is not None
        self.class_names = self.classifier.classes.names
        self._label_indices = data.match_classes(self.classifier.classes)
        self.predictor = Predictor(self.classifier, self.reader.example.image, batch_size=batch_size)
        with self.predictor.activate():
            self.extractor = FeatureExtractor(self.predictor, layer)
        self._dataset = _Dataset()

    def run_stages(self, runner: TaskRunner, model_hash: str) -> SearchResult:
        """Run the search. Every rank calls it, and gets the same result.

        Args:
            runner: Stores the tasks' records, and shares the tasks among the ranks.
            model_hash: The hash of everything that the records depend on, apart from the images.

        Raises:
            ShapevalError: If no predicted class has enough images, or the images differ in shape.
        """
        with self.predictor.activate():
            self._predict_classes(runner, model_hash)
            input_hash = hash_json(model_hash, self._dataset.content_hash)
            concepts, bases, concept_count, passed_count = self._discover_concepts(runner, input_hash)
            input_hash = hash_json(input_hash, [concept.model_dump() for concept in concepts])
            detections = self._detect_concepts(runner, input_hash, concepts, bases)
            measurements = runner.run_stage(
                "intervene",
                Measurements,
                [2 * (PASTE_COUNT + REMOVAL_COUNT)] * len(concepts),
                lambda index: Task(input_hash, lambda: self._intervene(concepts[index], detections.boxes[index])),
            )
        tested_concepts = [
            self._collect_evidence(*fields)
            for fields in zip(concepts, detections.boxes, detections.other_counts, measurements, strict=True)
        ]
        return SearchResult(
            rank_candidates(tested_concepts),
            self._summarize_classes(),
            [item.name for item in self.reader.items],
            input_hash,
            {self.reader.items[index].name: reason for index, reason in self._dataset.failures.items()},
            concept_count,
            tested_count=len(concepts),
            untested_count=passed_count - len(concepts),
        )

    def read_samples(self, indices: Iterable[int]) -> list[Sample]:
        """Read distinct images that :meth:`run_stages` has classified."""
        return self.reader.read_samples({index: self._dataset.predictions[index].digest for index in indices})

    def _read_images(self, indices: Iterable[int]) -> list[Tensor]:
        return [sample.image for sample in self.read_samples(indices)]

    def _predict_classes(self, runner: TaskRunner, model_hash: str) -> None:
        chunks = _split_chunks(range(len(self.reader.items)))

        def create_task(chunk_index: int) -> Task:
            samples = self.reader.try_read_samples(chunks[chunk_index])
            record = PredictionChunk(content_hash=hash_samples(samples))
            return Task(
                hash_json(model_hash, record.content_hash),
                lambda: self._predict_chunk(dict(zip(chunks[chunk_index], samples, strict=True)), record),
            )

        dataset = _Dataset()
        for chunk in runner.run_stage("predict", PredictionChunk, list(map(len, chunks)), create_task):
            dataset.add_chunk(chunk)
        dataset.split_classes()
        self._dataset = dataset
        if not dataset.searched_classes:
            counts = [f"{len(summary.image_indices):,} as '{summary.name}'" for summary in self._summarize_classes()]
            failures = [f"{len(dataset.failures):,} failed: {reason}" for reason in dataset.failures.values()]
            raise ShapevalError(
                f"The shortcut search needs {MIN_CLASS_SIZE} distinct images that are predicted as one class, and "
                f"{MIN_OTHER_COUNT} that are predicted as others. Add images. The largest predicted classes: "
                + "; ".join([*counts[:3], *failures[:1]])
            )

    def _predict_chunk(self, loaded: dict[int, Sample | SampleLoadFailure], record: PredictionChunk) -> PredictionChunk:
        samples = {index: sample for index, sample in loaded.items() if isinstance(sample, Sample)}
        record.failures = {
            index: failure.reason for index, failure in loaded.items() if isinstance(failure, SampleLoadFailure)
        }
        example = self.reader.example
        for sample in samples.values():
            if sample.image.shape != example.image.shape:
                raise ShapevalError(
                    f"The shortcut search needs images of one shape, but '{sample.name}' is {tuple(sample.image.shape)}"
                    f" and '{example.name}' is {tuple(example.image.shape)}. Set the model's size (--model.size)."
                )
        if not samples:
            return record
        batch = self.extractor.extract_features([sample.image for sample in samples.values()], with_relevance=True)
        scores = self.classifier.convert_logits(batch.logits)
        map_sums: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
        for row, (index, sample) in enumerate(samples.items()):
            if not (batch.logits[row].isfinite().all() and batch.features[row].isfinite().all()):
                record.failures[index] = NON_FINITE_MESSAGE
                continue
            class_index = int(batch.logits[row].argmax())
            score = float(scores[row, class_index])
            record.predictions[index] = Prediction(class_index=class_index, score=score, digest=sample.digest)
            map_sums[class_index] = map_sums[class_index] + batch.relevance[row]
        record.map_sums = {class_index: map_sum.tolist() for class_index, map_sum in map_sums.items()}
        return record

    def _discover_concepts(
        self, runner: TaskRunner, input_hash: str
    ) -> tuple[list[Concept], dict[int, np.ndarray], int, int]:
        """Return the concepts to test, the bases of their classes, and the counts of screened and passed concepts."""
        class_indices = self._dataset.searched_classes
        records = runner.run_stage(
            "discover",
            ClassConcepts,
            [len(self._dataset.list_discovery_indices(class_index)) for class_index in class_indices],
            lambda index: Task(
                hash_json(input_hash, class_indices[index]), lambda: self._discover_class(class_indices[index])
            ),
        )
        concepts: list[Concept] = []
        bases: dict[int, np.ndarray] = {}
        concept_count = 0
        passed_count = 0
        for class_index, record in zip(class_indices, records, strict=True):
            passed = [concept for concept in record.concepts if concept.screening_effect >= MIN_RELATIVE_EFFECT]
            concept_count += len(record.concepts)
            passed_count += len(passed)
            concepts = sorted([*concepts, *passed], key=lambda concept: -concept.screening_effect)[:MAX_TESTED_COUNT]
            bases[class_index] = np.array(record.basis)
            bases = {concept.class_index: bases[concept.class_index] for concept in concepts}
        return concepts, bases, concept_count, passed_count

    def _discover_class(self, class_index: int) -> ClassConcepts:
        dataset = self._dataset
        image_size = self.reader.image_size
        indices = dataset.list_discovery_indices(class_index)
        images = self._read_images(indices)
        batch = self.extractor.extract_features(images, with_relevance=True)
        basis = fit_concepts(batch.features.numpy(), batch.relevance.numpy())
        if not len(basis):
            return ClassConcepts()
        screening_count = min(CROP_COUNT, len(dataset.class_members[class_index]) // CLASS_IMAGES_PER_SCREENING_IMAGE)
        generator = self._create_generator("screening", class_index)
        # If every other class has one image, none of those is a discovery image.
        pool = dataset.discovery_indices.difference(indices) or dataset.held_out_indices
        destinations = self._draw_other_images(pool, class_index, screening_count, generator)
        unchanged = [create_removal(image, Box(0, 0, 0, 0)) for image in destinations]
        base_score = score_edits(self.predictor, unchanged, class_index)[0].mean()
        score_gap = abs(np.mean([dataset.predictions[index].score for index in indices]) - base_score)
        record = ClassConcepts(basis=basis.tolist())
        for basis_index, maps in enumerate(compute_concept_maps(batch.features.numpy(), basis).swapaxes(0, 1)):
            scores = maps.max(axis=(1, 2))
            rows = np.argsort(-scores, kind="stable")[:CROP_COUNT]
            threshold = float(np.median(scores[rows])) / 2
            if threshold == 0 or score_gap == 0:
                continue
            rows = rows[scores[rows] >= threshold]
            box_size = choose_box_size(maps[rows], image_size)
            boxes = {row: locate_concept(maps[row], box_size, image_size) for row in rows.tolist()}
            edits = [
                Edit(destination, box, images[row][box.slices])
                for destination, (row, box) in zip(destinations, cycle(boxes.items()))
            ]
            effect = score_edits(self.predictor, edits, class_index)[0].mean() - base_score
            concept = Concept(
                class_index=class_index,
                basis_index=basis_index,
                crops={indices[row]: box for row, box in boxes.items()},
                threshold=threshold,
                score_gap=score_gap,
                screening_effect=effect / score_gap,
            )
            record.concepts.append(concept)
        return record

    def _detect_concepts(
        self, runner: TaskRunner, input_hash: str, concepts: list[Concept], bases: dict[int, np.ndarray]
    ) -> DetectionChunk:
        chunks = _split_chunks(list(self._dataset.predictions) if concepts else [])
        records = runner.run_stage(
            "detect",
            DetectionChunk,
            list(map(len, chunks)),
            lambda index: Task(input_hash, lambda: self._detect_in_chunk(chunks[index], concepts, bases)),
        )
        total = DetectionChunk(boxes=[{} for _ in concepts], other_counts=[0] * len(concepts))
        for record in records:
            for index in range(len(concepts)):
                total.boxes[index] |= record.boxes[index]
                total.other_counts[index] += record.other_counts[index]
        return total

    def _detect_in_chunk(
        self, indices: Sequence[int], concepts: list[Concept], bases: dict[int, np.ndarray]
    ) -> DetectionChunk:
        features = self.extractor.extract_features(self._read_images(indices), with_relevance=False).features.numpy()
        class_maps = {class_index: compute_concept_maps(features, basis) for class_index, basis in bases.items()}
        predicted_classes = np.array([self._dataset.predictions[index].class_index for index in indices])
        record = DetectionChunk(boxes=[], other_counts=[])
        for concept in concepts:
            maps = class_maps[concept.class_index][:, concept.basis_index]
            is_present = maps.max(axis=(1, 2)) >= concept.threshold
            is_member = predicted_classes == concept.class_index
            box_size = next(iter(concept.crops.values()))[2:]
            rows = np.flatnonzero(is_present & is_member).tolist()
            record.boxes.append(
                {indices[row]: locate_concept(maps[row], box_size, self.reader.image_size) for row in rows}
            )
            record.other_counts.append(int((is_present & ~is_member).sum()))
        return record

    def _intervene(self, concept: Concept, detected_boxes: dict[int, Box]) -> Measurements:
        """Paste and remove on held-out images. Each edit is followed by its control."""
        image_size = self.reader.image_size
        held_out_indices = self._dataset.held_out_indices
        generator = self._create_generator("intervention", concept.class_index, concept.basis_index)
        sources = list(zip(self.read_samples(concept.crops), concept.crops.values(), strict=True))
        destinations = self._draw_other_images(held_out_indices, concept.class_index, PASTE_COUNT, generator)
        edits = [
            Edit(destination, box, source.image[region.slices])
            for destination, (source, box) in zip(destinations, cycle(sources))
            for region in (box, draw_control_box(box, image_size, generator))
        ]
        paste_count = len(edits)
        removal_indices = [index for index in detected_boxes if index in held_out_indices][:REMOVAL_COUNT]
        for index, image in zip(removal_indices, self._read_images(removal_indices), strict=True):
            box = detected_boxes[index]
            edits += [create_removal(image, box), create_removal(image, draw_control_box(box, image_size, generator))]
        scores, is_predicted = score_edits(self.predictor, edits, concept.class_index)
        differences = scores[::2] - scores[1::2]
        on_mask_fractions = [
            float(source.mask[box.slices].float().mean())
            for source, box in sources
            if source.mask is not None and source.mask.any()
        ]
        return Measurements(
            paste_differences=differences[: len(destinations)].tolist(),
            removal_differences=(-differences[len(destinations) :]).tolist(),
            flip_rate=is_predicted[:paste_count:2].mean(),
            control_flip_rate=is_predicted[1:paste_count:2].mean(),
            pixel_similarity=measure_pixel_similarity(
                torch.stack([source.image[box.slices] for source, box in sources])
            ),
            off_mask_fraction=1 - float(np.mean(on_mask_fractions)) if on_mask_fractions else None,
        )

    def _collect_evidence(
        self, concept: Concept, boxes: dict[int, Box], other_count: int, measurements: Measurements
    ) -> MeasuredConcept:
        members = self._dataset.class_members[concept.class_index]
        misclassified_indices = [
            index
            for index in members
            if self._label_indices.get(self.reader.items[index].label or "") not in (None, concept.class_index)
        ]
        return MeasuredConcept(
            concept,
            measurements,
            self.class_names[concept.class_index],
            self.reader.image_size,
            boxes,
            class_size=len(members),
            other_fraction=other_count / (len(self._dataset.predictions) - len(members)),
            misclassified_indices=misclassified_indices,
        )

    def _summarize_classes(self) -> list[ClassSummary]:
        dataset = self._dataset
        return [
            ClassSummary(
                self.class_names[index],
                members,
                dataset.map_sums[index] / len(members),
                index in dataset.searched_classes,
            )
            for index, members in sorted(dataset.class_members.items(), key=lambda item: (-len(item[1]), item[0]))
        ]

    def _draw_other_images(
        self, pool: set[int], class_index: int, count: int, generator: np.random.Generator
    ) -> list[Tensor]:
        """Read up to ``count`` random images of ``pool`` that are not predicted as ``class_index``."""
        indices = sorted(pool.difference(self._dataset.class_members[class_index]))
        return self._read_images(generator.permutation(indices)[:count].tolist())

    def _create_generator(self, *key: Any) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.data.seed, *key))


def _split_chunks(indices: Sequence[int]) -> list[Sequence[int]]:
    return [indices[start : start + CHUNK_SIZE] for start in range(0, len(indices), CHUNK_SIZE)]
