"""Start and stop worker processes. A worker's devices are set before it imports Keras."""

import itertools
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from keras_ensemblekit.utils.process import enable_gpu_memory_growth, import_keras
from keras_ensemblekit.utils.threads import get_usable_cores

_PARENT_LOCK_NAME = "parent"
_POLL_INTERVAL_SECONDS = 0.5
_DEVICE_DIRECTORY = Path("/dev")

_held_locks: list[FileLock] = []  # A lock is released when it is garbage collected.


class Resources(NamedTuple):
    """What a process may use. Workers with equal resources compete for them."""

    host: str
    cores: tuple[int, ...]
    gpus: tuple[str, ...]


@contextmanager
def supervise_workers() -> Iterator[Path]:
    """Yield the directory for `initialize_worker`. Workers exit with the block or this process."""
    # Windows cannot delete the locks that the workers hold until they have exited.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as lock_directory,
        FileLock(Path(lock_directory, _PARENT_LOCK_NAME)),
    ):
        yield Path(lock_directory)


def initialize_worker(
    lock_directory: Path, core_sets: list[list[int]], gpus: list[str], backend_name: str
) -> None:
    """Restrict this process to the first unclaimed cores and GPU, and import Keras."""
    threading.Thread(target=_exit_with_parent, args=[lock_directory], daemon=True).start()
    _restrict_process(_claim_worker_index(lock_directory), core_sets, gpus, backend_name)
    if not gpus:  # CUDA_VISIBLE_DEVICES does not hide Apple's GPU.
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"
        os.environ["JAX_PLATFORMS"] = "cpu"
    import_keras()


def configure_cluster_worker(worker_index: int, worker_count: int, backend_name: str) -> None:
    """Restrict a running worker to its part of the resources that `worker_count` workers share."""
    if "keras" in sys.modules:  # It has trained before, or it is a thread of the user's process.
        return
    resources = get_resources()
    core_sets = partition_cores(resources.cores, worker_count)
    _restrict_process(worker_index, core_sets, resources.gpus, backend_name)
    enable_gpu_memory_growth()


def get_resources() -> Resources:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        gpus = [str(index) for index, _ in enumerate(_DEVICE_DIRECTORY.glob("nvidia[0-9]*"))]
    else:
        gpus = visible_devices.split(",")
    return Resources(socket.gethostname(), tuple(get_usable_cores()), tuple(gpus))


def partition_cores(cores: Sequence[int], worker_count: int) -> list[list[int]]:
    """Split `cores` into at most `worker_count` sets, none of them empty."""
    return [part.tolist() for part in np.array_split(cores, min(worker_count, len(cores)))]


def _claim_worker_index(lock_directory: Path) -> int:
    """Return the lowest index that no living worker holds, and hold it until this process exits."""
    for index in itertools.count():
        lock = FileLock(lock_directory / str(index))
        with suppress(Timeout):
            lock.acquire(blocking=False)
            _held_locks.append(lock)
            break
    return index


def _restrict_process(
    worker_index: int, core_sets: list[list[int]], gpus: Sequence[str], backend_name: str
) -> None:
    os.environ["KERAS_BACKEND"] = backend_name
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[worker_index % len(gpus)] if gpus else ""
    if hasattr(os, "sched_setaffinity"):
        cores = core_sets[worker_index % len(core_sets)]
        for thread in threading.enumerate():  # Each has its own affinity, which new ones inherit.
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.native_id or 0, cores)


def _exit_with_parent(lock_directory: Path) -> None:
    """Wait for the parent's lock, which the system releases even after `kill -9`."""
    with suppress(OSError):  # The directory has been removed.
        FileLock(lock_directory / _PARENT_LOCK_NAME).acquire(poll_interval=_POLL_INTERVAL_SECONDS)
    os._exit(0)
