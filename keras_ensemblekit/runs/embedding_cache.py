"""Cache a frozen backbone's embeddings in the run directory, so that each is computed once."""

import hashlib
import shutil
import uuid
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from keras_ensemblekit.data.examples import Inputs, flatten_inputs
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.locks import create_lock
from keras_ensemblekit.runs.run import report_damage
from keras_ensemblekit.utils.files import atomic_write

_SAMPLES_PER_FILE = 10_000  # Bounds the memory, and the work that an interruption can lose.


def get_embeddings(
    inputs: Inputs,
    cache_directory: Path,
    backbone_key: str,
    compute: Callable[[np.ndarray], np.ndarray],
) -> LazyArray:
    """Return the embedding of each sample, and compute only those that are not cached.

    Args:
        inputs: The backbone's inputs.
        cache_directory: The run directory.
        backbone_key: A digest of the backbone's layers and of the bytes of its weights.
        compute: Takes sample indices, and returns the embeddings of those samples.
    """
    directory = cache_directory / layout.EMBEDDINGS / backbone_key
    keys = _compute_sample_keys(inputs)
    with create_lock(cache_directory, "embeddings"):
        for temporary_path in directory.glob(".*"):  # From a process that was killed.
            temporary_path.unlink()
        shards = _read_shards(directory)
        missing_indices = _find_missing_indices(keys, shards)
        for start in range(0, len(missing_indices), _SAMPLES_PER_FILE):
            indices = missing_indices[start : start + _SAMPLES_PER_FILE]
            shards.append(_read_shard(_write_shard(directory, keys[indices], compute(indices))))
    return _look_up_embeddings(keys, shards)


def read_embeddings(inputs: Inputs, cache_directory: Path, backbone_key: str) -> LazyArray | None:
    """Return the embedding of each sample if all are cached, and otherwise `None`."""
    keys = _compute_sample_keys(inputs)
    shards = _read_shards(cache_directory / layout.EMBEDDINGS / backbone_key)
    return None if len(_find_missing_indices(keys, shards)) else _look_up_embeddings(keys, shards)


def count_missing(inputs: Inputs, cache_directory: Path, backbone_key: str) -> int:
    """Return how many embeddings `get_embeddings` would have to compute."""
    shards = _read_shards(cache_directory / layout.EMBEDDINGS / backbone_key)
    return len(_find_missing_indices(_compute_sample_keys(inputs), shards))


def remove_other_backbones(cache_directory: Path, backbone_keys: Collection[str]) -> None:
    """Remove the embeddings of every backbone whose key is not in `backbone_keys`."""
    for directory in (cache_directory / layout.EMBEDDINGS).glob("*"):
        if directory.name not in backbone_keys:
            shutil.rmtree(directory, ignore_errors=True)


def _compute_sample_keys(inputs: Inputs) -> np.ndarray:
    """Hash the values that the backbone receives, so that a renamed file keeps its key."""
    arrays = flatten_inputs(inputs)
    hashes = [hashlib.sha256() for _ in range(len(arrays[0]))]
    for array in arrays:
        samples = (sample for chunk in array.iter_chunks() for sample in chunk)
        for sample_hash, sample in zip(hashes, samples):
            sample_hash.update(repr(sample.shape).encode() + sample.tobytes())
    return np.array([int.from_bytes(sample_hash.digest()[:8]) for sample_hash in hashes], "<u8")


def _look_up_embeddings(keys: np.ndarray, shards: list[np.ndarray]) -> LazyArray:
    stored_keys = _join_keys(shards)
    order = np.argsort(stored_keys)
    stored_indices = order[np.searchsorted(stored_keys, keys, sorter=order)]
    return LazyArray(*(shard["embedding"] for shard in shards), indices=stored_indices)


def _find_missing_indices(keys: np.ndarray, shards: list[np.ndarray]) -> np.ndarray:
    unique_indices = np.sort(np.unique(keys, return_index=True)[1])
    return unique_indices[~np.isin(keys[unique_indices], _join_keys(shards))]


def _join_keys(shards: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, "<u8"), *(shard["key"] for shard in shards)])


def _write_shard(directory: Path, keys: np.ndarray, embeddings: np.ndarray) -> Path:
    shard = np.empty(len(keys), [("key", "<u8"), ("embedding", "<f4", embeddings.shape[1:])])
    shard["key"], shard["embedding"] = keys, embeddings
    path = directory / f"{uuid.uuid4().hex}.npy"
    with atomic_write(path) as temporary_path:
        np.save(temporary_path, shard)
    return path


def _read_shards(directory: Path) -> list[np.ndarray]:
    return [_read_shard(path) for path in sorted(directory.glob("[!.]*.npy"))]


def _read_shard(path: Path) -> np.ndarray:
    with report_damage(path):
        return np.load(path, mmap_mode="r")
