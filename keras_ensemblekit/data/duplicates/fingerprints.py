"""What duplicate detection keeps of each image: a stored fingerprint, and a temporary thumbnail."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import google_crc32c
import numpy as np

from keras_ensemblekit.data.duplicates.graph import merge_groups
from keras_ensemblekit.data.images.resizing import resize_to_float
from keras_ensemblekit.data.lazy_array import LazyArray, allocate_array

FREQUENCY_COUNT = 16  # The DCT descriptor keeps this many of the lowest frequencies on each axis.
THUMBNAIL_SIZE = 64
MEMORY_BUDGET = 256 * 1024**2  # For each array of the search. A larger one maps a temporary file.

# Runs store this dtype, so its field names are fixed.
FINGERPRINT_DTYPE = np.dtype(
    [
        ("digest", "<u8"),  # The digest of the file, or 0 for a blank image.
        ("picture", "<u8"),  # The digest of the grayscale pixels, or 0.
        ("sketch", "i1", FREQUENCY_COUNT**2),  # The DCT descriptor, or zeros without contrast.
        ("bar", "<f4"),  # The cosine similarity of descriptors that a near-duplicate must reach.
    ]
)
# The grayscale image, stretched to a square, and its original (height, width).
THUMBNAIL_DTYPE = np.dtype([("pixels", "u1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE)), ("size", "<i4", 2)])

# Distinct images are more often similar if they are this small, or share a plain background.
SMALL_IMAGE_SIZE = 48
_PHOTO_SIMILARITY = 0.9
_PLAIN_BACKGROUND_SIMILARITY = 0.98
_SMALL_IMAGE_SIMILARITY = 0.995

_DCT_SIZE = (32, 32)
_DOWNSAMPLING = resize_to_float(np.eye(THUMBNAIL_SIZE), (_DCT_SIZE[0], THUMBNAIL_SIZE))
_DCT_BASIS = cv2.dct(np.eye(_DCT_SIZE[0]), flags=cv2.DCT_ROWS).T[:FREQUENCY_COUNT]
# The energy of photos falls with frequency. Whitening makes detail count as much as layout.
_WHITENING = np.hypot(*np.mgrid[:FREQUENCY_COUNT, :FREQUENCY_COUNT]).astype("float32")
_BORDER_MASK = np.pad(np.zeros(np.subtract(_DCT_SIZE, 2), bool), 1, constant_values=True)

# In gray levels.
_MAX_BLANK_CONTRAST = 1e-3
_MIN_DESCRIPTOR_CONTRAST = 1.0
_MAX_BACKGROUND_RANGE = 8

_IMAGES_PER_CHUNK = 256


class ImageSummary(NamedTuple):
    """The part of one decoded image that its fingerprint and its thumbnail need."""

    digest: int
    pixel_digest: int
    pixels: np.ndarray  # Grayscale float32, at `THUMBNAIL_SIZE`.
    size: tuple[int, int]

    @property
    def thumbnail(self) -> tuple[np.ndarray, tuple[int, int]]:
        """The fields of one element of `THUMBNAIL_DTYPE`."""
        return cv2.convertScaleAbs(self.pixels), self.size


def compute_digest(data: bytes | memoryview) -> int:
    """Return the first 64 bits of the SHA-256 hash of `data`."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def allocate_thumbnails(image_count: int) -> np.ndarray:
    """Return an array of empty thumbnails, to be assigned `ImageSummary.thumbnail`."""
    return allocate_array((image_count,), THUMBNAIL_DTYPE, MEMORY_BUDGET)


def summarize_image(data: bytes, image: np.ndarray) -> ImageSummary:
    """Summarize a file's `data` and its decoded `image`, which is BGR or grayscale in 0..255."""
    height, width = image.shape[:2]
    is_color = image.ndim == 3 and image.shape[2] == 3
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if is_color else image.reshape(height, width)
    return ImageSummary(
        digest=compute_digest(data),
        pixel_digest=_compute_pixel_digest(gray),
        pixels=np.ascontiguousarray(resize_to_float(gray, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))),
        size=(height, width),
    )


