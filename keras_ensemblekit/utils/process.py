"""Initialization of the processes that this package starts: the command, and fold workers."""

import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from keras_ensemblekit.utils.import_errors import explain_backend_errors

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MALLOC_MEBIBYTES = {_M_MMAP_THRESHOLD: 256, _M_TRIM_THRESHOLD: 512, _M_TOP_PAD: 64}


def enable_gpu_memory_growth() -> None:
    """Stop the first process that uses a GPU from reserving the memory that workers need.

    A backend reads these variables once, when it creates its first tensor or lists its devices.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def import_keras() -> None:
    """Import Keras, without the lines that TensorFlow prints before it reads its log level."""
    _retain_freed_memory()
    enable_gpu_memory_growth()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with explain_backend_errors(), suppress_stderr(), _exclude_from_garbage_collection():
        import_module("keras")
        if find_spec("tensorflow"):  # If it is installed, Keras imports it later on any backend.
            import_module("tensorflow")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard what the block writes to standard error, including the output of native code."""
    original_descriptor = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


@contextmanager
def _exclude_from_garbage_collection() -> Iterator[None]:
    """Freeze a backend's million objects. Scanning them takes a second, and another at exit."""
    is_first_import = "keras" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first_import:
            gc.freeze()
        gc.enable()


def _retain_freed_memory() -> None:
    """Raise glibc's thresholds. Unmapping each step's buffers costs JAX a third of its CPU time."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, mebibytes in _MALLOC_MEBIBYTES.items():
            ctypes.CDLL(None).mallopt(parameter, mebibytes * 2**20)
