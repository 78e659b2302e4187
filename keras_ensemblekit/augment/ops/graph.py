"""The transforms in `keras.ops`. No shape depends on the data, so XLA can compile them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import keras
from keras import ops

from keras_ensemblekit import backend
from keras_ensemblekit.augment import value_range
from keras_ensemblekit.augment.arrays import clip
from keras_ensemblekit.augment.config import DISABLED, UINT8_RANGE, AugmentationConfig, Range
from keras_ensemblekit.augment.ops import graph_color
from keras_ensemblekit.augment.sampling.boxes import Boxes, ErasingPatch
from keras_ensemblekit.augment.sampling.mixing import MixingParameters, mix_labels
from keras_ensemblekit.augment.sampling.parameters import count_random_values, sample_parameters
from keras_ensemblekit.backend import Tensor

type UniformSampler = Callable[[tuple[Tensor, ...]], Tensor]  # From a shape to float32 in [0, 1).

_NOISE_SCALE = 1024  # A larger one would leave too few fractional digits in a float32.


def augment_batch(
    config: AugmentationConfig, images: Tensor, labels: Tensor | None, sample: UniformSampler
) -> tuple[Tensor, Tensor | None]:
    """Call `apply_transforms` with random values from `sample`."""
    batch_size, height, width, channel_count = ops.shape(images)
    noise_seeds = sample((height + width * channel_count,)) if config.has_noise_fill else None
    random_values = sample((count_random_values(config, channel_count), batch_size))
    return apply_transforms(config, images, labels, random_values, noise_seeds)


def apply_transforms(
    config: AugmentationConfig,
    images: Tensor,
    labels: Tensor | None,
    random_values: Tensor,
    noise_seeds: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Augment a channels-last batch, preserving its dtype, and mix its labels.

    A noise fill needs `noise_seeds`: a random value for each row, then for each value in a row.
    """
    has_static_size = all(isinstance(length, int) for length in images.shape[1:])
    bind = backend.jit_compile if has_static_size else partial  # XLA would compile for each size.
    return bind(_apply_transforms, config)(images, labels, random_values, noise_seeds)