def compute_fingerprints(summaries: Sequence[ImageSummary]) -> np.ndarray:
    """Return a fingerprint for each summary.

    This takes a batch, because many small NumPy calls for each image would contend for the GIL.
    """
    fingerprints = np.zeros(len(summaries), FINGERPRINT_DTYPE)
    if not summaries:
        return fingerprints
    thumbnails = np.array([summary.pixels for summary in summaries])
    images = (_DOWNSAMPLING @ thumbnails @ _DOWNSAMPLING.T).astype("float64")
    contrasts = images.std(axis=(1, 2))
    digests = np.array([(summary.digest, summary.pixel_digest) for summary in summaries], "u8")
    digests[contrasts <= _MAX_BLANK_CONTRAST] = 0
    fingerprints["digest"], fingerprints["picture"] = digests.T

    has_contrast = contrasts >= _MIN_DESCRIPTOR_CONTRAST
    spectra = _DCT_BASIS @ images[has_contrast] @ _DCT_BASIS.T * _WHITENING
    spectra = spectra.reshape(-1, FREQUENCY_COUNT**2)
    peaks = np.abs(spectra).max(axis=1, keepdims=True).clip(1e-6)
    fingerprints["sketch"][has_contrast] = np.rint(127 * spectra / peaks)

    short_sides = np.array([min(summary.size) for summary in summaries])
    fingerprints["bar"] = np.select(
        [short_sides < SMALL_IMAGE_SIZE, _have_plain_background(images)],
        [_SMALL_IMAGE_SIMILARITY, _PLAIN_BACKGROUND_SIMILARITY],
        _PHOTO_SIMILARITY,
    )
    return fingerprints


def compute_array_fingerprints(images: np.ndarray) -> np.ndarray:
    """Return the fingerprints of an array of shape (images, height, width, 1 or 3) in any range."""
    fingerprints = np.zeros(len(images), FINGERPRINT_DTYPE)
    for start in range(0, len(images), _IMAGES_PER_CHUNK):
        chunk = slice(start, start + _IMAGES_PER_CHUNK)
        fingerprints[chunk] = compute_fingerprints(list(map(_summarize_array, images[chunk])))
    fingerprints["picture"] = 0  # Normalization makes a dim and a bright image equal.
    return fingerprints


def compute_array_thumbnails(images: LazyArray) -> LazyArray:
    """Return the thumbnails of an array of shape (images, height, width, 1 or 3) in any range."""
    thumbnails = allocate_thumbnails(len(images))
    for index, image in enumerate(image for chunk in images.iter_chunks() for image in chunk):
        thumbnails[index] = _summarize_array(image).thumbnail
    return LazyArray(thumbnails)


def find_unique_images(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge images whose files or pixels are equal. A blank image equals no other.

    Returns:
        The first index of each unique image, and for each image its position in that array.
    """
    indices = np.arange(len(fingerprints), dtype="u8")
    file_ids, pixel_ids = (
        np.where(fingerprints[name] == 0, indices, fingerprints[name])
        for name in ("digest", "picture")
    )
    unique = np.unique_all(merge_groups(file_ids, pixel_ids))
    return unique.indices, unique.inverse_indices


def upgrade_fingerprints(stored: np.ndarray) -> np.ndarray:
    """Convert the fingerprints of any run to `FINGERPRINT_DTYPE`. Missing fields become 0."""
    fingerprints = np.zeros(len(stored), FINGERPRINT_DTYPE)
    for name in set(stored.dtype.names or ()) & set(FINGERPRINT_DTYPE.names or ()):
        fingerprints[name] = stored[name]
    return fingerprints


def is_blank_in_format_1(image: np.ndarray) -> bool:
    """Return whether format 1, which read a subsample of the pixels, gave `image` no digest."""
    sample = cv2.cvtColor(cv2.resize(image, (128, 128)), cv2.COLOR_BGR2GRAY).astype("float32")
    reduced = cv2.resize(sample, _DCT_SIZE, interpolation=cv2.INTER_AREA)
    return cv2.meanStdDev(reduced)[1].item() <= _MAX_BLANK_CONTRAST


def _summarize_array(image: np.ndarray) -> ImageSummary:
    bgr = image[..., ::-1].astype("float32")
    return summarize_image(image.tobytes(), cv2.normalize(bgr, bgr, 0, 255, cv2.NORM_MINMAX))


def _compute_pixel_digest(gray: np.ndarray) -> int:
    """Combine a checksum with the pixel sum. A hash would add a tenth to the decoding time."""
    return google_crc32c.value(gray.tobytes()) << 32 | int(cv2.sumElems(gray)[0]) % 2**32


def _have_plain_background(images: np.ndarray) -> np.ndarray:
    """Return whether half of each image's border lies within a few gray levels."""
    lower, upper = np.split(np.sort(images[:, _BORDER_MASK]), 2, axis=1)
    return (upper - lower).min(axis=1) < _MAX_BACKGROUND_RANGE
