"""Expose a network's embedding as a second output.

The embedding is the output of the backbone if that is a vector, and otherwise the input of the
last dense layer.
"""

import keras

from keras_ensemblekit.ensembles.network import Network
from keras_ensemblekit.models.output_layers import TARGET_SCALE_LAYER_NAME


def add_embedding_output(network: Network) -> keras.Model | None:
    """Build a replacement for `network.model` that shares its layers and also outputs embeddings.

    Returns:
        A model whose second output is the embedding, or `None` if the network has none: it is
        subclassed, or has no dense layer that takes a vector.
    """
    model = network.model
    if network.is_ensemble:
        return model if len(model.outputs) > 1 else None
    if not hasattr(network.backbone or model, "inputs"):
        return None
    spec = network.backbone.outputs[0] if network.backbone else model.inputs[0]
    inputs = keras.Input(spec.shape[1:], dtype=spec.dtype)
    if network.backbone and len(spec.shape) == 2:
        embedding = keras.layers.Identity(dtype=spec.dtype)(inputs)
        return keras.Model(inputs, [keras.tree.flatten(model(inputs))[0], embedding])

    dense_layers = [
        layer
        for layer in model.layers
        if isinstance(layer, keras.layers.Dense) and layer.name != TARGET_SCALE_LAYER_NAME
    ]
    if not dense_layers:
        return None
    if isinstance(model, keras.Sequential):
        # Keras rebuilds a Sequential's graph as layers are added, so `layer.input` is stale.
        outputs = inputs
        for layer in model.layers:
            if layer is dense_layers[-1]:
                embedding = outputs
            outputs = layer(outputs)
    else:
        inputs, outputs, embedding = model.input, model.outputs[0], dense_layers[-1].input
    return keras.Model(inputs, [outputs, embedding]) if len(embedding.shape) == 2 else None
