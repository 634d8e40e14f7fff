"""The preflight check agrees with the registries and with the full parser."""

import inspect
import shlex
from functools import partial
from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

import shapeval.data
from shapeval import ShapevalError
from shapeval.commands import builtin_names
from shapeval.commands.preflight import check_arguments, run_preflight
from shapeval.commands.settings import JobCLI
from shapeval.explainers import EXPLAINERS
from shapeval.explainers.partition import PartitionShap
from shapeval.metrics import METRICS
from shapeval.perturbations import PERTURBATIONS

CONFIG_TEXTS = {
    "bad_method.yaml": "methods: [lime, gradcma]",
    "bad_key.yaml": "metrcs: [log_odds]",
    "bad_model_key.yaml": "model: {nmae: resnet18}",
    "bad_data_key.yaml": "data: {init_args: {rnage: T}, class_path: shapeval.data.SHAPEval}",
    "good_methods.yaml": "methods: [zero]",
    "flat_keys.yaml": "methods+: [zero]\nmodel.name: cnn\ndata.limit: 3\nseed: 3",
    "late_class_path.yaml": "data: {init_args: {range: T}, class_path: SHAPEval}",
    "data_only.yaml": "class_path: SHAPEval",
}
REGISTERING_PLUGIN_SOURCE = """
from lightning import Callback
from plugins import Brightness
from shapeval.data import Folder
from shapeval.explainers import EXPLAINERS

EXPLAINERS["brightness"] = Brightness

class CustomFolder(Folder): ...
class CustomCallback(Callback): ...
"""


@pytest.fixture
def config_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in CONFIG_TEXTS.items():
        Path(name).write_text(text)


def convert_to_sets(options_by_name):
    return {name: set(options) for name, options in options_by_name.items()}


def get_field_names(factory):
    return set((factory.func if isinstance(factory, partial) else factory).model_fields)


def test_component_tables_equal_registries():
    method_options = {name: get_field_names(factory) for name, factory in EXPLAINERS.items()}
    perturbation_options = {name: get_field_names(factory) for name, factory in PERTURBATIONS.items()}
    metric_options = {name: set(inspect.signature(factory).parameters) for name, factory in METRICS.items()}
    assert convert_to_sets(builtin_names.METHOD_OPTIONS) == method_options
    assert convert_to_sets(builtin_names.PERTURBATION_OPTIONS) == perturbation_options
    assert convert_to_sets(builtin_names.METRIC_OPTIONS) == metric_options
    assert {"perturbation", *builtin_names.PARTITION_SHAP_OPTIONS} == get_field_names(PartitionShap)


def test_data_table_equals_data_classes():
    data_options = {
        name: set(ArgumentParser().add_class_arguments(cls))
        for name, cls in inspect.getmembers(shapeval.data, inspect.isclass)
        if issubclass(cls, shapeval.data.Data) and not inspect.isabstract(cls)
    }
    assert convert_to_sets(builtin_names.DATA_OPTIONS) == data_options


def test_option_table_equals_parser():
    parser_options = {
        option
        for action in JobCLI("evaluate", []).parser._actions
        for option in action.option_strings
        if option.startswith("--") and not option.startswith(("--help", "--print_", "--trainer.", "--data.", "--data:"))
    }
    appending_options = {f"{option}+" for option in builtin_names.LIST_OPTIONS}
    assert set(builtin_names.COMMAND_OPTIONS) | appending_options == parser_options


