"""The user's own module, as the examples in the docs import it."""

import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Sequential):
    def __init__(self, classes=2):
        super().__init__(
            nn.Conv2d(3, 4, 16, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes)
        )


class LitNet(LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = net or Net()

    def forward(self, images):
        return self.net(images)

    def test_step(self, batch):
        images, labels = batch
        self.log("loss", nn.functional.cross_entropy(self(images), labels))


_images = torch.rand(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
test_loader = DataLoader(TensorDataset((_images - 0.5) / 0.25, torch.tensor([0, 1, 0])), batch_size=2)
