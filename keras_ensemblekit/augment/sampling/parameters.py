"""Mapping of uniform random values to each image's warp, color matrix, boxes and mixing weights.

A stored run resumes with the same pixels only if the values are consumed in the same order. So a
new transform must consume none while it is disabled.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.augment.arrays import (
    LUMA_WEIGHTS,
    Array,
    ArrayNamespace,
    RandomStream,
    Size,
    sample_log_uniform,
    sample_uniform,
)
from keras_ensemblekit.augment.config import AugmentationConfig, Range
from keras_ensemblekit.augment.sampling import boxes, mixing, trivial

_RGB_TO_YIQ = np.array([LUMA_WEIGHTS, [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
_RGB_TO_GRAY = np.tile(LUMA_WEIGHTS, (3, 1))
_HUE_QUARTER_TURN = (
    np.linalg.inv(_RGB_TO_YIQ) @ np.array([[0, 0, 0], [0, 0, 1], [0, -1, 0]]) @ _RGB_TO_YIQ
)
_BASE_VALUE_COUNT = 16  # Ten for the warp, five for the color matrix, one for whether to erase.
_CROP_VALUE_COUNT = 2


class TransformParameters(NamedTuple):
    """The transforms of a batch, in their order of application. A disabled one is `None`."""

    warp_matrices: Array | None  # (images, 2, 3): from an output pixel (x, y, 1) to its source.
    trivial: trivial.TrivialParameters | None
    color_matrices: Array | None  # (images, channels, channels + 1), with the offset last.
    erasing_patches: list[boxes.ErasingPatch]
    mixing: mixing.MixingParameters | None


def count_random_values(config: AugmentationConfig, channel_count: int) -> int:
    """Return the number of random values that `sample_parameters` needs for each image."""
    count = _BASE_VALUE_COUNT
    if config.has_random_crop_size:
        count += _CROP_VALUE_COUNT
    if config.quarter_turns:
        count += 1
    if config.trivial:
        count += trivial.RANDOM_VALUE_COUNT
    if config.erasing:
        count += boxes.count_random_values(config.erasing, channel_count)
    if config.mixes_images:
        count += mixing.RANDOM_VALUE_COUNT
    return count


def sample_parameters(
    xp: ArrayNamespace,
    config: AugmentationConfig,
    random_values: Array,
    image_size: Size,
    channel_count: int,
    channel_means: Array | None = None,
) -> TransformParameters:
    """Compute the transform parameters of a batch.

    Args:
        xp: `numpy` or `keras.ops`.
        config: The enabled transforms.
        random_values: Uniform values in [0, 1), of shape (`count_random_values()`, images).
        image_size: The height and width.
        channel_count: The number of channels.
        channel_means: (images, channels). Only `contrast` needs it.
    """
    stream = (random_values[index] for index in itertools.count())
    warp_matrices = trivial_parameters = color_matrices = mixing_parameters = None
    warp_offsets = trivial.WarpOffsets()
    patches = []
    if config.trivial:
        trivial_parameters = trivial.sample_operations(xp, stream)
        warp_offsets = trivial.compute_warp_offsets(xp, trivial_parameters, image_size)
    if config.flip or config.resamples:
        warp_matrices = _sample_warp_matrices(xp, config, warp_offsets, image_size, stream)
    if config.has_color_matrix:
        color_matrices = _sample_color_matrices(xp, config, channel_count, channel_means, stream)
    if config.erasing:
        patches = boxes.sample_erasing_patches(
            xp, config.erasing, config.value_range, image_size, channel_count, stream
        )
    if config.mixes_images:
        mixing_parameters = mixing.sample_mixing(xp, config, image_size, stream)
    return TransformParameters(
        warp_matrices=warp_matrices,
        trivial=trivial_parameters,
        color_matrices=color_matrices,
        erasing_patches=patches,
        mixing=mixing_parameters,
    )


def _sample_warp_matrices(
    xp: ArrayNamespace,
    config: AugmentationConfig,
    offsets: trivial.WarpOffsets,
    image_size: Size,
    stream: RandomStream,
) -> Array:
    """Compose scale and flip, shear, rotation and translation, about the center of the image."""
    height, width = image_size
    crop_x, crop_y = _sample_crop_fractions(xp, config, stream)
    zoom = 1 + sample_uniform(config.zoom, stream)
    scale_x, scale_y = crop_x * zoom, crop_y * zoom
    if "horizontal" in config.flip:
        scale_x = xp.where(next(stream) < 0.5, -scale_x, scale_x)
    if "vertical" in config.flip:
        scale_y = xp.where(next(stream) < 0.5, -scale_y, scale_y)
    cos, sin = _sample_rotation(xp, config, offsets.rotation, stream)
    shear_x = sample_uniform(config.shear, stream) + offsets.shear_x
    shear_y = sample_uniform(config.shear, stream) + offsets.shear_y

    def build_row(
        x_factor: Array, y_factor: Array, length: Array, crop: Array, translation: Array
    ) -> Array:
        """Return the matrix row that gives one source coordinate from (x, y, 1)."""
        x_factor, y_factor = x_factor * scale_x, y_factor * scale_y
        margin = (1 - crop) / 2
        crop_position = sample_uniform((-margin, margin), stream)
        shift = length * (crop_position - sample_uniform(config.translation, stream))
        if not config.always_interpolates:  # A fractional shift would blur the image.
            shift = xp.round(shift)
        centering = ((length - 1) - x_factor * (width - 1) - y_factor * (height - 1)) / 2
        return xp.stack([x_factor, y_factor, centering + shift - translation], axis=-1)

    x_row = build_row(
        cos - sin * shear_y, cos * shear_x - sin, width, crop_x, offsets.translation_x
    )
    y_row = build_row(
        sin + cos * shear_y, sin * shear_x + cos, height, crop_y, offsets.translation_y
    )
    return xp.stack([x_row, y_row], axis=1)


def _sample_crop_fractions(
    xp: ArrayNamespace, config: AugmentationConfig, stream: RandomStream
) -> tuple[Array, Array]:
    """Return the fractions of the width and of the height that are kept."""
    if not config.has_random_crop_size:
        return config.crop, config.crop
    low, high = config.crop if isinstance(config.crop, tuple) else (config.crop, config.crop)
    area = sample_uniform((low**2, high**2), stream)
    aspect = sample_log_uniform(config.aspect, stream)
    crop_x, crop_y = xp.sqrt(area * aspect), xp.sqrt(area / aspect)
    excess = xp.maximum(xp.maximum(crop_x, crop_y), 1.0)
    return crop_x / excess, crop_y / excess


def _sample_rotation(
    xp: ArrayNamespace, config: AugmentationConfig, offset_turns: Array, stream: RandomStream
) -> tuple[Array, Array]:
    """Return the cosine and sine of each image's angle."""
    angle = 2 * math.pi * (sample_uniform(config.rotation, stream) + offset_turns)
    cos, sin = xp.cos(angle), xp.sin(angle)
    if not config.quarter_turns:
        return cos, sin
    # Rounded to 0 and ±1, so that a quarter turn alone needs no interpolation.
    right_angle = math.pi / 2 * xp.floor(4 * next(stream))
    right_cos, right_sin = xp.round(xp.cos(right_angle)), xp.round(xp.sin(right_angle))
    return cos * right_cos - sin * right_sin, sin * right_cos + cos * right_sin


