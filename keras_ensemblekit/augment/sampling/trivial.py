"""TrivialAugment (Müller and Hutter, 2021): one of 14 operations for each image, at any strength.

The ranges are the paper's wide ones. The five geometric operations are merged into the image's
affine warp. The color operations work on 256 levels, as Pillow defines them.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.augment.arrays import (
    Array,
    ArrayNamespace,
    RandomStream,
    Size,
    sample_uniform,
)

RANDOM_VALUE_COUNT = 2
MAX_LEVEL = 255
SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13  # Pillow's `SMOOTH`.

_MAX_SHEAR = 0.99
_MAX_ENHANCEMENT = 0.99  # For brightness, color, contrast and sharpness.
_MAX_ROTATION = 135 / 360
_MAX_TRANSLATION = 32 / 224  # The paper's 32 pixels, as a fraction of an ImageNet image.
_MAX_DROPPED_BITS = 6


class Operation(IntEnum):
    """The operations. Those before `IDENTITY` change colors, and those after it geometry."""

    BRIGHTNESS = 0
    COLOR = 1
    CONTRAST = 2
    SHARPNESS = 3
    POSTERIZE = 4
    SOLARIZE = 5
    AUTOCONTRAST = 6
    EQUALIZE = 7
    IDENTITY = 8
    SHEAR_X = 9
    SHEAR_Y = 10
    TRANSLATE_X = 11
    TRANSLATE_Y = 12
    ROTATE = 13


class TrivialParameters(NamedTuple):
    """For each image, the value of an `Operation` and a strength from -1 to 1."""

    operation: Array
    strength: Array


class WarpOffsets(NamedTuple):
    """What the geometric operations add to each image's warp."""

    rotation: Array = 0.0  # In turns.
    shear_x: Array = 0.0
    shear_y: Array = 0.0
    translation_x: Array = 0.0  # In pixels.
    translation_y: Array = 0.0


def sample_operations(xp: ArrayNamespace, stream: RandomStream) -> TrivialParameters:
    operation = xp.floor(next(stream) * len(Operation))
    return TrivialParameters(operation, sample_uniform((-1, 1), stream))


def compute_warp_offsets(
    xp: ArrayNamespace, parameters: TrivialParameters, image_size: Size
) -> WarpOffsets:
    def get_strength(operation: Operation) -> Array:
        return xp.where(parameters.operation == operation.value, parameters.strength, 0.0)

    height, width = image_size
    return WarpOffsets(
        rotation=_MAX_ROTATION * get_strength(Operation.ROTATE),
        shear_x=_MAX_SHEAR * get_strength(Operation.SHEAR_X),
        shear_y=_MAX_SHEAR * get_strength(Operation.SHEAR_Y),
        translation_x=xp.round(_MAX_TRANSLATION * width * get_strength(Operation.TRANSLATE_X)),
        translation_y=xp.round(_MAX_TRANSLATION * height * get_strength(Operation.TRANSLATE_Y)),
    )


def compute_enhancement_factor(strength: Array) -> Array:
    """Return the factor for the distance from a black, grayscale, uniform or smoothed image."""
    return 1 + _MAX_ENHANCEMENT * strength


def compute_posterize_step(xp: ArrayNamespace, strength: Array) -> Array:
    """Return the step to whose multiples posterization rounds each level down."""
    return xp.round(2.0 ** xp.round(_MAX_DROPPED_BITS * abs(strength)))


def compute_solarize_threshold(strength: Array) -> Array:
    """Return the lowest level that solarization inverts."""
    return MAX_LEVEL * (1 - abs(strength))


def compute_autocontrast(xp: ArrayNamespace, minimum: Array, maximum: Array) -> tuple[Array, Array]:
    """Return the gain and offset that stretch each non-constant channel to all levels."""
    is_constant = maximum == minimum
    gain = xp.where(is_constant, 1.0, MAX_LEVEL / xp.maximum(maximum - minimum, 1.0))
    return gain, xp.where(is_constant, 0.0, -minimum * gain)


def compute_equalization_table(xp: ArrayNamespace, histograms: Array) -> Array:
    """Return the new value of each level. The input and the result are (channels, 256) integers."""
    darker_counts = xp.cumsum(histograms, axis=1) - histograms
    below_maximum = xp.max(xp.where(histograms > 0, darker_counts, 0), axis=1, keepdims=True)
    step = below_maximum // MAX_LEVEL
    table = xp.minimum((darker_counts + step // 2) // xp.maximum(step, 1), MAX_LEVEL)
    return xp.where(step > 0, table, xp.arange(MAX_LEVEL + 1, dtype="int32"))