@pytest.mark.usefixtures("config_files")
@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("--methods [gradcma]", "Unknown method 'gradcma'. Did you mean gradcam"),
        ("--methods=[shap_mean]", "Did you mean shap-mean"),
        ("--methods+=shap-mpd", "Unknown perturbation 'mpd'. Did you mean mdp"),
        ("--methods [lmie] --methods+ zero", "Did you mean lime"),
        ("--methods '[{name: cpda, path: 3}]'", "Unknown cpda option 'path'. Did you mean patch"),
        ("--methods '[{name: cpda, init_args: {path: 3}}]'", "Did you mean patch"),
        ("--methods '[{name: shap-blur-5, kernl: 3}]'", "Did you mean kernel"),
        ("--methods '[{name: lime, perturbation: gray}]'", "Did you mean grey"),
        ("--metrics [logodds]", "Did you mean log_odds"),
        ("--metrics '[{name: deletion, fil: black}]'", "Did you mean fill"),
        ("--metrics '[{name: deletion, fill: blakc}]'", "Did you mean black"),
        ("--metrics '[{name: delta_f, perturbations: [mdp, blur]}]'", "Did you mean blur-K"),
        ("--method lime", "Unknown option '--method'. Did you mean --methods"),
        ("--model.nmae resnet18", "Did you mean --model.name"),
        ("--trainr.devices 2", "Did you mean --trainer"),
        ("--data.lim 3", "Did you mean limit"),
        ("--data.range T --data SHAPEval", "Unknown --data Folder option 'range'"),
        ("--config tasks --data.init_args.root images", "Unknown --data Task option 'root'"),
        ("--config bad_method.yaml", "Did you mean gradcam"),
        ("-c bad_key.yaml", "Did you mean --metrics"),
        ("--config=bad_model_key.yaml", "Did you mean --model.name"),
        ("--config bad_data_key.yaml --data Folder", "Did you mean range"),
    ],
)
def test_preflight_and_parser_both_reject(command_line, expected_message):
    with pytest.raises(ShapevalError, match=expected_message):
        check_arguments("evaluate", shlex.split(command_line))
    with pytest.raises(ShapevalError):
        JobCLI("evaluate", shlex.split(command_line))


@pytest.mark.usefixtures("config_files")
@pytest.mark.parametrize(
    "command_line",
    [
        "--methods [gradcma] --methods [gradcam]",
        "--config bad_method.yaml --methods=[]",
        "--methods [gradcma] --conf good_methods.yaml",
        "--methods [gradcma] -cgood_methods.yaml",
        "--config flat_keys.yaml --config late_class_path.yaml",
        "--methods+ '{name: shap-blur-15, max_evals: 9, kernel: 3, label: blurred}' --metrics+=[mass]",
        "--methods '[plugins.Brightness, {class_path: plugins.Brightness, label: other}]'",
        "--methods '[{name: lime, perturbation: {name: box-3}}]'",
        "--methods '[{name: gradcma}]' --methods.name gradcam",
        "--prec fp32 --model.na cnn --trainer.max_steps -1 --model.init_args.depth 3 --model.mean+ 0.5",
        "--data SHAPEval --data.range T --data.class_path Pets --data.init_args.download false",
        "--data data_only.yaml --data.range T",
        "--data.files+ cat.jpg --data.init_args '{limit: 3}' --trainer.max_epochs 3",
    ],
)
def test_preflight_and_parser_both_accept(command_line):
    check_arguments("evaluate", shlex.split(command_line))
    assert JobCLI("evaluate", shlex.split(command_line)).plan.metrics


@pytest.mark.parametrize("flag", ["--help", "-h", "--print_config", "--data.help=Pets"])
def test_preflight_leaves_print_flags_to_parser(flag):
    arguments = ["--methods", "[gradcma]", flag]
    check_arguments("evaluate", arguments)
    with pytest.raises(SystemExit, match=r"^0$"):
        JobCLI("evaluate", arguments)


@pytest.mark.parametrize(
    ("module_name", "command_line"),
    [
        ("data_plugin", "--data data_plugin.CustomFolder --methods [brightness]"),
        ("callback_plugin", "--trainer.callbacks+=callback_plugin.CustomCallback --methods [brightness]"),
        ("method_plugin", "--methods [method_plugin.Brightness,brightness]"),
    ],
)
def test_preflight_accepts_name_that_class_path_registers(tmp_path, monkeypatch, module_name, command_line):
    (tmp_path / f"{module_name}.py").write_text(REGISTERING_PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    check_arguments("evaluate", command_line.split())
    try:
        assert "brightness" in JobCLI("evaluate", command_line.split()).plan.explainers
    finally:
        EXPLAINERS.pop("brightness", None)


def test_preflight_accepts_name_that_caller_registered(monkeypatch):
    monkeypatch.setitem(EXPLAINERS, "baseline", EXPLAINERS["zero"])
    run_preflight("evaluate", ["--methods", "[baseline]"])
    assert list(JobCLI("evaluate", ["--methods", "[baseline]"]).plan.explainers) == ["baseline"]
