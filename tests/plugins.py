"""A model, explainers and a callback that the tests select by ``class_path``, as a user would."""

import os
import time
from pathlib import Path

import torch
from lightning import Callback
from torch import nn

from shapeval import Explainer


class TinyClassifier(nn.Module):
    """A CNN with three classes.

    Args:
        gain: A factor on the logits.
        batch_log_path: A file to which each forward pass appends its batch size.
        delay_seconds: How long each forward pass sleeps.
    """

    def __init__(self, gain=1.0, batch_log_path=None, delay_seconds=0.0):
        super().__init__()
        self.gain = gain
        self.batch_log_path = batch_log_path
        self.delay_seconds = delay_seconds
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64, 3)
        )

    def forward(self, images):
        if self.batch_log_path:
            with Path(self.batch_log_path).open("a") as file:
                file.write(f"{len(images)}\n")
        if self.delay_seconds:
            time.sleep(self.delay_seconds)
        return self.layers(images) * 8 * self.gain


class Brightness(Explainer):
    """Return the mean over the channels. Raise for samples whose name contains ``fails_on``."""

    fails_on: str | None = None

    def attribute(self, query):
        if self.fails_on and self.fails_on in query.sample.name:
            raise ZeroDivisionError("injected failure")
        return query.image.mean(0).expand(len(query.targets), -1, -1)


class FaultyRankExplainer(Explainer):
    """Return a constant map, and inject a delay or a crash on local rank 1.

    Attributes:
        delay_seconds: How long rank 1 sleeps per sample.
        crash_run_directory: If set, rank 1 exits with code 9 once rank 0 has finished a sample of this run.
    """

    delay_seconds: float = 0
    crash_run_directory: str | None = None

    def attribute(self, query):
        if os.environ.get("LOCAL_RANK") == "1":
            time.sleep(self.delay_seconds)
            if self.crash_run_directory:
                journal_path = Path(self.crash_run_directory, ".live", "0.done")
                while not (journal_path.exists() and journal_path.read_text()):
                    time.sleep(0.05)
                os._exit(9)
        return torch.ones(len(query.targets), *query.image.shape[1:])


class RandomizeWeights(Callback):
    """Overwrite the weights with noise before each validation, so that the validation loss is high."""

    def on_validation_start(self, trainer, pl_module):
        for parameter in pl_module.parameters():
            nn.init.normal_(parameter)
