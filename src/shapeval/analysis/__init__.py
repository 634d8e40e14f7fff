"""The recommendation, rankings, class summaries and significance tests, computed from a stored run."""

from shapeval.analysis.analysed_run import AnalysedRun
from shapeval.analysis.classes import ClassSummary
from shapeval.analysis.decision import MIN_SAMPLE_COUNT
from shapeval.analysis.notes import collect_run_notes, format_sample_count
from shapeval.analysis.ranking import Ranking, build_summary_table, compute_rankings
from shapeval.analysis.recommendation import Recommendation, compute_recommendation
from shapeval.analysis.sanity_checks import run_sanity_checks
from shapeval.analysis.schedule import iterate_rounds
from shapeval.analysis.score_roles import describe_model_output, split_score_name
from shapeval.analysis.statistics import compute_confidence_interval
from shapeval.analysis.tables import write_tables

__all__ = [
    "MIN_SAMPLE_COUNT",
    "AnalysedRun",
    "ClassSummary",
    "Ranking",
    "Recommendation",
    "build_summary_table",
    "collect_run_notes",
    "compute_confidence_interval",
    "compute_rankings",
    "compute_recommendation",
    "describe_model_output",
    "format_sample_count",
    "iterate_rounds",
    "run_sanity_checks",
    "split_score_name",
    "write_tables",
]
