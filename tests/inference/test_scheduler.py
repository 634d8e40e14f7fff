"""Batching across samples, checked by counts on a stub model."""

import os
import threading

import cv2
import pytest
import torch
from torch import nn

import shapeval
from shapeval import Classifier, ShapevalError
from shapeval.evaluation import Evaluator, Plan, ResultWriter, RunEvaluator
from shapeval.explainers import superpixels
from shapeval.inference import Predictor, ScoreRequest, gather_tasks, run_lockstep, wait_for_result
from shapeval.reference import Reference
from shapeval.sample import Sample
from shapeval.storage import SampleDirectory
from shapeval.transfer import Download

DEFAULT_METHODS = ["shap-mean", "lime", "gradcam", "random", "centre"]
DEFAULT_METRICS = ["relevance_gain", {"name": "relevance_gain", "fill": "blur-51"}]


def create_images(count, size=16):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0))


def create_stub_classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 2, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)
    return Classifier(nn.Sequential(*layers).eval(), 0, 1)


def create_numbered_request(first, item_count, copy_count=1):
    """Request constant images, whose value is ``first`` plus their row index."""

    def make_images(items):
        rows = torch.arange(items.start * copy_count, items.stop * copy_count) + float(first)
        return rows.view(-1, 1, 1, 1).expand(-1, 1, 2, 2)

    return ScoreRequest(item_count, make_images, torch.tensor([0]), copy_count)


