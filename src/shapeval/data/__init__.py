"""Datasets (ground-truth tasks, directories and public datasets), and the LightningDataModule that loads them."""

from shapeval.data.base import Data
from shapeval.data.datamodule import ImageDataModule
from shapeval.data.flowers import Flowers
from shapeval.data.folder import Folder
from shapeval.data.imagenet_s import ImageNetS50
from shapeval.data.items import SPLITS, Item, SampleLoadFailure, Split
from shapeval.data.pets import Pets
from shapeval.data.shapeval_dataset import SHAPEval
from shapeval.data.tasks import Task

__all__ = [
    "SPLITS",
    "Data",
    "Flowers",
    "Folder",
    "ImageDataModule",
    "ImageNetS50",
    "Item",
    "Pets",
    "SHAPEval",
    "SampleLoadFailure",
    "Split",
    "Task",
]