def _sample_color_matrices(
    xp: ArrayNamespace,
    config: AugmentationConfig,
    channel_count: int,
    channel_means: Array | None,
    stream: RandomStream,
) -> Array:
    """Compose saturation, hue and warmth, contrast about each channel's mean, and brightness."""

    def sample_magnitude(limits: Range) -> Array:
        return sample_uniform(limits, stream)[:, None, None]

    def create_constant(values: Array) -> Array:
        return xp.array(values, dtype="float32")

    low, high = config.value_range
    tint = create_constant(np.eye(channel_count))
    if config.mixes_channels and channel_count == 3:
        gray = create_constant(_RGB_TO_GRAY)
        angle = math.pi * sample_magnitude(config.hue)
        chroma = xp.cos(angle) * (tint - gray) + xp.sin(angle) * create_constant(_HUE_QUARTER_TURN)
        gains = 1 + sample_magnitude(config.warmth) * create_constant([[1], [0], [-1]])
        tint = gains * (gray + (1 + sample_magnitude(config.saturation)) * chroma)
    contrast = 1 + sample_magnitude(config.contrast)
    matrix = contrast * tint
    offset = (high - low) * sample_magnitude(config.brightness)
    offset = offset + low * (1 - xp.sum(matrix, axis=-1, keepdims=True))  # Black is `low`, not 0.
    if channel_means is not None:
        tinted_means = xp.sum(tint * (channel_means[:, None, :] - low), axis=-1, keepdims=True)
        offset = offset + (1 - contrast) * tinted_means
    return xp.concatenate([matrix, offset], axis=-1)
