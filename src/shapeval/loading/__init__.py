"""Construction of a classifier from a model name, a checkpoint or a user's class."""

from shapeval.loading.cnn import TwoBlockCNN
from shapeval.loading.factory import load, to_classifier
from shapeval.loading.weights import CHECKPOINT_KEY, build_checkpoint_metadata, read_class_names

__all__ = ["CHECKPOINT_KEY", "TwoBlockCNN", "build_checkpoint_metadata", "load", "read_class_names", "to_classifier"]
