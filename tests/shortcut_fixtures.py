"""A model with known weights that relies on a tag, and images whose objects and tags have known positions."""

import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import shapeval
from shapeval.shortcuts.concepts import Box

CLASS_NAMES = ["red", "green", "<b>blue"]
IMAGE_SIDE = 32


class TagModel(nn.Module):
    """Score each class by the area of its colour, and add ``tag_weight`` times the white area to the class green.

    Args:
        tag_weight: With 0, the model has a feature for the tag, but ignores it.
        batch_log_path: A file to which each forward pass appends its batch size.
        delay_path: While this file exists, each forward pass sleeps.
    """

    def __init__(self, tag_weight=3.0, batch_log_path=None, delay_path=None):
        super().__init__()
        self._batch_log_path = batch_log_path
        self._delay_path = delay_path
        detector = nn.Conv2d(3, 4, 1)
        weight = torch.tensor([[1.0, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, 1, 1]])
        detector.load_state_dict({"weight": weight[..., None, None], "bias": torch.tensor([0, 0, 0, -2.0])})
        self.features = nn.Sequential(detector, nn.ReLU(), nn.AvgPool2d(4))
        self.head = nn.Linear(4, 3, bias=False)
        self.head.load_state_dict({"weight": torch.tensor([[1, 0, 0, 0], [0, 1, 0, tag_weight], [0, 0, 1, 0]])})

    def forward(self, images):
        if self._batch_log_path:
            with Path(self._batch_log_path).open("a") as file:
                file.write(f"{len(images)}\n")
        if self._delay_path and Path(self._delay_path).exists():
            time.sleep(0.2)
        return self.head(self.features(images).sum((2, 3)))


def create_classifier(**init_args):
    return shapeval.Classifier(TagModel(**init_args), 0, 1, size=IMAGE_SIDE, class_names=CLASS_NAMES)


class TaggedImages:
    """Grey noise with an 8 by 8 object in the colour of class ``index % 3``. Every fourth image has a white tag."""

    def __init__(self, image_count=72):
        generator = np.random.default_rng(0)
        self.images = torch.from_numpy(generator.integers(110, 146, (image_count, 3, IMAGE_SIDE, IMAGE_SIDE))) / 255
        self.labels = [index % 3 for index in range(image_count)]
        self.masks = torch.zeros(image_count, IMAGE_SIDE, IMAGE_SIDE, dtype=torch.bool)
        self.tag_boxes = {}
        for index, image in enumerate(self.images):
            object_box, tag_box = (
                Box(8 * (cell // 4), 8 * (cell % 4), 8, 8) for cell in generator.permutation(16)[:2].tolist()
            )
            image[object_box.slices] = torch.eye(3)[self.labels[index], :, None, None]
            self.masks[index][object_box.slices] = True
            if index % 4 == 0:
                image[tag_box.slices] = 1
                self.tag_boxes[index] = tag_box

    def save_files(self, directory):
        directory.mkdir()
        for index, image in enumerate(self.images):
            pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(directory / f"{index}.png")
        return directory

    def list_tag_candidates(self, candidates):
        """Return the candidates whose every crop is exactly a tag."""
        is_tag = [
            self.tag_boxes.get(int(Path(row.sample).stem)) == (row.top, row.left, row.height, row.width)
            for row in candidates.itertuples()
        ]
        is_tag_by_candidate = candidates.assign(is_tag=is_tag).groupby("candidate")["is_tag"].all()
        return is_tag_by_candidate.index[is_tag_by_candidate].tolist()
