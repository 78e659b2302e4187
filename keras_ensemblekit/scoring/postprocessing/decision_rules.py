"""Decision rules: class priors, label thresholds and ordinal cut points, tuned for a metric.

On a few hundred samples, the best single threshold mostly fits sampling noise. So no parameter is
tuned on its own: each task defines a few one-dimensional paths of rules from statistics of all
samples, and the search only chooses a point on one of them. A rule is scored by its gain minus a
multiple of its standard error, which keeps the default rule unless the evidence is clear.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from keras_ensemblekit.scoring.metrics.intervals import Z_95, Score
from keras_ensemblekit.scoring.metrics.registry import METRICS, BuiltInMetric
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Task

type RulePath = list[Task]  # Adjacent rules predict almost the same labels.

# The number of standard errors that is subtracted from a gain. For the listed metrics the default
# rule is suboptimal even for a calibrated model, so they need less evidence.
_PENALTY_BY_METRIC = {"balanced_accuracy": 0.4, "f2": 0.4}
_DEFAULT_PENALTY = 1.0
_SMOOTHING_KERNEL = np.array([1, 2, 3, 2, 1]) / 9

_LOG_ODDS_SHIFTS = np.linspace(-6, 6, 37)
_THRESHOLD_SHIFTS = np.linspace(-3.5, 2, 17)
_PRIOR_POWERS = np.linspace(0, 1.5, 11)
_CUT_POINT_STEPS = np.linspace(0, 1.5, 7)

_PSEUDO_COUNT = 5  # A class with this many samples gets half of its correction.
_BALANCING_ITERATIONS = 12
_MAX_LOGIT = 16
_BINS_PER_LOGIT = 4
_CALIBRATION_PENALTY = np.array([4.0, 2.0])  # L2: slope toward 1, and offset toward 0.
_MIN_SLOPE = 0.05
_NEWTON_STEPS = 20


@dataclass(frozen=True)
class DecisionRule:
    """The `Postprocessor` that turns predicted values into predicted labels.

    Attributes:
        task: The task, which holds and stores the priors, thresholds or cut points.
    """

    task: Task

    @property
    def metric(self) -> BuiltInMetric | None:
        """The metric that `fit` optimizes, or `None` if it keeps the default rule."""
        if isinstance(self.task, Multiclass) and self.task.metric is None:
            return None
        metric = METRICS[self.task.metric or self.task.metrics[0]]
        return metric if metric.uses_predicted_labels else None

    def fit(self, predictions: Predictions) -> Self:
        """Return the rule that is expected to score best on new samples."""
        default_task = self.task.without_decision_rule()
        metric = self.metric
        if metric is None or len(predictions) < 2:
            return replace(self, task=default_task)
        subset = predictions.select_search_subset()

        def score_rule(task: Task) -> Score:
            return metric.compute_score(subset.y_true, task.predict_labels(subset.values), task)

        default_score = score_rule(default_task)
        penalty = _PENALTY_BY_METRIC.get(metric.name, _DEFAULT_PENALTY)

        def compute_penalized_gain(task: Task) -> float:
            gain = metric.compare_scores(score_rule(task), default_score)
            return gain.value - penalty * gain.margin / Z_95

        best_task, best_gain = default_task, 0.0
        for path in _generate_rule_paths(predictions, default_task, metric):
            gains = _smooth_gains([compute_penalized_gain(task) for task in path])
            if gains.max() > best_gain:
                best_task, best_gain = path[_find_peak_center(gains)], gains.max()
        return replace(self, task=best_task)

    def apply(self, predictions: Predictions) -> Predictions:
        """Return `predictions` with the labels that this rule predicts."""
        return replace(predictions, task=self.task, fold_decisions=None)


def refit_decision_rule(predictions: Predictions) -> Predictions:
    """Return `predictions` under a decision rule that is fitted to them."""
    return DecisionRule(predictions.task).fit(predictions).apply(predictions)


def _smooth_gains(gains: list[float]) -> np.ndarray:
    padded = np.pad(gains, len(_SMOOTHING_KERNEL) // 2, mode="reflect")
    return np.convolve(padded, _SMOOTHING_KERNEL, mode="valid")


def _find_peak_center(gains: np.ndarray) -> int:
    peak_indices = np.flatnonzero(np.isclose(gains, gains.max(), rtol=0, atol=1e-12))
    return int(peak_indices[len(peak_indices) // 2])


def _generate_rule_paths(
    predictions: Predictions, task: Task, metric: BuiltInMetric
) -> Iterator[RulePath]:
    if isinstance(task, Multiclass):
        for path in _generate_prior_paths(predictions, metric):
            yield [replace(task, priors=tuple(priors)) for priors in path.tolist()]
    elif isinstance(task, Multilabel):
        for path in _generate_threshold_paths(predictions, metric):
            yield [replace(task, thresholds=tuple(thresholds)) for thresholds in path.tolist()]
    elif isinstance(task, Ordinal):
        for path in _generate_cut_point_paths(predictions):
            yield [replace(task, cut_points=tuple(cut_points)) for cut_points in path.tolist()]


def _generate_prior_paths(predictions: Predictions, metric: BuiltInMetric) -> Iterator[np.ndarray]:
    """Yield priors that favor rare classes, without and with a correction of the model's bias."""
    if predictions.task.output_count == 2 and metric.name == "f2":
        # The positive class may be the majority.
        yield special.expit(np.outer(_LOG_ODDS_SHIFTS, [-1, 1]))
        return
    counts = predictions.class_counts + 1.0
    inverse_frequencies = (counts / counts.mean()) ** -_PRIOR_POWERS[:, None]
    yield inverse_frequencies
    yield inverse_frequencies * _compute_balancing_priors(predictions)


