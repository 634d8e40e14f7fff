"""The small CNN of the MDP paper."""

from torch import nn


class TwoBlockCNN(nn.Sequential):
    """Classify images with two 3 x 3 convolution blocks and a linear head on the flattened features.

    The head is not globally pooled, because a pooled head does not learn SHAPEval. The layer indices are the
    state-dict keys of stored checkpoints.

    Args:
        channels: The number of input channels.
        height: The input height.
        width: The input width.
        class_count: The number of outputs.
    """

    def __init__(self, channels: int, height: int, width: int, class_count: int) -> None:
        super().__init__(
            nn.Conv2d(channels, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(32 * (height // 4) * (width // 4), class_count),
        )
