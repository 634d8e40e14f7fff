"""Readers for the files that Pillow would reduce to 8 bits or misinterpret. Each returns None for any other file."""

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageFile

from shapeval.classifier.preprocessing import ValueRange
from shapeval.errors import ShapevalError
from shapeval.images.pillow_io import ImagePath, check_pixel_count
from shapeval.images.raster import Raster, check_tiff_alpha

TIFF_COLOUR_CHANNEL_COUNTS = {
    tifffile.PHOTOMETRIC.MINISWHITE: 1,
    tifffile.PHOTOMETRIC.MINISBLACK: 1,
    tifffile.PHOTOMETRIC.RGB: 3,
}
MAX_TIFF_CHANNEL_COUNT = 16


def read_tiff_raster(path: ImagePath) -> Raster | None:
    """Read the first page of a TIFF file, unless its samples are unsigned and have at most 8 bits."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_pixel_count(page.imagewidth, page.imagelength)
        colour_count = TIFF_COLOUR_CHANNEL_COUNTS.get(tifffile.PHOTOMETRIC(page.photometric))
        if page.samplesperpixel > (2 if colour_count == 1 else MAX_TIFF_CHANNEL_COUNT):
            raise ShapevalError(
                f"it has {page.samplesperpixel} channels, and does not declare three of at most "
                f"{MAX_TIFF_CHANNEL_COUNT} as RGB. For a model with that many channels, pass one mean per channel."
            )
        if np.max(page.bitspersample) <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
            return None
        if colour_count is None:
            raise ShapevalError(
                f"it has {page.bitspersample}-bit samples in the colour space "
                f"{tifffile.PHOTOMETRIC(page.photometric).name}. Save it as greyscale or RGB."
            )
        if _has_tifffile_codec(page):
            values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, -1)
            values = values.reshape(page.imagelength, page.imagewidth, page.samplesperpixel)
            orientation = int(page.tags.valueof("Orientation", 1))
        else:
            values = _decode_tiff_with_opencv(path, page)
            orientation = 1  # OpenCV has applied it.
        extra_sample = page.extrasamples[0] if page.extrasamples else tifffile.EXTRASAMPLE.UNASSALPHA
        has_alpha = page.samplesperpixel > colour_count and extra_sample != tifffile.EXTRASAMPLE.UNSPECIFIED
        is_premultiplied = extra_sample == tifffile.EXTRASAMPLE.ASSOCALPHA
        raster = Raster(
            values[..., : colour_count + has_alpha],
            declared_range=_get_tiff_range(page, values),
            alpha=None if not has_alpha else "premultiplied" if is_premultiplied else "straight",
            is_inverted=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE,
            profile=page.tags.valueof("InterColorProfile"),
            orientation=orientation,
        )
    if has_alpha:
        check_tiff_alpha(raster.compute_opacity())
    return raster


def read_tiff_bands(path: ImagePath, channel_count: int) -> Raster:
    """Read every band as data, whether the file stores them as samples or as pages."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_pixel_count(page.imagewidth, page.imagelength)
        series = file.series[0]
        band_count = series.size // (page.imagewidth * page.imagelength)
        if band_count != channel_count:
            raise ShapevalError(f"it has {band_count} channels, but the model's mean has {channel_count}.")
        values = np.moveaxis(series.asarray(maxworkers=1), [series.axes.index(axis) for axis in "YX"], (0, 1))
        declared_range = (0, 255) if values.dtype == np.uint8 else _get_tiff_range(page, values)
        orientation = int(page.tags.valueof("Orientation", 1))
    return Raster(values.reshape(*values.shape[:2], channel_count), declared_range, orientation=orientation)


def _has_tifffile_codec(page: tifffile.TiffPage) -> bool:
    """Return whether tifffile decodes ``page`` by itself. LZW and packed samples would need another package."""
    return (
        page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.predictor in tifffile.TIFF.UNPREDICTORS
        and page.bitspersample % 8 == 0
    )


def _decode_tiff_with_opencv(path: ImagePath, page: tifffile.TiffPage) -> np.ndarray:
    if page.samplesperpixel not in (1, 3, 4) or page.shaped[0] > 1:  # OpenCV misreads separate planes.
        raise ShapevalError(
            f"the compression {tifffile.COMPRESSION(page.compression).name} is supported only for 1, 3 or 4 "
            "interleaved channels. Save it uncompressed or with Deflate."
        )
    values = _decode_with_opencv(path)
    if page.bitspersample % 8:  # OpenCV shifts packed samples into the high bits.
        return values >> (8 * values.itemsize - page.bitspersample)
    return values


def _get_tiff_range(page: tifffile.TiffPage, values: np.ndarray) -> ValueRange | None:
    """Return the range of a bit depth that is narrower than the type of ``values``."""
    if values.dtype.kind != "u":
        return None
    if page.bitspersample < 8 * values.itemsize:
        return 0, 2**page.bitspersample - 1
    # Cameras write their depth to MaxSampleValue, whereas other programs write the image's own maximum.
    maximum = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    is_bit_depth = maximum >= 255 and (maximum + 1).bit_count() == 1
    return (0, maximum) if is_bit_depth and values.max() <= maximum < np.iinfo(values.dtype).max else None


def read_16_bit_raster(path: ImagePath, image: ImageFile.ImageFile) -> Raster | None:
    """Read a PNG or PPM file with more than 8 bits per sample. ``image`` is the opened file, not yet decoded."""
    if image.format not in ("PNG", "PPM"):
        return None
    arguments = image.tile[0].args
    declared_range = None
    if image.format == "PPM" and isinstance(arguments, tuple) and image.mode in ("I", "RGB"):
        maximum = arguments[-1]
        if maximum <= 255:
            return None
        declared_range = (0, maximum) if maximum < 2**16 - 1 else None
    elif ";16" not in str(arguments):
        return None
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    values = _decode_with_opencv(path)
    if values.shape[2] == 4 and str(arguments).startswith("LA"):
        values = values[..., 2:]  # OpenCV expands grey to RGB, to which a grey profile does not apply.
    elif values.shape[2] == 1 and "transparency" in image.info:
        values = np.dstack([values, np.where(values == image.info["transparency"], 0, 2**16 - 1).astype(np.uint16)])
    return Raster(
        values,
        declared_range,
        alpha="straight" if values.shape[2] in (2, 4) else None,
        profile=image.info.get("icc_profile"),
        orientation=orientation,
    )


def convert_to_raster(image: Image.Image) -> Raster | None:
    """Wrap a decoded Pillow image with 16-bit, 32-bit or float pixels."""
    if not image.mode.startswith(("I", "F")):
        return None
    return Raster(np.asarray(image)[..., None], profile=image.info.get("icc_profile"))


def _decode_with_opencv(path: ImagePath) -> np.ndarray:
    """Return the stored values as ``(H, W, C)`` in the order RGBA."""
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ShapevalError("it is corrupt, or OpenCV does not support its encoding. Save it as PNG or plain TIFF.")
    return values[..., None] if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]
