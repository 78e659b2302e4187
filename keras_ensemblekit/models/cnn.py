"""The small network that is trained from scratch.

The whitened input, the identity initialization and the Muon optimizer follow the ideas of Keller
Jordan's CIFAR-10 airbench (arXiv 2404.00498). Each speeds up convergence in a short run.
"""

import math

import keras
import numpy as np
from keras import layers

from keras_ensemblekit import backend
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.models.defaults import TrainingDefaults, compute_epoch_count
from keras_ensemblekit.models.output_layers import (
    SCORES_LAYER_NAME,
    adapt_target_scale,
    build_output_layers,
    get_keras_loss,
    get_keras_metrics,
)
from keras_ensemblekit.models.whitening import adapt_whitening, build_whitening_layers
from keras_ensemblekit.optimizers import ConvolutionMuon
from keras_ensemblekit.schedules import WarmupDecay
from keras_ensemblekit.tasks import Task

_MIN_SIZE_FOR_STRIDE = 48  # From this size on, the first layer halves the image.
_FINAL_SIZE = 4  # Pooling stops at about this size.
_MIN_BLOCKS = 3
_FIRST_FILTER_COUNT = 32
_MAX_FILTER_COUNT = 256
_BATCH_NORM_MOMENTUM = 0.8  # Low, so that the moving statistics converge in a short run.

_LEARNING_RATE = 6e-3
_KERNEL_LEARNING_RATE_RATIO = 20
_MOMENTUM = 0.6
_NEWTON_SCHULZ_STEPS = 3
_ADAM_EPSILON = 1e-15  # Keras's default would dominate the gradients of small regression targets.
_WARMUP_FRACTION = 0.05
_ACCELERATOR_STEPS_PER_EXECUTION = 8

_IMAGE_SIZE = 80
_EPOCHS = 10
_MIN_STEPS = 200
_MIN_BATCH_SIZE = 16
_MAX_BATCH_SIZE = 64
# No zoom: it blurs the fine detail that whitening amplifies and that is present at inference.
_AUGMENTATION = {"translation": 0.065}


def build_cnn(
    input_shape: tuple[int, ...],
    task: Task,
    total_steps: int,
    *,
    learning_rate: float | None = None,
    batch_norm: bool = True,
    dropout: float = 0.2,
    l2: float = 0.0,
) -> keras.Model:
    """Build and compile the network, for pixels in 0..255.

    Args:
        input_shape: `(height, width, channels)`. Larger images get a deeper network.
        task: What the network predicts.
        total_steps: The number of training steps over all epochs.
        learning_rate: The peak learning rate. Defaults to 6e-3 times the square root of the
            device count. Convolution kernels use twenty times this value.
        batch_norm: Whether each convolution is followed by BatchNorm.
        dropout: The dropout rate before the last layer.
        l2: The L2 penalty on the last layer's kernel. The other kernels have a fixed norm.

    Returns:
        The model. It can be trained directly, and is slightly more accurate after `adapt_cnn`.

    Example:
        >>> from keras_ensemblekit.tasks import Multiclass
        >>> build_cnn((28, 28, 1), Multiclass.from_class_count(10), total_steps=500).output_shape
        (None, 10)
    """
    penalty = keras.regularizers.L2(l2) if l2 else None
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            *_build_body(input_shape, batch_norm),
            layers.GlobalAveragePooling2D("channels_last"),
            layers.Dropout(dropout),
            *build_output_layers(task, kernel_regularizer=penalty),
        ]
    )
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D) and layer.trainable:
            _initialize_as_identity(layer)
    if learning_rate is None:
        learning_rate = _LEARNING_RATE * math.sqrt(backend.count_replicas())
    model.compile(
        _build_optimizer(learning_rate, total_steps),
        get_keras_loss(task),
        metrics=get_keras_metrics(task),
        steps_per_execution=_choose_steps_per_execution(),
    )
    return model


