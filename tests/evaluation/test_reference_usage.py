"""A method or metric that keeps its key after the reference set has changed must not read that set."""

import torch
from plugins import TinyClassifier

from shapeval import Classifier
from shapeval.evaluation import Evaluator, Plan, Step
from shapeval.evaluation.dependencies import hash_dependencies
from shapeval.explainers import EXPLAINERS
from shapeval.reference import Reference
from shapeval.sample import Sample

UNSUITABLE_METHODS = ("auto", "maps", "fastshap", "cxplain", "rollout", "chefer", "libra")
"""These need a file or a transformer. test_transformers.py covers the last three."""


def test_reference_free_components_run_without_reference():
    fills = ["mdp", "median-dp", "black", "blur-5", "box-5", "telea", "mean", "marginal"]
    methods = [name for name in EXPLAINERS if name not in UNSUITABLE_METHODS] + [f"shap-{fill}" for fill in fills]
    plan = Plan(methods, ["residual", "residual_positive", "pointing", "mass", {"name": "deletion", "fill": "black"}])
    image = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
    sample = Sample("a", image, mask=image[0] > 0.5, truth=image)
    evaluator = Evaluator(plan, Classifier(TinyClassifier(), 0.5, 0.25), Reference.from_mean(), sample)
    free_methods = {label: method for label, method in plan.explainers.items() if not hash_dependencies(method, "new")}
    assert {"gradcam", "shap-mdp"} <= free_methods.keys()
    assert free_methods.keys().isdisjoint({"shap-mean", "shap-marginal", "pda", "integrated-gradients"})
    with evaluator.open_group([sample]) as queries:
        queries[0].reference = None
        for label, method in free_methods.items():
            assert next(evaluator.explain(Step(label, method), queries))[1].error is None, label
        for label, metric in plan.metrics.items():
            assert hash_dependencies(metric, "new") is None
            assert next(evaluator.measure(Step(label, metric), queries, [image[:1]]))[1].error is None, label
