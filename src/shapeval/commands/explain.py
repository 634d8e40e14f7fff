"""The ``shapeval explain`` command: an evaluation of individual files, with figures and without metrics."""

import json

from shapeval.commands.arguments import HELP_FLAGS, split_arguments
from shapeval.commands.preflight import run_preflight
from shapeval.errors import ShapevalError

DEFAULT_METHOD = "shap-mean"
USAGE = "shapeval explain IMAGE [IMAGE ...] [--model MODEL] [--method METHOD] [--out DIRECTORY] [options]"
HELP = f"""\
usage: {USAGE}

Compute and plot attribution maps for a few images.

  IMAGE            an image file, or a directory of images
  --model MODEL    a timm name, torchvision/<name>, hf/<repository>, a checkpoint or a model file
  --method METHOD  a name, or '{{name: cpda, patch: 40}}'; repeat it to compare (default: {DEFAULT_METHOD})
  --out DIRECTORY  the run directory, for the figures, the maps and the report

The options of 'shapeval evaluate' also apply, such as --target, --format or --model.weights."""


def run_command(arguments: list[str]) -> int:
    """Translate the arguments to those of ``shapeval evaluate``, and run it.

    Args:
        arguments: The command-line arguments after ``explain``.

    Returns:
        The exit code.

    Raises:
        ShapevalError: If there is no image, or the arguments, the model or the data are invalid.
    """
    options, image_paths = split_arguments(arguments)
    if any(option in HELP_FLAGS for option, _ in options):
        print(HELP)
        return 0
    if not image_paths:
        raise ShapevalError(f"Expected at least one image file or directory. Usage: {USAGE}")

    methods = []
    forwarded_arguments = []
    for option, value in options:
        if value is None:
            forwarded_arguments.append(option)
        elif option == "--method":
            methods.append(value)
        elif option == "--model":
            forwarded_arguments.append(f"--model.name={value}")
        else:
            forwarded_arguments.append(f"{option}={value}")
    evaluate_arguments = [
        f"--data.files={json.dumps(image_paths, ensure_ascii=False)}",
        f"--methods=[{', '.join(methods or [DEFAULT_METHOD])}]",
        "--metrics=[]",
        "--background=false",  # A few images are not a representative reference set.
        "--include_training_images=true",  # The user has chosen the images.
        "--pictures=null",
        "--save_values=true",
        "--wandb=disabled",
        *forwarded_arguments,
    ]
    run_preflight("evaluate", evaluate_arguments, suggested_options=["--method"])

    from shapeval.commands import evaluate  # This imports torch.

    return evaluate.run_command(evaluate_arguments)
