"""The options of ``train`` and ``evaluate``, parsed by LightningCLI."""

import inspect
import logging
import os
import re
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
import yaml
from jsonargparse import Namespace
from lightning import Callback, Trainer
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, LayerSync
from lightning.pytorch.plugins import Precision as PrecisionPlugin
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from shapeval.analysis.decision import DEFAULT_MARGIN
from shapeval.classifier import Output, Target
from shapeval.commands.arguments import DEFAULT_CONFIGS, resolve_configs
from shapeval.commands.yaml_arguments import prepare_arguments
from shapeval.data import Data
from shapeval.distributed.lightning_compat import disable_slurm_checkpoints, get_start_method
from shapeval.errors import ShapevalError
from shapeval.evaluation import Plan
from shapeval.inference import Precision
from shapeval.loading.class_paths import check_import_path, get_return_type, is_model_factory
from shapeval.metrics import Metric
from shapeval.models import ModelConfig
from shapeval.options import Options, import_object

SpecList = list[str | dict[str, Any]]
TRAINER_DEFAULTS = {
    "devices": 1,
    "logger": False,
    "default_root_dir": "runs",
    "enable_checkpointing": False,  # Training adds its checkpoint callbacks once the run directory is known.
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "inference_mode": False,
    "use_distributed_sampler": False,
}
COMPONENT_CLASSES = (
    Data,
    Options,
    Metric,
    Accelerator,
    Callback,
    CheckpointIO,
    ClusterEnvironment,
    LayerSync,
    Logger,
    PrecisionPlugin,
    Profiler,
    Strategy,
)
"""Besides models, the base classes of what a ``class_path`` may construct."""
SUPPORTED_TRAINER_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")
ACCELERATOR_MESSAGE = (
    "--trainer.accelerator {name} is not supported: scores are computed in float64, which needs cpu or cuda."
)
LIGHTNING_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.fabric.strategies.launchers": logging.INFO,  # It logs the exit code of a failed rank.
}
IGNORED_WARNING_PATTERNS = (
    "does not have many workers",
    "Total length of `.*` across ranks is zero",
    "`DataLoader` within local rank has zero length",
    "Checkpoint directory .* exists and is not empty",
    "it is recommended to use `Trainer\\(devices=1",
    "LeafSpec",
    "module.s. in eval mode at the start of training",  # A learned explainer's backbone is frozen.
)
OMITTED_ERROR_LINE_PREFIXES = (
    "Does not validate against any of the Union subtypes",
    "Subtypes:",
    "Errors:",
    "Problem with given class_path",
    "Expected a <class 'NoneType'>",
    "Given value type:",
    "Given value: NestedArg(",
    "Given value: {",
)
TRAINING_OPTIONS = ("freeze_classifier", "fastshap", "cxplain", "roar")
MAX_ERROR_LENGTH = 600
MAX_SEED = 2**32 - 1
MAX_PICTURE_COUNT = 1_000_000
MAX_PATIENCE = 10_000


@contextmanager
def suppress_lightning_messages() -> Iterator[None]:
    """Hide Lightning's informational logs and expected warnings. Restore the log levels and filters on exit."""
    with warnings.catch_warnings(), ExitStack() as stack:
        for pattern in IGNORED_WARNING_PATTERNS:
            warnings.filterwarnings("ignore", f".*{pattern}")
        for name, level in LIGHTNING_LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


