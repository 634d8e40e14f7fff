"""The job of ``shapeval inspect``."""

from contextlib import AbstractContextManager
from pathlib import Path

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from shapeval.callbacks.shortcut_logger import WandbShortcutLogger
from shapeval.commands.job import EXIT_PARTIAL_FAILURE, Job
from shapeval.commands.settings import JobCLI
from shapeval.distributed import ProcessGroup
from shapeval.distributed.stage_tracker import DistributedStageTracker
from shapeval.shortcuts.directory import PAGE_FILE, TASKS_DIRECTORY, open_search_directory, register_search
from shapeval.shortcuts.outputs import write_outputs
from shapeval.shortcuts.page import list_notes
from shapeval.shortcuts.records import SearchResult
from shapeval.shortcuts.search import ShortcutSearch
from shapeval.shortcuts.tasks import TaskRunner
from shapeval.storage import RunDirectory
from shapeval.text import escape_control_characters

USED_SETTINGS = ("model", "data", "trainer", "layer", "seed_everything", "batch_size", "wandb")
MAX_PRINTED_COUNT = 5


class InspectionCLI(JobCLI):
    """Parse the options of ``evaluate``, so that its configs apply, and ``--layer``."""

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        parser.add_argument("--layer", type=str | None, help="The feature layer. The default is that of gradcam.")

    def dump_config(self) -> str:
        """Return the options that the search uses, as YAML."""
        options = yaml.safe_load(super().dump_config())
        used_options = {name: value for name, value in options.items() if name in USED_SETTINGS}
        return yaml.safe_dump(used_options, sort_keys=False, allow_unicode=True)


class InspectionJob(Job):
    """A shortcut search. The constructor rejects invalid input, before a directory is created or a rank starts."""

    logger_class = WandbShortcutLogger

    def __init__(self, cli: JobCLI) -> None:
        super().__init__(cli)
        classifier, data = self.load_inputs()
        self.search = ShortcutSearch(classifier, data, self.config.layer, self.config.batch_size)
        self._model_hash = ""

    def open_directory(self, path: Path) -> AbstractContextManager[RunDirectory]:
        return open_search_directory(path)

    def initialize_run(self, run_directory: RunDirectory) -> None:
        self._model_hash = register_search(run_directory, self.search)

    def run_stages(self, run_directory: RunDirectory, process_group: ProcessGroup) -> int:
        model_hash = process_group.broadcast_object(self._model_hash)
        tracker = DistributedStageTracker(self.trainer, process_group, run_directory)
        result = self.search.run_stages(TaskRunner(run_directory.path / TASKS_DIRECTORY, tracker), model_hash)
        if not process_group.is_global_zero:
            return 0
        write_outputs(run_directory, self.search, result)
        for logger in self.trainer.loggers:
            if isinstance(logger, WandbShortcutLogger):
                logger.log_candidates(self.search, result)
        lines = [*_describe_candidates(result), *list_notes(result), f"Page: {run_directory.path / PAGE_FILE}"]
        print(*map(escape_control_characters, lines), sep="\n")
        return EXIT_PARTIAL_FAILURE if result.failures else 0


def _describe_candidates(result: SearchResult) -> list[str]:
    if not result.candidates:
        return [f"No candidate: none of the {result.concept_count:,} concepts passed the paste test."]
    line_format = (
        "  {candidate}. {class_name}: in {sample_fraction:.0%} of the images predicted as it, paste effect "
        "{effect:+.2f}, pixel similarity {pixel_similarity:.2f}"
    )
    return [
        f"Candidates: {len(result.candidates)}, most suspicious first. Object parts pass too, so view the crops.",
        *(line_format.format_map(candidate.evidence) for candidate in result.candidates[:MAX_PRINTED_COUNT]),
    ]
