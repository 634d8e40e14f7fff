import json
import re
import shlex
import shutil
import zlib
from base64 import b64decode
from io import BytesIO
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from cli_helpers import FAST_OPTIONS, assert_same_scores, run_cli
from PIL import Image
from run_builders import FLAKY_METHOD, MARKUP_SAMPLE_NAMES, build_run, write_run_report
from scipy import stats

from shapeval import ShapevalError, load_run, report
from shapeval.analysis import compute_rankings, recommendation
from shapeval.callbacks.wandb_media import build_wandb_media
from shapeval.commands.builtin_names import METHOD_OPTIONS
from shapeval.commands.console import print_run
from shapeval.commands.report import run_command
from shapeval.explainers import EXPLAINERS, get_explainers
from shapeval.options import describe_class
from shapeval.report import gallery, page
from shapeval.report.encoding import encode_map
from shapeval.report.glossary import METHOD_DEFINITIONS, describe_method
from shapeval.report.provenance import describe_provenance
from shapeval.storage import BackendEntry, MethodEntry, RunDirectory, SampleDirectory, SampleRecord, TrainingEntry


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return build_run(tmp_path_factory.mktemp("runs") / "toy")


def render_html(runs, output_directory):
    return write_run_report(runs, output_directory).read_text()


def parse_run_data(html):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', html)[1])["runs"][0][
        "details"
    ]


def parse_cards(html):
    data = parse_run_data(html)
    name_index = data["samples"]["columns"].index("name")
    return {data["samples"]["rows"][index][name_index]: card for index, card in data["cards"]}


def test_report_embeds_escaped_text_scores_and_images(run, tmp_path):
    html = render_html([run], tmp_path)
    expected_texts = ["the best mean deletion over 15 samples", "This locates the model", "Cannot read it"]
    offsets = [html.index(text) for text in expected_texts]
    assert offsets == sorted(offsets)
    assert not re.search(r">\s*(nan|None)\s*<", html)
    assert "RuntimeError: &lt;i&gt;no luck&lt;/i&gt;" in html
    assert not re.search("<(b|i|u|s)>|<img src=x", html)
    assert re.findall(r'(?:src|href)="([^"]*)"', html) == ["data:,"]

    card = parse_cards(html)["04.jpg"]
    assert all(["mass", "corner", 0.666667] in target["scores"] for target in card["targets"])
    assert [[entry["title"] for entry in target["maps"]][:2] for target in card["targets"]] == [
        ["corner", "negative: corner"],
        ["corner", FLAKY_METHOD],
    ]
    embedded_image = Image.open(BytesIO(b64decode(card["images"][0]["source"].partition(",")[2])))
    np.testing.assert_allclose(np.asarray(embedded_image) / 255, run.image("04.jpg").permute(1, 2, 0), atol=1e-6)


def test_report_and_console_show_precision_and_backends(tmp_path, capsys):
    run = build_run(tmp_path / "run", ["corner"], ["mass"], sample_count=2)
    assert report.describe_inference(run.manifest) == "Precision: fp32."
    run.manifest.methods["corner"].precision = "fp16"
    run.manifest.backends = [
        BackendEntry(name="compiled", precision="fp16", device="cuda"),
        BackendEntry(name="eager", precision="fp32", device="cuda", fallback_reason="tracing\nfailed."),
    ]
    expected = (
        "Precision: fp16 for maps, fp32 for scores. "
        "Backends: compiled (fp16, cuda), eager (fp32, cuda; fallback: tracing failed)."
    )
    print_run(run)
    assert expected in capsys.readouterr().out.splitlines()
    assert render_html([run], tmp_path).count(expected) == 1
    assert render_html([run, run], tmp_path).count(expected) == 2


def test_write_run_outputs_writes_tables_figures_and_report(tmp_path):
    run = build_run(tmp_path / "run", ["corner", "random"], ["mass"], sample_count=3)
    report.write_run_outputs(run, "pdf", 2)
    pd.testing.assert_frame_equal(pd.read_csv(run.path / "scores.csv"), run.scores)
    assert pd.read_csv(run.path / "summary.csv")["method"].tolist() == ["corner", "random"]
    assert pd.read_csv(run.path / "failures.csv")["error"].tolist() == ["Cannot read it."]
    assert [path.suffix for path in (run.path / "pictures").iterdir()] == [".pdf"] * 2
    assert "No method is recommended" in (run.path / "report.html").read_text()


