"""Train a whole backbone: fine-tune it from a linear probe, or train it from random weights."""

import math
from dataclasses import replace

import keras
import numpy as np
from keras import layers

from keras_ensemblekit import backend
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models.backbones.registry import build_backbone
from keras_ensemblekit.models.defaults import TrainingDefaults, compute_epoch_count
from keras_ensemblekit.models.embeddings import compute_embeddings, get_default_image_size
from keras_ensemblekit.models.heads.model import adapt_head
from keras_ensemblekit.models.output_layers import (
    build_output_layers,
    get_keras_loss,
    get_keras_metrics,
)
from keras_ensemblekit.optimizers import LayerwiseAdamW, is_kernel
from keras_ensemblekit.schedules import WarmupDecay
from keras_ensemblekit.tasks import Task

_STANDARDIZATION_LAYER_NAME = "standardise"  # This spelling is stored in model files.
_VARIANCE_FLOOR = 0.1  # A fraction of the embeddings' mean variance.

_FINE_TUNING_LEARNING_RATE = 1e-4
_FROM_SCRATCH_LEARNING_RATE = 1e-3
_FIRST_LAYER_RATE_FACTOR = 0.1  # Relative to the learning rate of the backbone's last layer.
_REFERENCE_KERNEL_RMS = 0.04  # A kernel of this root mean square has a rate factor of 1.
_WEIGHT_DECAY = 0.05
# From random weights, BatchNorm's moving averages span at most this fraction of the steps.
_BATCH_NORM_WINDOW_FRACTION = 0.05

_FINE_TUNING_EPOCHS = 5
_FROM_SCRATCH_EPOCHS = 15
_MIN_STEPS = 100
_BATCH_SIZE = 32
_AUGMENTATION = {"translation": 0.08, "zoom": 0.15}


def build_backbone_classifier(
    name: str,
    input_shape: tuple[int, ...],
    task: Task,
    total_steps: int,
    *,
    learning_rate: float | None,
    dropout: float,
    l2: float,
    pretrained: bool,
) -> keras.Model:
    """Build and compile a backbone with output layers. `Classifier` documents the arguments."""
    size = input_shape[0], input_shape[1]
    backbone = build_backbone(name, size, pretrained=pretrained, pooled=pretrained)
    _configure_batch_norms(backbone, pretrained, total_steps)
    # A frozen BatchNorm is the built-in layer that standardizes with assignable variables.
    standardization = layers.BatchNormalization(
        center=False,
        scale=False,
        trainable=False,
        dtype="float32",
        name=_STANDARDIZATION_LAYER_NAME,
    )
    regularizer = keras.regularizers.L2(l2) if l2 else None
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            backbone,
            *([standardization] if pretrained else []),
            layers.Dropout(dropout),
            # A random head would backpropagate noise into the pretrained weights.
            *build_output_layers(task, "zeros", regularizer),
        ]
    )
    if learning_rate is None:
        learning_rate = _FINE_TUNING_LEARNING_RATE if pretrained else _FROM_SCRATCH_LEARNING_RATE
        learning_rate *= math.sqrt(backend.count_replicas())
    optimizer = LayerwiseAdamW(
        _compute_rate_factors(model, backbone) if pretrained else None,
        learning_rate=WarmupDecay(learning_rate, total_steps),
        weight_decay=_WEIGHT_DECAY,
    )
    model.compile(optimizer, get_keras_loss(task), metrics=get_keras_metrics(task))
    return model


def adapt_pretrained_model(model: keras.Model, examples: Examples) -> None:
    """Fit the head as a linear probe, so that training starts at the frozen backbone's score."""
    embeddings = compute_embeddings(model.layers[0], examples.single_input)
    mean, variance = embeddings.mean(axis=0), embeddings.var(axis=0)
    variance += _VARIANCE_FLOOR * variance.mean()
    standardization = model.get_layer(_STANDARDIZATION_LAYER_NAME)
    standardization.set_weights([mean, variance])
    embeddings -= mean
    embeddings /= np.sqrt(variance + standardization.epsilon)
    adapt_head(model, replace(examples, inputs=LazyArray(embeddings)))


def get_training_defaults(name: str, sample_count: int, *, pretrained: bool) -> TrainingDefaults:
    """Return the default settings. A small dataset gets more epochs, to take enough steps."""
    epochs = _FINE_TUNING_EPOCHS if pretrained else _FROM_SCRATCH_EPOCHS
    epochs = max(epochs, compute_epoch_count(_MIN_STEPS, sample_count, _BATCH_SIZE))
    return TrainingDefaults(
        image_size=get_default_image_size(name),
        epochs=epochs,
        batch_size=_BATCH_SIZE,
        augmentation=dict(_AUGMENTATION),
    )


def _configure_batch_norms(backbone: keras.Model, pretrained: bool, total_steps: int) -> None:
    """Make the moving statistics, which inference uses, match the final weights."""
    for layer in backend.flatten_layers(backbone):
        if not isinstance(layer, layers.BatchNormalization):
            continue
        if pretrained:
            layer.trainable = False  # Keeps the statistics that the head was fitted with.
        else:
            window_steps = max(_BATCH_NORM_WINDOW_FRACTION * total_steps, 2)
            layer.momentum = min(layer.momentum, 1 - 1 / window_steps)


def _compute_rate_factors(model: keras.Model, backbone: keras.Model) -> list[float]:
    """Return each variable's learning rate factor. Early layers are general, and get low ones.

    Adam's step size does not depend on the magnitude of the weights, which differs a hundredfold
    between networks and layers. A kernel's factor is proportional to its magnitude, so that one
    default learning rate works for all.
    """
    variables = backbone.trainable_variables
    factors = np.geomspace(_FIRST_LAYER_RATE_FACTOR, 1, len(variables))
    for index, variable in enumerate(variables):
        if is_kernel(variable):
            factors[index] *= np.sqrt(np.mean(variable.numpy() ** 2)) / _REFERENCE_KERNEL_RMS
    head_factors = [1.0] * (len(model.trainable_variables) - len(variables))
    return [float(f"{factor:.2g}") for factor in factors] + head_factors
