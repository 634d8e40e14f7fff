"""A plug-in's fingerprint changes with everything that it can reach, and with nothing else."""

import sys
from importlib import invalidate_caches, metadata

import pytest
import torch
from cli_helpers import start_process, wait_for_exit

from shapeval import Explainer, ShapevalError, fingerprint
from shapeval.evaluation import Plan
from shapeval.evaluation.dependencies import hash_dependencies, hash_model_code
from shapeval.fingerprint import compute_fingerprint

HEADER = """
import dataclasses, enum, functools, logging, os, re, threading, typing
import cv2, numpy as np, torch, shapeval
from torch.nn.functional import relu
from shapeval.metrics import Metric, get_metrics
"""
EXPLAINER = """
class Custom(shapeval.Explainer):
    option: typing.Any = None
    def attribute(self, query):
        return helper(query.image)
component = Custom(option=globals().get("option"))
"""
SOURCES = {
    "helper": "def helper(x): return x * VALUE",
    "constant": "SCALE = {'a': [VALUE]}\ndef helper(x): return [x * SCALE[key] for key in 'a']",
    "default": "def helper(x, scale=VALUE): return x * scale",
    "closure": "def make(scale): return lambda x: x * scale\nhelper = make(VALUE)",
    "partial": "helper = functools.partial(torch.mul, other=VALUE)",
    "decorator": "@torch.no_grad()\n@functools.cache\ndef helper(x): return relu(x) * VALUE",
    "recursion": "def helper(x): return other(x)\ndef other(x): return helper(x) * VALUE",
    "lookup": "def scale(x): return VALUE\ndef helper(x): return globals()['scale'](x)",
    "tensor": "option = torch.zeros(5000)\noption[2500] = VALUE",
    "array": "option = np.zeros(5000)\noption[2500] = VALUE",
    "module": "torch.manual_seed(VALUE)\noption = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())",
    "dataclass": "@dataclasses.dataclass(slots=True)\nclass Settings:\n  scale: int\noption = Settings(VALUE)",
    "enum": "class Mode(enum.Enum):\n  FAST = VALUE\noption = Mode.FAST",
    "namedtuple": "class Pair(typing.NamedTuple):\n  scale: int\noption = Pair(VALUE)",
    "property": "class Settings:\n  @property\n  def scale(self): return VALUE\noption = Settings()",
    "opaque": "option = logging.getLogger('a'), threading.Lock(), re.compile('a'), np.exp, cv2.blur, torch.half, VALUE",
    "set": "option = {'a', 'b', 'c', 'VALUE'}",
    "file": "np.save('weights.npy', VALUE)\ndef helper(x): return np.load('weights.npy')",
}
SOURCES = {name: source + EXPLAINER for name, source in SOURCES.items()} | {
    "base class": """
class Base(shapeval.Explainer):
    def attribute(self, query): return VALUE
class Custom(Base): pass
component = Custom()""",
    "metric attribute": """
class Custom(Metric):
    def measure(self, query, maps): return self.scale
component = Custom({"score": True})
component.scale = torch.tensor(VALUE)""",
    "perturbation of a built-in metric": """
class Fill(shapeval.Perturbation):
    def filler(self, image, reference): return lambda removed: VALUE
[component] = get_metrics([{"name": "deletion", "fill": Fill()}]).values()""",
}


def hash_source(source, value=1):
    """Run ``source`` as a notebook does, without a file, and hash its ``component``."""
    namespace = {"__name__": "__main__"}
    exec(HEADER + source.replace("VALUE", str(value)), namespace)
    return hash_dependencies(namespace["component"], None)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", SOURCES)
def test_fingerprint_follows_reachable_value(name):
    assert hash_source(SOURCES[name], 1) == hash_source("\n\n" + SOURCES[name], 1) != hash_source(SOURCES[name], 2)


def test_fingerprint_is_equal_in_another_process(tmp_path):
    script = "from runpy import run_path; import sys; module = run_path(sys.argv[1]);"
    script += "print(*map(module['hash_source'], module['SOURCES'].values()))"
    output = wait_for_exit(start_process("-c", script, __file__, cwd=tmp_path, env={"PYTHONHASHSEED": "1"}))
    assert output.splitlines()[-1].split() == [hash_source(source) for source in SOURCES.values()]


@pytest.mark.parametrize(
    "source",
    [
        "import local_scales\ndef helper(x): return local_scales.scale(x)",
        "def helper(x):\n  from local_scales import scale\n  return scale(x)",
    ],
)
def test_fingerprint_follows_imported_user_module(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    hashes = []
    for value in (1, 1, 2):
        (tmp_path / "local_scales.py").write_text(f"def scale(x): return x * {value}")
        invalidate_caches()
        hashes.append(hash_source(source + EXPLAINER))
        del sys.modules["local_scales"]
    assert hashes[0] == hashes[1] != hashes[2]


def test_fingerprint_follows_version_of_used_package(monkeypatch):
    sources = [f"def helper(x): return {call}(x){EXPLAINER}" for call in ("np.exp", "torch.exp")]
    previous = list(map(hash_source, sources))
    monkeypatch.setattr(fingerprint, "_find_version", fingerprint._find_version.__wrapped__)
    get_version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99" if name == "numpy" else get_version(name))
    assert hash_source(sources[0]) != previous[0]
    assert hash_source(sources[1]) == previous[1]


def test_uninspectable_object_never_matches():
    generator = (value for value in range(3))
    assert compute_fingerprint(generator) != compute_fingerprint(generator)


class WithOption(Explainer):
    option: object

    def attribute(self, query):
        raise NotImplementedError


def test_seed_description_omits_object_addresses():
    explainers = [WithOption(option=[object()]) for _ in range(2)]
    assert explainers[0].describe() == explainers[1].describe()


def test_plan_rejects_one_label_with_different_tensors():
    with pytest.raises(ShapevalError, match="listed twice"):
        Plan([WithOption(option=torch.zeros(2)), WithOption(option=torch.ones(2))])


def test_model_code_hash_covers_user_submodule():
    def hash_model(expression):
        namespace = {"__name__": "__main__"}
        exec(f"import torch\nclass Gate(torch.nn.Module):\n  def forward(self, x): return {expression}", namespace)
        return hash_model_code(torch.nn.Sequential(namespace["Gate"]()))

    assert hash_model("x * x") == hash_model("x * x") != hash_model("x * x.detach()")
