"""Resize images with built-in operations that every exporter and XLA accept."""

import numpy as np
from keras import ops

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.data.images.decoding import Size


def resize_images(images: Tensor, size: Size, antialias: bool) -> Tensor:
    """Resize channels-last `images` bilinearly, unless `size` is theirs or has an open axis."""
    if None in size or images.shape[1:3] == size:
        return images
    if antialias:
        return resize_antialiased(images, size)
    # Not `Resizing`: on Keras 3.15 it puts all later layers of a bare call into training mode.
    return ops.image.resize(images, size, data_format="channels_last")


def resize_antialiased(images: Tensor, size: Size) -> Tensor:
    """Compute `ops.image.resize(images, size, antialias=True)` as a matrix product for each axis.

    On TensorFlow that operation neither exports nor compiles under XLA, which `predict` uses on
    a GPU.
    """
    height, width = size
    planes = ops.transpose(images, (0, 3, 1, 2))
    planes = ops.matmul(_build_filter_matrix(images[0, :, 0, 0], height), planes)
    planes = ops.transpose(planes, (0, 1, 3, 2))
    planes = ops.matmul(_build_filter_matrix(images[0, 0, :, 0], width), planes)
    return ops.transpose(planes, (0, 3, 2, 1))


def _build_filter_matrix(line: Tensor, output_length: int) -> Tensor:
    """Build a triangle filter over the pixels of `line` for each output pixel.

    No built-in operation reads a dynamic length, so the pixels are counted with a sum.
    """
    ones = ops.ones_like(line)
    step = ops.sum(ones, keepdims=True) / output_length
    input_centers = ops.cumsum(ones, axis=0) - 0.5
    output_centers = step * (np.arange(output_length, dtype="float32")[:, None] + 0.5)
    weights = ops.relu(1.0 - ops.abs(input_centers - output_centers) / ops.maximum(step, 1.0))
    return weights / ops.sum(weights, axis=1, keepdims=True)
