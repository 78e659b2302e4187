"""Reject a dataset that augments or mixes its samples.

The trainer reads a dataset once, and then assigns its samples to folds. Each image would keep one
random version forever, and a mixed sample would carry its partner's label into another fold.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.data.examples import Examples, flatten_inputs
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.datasets import (
    ensure_batched,
    is_dataset,
    is_tf_dataset,
    iterate_batches,
)

_REREAD_BATCH_COUNT = 8


def check_not_augmented(dataset: Any, examples: Examples) -> None:
    """Raise `InputError` if `dataset`, from which `examples` were read, is random or mixed."""
    if not is_dataset(dataset):
        return
    if _has_mixed_labels(examples.labels):
        evidence = "its labels are blends of two classes (if that is intended, pass arrays)"
    elif _yields_new_samples(dataset, examples):
        evidence = "a second pass yields other samples (for a random subset, add `.cache()`)"
    else:
        return
    raise InputError(
        f"The dataset seems to augment or mix its samples: {evidence}. It is read only once, and "
        "mixed samples would leak between folds. Pass the plain dataset, and give the random step "
        "as `augmentation`, which is applied to each training batch within its fold."
    )


def _yields_new_samples(dataset: Any, examples: Examples) -> bool:
    known_hashes = {
        sample_hash
        for array in flatten_inputs(examples.inputs)
        for chunk in array.iter_chunks()
        for sample_hash in _hash_samples(chunk)
    }
    if is_tf_dataset(dataset):
        dataset = ensure_batched(dataset)
        # A shuffled dataset that drops its last, partial batch omits other samples each time.
        dropped_count = (keras.tree.flatten(dataset.element_spec)[0].shape[0] or 1) - 1
        # Under a global seed, every new iterator repeats the same random numbers.
        batches = iterate_batches(dataset.take(_REREAD_BATCH_COUNT).repeat(2))
    else:
        dropped_count = 0
        batches = itertools.islice(iterate_batches(dataset), _REREAD_BATCH_COUNT)
    hashes = {
        sample_hash
        for inputs, _ in batches
        for array in keras.tree.flatten(inputs)
        for sample_hash in _hash_samples(array)
    }
    return len(hashes - known_hashes) > dropped_count * len(flatten_inputs(examples.inputs))


def _hash_samples(samples: np.ndarray) -> Iterator[int]:
    is_text = samples.dtype.kind in "OSU"
    return (hash(repr(sample) if is_text else sample.tobytes()) for sample in samples)


def _has_mixed_labels(labels: np.ndarray) -> bool:
    """Return whether, of three or more classes, labels blend two and never more."""
    if labels.ndim != 2 or labels.shape[1] < 3 or labels.dtype.kind != "f":
        return False
    are_distributions = labels.min() >= 0 and np.allclose(labels.sum(axis=1), 1, atol=1e-3)
    return bool(are_distributions and np.count_nonzero(labels, axis=1).max() == 2)
