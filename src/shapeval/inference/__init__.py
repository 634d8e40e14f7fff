"""The inference engine: batching across images, optimised backends and reduced precision."""

from shapeval.inference.backends import Backend, Purpose
from shapeval.inference.precision import ComputePrecision, Precision, PrecisionCheck
from shapeval.inference.predictor import Predictor
from shapeval.inference.scheduler import ScoreRequest, ScoreTask, gather_tasks, run_lockstep, wait_for_result

__all__ = [
    "Backend",
    "ComputePrecision",
    "Precision",
    "PrecisionCheck",
    "Predictor",
    "Purpose",
    "ScoreRequest",
    "ScoreTask",
    "gather_tasks",
    "run_lockstep",
    "wait_for_result",
]
