"""Convert a timm checkpoint to the weights of the layers that `LayerBuilder` creates."""

import keras
import numpy as np
from keras import layers

from keras_ensemblekit.models.backbones.hub import ModelFiles, ReadTensor
from keras_ensemblekit.models.backbones.spec import WeightSources

_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")  # In Keras's order.


def convert_timm_weights(
    files: ModelFiles, epsilon: float, weight_sources: WeightSources, image_size: tuple[int, int]
) -> dict[keras.Layer, list[np.ndarray]]:
    """Return the weights of each layer. They do not depend on `image_size`."""
    with files.open_checkpoint() as read:
        return {
            layer: (
                _read_batch_norm(read, *modules)
                if isinstance(layer, layers.BatchNormalization)
                else _convert_convolution(read, layer, epsilon, *modules)
            )
            for layer, modules in weight_sources.items()
        }


def _read_batch_norm(read: ReadTensor, module: str) -> list[np.ndarray]:
    return [read(f"{module}.{name}") for name in _BATCH_NORM_TENSORS]


def _convert_convolution(
    read: ReadTensor, layer: keras.Layer, epsilon: float, module: str, norm_module: str = ""
) -> list[np.ndarray]:
    """Convert a convolution, folding in the BatchNorm layer `norm_module` if there is one."""
    filters = read(f"{module}.weight")  # (outputs, inputs, height, width)
    if norm_module:
        gamma, beta, mean, variance = _read_batch_norm(read, norm_module)
        scale = gamma / np.sqrt(variance + epsilon)
        filters, biases = filters * scale[:, None, None, None], [beta - mean * scale]
    else:
        biases = [read(f"{module}.bias")] if layer.use_bias else []
    axes = (2, 3, 0, 1) if isinstance(layer, layers.DepthwiseConv2D) else (2, 3, 1, 0)
    return [filters.transpose(axes), *biases]
