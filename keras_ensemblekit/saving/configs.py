"""Transformations of a serialized Keras model, applied to each JSON object in its config."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import keras

type Config = dict[str, Any]
type ConfigTransform = Callable[[Config], Any]

HALF_PRECISION_POLICIES = ("float16", "bfloat16", "mixed_float16", "mixed_bfloat16")

# Layers of _KNOWN_PACKAGES that are the identity at inference.
_TRAINING_ONLY_LAYERS = re.compile(
    r"Random(?!Crop|Fourier)\w+|Augmentation|RandAugment|AugMix|MixUp|CutMix|Mosaic"
    r"|GridMask|ChannelShuffle|FourierMix|\w*Dropout(\dD)?|GaussianNoise"
)
_KNOWN_PACKAGES = ("keras", "keras_cv", "keras_ensemblekit")
_ZEROS_INITIALIZER = {"module": "keras.initializers", "class_name": "Zeros", "config": {}}


def transform_config(config: Any, *transforms: ConfigTransform) -> Any:
    """Return a copy of `config` with each transform applied to each object, innermost first."""
    for transform in transforms:
        config = json.loads(json.dumps(config), object_hook=transform)
    return config


def add_module_name(entry: Config) -> Config:
    """Add the module that defines the entry's class, which `.h5` files and Keras 2 omit."""
    class_name, settings = entry.get("class_name", "__"), entry.get("config")
    if "module" in entry or class_name.startswith("__") or not isinstance(settings, dict):
        return entry  # Plain data, or a special entry such as a tensor or a slice.
    module = _find_unexported_modules().get(class_name)
    if class_name in ("Functional", "Sequential"):
        entry = {"build_config": {"input_shape": _get_input_shape(entry)}, **entry}
    elif "trainable" in settings or class_name in ("InputLayer", "Lambda"):
        module = "keras.layers" if hasattr(keras.layers, class_name) else None
    return {**entry, "module": module, "registered_name": class_name}


def remove_training_behavior(entry: Config) -> Config:
    """Remove augmentation, dropout, `training=True` arguments and compile settings."""
    package, settings = str(entry.get("module")).split(".")[0], entry.get("config")
    if isinstance(entry.get("kwargs"), dict) and entry["kwargs"].get("training"):
        return {**entry, "kwargs": {**entry["kwargs"], "training": False}}
    entry = {key: value for key, value in entry.items() if key != "compile_config"}
    if package not in _KNOWN_PACKAGES or not isinstance(settings, dict):
        return entry
    if entry["module"] == "keras.initializers" and "seed" in settings:
        # On JAX, sampling initial weights that the file then replaces is most of the load time.
        return _ZEROS_INITIALIZER
    if "trainable" in settings and _TRAINING_ONLY_LAYERS.fullmatch(entry["class_name"]):
        return _replace_with_identity(entry)
    return entry


def replace_half_precision(entry: Config) -> Config:
    """Replace each 16-bit dtype or dtype policy with float32."""
    return {
        key: "float32" if value in HALF_PRECISION_POLICIES else value
        for key, value in entry.items()
    }


def _replace_with_identity(layer: Config) -> Config:
    settings = {"name": layer["config"]["name"], "dtype": layer["config"].get("dtype")}
    identity = {"module": "keras.layers", "class_name": "Identity", "registered_name": None}
    layer = {**layer, **identity, "config": settings}
    if "inbound_nodes" in layer:
        layer["inbound_nodes"] = [{**node, "kwargs": {}} for node in layer["inbound_nodes"]]
    return layer


def _get_input_shape(model: Config) -> list[int | None] | None:
    first_layer = model["config"]["layers"][0]["config"]
    return first_layer.get("batch_shape") or model["config"].get("build_input_shape")


@cache
def _find_unexported_modules() -> dict[str, str]:
    """Map Keras's model and operation classes to their modules. Few of them are exported."""
    modules = {}
    pending_classes = [keras.Operation]
    while pending_classes:
        cls = pending_classes.pop()
        pending_classes += cls.__subclasses__()
        is_layer = issubclass(cls, keras.Layer) and not issubclass(cls, keras.Model)
        if cls.__module__.startswith("keras.") and not is_layer:
            modules[cls.__name__] = cls.__module__
    return modules