def adapt_cnn(model: keras.Model, examples: Examples) -> None:
    """Fit the whitening layer and the target scale to the training samples."""
    adapt_whitening(model, examples.single_input)
    adapt_target_scale(model, examples)


def get_training_defaults(sample_count: int) -> TrainingDefaults:
    """Return the default settings for `sample_count` training samples.

    A small dataset gets smaller batches and more epochs, so that it still takes enough steps.

    Example:
        >>> get_training_defaults(3000)["epochs"], get_training_defaults(50)["epochs"]
        (10, 50)
    """
    batch_size = _MAX_BATCH_SIZE
    while (
        batch_size > _MIN_BATCH_SIZE
        and compute_epoch_count(_MIN_STEPS, sample_count, batch_size) > _EPOCHS
    ):
        batch_size //= 2
    epochs = max(_EPOCHS, compute_epoch_count(_MIN_STEPS, sample_count, batch_size))
    return TrainingDefaults(
        image_size=_IMAGE_SIZE,
        epochs=epochs,
        batch_size=batch_size,
        augmentation=dict(_AUGMENTATION),
    )


def _build_body(input_shape: tuple[int, ...], batch_norm: bool) -> list[keras.Layer]:
    """Build blocks that double the filters and halve the image, and a last one that does not."""
    height, width, channels = input_shape
    image_size = min(height, width)
    stride = 2 if image_size >= _MIN_SIZE_FOR_STRIDE else 1
    pooling_count = round(math.log2(image_size / stride / _FINAL_SIZE))
    block_count = max(pooling_count, _MIN_BLOCKS)
    body = build_whitening_layers(channels, stride)
    for depth in range(block_count):
        filters = min(_FIRST_FILTER_COUNT * 2**depth, _MAX_FILTER_COUNT)
        body += _build_block(filters, batch_norm, has_pooling=depth >= block_count - pooling_count)
    return body + _build_block(filters, batch_norm, has_pooling=False)


def _build_block(filters: int, batch_norm: bool, has_pooling: bool) -> list[keras.Layer]:
    """Build one block. Pooling precedes BatchNorm, which then has a quarter of the work."""
    block = [
        layers.Conv2D(
            filters, 3, padding="same", data_format="channels_last", use_bias=not batch_norm
        )
    ]
    if has_pooling:
        block.append(layers.MaxPooling2D(padding="same", data_format="channels_last"))
    if batch_norm:
        block.append(layers.BatchNormalization(momentum=_BATCH_NORM_MOMENTUM, scale=False))
    return [*block, layers.ReLU()]


def _initialize_as_identity(convolution: keras.Layer) -> None:
    """Make the first filters the identity. The others stay random, with the same norm."""
    kernel = np.array(convolution.kernel.numpy())
    channels = np.arange(min(kernel.shape[2:]))
    kernel[..., channels] = 0
    kernel[1, 1, channels, channels] = 1
    convolution.kernel.assign(kernel / np.sqrt(np.square(kernel).sum(axis=(0, 1, 2))))


def _build_optimizer(learning_rate: float, total_steps: int) -> keras.Optimizer:
    """Build Muon for the convolutions, with its built-in Adam for the biases and the last layer."""
    warmup_steps = int(_WARMUP_FRACTION * total_steps)
    schedule = WarmupDecay(learning_rate, total_steps, warmup_steps=warmup_steps, decay="linear")
    return ConvolutionMuon(
        learning_rate=schedule,
        kernel_lr_ratio=_KERNEL_LEARNING_RATE_RATIO,
        momentum=_MOMENTUM,
        ns_steps=_NEWTON_SCHULZ_STEPS,
        epsilon=_ADAM_EPSILON,
        weight_decay=None,
        adam_weight_decay=None,
        exclude_layers=[SCORES_LAYER_NAME],
    )


def _choose_steps_per_execution() -> int:
    """Group steps on an accelerator, which would otherwise wait for Python between them."""
    if backend.get_accelerator() and backend.supports_multi_step_execution():
        return _ACCELERATOR_STEPS_PER_EXECUTION
    return 1
