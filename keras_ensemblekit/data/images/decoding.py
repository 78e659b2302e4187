"""Decoding of image files to a model's input pixels, shared by training and inference."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple, Self

import cv2
import imagesize
import numpy as np

from keras_ensemblekit.data import duplicates
from keras_ensemblekit.data.images import conversion
from keras_ensemblekit.data.images.decoders import JPEG_READ_FLAGS, decode_image
from keras_ensemblekit.data.images.formats import MAX_PIXELS, check_dimensions, detect_format
from keras_ensemblekit.data.images.resizing import Size as Size
from keras_ensemblekit.data.images.resizing import resize_image
from keras_ensemblekit.data.lazy_array import LazyArray, allocate_pixels
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.progress import show_progress
from keras_ensemblekit.utils.threads import get_usable_cores, run_in_threads

MAX_IMAGE_SIZE = 4096
# A large JPEG is downscaled during decoding, but never below this short side. The limit is
# constant so that the fingerprints, and hence the folds, do not depend on the requested size.
_MIN_DECODED_SIZE = 700
# Decoding to this multiple of the requested size leaves antialiasing to the filter that Keras uses.
_OVERSAMPLING_FACTOR = 3
_MMAP_THRESHOLD_BYTES = 31 * 2**20  # Just below the limit of glibc's dynamic threshold.
_MIN_OVERSIZED_JPEG_BYTES = MAX_PIXELS // 64 // 8  # Each 8 x 8 block takes at least one bit.
_MAX_CHUNK_SIZE = 16
_CHUNKS_PER_CORE = 16  # Enough for the threads to finish at about the same time.
_DECODING_ERRORS = (OSError, ValueError, cv2.error)


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """How image files become a model's pixels. It is stored, so that inference matches training.

    Attributes:
        antialias: Whether downscaling averages, as `keras.ops.image.resize(antialias=True)` does.
        convert_alpha_and_depth: Whether transparent images are composited over a background, and
            high-bit-depth images are scaled. Otherwise the alpha channel and the lower 8 of 16
            bits are dropped, as in Keras's image loaders.
        intensity_range: The values of a high-bit-depth image that map to 0 and 255. If it is
            `None`, each such image is scaled by a standard range that contains its values.
    """

    antialias: bool = True
    convert_alpha_and_depth: bool = True
    intensity_range: conversion.IntensityRange | None = None

    def get_config(self) -> dict[str, Any]:
        return {
            "antialias": self.antialias,
            "convert_alpha_and_depth": self.convert_alpha_and_depth,
            "intensity_range": self.intensity_range,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        intensity_range = None
        if config["intensity_range"] is not None:
            low, high = map(float, config["intensity_range"])
            if not low < high:
                raise ValueError(f"`intensity_range` must be increasing. Received: {low}, {high}")
            intensity_range = (low, high)
        return cls(
            antialias=bool(config["antialias"]),
            convert_alpha_and_depth=bool(config["convert_alpha_and_depth"]),
            intensity_range=intensity_range,
        )


# What external models, and models of format 1, were trained with.
BASIC_PREPARATION = Preparation(antialias=False, convert_alpha_and_depth=False)


@dataclass(kw_only=True)
class DecodedImages:
    """The result of `decode_images`.

    Attributes:
        preparation: How the files were decoded.
        pixels: For each requested size, the uint8 RGB images.
        fingerprints: The descriptors for duplicate detection.
        thumbnails: The grayscale images that duplicate detection compares.
        original_sizes: Each upright image's (height, width). For a JPEG that was downscaled during
            decoding, they may be rounded up to a multiple of 8.
        errors: For the index of each unreadable image, the reason.
    """

    preparation: Preparation
    pixels: dict[Size, LazyArray]
    fingerprints: np.ndarray
    thumbnails: LazyArray
    original_sizes: np.ndarray
    errors: dict[int, str] = field(default_factory=dict)

    @property
    def is_blank(self) -> bool:
        """Whether there are pixels, and all images have one and the same color."""
        if not self.pixels or self.fingerprints["digest"].any():
            return False
        images = next(iter(self.pixels.values()))
        first_pixel = images[:1][0, 0, 0]
        return all((chunk == first_pixel).all() for chunk in images.iter_chunks())

    def select_samples(self, indices: np.ndarray) -> "DecodedImages":
        return DecodedImages(
            preparation=self.preparation,
            pixels={size: images.select_samples(indices) for size, images in self.pixels.items()},
            fingerprints=self.fingerprints[indices],
            thumbnails=self.thumbnails.select_samples(indices),
            original_sizes=self.original_sizes[indices],
        )


def decode_images(
    records: Sequence[ImageRecord],
    sizes: Sequence[Size],
    preparation: Preparation | None,
    *,
    skip_unreadable: bool = False,
) -> DecodedImages:
    """Decode images on threads, each once, and resize them to every size.

    Args:
        records: The images.
        sizes: Each is (height, width).
        preparation: The model's. If it is `None`, one intensity range is measured for all
            high-bit-depth images, which are then decoded a second time.
        skip_unreadable: Whether to decode the other images if a header exceeds the size limits.
            Otherwise only `errors` is filled in that case.
    """
    decoder = _DatasetDecoder(records, sizes, preparation)
    decoder.check_headers()
    if skip_unreadable or not decoder.errors:
        # glibc returns freed memory to the system until a block of this size has been freed.
        # Faulting the pages in again for each image would take longer than decoding it.
        np.empty(_MMAP_THRESHOLD_BYTES, "uint8")
        decoder.decode_all([index for index in range(len(records)) if index not in decoder.errors])
    if decoder.deferred_ranges:
        intensity_range = conversion.merge_intensity_ranges(list(decoder.deferred_ranges.values()))
        decoder.preparation = replace(decoder.preparation, intensity_range=intensity_range)
        decoder.is_measuring_range = False
        decoder.decode_all(list(decoder.deferred_ranges))
    return DecodedImages(
        preparation=decoder.preparation,
        pixels={size: LazyArray(array) for size, array in decoder.pixels.items()},
        fingerprints=decoder.fingerprints,
        thumbnails=LazyArray(decoder.thumbnails),
        original_sizes=decoder.original_sizes,
        errors=decoder.errors,
    )


def decode_thumbnail(
    record: ImageRecord, max_size: int, preparation: Preparation | None = None
) -> np.ndarray:
    """Return an image as uint8 RGB, at its aspect ratio and at most `max_size` on each axis.

    Raises:
        InputError: If the image is unreadable.
    """
    preparation = preparation or Preparation()
    try:
        data = record.read_bytes()
        header = _read_header(io.BytesIO(data))
        downscale = _select_downscale(data, header, max_size, must_divide=False)
        image = decode_image(data, preparation.convert_alpha_and_depth, downscale)
    except _DECODING_ERRORS as error:
        raise InputError(f"{record}: {_describe_error(error)}") from error
    except ModuleNotFoundError as error:
        raise _create_missing_extra_error(record, error) from error
    image = conversion.convert_to_bgr8(image, preparation.intensity_range)
    scale = min(max_size / max(image.shape[:2]), 1)
    height, width = (max(round(length * scale), 1) for length in image.shape[:2])
    return cv2.cvtColor(resize_image(image, (height, width), antialias=True), cv2.COLOR_BGR2RGB)


class _Header(NamedTuple):
    """The stored dimensions of an image. They are -1 if the header could not be parsed."""

    width: int
    height: int


class _DatasetDecoder:
    """Fills the arrays of a `DecodedImages`."""

    def __init__(
        self, records: Sequence[ImageRecord], sizes: Sequence[Size], preparation: Preparation | None
    ) -> None:
        self.records = records
        self.preparation = preparation or Preparation()
        self.is_measuring_range = preparation is None
        self.max_size = max((length for size in sizes for length in size), default=0)
        if self.max_size > MAX_IMAGE_SIZE:
            raise InputError(
                f"`image_size` exceeds the limit of {MAX_IMAGE_SIZE}. Received: {self.max_size}"
            )
        self.pixels = {size: allocate_pixels((len(records), *size, 3)) for size in sizes}
        self.fingerprints = np.zeros(len(records), duplicates.FINGERPRINT_DTYPE)
        self.thumbnails = duplicates.allocate_thumbnails(len(records))
        self.original_sizes = np.zeros((len(records), 2), "int32")
        self.headers: dict[int, _Header] = {}
        self.errors: dict[int, str] = {}
        self.deferred_ranges: dict[int, conversion.IntensityRange] = {}

    def check_headers(self) -> None:
        """Find oversized files before any time is spent on decoding."""
        for index, record in enumerate(self.records):
            try:
                with suppress(OSError):  # It is reported with the files that fail to decode.
                    if _could_be_oversized(record):
                        with record.open_file() as file:
                            self.headers[index] = _read_header(file)
            except ValueError as error:
                self.errors[index] = str(error)

    def decode_all(self, indices: Sequence[int]) -> None:
        min_chunk_count = _CHUNKS_PER_CORE * len(get_usable_cores())
        chunk_size = min(len(indices) // min_chunk_count + 1, _MAX_CHUNK_SIZE)
        chunk_count = math.ceil(len(indices) / chunk_size)

        def decode_chunk(chunk_index: int) -> None:
            start = chunk_index * chunk_size
            self._decode_chunk(indices[start : start + chunk_size])
            advance()

        with show_progress("Reading images", chunk_count) as advance, _disable_opencv_threads():
            run_in_threads(decode_chunk, chunk_count)

    def _decode_chunk(self, indices: Sequence[int]) -> None:
        summaries = {}
        for index in indices:
            try:
                if summary := self._decode_record(index):
                    summaries[index] = summary
                    self.thumbnails[index] = summary.thumbnail
            except _DECODING_ERRORS as error:
                self.errors[index] = _describe_error(error)
            except ModuleNotFoundError as error:
                raise _create_missing_extra_error(self.records[index], error) from error
        decoded_indices = list(summaries)
        self.fingerprints[decoded_indices] = duplicates.compute_fingerprints([*summaries.values()])
        if not self.preparation.convert_alpha_and_depth:  # Format 1 had its own rule for blanks.
            digests = [summary.digest for summary in summaries.values()]
            self.fingerprints["digest"][decoded_indices] = digests

    def _decode_record(self, index: int) -> duplicates.ImageSummary | None:
        """Store one image's pixels, unless it is deferred until the intensity range is known."""
        data, preparation = self.records[index].read_bytes(), self.preparation
        header = self.headers.get(index) or _read_header(io.BytesIO(data))
        min_size = self.max_size * (_OVERSAMPLING_FACTOR if preparation.antialias else 1)
        downscale = reference_downscale = _select_downscale(
            data, header, _MIN_DECODED_SIZE, preparation.antialias
        )
        if min_size > _MIN_DECODED_SIZE:
            downscale = _select_downscale(data, header, min_size, preparation.antialias)
        image = decode_image(data, preparation.convert_alpha_and_depth, downscale)
        if self.is_measuring_range and conversion.is_high_bit_depth(image):
            self.deferred_ranges[index] = conversion.measure_intensity_range(image)
            return None
        image = conversion.convert_to_bgr8(image, preparation.intensity_range)
        self.original_sizes[index] = image.shape[0] * downscale, image.shape[1] * downscale
        for size, pixels in self.pixels.items():
            resized = resize_image(image, size, preparation.antialias)
            cv2.cvtColor(resized, cv2.COLOR_BGR2RGB, dst=pixels[index])

        reference = image
        if downscale != reference_downscale:
            reference = decode_image(data, preparation.convert_alpha_and_depth, reference_downscale)
        summary = duplicates.summarize_image(data, reference)
        if not preparation.convert_alpha_and_depth and duplicates.is_blank_in_format_1(image):
            return summary._replace(digest=0)
        return summary