def test_report_command_writes_only_the_requested_page(tmp_path):
    run = build_run(tmp_path / "run", ["corner"], ["deletion"], sample_count=2)
    assert run_command([str(run.path), "--out", str(tmp_path / "other.html"), "--pictures", "png"]) == 0
    assert "Only corner was scored" in (tmp_path / "other.html").read_text()
    assert ">recommended<" not in (tmp_path / "other.html").read_text()  # Two samples support no method.
    assert (run.path / "summary.csv").is_file()
    assert len(list((run.path / "pictures").iterdir())) == 2
    assert not (run.path / "report.html").exists()


def test_select_samples_prioritises_worst_misclassified_and_failed(tmp_path):
    run = build_run(tmp_path / "run", ["corner", FLAKY_METHOD], ["mass"])
    reasons = report.select_samples(run, 7)
    assert len(reasons) == 7
    assert next(iter(reasons.items())) == ("00.jpg", "worst")
    assert {"05.jpg", "09.jpg", "07.jpg", MARKUP_SAMPLE_NAMES[0]} <= reasons.keys()
    assert sorted(report.select_samples(run, None)) == sorted(run.samples.index)


def test_byte_budget_limits_pictures_but_not_samples(run, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "DATA_BYTE_BUDGET", 40_000)
    data = parse_run_data(render_html([run], tmp_path))
    assert 2 <= len(data["cards"]) < 16
    assert len(json.dumps(data)) < 40_500
    assert len(data["samples"]["rows"]) == 17
    assert data["selection"].startswith(f"The page holds the pictures of {len(data['cards'])} samples: ")
    assert "misclassified" in data["selection"]


def test_gallery_reads_maps_of_selected_samples_only(run, monkeypatch):
    read_samples = set()
    read_attributions = run.read_attributions

    def record_read(sample):
        read_samples.add(sample)
        return read_attributions(sample)

    monkeypatch.setattr(run, "read_attributions", record_read)
    monkeypatch.setattr(gallery, "MAX_CARD_COUNT", 3)
    cards, _ = gallery.build_gallery(run, 10**7)
    assert read_samples == set(cards)
    assert len(read_samples) == 3


