"""Load a model file, or copy a model, for inference.

Safe mode is off only where the caller of `load_model_file` turns it off for one file.
"""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.saving import configs, file_checks, keras_2
from keras_ensemblekit.saving.configs import Config, ConfigTransform, transform_config
from keras_ensemblekit.saving.embedded_code import (
    TrustedCode,
    check_function_reference,
    check_lambda_globals,
    check_lambda_version,
)
from keras_ensemblekit.saving.file_checks import CONFIG_FILE_NAME
from keras_ensemblekit.saving.load_errors import explain_load_error
from keras_ensemblekit.saving.metadata import ModelMetadata, read_metadata

# A name, a serialized loss, a list or dict of them, or `None`.
type LossConfig = str | list[Any] | Config | None

_WEIGHTS_FILE_NAME = "model.weights.h5"
_KERAS_METADATA_FILE_NAME = "metadata.json"
_FILE_TRANSFORMS = (
    configs.remove_training_behavior,
    check_function_reference,
    check_lambda_version,
)


def load_model_file(
    path: Path, safe_mode: bool = True
) -> tuple[keras.Model, LossConfig, ModelMetadata]:
    """Load a model that Keras 2 or Keras 3 saved, without augmentation, dropout or optimizer.

    Args:
        path: A `.keras` or `.h5` file. Its content determines the format, not its suffix.
        safe_mode: `False` lets the file run the code of its `Lambda` layers.

    Returns:
        The model, the config of the loss that it was compiled with, and this package's metadata.

    Raises:
        InputError: If the file cannot be loaded. The message names the cause.
    """
    file_checks.check_model_file(path)
    try:
        with tempfile.TemporaryDirectory() as directory:
            if h5py.is_hdf5(path):
                return *_load_hdf5(path, Path(directory), safe_mode), ModelMetadata()
            return *_load_archive(path, Path(directory), safe_mode), read_metadata(path)
    except InputError:
        raise
    except Exception as error:  # Keras raises many exception types for an invalid file.
        raise InputError(f"Cannot load {path}: {explain_load_error(error)}") from error


def reload_model(model: keras.Model, path: Path) -> keras.Model:
    """Load the `.keras` file that `model` was just saved to, in safe mode.

    The file may use the lambdas and custom classes of `model`, and no other code.

    Raises:
        InputError: If the file contains other code, or cannot be loaded.
    """
    with _create_round_trip_directory(model) as directory:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(directory)
        return _reload_directory(model, directory)[0]


def copy_for_inference(model: keras.Model) -> tuple[keras.Model, LossConfig]:
    """Return a copy of `model` without augmentation, dropout or optimizer, and its loss config.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5)])
        >>> [type(layer).__name__ for layer in copy_for_inference(model)[0].layers]
        ['Identity']
    """
    return _copy_model(model, configs.remove_training_behavior)


def convert_to_float32(model: keras.Model) -> keras.Model:
    """Return `model`, or a float32 copy if any of its layers computes in 16 bits."""
    policies = {layer.dtype_policy.name for layer in backend.flatten_layers(model)}
    if policies.isdisjoint(configs.HALF_PRECISION_POLICIES):
        return model
    return _copy_model(model, configs.replace_half_precision)[0]


def get_custom_classes(model: keras.Model) -> dict[str, type]:
    """Return the classes of the model's layers that are not part of Keras, by name."""
    classes = {type(layer) for layer in backend.flatten_layers(model)}
    return {cls.__name__: cls for cls in classes if cls.__module__.split(".")[0] != "keras"}


def _copy_model(model: keras.Model, transform: ConfigTransform) -> tuple[keras.Model, LossConfig]:
    if not model.built:
        raise InputError(f"Model {model.name!r} is not built. Give it an Input, or call it once.")
    with _create_round_trip_directory(model) as directory:
        model.save(directory, zipped=False)
        return _reload_directory(model, directory, transform)


