"""The baseline score of a model that ignores its inputs, and a test against chance."""

import numpy as np

from keras_ensemblekit.scoring.metrics.formulas import count_classes
from keras_ensemblekit.scoring.metrics.intervals import Z_95
from keras_ensemblekit.scoring.metrics.registry import METRICS, BuiltInMetric
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Task

_CHANCE_AUC = 0.5
_MIN_USEFUL_AUC = 0.55
_MIN_USEFUL_CORRELATION = 0.1
_MAX_LABEL_SET_CANDIDATES = 12


def compute_baseline_score(y_true: np.ndarray, task: Task, metric: BuiltInMetric) -> float:
    """Return the score of the best prediction that is the same for every sample."""
    if metric.name == "roc_auc":
        return _CHANCE_AUC
    task = task.without_decision_rule()
    scores = []
    for constant in _list_constant_predictions(y_true, task, metric):
        y_pred = np.array(constant, float).reshape(1, -1)
        if metric.uses_predicted_labels:
            y_pred = task.predict_labels(y_pred)
        y_pred = np.broadcast_to(y_pred, (len(y_true), *y_pred.shape[1:]))
        scores.append(metric.compute_value(y_true, y_pred, task))
    return metric.sign * float(np.fmax.reduce(metric.sign * np.array(scores)))


def is_near_chance(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> bool:
    """Return whether the predicted values are no better than chance, within sampling noise.

    This tests the ranking, not the predicted labels: a good model may never predict a rare class.
    """
    if isinstance(task, Multiclass | Multilabel):
        auc = METRICS["roc_auc"].estimate_value(y_true, y_pred, task)
        return auc.low <= _CHANCE_AUC or auc.value <= _MIN_USEFUL_AUC
    columns = zip(y_true.reshape(y_pred.shape).T, y_pred.T)
    with np.errstate(invalid="ignore", divide="ignore"):  # A constant has no correlation.
        correlations = [np.corrcoef(pair)[0, 1] for pair in columns]
    noise = np.tanh(Z_95 / np.sqrt(max(len(y_true) - 3, 1)))  # By Fisher's transformation.
    return bool(np.nan_to_num(correlations).max() <= max(noise, _MIN_USEFUL_CORRELATION))


def _list_constant_predictions(
    y_true: np.ndarray, task: Task, metric: BuiltInMetric
) -> list[np.ndarray]:
    """Return candidate value vectors, one of which is the best constant for `metric`."""
    if isinstance(task, Multiclass):
        frequencies = count_classes(y_true, task) / len(y_true)
        # Either of two classes may be the positive one.
        return [frequencies, frequencies[::-1]] if len(frequencies) == 2 else [frequencies]
    if isinstance(task, Multilabel):
        frequencies = y_true.mean(axis=0)
        if not metric.uses_predicted_labels:
            return [frequencies]
        # The most frequent label, the two most frequent labels, and so on.
        set_sizes = np.unique(np.geomspace(1, len(frequencies), _MAX_LABEL_SET_CANDIDATES).round())
        ranks = np.argsort(np.argsort(-frequencies))
        return [frequencies, *(ranks < size for size in set_sizes)]
    constants = [y_true.mean(axis=0), np.median(y_true, axis=0)]
    if isinstance(task, Ordinal):
        constants.append(count_classes(y_true, task).argmax(keepdims=True))
    return constants
