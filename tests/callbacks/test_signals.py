"""InterruptOnSignal, and its contract with Lightning's own SIGTERM handler."""

import signal
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from my_models import LitNet
from my_models import test_loader as data_loader

from shapeval.callbacks.signals import HANDLED_SIGNALS, InterruptOnSignal
from shapeval.distributed import JobInterrupted


class TrainableNet(LitNet):
    def training_step(self, batch):
        return self(batch[0]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class SigtermHandlerRecorder(Callback):
    def __init__(self):
        self.handlers = set()

    def on_train_batch_start(self, *_):
        self.handlers.add(signal.getsignal(signal.SIGTERM))

    def on_test_batch_start(self, *_):
        self.handlers.add(signal.getsignal(signal.SIGTERM))


def get_handlers():
    return [signal.getsignal(signal_number) for signal_number in HANDLED_SIGNALS]


@pytest.mark.parametrize("signal_number", HANDLED_SIGNALS)
def test_signal_interrupts_once_and_handlers_are_restored(signal_number):
    previous_handlers = get_handlers()
    with InterruptOnSignal(lambda: Path("my-run")):
        with pytest.raises(JobInterrupted, match=f"{signal_number.name}.* --out my-run$") as error_info:
            signal.raise_signal(signal_number)
        assert get_handlers() == [signal.SIG_IGN, signal.SIG_IGN]
    assert error_info.value.exit_code == 128 + signal_number
    assert get_handlers() == previous_handlers


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|barebones)")
@pytest.mark.parametrize("loop_name", ["fit", "test"])
def test_callback_replaces_lightning_sigterm_handler(loop_name):
    recorder = SigtermHandlerRecorder()
    with InterruptOnSignal(Path) as callback:
        expected_handler = signal.getsignal(signal.SIGTERM)
        trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True, callbacks=[callback, recorder])
        getattr(trainer, loop_name)(TrainableNet(), data_loader)
    assert recorder.handlers == {expected_handler}


class SignalledFinaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def test_signal_during_finaliser_still_interrupts_job():
    def run_job():
        SignalledFinaliser()
        for _ in range(500):
            time.sleep(0.01)

    with InterruptOnSignal(Path), pytest.raises(JobInterrupted, match="Interrupted by SIGTERM"):
        run_job()
