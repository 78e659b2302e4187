"""DICOM decoding with pydicom, from the `formats` extra."""

import io

import numpy as np
import pydicom
from pydicom import pixels

from keras_ensemblekit.data.images.formats import check_dimensions


def decode_dicom(data: bytes) -> np.ndarray:
    """Decode a single-frame DICOM file to grayscale or RGB, in which higher values are brighter.

    The display window is not applied: it discards values, and differs between files.
    """
    dataset = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in dataset:
        raise ValueError("a DICOM file without an image")
    check_dimensions(dataset.Rows, dataset.Columns)
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count != 1:
        raise ValueError(f"a DICOM file with {frame_count} frames; save one image in each file")
    values = pixels.pixel_array(dataset)  # YCbCr is converted to RGB.
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pixels.apply_color_lut(values, dataset)
    is_unsigned = values.dtype.kind == "u"
    max_value = 2**dataset.BitsStored - 1 if is_unsigned else -1
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = max_value - values
    if _has_modality_transform(dataset):  # To physical units, such as Hounsfield's.
        values = pixels.apply_modality_lut(values, dataset).astype("float32")
    elif is_unsigned:  # Scanners differ in their bit depth, so each fills the range of the dtype.
        values = np.rint(values * (np.iinfo(values.dtype).max / max_value)).astype(values.dtype)
    return np.atleast_3d(values)


def _has_modality_transform(dataset: pydicom.Dataset) -> bool:
    rescale = (dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0)
    return rescale != (1, 0) or "ModalityLUTSequence" in dataset
