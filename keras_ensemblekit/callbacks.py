"""The `OverfitMonitor` and `LearningRateLogger` callbacks."""

import logging
from typing import Any, Self

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.diagnostics.learning_curves import (
    ACCURACY_NAMES,
    Diagnosis,
    History,
    diagnose_history,
    infer_monitor_mode,
)
from keras_ensemblekit.errors import (
    InputError,
    check_argument,
    check_choice,
    check_integer,
    check_number,
)
from keras_ensemblekit.schedules import find_schedules

logger = logging.getLogger(__name__)

type Logs = dict[str, Any] | None

_LOG_WRITER_TYPES = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


class LearningRateLogger(keras.callbacks.Callback):
    """Adds the learning rate at the end of each epoch to the logs, as `learning_rate`.

    It then reaches `History` and `CSVLogger`, wherever they are in the list of callbacks.
    `OverfitMonitor` and `KFoldTrainer` log the learning rate too.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> x = np.zeros((4, 1))
        >>> model.fit(x, x, callbacks=[LearningRateLogger()], verbose=0).history["learning_rate"]
        [0.5]
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        if fit_call := _find_fit_call(self):
            # The list is replaced, not modified, because Keras is iterating over it.
            callbacks = fit_call.callbacks.callbacks
            position = callbacks.index(self) + 1
            reordered = sorted(callbacks[:position], key=_is_log_writer)
            fit_call.callbacks.callbacks = reordered + callbacks[position:]

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        optimizer = self._get_optimizer()
        if logs is not None and optimizer is not None and "learning_rate" not in logs:
            rates = (inner.learning_rate for inner in backend.get_inner_optimizers(optimizer))
            logs["learning_rate"] = max(float(keras.ops.convert_to_numpy(rate)) for rate in rates)

    def _get_optimizer(self) -> keras.Optimizer | None:
        return getattr(self.model, "optimizer", None)


@keras.saving.register_keras_serializable("keras_ensemblekit")
class OverfitMonitor(LearningRateLogger):
    """Reports overfitting when it begins, and underfitting when training ends.

    Overfitting means that the validation metric worsens by more than its noise while the training
    metric still improves. Unlike `keras.callbacks.EarlyStopping`, the monitor does not react to a
    plateau. It only reports, unless `stop_training` or `restore_best_weights` is set.

    It adds `overfitting` (0 or 1), `epochs_since_best` and `learning_rate` to each epoch's logs.

    Args:
        monitor: A validation metric. The training metric has the same name without `val_`.
        patience: The number of validated epochs after the best one before an alarm is possible.
        min_delta: The smallest change that counts as worse. By default, it is estimated from the
            noise of the curve.
        mode: `"min"` if lower is better, `"max"` if higher is, or `"auto"` to infer it from the
            name of the metric.
        stop_training: Whether an overfitting alarm stops `fit`.
        restore_best_weights: Whether `fit` ends with the weights of the best epoch.
        verbose: 0 disables the messages.

    Attributes:
        overfit_epoch: The zero-based epoch at which overfitting began, or `None` without an alarm.
            A later best epoch clears the alarm.
        best_epoch: The zero-based epoch with the best validation value.
        diagnosis: `"healthy"`, `"overfitting"`, `"underfitting"`, `"plateau"`, `"diverging"` or
            `"slow_start"`. During `fit`, it describes the run as if it ended now.

    Example:
        The validation targets are the negated training targets, so every step increases the
        validation loss.

        >>> x = np.ones((8, 1))
        >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        >>> model.compile(keras.optimizers.SGD(0.05), "mse")
        >>> monitor = OverfitMonitor(stop_training=True, verbose=0)
        >>> _ = model.fit(x, x, validation_data=(x, -x), epochs=50, callbacks=[monitor], verbose=0)
        >>> monitor.diagnosis, monitor.best_epoch, monitor.overfit_epoch
        ('overfitting', 0, 1)
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float | None = None,
        mode: str = "auto",
        stop_training: bool = False,
        restore_best_weights: bool = False,
        verbose: int = 1,
    ) -> None:
        super().__init__()
        check_argument(str(monitor).startswith("val_"), "monitor", 'a "val_" metric', monitor)
        check_choice("mode", mode, ["auto", "min", "max"])
        self.monitor = monitor
        self.patience = check_integer("patience", patience)
        self.min_delta = None if min_delta is None else check_number("min_delta", min_delta)
        self.mode = mode
        self.stop_training = stop_training
        self.restore_best_weights = restore_best_weights
        self.verbose = verbose
        self._lacks_validation_data = False
        self.set_state({})

    def get_state(self) -> dict[str, Any]:
        """Return what a checkpoint stores. The keys are part of the file format.

        Returns:
            Plain data and NumPy arrays.
        """
        return {
            "overfit_epoch": self.overfit_epoch,
            "best_epoch": self.best_epoch,
            "diagnosis": self.diagnosis,
            "_curves": self._history,
            "_best_weights": self._best_weights,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the progress of an interrupted `fit`.

        Args:
            state: The result of `get_state`. A missing key gets its initial value.
        """
        self.overfit_epoch: int | None = state.get("overfit_epoch")
        self.best_epoch: int | None = state.get("best_epoch")
        self.diagnosis: str | None = state.get("diagnosis")
        self._history: History = state.get("_curves", {})
        self._best_weights: list[np.ndarray] | None = state.get("_best_weights")
        self._has_reported_schedule = False

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        self.set_state({})
        fit_call = _find_fit_call(self)
        self._lacks_validation_data = fit_call is not None and not fit_call.has_validation_data
        if fit_call and self._lacks_validation_data:
            callbacks = fit_call.callbacks.callbacks
            # A user-defined callback may compute the metric, which the first epoch will show.
            if not any(map(_is_user_defined, callbacks[: callbacks.index(self)])):
                raise self._create_no_validation_error()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        if any(name.startswith("val_") for name in logs):  # Not always, under `validation_freq`.
            self._append_to_history(epoch, logs)
            self._update_diagnosis(epoch)
        elif self._lacks_validation_data and not self._history:
            raise self._create_no_validation_error()
        if not self._has_reported_schedule and (message := self._describe_finished_schedule()):
            self._has_reported_schedule = True
            self._log_message(message)
        logs["overfitting"] = int(self.overfit_epoch is not None)
        logs["epochs_since_best"] = 0 if self.best_epoch is None else epoch - self.best_epoch
        super().on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Logs = None) -> None:
        if logs and not self._history:
            self._log_message("no epoch was validated. Lower `validation_freq`.")
        if self.diagnosis not in (None, "healthy", "overfitting"):
            diagnosis = self._diagnose_history()
            # After the schedule has finished, the usual recommendations would not help.
            self._log_message(diagnosis.finding if self._has_reported_schedule else str(diagnosis))
        if self._best_weights is not None and self.best_epoch is not None:
            self.model.set_weights(self._best_weights)
            self._log_message(f"restored the weights of epoch {self.best_epoch + 1}.")

    def get_config(self) -> dict[str, Any]:
        return {
            "monitor": self.monitor,
            "patience": self.patience,
            "min_delta": self.min_delta,
            "mode": self.mode,
            "stop_training": self.stop_training,
            "restore_best_weights": self.restore_best_weights,
            "verbose": self.verbose,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def _append_to_history(self, epoch: int, logs: dict[str, Any]) -> None:
        required_names = [self.monitor, self.monitor.removeprefix("val_")]
        for name in required_names:
            if name not in logs:
                raise InputError(
                    f"OverfitMonitor needs the metric {name!r}, but the logs hold {sorted(logs)}. "
                    f"Set `monitor` to one of them. Received: monitor={self.monitor!r}"
                )
        for name in logs.keys() & {*required_names, *ACCURACY_NAMES}:
            curve = self._history.setdefault(name, [])
            curve.extend([None] * (epoch - len(curve)))
            curve.append(float(np.mean(logs[name])))

    def _update_diagnosis(self, epoch: int) -> None:
        diagnosis = self._diagnose_history()
        if self.restore_best_weights and diagnosis.best_epoch == epoch:
            self._best_weights = self.model.get_weights()
        if diagnosis.onset_epoch is not None:
            if diagnosis.onset_epoch != self.overfit_epoch:
                self._log_message(str(diagnosis))
            if self.stop_training:
                self.model.stop_training = True
        self.diagnosis = diagnosis.kind
        self.best_epoch = diagnosis.best_epoch
        self.overfit_epoch = diagnosis.onset_epoch

    def _diagnose_history(self) -> Diagnosis:
        mode = infer_monitor_mode(self.monitor) if self.mode == "auto" else self.mode
        return diagnose_history(
            self._history, self.monitor, patience=self.patience, min_delta=self.min_delta, mode=mode
        )

    def _describe_finished_schedule(self) -> str | None:
        """Return a message if training has continued past the end of a `WarmupDecay`."""
        optimizer = self._get_optimizer()
        for schedule in find_schedules(optimizer):
            step = backend.get_step_count(optimizer)
            if schedule.total_steps is not None and step > schedule.total_steps:
                return (
                    f"the WarmupDecay schedule finished at step {schedule.total_steps}, so the "
                    f"learning rate is {float(schedule(step)):.3g} for the rest of training. "
                    "Increase `total_steps`, or omit it from a new schedule to match `fit`."
                )
        return None

    def _create_no_validation_error(self) -> InputError:
        return InputError(
            f"OverfitMonitor needs the metric {self.monitor!r}. Pass `validation_data` or "
            "`validation_split` to `fit`. Received: validation_data=None"
        )

    def _log_message(self, message: str) -> None:
        if self.verbose:
            logger.info("OverfitMonitor: %s", message)


def _find_fit_call(callback: keras.callbacks.Callback) -> backend.FitCall | None:
    return backend.find_fit_call(lambda fit_call: callback in fit_call.callbacks.callbacks)


def _is_log_writer(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, _LOG_WRITER_TYPES)


def _is_user_defined(callback: keras.callbacks.Callback) -> bool:
    is_built_in = type(callback).__module__.startswith("keras.")
    return not is_built_in or isinstance(callback, keras.callbacks.LambdaCallback)