def create_mean_predictor(batch_sizes, batch_size, predict=lambda images: images.mean((2, 3))):
    classifier = Classifier(predict, 0, 1, head="scores")
    return Predictor(classifier, torch.zeros(1, 2, 2), batch_size=batch_size, on_batch=batch_sizes.append)


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the size of every counted batch."""
    sizes = []
    add_evaluations = Predictor.add_evaluations

    def record_batch(predictor, image_count):
        sizes.append(image_count)
        add_evaluations(predictor, image_count)

    monkeypatch.setattr(Predictor, "add_evaluations", record_batch)
    return sizes


def run_default_evaluation(run_path, sample_count, batch_size):
    samples = [Sample(str(index), image) for index, image in enumerate(create_images(sample_count))]
    plan = Plan(DEFAULT_METHODS, DEFAULT_METRICS, batch_size=batch_size)
    evaluator = Evaluator(plan, create_stub_classifier(), Reference.from_mean(), samples[0], sample_count=0)
    with ResultWriter() as writer:
        run_evaluator = RunEvaluator(evaluator, *evaluator.create_steps(), run_path, writer)
        for sample in samples:
            run_evaluator.add_sample(sample)
        run_evaluator.flush()
    records = [SampleDirectory(run_path, sample.name).read_record() for sample in samples]
    assert [(len(record.maps), len(record.scores)) for record in records] == [(5, 10)] * sample_count


def test_compute_scores_packs_requests_and_averages_copies():
    sizes = []
    predictor = create_mean_predictor(sizes, batch_size=4)
    requests = [
        create_numbered_request(0, 3),
        create_numbered_request(10, 2, copy_count=5),
        create_numbered_request(50, 1),
    ]
    with predictor.activate():
        scores = predictor.compute_scores(requests)
    assert [part.flatten().tolist() for part in scores] == [[0, 1, 2], [12, 17], [50]]
    assert sizes == [4, 4, 4, 2]


def test_run_lockstep_interleaves_rounds_and_host_work():
    sizes = []
    predictor = create_mean_predictor(sizes, batch_size=6)

    def double_repeatedly(value, round_count):
        for _ in range(round_count):
            future = predictor.submit_to_host(float, value)
            scores, addend = yield from gather_tasks(
                wait_for_result(create_numbered_request(value, 2)), wait_for_result(future)
            )
            value = float(scores[0]) + addend
        return value

    with predictor.activate():
        results = run_lockstep(predictor, [double_repeatedly(1, 3), double_repeatedly(3, 1), double_repeatedly(5, 2)])
    assert results == [8, 6, 20]
    assert sizes == [6, 4, 2]


def test_out_of_memory_halves_batch_and_keeps_scores():
    def predict(images):
        if len(images) > 5:
            raise torch.OutOfMemoryError
        return images.mean((2, 3))

    predictor = create_mean_predictor([], batch_size=16, predict=predict)
    with predictor.activate():
        scores = predictor.compute_scores([create_numbered_request(0, 7), create_numbered_request(7, 14)])
    assert torch.cat(scores).flatten().tolist() == list(range(21))
    assert (predictor.get_batch_size(), predictor.evaluation_count) == (4, 21)


def test_out_of_memory_on_one_image_raises():
    def predict(images):
        raise torch.OutOfMemoryError

    with pytest.raises(ShapevalError, match="batch of one image"):
        shapeval.explain(predict, create_images(1))


def test_default_evaluation_fills_batches_with_one_synchronisation_each(tmp_path, batch_sizes, monkeypatch):
    synchronisations = []
    synchronize = Download.synchronize
    monkeypatch.setattr(Download, "synchronize", lambda self: synchronisations.append(synchronize(self)))
    run_default_evaluation(tmp_path, sample_count=64, batch_size=256)
    assert sum(size for size in batch_sizes if size == 256) >= 0.9 * sum(batch_sizes)
    assert 0 < len(synchronisations) <= len(batch_sizes)


def test_default_evaluation_scores_each_endpoint_once(tmp_path, batch_sizes):
    run_default_evaluation(tmp_path, sample_count=2, batch_size=64)
    shap_count = 998  # At 16 px, it has more terms to refine than its budget allows.
    # The original, the image with everything removed under each fill, three methods, and ten pairs of inner curves.
    # One more evaluation selects the example's targets, to size the groups.
    assert sum(batch_sizes) == 1 + 2 * (1 + 2 + shap_count + 1000 + 1 + 10 * 2 * 49)


def test_host_work_runs_off_feeding_thread(tmp_path, monkeypatch):
    thread_names = {}

    def record_thread(owner, name):
        function = getattr(owner, name)

        def wrapper(*args, **kwargs):
            thread_names.setdefault(name, set()).add(threading.current_thread().name)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, wrapper)

    for owner, name in [(superpixels, "segment_image"), (cv2, "GaussianBlur"), (cv2, "inpaint"), (os, "fsync")]:
        record_thread(owner, name)
    run_default_evaluation(tmp_path, sample_count=1, batch_size=64)
    shapeval.explain(create_stub_classifier(), create_images(1), "shap-telea", max_evals=8)
    assert len(thread_names) == 4
    assert not any(threading.current_thread().name in names for names in thread_names.values())


@pytest.mark.parametrize(
    "method",
    [
        {"name": "shap-telea", "max_evals": 4},
        {"name": "kernel-shap", "segments": 2, "max_evals": 6},
        {"name": "lime", "max_evals": 4},
        *({"name": name, "patch": 8, "stride": 8} for name in ("occlusion", "cpda")),
        {"name": "pda", "patch": 8, "stride": 8, "samples": 1},
        {"name": "integrated-gradients", "steps": 2},
        *({"name": name, "samples": 2} for name in ("smoothgrad", "gradient-shap", "smooth-gradcam-pp")),
        {"name": "deep-shap", "backgrounds": 1},
        *({"name": name} for name in ("gradient", "guided-backprop", "gradcam", "gradcam-pp", "eigencam")),
    ],
    ids=lambda method: method["name"],
)
def test_batches_span_images(method, batch_sizes):
    shapeval.explain(create_stub_classifier(), create_images(16), method, batch_size=128)
    assert batch_sizes[-1] >= 16
    assert len(batch_sizes) <= 5


def test_failing_sample_does_not_fail_its_group():
    images = create_images(3)
    images[1] = 0

    def predict(batch):
        return batch.amax((2, 3)).log()

    samples = [Sample(str(index), image) for index, image in enumerate(images)]
    plan = Plan([{"name": "occlusion", "patch": 8}], target=0)
    evaluator = Evaluator(plan, Classifier(predict, 0, 1), Reference.from_mean(), samples[0])
    with evaluator.open_group(samples) as queries:
        outcomes = dict(evaluator.explain(evaluator.create_steps()[0][0], queries))
    assert [outcome.error is None for outcome in outcomes.values()] == [True, False, True]
    assert "NaN or infinity" in str(outcomes[1].error)
