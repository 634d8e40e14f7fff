"""Real offline W&B runs, read back from disk, and Lightning's other loggers."""

import json
import os
import struct

import pandas as pd
import pytest
import wandb
from cli_helpers import run_cli
from PIL import Image
from run_builders import build_run
from wandb.proto.wandb_internal_pb2 import Record

from shapeval.analysis import build_summary_table, compute_rankings
from shapeval.callbacks import wandb_media
from shapeval.callbacks.wandb_logger import WandbRunLogger
from shapeval.storage import RunDirectory

# A .wandb file is a LevelDB log: fixed-size blocks of record fragments, each with a header.
BLOCK_SIZE = 32768
HEADER_SIZE = 7
FULL_RECORD = 1
LAST_FRAGMENT = 4


def read_wandb_records(log_path):
    content = log_path.read_bytes()
    offset = HEADER_SIZE
    payload = b""
    while offset < len(content):
        remaining_size = BLOCK_SIZE - offset % BLOCK_SIZE
        if remaining_size < HEADER_SIZE:
            offset += remaining_size
            continue
        length, fragment_type = struct.unpack_from("<HB", content, offset + 4)
        offset += HEADER_SIZE
        payload += content[offset : offset + length]
        offset += length
        if fragment_type in (FULL_RECORD, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""


def read_wandb_history(run_path):
    """Return the logged values by key, and the directory of the media files that they refer to."""
    log_paths = list(run_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(log_paths) == 1
    history = {}
    for record in read_wandb_records(log_paths[0]):
        for item in record.history.item:
            history.setdefault(item.key or ".".join(item.nested_key), []).append(json.loads(item.value_json))
    return history, log_paths[0].parent / "files"


def test_wandb_logger_writes_scalars_tables_and_images_offline(workspace):
    options = "--methods", "[gradient, random]", "--metrics", "[residual, {name: deletion, steps: 4}]"
    assert run_cli("train", *options, "--trainer.max_epochs", 3, "--pictures", 0, "--out", "run") == 0
    history, media_directory = read_wandb_history(workspace.path / "run")
    means = build_summary_table(compute_rankings(workspace.load_run("run"))).set_index(["metric", "method"])["mean"]
    assert len(history["train/loss"]) == len(history["val/accuracy"]) == 3
    assert 1 <= history["live/samples"][0] <= 16
    assert history["live/residual/gradient"]
    assert history["residual/gradient"] == [pytest.approx(means["residual", "gradient"])]
    for chart in ("ranking/residual", "cost/residual", "curves/deletion", "curves/insertion"):
        assert Image.open(media_directory / history[f"{chart}.path"][0]).width > 500

    tables = {
        key: json.loads((media_directory / history[f"{key}.path"][0]).read_text())
        for key in ("summary", "samples", "verdict", "scores", "classes", "recommendation")
    }
    tables = {key: pd.DataFrame(table["data"], columns=table["columns"]) for key, table in tables.items()}
    assert tables["summary"]["mean"].tolist() == pytest.approx(means.tolist())
    assert {"image", "truth", "prediction", "map/gradient", "residual/random"} <= set(tables["samples"])
    assert tables["samples"]["residual/gradient"].mean() == pytest.approx(means["residual", "gradient"])
    assert tables["verdict"]["verdict"].str.contains("shows 16 of 16").any()

    run = workspace.load_run("run")
    assert tables["recommendation"]["recommendation"][0] == str(run).splitlines()[0]
    assert tables["classes"]["prediction_count"].sum() == 16
    for (metric, method), scores in run.scores.groupby(["metric", "method"]):
        logged_scores = tables["scores"].set_index("sample")[f"{metric}/{method}"].dropna()
        assert logged_scores.to_dict() == pytest.approx(scores.groupby("sample")["value"].mean().to_dict())


def test_wandb_tables_split_at_row_limit_and_show_mean_maps(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_media, "MAX_TABLE_ROWS", 2)
    run = build_run(tmp_path, ["corner"], [], sample_count=6)
    media = wandb_media.build_wandb_media(wandb, run)
    names = [name for key in ("scores", "scores_2", "scores_3") for name in media[key].get_column("sample")]
    assert sorted(names) == sorted(run.samples.index)
    assert media["classes"].get_column("class") == ["bright", "<b>dark</b>"]
    assert media["classes"].get_column("accuracy") == [1, 0]
    assert media["confusion"].data == [["bright", "bright", 5], ["<b>dark</b>", "bright", 1]]
    mean_map, missing_map = media["classes"].get_column("mean_map")
    assert missing_map is None
    assert mean_map.image.getpixel((0, 0))[1] < 50 < mean_map.image.getpixel((11, 11))[1]


@pytest.mark.parametrize("broken_attribute", ["init", "Table"])
def test_wandb_error_does_not_fail_job(workspace, monkeypatch, caplog, broken_attribute):
    monkeypatch.setattr(wandb, broken_attribute, None)
    assert workspace.run_evaluate("run", "--wandb", "offline", "--methods", "[centre]") == 0
    assert "The run directory is not affected" in caplog.text
    assert len(pd.read_csv("run/scores.csv")) == 7 * 4


def test_csv_logger_receives_scalars(workspace):
    logger = "{class_path: CSVLogger, init_args: {save_dir: logs}}"
    assert workspace.run_evaluate("run", "--methods", "[centre]", "--trainer.logger", logger) == 0
    log_paths = list((workspace.path / "logs").rglob("metrics.csv"))
    assert len(log_paths) == 1
    scores = workspace.load_run("run").scores
    expected = scores[scores["metric"] == "log_odds"]["value"].mean()
    assert pd.read_csv(log_paths[0])["log_odds/centre"].dropna().tolist() == [pytest.approx(expected)]


@pytest.mark.parametrize("init_fails", [False, True])
def test_wandb_logger_restores_environment_on_close(tmp_path, monkeypatch, init_fails):
    if init_fails:
        monkeypatch.setattr(wandb, "init", None)
    monkeypatch.setenv("WANDB_SILENT", "false")
    monkeypatch.delenv("WANDB_DATA_DIR", raising=False)
    expected = dict(os.environ)
    with RunDirectory(tmp_path).open_exclusive() as run_directory:
        logger = WandbRunLogger(run_directory, "offline", {})
        assert os.environ["WANDB_DATA_DIR"] == str(tmp_path / "wandb")
        logger.close()
    assert dict(os.environ) == expected


def test_wandb_config_omits_credentials(tmp_path):
    run = build_run(tmp_path / "run", ["corner"], [], sample_count=1)
    WandbRunLogger(RunDirectory(run.path), "offline", {"methods": [{"hf_token": "abc123xyz", "width": 4711}]}).close()
    content = next(run.path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert b"4711" in content
    assert b"abc123xyz" not in content