def _could_be_oversized(record: ImageRecord) -> bool:
    """Return whether to check a header in advance. Every image is checked when it is decoded."""
    if record.location is not None:
        return False
    is_jpeg = record.path.name.lower().endswith((".jpg", ".jpeg"))
    return not is_jpeg or record.path.stat().st_size >= _MIN_OVERSIZED_JPEG_BYTES


def _read_header(file: BinaryIO) -> _Header:
    """Return the dimensions of an image, or raise `ValueError` if they exceed the limits."""
    header = _Header(*imagesize.get(file, exif_rotation=False))
    check_dimensions(header.height, header.width)
    return header


def _select_downscale(data: bytes, header: _Header, min_size: int, must_divide: bool) -> int:
    """Return the factor by which a JPEG is downscaled in decoding, which is several times faster.

    Args:
        data: The file.
        header: Its dimensions.
        min_size: The length that the short side must keep.
        must_divide: Whether the factor must divide both dimensions. Otherwise the image shifts by
            a fraction of a pixel.
    """
    if min(header) < 2 * min_size or detect_format(data) != "jpeg":
        return 1
    factors = [factor for factor in JPEG_READ_FLAGS if min(header) >= factor * min_size]
    return max(factor for factor in factors if not must_divide or math.gcd(*header) % factor == 0)


def _describe_error(error: Exception) -> str:
    return str(getattr(error, "strerror", "") or error).strip()


def _create_missing_extra_error(record: ImageRecord, error: ModuleNotFoundError) -> InputError:
    return InputError(
        f"Decoding {record} needs {error.name}, which is not installed. "
        'Install it: pip install "keras-ensemblekit[formats]"'
    )


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """Each core decodes its own images, so OpenCV's threads would only compete with them."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
