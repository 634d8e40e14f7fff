"""The MDP paper's figures, to show beside a run that repeats its experiment."""

from shapeval.analysis import Ranking
from shapeval.storage import Manifest

TABLE_1_RESIDUALS = {
    "shap-mdp": {"L": "0.21 / 0.20", "T": "0.21 / 0.21"},
    "shap-median-dp": {"L": "0.34 / 0.33", "T": "0.39 / 0.38"},
    "shap-black": {"L": "0.31 / 0.34", "T": "0.30 / 0.32"},
    "shap-white": {"L": "0.23 / 0.26", "T": "0.30 / 0.33"},
    "shap-blur-5": {"L": "0.58 / 0.55", "T": "0.53 / 0.58"},
    "shap-blur-15": {"L": "0.50 / 0.50", "T": "0.60 / 0.58"},
    "shap-blur-51": {"L": "0.31 / 0.31", "T": "0.43 / 0.42"},
    "shap-telea": {"L": "0.56 / 0.55", "T": "0.61 / 0.60"},
    "shap-navier-stokes": {"L": "0.52 / 0.52", "T": "0.55 / 0.56"},
}
"""By method and grey range, the residuals of class 0 and class 1."""
PUBLISHED_NOTE = "paper: Table 1 of the MDP paper, for class 0 / class 1, on the ramp alone."


def get_published_scores(manifest: Manifest, ranking: Ranking) -> dict[str, str]:
    """Return the paper's figure for each method of ``ranking`` that has one. Other experiments have none."""
    data = (manifest.identity or {}).get("data", {})
    if ranking.metric != "residual" or data.get("name") != "shapeval":
        return {}
    methods = ranking.table.index.intersection(list(TABLE_1_RESIDUALS))
    return {method: TABLE_1_RESIDUALS[method][data["range"]] for method in methods}
