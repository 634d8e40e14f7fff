"""One image with its annotations."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from shapeval.frame import Frame
from shapeval.hashing import hash_tensors


@dataclass
class Sample:
    """One image with its annotations, as ``Data.read`` returns it.

    Attributes:
        name: Unique within a dataset. For a file, its path below the dataset's directory.
        image: ``(C, H, W)`` in [0, 1], the model's input before normalisation.
        original: ``(C, H', W')``, the same crop at the file's own resolution. It is uint8 or, for a deeper file,
            float32 in [0, 1].
        label: The name of the true class.
        mask: ``(H, W)`` bool, true on the object.
        truth: ``(K, H, W)``, the ground-truth map of each class, scaled to a maximum magnitude of 1.
        is_object_outside_crop: Whether ``mask`` is empty only because the model's crop excludes the object.
        frame: The position of ``image`` in the file, if it was resized or cropped.
        overview: ``(C, h, w)`` uint8, the whole file with the crop marked, if that drops over half of it.
        regions: ``(H, W)``, the user's own regions, numbered from 0.
    """

    name: str
    image: Tensor
    original: Tensor | None = None
    label: str | None = None
    mask: Tensor | None = None
    truth: Tensor | None = None
    is_object_outside_crop: bool = False
    frame: Frame | None = None
    overview: Tensor | None = None
    regions: Tensor | None = None

    def get_frame(self) -> Frame:
        """Return the position of ``image`` in the file, which by default it covers."""
        return self.frame or Frame.from_image_size(*self.image.shape[1:])

    @cached_property
    def digest(self) -> str:
        """A hash of ``image`` and ``original``."""
        return hash_tensors(self.image, self.original)

    @cached_property
    def annotations(self) -> str:
        """A hash of ``mask``, ``truth`` and ``label``."""
        return hash_tensors(self.mask, self.truth) + (self.label or "")

    @cached_property
    def regions_hash(self) -> str | None:
        """A hash of ``regions``, if there are any."""
        return None if self.regions is None else hash_tensors(self.regions)

    @property
    def byte_count(self) -> int:
        """The memory that the tensors take."""
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))
