"""TrivialAugment's color operations with OpenCV.

Each takes a uint8 image, a strength, and the output array, which may be the image.
"""

from collections.abc import Callable

import cv2
import numpy as np

from keras_ensemblekit.augment.arrays import LUMA_WEIGHTS
from keras_ensemblekit.augment.sampling import trivial
from keras_ensemblekit.augment.sampling.trivial import MAX_LEVEL, Operation

_IDENTITY = np.eye(3)


def _adjust_brightness(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    cv2.convertScaleAbs(image, output, trivial.compute_enhancement_factor(strength))


def _adjust_saturation(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    if image.shape[2] == 1:
        np.copyto(output, image)
    else:
        factor = trivial.compute_enhancement_factor(strength)
        cv2.transform(image, factor * _IDENTITY + (1 - factor) * LUMA_WEIGHTS, output)


def _adjust_contrast(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    means = cv2.mean(image)
    gray_mean = means[0] if image.shape[2] == 1 else LUMA_WEIGHTS @ means[:3]
    factor = trivial.compute_enhancement_factor(strength)
    _rescale_channels(image, factor, (1 - factor) * gray_mean, output)


def _adjust_sharpness(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    # The smoothing kernel is a box blur plus the center pixel, which is faster in two steps.
    factor = trivial.compute_enhancement_factor(strength)
    blur_weight = (1 - factor) * 9 * trivial.SMOOTHING_KERNEL[0, 0]
    blurred = cv2.blur(image, (3, 3)).reshape(image.shape)
    for edge in (0, -1):  # Pillow does not change the border.
        blurred[edge], blurred[:, edge] = image[edge], image[:, edge]
    cv2.addWeighted(image, 1 - blur_weight, blurred, blur_weight, 0, output)


def _apply_posterize(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    bit_mask = MAX_LEVEL + 1 - int(trivial.compute_posterize_step(np, strength))
    np.bitwise_and(image, bit_mask, out=output)


def _apply_solarize(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    max_kept_level = np.ceil(trivial.compute_solarize_threshold(strength)) - 1
    _, inversion_mask = cv2.threshold(image, max_kept_level, MAX_LEVEL, cv2.THRESH_BINARY)
    cv2.bitwise_xor(image, inversion_mask, output)


def _apply_autocontrast(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    # Reducing the rows first is many times faster than reducing both axes at once.
    minimum, maximum = image.min(axis=0).min(axis=0), image.max(axis=0).max(axis=0)
    gain, offset = trivial.compute_autocontrast(np, minimum.astype(float), maximum.astype(float))
    _rescale_channels(image, gain, offset, output)


def _apply_equalize(image: np.ndarray, strength: float, output: np.ndarray) -> None:
    level_count = MAX_LEVEL + 1
    histograms = [
        cv2.calcHist([image], [channel], None, [level_count], [0, level_count])
        for channel in range(image.shape[2])
    ]
    counts = np.array(histograms, int).reshape(-1, level_count)
    table = trivial.compute_equalization_table(np, counts)
    cv2.LUT(image, table.T[None].astype("uint8", order="C"), output)


def _rescale_channels(
    image: np.ndarray, gain: float | np.ndarray, offset: float | np.ndarray, output: np.ndarray
) -> None:
    """Compute `gain * image + offset`, where each is a scalar or has a value for each channel."""
    channel_count = image.shape[2]
    matrix = np.eye(channel_count, channel_count + 1)
    matrix[:, :-1] *= gain
    matrix[:, -1] = offset
    cv2.transform(image, matrix, output)


COLOR_OPERATIONS: dict[int, Callable[[np.ndarray, float, np.ndarray], None]] = {
    Operation.BRIGHTNESS: _adjust_brightness,
    Operation.COLOR: _adjust_saturation,
    Operation.CONTRAST: _adjust_contrast,
    Operation.SHARPNESS: _adjust_sharpness,
    Operation.POSTERIZE: _apply_posterize,
    Operation.SOLARIZE: _apply_solarize,
    Operation.AUTOCONTRAST: _apply_autocontrast,
    Operation.EQUALIZE: _apply_equalize,
}
