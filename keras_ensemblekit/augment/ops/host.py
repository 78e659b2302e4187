"""The transforms for NumPy arrays, with OpenCV on threads. Does not import Keras."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from keras_ensemblekit.augment.config import DISABLED, UINT8_RANGE, AugmentationConfig
from keras_ensemblekit.augment.ops.host_color import COLOR_OPERATIONS
from keras_ensemblekit.augment.ops.host_warp import MAX_OPENCV_CHANNELS, Step, create_warp_step
from keras_ensemblekit.augment.sampling.boxes import Boxes, ErasingPatch
from keras_ensemblekit.augment.sampling.mixing import MixingParameters, mix_labels
from keras_ensemblekit.augment.sampling.parameters import (
    TransformParameters,
    count_random_values,
    sample_parameters,
)
from keras_ensemblekit.augment.sampling.trivial import MAX_LEVEL, TrivialParameters
from keras_ensemblekit.augment.value_range import resolve_value_range
from keras_ensemblekit.utils.threads import run_in_threads

# Below these sizes, a thread costs more than it saves.
_MIN_THREADED_PIXEL_COUNT = 96 * 96
_COMPUTED_VALUES_PER_THREAD = 400_000
_COPIED_VALUES_PER_THREAD = 4_000_000
_BLOCK_BYTES = 2**18
_NOISE_OFFSET_LIMIT = 8192


def augment_batch(
    config: AugmentationConfig,
    images: np.ndarray,
    labels: np.ndarray | None,
    rng: np.random.Generator,
    overwrite_input: bool = False,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Call `apply_transforms` with random values from `rng`."""
    shape = (count_random_values(config, images.shape[3]), len(images))
    return apply_transforms(config, images, labels, rng.random(shape, "float32"), overwrite_input)


