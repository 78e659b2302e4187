"""Diagnosis of training and validation curves, shared by `OverfitMonitor` and the report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from keras_ensemblekit.errors import InputError

# Keras's `History.history`. An epoch that was not validated holds `None` under the `val_` names.
type History = dict[str, list[float | None]]
type DiagnosisKind = Literal[
    "healthy", "overfitting", "underfitting", "plateau", "diverging", "slow_start"
]

# Keras's names for the training accuracy.
ACCURACY_NAMES = ("accuracy", "acc", "sparse_categorical_accuracy", "categorical_accuracy")

# A change in validation is significant if it exceeds both of these margins.
_NOISE_MARGIN = 2.0  # In standard deviations of the validation curve.
_RELATIVE_MARGIN = 0.05  # Of the best loss, or of the best score's distance from 1.
_NOISE_WINDOW_EPOCHS = 12

# While validation has never matched the first training epoch, BatchNorm's moving statistics may
# still be converging. Then no alarm is raised in the first epochs, and later only for a steep rise.
_SLOW_START_EPOCHS = 8
_SLOW_START_MARGIN = 0.2

# Training diverges when it has risen by both fractions: of its best value, and of its total gain.
_DIVERGENCE_VALUE_FRACTION = 0.25
_DIVERGENCE_GAIN_FRACTION = 0.5

# The training set was never fitted if accuracy stayed below this value and the loss did not halve.
_MIN_FITTED_ACCURACY = 0.6
_MAX_FITTED_LOSS_RATIO = 0.5
_STALLED_LOSS_RATIO = 0.95  # Without an accuracy, only a loss above this ratio is evidence.

# A run ended too early if its last epochs gained this fraction of the first epoch's loss, while the
# ratio of training to validation loss was still this high. A wider gap needs data, not epochs.
_MIN_RECENT_GAIN = 0.05
_MIN_LOSS_RATIO = 0.9

_MAXIMIZED = re.compile(r"acc|auc|f1|f_?beta|precision|recall|iou|r2|sensitiv|specific|true_|corr")
_MINIMIZED = re.compile(r"loss|error|entropy|mse|mae|mape|msle|hinge|diverg|poisson|false_")


@dataclass(frozen=True)
class Diagnosis:
    """What a run's curves show. `str()` gives the finding, then the recommendation.

    Attributes count epochs from 0, and sentences from 1.

    Attributes:
        kind: `"healthy"`, `"overfitting"`, `"underfitting"`, `"plateau"`, `"diverging"` or
            `"slow_start"`.
        finding: A sentence on what happened, which is true however the model was trained.
        recommendation: A sentence for a user who can change the model and the call of `fit`; empty
            for a healthy run. Other callers should derive their own from `kind`.
        best_epoch: The epoch with the best validation value, if any was finite.
        onset_epoch: For overfitting, the first validated epoch after the best one.
        alarm_epoch: For overfitting, the epoch at which it became significant.
    """

    kind: DiagnosisKind
    finding: str
    recommendation: str = ""
    best_epoch: int | None = None
    onset_epoch: int | None = None
    alarm_epoch: int | None = None

    def __str__(self) -> str:
        return f"{self.finding} {self.recommendation}".strip()


_HEALTHY = Diagnosis("healthy", "No sign of overfitting or underfitting.")
_OVERFITTING = Diagnosis(
    "overfitting",
    "Overfitting began at epoch {epoch}.",
    "Add augmentation, dropout or data, or train for fewer epochs.",
)
_ENDED_EARLY = Diagnosis(
    "underfitting",
    "Underfitting: validation was still improving when training ended.",
    "Train for more epochs.",
)
_NEVER_FITTED = Diagnosis(
    "underfitting",
    "Underfitting: the model never fitted its training set.",
    "Train for more epochs, or try another learning rate or a larger model.",
)
_PLATEAU = Diagnosis(
    "plateau", "Validation has reached a plateau.", "Lower the learning rate, or stop here."
)
_DIVERGING = Diagnosis("diverging", "Training is diverging.", "Lower the learning rate.")
_SLOW_START = Diagnosis(
    "slow_start",
    "Validation still lags behind training.",
    "Continue training, or lower BatchNorm's momentum.",
)


class _Curves(NamedTuple):
    """One value for each validated epoch. Lower is better."""

    training: np.ndarray
    validation: np.ndarray

    def truncate_epochs(self, epoch_count: int) -> Self:
        return type(self)(self.training[:epoch_count], self.validation[:epoch_count])


def infer_monitor_mode(monitor: str) -> str:
    """Return `"min"` or `"max"`: the direction in which the metric named `monitor` improves."""
    for mode, pattern in (("min", _MINIMIZED), ("max", _MAXIMIZED)):
        if pattern.search(monitor.lower()):
            return mode
    raise InputError(
        'Cannot infer whether the metric should rise or fall. Pass `mode="min"` or `mode="max"`. '
        f"Received: monitor={monitor!r}"
    )


def diagnose_history(
    history: Mapping[str, Sequence[float | None]],
    monitor: str = "val_loss",
    *,
    patience: int = 3,
    min_delta: float | None = None,
    mode: str = "min",
) -> Diagnosis:
    """Diagnose a run's learning curves, as if it ended at their last epoch.

    Args:
        history: A list of values for each metric, as in Keras's `History.history`. An epoch that
            was not validated holds `None`.
        monitor: A validation metric. The training metric has the same name without `val_`.
        patience: The number of validated epochs that must follow the best one before an alarm.
        min_delta: The smallest significant worsening. Default: estimated from the curve's noise.
        mode: `"min"` if the metric should fall, `"max"` if it should rise toward 1.

    Returns:
        A `Diagnosis`. An overfitting alarm persists until validation reaches a new best.

    Example:
        >>> loss = [1.0, 0.7, 0.5, 0.4, 0.3, 0.2, 0.1]
        >>> val_loss = [0.9, 0.7, 0.6, 0.7, 0.8, 0.9, 1.0]
        >>> diagnose_history({"loss": loss, "val_loss": val_loss}).finding
        'Overfitting began at epoch 4.'
        >>> diagnose_history({"loss": loss, "val_loss": loss}).kind
        'underfitting'
    """
    validated = [epoch for epoch, value in enumerate(history[monitor]) if value is not None]
    names = (monitor.removeprefix("val_"), monitor)
    values = np.array([[history[name][epoch] for epoch in validated] for name in names], float)
    if mode == "max":
        values = 1 - values
    is_finite = np.isfinite(values).all(axis=0)
    if not is_finite.any():
        return _DIVERGING
    curves = _Curves(*values[:, is_finite])
    epochs = np.array(validated)[is_finite].tolist()

    best_index = int(curves.validation.argmin())
    for last_index in range(best_index, len(epochs)):
        diagnosis = _classify_curves(curves.truncate_epochs(last_index + 1), patience, min_delta)
        if diagnosis is _OVERFITTING:
            onset_epoch = epochs[best_index + 1]
            return replace(
                diagnosis,
                finding=diagnosis.finding.format(epoch=onset_epoch + 1),
                best_epoch=epochs[best_index],
                onset_epoch=onset_epoch,
                alarm_epoch=epochs[last_index],
            )

    accuracy = _get_best_accuracy(history)
    if not is_finite[-1]:
        diagnosis = _DIVERGING
    elif diagnosis in (_HEALTHY, _PLATEAU) and _was_never_fitted(curves, accuracy, patience):
        diagnosis = _NEVER_FITTED
    elif diagnosis is _HEALTHY and _has_ended_early(curves, patience):
        diagnosis = _ENDED_EARLY
    return replace(diagnosis, best_epoch=epochs[best_index])


def _classify_curves(curves: _Curves, patience: int, min_delta: float | None) -> Diagnosis:
    """Classify the trend since the best epoch."""
    training, validation = curves
    recent_training = np.median(training[-patience:])
    tolerance = max(
        _DIVERGENCE_VALUE_FRACTION * abs(training.min()),
        _DIVERGENCE_GAIN_FRACTION * (training[0] - training.min()),
    )
    # The median lags behind a falling curve, and the last value alone may be a spike.
    if min(recent_training, training[-1]) - training.min() > tolerance:
        return _DIVERGING

    best_index = int(validation.argmin())
    if len(validation) - 1 - best_index < patience:
        return _HEALTHY
    if recent_training >= training[best_index]:
        return _PLATEAU

    # Noise biases the best epoch downward and a spike upward, so both levels are trimmed means.
    around_best = np.sort(validation[max(best_index - 2, 0) : best_index + 3])
    best_level = around_best[1:4].mean()
    recent_level = np.sort(validation[-patience:])[: (patience + 1) // 2].mean()
    rise = recent_level - best_level

    is_early = len(validation) <= _SLOW_START_EPOCHS
    is_small_rise = rise < _SLOW_START_MARGIN * abs(best_level)
    if (is_early or is_small_rise) and validation[best_index] > training[0]:
        return _SLOW_START
    if min_delta is None:
        min_delta = _estimate_min_delta(validation, best_level)
    return _OVERFITTING if rise > min_delta else _PLATEAU


def _was_never_fitted(curves: _Curves, accuracy: float | None, patience: int) -> bool:
    first_loss, min_loss = curves.training[0], curves.training.min()
    if accuracy is not None:
        return accuracy < _MIN_FITTED_ACCURACY and min_loss > _MAX_FITTED_LOSS_RATIO * first_loss
    return len(curves.training) > patience and min_loss > _STALLED_LOSS_RATIO * first_loss


def _has_ended_early(curves: _Curves, patience: int) -> bool:
    """Return whether both curves were still falling, and close together, when the run ended."""
    training, validation = curves
    earlier_count = max(len(validation) - patience, 1)
    min_gain = _MIN_RECENT_GAIN * abs(training[0])
    training_gain = training[:earlier_count].min() - training[-1]
    validation_gain = validation[:earlier_count].min() - validation[-1]
    return (
        training_gain > min_gain
        and validation_gain > max(min_gain, _estimate_min_delta(validation, validation[-1]))
        and training[-1] > _MIN_LOSS_RATIO * validation[-1]
    )


def _get_best_accuracy(history: Mapping[str, Sequence[float | None]]) -> float | None:
    """Return the best training accuracy, if one was recorded."""
    values = (value for name in ACCURACY_NAMES for value in history.get(name, ()))
    return max((value for value in values if value is not None), default=None)


def _estimate_min_delta(validation: np.ndarray, level: float) -> float:
    """Return the smallest change near `level` that exceeds the noise and is not negligible."""
    # Second differences remove the trend. For Gaussian noise, their mean size is this many sigmas.
    sigmas_per_difference = np.sqrt(12 / np.pi)
    differences = np.abs(np.diff(validation[-_NOISE_WINDOW_EPOCHS:], 2))
    noise = differences.mean() / sigmas_per_difference if len(differences) else 0.0
    return max(_NOISE_MARGIN * noise, _RELATIVE_MARGIN * abs(level))
