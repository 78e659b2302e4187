"""Convert a `transformers` checkpoint to the weights of the layers in `network.py`."""

import math

import cv2
import keras
import numpy as np
from keras import layers

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.backbones.hub import ModelFiles, ReadTensor
from keras_ensemblekit.models.backbones.spec import WeightSources
from keras_ensemblekit.models.backbones.vit.config import VitConfig
from keras_ensemblekit.models.backbones.vit.network import (
    POOLING_SCORES_LAYER_NAME,
    POOLING_VALUES_LAYER_NAME,
)


def convert_vit_weights(
    config: VitConfig,
    files: ModelFiles,
    tensor_prefix: str,
    weight_sources: WeightSources,
    image_size: tuple[int, int],
) -> dict[keras.Layer, list[np.ndarray]]:
    """Return the weights of each layer, with position embeddings resized for `image_size`."""
    weights = {}
    with files.open_checkpoint(tensor_prefix) as read:
        for layer, modules in weight_sources.items():
            if isinstance(layer, layers.EinsumDense):
                weights[layer] = _convert_embedding(read, config, image_size)
            elif layer.name in (POOLING_SCORES_LAYER_NAME, POOLING_VALUES_LAYER_NAME):
                weights[layer] = _convert_attention_pooling(read, config, *modules)[layer.name]
            elif len(modules) == len(config.names.query_key_value):
                weights[layer] = _convert_query_key_value(read, *modules)
            else:
                weights[layer] = _convert_affine(read, *modules)
    return weights


def _convert_affine(read: ReadTensor, module: str, scale_name: str = "") -> list[np.ndarray]:
    """Convert a linear or normalization module, folding in DINOv2's scale of a residual branch."""
    weights = [read(f"{module}.weight").T, read(f"{module}.bias")]
    return [weight * read(scale_name) for weight in weights] if scale_name else weights


def _convert_query_key_value(read: ReadTensor, *modules: str) -> list[np.ndarray]:
    query, key, value = (_convert_affine(read, module) for module in modules)
    # The key bias adds a constant to all scores of a query, which the softmax ignores. It is
    # large, though, and would double the rounding error in half precision.
    key[1] = np.zeros_like(key[1])
    return [np.hstack(arrays) for arrays in zip(query, key, value)]


def _convert_embedding(
    read: ReadTensor, config: VitConfig, image_size: tuple[int, int]
) -> list[np.ndarray]:
    names, width = config.names, config.width
    kernel = read(f"{names.patch_projection}.weight").transpose(2, 3, 1, 0).reshape(-1, width)
    positions = read(names.position_embeddings).reshape(-1, width)
    class_biases = np.empty((0, width), "float32")
    if names.class_token is not None:
        class_biases, positions = read(names.class_token)[0] + positions[0], positions[1:]

    pretraining_grid = config.compute_grid(config.pretraining_size)
    if len(positions) != math.prod(pretraining_grid):
        raise InputError(
            f"The config's image_size={list(config.pretraining_size)} implies "
            f"{math.prod(pretraining_grid)} position embeddings. Received: {len(positions)}"
        )
    rows, columns = config.compute_grid(image_size)
    # OpenCV's bicubic kernel equals PyTorch's.
    planes = [
        cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_CUBIC)
        for plane in positions.T.reshape(width, *pretraining_grid)
    ]
    patch_biases = np.reshape(planes, (width, -1)).T + read(f"{names.patch_projection}.bias")
    return [kernel, np.concatenate([class_biases, patch_biases])]


def _convert_attention_pooling(
    read: ReadTensor, config: VitConfig, module: str
) -> dict[str, list[np.ndarray]]:
    """Fold the learned query and the key projection into one kernel that gives the scores."""
    query_kernel, key_kernel, value_kernel = np.split(read(f"{module}.attention.in_proj_weight"), 3)
    query_bias, _, value_bias = np.split(read(f"{module}.attention.in_proj_bias"), 3)
    query = query_kernel @ read(f"{module}.probe").ravel() + query_bias
    products = (query[:, None] * key_kernel).reshape(config.head_count, config.head_width, -1)
    score_kernel = products.sum(axis=1).T * config.head_width**-0.5
    return {
        POOLING_SCORES_LAYER_NAME: [score_kernel, np.zeros(config.head_count, "float32")],
        POOLING_VALUES_LAYER_NAME: [value_kernel.T, value_bias],
    }
