"""Python code that Keras embeds in a config: lambdas, and pickled PyTorch modules.

Saving is not the inverse of loading: data that safe mode accepts can become a serialized lambda
in the next save. So a model that was saved from memory is loaded in safe mode too, and only the
code that is already part of that model is passed to Keras, as custom objects.
"""

import builtins
import copy
import dis
import json
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from uuid import uuid4

import keras
from keras import layers

from keras_ensemblekit import backend
from keras_ensemblekit.saving.bytecode import check_bytecode_version
from keras_ensemblekit.saving.configs import Config

_LAMBDA_CLASS_NAME = "__lambda__"


class UntrustedCodeError(ValueError):
    """A saved config contains code that is not part of the model that was saved."""


class TrustedCode:
    """The lambdas and PyTorch modules of a model in memory, which its saved config may use.

    Attributes:
        custom_objects: The objects that the entries from `replace_entry` refer to, by name.
    """

    def __init__(self, model: keras.Model) -> None:
        self.custom_objects: dict[str, Any] = {}
        self._lambda_keys = {json.dumps(_serialize_lambda(fn)) for fn in _find_lambdas(model)}
        self._torch_modules = {
            layer.get_config()["module"]: layer.module
            for layer in backend.flatten_layers(model)
            if isinstance(layer, layers.TorchModuleWrapper)
        }

    def replace_entry(self, entry: Config) -> Config:
        """Replace embedded code with a reference to a custom object, or reject it."""
        name = f"trusted_code_{uuid4().hex}"  # Unpredictable, so that no other entry can name it.
        reference = {"module": None, "registered_name": name}
        if entry.get("class_name") == _LAMBDA_CLASS_NAME:
            fields = _get_lambda_fields(entry)
            if json.dumps(fields) not in self._lambda_keys:
                raise UntrustedCodeError
            # The function is rebuilt as any later load rebuilds it, without its globals.
            self.custom_objects[name] = keras.saving.deserialize_keras_object(
                {"class_name": _LAMBDA_CLASS_NAME, "config": {"value": fields}}, safe_mode=False
            )
            return {**reference, "class_name": "function", "config": name}
        if entry.get("class_name") == "TorchModuleWrapper":
            if (module := self._torch_modules.get(entry["config"]["module"])) is None:
                raise UntrustedCodeError
            self.custom_objects[name] = _TorchModuleLoader(module)
            return {**entry, **reference}
        return entry


@dataclass(frozen=True)
class _TorchModuleLoader:
    """Deserializes a `TorchModuleWrapper` from a module in memory instead of its pickle."""

    module: Any

    def from_config(self, config: Config) -> keras.Layer:
        return layers.TorchModuleWrapper(**{**config, "module": copy.deepcopy(self.module)})


def check_lambda_version(entry: Config) -> Config:
    """Return `entry`, after rejecting it if it is a lambda from another Python version."""
    if entry.get("class_name") == _LAMBDA_CLASS_NAME:
        check_bytecode_version(_get_lambda_fields(entry)[0])
    return entry


def check_function_reference(entry: Config) -> Config:
    """Return `entry`, after rejecting it if it passes off a Keras class as a function.

    A `Lambda` layer would call the constructor, which skips the safe mode checks in `from_config`.
    Keras rejects this itself only from version 3.16.
    """
    is_keras_symbol = str(entry.get("module")).startswith("keras")
    name = str(entry.get("config")).rpartition(".")[2].lstrip("_")
    if entry.get("class_name") == "function" and is_keras_symbol and name[:1].isupper():
        raise ValueError(f"a function entry must name a function. Received: the class {name}")
    return entry


def check_lambda_globals(model: keras.Model) -> None:
    """Raise the `NameError` that a loaded lambda would otherwise raise on the first batch."""
    for function in _find_lambdas(model):
        defined_names = {*function.__globals__, *dir(builtins)}
        for instruction in dis.get_instructions(function):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval not in defined_names:
                raise NameError(f"name {instruction.argval!r} is not defined")


def _find_lambdas(model: keras.Model) -> Iterator[FunctionType]:
    for layer in backend.flatten_layers(model):
        arguments = layer.arguments if isinstance(layer, layers.Lambda) else {}
        for value in (*vars(layer).values(), *arguments.values()):
            if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
                yield value


def _serialize_lambda(function: FunctionType) -> list[Any]:
    """Return the function's fields as they appear in a saved config."""
    layer_config = layers.Lambda(function, name="lambda").get_config()
    try:
        entry = keras.saving.serialize_keras_object(layer_config["function"])
    except TypeError:
        return []  # The closure is not serializable, so no saved config contains this function.
    return _get_lambda_fields(entry)


def _get_lambda_fields(entry: Config) -> list[Any]:
    """Return the code, defaults and closure, from either layout that Keras writes."""
    config = entry["config"]
    if "code" in config:
        return [config["code"], config["defaults"], config["closure"]]
    return list(config["value"])
