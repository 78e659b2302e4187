"""The Keras model of a linear probe. `solver.py` computes its weights."""

import keras
from keras import layers

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.models.heads.quadratic import COMPONENT_COUNT
from keras_ensemblekit.models.heads.solver import solve_head, solve_quadratic_head
from keras_ensemblekit.models.output_layers import (
    SCORES_LAYER_NAME,
    adapt_target_scale,
    build_output_layers,
    get_keras_loss,
    get_keras_metrics,
)
from keras_ensemblekit.tasks import Task

_PROJECTION_LAYER_NAME = "principal_components"
# With fewer features, the head is a single dense layer.
_MIN_FEATURES_FOR_QUADRATIC = 1024


def build_head(feature_count: int, task: Task) -> keras.Model:
    """Return a non-trainable float32 head, whose weights are zero until `adapt_head` sets them."""
    inputs = keras.Input((feature_count,))
    is_quadratic = feature_count >= _MIN_FEATURES_FOR_QUADRATIC
    outputs = _append_quadratic_features(inputs) if is_quadratic else inputs
    for layer in build_output_layers(task, "zeros"):
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    model.trainable = False
    # Without trainable weights, there are no gradients to scale under float16.
    model.compile(
        "sgd", get_keras_loss(task), metrics=get_keras_metrics(task), auto_scale_loss=False
    )
    return model


def adapt_head(model: keras.Model, examples: Examples) -> None:
    """Fit the output layers of `model` to `examples`, whose inputs are embeddings."""
    adapt_target_scale(model, examples)
    if any(layer.name == _PROJECTION_LAYER_NAME for layer in model.layers):
        projection, linear_map = solve_quadratic_head(examples)
        model.get_layer(_PROJECTION_LAYER_NAME).set_weights(list(projection))
    else:
        linear_map = solve_head(examples)
    model.get_layer(SCORES_LAYER_NAME).set_weights(list(linear_map))


def _append_quadratic_features(embeddings: keras.KerasTensor) -> keras.KerasTensor:
    """Return the embeddings, followed by the expanded features of `quadratic.py`."""
    components = layers.Dense(
        COMPONENT_COUNT, kernel_initializer="zeros", dtype="float32", name=_PROJECTION_LAYER_NAME
    )(embeddings)
    vectors = layers.UnitNormalization(dtype="float32")(components)
    column = layers.Reshape((COMPONENT_COUNT, 1), dtype="float32")(vectors)
    row = layers.Reshape((1, COMPONENT_COUNT), dtype="float32")(vectors)
    products = layers.Flatten(dtype="float32")(layers.Multiply(dtype="float32")([column, row]))
    return layers.Concatenate(dtype="float32")([embeddings, vectors, products])
