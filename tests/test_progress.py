"""ProgressReporter, on a fake clock."""

import sys
from types import SimpleNamespace

import pytest
import rich.console

from shapeval.progress import ProgressReporter


@pytest.fixture
def clock(monkeypatch):
    fake_clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("shapeval.progress.monotonic", lambda: fake_clock.seconds)
    return fake_clock


def simulate_work(progress, clock, image_count, seconds_per_image):
    for _ in range(image_count):
        clock.seconds += seconds_per_image / 2
        progress.set_partial(0.5)
        clock.seconds += seconds_per_image / 2
        progress.advance()


@pytest.mark.parametrize(("enabled", "seconds_per_image"), [(True, 0.1), (False, 100)])
def test_reporter_only_counts_when_fast_or_disabled(clock, capsys, enabled, seconds_per_image):
    with ProgressReporter(10, enabled) as progress:
        simulate_work(progress, clock, 10, seconds_per_image)
    assert progress.completed == 10
    assert capsys.readouterr() == ("", "")


def test_reporter_prints_one_plain_line_per_tenth(clock, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with ProgressReporter(1000) as progress:
        simulate_work(progress, clock, 1000, 1)
    stdout, stderr = capsys.readouterr()
    lines = stderr.splitlines()
    assert stdout == ""
    assert "\r" not in stderr
    assert "\x1b" not in stderr
    assert [line.split()[0] for line in lines[1:]] == [f"{count}/1000" for count in range(100, 1001, 100)]
    assert lines[1] == "100/1000 images, 0:01:40 elapsed, 0:15:00 remaining"
    assert lines[-1] == "1000/1000 images, 0:16:40 elapsed"


def test_reporter_limits_line_rate_and_prints_final_count(clock, capsys):
    with ProgressReporter(10) as progress:
        simulate_work(progress, clock, 10, 1)
    progress.close()
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == ["2/10", "7/10", "10/10"]


def test_reporter_without_total_prints_when_count_doubles(clock, capsys):
    with ProgressReporter(None) as progress:
        simulate_work(progress, clock, 20, 100)
    assert [int(line.split()[0]) for line in capsys.readouterr().err.splitlines()] == [0, 1, 2, 4, 8, 16, 20]


def test_time_estimate_excludes_cached_images_and_includes_partial_progress(clock, capsys):
    progress = ProgressReporter(100)
    progress.set_partial(40)
    progress.advance(90, cached=True)
    clock.seconds = 10
    progress.set_partial(2.5)
    assert capsys.readouterr().err == "90/100 images, 0:00:10 elapsed, 0:00:30 remaining\n"


@pytest.mark.parametrize("environment", ["terminal", "notebook"])
def test_reporter_redraws_bar_on_one_line(clock, capsys, monkeypatch, environment):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    if environment == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    else:
        monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    with ProgressReporter(4) as progress:
        simulate_work(progress, clock, 4, 10)
    stderr = capsys.readouterr().err
    last_frame = stderr.split("\r")[-1]
    assert stderr.count("\r") == 9
    assert stderr.count("\n") == 1
    assert last_frame.count("━") == 30
    assert "4/4 images" in last_frame
