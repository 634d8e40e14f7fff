"""Helpers that run small jobs through the command line, in this process or in a subprocess."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from plugins import TinyClassifier

import shapeval
from shapeval.cli import main

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
PROCESS_TIMEOUT_SECONDS = 400
DEFAULT_METHODS = "[{name: shap-mdp, max_evals: 40}, {name: lime, segments: 6, max_evals: 30}, smoothgrad, random]"
DEFAULT_METRICS = "[{name: relevance_gain, steps: 4}, log_odds]"
FAST_OPTIONS = ("--wandb", "disabled", "--pictures", 0, "--trainer.accelerator", "cpu")


class Workspace:
    """A directory with labelled images of the classes a, b and c, and the weights of a TinyClassifier."""

    def __init__(self, path, image_count=7):
        self.path = path
        self.image_directory = path / "images"
        self.weights_path = path / "weights.pt"
        self.create_images(image_count)
        self.save_weights(seed=0)

    def create_images(self, image_count):
        """Write the first ``image_count`` images: a/0.png, b/1.png, c/2.png, a/3.png and so on."""
        for index in range(image_count):
            self.add_image(f"{'abc'[index % 3]}/{index}.png", seed=index)

    def add_image(self, name, seed):
        path = self.image_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR).save(path)

    def save_weights(self, seed):
        torch.manual_seed(seed)
        torch.save(TinyClassifier().state_dict(), self.weights_path)

    def build_model_arguments(self, **init_args):
        """Return the ``--model.*`` arguments for ``TinyClassifier(**init_args)``."""
        options = {
            "class_path": "plugins.TinyClassifier",
            "init_args": json.dumps(init_args, default=str),
            "weights": self.weights_path,
            "mean": 0.5,
            "std": 0.25,
            "size": 24,
            "class_names": "[a, b, c]",
        }
        return [f"--model.{name}={value}" for name, value in options.items()]

    def build_arguments(self, run_name, *extra_arguments, **init_args):
        """Return the arguments of ``evaluate``. With ``run_name=None``, the job creates its own run directory."""
        arguments = self.build_model_arguments(**init_args)
        arguments += ["--data.root", self.image_directory, "--methods", DEFAULT_METHODS, "--metrics", DEFAULT_METRICS]
        if run_name is not None:
            arguments += ["--out", self.path / run_name]
        return [str(argument) for argument in [*arguments, *FAST_OPTIONS, *extra_arguments]]

    def run_evaluate(self, run_name, *extra_arguments, **init_args):
        """Run ``evaluate`` in this process, and return its exit code or its error message."""
        return run_cli("evaluate", *self.build_arguments(run_name, *extra_arguments, **init_args))

    def start_evaluate(self, run_name, *extra_arguments, launcher=(), env=None, **init_args):
        """Start ``evaluate`` in a subprocess, and return that process."""
        arguments = self.build_arguments(run_name, *extra_arguments, **init_args)
        return start_process(*launcher, REPOSITORY_ROOT / "evaluate.py", *arguments, cwd=self.path, env=env)

    def load_run(self, run_name):
        return shapeval.load_run(self.path / run_name)

    def count_finished_samples(self, run_name):
        """Count the entries in the progress journals of all ranks."""
        return sum(len(path.read_text().splitlines()) for path in (self.path / run_name).glob(".live/*.done"))


def run_cli(*arguments):
    """Run ``shapeval`` in this process, and return its exit code or its error message."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code


def start_process(*arguments, cwd, env=None):
    """Start Python in a new session, with the test helpers importable and its output piped."""
    python_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_exit(process, expected_code=0):
    """Wait until every rank has closed the pipe, and return the output. ``expected_code`` may be a list."""
    try:
        output, _ = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode in np.atleast_1d(expected_code), output
    return output


def wait_until(condition, process):
    """Poll ``condition``, and fail if ``process`` exits first."""
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def pop_evaluation_count(batch_log_path):
    """Return the number of images in a TinyClassifier's batch log, and clear the log."""
    evaluation_count = sum(map(int, batch_log_path.read_text().split()))
    batch_log_path.write_text("")
    return evaluation_count


def assert_same_scores(expected_directory, actual_directory):
    """Assert that two runs have the same rows in scores.csv, up to rounding."""
    expected = _read_scores(expected_directory)
    assert len(expected) > 0
    assert expected.index.is_unique
    pd.testing.assert_frame_equal(expected, _read_scores(actual_directory), rtol=0, atol=1e-4)


def _read_scores(run_directory):
    return pd.read_csv(run_directory / "scores.csv").set_index(["sample", "method", "metric", "target"]).sort_index()
