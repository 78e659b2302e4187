"""Backbones from the optional keras-hub package."""

from types import ModuleType

import keras
from keras import KerasTensor, layers

from keras_ensemblekit.models.backbones.spec import (
    BackboneSpec,
    BuildOptions,
    Network,
    Normalization,
)

_POOLING_BY_RANK = {3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}


def import_keras_hub() -> ModuleType | None:
    """Return the `keras_hub` module, or `None` if it is not installed."""
    try:
        import keras_hub
    except ImportError:
        return None
    return keras_hub


def create_preset_spec(keras_hub: ModuleType, name: str) -> BackboneSpec:
    """Return the spec of a preset, or of a hub model that keras-hub converts."""

    def build_network(images: KerasTensor, options: BuildOptions) -> Network:
        model = keras_hub.models.Backbone.from_preset(
            name, options.pretrained, image_shape=images.shape[1:]
        )
        # Without its keras-hub class, a network of built-in layers loads with Keras alone.
        outputs = keras.Model(model.input, model.output)(images)
        if pooling_class := _POOLING_BY_RANK.get(len(outputs.shape)):
            outputs = pooling_class()(outputs)
        return Network(embedding=outputs)

    rescaling = convert_hub_rescaling(keras_hub.layers.ImageConverter.from_preset(name))
    normalization = Normalization(scale=rescaling.scale, offset=rescaling.offset)
    return BackboneSpec(build=build_network, normalization=normalization)


def convert_hub_rescaling(converter: keras.Layer) -> layers.Rescaling:
    """Return the scale and offset of a keras-hub `ImageConverter` as a built-in layer."""
    scale, offset = converter.scale, converter.offset
    return layers.Rescaling(1.0 if scale is None else scale, 0.0 if offset is None else offset)
