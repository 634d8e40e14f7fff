"""Image decoding, conversion to a model's input, and validation of pixel tensors. Every function is thread-safe."""

from shapeval.images.decoding import read_image
from shapeval.images.pillow_io import ImageSource, open_image
from shapeval.images.samples import load_pixels, load_sample
from shapeval.images.validation import validate_images, validate_pixel_range

__all__ = [
    "ImageSource",
    "load_pixels",
    "load_sample",
    "open_image",
    "read_image",
    "validate_images",
    "validate_pixel_range",
]
