"""The callbacks that `FitLoop` adds to the user's."""

import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.training.estimators.base import DeadlineExceeded, is_past
from keras_ensemblekit.training.estimators.batching import TrainingBatches, ValidationBatches
from keras_ensemblekit.utils.progress import ProgressMeter

type Logs = dict[str, Any] | None


def get_max_learning_rate(optimizer: keras.Optimizer) -> float:
    """Return the current learning rate, or the highest of several inner optimizers."""
    rates = (inner.learning_rate for inner in backend.get_inner_optimizers(optimizer))
    return max(float(keras.ops.convert_to_numpy(rate)) for rate in rates)


class EpochSetup(keras.callbacks.Callback):
    """Seeds each epoch by its index, and logs the learning rate of its first step."""

    def __init__(self, batches: TrainingBatches) -> None:
        super().__init__()
        self._batches = batches
        self._learning_rate = math.nan

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._batches.current_epoch = epoch
        backend.seed_global_generator(self._batches.seed + epoch)
        self._learning_rate = get_max_learning_rate(self.model.optimizer)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if batch == 0:  # In the first epoch of a `fit`, PyTorch's data loader has drawn a number.
            backend.seed_global_generator(self._batches.seed + self._batches.current_epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs.setdefault("learning_rate", self._learning_rate)


class DirectValidation(keras.callbacks.Callback):
    """Calls TensorFlow's test function directly, and adds the metrics to the epoch's logs.

    Args:
        batches: The validation data.
        validated_epochs: Epoch numbers from 1, as for `validation_freq`.
        listeners: The callbacks whose `on_test_*` methods are called.
    """

    def __init__(
        self,
        batches: ValidationBatches,
        validated_epochs: Collection[int],
        listeners: list[keras.callbacks.Callback],
    ) -> None:
        super().__init__()
        self._batches = batches
        self._validated_epochs = validated_epochs
        self._listeners = keras.callbacks.CallbackList(listeners)
        self._metrics: dict[str, Any] = {}

    @staticmethod
    def is_faster() -> bool:
        """Return whether this beats `fit`, which starts two `tf.data` iterators each epoch.

        An accelerator, or several devices, gain more from those iterators' prefetching.
        """
        is_one_cpu = backend.get_accelerator() is None and backend.count_replicas() == 1
        return is_one_cpu and backend.has_slow_dataset_startup()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is None or epoch + 1 not in self._validated_epochs:
            return
        self._listeners.on_test_begin()
        self.model.make_test_function()
        self.model.reset_metrics()
        metrics = {}
        for index in range(len(self._batches)):
            self._listeners.on_test_batch_begin(index)
            # Unlike `test_on_batch`, this accumulates the metrics over the batches.
            metrics = self.model.test_function(iter([self._batches[index]]))
            self._listeners.on_test_batch_end(index, metrics)
        self._listeners.on_test_end(metrics)
        self._metrics = {
            f"val_{name}": np.asarray(value) if np.ndim(value) else float(value)
            for name, value in metrics.items()
        }
        logs.update(self._metrics)

    def on_train_end(self, logs: Logs = None) -> None:
        if logs is not None:
            logs.update(self._metrics)


class EmaValidation(keras.callbacks.Callback):
    """Validates the moving average of the weights, which `fit` ends with under `use_ema`.

    It follows the user's callbacks, so that those see the weights that were validated.
    """

    def __init__(self) -> None:
        super().__init__()
        self._training_weights: list[np.ndarray] = []

    @staticmethod
    def is_needed(model: keras.Model, callbacks: list[keras.callbacks.Callback]) -> bool:
        """Return whether `model` keeps an average that none of `callbacks` swaps in."""
        if any(isinstance(callback, keras.callbacks.SwapEMAWeights) for callback in callbacks):
            return False
        return any(optimizer.use_ema for optimizer in backend.get_inner_optimizers(model.optimizer))

    def on_test_begin(self, logs: Logs = None) -> None:
        variables = self.model.trainable_variables
        self._training_weights = [np.array(variable.numpy()) for variable in variables]
        self.model.optimizer.finalize_variable_values(variables)
        for variable in variables:  # JAX would share the average's buffer, and then free it.
            variable.assign(np.array(variable.numpy()))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for variable, value in zip(self.model.trainable_variables, self._training_weights):
            variable.assign(value)
        self._training_weights = []


class DeadlineCallback(keras.callbacks.Callback):
    """At `deadline`, raises `DeadlineExceeded`, or with `finish_early` ends the training."""

    def __init__(self, deadline: float, finish_early: bool) -> None:
        super().__init__()
        self._deadline = deadline
        self._finish_early = finish_early

    # Overriding `on_train_batch_end` would make Keras wait for the device after every step.
    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not is_past(self._deadline):
            return
        if not self._finish_early:
            raise DeadlineExceeded
        self.model.stop_training = True


class ProgressStatus(keras.callbacks.Callback):
    """Shows the epoch, the loss and the validation metrics."""

    def __init__(self, meter: ProgressMeter) -> None:
        super().__init__()
        self._meter = meter

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert self.params is not None
        metrics = ", ".join(
            f"{name} {np.mean(value):.4f}"
            for name, value in (logs or {}).items()
            if name == "loss" or name.startswith("val_")
        )
        self._meter.set_status(f"epoch {epoch + 1} of {self.params['epochs']}: {metrics}")