@pytest.mark.parametrize(("repeat_count", "tolerance"), [(50, 1 / 127), (1, 1 / 31)])
def test_encode_map_bounds_error_of_smooth_and_noisy_maps(repeat_count, tolerance):
    values = np.random.default_rng(0).normal(size=(100, 100 // repeat_count)).repeat(repeat_count, 1)
    entry = encode_map(values)
    codes = np.frombuffer(zlib.decompress(b64decode(entry["codes"])), np.int8)
    codes = (codes.cumsum(dtype=np.int8) if entry["isDelta"] else codes).astype(float).reshape(values.shape)
    assert entry["isDelta"] == (repeat_count > 1)
    decoded = entry["maximum"] * codes * np.abs(codes) / entry["maxCode"] ** 2
    np.testing.assert_allclose(decoded, values, atol=tolerance * np.abs(values).max())


def test_glossary_defines_every_builtin_method():
    names = [name for name in METHOD_OPTIONS if name in EXPLAINERS and name != "auto"]  # It is resolved first.
    entries = [
        MethodEntry(key="", control=False, options=describe_class(EXPLAINERS[name]), precision="fp32") for name in names
    ]
    assert [describe_method(entry) for entry in entries] == [METHOD_DEFINITIONS[name] for name in names]
    for name, expected in {"shap-blur-15": "Partition SHAP", "captum-Saliency": "class Saliency"}.items():
        entry = MethodEntry(key="", control=False, options=get_explainers([name])[name].describe(), precision="fp32")
        assert expected in describe_method(entry)


def test_report_and_console_state_training_of_learned_method(tmp_path, capsys):
    run = build_run(tmp_path / "run", ["corner"], ["deletion"], sample_count=2)
    run.manifest.methods["corner"].training = TrainingEntry(
        loss_ratio=1.2, evaluation_count=41_200, image_count=105, direct_evaluation_count=1000, explains_surrogate=True
    )
    print_run(run)
    for text in " ".join(capsys.readouterr().out.split()), render_html([run], tmp_path):
        assert "corner also took 41,200 model evaluations to train, and explains a surrogate" in text
        assert "trained on 105 images" in text
        assert "never breaks even" in text
        assert "learned nothing" in text


def test_outputs_share_one_recommendation(tmp_path, monkeypatch):
    run = build_run(tmp_path / "run", ["corner", "random"], ["deletion"], sample_count=2)
    decide_methods = Mock(wraps=recommendation.decide_methods)
    monkeypatch.setattr(recommendation, "decide_methods", decide_methods)
    report.write_run_outputs(run, None)
    report.write_latex(run)
    print_run(run)
    build_wandb_media(Mock(), run)
    assert decide_methods.call_count == 1


def test_reported_command_repeats_run_without_private_paths(workspace):
    options = "--methods", "[{name: smoothgrad, samples: 2, label: it's mine}, random]", "--seed", 3, "--data.limit", 3
    assert workspace.run_evaluate("run", *options, "--target", "top-2") == 0
    provenance = describe_provenance(workspace.load_run("run"))
    assert str(workspace.path) not in json.dumps(provenance)
    assert provenance["sections"]["Data"]["root"] == "images"
    assert provenance["sections"]["Model"]["weights file"] == "weights.pt"
    arguments = shlex.split(provenance["command"].replace("\\\n", ""))
    assert run_cli(*arguments[1:], *FAST_OPTIONS, "--out", "repeat") == 0
    assert_same_scores(workspace.path / "run", workspace.path / "repeat")


def test_report_omits_credentials_in_config(tmp_path):
    run = build_run(tmp_path / "run", ["corner"], [], sample_count=1)
    (run.path / "config.yaml").write_text("model: {init_args: {hf_token: abc123xyz, width: 4711}}\ndata: {}")
    html = render_html([run], tmp_path)
    assert "4711" in html
    assert "abc123xyz" not in html


@pytest.mark.parametrize(
    ("options", "expected_text", "card_count"),
    [
        ({"completed_count": 1}, "unfinished: it has reached 1 of 4", 1),
        ({"completed_count": 0}, "Nothing has been scored", 0),
        ({"metrics": []}, "maps but no ranking", 3),
        ({"methods": [], "metrics": ["delta_f of mdp", "delta_f of grey"]}, "ranks perturbations", 3),
        ({"methods": ["zero"], "metrics": ["deletion"]}, "nothing to compare", 3),
    ],
)
def test_report_of_partial_run_states_what_is_missing(tmp_path, options, expected_text, card_count):
    run = build_run(tmp_path / "run", sample_count=3, **options)
    html = render_html([run], tmp_path)
    assert expected_text in html
    assert not re.search(r"[ >±\"]nan\b", html)
    assert len(parse_cards(html)) == card_count
    assert len(report.save_sample_figures(run, tmp_path / "figures", limit=1)) == bool(card_count and run.methods)


def test_report_renders_run_without_plan(tmp_path):
    with RunDirectory(tmp_path / "run").open_exclusive():
        run = load_run(tmp_path / "run")
    assert "unfinished" in render_html([run] * 2, tmp_path)


def test_gallery_keeps_scores_of_deleted_maps(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    data = parse_run_data(render_html([load_run(tmp_path / "copy")], tmp_path))
    assert data["metrics"] == parse_run_data(render_html([run], tmp_path))["metrics"]
    assert "cannot be drawn" in data["cards"][0][1]["note"]


def test_compare_runs_pools_only_runs_that_differ_in_seed(tmp_path):
    settings = {
        "a/seed1": (1, "toy"),
        "a/seed2": (2, "toy"),
        "a/seed3": (3, "toy"),
        "a/again": (3, "toy"),
        "b/seed1": (4, "other"),
    }
    runs = [
        build_run(tmp_path / name, ["random"], ["mass"], sample_count=2, seed=seed, dataset=dataset)
        for name, (seed, dataset) in settings.items()
    ]
    for run in runs:  # Different weights are different models, unless the runs trained them with the same recipe.
        run.manifest.identity["weights"] = f"weights {run.manifest.identity['seed']}"
    assert set(report.compare_runs(runs)["over"]) == {"samples"}
    for run in runs:
        run.manifest.training = {"lr": 0.1, "initial weights": run.manifest.identity["weights"]}
    table = report.compare_runs(runs)
    means = [run.scores["value"].mean() for run in runs]
    assert table["run"].tolist() == ["a, 3 seeds", *settings]
    np.testing.assert_allclose(table["mean"], [np.mean(means[:3]), *means])
    expected_interval = stats.t.interval(0.95, 2, np.mean(means[:3]), stats.sem(means[:3]))
    np.testing.assert_allclose(table.loc[0, ["low", "high"]].astype(float), expected_interval)
    html = render_html(runs, tmp_path)
    assert "a, 3 seeds" in html
    assert f"{np.mean(means[:3]):#.3g}" in html


def test_charts_plot_ranking_values(run):
    ranking = compute_rankings(run)[0]
    figure = report.plot_ranking_chart(ranking)
    assert figure.to_bytes("png")  # Raises if a label is parsed as mathtext.
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == list(ranking.table.index)
    best_mean = figure.axes[0].collections[1].get_offsets()[0, 0]
    assert best_mean == pytest.approx(np.mean([(20 + index) / 36 for index in range(16) if index != 7]))
    points = report.plot_cost_chart(ranking).axes[0].collections[1].get_offsets()
    assert points[:, 1].tolist() == ranking.table.loc[~ranking.table["control"], "mean"].tolist()
    curves = run.curves()["deletion"]
    axes = report.plot_curve_chart(run, "deletion", curves).axes[0]
    labels = [text.get_text() for text in axes.get_legend().texts]
    np.testing.assert_equal({label: line.get_ydata() for label, line in zip(labels, axes.lines, strict=True)}, curves)


def test_sample_figures_have_safe_unique_file_names(tmp_path):
    run = build_run(tmp_path / "run", ["corner"], [], sample_count=4, targets=[0])
    paths = report.save_sample_figures(run, tmp_path / "figures", ".svg", limit=None)
    assert sorted(paths) == sorted((tmp_path / "figures").iterdir())
    assert len(paths) == 4
    assert all(re.fullmatch(r"\w[\w-]*\.svg", path.name) for path in paths)
    assert any(path.name.startswith("00-") for path in paths)
    assert all(f"<!-- {title} -->" in paths[0].read_text() for title in ("mask", "corner", "negative: corner"))


def test_report_rejects_invalid_arguments(run, tmp_path):
    with pytest.raises(ShapevalError, match="at least one run"):
        report.write_report([], tmp_path)
    with pytest.raises(ShapevalError, match="but got 'gif'"):
        report.save_sample_figures(run, tmp_path, "gif")


def test_report_reads_record_whose_name_is_not_valid_utf8(tmp_path):
    build_run(tmp_path, ["corner"], ["mass"], sample_count=1)
    record = SampleRecord(name="caf\udce9.jpg", error="Cannot read it.")
    SampleDirectory(tmp_path, record.name).write_record(record)
    assert [record.name, "", "Cannot read it."] in load_run(tmp_path).failures.to_numpy().tolist()


def test_directory_of_runs_may_hold_shortcut_search(tmp_path):
    build_run(tmp_path / "runs" / "evaluation", ["corner"], [], sample_count=1)
    with RunDirectory(tmp_path / "runs" / "search").open_exclusive() as run_directory:
        run_directory.update_manifest(identity={"job": "inspect"})
    assert run_cli("report", tmp_path / "runs", "--out", tmp_path / "page.html") == 0
    assert (tmp_path / "page.html").exists()
