"""Each metric's value, as scikit-learn defines it, with each sample's influence on it.

scikit-learn returns only the value, so an interval would take hundreds of calls. Every formula here
takes `(y_true, y_pred, weights, task)`:

- `y_true`: the targets in the task's form. Multilabel targets are boolean.
- `y_pred`: predicted labels for accuracy, balanced accuracy, F-scores and kappa. Otherwise the
  predicted values, of shape `(samples, outputs)`.
- `weights`: a weight for each sample. They sum to 1.
"""

import numpy as np
import scipy  # Its submodules load on first use, which keeps `predict` fast to start.

from keras_ensemblekit.scoring.metrics.intervals import Score
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Task

type Indicators = np.ndarray | scipy.sparse.csr_array  # 0 or 1 for each sample and class.

_CHANCE_LOG_LOSS = float(np.log(2))
_CHANCE_BRIER = 0.25
_COLUMNS_PER_BLOCK = 16
_PROPORTION_DECIMALS = 12  # So that 19 of 20 is exactly 0.95, in any order of summation.


def compute_likelihoods(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> np.ndarray:
    """Return the predicted probability of each target: one column, or one per label."""
    if isinstance(task, Multilabel):
        return np.where(y_true, y_pred, 1 - y_pred)
    return np.take_along_axis(y_pred, y_true[:, None], axis=1)


def compute_ideal_values(y_true: np.ndarray, task: Task) -> np.ndarray:
    """Return the values that a perfect model would predict."""
    if isinstance(task, Multiclass):
        return y_true[:, None] == np.arange(task.output_count)
    return y_true.reshape(len(y_true), -1)


def compute_residuals(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> np.ndarray:
    """Return the predicted values minus those of a perfect model."""
    return y_pred - compute_ideal_values(y_true, task)


def compute_correct_mask(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Return whether all predicted labels of each sample equal its targets."""
    return (y_pred == y_true).reshape(len(y_true), -1).all(axis=1)


def count_classes(y_true: np.ndarray, task: Task) -> np.ndarray:
    """Return the number of samples that have each class, label or ordinal level."""
    if isinstance(task, Multilabel):
        return y_true.sum(axis=0)
    return np.bincount(y_true, minlength=len(task.class_names))


def encode_indicators(labels: np.ndarray, task: Task) -> Indicators:
    """Return targets or predicted labels as a one-hot or multi-hot matrix."""
    if isinstance(task, Multiclass | Ordinal):
        return scipy.sparse.eye_array(len(task.class_names), format="csr")[labels]
    return labels.astype("int8")


def compute_proportion(values: np.ndarray, weights: np.ndarray) -> Score:
    """Return the weighted mean of per-sample `values` in [0, 1]."""
    mean = round(float(weights @ values), _PROPORTION_DECIMALS)
    return Score(mean, weights * (values - mean), _compute_typical_weight(weights))


def compute_log_loss(
    y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task
) -> Score:
    likelihoods = compute_likelihoods(y_true, y_pred, task).clip(np.finfo(y_pred.dtype).eps, 1)
    losses = -np.log(likelihoods).mean(axis=1, dtype=float)
    return _compute_mean_loss(losses, weights, _CHANCE_LOG_LOSS)


def compute_mse(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task) -> Score:
    return _compute_mean_loss(_compute_squared_errors(y_true, y_pred, task), weights)


def compute_brier(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task) -> Score:
    is_summed = isinstance(task, Multiclass) and task.output_count > 2
    losses = _compute_squared_errors(y_true, y_pred, task) * (task.output_count if is_summed else 1)
    return _compute_mean_loss(losses, weights, _CHANCE_BRIER)


def compute_mae(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task) -> Score:
    errors = np.abs(compute_residuals(y_true, y_pred, task))
    return _compute_mean_loss(errors.mean(axis=1, dtype=float), weights)


def compute_rmse(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task) -> Score:
    """Return the mean of the columns' RMSEs."""
    squares = np.square(compute_residuals(y_true, y_pred, task), dtype=float)
    roots = np.sqrt(weights @ squares)
    linearized = _compute_mean_loss(squares @ _divide_or_zero(1, 2 * roots * len(roots)), weights)
    return linearized._replace(value=float(roots.mean()))


def compute_accuracy(
    y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task
) -> Score:
    """Return the accuracy. For multilabel tasks, the exact-match ratio."""
    return compute_proportion(compute_correct_mask(y_true, y_pred), weights)


def compute_balanced_accuracy(
    y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task
) -> Score:
    """Return the mean recall of the classes, or of each label's presence and absence."""
    actual, predicted = encode_indicators(y_true, task), encode_indicators(y_pred, task)
    if not isinstance(task, Multilabel):
        return _compute_mean_ratio(actual * predicted, actual, weights, weights @ actual > 0)
    actual, predicted = np.hstack([actual, 1 - actual]), np.hstack([predicted, 1 - predicted])
    has_support = (weights @ actual > 0).reshape(2, -1)
    column_weights = (has_support / has_support.sum(axis=0)).ravel()
    return _compute_mean_ratio(actual * predicted, actual, weights, column_weights)


def compute_macro_f1(
    y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task
) -> Score:
    return _compute_macro_f_beta(y_true, y_pred, weights, task, beta=1)


def compute_f2(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task) -> Score:
    """Return F2, averaged over the samples for multilabel tasks and otherwise over the classes."""
    if isinstance(task, Multilabel):
        predicted = y_pred > 0
        true_positives = (y_true & predicted).sum(axis=1)
        denominators = 4 * y_true.sum(axis=1) + predicted.sum(axis=1)
        return compute_proportion(_divide_or_zero(5 * true_positives, denominators), weights)
    # F2 scores the detection of a positive class, which the class names 0 and 1 identify.
    names = np.array(task.class_names)
    class_weights = names == "1" if set(names) == {"0", "1"} else None
    return _compute_macro_f_beta(y_true, y_pred, weights, task, beta=2, class_weights=class_weights)


def compute_kappa(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task) -> Score:
    """Return 1 - the mean squared distance between levels ÷ the same under random pairing."""
    actual, predicted = y_true.astype(float), y_pred.astype(float)
    distances = np.square(actual - predicted)
    # Each target's distance from a random prediction, plus each prediction's from a random target.
    chance_distances = sum(
        np.square(levels - weights @ other) + weights @ np.square(other - weights @ other)
        for levels, other in ((actual, predicted), (predicted, actual))
    )
    expected = float(weights @ chance_distances / 2)
    if np.isclose(expected, 0):
        return _make_undefined_score(weights)
    ratio = float(weights @ distances / expected)
    influences = weights * (ratio * (chance_distances - expected) - distances) / expected
    error_step = _compute_typical_weight(weights) / min(expected, 1)
    return Score(round(1 - ratio, _PROPORTION_DECIMALS), influences, error_step)


def compute_roc_auc(
    y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, task: Task
) -> Score:
    """Return the mean one-vs-rest AUC of the columns that have positive and negative samples."""
    areas, error_steps, influences = [], [], np.zeros(len(weights))
    positive_masks, has_weight = compute_ideal_values(y_true, task), weights > 0
    for start in range(0, task.output_count, _COLUMNS_PER_BLOCK):
        block = np.s_[:, start : start + _COLUMNS_PER_BLOCK]
        columns = zip(_transpose_block(positive_masks[block]), _transpose_block(y_pred[block]))
        for is_positive, values in columns:
            if (is_positive & has_weight).any() and (~is_positive & has_weight).any():
                area = _compute_binary_auc(is_positive, values, weights)
                areas.append(area.value)
                error_steps.append(area.error_step)
                influences += area.influences
    if not areas:
        return _make_undefined_score(weights)
    return Score(float(np.mean(areas)), influences / len(areas), max(error_steps) / len(areas))


def _compute_binary_auc(is_positive: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Score:
    """Return one column's AUC. Sorting only the positives saves most work with many classes."""
    positive_indices = np.flatnonzero(is_positive)
    levels = np.unique(values[positive_indices])
    # A sample's bin is odd at a positive sample's value, and even between two such values.
    bins = np.zeros(len(values), "intp")
    high_indices = np.flatnonzero(values >= levels[0])
    level_indices = np.searchsorted(levels, values[high_indices], side="right") - 1
    bins[high_indices] = 2 * level_indices + 1 + (values[high_indices] > levels[level_indices])

    bin_count = 2 * len(levels) + 1
    positive_mass = np.bincount(bins[positive_indices], weights[positive_indices], bin_count)
    negative_mass = np.bincount(bins, weights, bin_count) - positive_mass
    positive_total, negative_total = positive_mass.sum(), negative_mass.sum()
    negatives_below = (negative_mass.cumsum() - negative_mass / 2) / negative_total
    positives_above = 1 - (positive_mass.cumsum() - positive_mass / 2) / positive_total
    area = float(positive_mass @ negatives_below / positive_total)

    influences = ((positives_above - area) / negative_total)[bins]
    influences[positive_indices] = (negatives_below[bins[positive_indices]] - area) / positive_total
    error_step = _compute_typical_weight(weights) / 2 / min(positive_total, negative_total)
    return Score(area, weights * influences, error_step)


def _transpose_block(block: np.ndarray) -> np.ndarray:
    """Return the contiguous transpose. Two short copies are faster than one strided copy."""
    return block.copy().T.copy()


def _compute_macro_f_beta(
    y_true: np.ndarray,
    y_pred: np.ndarray,
    weights: np.ndarray,
    task: Task,
    *,
    beta: int,
    class_weights: np.ndarray | None = None,
) -> Score:
    actual, predicted = encode_indicators(y_true, task), encode_indicators(y_pred, task)
    numerators = (1 + beta**2) * actual * predicted
    denominators = beta**2 * actual + predicted
    if class_weights is None and isinstance(task, Multilabel):
        class_weights = np.ones(task.output_count)
    elif class_weights is None:
        class_weights = weights @ denominators > 0
    score = _compute_mean_ratio(numerators, denominators, weights, class_weights)
    return score._replace(error_step=score.error_step * beta**2)


def _compute_mean_ratio(
    numerators: Indicators,
    denominators: Indicators,
    weights: np.ndarray,
    column_weights: np.ndarray,
) -> Score:
    """Return each column's ratio of weighted sums, averaged with `column_weights`."""
    column_weights = column_weights / column_weights.sum()
    # Convert once here, and not implicitly in each product.
    numerators, denominators = numerators.astype(float), denominators.astype(float)
    totals = weights @ denominators
    ratios = _divide_or_zero(weights @ numerators, totals)
    gradients = _divide_or_zero(column_weights, totals)
    influences = weights * (numerators @ gradients - denominators @ (gradients * ratios))
    value = round(float(column_weights @ ratios), _PROPORTION_DECIMALS)
    return Score(value, influences, _compute_typical_weight(weights) * float(gradients.max() or 1))


def _compute_squared_errors(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> np.ndarray:
    errors = compute_residuals(y_true, y_pred, task)
    return np.square(errors, out=errors).mean(axis=1, dtype=float)


def _compute_mean_loss(losses: np.ndarray, weights: np.ndarray, min_error: float = 0) -> Score:
    """Return the mean. One more error costs the loss-weighted mean loss, or `min_error`."""
    mean = float(weights @ losses)
    typical_error = float(weights @ np.square(losses)) / mean if mean else 0
    error_step = _compute_typical_weight(weights) * max(typical_error, min_error)
    return Score(mean, weights * (losses - mean), error_step)


def _make_undefined_score(weights: np.ndarray) -> Score:
    return Score(np.nan, np.zeros_like(weights), _compute_typical_weight(weights))


def _compute_typical_weight(weights: np.ndarray) -> float:
    """Return the weighted mean of `weights`, which is 1 ÷ the sample count if they are equal."""
    return float(np.einsum("i,i", weights, weights))


def _divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(denominator.shape), where=denominator > 0)
