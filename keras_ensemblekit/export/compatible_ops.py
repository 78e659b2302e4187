"""Equivalents of the operations that exporters reject, or convert to something slow."""

import math
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from keras_ensemblekit.backend import Tensor, patches
from keras_ensemblekit.export.resizing import resize_antialiased

_original_resize = tf.image.resize
_original_gelu = tf.nn.gelu
_original_layer_normalization = keras.layers.LayerNormalization.call


def use_compatible_ops() -> AbstractContextManager[None]:
    """Make a model that is traced in the block use the equivalents, also in custom layers."""
    return patches.replace_export_ops(
        resize=_resize, gelu=_apply_gelu, layer_normalization_call=_apply_layer_normalization
    )


def _resize(images: Tensor, size: Any, **options: Any) -> Tensor:
    """For a member's own `Resizing` layer: no exporter converts antialiasing."""
    if options.get("antialias") and options.get("method") == "bilinear":
        return resize_antialiased(images, size)
    return _original_resize(images, size, **options)


def _apply_gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """TensorFlow computes it with erfc, which ONNX lacks."""
    if approximate:
        return _original_gelu(x, approximate)
    return (x * 0.5) * (tf.math.erf(x * math.sqrt(0.5)) + 1.0)


def _apply_layer_normalization(layer: keras.layers.LayerNormalization, inputs: Tensor) -> Tensor:
    """Uses the order of operations that ONNX Runtime recognizes, and fuses into one node."""
    is_last_axis = keras.tree.flatten(layer.axis) in ([-1], [len(inputs.shape) - 1])
    if layer.rms_scaling or not (is_last_axis and layer.scale and layer.center):
        return _original_layer_normalization(layer, inputs)
    centered = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
    variance = tf.reduce_mean(tf.pow(centered, 2.0), -1, keepdims=True)
    return centered / tf.sqrt(variance + layer.epsilon) * layer.gamma + layer.beta
