"""``shapeval inspect``: its options, its page, W&B, and resuming on two ranks."""

import json
import os
import re
import shutil
import signal

import pandas as pd
import pytest
import torch
from cli_helpers import run_cli, start_process, wait_for_exit, wait_until
from shortcut_fixtures import CLASS_NAMES, TaggedImages, TagModel


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("inspect")
    TaggedImages().save_files(path / "images")
    torch.save(TagModel().state_dict(), path / "weights.pt")
    return path


def build_arguments(directory, output_name, *extra_arguments, **init_args):
    return [
        "inspect",
        "--model.class_path=shortcut_fixtures.TagModel",
        f"--model.init_args={json.dumps(init_args, default=str)}",
        f"--model.weights={directory / 'weights.pt'}",
        f"--model.class_names={json.dumps(CLASS_NAMES)}",
        *("--model.mean=0", "--model.std=1", "--model.size=32", "--trainer.accelerator=cpu", "--wandb=disabled"),
        f"--data.root={directory / 'images'}",
        f"--out={directory / output_name}",
        *extra_arguments,
    ]


@pytest.fixture(scope="module")
def output_directory(directory):
    assert run_cli(*build_arguments(directory, "single", "--wandb=offline")) == 0
    return directory / "single"


def test_command_reports_tag_and_logs_it_to_wandb(output_directory):
    candidates = pd.read_csv(output_directory / "candidates.csv")
    assert TaggedImages().list_tag_candidates(candidates) == [1]
    table = json.loads(next(output_directory.glob("wandb/offline-run-*/files/media/table/*/*.json")).read_text())
    logged = pd.DataFrame(table["data"], columns=table["columns"])
    assert logged["effect"].tolist() == pytest.approx(candidates.groupby("candidate")["effect"].first().tolist())
    assert len(logged["crops"][0]) == (candidates["candidate"] == 1).sum()


def test_stored_config_repeats_search(directory, output_directory):
    arguments = "--config", output_directory / "config.yaml", "--wandb", "disabled", "--out", directory / "repeated"
    assert run_cli("inspect", *arguments) == 0
    assert (directory / "repeated/evidence.csv").read_text() == (output_directory / "evidence.csv").read_text()


def test_invalid_options_are_rejected_before_directory_is_created(directory):
    assert "Unknown inspect option '--methods'" in run_cli(*build_arguments(directory, "invalid", "--methods=[lime]"))
    assert "Unknown layer 'feature'" in run_cli(*build_arguments(directory, "invalid", "--layer=feature"))
    assert not (directory / "invalid").exists()


def test_report_rejects_search_directory(output_directory):
    assert "holds a shortcut search" in run_cli("report", output_directory)


def test_killed_search_resumes_on_two_ranks(directory, output_directory):
    delay_path = directory / "delay"
    arguments = build_arguments(directory, "resumed", "--batch_size=64", delay_path=delay_path)
    delay_path.touch()
    process = start_process("-m", "shapeval", *arguments, cwd=directory)
    wait_until((directory / "resumed/tasks/discover-0.json").exists, process)
    os.killpg(process.pid, signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    delay_path.unlink()
    assert not (directory / "resumed/candidates.csv").exists()
    modification_times = {path: path.stat().st_mtime_ns for path in directory.glob("resumed/tasks/*.json")}

    output = wait_for_exit(start_process("-m", "shapeval", *arguments, "--trainer.devices=2", cwd=directory))
    assert output.count("1. green: in 50% of the images") == 1
    assert (directory / "resumed/.live/1.done").read_text()
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    for name in "candidates.csv", "evidence.csv":
        expected, actual = (pd.read_csv(path / name) for path in (output_directory, directory / "resumed"))
        pd.testing.assert_frame_equal(expected, actual, atol=1e-5)


def test_page_works_offline_on_phone_by_keyboard(output_directory):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        pytest.skip("chromium is not on the PATH")
    page_path = output_directory / "shortcuts.html"
    assert str(output_directory.parent) not in page_path.read_text()
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium_path, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 360, "height": 700}, offline=True, color_scheme="dark")
        events = []
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: events.append(request.url))
        page.goto(page_path.as_uri())
        assert max(map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor")))) < 64
        outlined_image = page.locator("#candidate-1 details img").first
        assert not outlined_image.is_visible()
        page.locator("#candidate-1 a").last.focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert outlined_image.is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert sorted(page.locator(".mean-maps h3").all_inner_texts()) == [
            "<b>blue n = 18",
            "green n = 36",
            "red n = 18",
        ]
        assert [event for event in events if not event.startswith("data:")] == [page_path.as_uri()]
        browser.close()
