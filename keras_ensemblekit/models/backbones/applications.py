"""Backbones from `keras.applications`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import keras
import numpy as np
from keras import KerasTensor

from keras_ensemblekit.models.backbones.spec import (
    BackboneSpec,
    BuildOptions,
    Network,
    Normalization,
)


@dataclass(frozen=True)
class Application:
    """A network of `keras.applications`, and its family's `preprocess_input`."""

    name: str
    constructor: Callable[..., keras.Model]
    preprocess: Callable[[np.ndarray], np.ndarray]


def list_applications() -> dict[str, Application]:
    """Return the networks of `keras.applications`, by lowercase name."""
    exports = vars(keras.applications)
    modules = [value for value in exports.values() if isinstance(value, ModuleType)]
    # A family's public module has `preprocess_input`, but not always the constructors.
    preprocess_by_module = {
        module.preprocess_input.__module__: module.preprocess_input for module in modules
    }
    return {
        name.lower(): Application(name, constructor, preprocess_by_module[constructor.__module__])
        for name, constructor in exports.items()
        if name[0].isupper()
    }


def create_application_spec(application: Application) -> BackboneSpec:
    """Return the spec of a network whose constructor downloads its ImageNet weights."""

    def build_network(images: KerasTensor, options: BuildOptions) -> Network:
        model = application.constructor(
            include_top=False,
            weights="imagenet" if options.pretrained else None,
            input_shape=images.shape[1:],
            pooling="avg",
        )
        return Network(embedding=model(images))

    return BackboneSpec(
        build=build_network, normalization=_measure_normalization(application.preprocess)
    )


def _measure_normalization(preprocess: Callable[[np.ndarray], np.ndarray]) -> Normalization:
    # Each `preprocess_input` is a scale and an offset per channel, after at most a swap to BGR.
    black_and_primaries = np.vstack([np.zeros(3), 255 * np.eye(3)]).astype("float32")
    offset, *primaries = preprocess(black_and_primaries.reshape(1, 1, 4, 3))[0, 0]
    matrix = (np.array(primaries) - offset) / 255
    is_bgr = not matrix[0, 0]
    scale = (matrix[::-1] if is_bgr else matrix).diagonal()
    return Normalization(scale=scale, offset=offset, is_bgr=is_bgr)
