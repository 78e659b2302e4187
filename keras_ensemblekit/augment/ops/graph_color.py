"""TrivialAugment's color operations in `keras.ops`.

Each takes a float32 batch of whole levels from 0 to 255, and strengths of shape (images, 1, 1, 1).
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from keras import ops

from keras_ensemblekit.augment.arrays import LUMA_WEIGHTS
from keras_ensemblekit.augment.config import Range
from keras_ensemblekit.augment.sampling import trivial
from keras_ensemblekit.augment.sampling.trivial import MAX_LEVEL, Operation
from keras_ensemblekit.backend import Tensor


def apply_color_operations(
    images: Tensor, parameters: trivial.TrivialParameters, value_range: Range
) -> Tensor:
    """Apply each float32 image's operation, unless that is the identity or a geometric one."""
    branches = [
        *(partial(apply_color_operation, operation, value_range) for operation in COLOR_OPERATIONS),
        lambda image, strength: image,
    ]

    def apply_to_image(arguments: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        image, branch_index, strength = arguments
        return ops.switch(branch_index, branches, image[None], ops.reshape(strength, (1,)))[0]

    # A loop, because applying every operation to every image and selecting is several times slower.
    branch_indices = ops.cast(ops.minimum(parameters.operation, Operation.IDENTITY.value), "int32")
    return ops.map(apply_to_image, (images, branch_indices, parameters.strength))


def apply_color_operation(
    operation: Operation, value_range: Range, images: Tensor, strengths: Tensor
) -> Tensor:
    """Quantize a float32 batch to 256 levels of `value_range`, and apply one operation to it."""
    low, high = value_range
    level_size = (high - low) / MAX_LEVEL
    levels = ops.round((images - low) / level_size)
    levels = COLOR_OPERATIONS[operation](levels, strengths[:, None, None, None])
    return ops.clip(low + level_size * levels, low, high)


def _adjust_brightness(images: Tensor, strengths: Tensor) -> Tensor:
    return _extrapolate_from(0.0, images, strengths)


def _adjust_saturation(images: Tensor, strengths: Tensor) -> Tensor:
    return _extrapolate_from(_convert_to_gray(images), images, strengths)


def _adjust_contrast(images: Tensor, strengths: Tensor) -> Tensor:
    means = ops.mean(_convert_to_gray(images), axis=(1, 2, 3), keepdims=True)
    return _extrapolate_from(means, images, strengths)


def _adjust_sharpness(images: Tensor, strengths: Tensor) -> Tensor:
    _, height, width, _ = ops.shape(images)
    padded = ops.pad(images, [[0, 0], [1, 1], [1, 1], [0, 0]])
    smoothed = sum(
        float(weight) * padded[:, row : row + height, column : column + width]
        for (row, column), weight in np.ndenumerate(trivial.SMOOTHING_KERNEL)
    )
    # Pillow does not change the border.
    rows, columns = ops.arange(height)[:, None, None], ops.arange(width)[:, None]
    is_interior = (rows > 0) & (rows < height - 1) & (columns > 0) & (columns < width - 1)
    return _extrapolate_from(ops.where(is_interior, smoothed, images), images, strengths)


def _apply_posterize(images: Tensor, strengths: Tensor) -> Tensor:
    step = trivial.compute_posterize_step(ops, strengths)
    return step * ops.floor(images / step)


def _apply_solarize(images: Tensor, strengths: Tensor) -> Tensor:
    is_kept = images < trivial.compute_solarize_threshold(strengths)
    return ops.where(is_kept, images, MAX_LEVEL - images)


def _apply_autocontrast(images: Tensor, strengths: Tensor) -> Tensor:
    minimum = ops.min(images, axis=(1, 2), keepdims=True)
    maximum = ops.max(images, axis=(1, 2), keepdims=True)
    gain, offset = trivial.compute_autocontrast(ops, minimum, maximum)
    return gain * images + offset


def _apply_equalize(images: Tensor, strengths: Tensor) -> Tensor:
    batch_size, _, _, channel_count = images.shape
    histogram_count, level_count = batch_size * channel_count, MAX_LEVEL + 1
    first_bins = level_count * ops.arange(histogram_count, dtype="int32")
    bins = ops.cast(images, "int32") + ops.reshape(first_bins, (batch_size, 1, 1, channel_count))
    flat_bins = ops.reshape(bins, (-1,))
    counts = ops.segment_sum(ops.ones_like(flat_bins), flat_bins, histogram_count * level_count)
    table = trivial.compute_equalization_table(ops, ops.reshape(counts, (-1, level_count)))
    return ops.take(ops.cast(ops.reshape(table, (-1,)), "float32"), bins, axis=0)


def _convert_to_gray(images: Tensor) -> Tensor:
    if images.shape[3] == 1:
        return images
    weights = enumerate(LUMA_WEIGHTS.tolist())
    return sum(weight * images[..., channel : channel + 1] for channel, weight in weights)


def _extrapolate_from(origin: Tensor, images: Tensor, strengths: Tensor) -> Tensor:
    return origin + trivial.compute_enhancement_factor(strengths) * (images - origin)


# In the order of the operations' values, which index the branches.
COLOR_OPERATIONS: dict[Operation, Callable[[Tensor, Tensor], Tensor]] = {
    Operation.BRIGHTNESS: _adjust_brightness,
    Operation.COLOR: _adjust_saturation,
    Operation.CONTRAST: _adjust_contrast,
    Operation.SHARPNESS: _adjust_sharpness,
    Operation.POSTERIZE: _apply_posterize,
    Operation.SOLARIZE: _apply_solarize,
    Operation.AUTOCONTRAST: _apply_autocontrast,
    Operation.EQUALIZE: _apply_equalize,
}
