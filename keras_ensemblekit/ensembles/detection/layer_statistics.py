"""Estimate a model's input normalization from its first layers.

The model is run on synthetic images, so that the estimate does not depend on the user's data.
"""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import cv2
import keras
import numpy as np
from keras import layers

from keras_ensemblekit import backend
from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.data.images.decoding import Size
from keras_ensemblekit.ensembles.normalization import BYTE_RANGE, InputConvention

_KERNEL_LAYERS = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D, layers.Dense)
_MAX_NORMALIZED_WHITE = 200  # White is 255 as decoded, and at most 152 under any normalization.

# The mean and the standard deviation of each synthetic batch, from night scenes to text pages.
_BATCH_STATISTICS = list(itertools.product(range(0, 256, 30), [40, 70]))
_IMAGES_PER_BATCH = 4
_MAX_MISMATCH_RATIO = 2.0  # A mismatch of this many times the smallest rules a convention out.


class ConventionEstimate(NamedTuple):
    """`reason` is the evidence, as a clause. It is `None` if the model normalizes its inputs."""

    convention: InputConvention
    reason: str | None


def estimate_convention(
    model: keras.Model, size: Size, candidates: Sequence[InputConvention]
) -> ConventionEstimate | None:
    """Choose among `candidates` without labels, or return `None` if the layers give no evidence.

    Args:
        model: Passes three-channel images of `size` to the member unchanged.
        size: The images' (height, width).
        candidates: Conventions of one channel order, the most common first.
    """
    convention = _match_batch_statistics(model, generate_synthetic_batches(size), candidates)
    is_byte_range = convention is None or convention.normalization == BYTE_RANGE
    if is_byte_range and _normalizes_inputs(model, size):
        return ConventionEstimate(candidates[0]._replace(normalization=BYTE_RANGE), None)
    if convention is None:
        return None
    return ConventionEstimate(convention, "the statistics of its first BatchNormalization match")


def generate_synthetic_batches(size: Size) -> np.ndarray:
    """Generate RGB images in 0..255, with shape (batches, images, height, width, 3).

    As in photos, every spatial scale has about the same variance, and brightness has more than hue.
    """
    rng = np.random.default_rng(0)

    def sample_noise(resolution: int) -> np.ndarray:
        brightness = rng.normal(size=(resolution, resolution, 1))
        noise = brightness + 0.5 * rng.normal(size=(resolution, resolution, 3))
        return cv2.resize(noise.astype("float32"), size[::-1])

    resolutions = [2**power for power in range(1, max(size).bit_length() + 1)]
    patterns = np.array([sum(map(sample_noise, resolutions)) for _ in range(_IMAGES_PER_BATCH)])
    patterns = (patterns - patterns.mean(axis=(0, 1, 2))) / patterns.std()
    return np.array([np.clip(mean + std * patterns, 0, 255) for mean, std in _BATCH_STATISTICS])


def _match_batch_statistics(
    model: keras.Model, batches: np.ndarray, candidates: Sequence[InputConvention]
) -> InputConvention | None:
    """Return the first convention under which some batch has the statistics that were learned."""
    if not _list_layers(model, layers.BatchNormalization):
        return None
    mismatches = []
    for convention in candidates:
        batch_mismatches = []
        for batch in batches:
            layer, x = _run_until(model, convention.apply(batch), layers.BatchNormalization)
            if layer is None or x.ndim < 4 or not layer.moving_mean.numpy().any():
                return None  # The layer is too deep for synthetic images, or was never trained.
            batch_mismatches.append(_compute_mismatch(layer, x))
        mismatches.append(min(batch_mismatches))
    limit = _MAX_MISMATCH_RATIO * min(mismatches)
    matches = (candidate for candidate, value in zip(candidates, mismatches) if value <= limit)
    return next(matches, None)


def _compute_mismatch(layer: layers.BatchNormalization, x: np.ndarray) -> float:
    """Compute the relative distance of the channel statistics of `x` from the layer's."""
    channels = np.moveaxis(x, layer.axis, -1).reshape(-1, x.shape[layer.axis]).astype("float32")
    observed = np.array([channels.mean(axis=0), channels.std(axis=0)])
    learned = np.array([layer.moving_mean.numpy(), np.sqrt(layer.moving_variance.numpy())])
    scale = np.linalg.norm(observed) + np.linalg.norm(learned)
    return float(np.linalg.norm(observed - learned) / scale)


def _normalizes_inputs(model: keras.Model, size: Size) -> bool:
    layer, x = _run_until(model, np.full((1, *size, 3), 255, "float32"), _KERNEL_LAYERS)
    return layer is not None and np.abs(x).max() < _MAX_NORMALIZED_WHITE


class _LayerReached(BaseException):
    """Stops a forward pass. Keras would catch and rewrite an `Exception`."""


def _run_until(
    model: keras.Model, batch: np.ndarray, layer_types: type | tuple[type, ...]
) -> tuple[keras.Layer | None, np.ndarray]:
    """Run `model` up to its first layer of `layer_types`, at any depth of nesting.

    Returns:
        That layer, or `None` if there is none, and its input.
    """

    def stop(layer: keras.Layer, inputs: Tensor, *_: object, **__: object) -> None:
        raise _LayerReached(layer, keras.ops.convert_to_numpy(inputs))

    with ExitStack() as hooks:
        # Keras has no forward hooks. The layers are a private copy, so their `call` is shadowed.
        for layer in _list_layers(model, layer_types):
            vars(layer)["call"] = partial(stop, layer)
            hooks.callback(vars(layer).pop, "call")
        try:
            model(batch, training=False)
        except _LayerReached as reached:
            return reached.args
    return None, batch


def _list_layers(model: keras.Model, layer_types: type | tuple[type, ...]) -> list[keras.Layer]:
    return [layer for layer in backend.flatten_layers(model) if isinstance(layer, layer_types)]