class JobCLI(LightningCLI):
    """Parse a command's arguments on top of its default config, and construct the job's components.

    Args:
        command: ``train`` or ``evaluate``.
        arguments: The command-line arguments after ``command``.

    Attributes:
        plan: The methods and metrics.
        data: The dataset.
        model_config: The ``--model.*`` options. LightningCLI adds ``config`` and ``trainer``.

    Raises:
        ShapevalError: If an option is unknown, empty or invalid.
    """

    def __init__(self, command: str, arguments: list[str]) -> None:
        self._command = command
        self._arguments = prepare_arguments(resolve_configs(command, arguments))
        super().__init__(
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            # Without CUDA, "auto" would select MPS on Apple hardware.
            trainer_defaults=TRAINER_DEFAULTS | {"accelerator": "auto" if torch.cuda.is_available() else "cpu"},
            parser_kwargs={
                "prog": f"shapeval {command}",
                "usage": "%(prog)s [--config CONFIG] [--model.name NAME] [--data.root DIRECTORY] [options]",
                "description": f"Options override the packaged config '{DEFAULT_CONFIGS[command]}', and later "
                "options override earlier ones. --config takes a path or the name of a packaged config. "
                "--debug prints the traceback of each error.",
                "exit_on_error": False,
            },
            run=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add every option except the Trainer's, in the order of ``--help``."""
        parser.add_class_arguments(ModelConfig, "model")
        parser.add_subclass_arguments(Data, "data", required=True)
        _add_method_options(parser.add_argument_group("Methods and metrics"))
        _add_run_options(parser.add_argument_group("The run and its output"))
        _add_training_options(parser.add_argument_group("Further training, for train only"))

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the Trainer's options, which ``--help`` lists last."""
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Set ``config`` and ``plan`` from the constructor's arguments. ``args`` is ignored."""
        try:
            config = parser.parse_args(self._arguments)
        except (ArgumentError, UnicodeError) as error:
            raise ShapevalError(_format_parser_error(error)) from None
        # YAML reads `background:` as null. The parser accepts that, and it would act as false.
        is_builtin_data = config.data.class_path.startswith("shapeval.")  # A user's class may have required arguments.
        for key, default in parser.parse_args(
            ["--data", config.data.class_path if is_builtin_data else "Folder"]
        ).items():
            is_empty = key in config and config[key] is None and default is not None
            if is_empty and not key.startswith(("trainer.", "pictures")):
                raise ShapevalError(f"The option {key} is empty. Set a value, or remove the key.")
        if not 0 <= config.seed_everything <= MAX_SEED:
            raise ShapevalError(f"--seed must be between 0 and {MAX_SEED}, but got {config.seed_everything}.")
        if not 0 <= (config.pictures or 0) <= MAX_PICTURE_COUNT:
            raise ShapevalError(f"--pictures must be between 0 and {MAX_PICTURE_COUNT:,}, but got {config.pictures}.")
        if not 1 <= config.patience <= MAX_PATIENCE:
            raise ShapevalError(f"--patience must be between 1 and {MAX_PATIENCE:,}, but got {config.patience}.")
        for option in TRAINING_OPTIONS if self._command != "train" else ():
            if config[option] not in (None, False):
                print(f"Ignoring --{option}: only 'shapeval train' uses it.", file=sys.stderr)
        for value in (config.model.init_args, config.data, config.trainer, config.methods, config.metrics):
            _check_class_paths(value)
        config.target = _convert_target_indices(config.target)
        self.config = config
        self.plan = Plan(
            config.methods,
            config.metrics,
            target=config.target,
            output=config.output,
            precision=config.precision,
            batch_size=config.batch_size,
            seed=config.seed_everything,
            until_decided=config.until_decided,
            margin=config.margin,
        )

    def instantiate_classes(self) -> None:
        """Construct the model, the data and the trainer, and reject unsupported Trainer options."""
        accelerator = self.config.trainer.accelerator
        if isinstance(accelerator, str) and accelerator not in ("auto", "cpu", "cuda", "gpu"):
            raise ShapevalError(ACCELERATOR_MESSAGE.format(name=accelerator))
        try:
            self.config_init = self.parser.instantiate(self.config)
            self.data: Data = self.config_init.data
            self.model_config: ModelConfig = self.config_init.model
            self.config_init.trainer.plugins = _select_plugins(self.config_init.trainer.plugins)
            self.trainer = self.instantiate_trainer()
            disable_slurm_checkpoints(self.trainer)
            _check_accelerator(self.trainer)
            _check_precision(self.trainer)
            _configure_processes(self.trainer)
        except Exception as error:  # Lightning rejects invalid Trainer options with several exception types.
            raise ShapevalError(str(error.__cause__ or error)) from error

    def create_trainer(self, **overrides: Any) -> Trainer:
        """Construct another trainer from the ``--trainer.*`` options and ``overrides``, for a further model."""
        options = vars(self.parser.instantiate(self.config).trainer)
        trainer = self.instantiate_trainer(**options | {"plugins": _select_plugins(options["plugins"])} | overrides)
        disable_slurm_checkpoints(trainer)
        return trainer

    def dump_config(self) -> str:
        """Return all options as YAML. ``out`` is cleared, so that a repetition gets its own run directory."""
        config = self.config.clone()
        config.out = None
        options = yaml.safe_load(self.parser.dump(config))
        class_names = config.get("data.init_args.class_names")
        if isinstance(class_names, list):  # The parser writes a subclass's string "1e3" as a number.
            options["data"]["init_args"]["class_names"] = class_names
        return yaml.safe_dump(options, sort_keys=False, allow_unicode=True)


def _add_method_options(group: Any) -> None:
    group.add_argument(
        "--methods",
        type=SpecList,
        default=[],
        help="The attribution methods: names, or mappings such as {name: cpda, patch: 40}.",
    )
    group.add_argument(
        "--metrics",
        type=SpecList,
        default=[],
        help="The metrics: names, or mappings such as {name: deletion, fill: black}.",
    )
    group.add_argument(
        "--until_decided",
        type=bool,
        default=False,
        help="Whether to stop as soon as the recommendation is decided, and to drop methods that are worse.",
    )
    group.add_argument(
        "--margin",
        type=float,
        default=DEFAULT_MARGIN,
        help="The deficit that counts as about as good, as a fraction of the best method's lead over the best control.",
    )
    group.add_argument(
        "--target",
        type=list[str | int] | str | int,
        default="predicted",
        help="The classes to explain: predicted, label, top-K, positive, a class name or index, or a list of "
        "them. A number that is the name of a class selects that class.",
    )
    group.add_argument("--output", type=Output, default="probability", help="The model output to explain.")
    group.add_argument(
        "--precision",
        type=Precision,
        default="auto",
        help="auto picks the fastest precision that passes an accuracy check on this model. "
        "Metrics that measure small differences always use fp32.",
    )
    group.add_argument(
        "--batch_size",
        type=int | None,
        help="The number of perturbed images per forward pass. The default depends on the device.",
    )
    group.add_argument("--background", type=bool, default=True, help="Whether to draw the reference set from the data.")
    group.add_argument(
        "--include_training_images",
        type=bool,
        default=False,
        help="Whether to evaluate a checkpoint from 'shapeval train' also on its training and validation images.",
    )


def _add_run_options(group: Any) -> None:
    group.add_argument(
        "--out",
        type=str | None,
        help="The run directory. An existing run is resumed. The default is a new directory in runs/.",
    )
    group.add_argument(
        "--seed_everything",
        "--seed",
        type=int,
        default=0,
        help="The random seed of the data, the training and the methods.",
    )
    group.add_argument(
        "--pictures",
        type=int | None,
        default=20,
        help="The number of samples to save a figure for, at most 1,000,000. null selects all samples.",
    )
    group.add_argument("--format", type=Literal["png", "svg", "pdf"], default="png", help="The figures' file format.")
    group.add_argument(
        "--save_values", type=bool, default=False, help="Whether to also save each sample's maps as .npz."
    )
    group.add_argument(
        "--wandb",
        type=Literal["offline", "online", "disabled"],
        default="offline",
        help="The Weights & Biases mode. Only online uploads data.",
    )
    group.add_argument(
        "--patience",
        type=int,
        default=3,
        help="Stop training after this many epochs without a lower val/loss. At most 10,000.",
    )


def _add_training_options(group: Any) -> None:
    group.add_argument(
        "--freeze_classifier",
        type=bool,
        default=False,
        help="Whether to leave the model as it is, and train only the learned explainers.",
    )
    stage_descriptions = {
        "fastshap": "Train FastSHAP, and add it to the methods",
        "cxplain": "Train CXPlain, and add it to the methods",
        "roar": "After the evaluation, run ROAR and KAR on the methods",
    }
    for name, description in stage_descriptions.items():
        group.add_argument(
            f"--{name}",
            type=dict[str, Any] | None,
            help=f"{description}. The value is a mapping of options, and --{name}.OPTION sets one of them.",
        )


def _format_parser_error(error: Exception) -> str:
    """Reduce jsonargparse's nested report on every member of a union type to one line."""
    lines = [line.strip().removeprefix("- ") for line in str(error).splitlines()]
    message = ""
    for line in lines:
        if line and not line.startswith(OMITTED_ERROR_LINE_PREFIXES):
            message += f" {line}" if not message or message.endswith((":", ".")) else f". {line}"
    return message.strip()[:MAX_ERROR_LENGTH]


def _convert_target_indices(target: Any) -> Target:
    """Convert plain integers, which the parser keeps as text. Names such as ``007`` or ``1.10`` stay text."""
    if isinstance(target, list):
        return [_convert_target_indices(item) for item in target]  # type: ignore[misc]
    return int(target) if re.fullmatch(r"0|-?[1-9][0-9]*", str(target)) else target


def _check_class_paths(value: Any) -> None:
    """Restrict each nested ``class_path`` to models and components. The parser would instantiate any class."""
    if isinstance(value, Namespace):
        value = value.as_dict()
    if isinstance(value, dict):
        class_path = value.get("class_path")
        if isinstance(class_path, str) and "." in class_path:
            check_import_path(class_path)
            factory = import_object(class_path)
            if not (_is_component_factory(factory) or is_model_factory(factory)):
                raise ShapevalError(
                    f"class_path '{class_path}' must be a subclass of nn.Module, of shapeval's Data, Explainer, Metric "
                    "or Perturbation, or of a Trainer component. Construct any other object in your own class."
                )
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_class_paths(item)


def _is_component_factory(factory: Any) -> bool:
    """Return whether ``factory`` is a class that the options take, or a function that is annotated to return one."""
    cls = get_return_type(factory) if inspect.isfunction(factory) else factory
    return isinstance(cls, type) and issubclass(cls, COMPONENT_CLASSES)


def _select_plugins(plugins: Any) -> Any:
    """In a SLURM job of one task, let Lightning launch the ranks. It would otherwise run on one device only."""
    is_single_task = SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) == 1
    plugin_list = plugins if isinstance(plugins, list) else [plugins] if plugins else []
    has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugin_list)
    if is_single_task and not has_environment and not TorchElasticEnvironment.detect():
        return [*plugin_list, LightningEnvironment()]
    return plugins


