"""Readers for NumPy arrays, DICOM and HEIC."""

import numpy as np

from shapeval.errors import ShapevalError, import_extra
from shapeval.images.pillow_io import ImagePath, check_pixel_count
from shapeval.images.raster import Raster


def read_array_raster(path: ImagePath, channel_count: int) -> Raster:
    """Read a ``.npy`` file of ``(H, W)``, ``(H, W, C)`` or ``(C, H, W)`` for a model's ``channel_count``."""
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    valid_counts = (1, 3) if channel_count in (1, 3) else (channel_count,)
    shape = values.shape
    values = values[..., None] if values.ndim == 2 else values
    axes = [axis for axis in (0, 2) if values.ndim == 3 and values.shape[axis] in valid_counts]
    if values.dtype.kind not in "uif" or (len(axes) != 1 and len(shape) != 2):
        raise ShapevalError(
            f"it is {values.dtype.name} {shape}, but expected numbers with {channel_count} channels on exactly one of "
            "the first and the last axis."
        )
    values = np.moveaxis(values, axes[-1] if axes else 2, 2)
    check_pixel_count(values.shape[1], values.shape[0])
    return Raster(np.array(values), (0, 255) if values.dtype == np.uint8 else None)


def read_dicom_raster(path: ImagePath) -> Raster:
    """Read one frame in the modality's units, such as Hounsfield's. Its first window is the declared range."""
    pydicom = import_extra("pydicom", "dicom")
    dataset = pydicom.dcmread(path)
    check_pixel_count(dataset.Columns, dataset.Rows)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ShapevalError(f"it has {dataset.NumberOfFrames} frames. Save each as its own file.")
    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Raster(pydicom.pixels.apply_color_lut(stored, dataset))
    values = np.atleast_3d(pydicom.pixels.apply_modality_lut(stored, dataset))
    declared_range = None
    if dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
        centre, width = (float(np.ravel(dataset[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
        declared_range = centre - width / 2, centre + width / 2 - 1
    elif stored.dtype.kind == "u" and np.array_equal(values, np.atleast_3d(stored)):
        declared_range = 0, 2**dataset.BitsStored - 1
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    if declared_range == (0, 2**16 - 1):  # Scanners declare 16 bits whatever they use.
        return Raster(np.atleast_3d(stored), is_inverted=is_inverted)
    return Raster(values, declared_range, is_inverted=is_inverted)


def read_heif_raster(path: ImagePath) -> Raster:
    """Read the primary image at its full depth. The decoder applies the orientation."""
    file = import_extra("pillow_heif", "heic").open_heif(path, convert_hdr_to_8bit=False)
    check_pixel_count(*file.size)
    values = np.atleast_3d(np.asarray(file))
    alpha = None if not file.has_alpha else "premultiplied" if file.premultiplied_alpha else "straight"
    return Raster(values, (0, np.iinfo(values.dtype).max), alpha, profile=file.info.get("icc_profile"))  # type: ignore[arg-type]
