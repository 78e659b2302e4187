"""Inference of the value range of a batch, for layers that have the default of (0, 255).

A compiled training step cannot raise an error that depends on the pixels. So rescaled pixels are
not rejected: the range adapts to them, by the same rule in every implementation.
"""

from dataclasses import replace

import numpy as np

from keras_ensemblekit.augment.arrays import Array, ArrayNamespace
from keras_ensemblekit.augment.config import UINT8_RANGE, AugmentationConfig, Range
from keras_ensemblekit.errors import InputError

_MAX_UNIT_VALUE = 1.5  # Of pixels in 0..1, allowing for the overshoot of cubic resizing.
_MAX_STANDARDIZED_VALUE = 16  # Of pixels that were divided by their standard deviation.
_MAX_UNDERSHOOT = 0.25  # As a fraction of the maximum. Lower values indicate centered pixels.


def get_middle_rows(images: Array, height: Array) -> Array:
    """Return a sample of a batch that nearly always shows that its pixels are not rescaled."""
    return images[:, height // 2]


def is_in_default_range(minimum: Array, maximum: Array) -> Array:
    """Return whether a sample with these extremes is too bright to be rescaled or centered."""
    return (minimum >= 0) & (maximum > _MAX_STANDARDIZED_VALUE)


def infer_value_range(xp: ArrayNamespace, minimum: Array, maximum: Array) -> tuple[Array, Array]:
    """Return 0..255, or for rescaled pixels 0..1 or -1..1, widened to contain the extremes."""
    is_centered = minimum < -_MAX_UNDERSHOOT * maximum
    is_unit = (maximum > 0) & (maximum < _MAX_UNIT_VALUE)
    is_standardized = (minimum < 0) & (maximum <= _MAX_STANDARDIZED_VALUE)
    is_rescaled = is_centered | is_unit | is_standardized
    low = xp.minimum(minimum, xp.where(is_centered, -1.0, 0.0))
    high = xp.maximum(maximum, 1.0)
    return xp.where(is_rescaled, low, UINT8_RANGE[0]), xp.where(is_rescaled, high, UINT8_RANGE[1])


def resolve_value_range(config: AugmentationConfig, images: Array) -> AugmentationConfig:
    """Return `config` with the range of a floating-point NumPy or PyTorch batch."""
    if not config.infers_value_range or not len(images):
        return config
    sample = get_middle_rows(images, images.shape[1])
    if is_in_default_range(sample.min(), sample.max()):
        return config
    low, high = infer_value_range(np, float(images.min()), float(images.max()))
    return replace(config, value_range=(float(low), float(high)))


def create_mismatch_error(pixel_range: Range, value_range: Range) -> InputError:
    """Return the error for pixels that do not fit a `value_range` that the user has set."""
    return InputError(
        f"The pixel values range from {pixel_range[0]:.3g} to {pixel_range[1]:.3g}. Set the "
        "augmentation's `value_range` to their range, or leave it at the default. "
        f"Received: value_range=({value_range[0]:g}, {value_range[1]:g})"
    )
