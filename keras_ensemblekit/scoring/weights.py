"""`optimize_weights`: ensemble weights for plain arrays."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from keras_ensemblekit.errors import InputError, check_argument, check_choice
from keras_ensemblekit.scoring.metrics.registry import METRICS, MetricFunction, get_metric
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.scoring.solver import WeightSolver
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task

_PROBABILITY_TOLERANCE = 1e-4
_SUM_TOLERANCE = 0.02
_SUM_CHECK_SAMPLE_COUNT = 256
_MAX_ORDINAL_LEVELS = 1000


def optimize_weights(
    y_true: ArrayLike,
    predictions: Iterable[ArrayLike],
    *,
    metric: str | MetricFunction = "log_loss",
    sample_weight: ArrayLike | None = None,
) -> np.ndarray:
    """Find the weights whose weighted average of `predictions` scores best.

    Args:
        y_true: Class indices, one-hot or multi-hot rows, ordinal levels from 0, or regression
            targets.
        predictions: An array or list of shape `(members, samples, classes)` or
            `(members, samples)`.
        metric: `"log_loss"`, `"brier"` and `"mse"` are solved exactly. For `"accuracy"`,
            `"balanced_accuracy"`, `"macro_f1"`, `"f2"`, `"kappa"`, `"roc_auc"`, `"rmse"`, `"mae"`
            or a function `(y_true, y_pred)`, a search starts from that solution, and replaces it
            only for a significant gain.
        sample_weight: One non-negative number per sample.

    Returns:
        A non-negative weight for each member. They sum to 1.

    Example:
        >>> optimize_weights([0.0, 4.0], [[0.0, 5.0], [0.0, 1.0]], metric="mse").round(2)
        array([0.75, 0.25])
    """
    if not callable(metric):
        check_choice("metric", metric, METRICS)
    member_values = _convert_predictions(predictions)
    shape = member_values[0].shape
    task, targets = _infer_task(_convert_y_true(y_true, shape), member_values, metric)
    if task.output_count > shape[1]:
        member_values = [np.hstack([1 - values, values]) for values in member_values]
    ids = [""] * len(targets)
    members = [Predictions(ids, values, task, targets) for values in member_values]
    weights = None
    if sample_weight is not None:
        weights = check_weights("sample_weight", sample_weight, len(targets))
    scorer = get_metric(metric, members[0].y_true, task)
    return WeightSolver(members, scorer, weights).solve_weights()


def check_weights(name: str, weights: ArrayLike, count: int) -> np.ndarray:
    """Validate the argument `name` as `count` weights, and return them as floats."""
    values = np.asarray(weights)
    is_valid = (
        values.shape == (count,)
        and values.dtype.kind in "biuf"
        and np.isfinite(values).all()
        and values.min() >= 0
        and values.max() > 0
    )
    check_argument(is_valid, name, f"{count} non-negative numbers, not all 0", values)
    return values.astype(float)


def _convert_predictions(predictions: Iterable[ArrayLike]) -> list[np.ndarray]:
    """Validate `predictions`, and return a 2D array for each member."""
    member_values = [np.asarray(values) for values in predictions]
    check_argument(member_values, "predictions", "one array for each member", predictions)
    for index, values in enumerate(member_values):
        if values.ndim not in (1, 2) or not values.size or values.dtype.kind not in "biuf":
            raise InputError(
                f"Member {index}'s predictions must be numbers of shape (samples, classes) or "
                f"(samples,). Received: shape={values.shape}, dtype={values.dtype}"
            )
        if values.shape != member_values[0].shape:
            raise InputError(
                f"Member {index}'s predictions must have the shape of member 0's, "
                f"{member_values[0].shape}. Received: shape={values.shape}"
            )
    return [values.reshape(len(values), -1) for values in member_values]


def _convert_y_true(y_true: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Validate `y_true` against the predictions' `shape`, and return it as a 2D array."""
    y = np.asarray(y_true)
    sample_count = shape[0]
    if y.shape not in [(sample_count,), (sample_count, 1), shape] or y.dtype.kind not in "biuf":
        raise InputError(
            f"`y_true` must be numbers of shape ({sample_count},) or {shape}, to match the "
            f"predictions. Received: shape={y.shape}, dtype={y.dtype}"
        )
    check_argument(np.isfinite(y).all(), "y_true", "free of NaN and infinity", y)
    return y.reshape(sample_count, -1).astype(float)


def _infer_task(
    y: np.ndarray, member_values: list[np.ndarray], metric: str | MetricFunction
) -> tuple[Task, np.ndarray]:
    """Infer the task from the shapes and the metric, and return it with `y` as its targets."""
    column_count = member_values[0].shape[1]
    allows_regression = metric in Regression.metrics or callable(metric)
    is_ordinal = metric == "kappa" and column_count == 1
    are_probabilities = _check_value_range(
        member_values, require_probabilities=not (allows_regression or is_ordinal)
    )
    are_normalized = [_is_normalized(values) for values in member_values]
    if is_ordinal:
        levels = _convert_to_indices(y, _MAX_ORDINAL_LEVELS)
        return Ordinal.from_class_count(max(levels.max() + 1, 2)), levels
    if y.shape[1] < column_count:
        if metric == "log_loss" and not all(are_normalized):
            index = are_normalized.index(False)
            raise InputError(f"Member {index}'s class probabilities do not sum to 1.")
        return Multiclass.from_class_count(column_count), _convert_to_indices(y, column_count)

    is_binary = np.isin(y, (0, 1)).all()
    if allows_regression:
        is_multilabel = callable(metric) and is_binary and are_probabilities
        return (Multilabel if is_multilabel else Regression).from_class_count(column_count), y
    if column_count > 1 and all(are_normalized) and np.allclose(y.sum(axis=1), 1):
        return Multiclass.from_class_count(column_count), y.argmax(axis=1)
    expected = '0 or 1 for this metric; for regression pass `metric="mse"`'
    check_argument(is_binary, "y_true", expected, np.unique(y))
    if column_count == 1:
        return Multiclass.from_class_count(2), _convert_to_indices(y, 2)
    return Multilabel.from_class_count(column_count), y


def _check_value_range(member_values: list[np.ndarray], require_probabilities: bool) -> bool:
    """Reject invalid values, and return whether all values are in [0, 1]."""
    are_probabilities = True
    for index, values in enumerate(member_values):
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise InputError(f"Member {index}'s predictions contain NaN or infinity.")
        are_probabilities &= low >= -_PROBABILITY_TOLERANCE and high <= 1 + _PROBABILITY_TOLERANCE
        if require_probabilities and not are_probabilities:
            raise InputError(
                f"Member {index}'s predictions are not probabilities. Apply softmax or sigmoid, or "
                f'pass `metric="mse"` for regression. Received: min={low:.3g}, max={high:.3g}'
            )
    return are_probabilities


def _is_normalized(values: np.ndarray) -> bool:
    sums = values[:_SUM_CHECK_SAMPLE_COUNT].sum(axis=1)
    return bool(np.abs(sums - 1).max() < _SUM_TOLERANCE)


def _convert_to_indices(y: np.ndarray, class_count: int) -> np.ndarray:
    is_valid = np.all(y == y.round()) and y.min() >= 0 and y.max() < class_count
    check_argument(is_valid, "y_true", f"class indices from 0 to {class_count - 1}", np.unique(y))
    return y[:, 0].astype("int64")
