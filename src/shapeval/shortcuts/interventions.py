"""Paste a crop into an image or remove it, with a random region of the same size as the control."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeval.inference import Predictor, ScoreRequest
from shapeval.shortcuts.concepts import Box

CONTROL_ATTEMPT_COUNT = 8


class Edit(NamedTuple):
    """An image ``(C, H, W)`` whose ``box`` is replaced by ``content``, which is broadcast to the box."""

    image: Tensor
    box: Box
    content: Tensor

    def apply_edit(self) -> Tensor:
        """Return the edited copy of the image."""
        image = self.image.clone()
        image[self.box.slices] = self.content
        return image


def create_removal(image: Tensor, box: Box) -> Edit:
    """Fill ``box`` with the image's mean colour."""
    return Edit(image, box, image.mean((1, 2), keepdim=True))


def draw_control_box(box: Box, image_size: tuple[int, int], generator: np.random.Generator) -> Box:
    """Draw several uniformly placed boxes of the size of ``box``, and return the first that overlaps it least."""
    origins = generator.integers(np.subtract(image_size, box[2:]) + 1, size=(CONTROL_ATTEMPT_COUNT, 2))
    return min((Box(top, left, box.height, box.width) for top, left in origins.tolist()), key=box.compute_overlap)


def score_edits(predictor: Predictor, edits: Sequence[Edit], class_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the score of ``class_index`` for each edited image, and whether that class is predicted."""

    def make_images(rows: slice) -> Tensor:
        return torch.stack([edit.apply_edit() for edit in edits[rows]]).to(predictor.device)

    logits = predictor.compute_scores([ScoreRequest(len(edits), make_images, targets=None)])[0]
    return predictor.classifier.convert_logits(logits)[:, class_index].numpy(), logits.argmax(1).numpy() == class_index
