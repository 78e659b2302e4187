"""Scores of each class, label, ordinal level or regression target."""

from typing import NamedTuple

import numpy as np

from keras_ensemblekit.scoring.metrics.formulas import encode_indicators
from keras_ensemblekit.tasks import Multilabel, Task


class ClassScore(NamedTuple):
    """The scores of one class, label or level. `support` counts the samples that have it."""

    name: str
    precision: float
    recall: float
    f1: float
    support: int


class ColumnScore(NamedTuple):
    """The scores of one regression target. `r2` is the fraction of its variance explained."""

    name: str
    rmse: float
    mae: float
    r2: float


def compute_class_scores(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> list[ClassScore]:
    """Score each label, or each class that occurs or is predicted, as scikit-learn does."""
    actual, predicted = encode_indicators(y_true, task), encode_indicators(y_pred, task)
    counts = (matrix.sum(axis=0).tolist() for matrix in (actual * predicted, actual, predicted))
    return [
        ClassScore(
            name=name,
            precision=true_positives / max(predicted_count, 1),
            recall=true_positives / max(support, 1),
            f1=2 * true_positives / max(support + predicted_count, 1),
            support=int(support),
        )
        for name, true_positives, support, predicted_count in zip(task.class_names, *counts)
        if support or predicted_count or isinstance(task, Multilabel)
    ]


def compute_column_scores(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> list[ColumnScore]:
    """Score each regression target. R² is NaN for a constant target."""
    y_true = y_true.reshape(y_pred.shape)
    residuals = y_pred - y_true
    mse, variances = np.square(residuals).mean(axis=0), y_true.var(axis=0)
    r2 = 1 - mse / np.where(variances > 0, variances, np.nan)
    scores = (np.sqrt(mse), np.abs(residuals).mean(axis=0), r2)
    return list(map(ColumnScore, task.class_names, *(column.tolist() for column in scores)))


def compute_confusion_matrix(
    y_true: np.ndarray, y_pred: np.ndarray, class_count: int, class_indices: np.ndarray
) -> np.ndarray:
    """Count the samples by true (rows) and predicted class (columns), among `class_indices`."""
    size = len(class_indices)
    positions = np.full(class_count, size)  # All other classes share one more row and column.
    positions[class_indices] = np.arange(size)
    cells = positions[y_true] * (size + 1) + positions[y_pred]
    return np.bincount(cells, minlength=(size + 1) ** 2).reshape(size + 1, -1)[:size, :size]
