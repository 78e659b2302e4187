"""`Evaluation`: the scores and errors of labeled predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from keras_ensemblekit.errors import InputError, check_number
from keras_ensemblekit.scoring.caveats import format_caveats
from keras_ensemblekit.scoring.comparison import Comparison
from keras_ensemblekit.scoring.metrics import formulas, per_class
from keras_ensemblekit.scoring.metrics.intervals import Estimate, format_score
from keras_ensemblekit.scoring.metrics.per_class import ClassScore, ColumnScore
from keras_ensemblekit.scoring.metrics.registry import METRICS, MetricFunction
from keras_ensemblekit.scoring.postprocessing.rejection import summarize_rejections
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.scoring.table import Table
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task

_MAX_JSON_MATRIX_CLASSES = 1000
_DEFERRED_FRACTIONS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
_DEFAULT_METRICS = {
    Multiclass.name: ("accuracy", "macro_f1", "log_loss"),
    Multilabel.name: ("macro_f1", "f2", "roc_auc", "accuracy", "log_loss"),
    Ordinal.name: ("kappa", "accuracy", "mae"),
    Regression.name: ("rmse", "mae"),
}


class Deferral(NamedTuple):
    """The result of `Evaluation.deferring`.

    Attributes:
        confidence: The lowest confidence among the samples that are not deferred.
        accuracy: The accuracy on those samples.

    Example:
        >>> values, task = np.array([[0.9, 0.1], [0.6, 0.4]]), Multiclass(("a", "b"))
        >>> Evaluation(Predictions(["x", "y"], values, task, np.array([0, 1]))).deferring(0.5)
        Deferral(confidence=0.9, accuracy=1.0)
    """

    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`: scores with 95% confidence intervals, and the errors.

    `print` shows `format_summary()`. A result that the task lacks, such as the accuracy of a
    regression, raises an `InputError`.

    Attributes:
        predictions: The predictions, with their targets and caveats.
        seen: The number of images that are known to overlap the model's training set.
        comparison: The paired comparison with a baseline model, if one was given.

    Example:
        >>> values, task = np.array([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]), Multiclass(("a", "b"))
        >>> evaluation = Evaluation(Predictions(["x", "y", "z"], values, task, np.array([0, 1, 1])))
        >>> evaluation.confusion_matrix().tolist(), evaluation.confused_pairs
        ([[1, 0], [1, 1]], [('b', 'a', 1)])
    """

    predictions: Predictions
    seen: int = 0
    comparison: Comparison | None = None

    def __str__(self) -> str:
        return self.format_summary()

    @property
    def task(self) -> Task:
        """The task, with the model's decision rule."""
        return self.predictions.task

    @property
    def ids(self) -> list[str]:
        """An id for each sample."""
        return self.predictions.ids

    @property
    def class_names(self) -> list[str]:
        """The classes, labels, ordinal levels or regression targets, in order."""
        return self.predictions.class_names

    @property
    def labels(self) -> np.ndarray:
        """The targets in the task's form, such as class indices."""
        return self.predictions.y_true

    @property
    def predicted(self) -> np.ndarray:
        """The predicted labels, in the form of `labels`."""
        return self.predictions.decisions

    @property
    def probabilities(self) -> np.ndarray:
        """The predicted values, of shape `(samples, outputs)`."""
        return self.predictions.values

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each sample's predicted class, or of its least certain label."""
        return self.predictions.confidence

    @property
    def accuracy(self) -> Estimate:
        """The fraction of samples whose predicted labels are all correct."""
        return self.score("accuracy")

    @property
    def log_loss(self) -> Estimate:
        """The mean negative log-likelihood of the targets."""
        return self.score("log_loss")

    def score(self, metric: str | MetricFunction | None = None) -> Estimate:
        """Score the predictions.

        Args:
            metric: A name, or a function `(y_true, y_pred)`. Default: the primary metric.

        Returns:
            The `value`, with the bounds `low` and `high` of its 95% confidence interval.
        """
        return self.predictions.score(metric)

    def scores(self, metrics: Sequence[str] = ()) -> Table:
        """Score the predictions by the default metrics of their task.

        Args:
            metrics: The names of further metrics, which are listed first.

        Returns:
            A row for each metric, with the baseline of a constant prediction.
        """
        table = Table([("metric", "score (95% CI)", "constant baseline")])
        for name in self._list_metric_names(metrics):
            baseline = format_score(self.predictions.constant_score(name))
            table.append((METRICS[name].title, str(self.score(name)), baseline))
        return table

    @cached_property
    def per_class(self) -> list[ClassScore]:
        """The scores of each label, or of each class or level that occurs or is predicted."""
        check_task(self.task, "`per_class`", Multiclass, Multilabel, Ordinal)
        return per_class.compute_class_scores(self.labels, self.predicted, self.task)

    @property
    def macro(self) -> ClassScore:
        """The unweighted mean of `per_class`."""
        scores = [(score.precision, score.recall, score.f1) for score in self.per_class]
        precision, recall, f1 = np.mean(scores, axis=0).tolist()
        return ClassScore("macro average", precision, recall, f1, len(self.predictions))

    @property
    def per_column(self) -> list[ColumnScore]:
        """The scores of each regression target."""
        check_task(self.task, "`per_column`", Regression)
        return per_class.compute_column_scores(self.labels, self.probabilities, self.task)

    def confusion_matrix(self, classes: np.ndarray | None = None) -> np.ndarray:
        """Count the samples by their true and their predicted class.

        Args:
            classes: The indices of the classes to count. Default: all.

        Returns:
            A matrix with a row for each true class, and a column for each predicted class.
        """
        check_task(self.task, "A confusion matrix", Multiclass, Ordinal)
        class_count = len(self.class_names)
        indices = np.arange(class_count) if classes is None else classes
        return per_class.compute_confusion_matrix(self.labels, self.predicted, class_count, indices)

    def deferring(self, share: float) -> Deferral:
        """Defer the least confident predictions, for example to manual review.

        Args:
            share: The fraction of the samples to defer, from 0 to 1.

        Returns:
            The `confidence` below which a sample is deferred, and the `accuracy` on the others.
        """
        indices = self._select_confident_indices(check_number("share", share, 0, 1))
        accuracy = self.predictions.is_correct[indices].mean()
        return Deferral(float(self.confidence[indices[0]]), float(accuracy))

    @property
    def deferral_table(self) -> Table:
        """`deferring` for several fractions, with confidence intervals."""
        table = Table([("deferred", "threshold", "accuracy of the rest (95% CI)")])
        for fraction in _DEFERRED_FRACTIONS:
            indices = self._select_confident_indices(fraction)
            accuracy = self.predictions.select_samples(indices).score("accuracy")
            table.append((f"{fraction:.0%}", f"{self.confidence[indices[0]]:.4f}", str(accuracy)))
        return table

    @cached_property
    def mistakes(self) -> np.ndarray:
        """The indices of the errors, by descending confidence (multiclass) or residual."""
        if isinstance(self.task, Multiclass):
            severity = self.confidence
        else:
            residuals = formulas.compute_residuals(self.labels, self.probabilities, self.task)
            severity = np.abs(residuals).max(axis=1)
        error_indices = np.flatnonzero(~self.predictions.is_correct)
        return error_indices[np.argsort(-severity[error_indices], kind="stable")]

    @property
    def confused_pairs(self) -> list[tuple[str, str, int]]:
        """`(true class, predicted class, count)` for the errors, the most frequent first."""
        check_task(self.task, "`confused_pairs`", Multiclass, Ordinal)
        pairs = zip(*(self.task.decode(y[self.mistakes]) for y in (self.labels, self.predicted)))
        return [(true, other, count) for (true, other), count in Counter(pairs).most_common()]

    @property
    def false_positive_counts(self) -> list[tuple[str, int]]:
        """`(predicted class, count)` for the errors, the most frequent first."""
        check_task(self.task, "`false_positive_counts`", Multiclass, Ordinal)
        return Counter(self.task.decode(self.predicted[self.mistakes])).most_common()

    @property
    def table(self) -> Table:
        """A row for each class, label, ordinal level or regression target."""
        if isinstance(self.task, Regression):
            rows = ((name, *map(format_score, scores)) for name, *scores in self.per_column)
            return Table([("column", "RMSE", "MAE", "R²"), *rows])
        noun = {Multilabel.name: "label", Ordinal.name: "level"}.get(self.task.name, "class")
        table = Table([(noun, "precision", "recall", "F1", "images")])
        for name, *scores, support in [*self.per_class, self.macro]:
            table.append((name, *(f"{score:.3f}" for score in scores), str(support)))
        return table

    def format_summary(self, metrics: Sequence[str] = ()) -> str:
        """Format what `ensemblekit evaluate` prints.

        Args:
            metrics: The names of metrics to add to the default ones.

        Returns:
            `table`, `scores(metrics)` with its caveats, and the comparison if there is one.
        """
        score_lines = [
            str(self.scores(metrics)),
            *summarize_rejections(self.predictions).format_lines(),
            *format_caveats(self.predictions.all_caveats),
        ]
        sections = [self.table, "\n".join(score_lines), self.comparison]
        return "\n\n".join(str(section) for section in sections if section is not None)

    def as_dict(self, metrics: Sequence[str] = ()) -> dict[str, Any]:
        """Collect what `ensemblekit evaluate --json` prints.

        Args:
            metrics: The names of metrics to add to the default ones. Each value is under its own
                name, and under `"scores"` with its interval and its `"constant"` baseline.

        Returns:
            JSON values by name, with `None` for an undefined score.
        """
        names = self._list_metric_names(metrics)
        scores = {
            name: {**self.score(name)._asdict(), "constant": self.predictions.constant_score(name)}
            for name in names
        }
        result: dict[str, Any] = {
            "images": len(self.predictions),
            "seen_images": self.seen,
            "task": self.task.name,
            "metric": names[0],
            **{name: score["value"] for name, score in scores.items()},
            "scores": scores,
            "caveats": [caveat._asdict() for caveat in self.predictions.all_caveats],
            **summarize_rejections(self.predictions).to_dict(),
            "class_names": self.class_names,
        }
        if self.comparison is not None:
            result["comparison"] = self.comparison.to_dict()
        if isinstance(self.task, Regression):
            result["per_column"] = [score._asdict() for score in self.per_column]
            return _replace_nan(result)
        is_small = len(self.class_names) <= _MAX_JSON_MATRIX_CLASSES
        has_matrix = is_small and not isinstance(self.task, Multilabel)
        return _replace_nan(result) | {
            "accuracy_margin": self.accuracy.margin,
            "macro_precision": self.macro.precision,
            "macro_recall": self.macro.recall,
            "macro_f1": self.macro.f1,
            "per_class": [score._asdict() for score in self.per_class],
            "confusion_matrix": self.confusion_matrix().tolist() if has_matrix else None,
        }

    @cached_property
    def _confidence_order(self) -> np.ndarray:
        # Shuffle first, or ties would be ordered by class.
        indices = np.random.default_rng(0).permutation(len(self.ids))
        return indices[np.argsort(self.confidence[indices], kind="stable")]

    def _select_confident_indices(self, deferred_fraction: float) -> np.ndarray:
        """Return the samples that are not deferred, by ascending confidence: at least one."""
        sample_count = len(self.ids)
        return self._confidence_order[
            min(int(deferred_fraction * sample_count), sample_count - 1) :
        ]

    def _list_metric_names(self, metrics: Sequence[str]) -> list[str]:
        """Return `metrics`, the primary metric and the task's defaults, without repeats."""
        defaults = _DEFAULT_METRICS[self.task.name]
        return list(dict.fromkeys([*metrics, self.predictions.metric, *defaults]))


def check_task(task: Task, subject: str, *task_classes: type[Task]) -> None:
    """Raise an `InputError` about `subject` unless `task` is one of `task_classes`."""
    if not isinstance(task, task_classes):
        names = " or ".join(task_class.name for task_class in task_classes)
        raise InputError(f"{subject} needs the task {names}. Received: task={task.name!r}")


def _replace_nan(data: Any) -> Any:
    """Return nested `data` with `None` for NaN, which JSON lacks."""
    if isinstance(data, dict):
        return {key: _replace_nan(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_replace_nan(value) for value in data]
    return None if isinstance(data, float) and np.isnan(data) else data
