"""Lightning callbacks that explain, score, store and log."""

from shapeval.callbacks.explain import Explain
from shapeval.callbacks.wandb_logger import WandbRunLogger

__all__ = ["Explain", "WandbRunLogger"]
