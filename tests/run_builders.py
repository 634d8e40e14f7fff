"""Build small runs through the storage API, without a model."""

import torch

from shapeval import load_run
from shapeval.hashing import hash_json
from shapeval.reference import Reference
from shapeval.report import write_report
from shapeval.sample import Sample
from shapeval.storage import (
    MapEntry,
    MethodEntry,
    MetricEntry,
    Probe,
    RunDirectory,
    SampleDirectory,
    SampleRecord,
    ScoreEntry,
    make_score_key,
)

MARKUP_SAMPLE_NAMES = [
    '<img src=x onerror="document.title=1">.jpg',
    "</script><script>document.title=1</script>",
    "{{ 7 * 7 }} $\\x{$",
]
UNREADABLE_SAMPLE_NAME = "broken <s>.jpg"
CLASS_NAMES = ["<b>dark</b>", "bright"]
FLAKY_METHOD = "_flaky $x^$ <u>"
CONTROLS = ("random", "centre", "zero")
PROBE = Probe(shape=[3, 12, 12], logits=[0.25, 0.75])
METRICS = {
    "mass": MetricEntry(key="m0", subject=None, higher_is_better={"mass": True}, options={}),
    "deletion": MetricEntry(key="m1", subject=None, higher_is_better={"deletion": False}, options={"fill": "mean"}),
    "delta_f of mdp": MetricEntry(key="m2", subject="mdp", higher_is_better={"delta_f": True}, options={}),
    "delta_f of grey": MetricEntry(key="m3", subject="grey", higher_is_better={"delta_f": True}, options={}),
}


def make_method_entries(labels):
    return {
        label: MethodEntry(key=hash_json(label), control=label in CONTROLS, options={}, precision="fp32")
        for label in labels
    }


def make_identity(**overrides):
    return {"model": "brightness", "weights": "0", "head": "scores", "output": "probability", "seed": 0} | overrides


def build_run(
    path,
    methods=("corner", FLAKY_METHOD, "random"),
    metrics=("mass", "deletion"),
    sample_count=16,
    completed_count=None,
    targets=(0, 1),
    seed=0,
    dataset="toy",
):
    """Store a run and load it. With ``completed_count``, the run is unfinished after that many samples.

    ``corner`` marks the top left 6 x 6 pixels, and the mask of sample ``i`` covers ``20 + i`` of them. All other
    maps are random. Samples 5 and 9 are misclassified, the flaky method fails on sample 7, and one extra sample is
    unreadable.
    """
    samples = [_make_sample(index) for index in range(sample_count)]
    order = torch.randperm(sample_count, generator=torch.Generator().manual_seed(0))
    requested_samples = [*(samples[index].name for index in order), UNREADABLE_SAMPLE_NAME]
    method_entries = make_method_entries(methods)
    metric_entries = {label: METRICS[label] for label in metrics}
    identity = make_identity(seed=seed, data={"name": dataset})
    generator = torch.Generator().manual_seed(seed)
    with RunDirectory(path).open_exclusive() as run_directory:
        run_directory.register_plan(
            method_entries, metric_entries, identity, PROBE, Reference.from_mean(), requested_samples
        )
        for sample in samples[:completed_count]:
            _store_sample(path, sample, list(targets), method_entries, metric_entries, generator)
        if completed_count is None:
            record = SampleRecord(name=UNREADABLE_SAMPLE_NAME, error="Cannot read it.")
            SampleDirectory(path, record.name).write_record(record)
            run_directory.update_manifest(finished=True)
    return load_run(path)


def write_run_report(runs, path):
    return write_report(runs, path)


def _make_sample(index):
    name = MARKUP_SAMPLE_NAMES[index - 1] if 1 <= index <= 3 else f"{index:02}.jpg"
    image = 0.4 + 0.6 * torch.rand(3, 12, 12, generator=torch.Generator().manual_seed(index))
    mask = torch.zeros(12, 12, dtype=torch.bool)
    mask[:6, :6] = (torch.arange(36) < 20 + index).view(6, 6)
    return Sample(name, image, label=CLASS_NAMES[0 if index in (5, 9) else 1], mask=mask)


def _store_sample(run_path, sample, targets, methods, metrics, generator):
    directory = SampleDirectory(run_path, sample.name)
    directory.write_sample(sample)
    record = SampleRecord(
        name=sample.name,
        label=sample.label,
        prediction=CLASS_NAMES[1],
        confidence=float(sample.image[:, :6, :6].mean()),
        correct=sample.label == CLASS_NAMES[1],
        targets=targets,
        target_names=[CLASS_NAMES[target] for target in targets],
        mask="object",
    )
    for label, method in methods.items():
        if label == FLAKY_METHOD and sample.name == "07.jpg":
            record.failures[method.key] = "RuntimeError: <i>no luck</i>"
            continue
        tensors = _make_maps(label, targets, generator)
        directory.write_maps(method.key, tensors)
        record.maps[method.key] = MapEntry(evaluation_count=len(label), seconds=len(label) / 100)
        for name, metric in metrics.items():
            if name == "mass":
                mass = (tensors["values"] * sample.mask).sum((1, 2)) / tensors["values"].sum((1, 2))
                record.scores[make_score_key(metric.key, method.key)] = _make_score_entry(name, mass)
            elif name == "deletion":
                curves = torch.rand(len(targets), 5, generator=generator)
                record.scores[make_score_key(metric.key, method.key)] = _make_score_entry(name, curves.mean(1), curves)
    for metric in metrics.values():
        if metric.subject:
            drops = torch.rand(len(targets), generator=generator)
            record.scores[make_score_key(metric.key)] = _make_score_entry("delta_f", drops)
    directory.write_record(record)


def _make_maps(method, targets, generator):
    if method != "corner":
        return {"values": torch.rand(len(targets), 12, 12, generator=generator)}
    values = torch.zeros(len(targets), 12, 12)
    values[:, :6, :6] = 1
    has_negative_evidence = torch.tensor(targets) == 0
    return {"values": values, "negative": -values * has_negative_evidence[:, None, None]}


def _make_score_entry(name, values, curves=None):
    return ScoreEntry(
        values={name: values.tolist()},
        curves={} if curves is None else {name: curves.tolist()},
        evaluation_count=4,
        seconds=0.01,
        reads_annotations=name != "deletion",
    )
