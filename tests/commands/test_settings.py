"""JobCLI and the packaged configs."""

from importlib.resources import files

import pytest
import yaml
from cli_helpers import run_cli

from shapeval import ShapevalError
from shapeval.commands.preflight import check_arguments
from shapeval.commands.settings import JobCLI

CONFIG_TEXTS = {
    path.name: path.read_text() for path in files("shapeval.configs").iterdir() if path.name.endswith(".yaml")
}


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ("background:", "background is empty"),
        ("wandb:", "wandb is empty"),
        ("methods:", "methods is empty"),
        ("data: {init_args: {batch_size: }}", "data.init_args.batch_size is empty"),
        ("data: {init_args: {limt: 3}}", "^Parser key \"data\": Option 'limt' is not accepted$"),
        ("batch_size: many", "^Parser key \"batch_size\": Expected a <class 'int'>. Given value: many$"),
    ],
)
def test_job_cli_names_invalid_config_key(tmp_path, config_text, expected_message):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(f"patience: 2\n{config_text}")
    with pytest.raises(ShapevalError, match=expected_message):
        JobCLI("evaluate", ["--config", str(config_path)])


@pytest.mark.parametrize("config_name", sorted(CONFIG_TEXTS))
def test_packaged_config_parses(config_name):
    command = CONFIG_TEXTS[config_name].removeprefix("# ").partition(":")[0]
    arguments = ["--config", f"configs/{config_name}"]
    check_arguments(command, arguments)
    plan = JobCLI(command, arguments).plan
    assert plan.explainers or plan.metrics


def test_evaluate_configs_do_not_inherit_default_metrics():
    configs = {name: yaml.safe_load(text) for name, text in CONFIG_TEXTS.items() if text.startswith("# evaluate")}
    assert "cpda_figure4.yaml" in configs
    assert [name for name, config in configs.items() if "metrics" not in config] == []


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_help_lists_trainer_options_last(capsys, command):
    assert run_cli(command, "--help") == 0
    help_text = capsys.readouterr().out
    options = ["--model.name", "--data ", "--methods", "--out ", "--trainer"]
    offsets = [help_text.index(f"\n  {option}") for option in options]
    assert offsets == sorted(offsets)
    assert help_text.index("--trainer") > offsets[-1]


@pytest.mark.parametrize("names", [["no", "yes"], ["010", "08"], ["1.10", "1.1"], ["null", "1_000"], ["12:30", "1e3"]])
def test_class_names_and_target_keep_their_text(names, tmp_path):
    text = f"[{', '.join(names)}]"
    config_path = tmp_path / "config.yaml"
    config_path.write_text(
        f"model:\n  class_names: {text}\ndata:\n  init_args:\n    class_names: {text}\ntarget: {text}"
    )
    direct_cli = JobCLI("evaluate", ["--model.class_names", text, f"--data.class_names={text}", "--target", text])
    dump_path = tmp_path / "dump.yaml"
    dump_path.write_text(direct_cli.dump_config())
    for cli in [direct_cli, *(JobCLI("evaluate", ["--config", str(path)]) for path in (config_path, dump_path))]:
        assert cli.model_config.class_names == names
        assert cli.data.output_names == names
        assert cli.plan.target == names


@pytest.mark.parametrize(("text", "expected"), [("1", 1), ("[0, 2]", [0, 2]), ("007", "007"), ("no", "no")])
def test_target_converts_only_plain_integers(text, expected):
    assert JobCLI("evaluate", ["--target", text]).plan.target == expected


def test_numeric_target_selects_class_of_that_name(workspace):
    options = ["--model.class_names", "[1, 2, 3]", "--target", "[1, 3]", "--methods", "[centre]", "--data.limit", 1]
    assert workspace.run_evaluate("run", *options, "--metrics", "[log_odds]") == 0
    record_path = next(workspace.path.glob("run/samples/*/record.json"))
    assert yaml.safe_load(record_path.read_text())["targets"] == [0, 2]


def test_config_with_repeated_key_is_rejected(tmp_path):
    (tmp_path / "config.yaml").write_text("model:\n  size: 8\nmodel:\n  name: cnn\n")
    with pytest.raises(ShapevalError, match="key 'model' again in line 3"):
        JobCLI("evaluate", ["--config", str(tmp_path / "config.yaml")])


@pytest.mark.parametrize(
    ("option", "template"),
    [
        ("--data", "{class_path: os.mkdir, init_args: {path: marker}}"),
        ("--data", "{class_path: numpy.savetxt, init_args: {fname: marker, X: [1]}}"),
        ("--model.init_args", "{a: {class_path: logging.FileHandler, init_args: {filename: marker}}}"),
        ("--model.init_args", "{a: [{class_path: tifffile.TiffWriter, dict_kwargs: {}, init_args: {file: marker}}]}"),
        ("--methods", "[{class_path: tifffile.TiffWriter, init_args: {file: marker}}]"),
    ],
)
def test_nested_class_path_does_not_construct_arbitrary_object(option, template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShapevalError, match=r"standard library|subclass of"):
        JobCLI("evaluate", [option, template])
    assert not (tmp_path / "marker").exists()


def test_nested_class_path_constructs_modules_and_trainer_components():
    arguments = ["--model.init_args", "{net: {class_path: torch.nn.Flatten}}", "--trainer.callbacks+", "Timer"]
    cli = JobCLI("evaluate", arguments)
    assert type(cli.model_config.init_args["net"]).__name__ == "Flatten"
    assert "Timer" in [type(callback).__name__ for callback in cli.trainer.callbacks]
