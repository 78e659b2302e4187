"""Ranking and counting of probable label errors, from out-of-fold predictions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its submodules load on first use, which keeps `predict` fast to start.

from keras_ensemblekit.data.sources.records import normalize_unicode
from keras_ensemblekit.data.sources.tables import write_table
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Task
from keras_ensemblekit.utils.files import PathLike, atomic_write, check_output_path

_MIN_PROBABILITY = 1e-30
_MAX_DISAGREEMENT_RATE = 0.35  # A model that disagrees with more labels cannot evaluate them.
_MIN_LOG_LIKELIHOOD_RATIO = 2.0  # Sampling noise exceeds this about once in 40 times.
_MIN_SLOPE = 0.2  # A calibrated model has 1, and an overconfident one rarely less than a third.
_BINS_PER_LOG_ODDS = 20
_OUTLIER_RESIDUAL = 5.0  # In robust standard deviations.
_ONE_SIGMA_QUANTILE = 0.68
_SAMPLES_PER_BAND = 100
_MAX_BAND_COUNT = 10
_MIN_ORDINAL_SCALE = 0.3  # So that an adjacent level is never an outlier.


@dataclass(frozen=True, eq=False, kw_only=True)
class Suspects:
    """All samples, ranked as label issues: the most probable label error first.

    Attributes:
        rows: Each sample's index in the predictions.
        ids: Each sample's id.
        labels: Its given label, as text.
        likelier: Its predicted label, as text. Further down the ranking, the two agree.
        scores: For multiclass and multilabel tasks, 1 minus the predicted probability of the given
            label. Otherwise the absolute residual, in robust standard deviations.
        num_wrong: The estimated number of label errors: 0 without evidence of any, and `None` if
            the model is too inaccurate for an estimate.

    Example:
        >>> from keras_ensemblekit.scoring.predictions import Predictions
        >>> values, task = np.array([[0.9, 0.1], [0.99, 0.01]]), Multiclass(("cat", "dog"))
        >>> suspects = Predictions(["a", "b"], values, task, np.array([0, 1])).suspects()
        >>> suspects.ids[0], suspects.labels[0], suspects.likelier[0]
        ('b', 'dog', 'cat')
    """

    rows: np.ndarray
    ids: list[str]
    labels: list[str]
    likelier: list[str]
    scores: np.ndarray
    num_wrong: int | None

    def write(
        self, path: PathLike, overwrite: bool = False, *, exclude_ids: Collection[str] = ()
    ) -> None:
        """Write a table like a run's `suspects.csv`: `id,label,likelier,score`.

        Args:
            path: The file to write.
            overwrite: Replace `path` if it exists.
            exclude_ids: The ids of samples to leave out, such as those already reviewed.
        """
        excluded = set(map(normalize_unicode, exclude_ids))
        scores = (f"{score:.6g}" for score in self.scores.tolist())
        all_rows = zip(self.ids, self.labels, self.likelier, scores)
        rows = (row for row in all_rows if normalize_unicode(row[0]) not in excluded)
        with atomic_write(check_output_path(path, overwrite)) as temporary_path:
            write_table(temporary_path, ["id", "label", "likelier", "score"], rows)


def find_label_issues(
    y_true: np.ndarray, y_pred: np.ndarray, task: Task, ids: Sequence[str]
) -> Suspects:
    """Rank samples by how strongly the predicted values `y_pred` contradict their labels."""
    # Priors and thresholds serve a metric. The most probable label does not depend on them.
    predicted_labels = task.without_decision_rule().predict_labels(y_pred)
    if isinstance(task, Multiclass | Multilabel):
        likelihoods = compute_label_confidence(y_true, y_pred).astype(float)
        scores = 1 - likelihoods
        order = np.argsort(likelihoods, kind="stable")  # The highest scores all round to 1.
        error_count = _estimate_error_count(y_true, y_pred, predicted_labels)
    else:
        scores = _standardize_residuals(y_true, y_pred, task)
        order = np.argsort(-scores, kind="stable")
        error_count = int(np.sum(scores > _OUTLIER_RESIDUAL))
    return Suspects(
        rows=order,
        ids=[ids[index] for index in order.tolist()],
        labels=task.decode(y_true[order]),
        likelier=task.decode(predicted_labels[order]),
        scores=scores[order],
        num_wrong=error_count,
    )


def compute_label_confidence(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the probability of each class index, or of each multi-hot row's weakest label."""
    if labels.ndim == 2:
        return np.where(labels, probabilities, 1 - probabilities).min(axis=1)
    return probabilities[np.arange(len(labels)), labels]


