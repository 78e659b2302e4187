"""Cheap measurements of a dataset's images, to which the presets adapt."""

import math
from dataclasses import dataclass

import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.decoding import decode_images
from keras_ensemblekit.data.images.resizing import Size

_SAMPLE_COUNT = 63
_MAX_SQUARE_ASPECT_RATIO = 1.5  # Up to this ratio, stretching to a square costs no accuracy.
_MAX_ASPECT_RATIO = 3.0


@dataclass(frozen=True, kw_only=True)
class ImageStatistics:
    """The number of images, and the typical shape of their files.

    Attributes:
        image_count: The number of images.
        median_size: The median of the geometric mean of height and width, in pixels.
        aspect_ratio: The median of width divided by height.
    """

    image_count: int
    median_size: float
    aspect_ratio: float

    def match_aspect_ratio(self, size: int, multiple: int) -> Size:
        """Return a (height, width) with the area of a square of `size`, in steps of `multiple`."""
        if max(self.aspect_ratio, 1 / self.aspect_ratio) <= _MAX_SQUARE_ASPECT_RATIO:
            return size, size
        stretch = math.sqrt(np.clip(self.aspect_ratio, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO))
        return round(size / stretch / multiple) * multiple, round(
            size * stretch / multiple
        ) * multiple


def measure_images(images: ImageSet) -> ImageStatistics:
    """Read an evenly spaced sample of `images`."""
    indices = np.unique(np.linspace(0, len(images) - 1, _SAMPLE_COUNT, dtype=int))
    records = [images.records[index] for index in indices]
    sizes = decode_images(records, (), None).original_sizes
    # An unreadable file has the size 0. Decoding the whole dataset reports it.
    heights, widths = np.maximum(sizes, 1).astype(float).T
    return ImageStatistics(
        image_count=len(images),
        median_size=float(np.median(np.sqrt(heights * widths))),
        aspect_ratio=float(np.median(widths / heights)),
    )
