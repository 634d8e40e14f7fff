"""A model with its preprocessing and class names."""

from shapeval.classifier.class_index import ClassIndex, Target
from shapeval.classifier.classifier import Classifier, Head, Output
from shapeval.classifier.network import Network
from shapeval.classifier.preprocessing import Preprocessing, ResizeCrop

__all__ = ["ClassIndex", "Classifier", "Head", "Network", "Output", "Preprocessing", "ResizeCrop", "Target"]
