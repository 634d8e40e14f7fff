"""Train a learned explainer on tensors with a plain Trainer, and return its checkpoint."""

import torch
from lightning import Trainer

from shapeval.commands.settings import TRAINER_DEFAULTS, suppress_lightning_messages
from shapeval.evaluation import Evaluator, Plan
from shapeval.models.cxplain import CXPlainModule, CXPlainOptions
from shapeval.models.fastshap import FastShapModule, FastShapOptions
from shapeval.reference import Reference
from shapeval.sample import Sample


def create_module(method, classifier, images, output="probability", **options):
    """Return the untrained LightningModule of ``method``. ``images`` are the reference set."""
    plan = Plan([], output=output)
    example = Evaluator(plan, classifier, Reference.from_images(images), Sample("example", images[0])).example
    if method == "cxplain":
        return CXPlainModule(example, CXPlainOptions(**options))
    return FastShapModule(example, FastShapOptions(**options))


def fit_on_images(module, images, step_count, validation_images=None):
    """Run ``step_count`` steps on the unlabelled ``images`` as one batch, validate once, and return the trainer."""
    validation_images = images if validation_images is None else validation_images
    loaders = [
        torch.utils.data.DataLoader([(batch, torch.full((len(batch),), -1))], batch_size=None)
        for batch in (images, validation_images)
    ]
    options = {"accelerator": "cpu", "enable_progress_bar": False, "check_val_every_n_epoch": step_count}
    with suppress_lightning_messages():
        trainer = Trainer(**TRAINER_DEFAULTS | options, max_epochs=step_count)
        trainer.fit(module, *loaders)
    return trainer


def train_checkpoint(path, method, classifier, images, step_count=3, validation_images=None, **options):
    """Train ``method``, save its checkpoint at ``path``, and return ``path``."""
    module = create_module(method, classifier, images, **options)
    fit_on_images(module, images, step_count, validation_images).save_checkpoint(path, weights_only=False)
    return path
