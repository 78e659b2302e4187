"""A frozen first layer that whitens small patches of an image.

Neighboring pixels, and the channels of one pixel, are highly correlated. A network converges faster
on decorrelated inputs of equal variance.
"""

from functools import reduce

import keras
import numpy as np
from keras import layers
from scipy.linalg import helmert

from keras_ensemblekit.data.lazy_array import LazyArray

WHITENING_LAYER_NAME = "whitening"
_PATCH_SIZE = 2
# These map 0..255 to about zero mean and unit variance.
_PIXEL_SCALE = 1 / 64
_PIXEL_OFFSET = -2.0

_TYPICAL_CORRELATION = 0.85  # Between neighboring pixels and between color channels, in photos.
_MAX_SAMPLED_VALUES = 2**22
_NOISE_FLOOR = 3e-4  # A fraction of the total variance. Weaker components are not amplified.


def build_whitening_layers(channels: int, stride: int) -> list[keras.Layer]:
    """Build the layers, for pixels in 0..255. Their initial weights whiten a typical photo."""
    filters = reduce(np.kron, map(_compute_default_filters, (_PATCH_SIZE, _PATCH_SIZE, channels)))
    convolution = layers.Conv2D(
        2 * len(filters),
        _PATCH_SIZE,
        stride,
        padding="same",
        data_format="channels_last",
        activation="relu",
        trainable=False,
        name=WHITENING_LAYER_NAME,
    )
    convolution.build((None, None, None, channels))
    _set_filters(convolution, filters, mean=np.zeros(len(filters)))
    return [layers.Rescaling(_PIXEL_SCALE, _PIXEL_OFFSET), convolution]


def adapt_whitening(model: keras.Model, images: LazyArray) -> None:
    """Fit the model's whitening layer to the principal components of these images' patches."""
    convolution = model.get_layer(WHITENING_LAYER_NAME)
    patches = _sample_patches(images, channels=convolution.kernel.shape[2])
    if len(patches) < 2 or not patches.var(axis=0).any():
        return  # The covariance is undefined or zero.
    variances, components = np.linalg.eigh(np.cov(patches, rowvar=False))
    filters = components / np.sqrt(variances + _NOISE_FLOOR * variances.sum())
    _set_filters(convolution, filters[:, ::-1], patches.mean(axis=0))


def _compute_default_filters(count: int) -> np.ndarray:
    """Return the whitening matrix of `count` equally correlated values, with filters as columns."""
    variances = np.full(count, 1 - _TYPICAL_CORRELATION)
    variances[0] += count * _TYPICAL_CORRELATION
    return helmert(count, full=True).T / np.sqrt(variances)


def _sample_patches(images: LazyArray, channels: int) -> np.ndarray:
    """Return the flattened, rescaled patches of evenly spaced images."""
    count = np.clip(_MAX_SAMPLED_VALUES // np.prod(images.shape[1:]), 1, len(images))
    sampled_images = images[np.linspace(0, len(images) - 1, count).astype(int)]
    pixels = sampled_images.reshape(*sampled_images.shape[:3], -1) * _PIXEL_SCALE + _PIXEL_OFFSET
    if channels == 1:  # Files are decoded as RGB, even for a model that takes grayscale.
        pixels = pixels.mean(axis=-1, keepdims=True)
    height, width = (size // _PATCH_SIZE for size in pixels.shape[1:3])
    pixels = pixels[:, : height * _PATCH_SIZE, : width * _PATCH_SIZE]
    grid = pixels.reshape(count, height, _PATCH_SIZE, width, _PATCH_SIZE, channels)
    return grid.swapaxes(2, 3).reshape(-1, _PATCH_SIZE * _PATCH_SIZE * channels)


def _set_filters(convolution: keras.Layer, filters: np.ndarray, mean: np.ndarray) -> None:
    """Assign each filter and its negative, so that the ReLU loses no information."""
    signed_filters = np.hstack([filters, -filters])
    convolution.set_weights(
        [signed_filters.reshape(convolution.kernel.shape), -mean @ signed_filters]
    )