@contextmanager
def _create_round_trip_directory(model: keras.Model) -> Iterator[Path]:
    """Yield a temporary directory, and explain a failure to save or load `model` in it."""
    try:
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory)
    except (TypeError, ValueError, LookupError, NameError, NotImplementedError) as error:
        raise InputError(
            f"Model {model.name!r} cannot be saved and loaded again: {explain_load_error(error)}"
        ) from error


def _reload_directory(
    model: keras.Model, directory: Path, *transforms: ConfigTransform
) -> tuple[keras.Model, LossConfig]:
    config = json.loads((directory / CONFIG_FILE_NAME).read_bytes())
    loss = _pop_loss(config)
    trusted_code = TrustedCode(model)
    config = transform_config(
        config, *transforms, check_function_reference, trusted_code.replace_entry
    )
    custom_objects = get_custom_classes(model) | trusted_code.custom_objects
    return _load_directory(directory, config, custom_objects, safe_mode=True), loss


def _load_archive(path: Path, directory: Path, safe_mode: bool) -> tuple[keras.Model, LossConfig]:
    # Keras accepts a modified config only from a directory. Extraction is a small part of a load.
    with zipfile.ZipFile(path) as archive:
        file_checks.check_archive(path, archive)
        assets = [name for name in archive.namelist() if name.startswith("assets/")]
        archive.extractall(
            directory, [CONFIG_FILE_NAME, _WEIGHTS_FILE_NAME, _KERAS_METADATA_FILE_NAME, *assets]
        )
    file_checks.check_hdf5(path, directory / _WEIGHTS_FILE_NAME)
    keras_metadata = json.loads((directory / _KERAS_METADATA_FILE_NAME).read_bytes())
    config = json.loads((directory / CONFIG_FILE_NAME).read_bytes())
    loss = _pop_loss(config)
    if _is_keras_2(keras_metadata["keras_version"]):
        config = transform_config(config, keras_2.translate_entry, configs.add_module_name)
        keras_2.rename_weights(directory / _WEIGHTS_FILE_NAME)
    config = transform_config(config, *_FILE_TRANSFORMS)
    return _load_directory(directory, config, {}, safe_mode=safe_mode), loss


def _load_directory(
    directory: Path, config: Config, custom_objects: dict[str, Any], *, safe_mode: bool
) -> keras.Model:
    (directory / CONFIG_FILE_NAME).write_text(json.dumps(config))
    model = keras.saving.load_model(directory, custom_objects, compile=False, safe_mode=safe_mode)
    check_lambda_globals(model)
    return model


def _load_hdf5(path: Path, directory: Path, safe_mode: bool) -> tuple[keras.Model, LossConfig]:
    file_checks.check_hdf5(path, path)
    with h5py.File(path, "r") as file:
        attributes = dict(file.attrs)
    if "model_config" not in attributes:
        raise InputError(
            f"{path} holds weights only. Load them into the model, then save that as .keras."
        )
    file_checks.check_json_size(path, "model_config", len(attributes["model_config"]))
    config = json.loads(attributes["model_config"])
    if _is_keras_2(attributes["keras_version"]):
        config = transform_config(config, keras_2.translate_entry)
    config = transform_config(config, configs.add_module_name, *_FILE_TRANSFORMS)
    model = keras.saving.deserialize_keras_object(config, safe_mode=safe_mode)
    check_lambda_globals(model)
    # Keras infers the format from the suffix, and Keras 2 wrote HDF5 under any suffix.
    weights_path = path if path.suffix == ".h5" else shutil.copyfile(path, directory / "model.h5")
    model.load_weights(weights_path.resolve())
    for layer in backend.flatten_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # Keras skips the layers of a nested model.
    return model, json.loads(attributes.get("training_config", "{}")).get("loss")


def _pop_loss(config: Config) -> LossConfig:
    """Remove the model's compile settings from `config`, and return their loss."""
    return (config.pop("compile_config", None) or {}).get("loss")


def _is_keras_2(version: str | bytes) -> bool:
    return version[:2] in ("2.", b"2.")
