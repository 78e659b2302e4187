"""Measure what a model, an augmentation and a schedule compute on fixed inputs.

The numbers are stored in runs, so a change to how they are computed prevents resuming.
"""

import hashlib
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.models import signature
from keras_ensemblekit.models.prediction import round_up_to_replica_multiple
from keras_ensemblekit.training.estimators.batching import BatchLoader, select_images
from keras_ensemblekit.training.estimators.callbacks import get_max_learning_rate

_PROJECTION_COUNT = 8
_SCHEDULE_POINT_COUNT = 16
_PERTURBATION_STDDEV = 0.05
_AUGMENTED_BATCH_COUNT = 4


def measure_weights(model: keras.Model) -> list[float]:
    """Measure each variable's magnitude. All count equally, so a small layer's change shows."""
    arrays = [np.asarray(weight.numpy(), "float32") for weight in model.weights]
    log_magnitudes = [
        np.log(np.abs(array).mean(dtype=float) + 1e-12) for array in arrays if array.size
    ]
    # As an angle, a change by 1% moves a large magnitude as far as a small one.
    angles = 100 * np.array(log_magnitudes)
    return _project(np.concatenate([np.sin(angles), np.cos(angles)]))


def measure_outputs(model: keras.Model) -> list[float]:
    """Measure the outputs for a fixed batch, at inference and in training, and the penalties."""
    specs = signature.get_input_specs(model)
    batch = signature.make_wide_range_batch(specs, round_up_to_replica_multiple(2))
    batch = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
    results = []
    with _perturb_zero_weights(model), backend.seed_scope(0):
        for training in (False, True):
            results += keras.tree.flatten(model(batch, training=training))
        results += model.losses
    arrays = [keras.ops.convert_to_numpy(result).astype(float).ravel() for result in results]
    # Compressed, so that large outputs do not hide a change in small ones.
    return _project(np.arcsinh(100 * np.nan_to_num(np.concatenate(arrays))))


def measure_augmentation(loader: BatchLoader) -> list[float]:
    """Measure the change to a few samples. If that is not reproducible, hash the source."""
    assert loader.augmentation is not None
    indices = loader.get_probe_indices()

    def measure() -> list[float]:
        rng = np.random.default_rng(0)
        with backend.seed_scope(0):
            batches = [
                loader.get_training_batch(indices, rng) for _ in range(_AUGMENTED_BATCH_COUNT)
            ]
        mean_images = np.mean([select_images(batch[0]) for batch in batches], axis=0)
        changes = mean_images - select_images(loader[indices])
        targets = np.mean([batch[1] for batch in batches], axis=0)
        return _project(np.concatenate([changes.mean(axis=0).ravel(), targets.ravel()]))

    values = measure()
    if values == measure():
        return values
    digest = hashlib.sha256(loader.augmentation.source.encode()).digest()
    return _project(np.frombuffer(digest, "int8"))


def measure_learning_rates(
    optimizer: keras.Optimizer,
    callbacks: Sequence[keras.callbacks.Callback],
    epochs: int,
    total_steps: int,
) -> list[float]:
    """Measure the rates that every schedule and `LearningRateScheduler` gives during a fit."""
    rates = []
    for schedule in filter(
        None, map(backend.get_schedule, backend.get_inner_optimizers(optimizer))
    ):
        for step in np.linspace(0, total_steps - 1, _SCHEDULE_POINT_COUNT).astype("int32"):
            rate = schedule(keras.ops.convert_to_tensor(step))
            rates.append(float(keras.ops.convert_to_numpy(rate)))
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.LearningRateScheduler):
            rate = get_max_learning_rate(optimizer)
            argument_count = min(len(inspect.signature(callback.schedule).parameters), 2)
            for epoch in range(epochs):
                rate = float(callback.schedule(*(epoch, rate)[:argument_count]))
                rates.append(rate)
    return _project(np.array(rates))


@contextmanager
def _perturb_zero_weights(model: keras.Model) -> Iterator[None]:
    """Randomize all-zero trainable weights, which would hide the layers before them."""
    original_values = [np.array(variable.numpy()) for variable in model.variables]
    rng = np.random.default_rng(0)
    for variable in model.trainable_variables:
        if not variable.numpy().any():
            values = rng.normal(0, _PERTURBATION_STDDEV, variable.shape)
            variable.assign(values.astype(variable.dtype))
    try:
        yield
    finally:
        for variable, value in zip(model.variables, original_values):
            variable.assign(value)


def _project(values: np.ndarray) -> list[float]:
    """Return a few random projections, which preserve the distance between two measurements."""
    if not len(values):
        return []
    # NumPy guarantees that the numbers of `RandomState` never change.
    projections = np.random.RandomState(0).normal(size=(_PROJECTION_COUNT, len(values))) @ values
    return [float(f"{value:.6g}") for value in projections]