def _compute_balancing_priors(predictions: Predictions) -> np.ndarray:
    """Return priors under which each class's expected count is about its observed count."""
    values, counts = predictions.values, predictions.class_counts
    priors = np.ones(len(counts), values.dtype)
    for _ in range(_BALANCING_ITERATIONS):
        expected_counts = priors * (1 / (values @ priors) @ values)
        priors *= (counts + _PSEUDO_COUNT) / (expected_counts + _PSEUDO_COUNT * priors)
    return priors


def _generate_threshold_paths(
    predictions: Predictions, metric: BuiltInMetric
) -> Iterator[np.ndarray]:
    """Yield one threshold for all labels, then per-label optima for calibrated probabilities."""
    shifts = _THRESHOLD_SHIFTS[:, None]
    yield special.expit(shifts + np.zeros(predictions.task.output_count))

    logits, sample_counts, positive_counts = _compute_logit_histograms(predictions)
    slopes, offsets = _fit_platt_scaling(logits, sample_counts, positive_counts)
    expected_positives = sample_counts * special.expit(np.outer(slopes, logits) + offsets[:, None])
    if metric.name == "macro_f1":  # The optimal threshold is half of the F1 that it reaches.
        true_positives = expected_positives[:, ::-1].cumsum(axis=1)
        predicted_positives = sample_counts[:, ::-1].cumsum(axis=1)
        optima = (true_positives / (predicted_positives + true_positives[:, -1:])).max(axis=1)
    elif metric.name == "balanced_accuracy":
        optima = expected_positives.sum(axis=1) / len(predictions)
    else:
        optima = np.full(len(slopes), 0.5)
    yield special.expit((special.logit(optima) + shifts - offsets) / slopes)


def _compute_logit_histograms(
    predictions: Predictions,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the bins' logits, and the sample count and positive count of each label and bin."""
    max_bin = _MAX_LOGIT * _BINS_PER_LOGIT
    logits = np.arange(-max_bin, max_bin + 1) / _BINS_PER_LOGIT
    values = predictions.values.clip(0, 1)
    with np.errstate(divide="ignore"):
        scaled_logits = np.log(values / (1 - values)) * _BINS_PER_LOGIT
    shape = (predictions.task.output_count, len(logits))
    bins = scaled_logits.round().clip(-max_bin, max_bin).astype("intp")
    bins += max_bin + len(logits) * np.arange(shape[0])
    sample_counts = np.bincount(bins.ravel(), minlength=np.prod(shape))
    positive_counts = np.bincount(bins[predictions.y_true], minlength=np.prod(shape))
    return logits, sample_counts.reshape(shape), positive_counts.reshape(shape)


def _fit_platt_scaling(
    logits: np.ndarray, sample_counts: np.ndarray, positive_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's slope and offset, regularized toward the identity."""
    features = np.stack([logits, np.ones_like(logits)], axis=1)
    parameters = np.zeros((len(sample_counts), 2))
    identity = np.array([1.0, 0.0])
    for _ in range(_NEWTON_STEPS):
        probabilities = special.expit(parameters @ features.T)
        gradients = (sample_counts * probabilities - positive_counts) @ features
        gradients += _CALIBRATION_PENALTY * (parameters - identity)
        variances = sample_counts * probabilities * (1 - probabilities)
        hessians = (features.T * variances[:, None]) @ features + np.diag(_CALIBRATION_PENALTY)
        parameters -= np.linalg.solve(hessians, gradients[..., None])[..., 0]
    return parameters[:, 0].clip(_MIN_SLOPE), parameters[:, 1]


def _generate_cut_point_paths(predictions: Predictions) -> Iterator[np.ndarray]:
    """Yield paths from the midpoints toward the levels' quantiles, and toward their means."""
    values, counts = predictions.values[:, 0], predictions.class_counts
    levels, has_support = np.arange(len(counts)), counts > 0
    midpoints = levels[:-1] + 0.5
    quantile_cuts = np.quantile(values, counts.cumsum()[:-1] / len(values))
    means = np.bincount(predictions.y_true, values, len(counts))[has_support] / counts[has_support]
    mean_cuts = np.interp(midpoints, levels[has_support], means)
    for cuts in (quantile_cuts, mean_cuts):
        yield np.sort(midpoints + np.outer(_CUT_POINT_STEPS, cuts - midpoints), axis=1)
