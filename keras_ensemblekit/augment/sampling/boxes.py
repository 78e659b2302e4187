"""Sampling of the rectangles that erasing fills and that CutMix copies."""

from typing import NamedTuple

import numpy as np

from keras_ensemblekit.augment.arrays import (
    Array,
    ArrayNamespace,
    RandomStream,
    Size,
    clip,
    sample_log_uniform,
    sample_uniform,
)
from keras_ensemblekit.augment.config import ErasingConfig, Range


class Boxes(NamedTuple):
    """One rectangle for each image. It has a height of 0 if the image is not selected."""

    top: Array
    bottom: Array
    left: Array
    right: Array


class ErasingPatch(NamedTuple):
    """One rectangle to erase in each image."""

    boxes: Boxes
    fill: Array  # (images, channels): the color, or values in [0, 1) that seed the noise.


def sample_boxes(
    xp: ArrayNamespace, box_size: Size, image_size: Size, is_selected: Array, stream: RandomStream
) -> Boxes:
    """Return boxes of `box_size` at uniformly distributed positions inside the images."""
    box_height, box_width = box_size
    height, width = image_size
    top = xp.floor(next(stream) * (height - box_height + 1))
    left = xp.floor(next(stream) * (width - box_width + 1))
    return Boxes(top, xp.where(is_selected, top + box_height, top), left, left + box_width)


def count_random_values(erasing: ErasingConfig, channel_count: int) -> int:
    """Return the values for each image: an area, an aspect ratio, a position and a color a box."""
    return erasing.count * (4 + channel_count)


def sample_erasing_patches(
    xp: ArrayNamespace,
    erasing: ErasingConfig,
    value_range: Range,
    image_size: Size,
    channel_count: int,
    stream: RandomStream,
) -> list[ErasingPatch]:
    is_erased = next(stream) < erasing.probability
    patches = []
    for _ in range(erasing.count):
        box_size = _sample_box_size(xp, erasing, image_size, stream)
        boxes = sample_boxes(xp, box_size, image_size, is_erased, stream)
        if isinstance(erasing.fill_value, str):
            limits = value_range if erasing.fill_value == "color" else (0, 1)
            fill = xp.stack([sample_uniform(limits, stream) for _ in range(channel_count)], axis=-1)
        else:
            values = np.array(erasing.fill_value * (channel_count // len(erasing.fill_value)))
            color = clip(xp, xp.array(values, dtype="float32"), *value_range)
            fill = 0 * boxes.top[:, None] + color
        patches.append(ErasingPatch(boxes, fill))
    return patches


def _sample_box_size(
    xp: ArrayNamespace, erasing: ErasingConfig, image_size: Size, stream: RandomStream
) -> Size:
    height, width = image_size
    area = xp.maximum(sample_uniform(erasing.scale, stream) * (height * width), 1.0)
    # Only aspect ratios that fit are sampled, so that no box is clipped or rejected.
    min_ratio, max_ratio = area / (width * width), (height * height) / area
    low, high = (clip(xp, ratio, min_ratio, max_ratio) for ratio in erasing.ratio)
    ratio = sample_log_uniform((low, high), stream)
    box_height = clip(xp, xp.round(xp.sqrt(area * ratio)), 1.0, height)
    box_width = clip(xp, xp.round(area / box_height), 1.0, width)
    return box_height, box_width
