"""The convolutional networks of the learned explainers, which output one value per cell of a grid."""

import logging
from collections.abc import Sequence
from math import sqrt
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, gelu, group_norm, interpolate

from shapeval.errors import ShapevalError, summarize_error
from shapeval.explainers.windows import compute_cell_indices

MAX_DEFAULT_GRID_SIZE = 14
MIN_DEFAULT_CELL_SIZE = 8
CHANNEL_COUNT = 48
DILATIONS = (1, 2, 4)
SUBCELL_COUNT = 4
"""The image is pooled to this many values along each side of a cell."""
BACKBONE_STAGE_COUNT = 3


class CellGrid:
    """Divide an image into cells whose sides differ by at most one pixel.

    Args:
        image_size: The height and width of the image.
        shape: The number of rows and columns, or one number for both. By default, cells have at least 8 pixels per
            side, and each side has from 2 to 14 cells.

    Attributes:
        cell_indices: The row-major index of each pixel's cell, ``(H, W)``.

    Raises:
        ShapevalError: If the grid has one cell, or more rows or columns than the image.

    Example:
        >>> CellGrid((2, 3), (1, 2)).spread_values(torch.tensor([8.0, 1.0])).tolist()
        [[2.0, 2.0, 0.5], [2.0, 2.0, 0.5]]
    """

    def __init__(self, image_size: Sequence[int], shape: int | Sequence[int] | None = None) -> None:
        if shape is None:
            shape = [min(side, MAX_DEFAULT_GRID_SIZE, max(2, side // MIN_DEFAULT_CELL_SIZE)) for side in image_size]
        height, width = image_size
        row_count, column_count = (shape, shape) if isinstance(shape, int) else shape
        self.shape = row_count, column_count
        self.cell_count = row_count * column_count
        if self.cell_count < 2 or row_count > height or column_count > width:
            raise ShapevalError(
                f"grid={list(self.shape)} must have at least 2 cells, and fit the image of {height} x {width} pixels."
            )
        self.cell_indices = compute_cell_indices(height, width, row_count, column_count)
        self._areas = self.cell_indices.flatten().bincount()

    def spread_values(self, values: Tensor) -> Tensor:
        """Divide host ``values`` ``(..., cells)`` among each cell's pixels, as ``(..., H, W)``."""
        pixels = (values / self._areas).index_select(-1, self.cell_indices.flatten())
        return pixels.unflatten(-1, self.cell_indices.shape)


class _ContextBlock(nn.Module):
    """A residual block that adds the mean over all cells to a dilated convolution."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.local = nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=dilation, dilation=dilation)
        self.context = nn.Linear(CHANNEL_COUNT, CHANNEL_COUNT)
        self.projection = nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 1)

    def forward(self, features: Tensor) -> Tensor:
        context = self.context(features.mean((2, 3)))[:, :, None, None]
        return features + self.projection(gelu(self.local(features) + context))


class _BackboneFeatures(nn.Module):
    """Project the last stages of a frozen timm CNN onto the grid."""

    def __init__(self, name: str, image_shape: Sequence[int], is_pretrained: bool) -> None:
        import timm

        super().__init__()
        if ":" in name or not timm.is_model(name):  # A hub ID would download a config when a checkpoint is read.
            raise ShapevalError(f"backbone='{name}' must be the name of a CNN in timm, such as resnet18.")
        timm_logger = logging.getLogger("timm")
        previous_level = timm_logger.level
        timm_logger.setLevel(logging.ERROR)  # It warns that the weights of the omitted head are unused.
        try:
            model: Any = timm.create_model(name, is_pretrained, features_only=True, in_chans=image_shape[0])
            self.model = model.eval().requires_grad_(False)
            stages = model(torch.zeros(1, *image_shape))[-BACKBONE_STAGE_COUNT:]
        except Exception as error:  # A download or an architecture can raise any exception.
            raise ShapevalError(f"Cannot use backbone='{name}': {summarize_error(error)}") from error
        finally:
            timm_logger.setLevel(previous_level)
        if [stage.shape[1] for stage in stages] != model.feature_info.channels()[-BACKBONE_STAGE_COUNT:]:
            raise ShapevalError(f"backbone='{name}' must be a CNN, whose features are (N, C, H, W).")
        for statistic in ("mean", "std"):
            values = torch.tensor(model.pretrained_cfg[statistic]).view(-1, 1, 1)
            self.register_buffer(statistic, values if len(values) == image_shape[0] else values.mean(0, keepdim=True))
        self.projections = nn.ModuleList(nn.Conv2d(stage.shape[1], CHANNEL_COUNT, 1) for stage in stages)

    def train(self, mode: bool = True) -> Self:
        """Keep the batch norm statistics frozen."""
        super().train(mode)
        self.model.eval()
        return self

    def forward(self, images: Tensor, grid_shape: tuple[int, int]) -> Tensor:
        stages = self.model((images - self.get_buffer("mean")) / self.get_buffer("std"))[-BACKBONE_STAGE_COUNT:]
        features = [
            interpolate(projection(group_norm(stage, 1)), grid_shape, mode="bilinear", antialias=True)
            for projection, stage in zip(self.projections, stages, strict=True)
        ]
        return torch.stack(features).sum(0)


class CellEncoder(nn.Module):
    """Compute ``(N, CHANNEL_COUNT, cells)`` features of images in [0, 1]. Each cell sees its position and the image.

    Args:
        image_shape: ``(C, H, W)``.
        grid_shape: The number of rows and columns.
        backbone: The name of a timm CNN whose frozen features are added.
        is_pretrained: Whether to load the backbone's published weights.
    """

    def __init__(
        self, image_shape: Sequence[int], grid_shape: tuple[int, int], backbone: str | None, is_pretrained: bool
    ) -> None:
        super().__init__()
        self.grid_shape = grid_shape
        self.stem = nn.Sequential(
            nn.Conv2d(image_shape[0], CHANNEL_COUNT // 2, 2, stride=2),
            nn.GELU(),
            nn.Conv2d(CHANNEL_COUNT // 2, CHANNEL_COUNT, 2, stride=2),
        )
        self.positions = nn.Parameter(torch.randn(CHANNEL_COUNT, *grid_shape) / 4)
        self.backbone = None if backbone is None else _BackboneFeatures(backbone, image_shape, is_pretrained)
        self.blocks = nn.Sequential(*map(_ContextBlock, DILATIONS))

    def forward(self, images: Tensor) -> Tensor:
        pooled = adaptive_avg_pool2d(images, [SUBCELL_COUNT * side for side in self.grid_shape])  # type: ignore[arg-type]
        features = self.stem((pooled - 0.5) * 4) + self.positions
        if self.backbone is not None:
            features = features + self.backbone(images, self.grid_shape)
        return self.blocks(features).flatten(2)


class ShapleyNetwork(nn.Module):
    """FastSHAP's network. It starts as the uniform map.

    A class's values are its own output plus an output that all classes share, scaled by ``v(1) - v(0)``. So what is
    learned about one class carries over to the rare ones.

    Attributes:
        scale: The typical size of the game's scores. It is 0 until training sets it.
    """

    scale: Tensor

    def __init__(self, encoder: CellEncoder, class_count: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.class_weights = nn.Parameter(torch.zeros(class_count, CHANNEL_COUNT))
        self.shared_weights = nn.Parameter(torch.zeros(CHANNEL_COUNT))
        self.register_buffer("scale", torch.tensor(0.0))

    def forward(self, images: Tensor, classes: Tensor, totals: Tensor) -> Tensor:
        """Return the ``(N, T, cells)`` values of ``classes`` ``(N, T)``, which sum to ``totals`` ``(N, T)``."""
        weights = self.class_weights[classes] * self.scale + self.shared_weights * totals[..., None]
        values = (weights @ self.encoder(images)).float()
        cell_count = values.shape[-1]
        return (values - values.mean(-1, keepdim=True)) / sqrt(cell_count) + totals[..., None] / cell_count


class ImportanceNetwork(nn.Module):
    """CXPlain's network. It starts as the uniform map."""

    def __init__(self, encoder: CellEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.weights = nn.Parameter(torch.zeros(CHANNEL_COUNT))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logarithm of a distribution over the cells, ``(N, cells)``."""
        return (self.weights @ self.encoder(images)).float().log_softmax(-1)