def _check_accelerator(trainer: Trainer) -> None:
    """Reject what ``auto``, ``gpu`` or a class path resolved to, unless it is the CPU or CUDA."""
    if not isinstance(trainer.accelerator, CPUAccelerator | CUDAAccelerator):
        raise ShapevalError(ACCELERATOR_MESSAGE.format(name=type(trainer.accelerator).__name__))


def _check_precision(trainer: Trainer) -> None:
    if trainer.precision not in SUPPORTED_TRAINER_PRECISIONS:
        raise ShapevalError(
            f"--trainer.precision {trainer.precision} is not supported: it converts the model's weights, and the "
            "methods pass float32 images. Set --precision for faster explanations, or --trainer.precision "
            "bf16-mixed or 16-mixed for faster training."
        )


def _configure_processes(trainer: Trainer) -> None:
    """Check that the strategy matches the launched processes."""
    strategy = trainer.strategy
    if isinstance(strategy, SingleDeviceStrategy):
        launchers: dict[str, type[ClusterEnvironment]] = {"torchrun": TorchElasticEnvironment, "srun": SLURMEnvironment}
        for launcher, environment in launchers.items():
            process_count = environment().world_size() if environment.detect() else 1
            if process_count > 1:
                raise ShapevalError(
                    f"{launcher} started {process_count} processes, but --trainer.devices is 1. Set it to match."
                )
    elif isinstance(strategy, DDPStrategy) and get_start_method(strategy) == "popen" and strategy.cluster_environment:
        strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        expected_count = trainer.num_devices * trainer.num_nodes
        needs_srun = trainer.num_nodes > 1 or isinstance(strategy.cluster_environment, SLURMEnvironment)
        if needs_srun and SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
            task_count = int(os.environ["SLURM_NTASKS"])
            if task_count != expected_count:
                raise ShapevalError(
                    f"SLURM_NTASKS is {task_count}, but --trainer.devices {trainer.num_devices} on --trainer.num_nodes "
                    f"{trainer.num_nodes} needs {expected_count} tasks. Submit the job with "
                    f"--nodes={trainer.num_nodes} --ntasks-per-node={trainer.num_devices}, and start it with srun."
                )
    else:
        name = type(strategy).__name__
        if isinstance(strategy, DDPStrategy):
            name += f" with start_method={get_start_method(strategy)}"
        raise ShapevalError(f"--trainer.strategy {name} is not supported. For several devices, use the strategy ddp.")
