"""Decode the image paths in a dict of inputs, such as `{"image": paths, "age": ages}`."""

from typing import Any

import keras
import numpy as np

from keras_ensemblekit.data.loading import is_image_source, load_unlabeled_images
from keras_ensemblekit.ensembles.inputs import KERAS_GRAYSCALE_WEIGHTS
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models import signature
from keras_ensemblekit.models.arrays import convert_to_examples
from keras_ensemblekit.training.estimators.base import ModelFn
from keras_ensemblekit.training.estimators.compatibility import resolve_image_shape, to_size
from keras_ensemblekit.training.estimators.model_factory import ModelFactory


def decode_image_inputs(
    x: Any, y: Any, task: str | None, model_fn: ModelFn, image_size: int | None
) -> Any:
    """Return `x` with each list of image paths replaced by pixels of the size that the model takes.

    The arguments are those of `KFoldTrainer.fit`. Anything but a dict is returned unchanged.
    """
    if not isinstance(x, dict):
        return x
    path_keys = [key for key, values in x.items() if is_image_source(values)]
    if not path_keys:
        return x
    default_shape = (*to_size(image_size or signature.DEFAULT_IMAGE_SIZE), 3)
    images = {key: load_unlabeled_images(x[key]) for key in path_keys}
    examples = convert_to_examples(x | {key: np.zeros(len(images[key])) for key in images}, y, task)
    model = ModelFactory(model_fn).build_for_inspection(
        num_classes=len(examples.task.class_names),
        input_shape=examples.input_shape | dict.fromkeys(path_keys, default_shape),
        task=examples.task,
    )
    decoded = dict(x)
    for key in path_keys:
        size, is_grayscale = resolve_image_shape(model, image_size, _find_input(model, key))
        pixels: Any = images[key].pixels(size)
        if is_grayscale:
            pixels = pixels[:] @ np.array(KERAS_GRAYSCALE_WEIGHTS, "float32")[:, None]
        elif not signature.is_builtin_graph(model):  # A subclass does not cast uint8 itself.
            pixels = pixels[:].astype("float32")
        decoded[key] = pixels
    return decoded


def _find_input(model: keras.Model, key: str) -> keras.KerasTensor | None:
    """Return the input that receives `x[key]`, or `None` if `model` is not built."""
    specs = signature.get_input_specs(model)
    if specs is None:
        return None
    if not isinstance(specs, dict):
        specs = {spec.name: spec for spec in keras.tree.flatten(specs)}
    if key not in specs:
        raise InputError(
            f"The keys of `x` must name the model's inputs, {list(specs)}. Received: {key!r}"
        )
    return specs[key]
