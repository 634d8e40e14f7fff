"""A stored run whose analyses are computed once, for all outputs."""

from functools import cached_property

from shapeval.analysis.classes import ClassSummary, summarise_classes
from shapeval.analysis.ranking import Ranking, compute_rankings
from shapeval.analysis.recommendation import Recommendation, compute_recommendation
from shapeval.storage import Run


class AnalysedRun(Run):
    """A run that computes each analysis on first access. The tables, the report, the console and W&B share them."""

    @cached_property
    def recommendation(self) -> Recommendation:
        """Which method to use, and how sure that is."""
        return compute_recommendation(self)

    @cached_property
    def rankings(self) -> list[Ranking]:
        """The methods, ordered by each score."""
        return compute_rankings(self, self.recommendation)

    @cached_property
    def classes(self) -> ClassSummary:
        """The accuracy, mean map and scores of each class. The first access reads one map file per sample."""
        return summarise_classes(self, self.recommendation)
