"""The built-in metrics by name, and an adapter for user-defined metric functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_ensemblekit.errors import check_choice
from keras_ensemblekit.scoring.metrics import formulas, intervals
from keras_ensemblekit.scoring.metrics.intervals import Estimate, Score
from keras_ensemblekit.tasks import Multiclass, Task

# Called with `(y_true, y_pred)`, and with `sample_weight` if the samples have weights.
type MetricFunction = Callable[..., float]
type Formula = Callable[[np.ndarray, np.ndarray, np.ndarray, Task], Score]

HIGHER_IS_BETTER = 1
LOWER_IS_BETTER = -1
_BOOTSTRAP_RESAMPLES = 100


@dataclass(frozen=True, kw_only=True)
class BuiltInMetric:
    """A metric with an analytic confidence interval.

    Attributes:
        name: The value of `metric=` that selects it.
        title: Its name in sentences and tables.
        sign: `HIGHER_IS_BETTER` or `LOWER_IS_BETTER`.
        formula: A function of `formulas`.
        compute_interval: A function of `intervals`.
        uses_predicted_labels: Whether `y_pred` holds predicted labels and not predicted values.
            Only such a metric depends on priors, thresholds and cut points.
    """

    name: str
    title: str
    sign: int
    formula: Formula
    compute_interval: Callable[[Score], Estimate]
    uses_predicted_labels: bool = False

    def compute_score(
        self,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        task: Task,
        sample_weight: np.ndarray | None = None,
    ) -> Score:
        """Return the value with its influence values."""
        weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
        return self.formula(y_true, y_pred, weights / weights.sum(), task)

    def compute_value(
        self,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        task: Task,
        sample_weight: np.ndarray | None = None,
    ) -> float:
        """Return the value alone."""
        return self.compute_score(y_true, y_pred, task, sample_weight).value

    def estimate_value(
        self, y_true: np.ndarray, y_pred: np.ndarray, task: Task, groups: np.ndarray | None = None
    ) -> Estimate:
        """Return the value with its confidence interval."""
        score = self.compute_score(y_true, y_pred, task)
        return self.compute_interval(intervals.pool_by_group(score, groups))

    def estimate_gain(
        self,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        y_reference: np.ndarray,
        task: Task,
        *,
        sample_weight: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Estimate:
        """Return the paired improvement of `y_pred` over `y_reference`. Positive is better."""
        score, reference = (
            intervals.pool_by_group(self.compute_score(y_true, y, task, sample_weight), groups)
            for y in (y_pred, y_reference)
        )
        return self.compare_scores(score, reference)

    def compare_scores(self, score: Score, reference: Score) -> Estimate:
        """Return the paired improvement of `score` over `reference`. Positive is better."""
        first, second = (score, reference) if self.sign == HIGHER_IS_BETTER else (reference, score)
        min_step = first.error_step if self.uses_predicted_labels else 0
        return intervals.compute_paired_difference(first, second, min_step)


@dataclass(frozen=True)
class FunctionMetric:
    """A user-defined function with the interface of `BuiltInMetric`, and bootstrap intervals.

    Attributes:
        function: The user's function.
        sign: `HIGHER_IS_BETTER` or `LOWER_IS_BETTER`.
        columns: The columns of `y_pred` that `function` receives: one, or all.
    """

    function: MetricFunction
    sign: int
    columns: int | slice
    uses_predicted_labels = False

    @classmethod
    def from_function(cls, function: MetricFunction, y_true: np.ndarray, task: Task) -> Self:
        """Infer the direction and input form of `function` from correct and incorrect values."""
        correct = formulas.compute_ideal_values(y_true, task).astype(float)
        if isinstance(task, Multiclass):
            incorrect = np.roll(correct, 1, axis=1)
        else:
            incorrect = correct.max() + correct.min() - correct

        def infer_sign(columns: int | slice) -> int:
            probe = cls(function, HIGHER_IS_BETTER, columns)
            best, worst = (probe.compute_value(y_true, y, task) for y in (correct, incorrect))
            return HIGHER_IS_BETTER if best >= worst else LOWER_IS_BETTER

        columns = 0 if task.output_count == 1 else slice(None)
        try:
            return cls(function, infer_sign(columns), columns)
        except ValueError:
            if not (isinstance(task, Multiclass) and task.output_count == 2):
                raise
            # scikit-learn's binary metrics take only the positive class's column.
            return cls(function, infer_sign(1), columns=1)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "metric")

    title = name

    def compute_value(
        self,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        task: Task,
        sample_weight: np.ndarray | None = None,
    ) -> float:
        y_pred = y_pred[:, self.columns]
        if y_true.dtype == bool:
            y_true = y_true.astype(float)
        if y_pred.ndim == 1:
            y_true = y_true.ravel()
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        return float(self.function(y_true, y_pred, **options))

    def estimate_value(
        self, y_true: np.ndarray, y_pred: np.ndarray, task: Task, groups: np.ndarray | None = None
    ) -> Estimate:
        def compute_value(indices: np.ndarray) -> float:
            return self.compute_value(y_true[indices], y_pred[indices], task)

        return _bootstrap_statistic(compute_value, len(y_true), groups)

    def estimate_gain(
        self,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        y_reference: np.ndarray,
        task: Task,
        *,
        sample_weight: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Estimate:
        def compute_gain(indices: np.ndarray) -> float:
            weights = None if sample_weight is None else sample_weight[indices]
            value, reference = (
                self.compute_value(y_true[indices], y[indices], task, weights)
                for y in (y_pred, y_reference)
            )
            return self.sign * (value - reference)

        return _bootstrap_statistic(compute_gain, len(y_true), groups)


type Metric = BuiltInMetric | FunctionMetric


def _define_score(
    name: str,
    title: str,
    formula: Formula,
    *,
    compute_interval: Callable[[Score], Estimate] = intervals.compute_proportion_interval,
    uses_predicted_labels: bool = True,
) -> BuiltInMetric:
    return BuiltInMetric(
        name=name,
        title=title,
        sign=HIGHER_IS_BETTER,
        formula=formula,
        compute_interval=compute_interval,
        uses_predicted_labels=uses_predicted_labels,
    )


def _define_loss(name: str, title: str, formula: Formula) -> BuiltInMetric:
    return BuiltInMetric(
        name=name,
        title=title,
        sign=LOWER_IS_BETTER,
        formula=formula,
        compute_interval=intervals.compute_loss_interval,
    )


METRICS = {
    metric.name: metric
    for metric in (
        _define_score("accuracy", "accuracy", formulas.compute_accuracy),
        _define_score("balanced_accuracy", "balanced accuracy", formulas.compute_balanced_accuracy),
        _define_score("macro_f1", "macro F1", formulas.compute_macro_f1),
        _define_score("f2", "F2", formulas.compute_f2),
        _define_score(
            "kappa",
            "kappa",
            formulas.compute_kappa,
            compute_interval=intervals.compute_agreement_interval,
        ),
        _define_score("roc_auc", "ROC AUC", formulas.compute_roc_auc, uses_predicted_labels=False),
        _define_loss("log_loss", "log loss", formulas.compute_log_loss),
        _define_loss("brier", "Brier score", formulas.compute_brier),
        _define_loss("rmse", "RMSE", formulas.compute_rmse),
        _define_loss("mae", "MAE", formulas.compute_mae),
        _define_loss("mse", "MSE", formulas.compute_mse),
    )
}


def get_metric(metric: str | MetricFunction, y_true: np.ndarray, task: Task) -> Metric:
    """Return the `Metric` for a name or a function. A name must be valid for `task`."""
    if callable(metric):
        return FunctionMetric.from_function(metric, y_true, task)
    check_choice("metric", metric, METRICS)
    task.with_metric(metric)  # Raises for a metric of another task.
    return METRICS[metric]


def _bootstrap_statistic(
    statistic: Callable[[np.ndarray], float], sample_count: int, groups: np.ndarray | None
) -> Estimate:
    """Return `statistic(sample_indices)` with its interval, by resampling entire groups."""
    from scipy.stats import bootstrap  # Importing it takes half a second.

    sample_indices = np.arange(sample_count)
    group_indices = sample_indices if groups is None else groups

    def compute_on_groups(resampled_groups: np.ndarray) -> float:
        repeat_counts = np.bincount(resampled_groups, minlength=len(resampled_groups))
        return statistic(sample_indices.repeat(repeat_counts[group_indices]))

    result = bootstrap(
        (np.unique(group_indices),),
        compute_on_groups,
        n_resamples=_BOOTSTRAP_RESAMPLES,
        batch=1,
        method="percentile",
        rng=0,
    )
    standard_error = float(np.nanstd(result.bootstrap_distribution))
    return intervals.compute_normal_interval(statistic(sample_indices), standard_error)
