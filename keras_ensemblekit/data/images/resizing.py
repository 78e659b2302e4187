"""Bilinear resizing that equals `keras.ops.image.resize`, so that training matches a model file."""

from functools import lru_cache

import cv2
import numpy as np
from scipy.sparse import csr_array

type Size = tuple[int, int]  # (height, width)

# A larger image is first box-filtered to this size, which bounds the memory of its float copy.
_MAX_FILTERED_SIZE = 4096


def resize_image(image: np.ndarray, size: Size, antialias: bool) -> np.ndarray:
    """Resize a uint8 image. Without `antialias`, downscaling skips pixels."""
    if image.shape[:2] == size:
        return image
    if not antialias or (image.shape[0] <= size[0] and image.shape[1] <= size[1]):
        return cv2.resize(image, size[::-1])
    return cv2.transpose(cv2.convertScaleAbs(_resize_and_transpose(image, size)))


def resize_to_float(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize an image with antialiasing, and return it as float32."""
    return _resize_and_transpose(image, size).swapaxes(0, 1)


def _resize_and_transpose(image: np.ndarray, size: Size) -> np.ndarray:
    """Filter by two sparse products. OpenCV lacks this filter, and Pillow takes twice as long."""
    limits = [max(_MAX_FILTERED_SIZE, 2 * length) for length in size]
    if image.shape[0] * image.shape[1] > limits[0] * limits[1]:
        height, width = map(min, image.shape, limits)
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return _resize_first_axis(cv2.transpose(_resize_first_axis(image, size[0])), size[1])


def _resize_first_axis(image: np.ndarray, length: int) -> np.ndarray:
    rows = image.reshape(len(image), -1).astype("float32", copy=False)
    return (_build_triangle_filter(len(image), length) @ rows).reshape(length, *image.shape[1:])


@lru_cache(maxsize=1024)
def _build_triangle_filter(input_length: int, output_length: int) -> csr_array:
    """Return the weight of each input pixel (column) in each output pixel (row)."""
    scale = input_length / output_length
    radius = max(scale, 1)
    centers = (np.arange(output_length)[:, None] + 0.5) * scale - 0.5
    offsets = np.arange(1, 2 * radius + 1, dtype="int32")
    indices = np.floor(centers - radius).astype("int32") + offsets
    weights = (1 - np.abs(indices - centers) / radius).clip(0)
    weights[(indices < 0) | (indices >= input_length)] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    is_nonzero = weights > 0
    row_starts = np.concatenate([[0], is_nonzero.sum(axis=1).cumsum()]).astype("int32")
    entries = (weights[is_nonzero].astype("float32"), indices[is_nonzero], row_starts)
    return csr_array(entries, (output_length, input_length))
