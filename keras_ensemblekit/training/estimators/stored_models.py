"""Convert a fitted model to the form in which it is stored, and load it again."""

from pathlib import Path

import keras
import numpy as np

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models import signature
from keras_ensemblekit.training.estimators.base import Fold


def check_finite(model: keras.Model, outputs: np.ndarray, fold: Fold) -> None:
    """Raise `InputError` if the weights or the validation outputs hold NaN or infinity."""
    if not all(np.isfinite(values).all() for values in [outputs, *model.get_weights()]):
        raise InputError(
            f"{fold.title} diverged to NaN or infinity, and was discarded. "
            "Lower the learning rate, and check the data for NaN."
        )


def strip_optimizer(model: keras.Model) -> keras.Model:
    """Return a model of the same layers without the optimizer, which would triple the file."""
    if type(model) is keras.Sequential:
        return keras.Sequential([signature.get_input_specs(model), *model.layers], name=model.name)
    if signature.is_builtin_graph(model):
        return keras.Model(model.input, model.output, name=model.name)
    return model


def add_flip_averaging(model: keras.Model) -> keras.Model:
    """Return a model that averages the outputs for an image and for its horizontal flip."""
    images = signature.get_input_specs(model)
    outputs = [model(images), model(keras.ops.flip(images, axis=2))]
    return keras.Model(images, keras.layers.Average(dtype="float32")(outputs), name="flip_average")


def load_stored_model(path: Path) -> keras.Model:
    """Load a fold's model or a backbone that has no user-defined code, in safe mode."""
    return keras.saving.load_model(path, compile=False, safe_mode=True)
