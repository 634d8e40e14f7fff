"""The interface of a perturbation."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from torch import Tensor

from shapeval.options import Options
from shapeval.reference import Reference

Filler = Callable[[Tensor], Tensor]
"""Maps masks ``(B, H, W)``, true where a pixel is removed, to a fill that broadcasts to ``(B, copies, C, H, W)``."""


class Perturbation(Options):
    """Define what replaces removed pixels. A subclass declares its options as fields and implements :meth:`filler`.

    Example:
        >>> class Negative(Perturbation):
        ...     def filler(self, image, reference):
        ...         return lambda removed: 1 - image
        >>> Negative()(torch.zeros(1, 1, 2), torch.tensor([[[True, False]]])).flatten().tolist()
        [1.0, 0.0]
    """

    # Which part of a built-in perturbation runs on the host pool: only filler(), or also each fill.
    host_stage: ClassVar[Literal["setup", "fill"] | None] = None

    @abstractmethod
    def filler(self, image: Tensor, reference: Reference) -> Filler:
        """Do the work that depends only on the image, and return the rest as a function.

        Args:
            image: ``(C, H, W)`` in [0, 1], on the model's device.
            reference: The reference set.

        Returns:
            A function from masks ``(B, H, W)``, true where a pixel is removed, to a fill that broadcasts to
            ``(B, copies, C, H, W)``.
        """

    def count_copies(self, reference: Reference) -> int:
        """Return the number of images per mask. The model's scores are averaged over them."""
        return 1

    def bind(self, image: Tensor, reference: Reference) -> Callable[[Tensor], Tensor]:
        """Return a function from masks ``(B, H, W)`` to perturbed images ``(B * copies, C, H, W)``."""
        fill = self.filler(image, reference)
        return lambda removed: torch.where(removed[:, None, None], fill(removed), image).flatten(0, 1)

    def __call__(self, image: Tensor, removed: Tensor, reference: Reference | None = None) -> Tensor:
        """Perturb one image.

        Args:
            image: ``(C, H, W)`` in [0, 1].
            removed: ``(B, H, W)`` bool, true where a pixel is removed.
            reference: The reference set. By default, the mean colour is grey.

        Returns:
            The perturbed images, ``(B * copies, C, H, W)``.
        """
        return self.bind(image, reference or Reference.from_mean())(removed)
