"""`Predictions`: a model's predicted values, with the targets where they are known."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from keras_ensemblekit.data.sources.tables import write_table
from keras_ensemblekit.diagnostics.label_issues import (
    Suspects,
    compute_label_confidence,
    find_label_issues,
)
from keras_ensemblekit.errors import InputError, check_argument, check_choice
from keras_ensemblekit.scoring.caveats import Caveat, find_class_caveats
from keras_ensemblekit.scoring.metrics import baseline, formulas
from keras_ensemblekit.scoring.metrics.intervals import Estimate
from keras_ensemblekit.scoring.metrics.registry import METRICS, Metric, MetricFunction, get_metric
from keras_ensemblekit.scoring.sampling import subsample_indices
from keras_ensemblekit.scoring.submission import (
    SampleSubmission,
    format_numbers,
    read_sample_submission,
)
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task
from keras_ensemblekit.utils.files import PathLike, atomic_write, check_output_path

logger = logging.getLogger(__name__)

_MAJORITY_CLASS_FRACTION = 0.8  # From here on, accuracy says little about the other classes.
_MAX_OUT_OF_FOLD_COLUMNS = 200  # A wider table would take gigabytes and minutes to write.


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """A model's predicted values for some samples, with their targets where those are known.

    Each argument is also an attribute.

    Args:
        ids: An id for each sample.
        values: An array of shape `(samples, outputs)`: a probability for each class or label, one
            number on an ordinal scale, or a number for each regression target. Two classes have
            two columns.
        task: What the values mean, and how they become predicted labels.
        targets: The true labels in the form of `task`, or `None`.
        folds: Each sample's validation fold, or `None`.
        fold_decisions: Predicted labels that replace those of `task`, where each fold had its own
            decision rule.
        groups: Each sample's group, such as its patient, or `None`. Confidence intervals allow
            for correlation within a group. The attribute holds group indices from 0.
        caveats: Reasons why scores of these predictions may overestimate the model.
        details: Further per-sample arrays by column name, which postprocessors add.
        embeddings: Each sample's embedding, if `predict` was asked for them.

    Example:
        >>> values = np.array([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
        >>> task = Multiclass(("cat", "dog"))
        >>> predictions = Predictions(["a", "b", "c"], values, task, targets=np.array([0, 1, 1]))
        >>> predictions.labels
        ['cat', 'dog', 'cat']
        >>> print(predictions.score("accuracy"))
        0.6667 (0.2077 to 0.9385)
    """

    ids: list[str]
    values: np.ndarray
    task: Task
    targets: np.ndarray | None = None
    folds: np.ndarray | None = None
    fold_decisions: np.ndarray | None = None
    groups: np.ndarray | None = None
    _: KW_ONLY
    caveats: tuple[Caveat, ...] = ()
    details: Mapping[str, np.ndarray] = field(default_factory=dict)
    embeddings: np.ndarray | None = None

    def __post_init__(self) -> None:
        shape = (len(self.ids), self.task.output_count)
        check_argument(self.values.shape == shape, "values", f"of shape {shape}", self.values.shape)
        for name, array in {"targets": self.targets, "groups": self.groups, **self.details}.items():
            length = len(self) if array is None else len(array)
            check_argument(length == len(self), name, f"of length {len(self)}, like `ids`", length)
        float_values = self.values.astype(np.result_type(self.values, "float32"), copy=False)
        object.__setattr__(self, "values", float_values)
        if self.groups is not None:
            names, group_indices = np.unique(self.groups, return_inverse=True)
            object.__setattr__(self, "groups", group_indices if len(names) > 1 else None)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Predictions: {len(self)} samples, {self.task.name}>"

    @property
    def probabilities(self) -> np.ndarray:
        """`values`, under the usual name for classification."""
        return self.values

    @property
    def class_names(self) -> list[str]:
        """The classes, labels, ordinal levels or regression targets. Unnamed ones count from 0."""
        return list(self.task.class_names)

    @cached_property
    def decisions(self) -> np.ndarray:
        """The predicted label of each sample, in the form of the targets."""
        if self.fold_decisions is not None:
            return self.fold_decisions
        return self.task.predict_labels(self.values)

    @property
    def labels(self) -> list[str]:
        """The predicted labels as text."""
        return self.task.decode(self.decisions)

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each sample's predicted class, or of its least certain label."""
        if not isinstance(self.task, Multiclass | Multilabel):
            raise InputError(f"Confidence is undefined for the task {self.task.name!r}.")
        return compute_label_confidence(self.decisions, self.values)

    @cached_property
    def y_true(self) -> np.ndarray:
        """`targets`, or an `InputError` without them. Multilabel targets are boolean."""
        if self.targets is None:
            raise InputError("These predictions have no labels to be scored against.")
        return self.targets > 0.5 if isinstance(self.task, Multilabel) else self.targets

    @cached_property
    def is_correct(self) -> np.ndarray:
        """Whether all predicted labels of each sample equal its targets."""
        return formulas.compute_correct_mask(self.y_true, self.decisions)

    @property
    def class_counts(self) -> np.ndarray:
        """The number of samples that have each class, label or ordinal level."""
        return formulas.count_classes(self.y_true, self.task)

    @property
    def all_caveats(self) -> tuple[Caveat, ...]:
        """`caveats`, and one for the classes that no sample has."""
        if isinstance(self.task, Regression):
            return self.caveats
        missing = [name for name, count in zip(self.class_names, self.class_counts) if not count]
        return self.caveats + find_class_caveats(missing)

    @property
    def metric(self) -> str:
        """The name of the primary metric: the requested one, or the default for these targets."""
        if self.task.metric:
            return self.task.metric
        if isinstance(self.task, Multiclass):
            majority_fraction = self.class_counts.max() / len(self)
            if _MAJORITY_CLASS_FRACTION <= majority_fraction < 1:
                return "roc_auc"
        return self.task.metrics[0]

    @property
    def is_near_chance(self) -> bool:
        """Whether the predicted values are no better than chance."""
        subset = self.select_search_subset()
        return baseline.is_near_chance(subset.y_true, subset.values, self.task)

    def select_samples(self, selection: np.ndarray | slice) -> Self:
        """Return a subset of the samples.

        Args:
            selection: A slice, a mask or sample indices.

        Returns:
            Their `Predictions`.
        """
        arrays = {
            name: array[selection]
            for name in ("values", "targets", "folds", "fold_decisions", "groups", "embeddings")
            if (array := getattr(self, name)) is not None
        }
        return replace(
            self,
            ids=[self.ids[index] for index in np.arange(len(self))[selection].tolist()],
            details={name: array[selection] for name, array in self.details.items()},
            **arrays,
        )

    def select_search_subset(self) -> Self:
        """Return few enough samples for a search, as independent samples.

        Returns:
            `Predictions` without groups, since a few large groups can show no significant effect.
        """
        indices = subsample_indices(np.arange(len(self)), self.task.output_count)
        ungrouped = replace(self, groups=None)
        return ungrouped if len(indices) == len(self) else ungrouped.select_samples(indices)

    def replace_values(self, values: np.ndarray) -> Self:
        """Return another model's predictions for the same samples.

        Args:
            values: That model's values, in the shape of these.

        Returns:
            `Predictions` with the same ids, task, targets, folds, groups and caveats.
        """
        return replace(self, values=values, fold_decisions=None, details={}, embeddings=None)

    def get_y_pred(self, metric: Metric) -> np.ndarray:
        """Return the array that a metric scores.

        Args:
            metric: A `Metric`.

        Returns:
            `decisions` or `values`.
        """
        return self.decisions if metric.uses_predicted_labels else self.values

    def score(self, metric: str | MetricFunction | None = None) -> Estimate:
        """Score the predictions against their targets.

        Args:
            metric: A name, or a function `(y_true, y_pred)`. Default: the primary metric.

        Returns:
            The `value`, with the bounds `low` and `high` of its 95% confidence interval.
        """
        key = metric or self.metric
        if key not in self._score_cache:
            self._score_cache[key] = estimate_metric(get_metric(key, self.y_true, self.task), self)
        return self._score_cache[key]

    def constant_score(self, metric: str | None = None) -> float:
        """Compute the baseline: the score of the best constant prediction.

        Args:
            metric: A name. Default: the primary metric.

        Returns:
            The score that any useful model must beat.
        """
        metric = metric or self.metric
        check_choice("metric", metric, self.task.metrics)
        return baseline.compute_baseline_score(self.y_true, self.task, METRICS[metric])

    def compute_summary_scores(self) -> dict[str, float]:
        """Compute the accuracy, the loss and the primary metric, where the task has them.

        Returns:
            Each value, by the name of its metric.
        """
        names = ("accuracy", self.task.loss_metric, self.metric)
        return {name: self.score(name).value for name in names if name in self.task.metrics}

    def suspects(self) -> Suspects:
        """Rank the samples as label issues. The model must not have trained on them.

        Returns:
            All samples, the most probable label issue first.
        """
        return self._label_issues

    def to_csv(
        self,
        path: PathLike,
        *,
        like: PathLike | SampleSubmission | None = None,
        probabilities: bool = False,
        details: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write `id,label`, or a competition's submission.

        Args:
            path: The file to write.
            like: A sample submission, whose header, ids, order and value type are followed.
            probabilities: Add a column for each class. With `like`, write probabilities where
                the sample submission could mean either probabilities or labels.
            details: Add `confidence` for classification, and the columns of `self.details`.
            overwrite: Replace `path` if it exists.
        """
        check_argument(like is None or not details, "details", "False with `like`", details)
        path = check_output_path(path, overwrite)
        if like is None:
            columns = {"id": self.ids, "label": self.labels}
            if details:
                columns |= self._format_details()
            header = [*columns, *(self._get_value_names() if probabilities else [])]
            with atomic_write(path) as temporary_path:
                write_table(temporary_path, header, self._generate_rows(columns, probabilities))
            return
        sample = like if isinstance(like, SampleSubmission) else read_sample_submission(like)
        submission = sample.match_model(self.task, self.ids, probabilities)
        with atomic_write(path) as temporary_path:
            submission.write(temporary_path, self.values, self.decisions)
        logger.info(submission.description)

    def write_out_of_fold(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a table like a run's `oof.csv`: `id,fold,label,predicted`, and the values.

        Args:
            path: The file to write.
            overwrite: Replace `path` if it exists.
        """
        columns = {
            "id": self.ids,
            "fold": [""] * len(self) if self.folds is None else list(map(str, self.folds)),
            "label": self.task.decode(self.y_true),
            "predicted": self.labels,
        }
        header = list(columns)
        include_values = self.task.output_count <= _MAX_OUT_OF_FOLD_COLUMNS
        if include_values:
            prefix = "predicted" if isinstance(self.task, Ordinal | Regression) else "probability"
            header += [f"{prefix}_{name}" for name in self._get_value_names()]
        with atomic_write(check_output_path(path, overwrite)) as temporary_path:
            write_table(temporary_path, header, self._generate_rows(columns, include_values))

    @cached_property
    def _score_cache(self) -> dict[str | MetricFunction, Estimate]:
        return {}

    @cached_property
    def _label_issues(self) -> Suspects:
        return find_label_issues(self.y_true, self.values, self.task, self.ids)

    def _get_value_names(self) -> list[str]:
        return ["value"] if isinstance(self.task, Ordinal) else self.class_names

    def _format_details(self) -> dict[str, list[str]]:
        arrays = dict(self.details)
        if isinstance(self.task, Multiclass | Multilabel):
            arrays = {"confidence": self.confidence, **arrays}
        return {
            name: list(map(str, array.tolist()) if array.dtype == bool else format_numbers(array))
            for name, array in arrays.items()
        }

    def _generate_rows(
        self, columns: dict[str, list[str]], include_values: bool
    ) -> Iterator[list[str]]:
        for cells, values in zip(zip(*columns.values()), self.values):
            yield [*cells, *(format_numbers(values) if include_values else [])]


def compute_metric(
    metric: Metric, predictions: Predictions, sample_weight: np.ndarray | None = None
) -> float:
    """Return the value of `metric` for `predictions`."""
    y_pred = predictions.get_y_pred(metric)
    return metric.compute_value(predictions.y_true, y_pred, predictions.task, sample_weight)


def estimate_metric(metric: Metric, predictions: Predictions) -> Estimate:
    """Return the value of `metric` for `predictions`, with its confidence interval."""
    y_pred = predictions.get_y_pred(metric)
    return metric.estimate_value(predictions.y_true, y_pred, predictions.task, predictions.groups)


def estimate_gain(
    metric: Metric,
    predictions: Predictions,
    reference: Predictions,
    sample_weight: np.ndarray | None = None,
) -> Estimate:
    """Return the paired improvement over `reference`, on the same samples. Positive is better."""
    return metric.estimate_gain(
        predictions.y_true,
        predictions.get_y_pred(metric),
        reference.get_y_pred(metric),
        predictions.task,
        sample_weight=sample_weight,
        groups=predictions.groups,
    )
