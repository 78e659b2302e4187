"""Output path checks and atomic writes."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_ensemblekit.errors import InputError

type PathLike = str | os.PathLike[str]

_TEMPORARY_NAME = re.compile(r"\..*-[0-9a-f]{8}\.tmp(\.\w+)?")


def check_output_path(path: PathLike, overwrite: bool, datasets: Iterable[Path] = ()) -> Path:
    """Return `path` expanded, after checking that a file can be written there.

    Call it before any expensive work. `path` must not be inside one of `datasets`.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass the path of a file to write.")
    if path.exists() and not overwrite:
        raise InputError(
            f"{path} already exists. Choose another name, or pass `overwrite=True` to replace it."
        )
    check_outside_datasets(path, datasets)
    check_writable(path.parent)
    return path


def check_writable(directory: Path) -> None:
    """Check that files can be created in `directory`, which need not exist yet."""
    directory = directory.absolute()
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not ancestor.is_dir():
        raise InputError(f"Cannot write to {directory}: {ancestor} is not a directory.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {directory}: {ancestor} is read-only.")


def check_outside_datasets(path: Path, datasets: Iterable[Path]) -> None:
    """Check that the output `path` is not inside one of `datasets`."""
    for dataset in datasets:
        if path.resolve().is_relative_to(dataset.resolve()):
            raise InputError(
                f"{path} would be written into the data at {dataset}. Choose a path outside it."
            )


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` only if the block succeeds.

    The temporary path keeps the suffix, from which Keras and NumPy infer the format.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.stem}-{uuid.uuid4().hex[:8]}.tmp{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_temporary_file(path: Path) -> bool:
    """Return whether `atomic_write` named `path`. A killed process can leave such a file."""
    return _TEMPORARY_NAME.fullmatch(path.name) is not None


def check_format_version(path: Path, version: int, latest_version: int) -> None:
    """Reject the file at `path` if a later release wrote it."""
    if version > latest_version:
        raise InputError(
            f"{path} has format version {version}, but this keras-ensemblekit reads up to "
            f"version {latest_version}. Upgrade keras-ensemblekit."
        )
