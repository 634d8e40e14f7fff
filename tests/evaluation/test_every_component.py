"""Every built-in method and metric matches the stored references: alone, in a group and in a permuted group."""

from functools import cache, partial

import pytest
import torch
from assertions import assert_close_to_peak
from reference_cases import (
    METHODS,
    METRICS,
    SEED,
    TARGETS,
    create_reference_classifier,
    create_reference_samples,
    create_reference_set,
    get_stored_tensors,
)

from shapeval.evaluation import Evaluator, Plan
from shapeval.explainers import EXPLAINERS
from shapeval.metrics import METRICS as METRIC_REGISTRY
from shapeval.metrics import get_metrics
from shapeval.perturbations import PERTURBATIONS

GROUPINGS = {"alone": [[0], [1], [2]], "group": [[0, 1, 2]], "permuted": [[2, 0, 1]]}
# A long job gets the optimised backends, whatever the samples that the test then evaluates.
JOB_SIZES = {"eager": 3, "optimised": 10**6}
BATCH_SIZE = 16
# Release 0.1.0 lacks these, so their own tests hold their oracles, and here they must agree between the groupings.
NEW_METHODS = {
    "mask-ascent": {"name": "mask-ascent", "steps": 1},  # Further steps amplify rounding errors at the ReLUs.
    **{name: {"name": name, "max_evals": 60} for name in ("shap-road", "rise", "hsic")},
    **{name: {"name": name} for name in ("layercam", "scorecam", "captum-InputXGradient", "captum-GradientShap")},
}
# These need another model or a checkpoint, so their own tests compare the groupings.
SEPARATE_METHODS = {"auto", "maps", "rollout", "chefer", "libra", "fastshap", "cxplain"}
NEW_METRICS = [
    *({"name": "faithfulness", "steps": 4}, {"name": "faithfulness_correlation", "subsets": 10}),
    *("grid_pointing", "randomisation", {"name": "stability", "draws": 2}),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module", params=JOB_SIZES)
def job(request, device):
    """Return a function that gives the classifier, and the job's sample count. A reused classifier keeps backends."""
    get_classifier = partial(create_reference_classifier, device)
    return get_classifier if request.param == "eager" else cache(get_classifier), JOB_SIZES[request.param]


def run_groupings(job, methods, metrics, precision="fp32"):
    """Return, by grouping, the outcome of each sample in its original order."""
    get_classifier, sample_count = job
    samples = create_reference_samples()
    maps = get_stored_tensors("inputs/")["maps"]
    plan = Plan(methods, metrics, TARGETS, precision=precision, batch_size=BATCH_SIZE, seed=SEED)
    results = {}
    for name, groups in GROUPINGS.items():
        evaluator = Evaluator(plan, get_classifier(), create_reference_set(), samples[0], sample_count=sample_count)
        evaluator.check_plan()
        method_steps, metric_steps = evaluator.create_steps()
        step = (metric_steps or method_steps)[0]
        outcomes = {}
        for indices in groups:
            with evaluator.open_group([samples[index] for index in indices]) as queries:
                evaluator.announce_work([(step, queries)], len(queries))
                if not metrics:
                    group_outcomes = evaluator.explain(step, queries)
                else:
                    group_outcomes = evaluator.measure(step, queries, list(maps[indices]), *method_steps)
                outcomes |= {indices[position]: outcome for position, outcome in group_outcomes}
        results[name] = [outcomes[index] for index in range(len(samples))]
    assert not [backend for backend in evaluator.backends if backend.fallback_reason]
    return results


def assert_same_costs(results):
    assert len({tuple(outcome.evaluation_count for outcome in outcomes) for outcomes in results.values()}) == 1


def test_cases_cover_every_builtin():
    names = {spec["name"] for spec in (METHODS | NEW_METHODS).values()}
    assert EXPLAINERS.keys() - names == SEPARATE_METHODS
    assert {f"shap-{name}".replace("-K", "-5") for name in PERTURBATIONS} <= names
    covered_types = {type(metric) for metric in get_metrics(METRICS + NEW_METRICS).values()}
    assert covered_types == {type(metric) for metric in get_metrics(METRIC_REGISTRY).values()}


@pytest.mark.parametrize("label", METHODS)
def test_method_matches_reference_in_any_group(job, device, label):
    expected = get_stored_tensors(f"methods/{label}/")
    results = run_groupings(job, [METHODS[label]], [])
    assert_same_costs(results)
    if label == "smoothgrad" and device == "cuda":  # CUDA's generator draws other noise.
        expected = {"values": torch.stack([outcome.get_value().values for outcome in results["alone"]])}
    for outcomes in results.values():
        attributions = [outcome.get_value() for outcome in outcomes]
        for name, tensor in expected.items():
            actual = torch.stack([(item.extras | {"values": item.values})[name] for item in attributions])
            assert_close_to_peak(actual, tensor, 2e-4)


@pytest.mark.parametrize("label", get_metrics(METRICS))
def test_metric_matches_reference_in_any_group(job, label):
    results = run_groupings(job, [], [get_metrics(METRICS)[label]])
    assert_same_costs(results)
    for outcomes in results.values():
        for kind in ("scores", "curves"):
            tables = [getattr(outcome.get_value(), kind) for outcome in outcomes]
            actual = {name: torch.stack([table[name] for table in tables]) for name in tables[0]}
            torch.testing.assert_close(actual, get_stored_tensors(f"metrics/{label}/{kind}/"), rtol=1e-6, atol=5e-6)


@pytest.mark.parametrize("label", NEW_METHODS)
def test_new_method_does_not_depend_on_group(job, label):
    results = run_groupings(job, [NEW_METHODS[label]], [])
    maps = {name: torch.stack([item.get_value().values for item in outcomes]) for name, outcomes in results.items()}
    assert_close_to_peak(maps["group"], maps["alone"], 2e-4)
    assert_close_to_peak(maps["permuted"], maps["alone"], 2e-4)


@pytest.mark.parametrize("label", get_metrics(NEW_METRICS))
def test_new_metric_does_not_depend_on_group(job, label):
    results = run_groupings(job, [METHODS["lime"]], [get_metrics(NEW_METRICS)[label]])
    assert_same_costs(results)
    scores = {name: [outcome.get_value().scores for outcome in outcomes] for name, outcomes in results.items()}
    assert any(scores["alone"])
    for name in "group", "permuted":
        torch.testing.assert_close(scores[name], scores["alone"], rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("label", METHODS)
def test_fp16_maps_do_not_depend_on_group(label):
    results = run_groupings((lambda: create_reference_classifier("cuda"), 3), [METHODS[label]], [], precision="fp16")
    maps = {name: torch.stack([item.get_value().values for item in outcomes]) for name, outcomes in results.items()}
    assert_close_to_peak(maps["group"], maps["alone"], 1e-4)
    assert_close_to_peak(maps["permuted"], maps["alone"], 1e-4)