def _estimate_error_count(
    y_true: np.ndarray, y_pred: np.ndarray, predicted_labels: np.ndarray
) -> int | None:
    disagrees = predicted_labels != y_true
    if y_true.ndim == 2:
        # Missing and spurious labels occur at very different rates, so each gets its own fit.
        masks = [predicted_labels > 0, predicted_labels == 0]
        log_odds = np.abs(scipy.special.logit(y_pred.clip(0, 1)))
        subsets = [(log_odds[mask], disagrees[mask]) for mask in masks if mask.any()]
    else:
        top_two = np.partition(y_pred, -2, axis=1)[:, -2:].astype(float).clip(_MIN_PROBABILITY)
        subsets = [(np.log(top_two[:, 1] / top_two[:, 0]), disagrees)]
    if any(mask.mean() > _MAX_DISAGREEMENT_RATE for _, mask in subsets):
        return None
    return round(sum(_count_persistent_disagreements(*subset) for subset in subsets))


def _count_persistent_disagreements(log_odds: np.ndarray, disagrees: np.ndarray) -> float:
    """Estimate the number of disagreements that would remain at any confidence.

    A model's own errors vanish as its confidence grows, and label errors do not. So the probability
    of a disagreement is fitted as `floor + (1 - floor) * sigmoid(offset - slope * log_odds)`.
    Counting the confident disagreements instead would report label errors for every weak model.
    """
    bins = (log_odds.clip(max=-np.log(_MIN_PROBABILITY)) * _BINS_PER_LOG_ODDS).astype("intp")
    disagreement_counts = np.bincount(bins, disagrees)
    agreement_counts = np.bincount(bins) - disagreement_counts
    bin_centers = (np.arange(len(agreement_counts)) + 0.5) / _BINS_PER_LOG_ODDS
    disagreement_rate = disagrees.mean()

    def compute_negative_log_likelihood(parameters: np.ndarray) -> float:
        persistent_fraction, offset, slope = parameters
        floor = persistent_fraction * disagreement_rate
        probability = floor + (1 - floor) * scipy.special.expit(offset - slope * bin_centers)
        log_probabilities = np.log(np.clip([probability, 1 - probability], _MIN_PROBABILITY, 1))
        return -disagreement_counts @ log_probabilities[0] - agreement_counts @ log_probabilities[1]

    with_floor, without_floor = (
        scipy.optimize.minimize(
            compute_negative_log_likelihood,
            [max_fraction / 2, 0, 1],
            bounds=[(0, max_fraction), (None, None), (_MIN_SLOPE, None)],
        )
        for max_fraction in (1, 0)
    )
    is_significant = without_floor.fun - with_floor.fun > _MIN_LOG_LIKELIHOOD_RATIO
    return with_floor.x[0] * disagreement_counts.sum() if is_significant else 0.0


def _standardize_residuals(y_true: np.ndarray, y_pred: np.ndarray, task: Task) -> np.ndarray:
    """Return each sample's largest residual, divided by the scale among similar predictions."""
    residuals = np.abs(y_pred - y_true.reshape(y_pred.shape)).astype(float)
    scales = np.empty_like(residuals)
    band_count = int(np.clip(len(residuals) // _SAMPLES_PER_BAND, 1, _MAX_BAND_COUNT))
    for column, values in enumerate(y_pred.T):
        for band in np.array_split(np.argsort(values, kind="stable"), band_count):
            scales[band, column] = np.quantile(residuals[band, column], _ONE_SIGMA_QUANTILE)
    if isinstance(task, Ordinal):
        min_scale = _MIN_ORDINAL_SCALE
    else:
        min_scale = residuals.mean(axis=0) / 2 + np.finfo(float).tiny
    return (residuals / np.maximum(scales, min_scale)).max(axis=1)
