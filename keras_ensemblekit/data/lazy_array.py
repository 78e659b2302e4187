"""Arrays that may exceed memory: their allocation, and views that select samples without a copy."""

import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from keras_ensemblekit.errors import InputError

MEMORY_BUDGET = 2 * 1024**3
_VALUES_PER_CHUNK = 2**24


def allocate_pixels(shape: tuple[int, ...]) -> np.ndarray:
    """Return a zeroed uint8 array, which is in memory up to `MEMORY_BUDGET` bytes."""
    return allocate_array(shape, "uint8", MEMORY_BUDGET)


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, memory_budget: int) -> np.ndarray:
    """Return a zeroed array. Above `memory_budget` bytes, it maps an unnamed temporary file."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= memory_budget:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        _reserve_disk_space(file, byte_count)
        return np.memmap(file, dtype, "r+", shape=shape)


def _reserve_disk_space(file: IO[bytes], byte_count: int) -> None:
    """Allocate the file's blocks now, because a full disk under a memory map kills the process."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, byte_count)
        except OSError as error:
            raise InputError(
                f"The decoded images need {byte_count / 1e9:.1f} GB in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a larger disk, or use a smaller image size."
            ) from error


class LazyArray:
    """A view of selected samples of one or more arrays, which reads like one array.

    `ImageSet.pixels` returns this type, because the pixels may exceed memory. Index it with a
    slice or with sample indices to get a NumPy array.

    Args:
        *arrays: Arrays that are treated as concatenated along their first axis.
        indices: The selected samples of that concatenation. Default: all, in order.

    Example:
        >>> LazyArray(np.array([1, 2]), np.array([3]), indices=np.array([2, 0]))[:].tolist()
        [3, 1]
    """

    def __init__(self, *arrays: np.ndarray, indices: np.ndarray | None = None) -> None:
        self.arrays = arrays
        self._offsets = np.cumsum([0, *map(len, arrays)])
        self._indices = np.arange(self._offsets[-1]) if indices is None else indices
        self.shape = (len(self._indices), *arrays[0].shape[1:])
        self.dtype = np.result_type(*arrays)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, sample_indices: np.ndarray | slice) -> np.ndarray:
        indices = self._indices[sample_indices]
        if len(self.arrays) == 1:
            return np.asarray(self.arrays[0][indices])
        samples = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for offset, array in zip(self._offsets, self.arrays):
            is_in_array = (offset <= indices) & (indices < offset + len(array))
            samples[is_in_array] = array[indices[is_in_array] - offset]
        return samples

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __add__(self, other: "LazyArray") -> "LazyArray":
        indices = np.concatenate([self._indices, other._indices + self._offsets[-1]])
        return LazyArray(*self.arrays, *other.arrays, indices=indices)

    def select_samples(self, sample_indices: np.ndarray) -> "LazyArray":
        """Select samples without copying them.

        Args:
            sample_indices: Indices, or a boolean mask.

        Returns:
            A view of those samples.
        """
        return LazyArray(*self.arrays, indices=self._indices[sample_indices])

    def iter_chunks(self) -> Iterator[np.ndarray]:
        """Read all samples in order, a few megabytes at a time.

        Yields:
            An array of consecutive samples.
        """
        chunk_size = max(1, _VALUES_PER_CHUNK // max(1, math.prod(self.shape[1:])))
        return (self[start : start + chunk_size] for start in range(0, len(self), chunk_size))

    def save(self, path: Path) -> None:
        """Write the samples as one array.

        Args:
            path: The `.npy` file to write.
        """
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(chunk.tobytes() for chunk in self.iter_chunks())


class FileBackedArray(LazyArray):
    """A memory-mapped `.npy` file. It pickles as its path, so processes share the same pages."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        super().__init__(np.load(path, mmap_mode="r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return FileBackedArray, (self.path,)
