"""The images of a Python call, as samples."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shapeval.classifier import Preprocessing
from shapeval.classifier.preprocessing import validate_value_range
from shapeval.errors import ShapevalError
from shapeval.images import ImageSource, load_sample, validate_images
from shapeval.images.regions import align_regions
from shapeval.sample import Sample

Images = ImageSource | Sequence[ImageSource] | Tensor | np.ndarray
SOURCE_TYPES = (str, PathLike, Image.Image)
MAX_ORIGINAL_BYTES = 2**29


class ImageSet:
    """The ``images`` or ``background`` of ``explain()``, decoded and validated up front.

    Originals can be large, so those beyond ``MAX_ORIGINAL_BYTES`` are dropped, and decoded again when they are needed.
    ``value_range`` gives the values of black and white. A checkpoint's own range applies to files, but not to tensors.
    """

    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        value_range: Sequence[float] | None = None,
        regions: Any = None,
    ) -> None:
        pixel_range = validate_value_range(value_range)
        self._preprocessing = replace(preprocessing, value_range=pixel_range or preprocessing.value_range)
        self._dropped_sources: dict[int, ImageSource] = {}
        if isinstance(images, Tensor | np.ndarray):
            pixels = torch.as_tensor(images)
            if pixel_range is not None:
                low, high = pixel_range
                pixels = ((pixels.detach().double() - low) / (high - low)).clamp(0, 1)
            self.pixels = validate_images(pixels, preprocessing)
            self._samples = [Sample(str(index), image) for index, image in enumerate(self.pixels)]
        else:
            self._samples = self._read_sources([images] if isinstance(images, SOURCE_TYPES) else list(images or ()))
            self.pixels = torch.stack([sample.image for sample in self._samples])
            for sample, image in zip(self._samples, self.pixels, strict=True):
                sample.image = image
        if regions is not None:
            is_shared = isinstance(regions, str | PathLike) or getattr(regions, "ndim", None) == 2
            if not is_shared and len(regions) != len(self._samples):
                raise ShapevalError(
                    f"There are {len(self._samples):,} images, but regions has {len(regions):,} elements."
                )
            for index, sample in enumerate(self._samples):
                sample.regions = align_regions(regions if is_shared else regions[index], sample)
        self.frames = [sample.get_frame() for sample in self._samples]
        self.overviews = [sample.overview for sample in self._samples]
        self.names = [sample.name for sample in self._samples]
        self.first_sample = self._samples[0]

    def __len__(self) -> int:
        return len(self._samples)

    def iterate_groups(self, group_size: int) -> Iterator[list[Sample]]:
        """Yield the samples in groups that hold at most ``MAX_ORIGINAL_BYTES`` of originals that were decoded again."""
        group = []
        byte_count = 0
        for index, sample in enumerate(self._samples):
            if index in self._dropped_sources:
                original = load_sample(sample.name, self._dropped_sources[index], self._preprocessing).original
                sample = replace(sample, original=original)
                byte_count += sample.byte_count
            group.append(sample)
            if len(group) == group_size or byte_count > MAX_ORIGINAL_BYTES or index == len(self) - 1:
                yield group
                group = []
                byte_count = 0

    def _read_sources(self, sources: list[Any]) -> list[Sample]:
        if not sources or not all(isinstance(source, SOURCE_TYPES) for source in sources):
            raise ShapevalError("images must be at least one image: paths, Pillow images, or a tensor (N, C, H, W).")

        def read_source(index: int) -> Sample:
            source = sources[index]
            name = str(index) if isinstance(source, Image.Image) else Path(source).name
            return load_sample(name, source, self._preprocessing)

        samples: list[Sample] = []
        byte_count = 0
        thread_count = torch.get_num_threads()
        with ThreadPoolExecutor(thread_count) as pool:
            for start in range(0, len(sources), thread_count):
                for sample in pool.map(read_source, range(len(sources))[start : start + thread_count]):
                    if samples and sample.image.shape != samples[0].image.shape:
                        raise ShapevalError(
                            f"'{samples[0].name}' and '{sample.name}' differ in size. Pass a size to the Classifier."
                        )
                    byte_count += 0 if sample.original is None else sample.original.nbytes
                    if samples and byte_count > MAX_ORIGINAL_BYTES:
                        self._dropped_sources[len(samples)] = sources[len(samples)]
                        sample = replace(sample, original=None)
                    samples.append(sample)
        return samples
