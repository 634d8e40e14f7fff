"""Decoding of an image to upright sRGB or greyscale pixels, at the depth of its file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from torch import Tensor

from shapeval.classifier.preprocessing import ValueRange
from shapeval.errors import ShapevalError
from shapeval.images.colour_profiles import convert_image_to_srgb
from shapeval.images.pillow_io import (
    IMAGE_FORMATS,
    ImagePath,
    ImageSource,
    check_pixel_count,
    open_image,
    translate_decoder_errors,
)
from shapeval.images.raster import Raster, check_tiff_alpha
from shapeval.images.raster_readers import convert_to_raster, read_16_bit_raster, read_tiff_bands, read_tiff_raster
from shapeval.images.scientific_readers import read_array_raster, read_dicom_raster, read_heif_raster

HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)
"""ITU-R 601, as in Pillow's conversion of 8-bit images."""


@dataclass(frozen=True)
class DecodedImage:
    """Pixels that Pillow can resample.

    Attributes:
        layers: One 8-bit image in mode ``L`` or ``RGB`` or, because Pillow has no deeper colour mode, one image in
            mode ``F`` per channel with values in [0, 1].
    """

    layers: Sequence[Image.Image]

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.layers[0].width

    @property
    def height(self) -> int:
        """The number of rows."""
        return self.layers[0].height

    def resize(self, width: int, height: int, interpolation: str) -> "DecodedImage":
        """Resample with the Pillow filter named ``interpolation``."""
        resampling = Image.Resampling[interpolation.upper()]
        return DecodedImage([layer.resize((width, height), resampling) for layer in self.layers])

    def crop(self, box: tuple[int, int, int, int], fill: Sequence[float]) -> "DecodedImage":
        """Crop to ``(left, top, right, bottom)``, and pad with ``fill``, one value or one per channel."""
        left, top, right, bottom = box
        size = (max(1, right - left), max(1, bottom - top))
        channel_fills = tuple(fill) * max(3, len(self.layers))
        layers = []
        for index, layer in enumerate(self.layers):
            levels = tuple(round(255 * value) for value in channel_fills[: len(layer.getbands())])
            canvas = Image.new(layer.mode, size, channel_fills[index] if layer.mode == "F" else levels)
            canvas.paste(layer, (-left, -top))
            layers.append(canvas)
        return DecodedImage(layers)

    def to_tensor(self) -> Tensor:
        """Copy the pixels to a contiguous ``(C, H, W)`` tensor: uint8 for an 8-bit image, otherwise float32."""
        if self.layers[0].mode == "F":
            return torch.from_numpy(np.stack([np.asarray(layer) for layer in self.layers]))
        return torch.from_numpy(np.atleast_3d(np.asarray(self.layers[0])).transpose(2, 0, 1).copy())


def decode_image(source: ImageSource, channels: int = 3, value_range: ValueRange | None = None) -> DecodedImage:
    """Decode an image as its file declares: depth, photometric interpretation, colour profile and orientation.

    Args:
        source: A path or a Pillow image. The format is detected from the file's content, not its extension.
        channels: 1 for greyscale, 3 for RGB, or the number of bands that the file must have.
        value_range: The stored values of black and white. An 8-bit image keeps the range 0 to 255 if ``value_range``
            exceeds that.

    Returns:
        The image, with transparency composited over white.

    Raises:
        ShapevalError: If the file cannot be decoded or is too large, or its range or its channels are ambiguous.
    """
    content = open_image(source) if isinstance(source, Image.Image) else _read_file(source, channels)
    with translate_decoder_errors(source):
        if isinstance(content, Raster):
            return _convert_raster(content, channels, value_range)
        raster = convert_to_raster(content)
        if raster is None and channels not in (1, 3):
            raster = Raster(np.atleast_3d(np.asarray(content)), (0, 255))
        if raster is None:
            return _convert_8_bit_image(content, channels, value_range)
        return _convert_raster(raster, channels, value_range)


def read_image(source: ImageSource, channels: int = 3) -> Image.Image:
    """Decode an image as :func:`decode_image` does, and round it to 8 bits.

    Args:
        source: A path or a Pillow image.
        channels: 1 for greyscale, 3 for RGB.

    Returns:
        An image in mode ``L`` or ``RGB``.

    Raises:
        ShapevalError: If the file cannot be decoded or is too large, or its range or its channels are ambiguous.

    Example:
        >>> read_image(Image.new("RGBA", (4, 3))).getpixel((0, 0))
        (255, 255, 255)
    """
    layers = decode_image(source, channels).layers
    if layers[0].mode != "F":
        return layers[0]
    bands = [Image.fromarray((np.asarray(layer) * 255).round().astype(np.uint8)) for layer in layers]
    return Image.merge("L" if channels == 1 else "RGB", bands)


def _read_file(path: ImagePath, channels: int) -> Raster | Image.Image:
    with translate_decoder_errors(path):
        with Path(path).open("rb") as file:
            header = file.read(132)
        if header.startswith(np.lib.format.MAGIC_PREFIX):
            return read_array_raster(path, channels)
        if header[128:] == b"DICM":
            return read_dicom_raster(path)
        if header[4:12] in HEIC_BRANDS:
            return read_heif_raster(path)
        is_tiff = header.startswith(tuple(TiffImagePlugin.PREFIXES))
        if is_tiff and channels not in (1, 3):
            return read_tiff_bands(path, channels)
        raster = read_tiff_raster(path) if is_tiff else None
        if raster is not None:
            return raster
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            check_pixel_count(*image.size)
            if is_tiff and image.mode in ("LA", "RGBA"):
                check_tiff_alpha(np.asarray(image.getchannel("A")) / np.float32(255))
            return read_16_bit_raster(path, image) or ImageOps.exif_transpose(image)


def _convert_8_bit_image(image: Image.Image, channels: int, value_range: ValueRange | None) -> DecodedImage:
    profile = image.info.get("icc_profile")
    profile_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if value_range is not None and 0 <= value_range[0] < value_range[1] <= 255 and value_range != (0, 255):
        colours = np.atleast_3d(np.asarray(image.convert("L" if profile_mode == "L" else "RGB")))
        values = colours if alpha is None else np.dstack([colours, np.asarray(alpha)])
        raster = Raster(values, alpha=None if alpha is None else "straight", profile=profile)
        return _convert_raster(raster, channels, value_range)
    if profile and image.mode != "LAB":
        image = convert_image_to_srgb(_convert_mode(image, profile_mode), profile)
    if alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return DecodedImage([_convert_mode(image, "L" if channels == 1 else "RGB")])


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _convert_raster(raster: Raster, channels: int, value_range: ValueRange | None) -> DecodedImage:
    if channels not in (1, 3):
        if raster.values.shape[2] != channels:
            raise ShapevalError(f"it has {raster.values.shape[2]} channels, but the model's mean has {channels}.")
        raster = replace(raster, alpha=None, profile=None)
    pixels = raster.convert_to_pixels(value_range)
    if pixels.shape[2] > channels:
        pixels = (pixels @ LUMA_WEIGHTS).clip(0, 1)
    layers = []
    for plane in pixels.transpose(2, 0, 1):
        layer = Image.fromarray(np.ascontiguousarray(plane))
        layer.getexif()[ExifTags.Base.Orientation] = raster.orientation
        ImageOps.exif_transpose(layer, in_place=True)
        layers.append(layer)
    return DecodedImage(layers * (channels // len(layers)))
