"""Reduce Keras configs to the plain data that affects training."""

import inspect
import json
import re
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.signature import compute_config_digest

_USER_CODE_PATTERN = re.compile(r'"module": (?!"keras[."]|"keras_ensemblekit\.)|__lambda__')
_SERIALIZATION_KEYS = {"module", "registered_name", "shared_object_id", "compile_config"}
# The precision may follow the device, and the build shapes follow from the layers.
_IGNORED_LAYER_KEYS = {"dtype", "build_config", "build_input_shape"}
_CONNECTION_KEYS = {"input_layers", "output_layers"}
_IGNORED_OPTIMIZER_KEYS = {"name", "dtype", "trainable"}
_IGNORED_CALLBACK_ARGUMENTS = {"verbose", "filepath", "filename", "log_dir"}
_NAMESPACES = (
    keras.layers,
    keras.models,
    keras.initializers,
    keras.regularizers,
    keras.constraints,
    keras.optimizers,
    keras.optimizers.schedules,
    keras.callbacks,
)


def serialize_model(model: keras.Model) -> list[Any]:
    """Return the config of the layers, and that of `compile`."""
    try:
        return [keras.saving.serialize_keras_object(model), model.get_compile_config()]
    except (NotImplementedError, TypeError) as error:
        raise InputError(f"Each fold's model is saved, but this one cannot be: {error}") from error


def has_user_code(config: Any) -> bool:
    """Return whether `config` names a user-defined class or function, whose body it omits."""
    return bool(_USER_CODE_PATTERN.search(json.dumps(config, default=str)))


def to_plain_data(config: Any) -> Any:
    """Return `config` as JSON data, without what identifies files, modules and functions."""
    if isinstance(config, np.ndarray | np.generic):
        return config.tolist()
    if isinstance(config, list | tuple):
        return [to_plain_data(item) for item in config]
    if not isinstance(config, dict):
        return config if isinstance(config, str | int | float | None) else type(config).__name__
    if config.get("class_name") in ("__lambda__", "function") and has_user_code(config):
        return "function"
    return {
        str(key): to_plain_data(value)
        for key, value in config.items()
        if key not in _SERIALIZATION_KEYS
    }


def compute_layers_digest(model_config: list[Any]) -> str:
    """Return a digest of the architecture in `model_config`, from `serialize_model`.

    Arguments at their defaults are omitted, since a newer Keras adds such arguments.
    """
    return compute_config_digest(_normalize_layer_config(to_plain_data(model_config[0])))


def read_layers_digest(model_path: Path) -> str:
    """Return `compute_layers_digest` of a `.keras` file, without loading its model."""
    with zipfile.ZipFile(model_path) as archive:
        return compute_layers_digest([json.loads(archive.read("config.json"))])


def get_optimizer_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return the settings of a single optimizer, or those of each inner one by its index."""
    settings = {
        str(index): {
            "class": type(inner).__name__,
            **{
                key: value
                for key, value in to_plain_data(inner.get_config()).items()
                if key not in _IGNORED_OPTIMIZER_KEYS
            },
        }
        for index, inner in enumerate(backend.get_inner_optimizers(optimizer))
    }
    return settings["0"] if len(settings) == 1 else settings


def get_callback_settings(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Return the class name, and the scalar attributes that are named like an argument."""
    names = set(inspect.signature(type(callback)).parameters) - _IGNORED_CALLBACK_ARGUMENTS
    return {"class": type(callback).__name__} | {
        name: value
        for name, value in vars(callback).items()
        if name in names and isinstance(value, int | float | str | None)
    }


def is_default(class_name: str | None, argument: str, value: Any) -> bool:
    """Return whether `value` is the default of `argument`, or is off if no default is known."""
    defaults = _get_defaults(class_name) if class_name else {}
    if argument in defaults and defaults[argument] is not None:
        return bool(to_plain_data(defaults[argument]) == value)
    return is_off(value)


def is_off(value: Any) -> bool:
    """Return whether `value` is `None`, false, zero, empty, or a list of such values."""
    return all(map(is_off, value)) if isinstance(value, list) else not value


def _normalize_layer_config(config: Any, class_name: str | None = None) -> Any:
    """Sort the keys, and drop defaults. `class_name` is the class whose arguments `config` is."""
    if isinstance(config, list):
        return [_normalize_layer_config(item) for item in config]
    if not isinstance(config, dict):
        return config
    normalized = {}
    for key, value in sorted(_count_axes_from_end(config).items()):
        if key in _CONNECTION_KEYS:  # Their nesting differs between versions of Keras.
            value = keras.tree.flatten(value)
        value = _normalize_layer_config(
            value, config.get("class_name") if key == "config" else None
        )
        if key not in _IGNORED_LAYER_KEYS and not is_default(class_name, key, value):
            normalized[key] = value
    return normalized


def _count_axes_from_end(layer: dict[str, Any]) -> dict[str, Any]:
    """Make a built layer's `axis` negative. Some versions of Keras make it positive in `build`."""
    match layer:
        case {"config": {"axis": list(axes)}, "build_config": {"input_shape": list(shape)}}:
            axes = [axis - len(shape) if axis >= 0 else axis for axis in axes]
            return layer | {"config": layer["config"] | {"axis": axes}}
    return layer


@cache
def _get_defaults(class_name: str) -> dict[str, Any]:
    """Return the default arguments of the built-in class of that name, with its base classes'."""
    candidates = [getattr(namespace, class_name, None) for namespace in _NAMESPACES]
    candidates.append(keras.saving.get_registered_object(f"keras_ensemblekit>{class_name}"))
    builtin_class = next((item for item in candidates if isinstance(item, type)), object)
    return {
        name: parameter.default
        for base in reversed(builtin_class.__mro__)
        for name, parameter in inspect.signature(
            inspect.getattr_static(base, "__init__")
        ).parameters.items()
        if parameter.default is not parameter.empty
    }
