"""Conversion of a decoded image to upright, opaque, 8-bit BGR.

An image is (height, width, channels): grayscale or BGR, optionally followed by alpha.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

type IntensityRange = tuple[float, float]  # The values that map to 0 and 255.

# For each EXIF orientation: whether to transpose, then the row step and the column step.
_ORIENTATION_TRANSFORMS: dict[object, tuple[bool, int, int]] = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_BACKGROUND_LEVELS = (255, 0, 128)  # In order of preference: viewers show white.
_MIN_VISIBLE_CONTRAST = 48  # Gray levels between a foreground pixel and the background.
_TOLERATED_INVISIBLE_FRACTION = 0.2  # Highlights and shadows may match the background.
_FOREGROUND_SAMPLE_COUNT = 10_000
_ROWS_PER_STRIP = 64
_RANGE_QUANTILE = 0.99  # An outlier file must not reduce the contrast of all the others.
_STANDARD_MAX_VALUES = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)


def apply_orientation(image: np.ndarray, orientation: object) -> np.ndarray:
    """Rotate and flip `image` as an EXIF orientation specifies. Invalid values are ignored."""
    if orientation not in _ORIENTATION_TRANSFORMS:
        return image
    transpose, row_step, column_step = _ORIENTATION_TRANSFORMS[orientation]
    image = image.swapaxes(0, 1) if transpose else image
    return np.ascontiguousarray(image[::row_step, ::column_step])


def is_high_bit_depth(image: np.ndarray) -> bool:
    return image.dtype != np.uint8


def get_max_value(dtype: np.dtype) -> int:
    """Return the value of an opaque alpha sample."""
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def measure_intensity_range(image: np.ndarray) -> IntensityRange:
    """Return the minimum and maximum of a high-bit-depth image, without dead and hot pixels."""
    values = _get_color_channels(image)
    if values.dtype != np.uint16:  # `cv2.medianBlur` supports uint8, uint16 and float32.
        values = values.astype("float32")
        is_finite = np.isfinite(values)
        values[~is_finite] = values[is_finite].min() if is_finite.any() else 0
    filtered = cv2.medianBlur(values, 3)
    values = filtered if filtered.min() < filtered.max() else values
    return float(values.min()), float(values.max())


def merge_intensity_ranges(ranges: Sequence[IntensityRange]) -> IntensityRange:
    """Return one range for a dataset: that of a whole number of bits, if it is half filled."""
    lows, highs = zip(*ranges)
    low = float(np.quantile(lows, 1 - _RANGE_QUANTILE, method="lower"))
    high = float(np.quantile(highs, _RANGE_QUANTILE, method="higher"))
    max_value = 2.0 ** math.ceil(math.log2(max(high, 1) + 1)) - 1
    if low == high or (low >= 0 and high - low >= max_value / 2):
        return min(low, 0.0), max_value
    return low, high


def convert_to_bgr8(image: np.ndarray, intensity_range: IntensityRange | None) -> np.ndarray:
    """Scale a high-bit-depth image to 8 bits, and composite a transparent one over a background.

    Without `intensity_range`, the range is inferred from `image` alone.
    """
    colors = _get_color_channels(image)
    if is_high_bit_depth(image):
        low, high = intensity_range or _infer_standard_range(image)
        values = np.nan_to_num(colors.astype("float32"), copy=False, nan=low)
        scale = 255 / (high - low)
        colors = cv2.convertScaleAbs(values.clip(low, high, out=values), None, scale, -low * scale)
    if image.shape[2] < 3:
        colors = cv2.cvtColor(colors, cv2.COLOR_GRAY2BGR)
    if image.shape[2] in (2, 4):
        return _composite_alpha(colors, np.ascontiguousarray(image[..., -1]))
    return colors


def truncate_to_bgr8(image: np.ndarray) -> np.ndarray:
    """Drop the alpha channel and the lower 8 of 16 bits, as `cv2.imread` does."""
    colors = _get_color_channels(image)
    is_uint16 = colors.dtype == np.uint16
    return convert_to_bgr8((colors >> 8).astype("uint8") if is_uint16 else colors, None)


def _infer_standard_range(image: np.ndarray) -> IntensityRange:
    """Return the smallest of 0..1 and the 8-, 12- and 16-bit ranges that contains the values.

    The steps are coarse, so that a dark image is not mistaken for one of fewer bits.
    """
    low, high = measure_intensity_range(image)
    if low >= 0 and high <= _STANDARD_MAX_VALUES[-1]:
        return 0, next(limit for limit in _STANDARD_MAX_VALUES if high <= limit)
    return merge_intensity_ranges([(low, high)])


def _get_color_channels(image: np.ndarray) -> np.ndarray:
    if image.shape[2] == 4 and not is_high_bit_depth(image):
        return cv2.cvtColor(image, cv2.COLOR_BGRA2BGR)  # NumPy is slow to copy 3 bytes of 4.
    return np.ascontiguousarray(image[..., :3] if image.shape[2] >= 3 else image[..., :1])


def _composite_alpha(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    opaque_value = get_max_value(alpha.dtype)
    min_alpha, max_alpha = alpha.min(), alpha.max()
    # A last channel that is constant, or reaches neither limit, holds other data such as infrared.
    if not min_alpha < max_alpha or (min_alpha > 0 and max_alpha < opaque_value):
        return colors
    background = _select_background(colors, foreground_mask=alpha >= max_alpha / 2)
    output = np.full_like(colors, background)
    # In strips, because float weights for the whole image would be larger than the image.
    for top in range(0, len(colors), _ROWS_PER_STRIP):
        strip = slice(top, top + _ROWS_PER_STRIP)
        opacity = alpha[strip].astype("float32") / np.float32(max(opaque_value, max_alpha))
        output[strip] = cv2.blendLinear(colors[strip], output[strip], opacity, 1 - opacity)
    return output


def _select_background(colors: np.ndarray, foreground_mask: np.ndarray) -> int:
    """Return the first of white, black and gray against which the foreground is visible."""
    indices = np.flatnonzero(foreground_mask)
    sampled_indices = indices[:: len(indices) // _FOREGROUND_SAMPLE_COUNT + 1]
    foreground = colors.reshape(-1, 3)[sampled_indices].astype("int16")

    def compute_invisible_fraction(background: int) -> float:
        is_invisible = (np.abs(foreground - background) < _MIN_VISIBLE_CONTRAST).all(axis=1)
        return max(is_invisible.mean(), _TOLERATED_INVISIBLE_FRACTION)

    return min(_BACKGROUND_LEVELS, key=compute_invisible_fraction)
