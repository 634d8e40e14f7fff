"""Fixtures that several test modules share."""

from functools import cache
from pathlib import Path

import pytest
import torch

import shapeval

pytest.register_assert_rewrite("assertions", "cli_helpers")

SHARED_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def shared_data_directory():
    """Return the directory of real datasets, or skip the test if it is missing."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("the datasets are not in ../shared/data")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def example_image_path(shared_data_directory):
    return shared_data_directory / "imagenet-sample" / "n01443537" / "goldfish.JPEG"


@pytest.fixture(scope="session")
def load_pretrained():
    """Return a cached ``shapeval.load`` that skips the test if the weights cannot be downloaded."""

    @cache
    def load_or_skip(name):
        try:
            return shapeval.load(name)
        except shapeval.ShapevalError as error:
            if not str(error).startswith("Cannot load the model"):
                raise
            pytest.skip(f"the weights of {name} cannot be downloaded")

    return load_or_skip


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Change to a temporary directory that holds images and model weights."""
    from cli_helpers import Workspace

    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path)
