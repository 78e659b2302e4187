"""Read a `tf.data.Dataset` or a `keras.utils.PyDataset` into arrays."""

import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.errors import InputError, check_argument

# Limits for a dataset that does not report its length, and so may be infinite.
MAX_UNSIZED_SAMPLES = 200_000
MAX_UNSIZED_BYTES = 2**33
_READ_BATCH_SIZE = 256


def is_dataset(x: Any) -> bool:
    return is_tf_dataset(x) or isinstance(x, keras.utils.PyDataset)


def is_tf_dataset(x: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(x, tf.data.Dataset)


def ensure_batched(dataset: Any) -> Any:
    """Return a `tf.data` dataset of batches, whether `dataset` yields batches or samples."""
    specs = keras.tree.flatten(dataset.element_spec)
    first_axes = {spec.shape[0] if spec.shape.rank else 0 for spec in specs}
    is_batched = len(first_axes) == 1 and first_axes != {0}
    return dataset if is_batched else dataset.batch(_READ_BATCH_SIZE)


def iterate_batches(dataset: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield (inputs, targets) as NumPy arrays."""
    if is_tf_dataset(dataset):
        batches = ensure_batched(dataset).as_numpy_iterator()
    else:
        batches = (dataset[index] for index in range(dataset.num_batches))
    for batch in batches:
        is_pair = isinstance(batch, tuple | list) and len(batch) == 2
        check_argument(is_pair, "x", "a dataset of (inputs, targets)", dataset)
        inputs, targets = batch
        yield _map_arrays(inputs), _map_arrays(targets)


def read_dataset(dataset: Any) -> tuple[Any, np.ndarray]:
    """Return all inputs and targets. They are read in one pass, as a second may be reordered."""
    has_known_length = _check_finite(dataset)
    batches = []
    sample_count = 0
    byte_count = 0
    for batch in iterate_batches(dataset):
        batches.append(batch)
        arrays = keras.tree.flatten(batch)
        sample_count += max(len(arrays[0]), 1)
        byte_count += sum(array.nbytes for array in arrays)
        is_over_limit = sample_count > MAX_UNSIZED_SAMPLES or byte_count > MAX_UNSIZED_BYTES
        if is_over_limit and not has_known_length:
            raise InputError(
                f"The dataset does not end within {MAX_UNSIZED_SAMPLES:,} samples or "
                f"{MAX_UNSIZED_BYTES // 2**30} GiB, and does not report its length. Remove its "
                "`repeat()`, or state its length with `tf.data.experimental.assert_cardinality`."
            )
    check_argument(batches, "x", "a dataset with at least one sample", dataset)
    return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *batches)


def to_numpy(values: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(values) if keras.ops.is_tensor(values) else np.asarray(values)


def _map_arrays(values: Any) -> Any:
    """Convert each array of a dict, list or tuple. A list of scalars is one array."""
    if isinstance(values, dict):
        return {key: _map_arrays(item) for key, item in values.items()}
    if is_array_sequence(values):
        return tuple(map(_map_arrays, values))
    return to_numpy(values)


def is_array_sequence(values: Any) -> bool:
    """Return whether `values` is a list or tuple of several inputs, rather than of samples."""
    if not isinstance(values, list | tuple) or not values:
        return False
    return all(len(getattr(item, "shape", ())) for item in values)


def _check_finite(dataset: Any) -> bool:
    """Reject a dataset that is known to be infinite. Return whether its length is known."""
    if not is_tf_dataset(dataset):
        try:
            batch_count = dataset.num_batches
        except NotImplementedError:
            batch_count = None
        if batch_count is None:
            raise InputError("The dataset does not end. Define `__len__` on the PyDataset.")
        return True
    tf = sys.modules["tensorflow"]
    cardinality = int(dataset.cardinality())
    if cardinality == tf.data.INFINITE_CARDINALITY:
        raise InputError("The dataset does not end. Remove its `repeat()`, or add a `take()`.")
    return cardinality != tf.data.UNKNOWN_CARDINALITY
