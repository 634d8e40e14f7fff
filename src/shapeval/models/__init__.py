"""The LightningModule that trains a classifier, and the ``--model.*`` options."""

from shapeval.models.config import ModelConfig
from shapeval.models.image_classifier import ImageClassifier

__all__ = ["ImageClassifier", "ModelConfig"]
