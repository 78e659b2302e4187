"""The locks by which processes share a run directory.

They are kernel locks, so the operating system releases those of a killed process.
"""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from filelock import BaseFileLock, FileLock, Timeout

from keras_ensemblekit.runs import layout


def create_lock(directory: Path, name: str) -> BaseFileLock:
    """Return the lock `name` of the run in `directory`, without acquiring it."""
    (directory / layout.LOCKS).mkdir(parents=True, exist_ok=True)
    return _create_file_lock(directory / layout.LOCKS / f"{name}.lock")


def supports_locking(file: IO[bytes]) -> bool:
    """Return whether the file system of the open `file` implements kernel locks."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextmanager
def register_job(directory: Path) -> Iterator[None]:
    """Mark the run in `directory` as in use by this process. Hold the lock "run" to enter."""
    with create_lock(directory, f"job_{uuid.uuid4().hex}"):
        yield


def is_in_use(directory: Path) -> bool:
    """Return whether a job or one of its workers uses the run. Hold the lock "run" to ask."""
    lock_directory = directory / layout.LOCKS
    for path in [*lock_directory.glob("job_*"), *lock_directory.glob("fold_*")]:
        try:
            _create_file_lock(path).acquire(blocking=False).lock.release()
        except Timeout:
            return True
        if path.name.startswith("job_"):
            path.unlink(missing_ok=True)
    return False


def _create_file_lock(path: Path) -> BaseFileLock:
    # The fallback is a marker file, which would outlive a job that is killed on another host.
    return FileLock(path, fallback_to_soft=False)
