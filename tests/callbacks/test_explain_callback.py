"""The Explain callback in a user's own Trainer."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from lightning import Trainer
from my_models import LitNet
from plugins import TinyClassifier
from torch.utils.data import DataLoader, TensorDataset

import shapeval
from shapeval.callbacks import Explain

DDP_TIMEOUT_SECONDS = 180
DDP_SCRIPT = """
import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

from shapeval.callbacks import Explain


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, images):
        return self.linear(images.mean((2, 3)))

    def test_step(self, batch):
        pass


callback = Explain(0, 1, ["gradient"], out="run")
trainer = Trainer(
    accelerator="cpu", devices=2, strategy="ddp", use_distributed_sampler=False, callbacks=[callback], logger=False
)
images = torch.rand(3 if trainer.global_rank == 0 else 0, 3, 8, 8)
trainer.test(Module(), DataLoader(images, batch_size=2), verbose=False)
assert (callback.run is not None) == trainer.is_global_zero
"""


def run_test_loop(callback, module, images, labels):
    trainer = Trainer(accelerator="cpu", callbacks=[callback], logger=False, enable_progress_bar=False)
    trainer.test(module, DataLoader(TensorDataset(images, labels), batch_size=2), verbose=False)
    return callback.run


def test_explain_callback_matches_python_call(tmp_path):
    torch.manual_seed(0)
    module = LitNet(TinyClassifier())
    pixels = torch.rand(5, 3, 16, 16)
    labels = torch.tensor([0, 1, 2, 0, 1])
    methods = [{"name": "shap-mdp", "max_evals": 30}, "gradcam", "integrated-gradients"]
    callback = Explain(0.5, 0.25, methods, out=tmp_path, limit=3, target="label", class_names=["x", "y", "z"])
    run = run_test_loop(callback, module, (pixels - 0.5) / 0.25, labels)
    assert run.failures.empty
    assert sorted(run.samples["label"]) == ["x", "y", "z"]
    for name, label in run.samples["label"].items():
        index = "xyz".index(label)
        for method, spec in zip(run.methods, methods, strict=True):
            expected = shapeval.explain(shapeval.Classifier(module, 0.5, 0.25), pixels[index], spec, target=index)
            torch.testing.assert_close(run.maps(name, method), expected.values[0], atol=1e-5, rtol=1e-3)
    assert (tmp_path / "report.html").is_file()
    assert len(run_test_loop(callback, module, (pixels - 0.5) / 0.25, labels).samples) == 3


def test_explain_callback_rejects_wrong_normalisation(tmp_path):
    callback = Explain(0, 1, out=tmp_path)
    with pytest.raises(shapeval.ShapevalError, match="mean and std"):
        run_test_loop(callback, LitNet(TinyClassifier()), torch.randn(2, 3, 16, 16), torch.zeros(2).long())


def test_explain_callback_finishes_when_one_rank_has_no_batch(tmp_path):
    (tmp_path / "script.py").write_text(DDP_SCRIPT)
    process = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=DDP_TIMEOUT_SECONDS)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    assert "Traceback" not in output, output
    run = shapeval.load_run(tmp_path / "run")
    assert len(run.samples) == 3
    assert run.failures.empty
    assert (tmp_path / "run" / "report.html").is_file()
