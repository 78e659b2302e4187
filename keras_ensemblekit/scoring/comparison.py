"""Paired comparison of a model with a baseline model on the same samples. Nothing is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list
from keras_ensemblekit.scoring.caveats import Caveat
from keras_ensemblekit.scoring.metrics.intervals import (
    Estimate,
    compute_normal_interval,
    pool_by_group,
)
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.predictions import Predictions, estimate_gain
from keras_ensemblekit.scoring.table import Table
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task


class PairedScore(NamedTuple):
    """One metric for both models.

    Attributes:
        metric: The metric's name.
        subset: `"all"`, or `"shared"` for only the classes or labels that both models have.
        sample_count: The number of scored samples.
        score: The model's score.
        baseline_score: The baseline model's score.
        difference: `score` minus `baseline_score`, with its paired 95% confidence interval.
    """

    metric: str
    subset: str
    sample_count: int
    score: Estimate
    baseline_score: Estimate
    difference: Estimate

    @property
    def result(self) -> str:
        """`"better"` or `"worse"` if the interval excludes 0, and otherwise `"inconclusive"`."""
        if not (self.difference.low > 0 or self.difference.high < 0):
            return "inconclusive"
        return "better" if METRICS[self.metric].sign * self.difference.value > 0 else "worse"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_predictions`.

    Attributes:
        scores: A `PairedScore` for each metric and subset.
        added_classes: The model's classes that the baseline model lacks.
        caveats: The caveats of the baseline model's scores, where they differ from the model's.
    """

    scores: list[PairedScore]
    added_classes: list[str]
    caveats: tuple[Caveat, ...]

    def __str__(self) -> str:
        return "\n".join([str(self.table), *self.notes])

    @property
    def table(self) -> Table:
        """A row for each of `scores`."""
        table = Table([("metric", "model", "baseline model", "difference (95% CI)", "result")])
        for paired in self.scores:
            title = METRICS[paired.metric].title
            if paired.subset == "shared":
                title += f", shared classes ({paired.sample_count:,} images)"
            values = (paired.score.value_text, paired.baseline_score.value_text)
            table.append((title, *values, str(paired.difference), paired.result))
        return table

    @property
    def notes(self) -> list[str]:
        """Sentences to show below `table`."""
        notes = [f"Caveat for the baseline model: {caveat.message}" for caveat in self.caveats]
        if self.added_classes:
            names = format_truncated_list([repr(name) for name in self.added_classes])
            notes.insert(0, f"The baseline model lacks {names}, and so never predicts them.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as plain data. An undefined score is NaN."""
        scores = [
            {
                "metric": paired.metric,
                "subset": paired.subset,
                "images": paired.sample_count,
                "model": paired.score._asdict(),
                "baseline_model": paired.baseline_score._asdict(),
                "difference": paired.difference._asdict(),
                "result": paired.result,
            }
            for paired in self.scores
        ]
        caveats = [caveat._asdict() for caveat in self.caveats]
        return {"scores": scores, "added_classes": self.added_classes, "caveats": caveats}


def compare_predictions(
    predictions: Predictions, baseline: Predictions, metrics: Sequence[str] = ()
) -> Comparison:
    """Compare two models' predictions for the same samples, matching their classes by name.

    Args:
        predictions: The model's predictions, with targets.
        baseline: The baseline model's predictions in its own task. They need no targets.
        metrics: The names of metrics to compare besides the primary one.

    Returns:
        The `Comparison`. If classes were added, each metric is also compared on the shared classes
        alone, which shows whether the model became worse on those.
    """
    check_argument(baseline.ids == predictions.ids, "baseline", "for the same samples", baseline)
    baseline_task = _match_task(baseline.task, predictions.task)
    is_shared = np.isin(predictions.class_names, baseline_task.class_names)
    model, reference = _align_predictions(predictions, replace(baseline, task=baseline_task))
    subsets = {"all": (model, reference)}
    if not is_shared.all():
        shared = (_select_classes(model, is_shared), _select_classes(reference, is_shared))
        if len(shared[0]):
            subsets["shared"] = shared
    scores = [
        _compare_metric(name, subset, *pair)
        for name in dict.fromkeys([*metrics, predictions.metric])
        for subset, pair in subsets.items()
    ]
    return Comparison(
        scores=scores,
        added_classes=np.array(predictions.class_names)[~is_shared].tolist(),
        caveats=tuple(caveat for caveat in baseline.caveats if caveat not in predictions.caveats),
    )


def _compare_metric(
    name: str, subset: str, predictions: Predictions, baseline: Predictions
) -> PairedScore:
    score, baseline_score = predictions.score(name), baseline.score(name)
    metric = METRICS[name]
    gain = estimate_gain(metric, predictions, baseline)
    if gain.margin == 0 and metric.uses_predicted_labels:
        # Models that agree on these samples may still disagree on the next one.
        statistics = metric.compute_score(
            predictions.y_true, predictions.decisions, predictions.task
        )
        error_step = pool_by_group(statistics, predictions.groups).error_step
        gain = compute_normal_interval(gain.value, error_step)
    bounds = sorted([metric.sign * gain.low, metric.sign * gain.high])
    return PairedScore(
        metric=name,
        subset=subset,
        sample_count=len(predictions),
        score=score,
        baseline_score=baseline_score,
        difference=Estimate(metric.sign * gain.value, *bounds),
    )


def _match_task(baseline_task: Task, task: Task) -> Task:
    """Return `baseline_task` with comparable class names, or raise if there are none."""
    is_same_type = baseline_task.name == task.name
    are_named = task.is_named and baseline_task.is_named
    if is_same_type and not are_named and len(baseline_task.class_names) == len(task.class_names):
        return replace(baseline_task, class_names=task.class_names)  # Matched by position.
    shared_names = [name for name in task.class_names if name in baseline_task.class_names]
    if isinstance(task, Regression):
        is_comparable = len(shared_names) == len(task.class_names)
    elif isinstance(task, Ordinal):  # Only added levels keep the baseline's scale meaningful.
        is_comparable = shared_names == list(baseline_task.class_names)
    else:
        is_comparable = bool(shared_names)
    if not (is_same_type and is_comparable):
        raise InputError(
            f"`baseline` must be a model for a comparable task. The model's is {task.description}. "
            f"Received: {baseline_task.description}"
        )
    return baseline_task


def _align_predictions(
    predictions: Predictions, baseline: Predictions
) -> tuple[Predictions, Predictions]:
    """Return both in one task, with the model's targets and with each model's own decisions."""
    task = predictions.task
    names = task.class_names
    if isinstance(task, Multiclass):  # Predicting a removed class is an error of the baseline.
        names = tuple(dict.fromkeys([*names, *baseline.class_names]))
    common_task = type(task)(names, metric=task.metric)
    index_by_name = {name: index for index, name in enumerate(names)}

    def convert_predictions(source: Predictions) -> Predictions:
        indices = np.array([index_by_name.get(name, -1) for name in source.class_names])

        def reorder_columns(array: np.ndarray) -> np.ndarray:
            reordered = np.zeros((len(array), len(names)), array.dtype)
            reordered[:, indices[indices >= 0]] = array[:, indices >= 0]
            return reordered

        if isinstance(task, Ordinal):
            values = source.values + _interpolate_level_shifts(source.values, indices)
        else:
            values = reorder_columns(source.values)
        has_class_indices = isinstance(task, Multiclass | Ordinal)
        decisions = source.decisions
        decisions = indices[decisions] if has_class_indices else reorder_columns(decisions)
        return replace(predictions, task=common_task, values=values, fold_decisions=decisions)

    return convert_predictions(predictions), convert_predictions(baseline)


def _interpolate_level_shifts(values: np.ndarray, new_levels: np.ndarray) -> np.ndarray:
    """Return the offsets that move `values` to a scale on which level i is `new_levels[i]`."""
    levels = np.arange(len(new_levels))
    return np.interp(values, levels, new_levels - levels)


def _select_classes(predictions: Predictions, class_mask: np.ndarray) -> Predictions:
    """Return the labels in `class_mask`, or the samples whose true class is in it."""
    if not isinstance(predictions.task, Multilabel):
        return predictions.select_samples(class_mask[predictions.y_true])
    return replace(
        predictions,
        task=Multilabel(tuple(np.array(predictions.class_names)[class_mask])),
        values=predictions.values[:, class_mask],
        targets=predictions.y_true[:, class_mask],
        fold_decisions=predictions.decisions[:, class_mask],
    )
