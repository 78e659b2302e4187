"""Checks of a model file that run before Keras reads it. This module does not import Keras."""

import zipfile
from pathlib import Path

import h5py

from keras_ensemblekit.errors import InputError

CONFIG_FILE_NAME = "config.json"
MAX_JSON_BYTES = 2**28

_LFS_POINTER_PREFIX = b"version https://git-lfs"
# Keras applies the same limit to archives that expand to more than _MIN_CHECKED_BYTES.
_MAX_EXPANSION_RATIO = 100
_MIN_CHECKED_BYTES = 2**26


def check_model_file(path: Path) -> None:
    """Reject a path that is neither a Keras archive nor an HDF5 file."""
    if not path.exists():
        problem = "does not exist."
    elif (path / "saved_model.pb").exists():
        problem = "is a SavedModel, which Keras 3 cannot edit. Save the model as .keras instead."
    elif path.is_dir():
        problem = "is a directory, but not a run directory."
    elif _has_prefix(path, _LFS_POINTER_PREFIX):
        problem = "is a Git LFS pointer, not the model itself. Fetch the model with: git lfs pull"
    elif path.suffix.lower() in (".onnx", ".tflite"):
        problem = "is an export, which Keras cannot load. Use the model that it was exported from."
    elif path.suffix.lower() not in (".keras", ".h5", ".hdf5"):
        problem = "is not a Keras model: expected a .keras or .h5 file, or a run directory."
    elif not (h5py.is_hdf5(path) or zipfile.is_zipfile(path)):
        problem = "is not a Keras model, or is truncated."
    else:
        return
    raise InputError(f"{path} {problem}")


def check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    """Reject a zip archive that contains no model, or that exceeds the size limits."""
    if CONFIG_FILE_NAME not in archive.namelist():
        raise InputError(f"{path} is a zip file, but not a Keras model. Extract it first.")
    for entry in archive.infolist():
        if entry.filename.endswith(".json"):
            check_json_size(path, entry.filename, entry.file_size)
    _check_expansion(path, sum(entry.file_size for entry in archive.infolist()))


def check_json_size(path: Path, entry_name: str, byte_count: int) -> None:
    """Reject a JSON entry of the model file `path` that is too large to parse."""
    if byte_count > MAX_JSON_BYTES:
        raise InputError(
            f"{entry_name} in {path} exceeds the limit of {MAX_JSON_BYTES >> 20} MiB. "
            f"Received: {byte_count:,} bytes"
        )


def check_hdf5(path: Path, hdf5_path: Path) -> None:
    """Reject an HDF5 file that refers to other files, or whose arrays exceed the size limit.

    HDF5 follows such references on access, for writing too. This check opens the file read-only
    and inspects each link without following it.

    Args:
        path: The model file, for messages.
        hdf5_path: `path` itself, or the weights file that was extracted from it.
    """
    with h5py.File(hdf5_path, "r") as file:
        links: dict[str, object] = {}
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            if not isinstance(link, h5py.HardLink):
                raise _create_reference_error(path, name, f"an HDF5 {type(link).__name__}")
        byte_count = 0
        for name in links:
            if isinstance(dataset := file[name], h5py.Dataset):
                if dataset.external or dataset.is_virtual:
                    raise _create_reference_error(path, name, "a dataset with external storage")
                byte_count += dataset.nbytes
    _check_expansion(path, byte_count)


def _create_reference_error(path: Path, name: str, description: str) -> InputError:
    return InputError(
        f"{path} is rejected because its weights can refer to other files, which Keras never "
        f"writes. Received: {name!r} is {description}"
    )


def _check_expansion(path: Path, expanded_byte_count: int) -> None:
    if expanded_byte_count > max(_MIN_CHECKED_BYTES, _MAX_EXPANSION_RATIO * path.stat().st_size):
        raise InputError(
            f"{path} expands to over {_MAX_EXPANSION_RATIO} times its size, which no model does. "
            f"Received: {expanded_byte_count:,} bytes"
        )


def _has_prefix(path: Path, prefix: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix
