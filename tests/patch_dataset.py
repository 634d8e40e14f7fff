"""Images whose class is the colour of a patch, and a small CNN that detects those colours."""

import torch
from torch import nn

import shapeval

SIZE = 32
PATCH_SIZE = 10
COLOURS = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]])


def create_patch_images(count, class_count=4):
    """Return textured images, their labels, and the masks of their patches."""
    generator = torch.Generator().manual_seed(0)
    images = 0.3 + 0.4 * torch.rand(count, 3, SIZE, SIZE, generator=generator)
    labels = torch.arange(count) % class_count
    masks = torch.zeros(count, SIZE, SIZE, dtype=torch.bool)
    for mask, (top, left) in zip(masks, torch.randint(SIZE - PATCH_SIZE, (count, 2), generator=generator), strict=True):
        mask[top : top + PATCH_SIZE, left : left + PATCH_SIZE] = True
    return torch.where(masks[:, None], COLOURS[labels][:, :, None, None], images), labels, masks


class PatchNet(nn.Module):
    """Each channel of ``detect`` responds to one colour, and ``head`` passes its mean on as that class's logit."""

    def __init__(self, class_count=4):
        super().__init__()
        self.detect = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.ReLU())
        self.head = nn.Linear(4, class_count, bias=False)
        self.detect[0].weight.data = (COLOURS - 0.5)[:, :, None, None].repeat(1, 1, 2, 2) / 2
        self.detect[0].bias.data = -(COLOURS.sum(1) - 1)
        self.detect[0].bias.data -= 0.5
        self.head.weight.data = 120 * torch.eye(class_count, 4)

    def forward(self, images):
        return self.head(self.detect(images).mean((2, 3)))


def create_patch_classifier(class_count=4):
    return shapeval.Classifier(PatchNet(class_count), 0, 1)
