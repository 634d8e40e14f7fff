"""A rerun gives the results of a new run after files have changed or been damaged, and harms no file of the user's."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from cli_helpers import FAST_OPTIONS, assert_same_scores, run_cli, start_process, wait_for_exit
from lightning import LightningModule, Trainer
from PIL import Image
from plugins import TinyClassifier
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from shapeval.callbacks import Explain
from shapeval.commands.import_path import allow_local_imports
from shapeval.data import Folder
from shapeval.storage import RunDirectory, SampleDirectory
from shapeval.text import strip_absolute_paths

CHEAP_OPTIONS = ("--methods", "[centre]", "--metrics", "[log_odds]")
MARGINAL_OPTIONS = ("--methods", "[{name: shap-marginal, max_evals: 10}, gradient]", "--metrics", "[log_odds]")
PLUGIN_SOURCE = """
import shapeval

def weigh(image):
    return {expression}

class Custom(shapeval.Explainer):
    def attribute(self, query):
        return weigh(query.image)
"""


class NanOnBlack(TinyClassifier):
    def forward(self, images):
        return super().forward(images) + (images.mean((1, 2, 3)) + 1.9).log()[:, None]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def run_train(*extra_arguments):
    options = ["--config", "finetune", "--data", "Folder", "--data.root", "images", "--model.name", "cnn"]
    options += ["--model.size", 24, "--trainer.max_epochs", 1, *CHEAP_OPTIONS, *FAST_OPTIONS]
    return run_cli("train", *options, "--out", "training", *extra_arguments)


def evaluate_checkpoint(run_name, *extra_arguments):
    options = ["--model.name", "training/checkpoints/best.ckpt", "--data.root", "images", *CHEAP_OPTIONS]
    return run_cli("evaluate", *options, *FAST_OPTIONS, "--out", run_name, *extra_arguments)


@pytest.fixture
def run_plugin(workspace, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_run(expression, *extra_arguments):
        Path("edited_plugin.py").write_text(PLUGIN_SOURCE.format(expression=expression))
        options = ["--methods", "[{class_path: edited_plugin.Custom}]", "--metrics", "[]", *extra_arguments]
        result = workspace.run_evaluate("run", *options)
        sys.modules.pop("edited_plugin", None)
        return result

    return write_and_run


def test_resume_reuses_unchanged_plugin_and_recomputes_edited_helper(workspace, run_plugin):
    assert run_plugin("image[:1]") == 0
    costs = workspace.load_run("run").costs
    assert run_plugin("image[:1]") == 0
    assert workspace.load_run("run").costs.equals(costs)
    assert run_plugin("-image[:1]") == 0
    run = workspace.load_run("run")
    torch.testing.assert_close(run.maps("a/0.png", "Custom"), -run.image("a/0.png")[:1])


def test_debug_prints_plugin_traceback(run_plugin, capsys):
    assert run_plugin("1 / 0") == 3
    assert "in weigh" not in capsys.readouterr().err
    assert run_plugin("1 / 0", "--debug") == 3
    assert "line 5, in weigh" in capsys.readouterr().err
    assert "--debug" in run_plugin("0\n1 / 0")
    assert "Traceback" not in capsys.readouterr().err
    assert "ZeroDivisionError" in run_plugin("0\n1 / 0", "--debug")
    assert 'edited_plugin.py", line 6' in capsys.readouterr().err


def test_resume_recomputes_after_model_code_change_that_keeps_logits(workspace, monkeypatch):
    options = ["--methods", "[gradient]", "--metrics", "[]", "--output", "logit"]
    assert workspace.run_evaluate("run", *options) == 0
    previous_maps = workspace.load_run("run").maps("a/0.png", "gradient")
    monkeypatch.setattr(TinyClassifier, "forward", lambda self, x: 8 * self.layers(2 * x - x.detach()))
    assert workspace.run_evaluate("run", *options) == 0
    torch.testing.assert_close(workspace.load_run("run").maps("a/0.png", "gradient"), 2 * previous_maps)


def test_resume_recomputes_only_users_of_changed_reference_image(workspace):
    assert workspace.run_evaluate("run", *MARGINAL_OPTIONS) == 0
    previous_costs = workspace.load_run("run").costs
    workspace.add_image("b/1.png", seed=99)
    assert workspace.run_evaluate("run", *MARGINAL_OPTIONS) == 0
    assert workspace.run_evaluate("fresh", *MARGINAL_OPTIONS) == 0
    assert_same_scores(workspace.path / "fresh", workspace.path / "run")
    assert previous_costs.merge(workspace.load_run("run").costs)["method"].tolist() == ["gradient"] * 6


@pytest.mark.parametrize("is_version_0_1", [False, True])
def test_added_method_uses_initial_reference_after_dataset_grows(workspace, is_version_0_1):
    assert workspace.run_evaluate("fresh", *MARGINAL_OPTIONS) == 0
    assert workspace.run_evaluate("run", *CHEAP_OPTIONS) == 0
    tensors = load_file("run/reference.safetensors")
    assert set(tensors) == {"colour", "cell"}
    if is_version_0_1:
        samples = [item.name for item in Folder("images").list_reference_candidates()]
        images = torch.stack([workspace.load_run("run").image(sample) for sample in samples])
        save_file(tensors | {"images": (images * 255).round().byte()}, "run/reference.safetensors")
        RunDirectory(Path("run")).update_manifest(reference=None, model_code_hash=None)
    workspace.create_images(10)
    assert workspace.run_evaluate("run", *MARGINAL_OPTIONS) == 0
    run = workspace.load_run("run")
    expected = workspace.load_run("fresh").maps("a/0.png", "shap-marginal")
    torch.testing.assert_close(run.maps("a/0.png", "shap-marginal"), expected)
    assert run.manifest.reference.changed_hash is None


@pytest.mark.parametrize("damage", [truncate_file, Path.unlink])
def test_resume_restores_damaged_files(workspace, damage):
    shutil.copytree("images", "masks")
    for path in Path("masks").rglob("*.png"):
        Image.new("L", (32, 32), 255).save(path)
    options = [*CHEAP_OPTIONS, "--data.masks", "masks"]
    assert workspace.run_evaluate("run", *options) == 0
    shutil.copytree("run", "intact")
    run = workspace.load_run("run")
    names = ["record.json", "image.png", "truth.safetensors", f"{run.manifest.methods['centre'].key}.safetensors"]
    paths = [SampleDirectory(run.path, run.samples.index[index]).path / name for index, name in enumerate(names)]
    paths.append(run.path / "reference.safetensors")
    contents = [path.read_bytes() for path in paths]
    for path in paths:
        damage(path)
    assert run_cli("report", "run", "--pictures", "png") == 0
    assert workspace.run_evaluate("run", *options) == 0
    assert [path.read_bytes() for path in paths[1:]] == contents[1:]
    assert_same_scores(workspace.path / "intact", run.path)
    assert len(run.costs.merge(workspace.load_run("run").costs)) == 7 - 2

    damage(run.path / "manifest.json")
    assert workspace.run_evaluate("run", *options) == 0
    assert_same_scores(workspace.path / "intact", run.path)
    assert len(list(run.path.glob("replaced/*/samples/*/record.json"))) == 7


@pytest.mark.parametrize("run_name", ["images", "images/a", "images/out"])
def test_run_inside_data_directory_does_not_change_dataset(workspace, run_name):
    expected = {path.relative_to("images").as_posix() for path in Path("images").rglob("*.png")}
    for _ in range(2):
        assert workspace.run_evaluate(run_name, *CHEAP_OPTIONS, "--pictures", 1) == 0
    assert set(workspace.load_run(run_name).requested_samples) == expected


@pytest.mark.parametrize("name", ["failures.csv", "reference.safetensors", "manifest.json"])
def test_evaluate_keeps_user_file(workspace, name):
    Path(name).write_text("user content")
    for _ in range(2):
        assert name in workspace.run_evaluate(".", *CHEAP_OPTIONS)
    assert Path(name).read_text() == "user content"


def test_report_overwrites_only_reports(workspace):
    assert workspace.run_evaluate("run", *CHEAP_OPTIONS) == 0
    for _ in range(2):
        assert run_cli("report", "run", "--out", "copy.html") == 0
    Path("notes.html").write_text("<!doctype html><title>shapeval notes</title>")
    assert "would be overwritten" in run_cli("report", "run", "--out", "notes.html")
    assert "notes" in Path("notes.html").read_text()


def test_nan_on_first_sample_fails_only_that_sample(workspace):
    first_name = Folder("images").select_test_items()[0].name
    Image.new("RGB", (32, 32)).save(Path("images", first_name))
    options = [*CHEAP_OPTIONS, "--model.class_path", f"{__name__}.NanOnBlack"]
    assert workspace.run_evaluate("run", *options) == 3
    assert workspace.load_run("run").failures["sample"].tolist() == [first_name]
    assert first_name in workspace.run_evaluate("single", *options, "--data.limit", 1)


@pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")
def test_callback_survives_nan_on_first_sample(tmp_path):
    class Module(NanOnBlack, LightningModule):
        def test_step(self, batch):
            pass

    callback = Explain(0.5, 0.25, ["centre"], ["log_odds"], out=tmp_path / "run")
    trainer = Trainer(accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False)
    trainer.test(Module(), DataLoader([torch.full((3, 8, 8), value) for value in (-2.0, 0.0, 1.0)]))
    assert (len(callback.run.samples), len(callback.run.failures)) == (2, 1)


def test_evaluate_excludes_training_images_by_content(workspace):
    workspace.create_images(15)
    assert run_train() == 0
    held_out = workspace.load_run("training").requested_samples
    assert len(held_out) == 3
    assert evaluate_checkpoint("all", "--include_training_images", "true") == 0
    assert len(workspace.load_run("all").samples) == 15

    reused_name = next(item.name for item in Folder("images").get_items("test") if item.name not in held_out)
    Path("images", reused_name).rename("images/a/renamed.png")
    workspace.add_image(reused_name, seed=99)
    assert evaluate_checkpoint("run", "--seed", 5) == 0
    assert set(workspace.load_run("run").samples.index) == {*held_out, reused_name}
    assert "excludes 12 samples" in Path("run/report.html").read_text()
    assert "--include_training_images" in evaluate_checkpoint("none", "--data.root", "images/a/renamed.png")
    options = ["--model", "training/checkpoints/best.ckpt", "--method", "centre", *FAST_OPTIONS]
    assert run_cli("explain", "images/a/renamed.png", *options) == 0


def test_evaluate_repeats_split_of_checkpoint_without_image_list(workspace):
    workspace.create_images(15)
    assert run_train("--seed", 3) == 0
    checkpoint = torch.load("training/checkpoints/best.ckpt", weights_only=True)
    del checkpoint["shapeval"]["training_images"]
    torch.save(checkpoint, "training/checkpoints/best.ckpt")
    assert evaluate_checkpoint("run") == 0
    assert set(workspace.load_run("run").samples.index) == set(workspace.load_run("training").samples.index)
    Path("training/manifest.json").unlink()
    assert "does not list its training images" in evaluate_checkpoint("ambiguous")


def test_train_recovers_damaged_checkpoints_and_rejects_changed_images(workspace):
    workspace.create_images(15)
    assert run_train() == 0
    expected_weights = workspace.load_run("training").manifest.identity["weights"]
    for name in ("last.ckpt", "best.ckpt"):
        truncate_file(Path("training/checkpoints", name))
        assert run_train() == 0
        assert workspace.load_run("training").manifest.identity["weights"] == expected_weights
    validation_item = Folder("images").with_split_settings(0, training=True).get_items("val")[0]
    workspace.add_image(validation_item.name, seed=99)
    assert "images have changed" in run_train()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--model.name", "resnet18", "--data.root", "model.png", "--config", "plain.yaml"], False),
        (["--model.class_path=model.Net"], True),
        (["--config", "outer.yaml"], True),
    ],
)
def test_working_directory_is_importable_only_if_named(tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(tmp_path)
    contents = {"model.py": "", "model.png": "", "plain.yaml": "seed: 1", "outer.yaml": "model: inner.yaml"}
    for name, content in (contents | {"inner.yaml": "class_path: model.Net"}).items():
        Path(name).write_text(content)
    with allow_local_imports(arguments):
        assert (str(tmp_path) in sys.path) == expected


def test_shared_outputs_hold_no_local_path_or_control_character(workspace, capsys):
    Path("images/a/\x1b[2J[bold].png").write_bytes(b"x")
    methods = f"[centre, {{name: maps, root: {workspace.image_directory}}}]"
    assert workspace.run_evaluate("run", "--methods", methods, "--wandb", "offline") == 3
    output = capsys.readouterr().out
    assert "\x1b[2J" not in output
    assert "\\x1b[2J[bold].png" in output
    assert str(workspace.path) not in Path("run/report.html").read_text()
    [wandb_directory] = Path("run/wandb").glob("offline-run-*")
    assert not list(wandb_directory.rglob("requirements.txt"))
    assert str(workspace.image_directory).encode() not in next(wandb_directory.glob("*.wandb")).read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("expected /home/me/my maps/a.npy.", "expected a.npy."),
        ("Copy /home/me/a.png to /data/b.png", "Copy a.png to b.png"),
        (r"Cannot read 'C:\Users\me\a.png'", "Cannot read 'a.png'"),
        ("cats/old/a.png, 1 / 2, https://example.org/a/b", "cats/old/a.png, 1 / 2, https://example.org/a/b"),
    ],
)
def test_strip_absolute_paths(text, expected):
    assert strip_absolute_paths(text) == expected


def test_report_imports_nothing_from_working_directory(workspace):
    assert workspace.run_evaluate("run", *CHEAP_OPTIONS) == 0
    for name in ("numexpr", "yaml"):  # pandas tries to import the first, and shapeval imports the second.
        Path("run", f"{name}.py").write_text("raise SystemExit(9)")
    wait_for_exit(start_process("-m", "shapeval", "report", ".", cwd="run"))
