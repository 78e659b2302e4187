"""The output layers, loss and metrics of the built-in models, for every task."""

import keras
import numpy as np
from keras import layers

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.tasks import Multiclass, Task

SCORES_LAYER_NAME = "scores"
TARGET_SCALE_LAYER_NAME = "target_scale"


def build_output_layers(
    task: Task,
    kernel_initializer: str = "glorot_uniform",
    kernel_regularizer: keras.Regularizer | None = None,
) -> list[keras.Layer]:
    """Build a float32 `Dense` layer, and for regression a frozen one that rescales its outputs."""
    head = task.get_head_config()
    scores = layers.Dense(
        head.units,
        head.activation,
        kernel_initializer=kernel_initializer,
        kernel_regularizer=kernel_regularizer,
        dtype="float32",
        name=SCORES_LAYER_NAME,
    )
    if head.activation is not None:
        return [scores]
    scale = layers.Dense(
        head.units,
        kernel_initializer="identity",
        trainable=False,
        dtype="float32",
        name=TARGET_SCALE_LAYER_NAME,
    )
    return [scores, scale]


def adapt_target_scale(model: keras.Model, examples: Examples) -> None:
    """Set the last layer of a regression model, so that the rest learns standardized targets."""
    if examples.task.get_head_config().activation is None:
        targets = examples.targets.reshape(len(examples), -1)
        model.get_layer(TARGET_SCALE_LAYER_NAME).set_weights(
            [np.diag(targets.std(axis=0)), targets.mean(axis=0)]
        )


def get_keras_loss(task: Task, label_smoothing: float = 0.0) -> str | keras.Loss:
    """Return the task's loss. `compile` would read its config dict as one loss for each output."""
    loss = task.get_head_config(label_smoothing).loss
    return loss if isinstance(loss, str) else keras.losses.get(loss)


def get_keras_metrics(task: Task) -> list[str]:
    """Return the metrics that `compile` tracks in addition to the loss."""
    return ["accuracy"] if isinstance(task, Multiclass) else []
