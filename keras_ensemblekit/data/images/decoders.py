"""Decoding of one file's bytes, by the library that reads its format correctly.

A decoder returns the file's upright pixels, or raises `ValueError`. If its optional library is not
installed, it raises `ModuleNotFoundError`. Libraries other than OpenCV are imported on first use.
"""

import io
from collections.abc import Callable

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_ensemblekit.data.images import conversion
from keras_ensemblekit.data.images.formats import check_dimensions, detect_format
from keras_ensemblekit.errors import get_first_line

# By the factor by which a JPEG is downscaled during decoding.
JPEG_READ_FLAGS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}
_PNG_TRANSPARENCY_CHUNK = b"tRNS"
_RGB_TO_BGR_INDICES = {3: [2, 1, 0], 4: [2, 1, 0, 3]}


def decode_image(data: bytes, keep_alpha_and_depth: bool, jpeg_downscale: int = 1) -> np.ndarray:
    """Decode an image file, whose format is detected from its content.

    Args:
        data: The bytes of the file.
        keep_alpha_and_depth: Whether to return the stored values, as grayscale or BGR and
            optionally alpha. Otherwise the result is 8-bit BGR, as from `cv2.imread`.
        jpeg_downscale: A key of `JPEG_READ_FLAGS`. It must be 1 for other formats.
    """
    if not data:
        raise ValueError("the file is empty")
    image_format = detect_format(data)
    if image_format in _RGB_DECODERS:
        image = _run_rgb_decoder(_RGB_DECODERS[image_format], data)
        return image if keep_alpha_and_depth else conversion.truncate_to_bgr8(image)
    buffer = np.frombuffer(data, "uint8")
    if image_format == "jpeg" or not keep_alpha_and_depth:
        return _check_decoded(cv2.imdecode(buffer, JPEG_READ_FLAGS[jpeg_downscale]))

    image, block_types, blocks = cv2.imdecodeWithMetadata(buffer, flags=cv2.IMREAD_UNCHANGED)
    image = np.atleast_3d(_check_decoded(image))
    is_gray8_png = image_format == "png" and image.shape[2] == 1 and image.dtype == np.uint8
    if is_gray8_png and _PNG_TRANSPARENCY_CHUNK in data:  # OpenCV ignores it in a grayscale image.
        return _run_rgb_decoder(_decode_with_pillow, data)
    for block_type, block in zip(np.ravel(block_types), blocks):
        if block_type == cv2.IMAGE_METADATA_EXIF:
            image = conversion.apply_orientation(image, _read_orientation(block.tobytes()))
    return image


def _check_decoded(image: np.ndarray | None) -> np.ndarray:
    if image is None:
        raise ValueError("corrupt, or not in a supported image format")
    check_dimensions(*image.shape[:2])  # For formats whose header could not be checked.
    return image


def _read_orientation(exif_block: bytes) -> object:
    exif = Image.Exif()
    try:
        exif.load(exif_block)
        return exif.get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many types for corrupt metadata.
        return None


def _run_rgb_decoder(decode: Callable[[bytes], np.ndarray], data: bytes) -> np.ndarray:
    """Call a decoder that returns RGB, and reorder the channels to BGR."""
    try:
        image = decode(data)
    except (ModuleNotFoundError, ValueError):
        raise
    except Exception as error:  # Each library raises many types for a corrupt file.
        reason = get_first_line(" ".join(str(error).split()))
        raise ValueError(f"corrupt or unsupported ({reason})") from error
    if channel_indices := _RGB_TO_BGR_INDICES.get(image.shape[2]):
        return image.take(channel_indices, axis=2)
    return image


def _decode_with_pillow(data: bytes) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA"))


def _decode_heic(data: bytes) -> np.ndarray:
    import pillow_heif

    file = pillow_heif.open_heif(io.BytesIO(data))  # libheif applies the rotation.
    check_dimensions(file.size[1], file.size[0])
    return np.atleast_3d(np.array(file))


def _decode_tiff(data: bytes) -> np.ndarray:
    from keras_ensemblekit.data.images.tiff import decode_tiff

    return decode_tiff(data)


def _decode_dicom(data: bytes) -> np.ndarray:
    from keras_ensemblekit.data.images.dicom import decode_dicom

    return decode_dicom(data)


_RGB_DECODERS: dict[str | None, Callable[[bytes], np.ndarray]] = {
    "avif": _decode_with_pillow,  # OpenCV ignores the rotation.
    "dicom": _decode_dicom,
    "heic": _decode_heic,
    "tiff": _decode_tiff,  # OpenCV misreads planar, multi-band and multi-page files.
}
