"""Sampling for MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019), and label mixing.

An image's partner is at the same index of the reversed batch. So the host can process both while
they are in the CPU cache, and a graph needs no gather.
"""

from typing import NamedTuple

import numpy as np

from keras_ensemblekit.augment.arrays import Array, ArrayNamespace, RandomStream, Size
from keras_ensemblekit.augment.config import AugmentationConfig
from keras_ensemblekit.augment.sampling.boxes import Boxes, sample_boxes
from keras_ensemblekit.errors import InputError

RANDOM_VALUE_COUNT = 6


class MixingParameters(NamedTuple):
    """What each image takes from its partner."""

    opacity: Array  # MixUp: the partner's weight in the blend.
    boxes: Boxes  # CutMix: the region that the partner replaces.
    partner_weight: Array  # The partner's fraction of the result, from both methods.
    uses_partner_label: Array  # True with a probability of `partner_weight`.


def sample_mixing(
    xp: ArrayNamespace, config: AugmentationConfig, image_size: Size, stream: RandomStream
) -> MixingParameters:
    """Sample both weights uniformly, which is the papers' Beta(1, 1)."""
    height, width = image_size
    # Opposite ends of [0, 1): an image gets both only if the probabilities sum to more than 1.
    selector = next(stream)
    uses_mixup, uses_cutmix = selector < config.mixup, selector >= 1 - config.cutmix

    opacity = xp.where(uses_mixup, next(stream), 0.0)
    side_fraction = xp.sqrt(next(stream))
    box_size = (xp.round(side_fraction * height), xp.round(side_fraction * width))
    boxes = sample_boxes(xp, box_size, image_size, uses_cutmix, stream)
    area_fraction = (boxes.bottom - boxes.top) * (boxes.right - boxes.left) / (height * width)
    partner_weight = area_fraction + (1 - area_fraction) * opacity
    return MixingParameters(opacity, boxes, partner_weight, next(stream) < partner_weight)


def check_labels_unambiguous(labels: np.ndarray) -> None:
    """Reject floats that could be class indices, which blending would turn into other classes."""
    are_whole_floats = labels.ndim == 1 and labels.dtype.kind == "f" and not np.any(labels % 1)
    if are_whole_floats and labels.max(initial=0) > 1:
        raise InputError(
            "`labels` holds whole numbers as floats, which could be class indices or regression "
            "targets. Pass class indices as integers, and regression targets as a column: "
            f"`labels[:, None]`. Received: dtype={labels.dtype}, shape={labels.shape}"
        )


def get_mixed_label_dtype(shape: tuple[int | None, ...], dtype: str) -> str:
    """Return the dtype to which labels are cast for `mix_labels`, which preserves it."""
    are_class_indices = "int" in dtype and all(length == 1 for length in shape[1:])
    return dtype if are_class_indices or dtype == "float64" else "float32"


def mix_labels(xp: ArrayNamespace, mixing: MixingParameters, labels: Array) -> Array:
    """Blend float labels. Replace a class index by the partner's with a probability of its weight.

    The expected loss is then the mixed loss, `(1 - weight) * loss(own) + weight * loss(partner)`.
    """
    broadcast_shape = (-1, *[1] * (len(labels.shape) - 1))
    partner_labels = xp.flip(labels, (0,))
    if "int" in str(labels.dtype):
        uses_partner_label = xp.reshape(mixing.uses_partner_label, broadcast_shape)
        return xp.where(uses_partner_label, partner_labels, labels)
    partner_weight = xp.reshape(mixing.partner_weight, broadcast_shape)
    return labels + xp.multiply(partner_weight, partner_labels - labels)
