"""Convert arrays, tensors and datasets to inputs and to `Examples`."""

from dataclasses import replace
from typing import Any

import numpy as np

from keras_ensemblekit.data.duplicates import FINGERPRINT_DTYPE, compute_array_fingerprints
from keras_ensemblekit.data.examples import Examples, Inputs, find_image_input, flatten_inputs
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.models.datasets import is_array_sequence, is_dataset, read_dataset, to_numpy
from keras_ensemblekit.scoring.outputs import convert_to_targets
from keras_ensemblekit.tasks import (
    Multiclass,
    Ordinal,
    Task,
    get_task_class,
    infer_task_class,
)


def convert_to_examples(x: Any, y: Any, task: Task | str | None = None) -> Examples:
    """Return the examples in arrays or in a dataset.

    Args:
        x: An array, a dict or list of arrays, or a dataset of (inputs, targets).
        y: The labels, or `None` for a dataset.
        task: The task that the labels must fit, or its name. By default it is inferred.
    """
    class_names = None
    if is_dataset(x):
        check_argument(y is None, "y", "omitted, since a dataset has its own targets", type(y))
        class_names = getattr(x, "class_names", None)
        x, y = read_dataset(x)
    check_argument(y is not None, "y", "the targets of `x`", y)
    inputs = convert_to_inputs(x)
    labels = to_numpy(y)
    check_argument(labels.ndim and len(labels), "y", "an array with a target per sample", labels)
    for array in flatten_inputs(inputs):
        if len(array) != len(labels):
            raise InputError(f"`x` has {len(array)} samples, but `y` has {len(labels)}.")

    are_names = labels.dtype.kind in "OSU"
    if are_names:
        check_argument(labels.size == len(labels), "y", "one class name per sample", labels)
        labels = labels.ravel().astype(str)
        class_names = class_names or np.unique(labels).tolist()
    else:
        check_argument(np.isfinite(labels).all(), "y", "free of NaN and infinity", labels)
    if not isinstance(task, Task):
        task = _infer_task(labels, class_names, task)
    return Examples(
        inputs=inputs,
        targets=task.encode(labels.tolist()) if are_names else convert_to_targets(labels, task),
        ids=np.arange(len(labels)).astype(str),
        task=task,
        fingerprints=_compute_fingerprints(inputs),
        raw_labels=None if are_names else labels,
    )


def convert_pair_to_examples(name: str, data: Any, task: Task | None) -> Examples:
    """Return the examples in `data`, the argument called `name`: (x, y), or a dataset."""
    pair = (data, None) if is_dataset(data) else data
    check_argument(isinstance(pair, tuple | list) and len(pair) == 2, name, "(x, y)", type(data))
    return convert_to_examples(pair[0], pair[1], task)


def replace_task(examples: Examples, task: Task) -> Examples:
    """Return `examples` with their labels encoded for `task`."""
    return replace(examples, targets=convert_to_targets(examples.labels, task), task=task)


def convert_to_inputs(x: Any) -> Inputs:
    """Return `x` in the same structure, with a `LazyArray` for each array or tensor."""
    if isinstance(x, dict):
        return {key: convert_to_inputs(item) for key, item in x.items()}
    if is_array_sequence(x):
        return tuple(convert_to_inputs(item) for item in x)
    if isinstance(x, LazyArray):
        return x
    is_array = hasattr(x, "shape") or isinstance(x, list)
    check_argument(is_array, "x", "arrays, an ImageSet, a tf.data.Dataset or a PyDataset", type(x))
    return LazyArray(to_numpy(x))


def _infer_task(labels: np.ndarray, class_names: list[str] | None, task_name: str | None) -> Task:
    if class_names is not None:
        return get_task_class(task_name or Multiclass.name)(tuple(class_names))
    columns = labels.reshape(len(labels), -1).astype(float)
    task_class = (
        get_task_class(task_name) if task_name else infer_task_class(columns, are_encoded=True)
    )
    if columns.shape[1] == 1 and task_class in (Multiclass, Ordinal):  # Class indices.
        return task_class.from_class_count(max(int(columns.max()) + 1, 2))
    return task_class.from_class_count(columns.shape[1])


def _compute_fingerprints(inputs: Inputs) -> np.ndarray:
    """Return a fingerprint for each sample if one input holds images, or else an empty array."""
    images = find_image_input(inputs)
    if images is None:
        return np.zeros(0, FINGERPRINT_DTYPE)
    return np.concatenate([compute_array_fingerprints(chunk) for chunk in images.iter_chunks()])