def apply_transforms(
    config: AugmentationConfig,
    images: np.ndarray,
    labels: np.ndarray | None,
    random_values: np.ndarray,
    overwrite_input: bool = False,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Augment a channels-last batch, preserving its dtype, and mix its labels.

    The result is a new array, unless `overwrite_input` is set and erasing is the only transform.
    """
    dtype = images.dtype
    has_arithmetic = config.resamples or config.has_color_matrix or config.mixup > 0
    if (has_arithmetic or config.flip) and dtype not in (np.uint8, np.float64):
        images = images.astype("float32", copy=False)
    if dtype.kind not in "iub":
        config = resolve_value_range(config, images)
    batch_size, height, width, channel_count = images.shape
    means = _compute_channel_means(images) if config.contrast != DISABLED else None
    parameters = sample_parameters(np, config, random_values, (height, width), channel_count, means)

    values_per_thread = _COMPUTED_VALUES_PER_THREAD if has_arithmetic else _COPIED_VALUES_PER_THREAD
    is_threaded = height * width >= _MIN_THREADED_PIXEL_COUNT
    thread_count = images.size // values_per_thread if is_threaded else 1
    if not (config.moves_pixels or config.has_color_matrix):
        is_in_place = overwrite_input and images.flags.carray
        outputs = images if is_in_place else np.empty(images.shape, images.dtype)
        _erase_batch(config, parameters.erasing_patches, images, outputs, thread_count)
        return outputs, labels

    steps = _create_steps(config, parameters, images)
    outputs = np.empty(images.shape, images.dtype)

    def augment_image(index: int) -> None:
        output = outputs[index]
        _copy_into(output, _run_steps(steps, index, images[index], output))

    if parameters.mixing is None:
        run_in_threads(augment_image, batch_size, thread_count)
    else:
        mix_pair = _create_pair_mixer(steps, parameters.mixing, images, outputs)
        run_in_threads(mix_pair, (batch_size + 1) // 2, thread_count)
        labels = None if labels is None else mix_labels(np, parameters.mixing, labels)
    return _round_and_cast(outputs, dtype), labels


def _erase_batch(
    config: AugmentationConfig,
    patches: list[ErasingPatch],
    images: np.ndarray,
    outputs: np.ndarray,
    thread_count: int,
) -> None:
    """Copy `images` to `outputs` in blocks, and erase each block while it is in the CPU cache."""
    batch_size, height, width, channel_count = images.shape
    merged_outputs = outputs.reshape(batch_size, height, width * channel_count)
    patch_fills = [_create_fills(config, patch, images) for patch in patches]
    block_size = _BLOCK_BYTES // (height * width * channel_count * images.itemsize) + 1

    def erase_block(block_index: int) -> None:
        start, end = block_index * block_size, (block_index + 1) * block_size
        if outputs is not images:
            outputs[start:end] = images[start:end]
        for fills in patch_fills:
            for index in fills.keys() & range(start, min(end, batch_size)):
                box, fill = fills[index]
                merged_outputs[index][box] = fill

    run_in_threads(erase_block, math.ceil(batch_size / block_size), thread_count)


def _create_steps(
    config: AugmentationConfig, parameters: TransformParameters, images: np.ndarray
) -> list[Step]:
    matrices = parameters.color_matrices

    def transform_colors(index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
        assert matrices is not None
        cv2.transform(image, matrices[index], output)
        return output

    def clip_values(index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
        return np.clip(image, *config.value_range, out=output, casting="unsafe")

    steps = []
    if parameters.warp_matrices is not None:
        steps.append(create_warp_step(config, parameters.warp_matrices, images))
    if parameters.trivial is not None:
        steps.append(_create_color_operation_step(config, parameters.trivial, images))
    if matrices is not None:
        steps.append(transform_colors)
    if (config.resamples or config.has_color_matrix) and not _is_full_range_uint8(config, images):
        steps.append(clip_values)
    steps.extend(
        _create_erasing_step(config, patch, images) for patch in parameters.erasing_patches
    )
    return steps


def _run_steps(steps: list[Step], index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
    for step in steps:
        image = step(index, image, output)
    return image


def _copy_into(output: np.ndarray, image: np.ndarray) -> np.ndarray:
    if image is not output:
        output[...] = image
    return output


def _is_full_range_uint8(config: AugmentationConfig, images: np.ndarray) -> bool:
    """Return whether `value_range` is the dtype's range, to which OpenCV saturates by itself."""
    return images.dtype == np.uint8 and config.value_range == UINT8_RANGE


def _round_and_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu" and values.dtype.kind == "f":
        limits = np.iinfo(dtype)
        values = np.minimum(np.maximum(np.rint(values), limits.min), limits.max)
    return values.astype(dtype, copy=False)


def _compute_channel_means(images: np.ndarray) -> np.ndarray:
    batch_size, _, _, channel_count = images.shape
    means = np.empty((batch_size, channel_count), "float32")
    for first_channel in range(0, channel_count, MAX_OPENCV_CHANNELS):
        channels = slice(first_channel, first_channel + MAX_OPENCV_CHANNELS)
        for image, mean in zip(images[..., channels], means[:, channels]):
            mean[:] = cv2.mean(image)[: len(mean)]
    return means


def _create_color_operation_step(
    config: AugmentationConfig, parameters: TrivialParameters, images: np.ndarray
) -> Step:
    operations = [
        COLOR_OPERATIONS.get(value) for value in parameters.operation.astype(int).tolist()
    ]
    strengths = parameters.strength.tolist()
    low, high = config.value_range
    level_size = (high - low) / MAX_LEVEL
    is_quantized = _is_full_range_uint8(config, images)

    def apply_color_operation(index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
        if (operation := operations[index]) is None:
            return image
        if is_quantized:
            operation(image, strengths[index], output)
            return output
        levels = _round_and_cast((image - low) / level_size, np.dtype("uint8"))
        levels = np.ascontiguousarray(levels)
        operation(levels, strengths[index], levels)
        values = low + np.float32(level_size) * levels
        return _copy_into(output, _round_and_cast(values, output.dtype))

    return apply_color_operation


def _merge_channels(image: np.ndarray) -> np.ndarray:
    """Merge the width and channel axes, so that each row of a box is one block copy."""
    return image.reshape(len(image), -1)


def _get_merged_edges(boxes: Boxes, channel_count: int) -> list[list[int]]:
    """Return (top, bottom, left, right) of each box, in an image from `_merge_channels`."""
    edges = [boxes.top, boxes.bottom, boxes.left * channel_count, boxes.right * channel_count]
    return np.array(edges, int).T.tolist()


def _create_erasing_step(
    config: AugmentationConfig, patch: ErasingPatch, images: np.ndarray
) -> Step:
    fills = _create_fills(config, patch, images)

    def erase_box(index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
        if index not in fills:
            return image
        box, fill = fills[index]
        _merge_channels(_copy_into(output, image))[box] = fill
        return output

    return erase_box


def _create_fills(
    config: AugmentationConfig, patch: ErasingPatch, images: np.ndarray
) -> dict[int, tuple[tuple[slice, slice], np.ndarray]]:
    """Return, for each erased image's index, its box after `_merge_channels` and the new values."""
    channel_count = images.shape[3]
    edges = _get_merged_edges(patch.boxes, channel_count)
    shapes = {
        index: (bottom - top, right - left)
        for index, (top, bottom, left, right) in enumerate(edges)
        if top < bottom
    }
    if not shapes:
        return {}
    if config.has_noise_fill:
        fills = _generate_noise(config, shapes, patch.fill, images)
    elif (colors := _round_and_cast(patch.fill, images.dtype)).min() == colors.max():
        fills = dict.fromkeys(shapes, colors[0, 0])  # A scalar is written without reading memory.
    else:
        fills = {
            index: colors[index, None].repeat(width // channel_count, axis=0).ravel()
            for index, (_, width) in shapes.items()
        }
    return {
        index: ((slice(*edges[index][:2]), slice(*edges[index][2:])), fill)
        for index, fill in fills.items()
    }


def _generate_noise(
    config: AugmentationConfig,
    shapes: dict[int, tuple[int, int]],
    seeds: np.ndarray,
    images: np.ndarray,
) -> dict[int, np.ndarray]:
    """Return a noise array of each shape, as a window at a random offset into one buffer.

    Generating separate noise for each box would take longer than copying the batch.
    """
    max_size = max(rows * columns for rows, columns in shapes.values())
    bit_generator = np.random.SFC64(int(seeds[0, 0] * 2**32))
    noise = bit_generator.random_raw((max_size + _NOISE_OFFSET_LIMIT) // 8 + 1).view("uint8")
    if not _is_full_range_uint8(config, images):
        levels = np.linspace(*config.value_range, MAX_LEVEL + 1)
        noise = _round_and_cast(levels, images.dtype).take(noise)
    offsets = (seeds[:, 0] * _NOISE_OFFSET_LIMIT).astype(int).tolist()
    return {
        index: noise[offsets[index] : offsets[index] + rows * columns].reshape(rows, columns)
        for index, (rows, columns) in shapes.items()
    }


def _create_pair_mixer(
    steps: list[Step], mixing: MixingParameters, images: np.ndarray, outputs: np.ndarray
) -> Callable[[int], None]:
    """Return a function that applies `steps` to an image and to its partner, and mixes them."""
    opacities = mixing.opacity.tolist()
    edges = _get_merged_edges(mixing.boxes, images.shape[3])

    def transform_image(index: int) -> np.ndarray:
        if not steps:
            return images[index]
        return _run_steps(steps, index, images[index], np.empty_like(outputs[index]))

    def mix_image(index: int, image: np.ndarray, partner: np.ndarray) -> None:
        output, opacity = outputs[index], opacities[index]
        if opacity:
            cv2.addWeighted(image, 1 - opacity, partner, opacity, 0, output)
        else:
            _copy_into(output, image)
        top, bottom, left, right = edges[index]
        if top < bottom:
            box = np.s_[top:bottom, left:right]
            _merge_channels(output)[box] = _merge_channels(partner)[box]

    def mix_pair(index: int) -> None:
        partner_index = len(images) - 1 - index
        image, partner = transform_image(index), transform_image(partner_index)
        mix_image(index, image, partner)
        mix_image(partner_index, partner, image)

    return mix_pair
