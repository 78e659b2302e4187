"""Small Keras models that several test modules share."""

import keras
from keras import layers

to_numpy = keras.ops.convert_to_numpy


def tiny_model(num_classes, input_shape):
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 64, -2),
            layers.GlobalAveragePooling2D(),
            layers.Dense(num_classes, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.2), "sparse_categorical_crossentropy", None, ["accuracy"])
    return model


def make_dense_model_fn(units, activation, loss, learning_rate=0.1):
    def model_fn(input_shape):
        model = keras.Sequential(
            [keras.Input(input_shape), layers.Flatten(), layers.Dense(units, activation)]
        )
        model.compile(keras.optimizers.Adam(learning_rate), loss)
        return model

    return model_fn


def make_stateful_model(num_classes, input_shape, total_steps):
    """A model with every kind of state: BatchNorm, dropout, optimizer slots and a schedule."""
    from keras_ensemblekit import WarmupDecay

    body = [layers.Flatten(), layers.Dense(8), layers.BatchNormalization(momentum=0.5)]
    head = [layers.Dropout(0.3), layers.Dense(num_classes, "softmax")]
    model = keras.Sequential([keras.Input(input_shape), *body, *head])
    model.compile(
        keras.optimizers.Adam(WarmupDecay(0.05, total_steps)), "sparse_categorical_crossentropy"
    )
    return model


def make_constant_model(values, activation=None, shape=(4,), **options):
    """Return a model whose pre-activation output is `values` for every input."""
    bias = keras.initializers.Constant(list(values))
    dense = layers.Dense(len(values), activation, kernel_initializer="zeros", bias_initializer=bias)
    return keras.Sequential([keras.Input(shape), layers.Flatten(), dense], **options)


def make_image_model(shape=(8, 8, 3), classes=3, first=(), activation="softmax"):
    body = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(classes, activation)]
    return keras.Sequential([keras.Input(shape), *first, *body])