def _apply_transforms(
    config: AugmentationConfig,
    images: Tensor,
    labels: Tensor | None,
    random_values: Tensor,
    noise_seeds: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    dtype = keras.backend.standardize_dtype(images.dtype)
    if config.infers_value_range and keras.backend.is_float_dtype(dtype):
        low, high = ops.unstack(_infer_value_range(ops.stop_gradient(images)), 2)
        config = replace(config, value_range=(low, high))
    _, height, width, channel_count = ops.shape(images)
    size = (ops.cast(height, "float32"), ops.cast(width, "float32"))
    means = _compute_channel_means(images) if config.contrast != DISABLED else None
    parameters = sample_parameters(ops, config, random_values, size, channel_count, means)

    if config.resamples:
        warp = partial(_warp_images, config, images, parameters.warp_matrices)
        images = _prevent_fusion(warp, ops.cast(images, "float32"), random_values)
    elif config.flip:
        images = _flip_images(config, images, parameters.warp_matrices)
    if parameters.trivial is not None:
        images = graph_color.apply_color_operations(images, parameters.trivial, config.value_range)
    if parameters.color_matrices is not None:
        images = _transform_colors(config, ops.cast(images, "float32"), parameters.color_matrices)
    images = _round_and_cast(images, dtype)
    for patch in parameters.erasing_patches:
        images = _erase_patch(config, images, patch, noise_seeds)
    if parameters.mixing is not None:
        images = _mix_images(config, images, parameters.mixing)
        labels = None if labels is None else mix_labels(ops, parameters.mixing, labels)
    return images, labels


def _infer_value_range(images: Tensor) -> Tensor:
    """Return (low, high). The whole batch is read only if a sample of it is inconclusive."""

    def compute_extremes(values: Tensor) -> tuple[Tensor, Tensor]:
        values = ops.cast(_merge_channels(values), "float32")
        return ops.min(values), ops.max(values)

    sample = value_range.get_middle_rows(images, ops.shape(images)[1])[:, None]
    return ops.cond(
        value_range.is_in_default_range(*compute_extremes(sample)),
        lambda: ops.array(UINT8_RANGE, "float32"),
        lambda: ops.stack(value_range.infer_value_range(ops, *compute_extremes(images))),
    )


def _prevent_fusion(
    compute: Callable[[], Tensor], template: Tensor, non_negative: Tensor
) -> Tensor:
    """Return `compute()`, which has the shape and dtype of `template`, from a separate XLA loop.

    On a CPU, one fused loop for a warp and the following steps takes twice as long as two loops.
    XLA fuses across an optimization barrier, but not across a condition that is always true.
    """
    return ops.cond(ops.all(non_negative >= 0), compute, lambda: template)


def _round_and_cast(values: Tensor, dtype: str) -> Tensor:
    if keras.backend.is_int_dtype(dtype) and keras.backend.is_float_dtype(values.dtype):
        values = ops.round(values)
    return ops.cast(values, dtype)


def _merge_channels(images: Tensor) -> Tensor:
    """Merge the width and channel axes, because a last axis of 3 is not vectorized well."""
    batch_size, height, width, channel_count = ops.shape(images)
    return ops.reshape(images, (batch_size, height, width * channel_count))


def _create_coordinates(length: Tensor) -> Tensor:
    return ops.cast(ops.arange(length, dtype="int32"), "float32")


def _compute_channel_means(images: Tensor) -> Tensor:
    _, _, width, channel_count = ops.shape(images)
    column_means = ops.mean(ops.cast(_merge_channels(images), "float32"), axis=1)
    return ops.mean(ops.reshape(column_means, (-1, width, channel_count)), axis=1)


def _flip_images(config: AugmentationConfig, images: Tensor, matrices: Tensor) -> Tensor:
    if "horizontal" in config.flip:
        images = ops.where(matrices[:, 0, 0, None, None, None] < 0, ops.flip(images, 2), images)
    if "vertical" in config.flip:
        images = ops.where(matrices[:, 1, 1, None, None, None] < 0, ops.flip(images, 1), images)
    return images


def _warp_images(config: AugmentationConfig, images: Tensor, matrices: Tensor) -> Tensor:
    """Apply affine transforms with bilinear interpolation."""
    batch_size, height, width, channel_count = ops.shape(images)
    x = _create_coordinates(width)[None, None, :]
    y = _create_coordinates(height)[None, :, None]
    matrices = matrices[..., None, None]
    source_x = matrices[:, 0, 0] * x + matrices[:, 0, 2]
    source_y = matrices[:, 1, 1] * y + matrices[:, 1, 2]
    if not config.is_axis_aligned:
        source_x, source_y = source_x + matrices[:, 0, 1] * y, source_y + matrices[:, 1, 0] * x
    pixels = ops.reshape(images, (-1, channel_count))
    row_offset = ops.arange(batch_size, dtype="int32")[:, None, None] * height
    low, high = config.value_range
    output = low
    for row, row_weight in _find_neighbors(source_y, height, config.fill_mode):
        for column, column_weight in _find_neighbors(source_x, width, config.fill_mode):
            values = backend.gather_rows(pixels, (row_offset + row) * width + column)
            weight = (row_weight * column_weight)[..., None]
            output = output + weight * (ops.cast(values, "float32") - low)
    return ops.clip(output, low, high)


def _find_neighbors(
    position: Tensor, length: Tensor, fill_mode: str
) -> list[tuple[Tensor, Tensor]]:
    """Return the index and weight of the two pixels around each position on one axis."""
    length = ops.cast(length, "float32")
    lower_index = ops.floor(position)
    fraction = position - lower_index
    neighbors = []
    for index, weight in ((lower_index, 1 - fraction), (lower_index + 1, fraction)):
        if fill_mode in ("reflect", "wrap"):
            period = length * (2 if fill_mode == "reflect" else 1)
            index = index - period * ops.floor((index + 0.5) / period)
            index = ops.minimum(index, 2 * length - 1 - index)  # The reflected half of a period.
        clipped_index = clip(ops, index, 0.0, length - 1)
        if fill_mode == "constant":
            weight = ops.where(clipped_index == index, weight, 0.0)
        neighbors.append((ops.cast(clipped_index, "int32"), weight))
    return neighbors


def _transform_colors(config: AugmentationConfig, images: Tensor, matrices: Tensor) -> Tensor:
    matrices = matrices[:, None, None]
    offsets = matrices[..., -1]
    if not config.mixes_channels:
        return ops.clip(images * matrices[..., :1, 0] + offsets, *config.value_range)
    # Expanded by channel, this is twice as fast on a CPU as a matrix product.
    channels = range(images.shape[3])
    planes = [
        sum(images[..., source] * matrices[..., target, source] for source in channels)
        + offsets[..., target]
        for target in channels
    ]
    return ops.clip(ops.stack(planes, axis=-1), *config.value_range)


def _fill_boxes(config: AugmentationConfig, images: Tensor, boxes: Boxes, fill: Tensor) -> Tensor:
    """Replace the pixels in `boxes` by `fill`, whose width and channel axes are merged."""
    batch_size, height, width, channel_count = ops.shape(images)
    # If this is the only pass over the pixels, JAX is twice as fast with precomputed masks.
    is_only_pass = not (config.resamples or config.has_color_matrix or config.has_noise_fill)

    def create_mask(coordinates: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        mask = (coordinates >= starts[:, None]) & (coordinates < ends[:, None])
        return _prevent_fusion(lambda: mask, ops.zeros_like(mask), starts) if is_only_pass else mask

    columns = ops.repeat(_create_coordinates(width), channel_count)
    row_mask = create_mask(_create_coordinates(height), boxes.top, boxes.bottom)
    column_mask = create_mask(columns, boxes.left, boxes.right)
    output = ops.where(
        row_mask[:, :, None] & column_mask[:, None, :], fill, _merge_channels(images)
    )
    return ops.reshape(output, (batch_size, height, width, channel_count))


def _erase_patch(
    config: AugmentationConfig, images: Tensor, patch: ErasingPatch, noise_seeds: Tensor | None
) -> Tensor:
    batch_size, height, width, channel_count = ops.shape(images)
    row_shape = (batch_size, 1, width, channel_count)
    fill = _merge_channels(ops.broadcast_to(patch.fill[:, None, None], row_shape))
    if noise_seeds is not None:
        row_seeds, column_seeds = noise_seeds[:height, None], noise_seeds[height:]
        fill = _generate_noise(row_seeds, column_seeds, fill, config.value_range)
    fill = _round_and_cast(fill, keras.backend.standardize_dtype(images.dtype))
    return _fill_boxes(config, images, patch.boxes, fill)


def _generate_noise(
    row_seeds: Tensor, column_seeds: Tensor, image_seeds: Tensor, limits: Range
) -> Tensor:
    """Return the fractional part of the product of the seeds, scaled to `limits`.

    A random value for every pixel would cost more than all the other transforms together.
    """
    low, high = limits
    product = (1 + row_seeds) * (_NOISE_SCALE * (1 + column_seeds) * (1 + image_seeds))
    return low + (high - low) * ops.clip(product - ops.floor(product), 0.0, 1.0)


def _mix_images(config: AugmentationConfig, images: Tensor, mixing: MixingParameters) -> Tensor:
    partners = ops.flip(_merge_channels(images), 0)
    if config.mixup:
        pixels = ops.cast(_merge_channels(images), "float32")
        blend = pixels + mixing.opacity[:, None, None] * (ops.cast(partners, "float32") - pixels)
        blend = _round_and_cast(blend, keras.backend.standardize_dtype(images.dtype))
        images = ops.reshape(blend, ops.shape(images))
    return _fill_boxes(config, images, mixing.boxes, partners) if config.cutmix else images
