"""The HTML report, its charts and the per-sample figures, built from run directories alone."""

from shapeval.report.charts import plot_cost_chart, plot_curve_chart, plot_ranking_chart, plot_run_charts
from shapeval.report.class_findings import describe_classes
from shapeval.report.comparison import compare_runs
from shapeval.report.encoding import encode_data_uri
from shapeval.report.figures import save_sample_figures
from shapeval.report.outputs import save_charts, write_latex, write_run_outputs
from shapeval.report.page import write_report
from shapeval.report.selection import select_samples
from shapeval.report.sentences import describe_direction, describe_inference, describe_ranking
from shapeval.report.templates import compute_csp_hash
from shapeval.report.verdict import describe_recommendation

__all__ = [
    "compare_runs",
    "compute_csp_hash",
    "describe_classes",
    "describe_direction",
    "describe_inference",
    "describe_ranking",
    "describe_recommendation",
    "encode_data_uri",
    "plot_cost_chart",
    "plot_curve_chart",
    "plot_ranking_chart",
    "plot_run_charts",
    "save_charts",
    "save_sample_figures",
    "select_samples",
    "write_latex",
    "write_report",
    "write_run_outputs",
]
