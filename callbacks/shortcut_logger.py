"""The Weights & Biases logger of a shortcut search."""

from shapeval.callbacks.wandb_logger import WandbRunLogger
from shapeval.shortcuts.outputs import build_evidence_table
from shapeval.shortcuts.page import render_crop_tiles
from shapeval.shortcuts.records import SearchResult
from shapeval.shortcuts.search import ShortcutSearch


class WandbShortcutLogger(WandbRunLogger):
    """Log the candidates of a search, with the privacy settings and the error handling of a run's logger."""

    def log_candidates(self, search: ShortcutSearch, result: SearchResult) -> None:
        """Log the count of candidates, and a table with each one's crops and its row of ``evidence.csv``."""
        if not self._is_active:
            return
        with self._suppress_wandb_errors("W&B failed to build the table of candidates") as wandb:
            rows = [
                [
                    [wandb.Image(tile.crop, caption=tile.sample_name) for tile in render_crop_tiles(search, candidate)],
                    *candidate.evidence.values(),
                ]
                for candidate in result.candidates
            ]
            table = wandb.Table(columns=["crops", *build_evidence_table(result).columns], data=rows)
            self.log_metrics({"shortcuts/candidates": table, "shortcuts/candidate_count": len(rows)})
