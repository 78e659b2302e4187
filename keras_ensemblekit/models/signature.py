"""A model's signature: the inputs that it takes, and the type of its output."""

import hashlib
import json
from typing import Any

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.losses import LossFunction, LossProbe
from keras_ensemblekit.scoring.outputs import OutputType

DEFAULT_IMAGE_SIZE = 224
_PROBE_AXIS_LENGTH = 75  # For a dynamic axis. The smallest that every Keras application takes.
_NAME_KEYS = ("name", "keras_history", "input_layers", "output_layers")


def get_input_specs(model: keras.Model) -> Any:
    """Return new `Input`s like the model's, in their structure, or `None` if it is not built."""

    def copy_input(tensor: keras.KerasTensor) -> keras.KerasTensor:
        return keras.Input(tensor.shape[1:], dtype=tensor.dtype, name=tensor.name)

    if isinstance(model, keras.Sequential) and model.built and hasattr(model, "inputs"):
        return copy_input(model.inputs[0])
    if hasattr(model, "inputs"):
        specs = keras.tree.map_structure(copy_input, model.input)
        return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not shapes:
        return None
    return keras.tree.map_shape_structure(lambda shape: keras.Input(shape[1:]), shapes)


def is_builtin_graph(model: keras.Model) -> bool:
    """Return whether `model` is a Sequential or functional model, and not a subclass of one."""
    is_builtin = type(model) is keras.Sequential or type(model).__name__ == "Functional"
    return is_builtin and hasattr(model, "inputs")


def casts_inputs(model: keras.Model) -> bool:
    """Return whether `model` converts uint8 inputs to float32 itself, as its first operation."""
    return is_builtin_graph(model) and all(tensor.dtype == "float32" for tensor in model.inputs)


def count_output_units(model: keras.Model, name: str) -> int:
    """Return the width of the model's only output. `name` is the model's name in errors."""
    outputs = model.outputs if hasattr(model, "outputs") else model(get_input_specs(model))
    outputs = keras.tree.flatten(outputs)
    if len(outputs) != 1:
        raise InputError(f"{name} has {len(outputs)} outputs. It must have one.")
    shape = outputs[0].shape[1:]
    if None in shape:
        raise InputError(f"{name} must have an output of fixed size. Received the shape {shape}")
    return int(np.prod(shape))


def infer_image_size(model: keras.Model, shape: tuple[int | None, ...]) -> Size:
    """Return the size in the input `shape`, or if it is dynamic that of the first `Resizing`."""
    if shape[0] is not None and shape[1] is not None:
        return shape[0], shape[1]
    for layer in backend.flatten_layers(model):
        if isinstance(layer, keras.layers.Resizing):
            return layer.height, layer.width
    return DEFAULT_IMAGE_SIZE, DEFAULT_IMAGE_SIZE


def make_probe_batch(specs: Any, sample_count: int = 4, max_value: float = 1.0) -> Any:
    """Return a fixed batch for `specs`, with values from 0 to `max_value`."""
    rng = np.random.default_rng(0)

    def make_array(spec: keras.KerasTensor) -> np.ndarray:
        shape = (sample_count, *(length or _PROBE_AXIS_LENGTH for length in spec.shape[1:]))
        if keras.backend.is_float_dtype(spec.dtype):
            return rng.uniform(0, max_value, shape).astype("float32")
        return np.zeros(shape, spec.dtype)

    return keras.tree.map_structure(make_array, specs)


def make_wide_range_batch(specs: Any, sample_count: int = 4) -> Any:
    """Return `sample_count` fixed samples in each of the ranges 0..1, 0..255 and -255..0."""
    return keras.tree.map_structure(
        lambda small, large: np.concatenate([small, large, -large]),
        make_probe_batch(specs, sample_count),
        make_probe_batch(specs, sample_count, max_value=255),
    )


def infer_output_type(
    model: keras.Model, unit_count: int, loss: LossFunction | None
) -> OutputType | None:
    """Infer the type from the last activation, the loss and a probe batch, or return `None`."""
    activation = _get_last_activation(model)
    if activation == "softmax":
        return OutputType.SOFTMAX
    probe = None if loss is None else LossProbe(loss, unit_count)
    if probe and probe.is_distance:
        return OutputType.REGRESSION
    if activation == "sigmoid":
        return OutputType.SCORES if probe and probe.normalizes_over_classes else OutputType.SIGMOID
    if activation == "log_softmax":
        return OutputType.LOGITS
    if probe and probe.takes_logits:
        return OutputType.LOGITS if probe.normalizes_over_classes else OutputType.SIGMOID_LOGITS
    # Over so wide a range of inputs, a linear output is very unlikely to stay within 0..1.
    values = model(make_wide_range_batch(get_input_specs(model)), training=False)
    values = keras.ops.convert_to_numpy(keras.tree.flatten(values)[0]).astype("float32")
    if values.min() < 0 or values.max() > 1:
        return None
    if unit_count > 1 and np.allclose(values.sum(axis=-1), 1, atol=0.02):
        return OutputType.SOFTMAX
    return OutputType.SIGMOID if activation is None and np.ptp(values) > 0 else None


def compute_config_digest(config: Any) -> str:
    """Return a digest of `config` that ignores layer names, which Keras numbers automatically."""
    name_indices: dict[str, int] = {}

    def replace_names(item: Any, parent_key: str = "") -> Any:
        if isinstance(item, dict):
            return {
                key: replace_names(value, key)
                for key, value in item.items()
                if key != "shared_object_id"
            }
        if isinstance(item, list | tuple):
            return [replace_names(value, parent_key) for value in item]
        if isinstance(item, str) and parent_key in _NAME_KEYS:
            return name_indices.setdefault(item, len(name_indices))
        return item

    text = json.dumps(replace_names(config), default=lambda item: type(item).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def are_models_identical(first: keras.Model, second: keras.Model) -> bool:
    """Return whether two models have equal weights and, apart from names, equal configs."""
    if first is second:
        return True
    if len(first.weights) != len(second.weights):
        return False
    pairs = zip(first.weights, second.weights)
    if not all(np.array_equal(left.numpy(), right.numpy()) for left, right in pairs):
        return False
    return compute_config_digest(first.get_config()) == compute_config_digest(second.get_config())


def _get_last_activation(model: keras.Layer) -> str | None:
    layer = model
    while isinstance(layer, keras.Model):
        if not hasattr(layer, "inputs"):  # The `call` of a subclass could do anything.
            return None
        layer = backend.get_source_operation(layer.outputs[0])
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    return getattr(getattr(layer, "activation", None), "__name__", None)
