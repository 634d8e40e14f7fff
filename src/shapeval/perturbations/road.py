"""ROAD's noisy linear imputation (Rong et al. 2022), solved by multigrid-preconditioned conjugate gradients.

The systems of a batch are the channels of one channels-last tensor ``(1, systems, H, W)``, so that one depthwise
convolution applies all their matrices.
"""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate

from shapeval.errors import ShapevalError
from shapeval.perturbations.base import Filler, Perturbation
from shapeval.reference import Reference
from shapeval.seeding import create_generator
from shapeval.transfer import upload_tensor

NEIGHBOUR_WEIGHTS = torch.tensor([[1, 2, 1], [2, 0, 2], [1, 2, 1]]) / 12
TOLERANCE = 2e-4
"""The limit of the preconditioned residual, which estimates a pixel's error. One 8-bit level is 4e-3."""
JACOBI_DAMPING = 0.9
MIN_COARSE_SIDE = 4
MAX_ITERATION_COUNT = 1000


class Road(Perturbation):
    """Each removed pixel is the weighted mean of its eight neighbours, plus Gaussian noise.

    With all pixels removed, the fill is the mean colour.

    Attributes:
        noise: The standard deviation of the noise. It is one fixed draw per image size.
    """

    cache_name = "Road"

    noise: float = Field(0.01, ge=0, le=1)

    def filler(self, image: Tensor, reference: Reference) -> Filler:
        colour = reference.colour_for(image)
        noise = reference.memoize(
            ("road_noise", image.shape, image.device),
            lambda: upload_tensor(torch.randn(image.shape, generator=create_generator(0)), image.device),
        )

        def fill(removed: Tensor) -> Tensor:
            is_empty = removed.flatten(1).all(1).view(-1, 1, 1)
            imputed = impute_linearly(image - colour, removed & ~is_empty) + colour
            return torch.where(is_empty[:, None], colour, imputed.add_(noise, alpha=self.noise).clamp_(0, 1))[:, None]

        return fill


class _GridLevel:
    """The equations of the unknown pixels at one resolution, with all coarser levels.

    A pixel's equation is multiplied by the weight of its neighbours inside the image, which makes the matrix symmetric.
    """

    def __init__(self, is_unknown: Tensor, weights: Tensor) -> None:
        self.is_unknown = is_unknown
        self.weights = weights
        self.diagonal = conv2d(torch.ones_like(is_unknown[:, :1]), weights[:1], padding=1).clamp_(min=1e-6)
        self.smoother = is_unknown * (JACOBI_DAMPING / self.diagonal)
        self.coarser = None
        if max(is_unknown.shape[2:]) >= 2 * MIN_COARSE_SIDE:
            self.coarser = _GridLevel(avg_pool2d(is_unknown, 2, ceil_mode=True).floor_(), weights)

    def compute_imbalance(self, values: Tensor) -> Tensor:
        """Return minus the matrix times ``values``, also at the known pixels."""
        neighbour_sums = conv2d(values, self.weights, padding=1, groups=len(self.weights))
        return neighbour_sums.addcmul_(self.diagonal, values, value=-1)

    def estimate_solution(self, residual: Tensor) -> Tensor:
        """Run one symmetric V-cycle."""
        solution = residual * self.smoother
        if self.coarser is not None:
            remainder = self.compute_imbalance(solution).add_(residual)
            correction = self.coarser.estimate_solution(avg_pool2d(remainder, 2, ceil_mode=True, divisor_override=1))
            solution += interpolate(correction, scale_factor=2)[:, :, : residual.shape[2], : residual.shape[3]]
        return solution.addcmul_(self.compute_imbalance(solution).add_(residual), self.smoother)


def impute_linearly(image: Tensor, removed: Tensor) -> Tensor:
    """Solve for the removed pixels, starting from 0. Each system stops on its own, so none depends on the batch.

    Args:
        image: ``(C, H, W)``.
        removed: ``(B, H, W)`` bool. Each mask must keep a pixel.

    Returns:
        ``(B, C, H, W)``.

    Example:
        >>> image = torch.tensor([[[0.0, 9.0, 1.0]]])
        >>> impute_linearly(image, torch.tensor([[[False, True, False]]])).round(decimals=3).flatten().tolist()
        [0.0, 0.5, 1.0]
    """
    shape = (len(removed), *image.shape)

    def stack_systems(tensor: Tensor) -> Tensor:
        return tensor.expand(shape).flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)

    def multiply_inner(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum((2, 3), keepdim=True)

    is_unknown = stack_systems(removed[:, None].to(image.dtype))
    weights = upload_tensor(NEIGHBOUR_WEIGHTS, image.device).to(image.dtype).repeat(is_unknown.shape[1], 1, 1, 1)
    level = _GridLevel(is_unknown, weights)
    solution = stack_systems(image) * (1 - is_unknown)
    residual = level.compute_imbalance(solution).mul_(is_unknown)
    direction = torch.zeros_like(solution)
    previous_product = torch.ones_like(solution[:, :, :1, :1])
    is_active = torch.ones_like(previous_product, dtype=torch.bool)
    for _ in range(MAX_ITERATION_COUNT):
        estimate = level.estimate_solution(residual)
        is_active &= estimate.abs().amax(2, keepdim=True).amax(3, keepdim=True) > TOLERANCE  # Two steps vectorise.
        if not is_active.any():
            return solution[0].unflatten(0, shape[:2])
        product = multiply_inner(residual, estimate)
        direction = estimate.addcmul_(direction, (product / previous_product).where(is_active, 0))
        change = level.compute_imbalance(direction).mul_(is_unknown)
        step = (-product / multiply_inner(direction, change)).where(is_active, 0)
        solution.addcmul_(direction, step)
        residual.addcmul_(change, step)
        previous_product = product
    raise ShapevalError(f"The perturbation road did not converge in {MAX_ITERATION_COUNT:,} iterations.")
