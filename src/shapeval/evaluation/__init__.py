"""The evaluator that ``explain()``, the commands and the callback share."""

from shapeval.evaluation.evaluator import Evaluator, Outcome
from shapeval.evaluation.plan import Plan, Round, Step
from shapeval.evaluation.registration import build_run_identity, register_evaluation
from shapeval.evaluation.result_writer import ResultWriter
from shapeval.evaluation.run_evaluator import CompletedSample, RunEvaluator

__all__ = [
    "CompletedSample",
    "Evaluator",
    "Outcome",
    "Plan",
    "ResultWriter",
    "Round",
    "RunEvaluator",
    "Step",
    "build_run_identity",
    "register_evaluation",
]
