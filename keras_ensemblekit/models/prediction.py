"""Run a model on any number of samples, on any number of devices."""

import math
import timeit
from typing import Any

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.utils.progress import show_progress

_BATCH_SIZE = 32
_SMALL_BATCH_SIZE = 16
_EAGER_BATCH_SIZE = 256
_TIMED_SAMPLE_COUNT = 16


def take_samples(x: Any, sample_indices: np.ndarray) -> Any:
    """Index an array, or each array in a dict or list."""
    return keras.tree.map_structure(lambda array: array[sample_indices], x)


def count_samples(x: Any) -> int:
    return len(keras.tree.flatten(x)[0])


def round_up_to_replica_multiple(sample_count: int) -> int:
    """Return the smallest count from `sample_count` that the devices can split evenly."""
    replica_count = backend.count_replicas()
    return math.ceil(sample_count / replica_count) * replica_count


def predict_samples(
    model: keras.Model,
    x: Any,
    sample_indices: np.ndarray | None = None,
    batch_size: int | None = None,
    title: str | None = None,
) -> Any:
    """Return the model's float32 outputs, computed by its compiled function.

    Args:
        model: Any model.
        x: Arrays, or any objects that can be indexed with an array of sample indices.
        sample_indices: The samples to predict, in order. By default all.
        batch_size: By default, a size that suits the backend.
        title: The text of a progress bar. `None` shows none.
    """
    if sample_indices is None:
        sample_indices = np.arange(count_samples(x))
    if batch_size is None:
        batch_size = _SMALL_BATCH_SIZE if backend.prefers_small_batches() else _BATCH_SIZE
    count = len(sample_indices)
    size = round_up_to_replica_multiple(min(batch_size, count))
    # The last batch is filled with the first samples, so that only one shape is compiled.
    batches = np.resize(sample_indices, (math.ceil(count / size), size))
    with show_progress(title or "", len(batches), title is not None) as advance:

        def get_batch(index: int) -> tuple[Any]:
            advance()
            return (take_samples(x, batches[index]),)

        outputs = model.predict(backend.create_dataset(get_batch, len(batches)), verbose=0)
    return keras.tree.map_structure(lambda array: np.asarray(array[:count], "float32"), outputs)


def predict_eagerly(model: keras.Model, x: Any, sample_indices: np.ndarray) -> np.ndarray:
    """Return the model's only output as float32, without compiling. For little work only."""
    outputs = []
    for indices in np.array_split(
        sample_indices, math.ceil(len(sample_indices) / _EAGER_BATCH_SIZE)
    ):
        padded_indices = np.resize(indices, round_up_to_replica_multiple(len(indices)))
        batch = keras.tree.map_structure(
            keras.ops.convert_to_tensor, take_samples(x, padded_indices)
        )
        [output] = keras.tree.flatten(model(batch, training=False))
        outputs.append(keras.ops.convert_to_numpy(output)[: len(indices)])
    return np.concatenate(outputs).astype("float32")


def measure_sample_seconds(model: keras.Model, x: Any) -> float:
    """Return the time that `model` takes for one more sample of `x` in a batch."""

    def time_batch(sample_count: int) -> float:
        indices = np.arange(sample_count) % count_samples(x)
        return timeit.timeit(lambda: predict_eagerly(model, x, indices), number=1)

    time_batch(1)  # The first call initializes the kernels.
    # An eager call has a fixed cost for each layer, which a compiled function does not have.
    fixed_seconds = time_batch(1)
    batch_seconds = time_batch(_TIMED_SAMPLE_COUNT + 1)
    return max(batch_seconds - fixed_seconds, batch_seconds / 4) / _TIMED_SAMPLE_COUNT
