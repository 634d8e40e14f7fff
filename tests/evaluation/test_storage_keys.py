"""Storage keys, which also seed the random draws, equal those of format 1."""

import json

import pytest
from reference_cases import REFERENCE_DIRECTORY

from shapeval import Explainer
from shapeval.evaluation import Plan, Step
from shapeval.evaluation.plan import create_method_entry, create_metric_entry
from shapeval.explainers import EXPLAINERS, get_explainers
from shapeval.explainers.controls import Random
from shapeval.metrics import Measurement, Metric
from shapeval.options import describe_class, is_plugin
from shapeval.perturbations import Perturbation

EXPECTED = json.loads((REFERENCE_DIRECTORY / "keys.json").read_text())
METHODS_AFTER_FORMAT_1 = [
    *("auto", "rise", "hsic", "layercam", "scorecam", "rollout", "chefer", "libra", "mask-ascent"),
    *("fastshap", "cxplain"),
]
METRICS = [
    *("residual", "residual_positive", "delta_f", "log_odds", "relevance_gain", "pointing", "mass"),
    {"name": "relevance_gain", "fill": "blur-51"},
]


def list_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *list_subclasses(child))]


@pytest.mark.parametrize("kind", ["methods", "metrics"])
def test_keys_equal_format_1(kind):
    plan = Plan(list(EXPECTED["methods"]), METRICS)
    components = plan.explainers if kind == "methods" else plan.metrics
    create_entry = create_method_entry if kind == "methods" else create_metric_entry
    entries = {label: create_entry(Step(label, component)) for label, component in components.items()}
    actual = {label: {"key": entry.key, "options": entry.options} for label, entry in entries.items()}
    assert actual == EXPECTED[kind]
    assert EXPLAINERS.keys() - EXPECTED["methods"].keys() == {"maps", *METHODS_AFTER_FORMAT_1}


@pytest.mark.parametrize("base", [Explainer, Perturbation, Metric])
def test_builtin_classes_have_unique_cache_names(base):
    builtins = [cls for cls in list_subclasses(base) if not is_plugin(cls)]
    names = [vars(cls)["cache_name"] for cls in builtins if all(map(is_plugin, cls.__subclasses__()))]
    assert len(set(names)) == len(names) > 3


def test_key_survives_class_rename():
    renamed = type("UniformNoise", (), {"__module__": "shapeval.explainers", "cache_name": "Random"})
    assert describe_class(renamed) == {"class": "Random"}


def test_cache_version_changes_key(monkeypatch):
    monkeypatch.setattr(Random, "cache_version", 2, raising=False)
    assert Random().describe() == {"class": "Random", "version": 2}


def test_added_option_enters_key_only_when_set():
    class Scaled(Random):
        added_options = ("scale",)
        scale: float = 1.0

    assert "scale" not in Scaled().describe()
    assert Scaled(scale=2).describe()["scale"] == 2


def test_plugin_does_not_inherit_cache_name():
    class Custom(Random):
        pass

    [explainer] = get_explainers([Custom()]).values()
    assert explainer.describe()["class"] == "Custom"


def test_plugin_metric_key_includes_constructor_arguments():
    class TopK(Metric):
        def __init__(self, k, threshold=0.5):
            super().__init__({"top_k": True}, threshold=threshold)
            self.k = k

        def measure(self, query, maps):
            return Measurement({"top_k": maps.flatten(1).topk(self.k).values.mean(1)})

    assert Step("top_k", TopK(1)).key == Step("top_k", TopK(k=1)).key != Step("top_k", TopK(k=9)).key
