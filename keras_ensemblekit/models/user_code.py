"""Import the Python code that a user names on the command line."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

import keras

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.references import parse_reference


def import_objects(name: str) -> ModuleType:
    """Import a module or a `.py` file, and register its classes and functions with Keras."""
    path = Path(name).expanduser()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise InputError(f"{path} does not exist.")
    # Worker processes and the file's own imports also search `sys.path`.
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        module = import_module(path.stem if is_file else name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"Cannot import {name}: {error}.") from error
    if is_file and Path(module.__file__ or "").resolve() != path.resolve():
        raise InputError(f"{path} has the name of another module. Rename the file.")
    for attribute_name, value in vars(module).items():
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if is_definition and value.__module__ == module.__name__:
            keras.saving.get_custom_objects()[attribute_name] = value
    return module


def import_function(reference: str) -> Callable[..., keras.Model]:
    """Import the function that `reference` names, in the form `file.py:function`."""
    file, name = parse_reference(reference)
    function = getattr(import_objects(file), name, None)
    if not callable(function):
        raise InputError(f"{file} has no function {name!r}.")
    return function
