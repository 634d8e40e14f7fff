"""The ``shapeval inspect`` command. It imports torch only after its options have been checked."""

from shapeval.commands.arguments import HELP_FLAGS, split_arguments
from shapeval.commands.preflight import run_preflight
from shapeval.errors import ShapevalError, make_unknown_name_error

OPTION_GROUPS = ("--model", "--data", "--trainer")
OPTIONS = ("--config", "--out", "--layer", "--seed", "--seed_everything", "--batch_size", "--wandb", "--print_config")
USAGE = "shapeval inspect --model.name NAME --data.root DIRECTORY [--out DIRECTORY] [options]"
HELP = f"""\
usage: {USAGE}

Search a model for shortcuts, such as tags and watermarks. It needs no labels or masks.

  --model.name NAME      a timm name, torchvision/<name>, hf/<repository> or a checkpoint
  --data.root DIRECTORY  the images, flat or with one subdirectory per class
  --out DIRECTORY        for the page and the tables; an existing search is resumed (default: a new one in runs/)
  --layer NAME           the feature layer (default: that of gradcam)

These options of 'shapeval evaluate' also apply: --model.*, --data.*, --trainer.*, --config, --seed, --batch_size,
--wandb and --print_config. A config's other settings are ignored."""


def run_command(arguments: list[str]) -> int:
    """Search a model for shortcuts, and write the page and the tables.

    Args:
        arguments: The command-line arguments after ``inspect``.

    Returns:
        The exit code.

    Raises:
        ShapevalError: If the arguments, the model or the data are invalid.
    """
    options, positionals = split_arguments(arguments)
    if any(option in HELP_FLAGS for option, _ in options):
        print(HELP)
        return 0
    if positionals or not options:
        raise ShapevalError(f"Expected options, but got {positionals or 'none'}. Usage: {USAGE}")
    for option, _ in options:
        if option not in ("-c", *OPTIONS) and option.partition(".")[0] not in OPTION_GROUPS:
            raise make_unknown_name_error("inspect option", option, [*OPTIONS, *OPTION_GROUPS])
    grouped_options = [(option, value) for option, value in options if option != "--layer"]
    run_preflight("inspect", [option if value is None else f"{option}={value}" for option, value in grouped_options])

    from shapeval.commands.inspection_job import InspectionCLI, InspectionJob  # This imports torch.
    from shapeval.commands.settings import suppress_lightning_messages

    with suppress_lightning_messages():
        return InspectionJob(InspectionCLI("inspect", arguments)).run()
