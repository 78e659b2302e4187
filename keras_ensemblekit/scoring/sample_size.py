"""The validation score as a function of the number of training samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from keras_ensemblekit.scoring.metrics.intervals import Estimate
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.predictions import Predictions, estimate_gain

# Fits a model to the training indices, and returns its values for the validation indices.
type FitPredict = Callable[[np.ndarray, np.ndarray], np.ndarray]

_TRAINING_FRACTIONS = (1 / 8, 1 / 4, 1 / 2)
_MIN_TRAINING_SAMPLES = 16
_MIN_TRAINING_SAMPLES_PER_OUTPUT = 2
_MIN_VALIDATION_SAMPLES = 1000  # Further folds would cost more time than they add precision.


@dataclass(frozen=True, kw_only=True)
class SampleSizeCurve:
    """The scores of one model at training set sizes that double.

    Attributes:
        model_name: A description of the fitted model.
        metric: The name of the metric.
        sample_counts: The mean training set size of each point, in ascending order.
        scores: The score at each size, all on the same validation samples.
        last_gain: The paired improvement of the last score over the previous one.
    """

    model_name: str
    metric: str
    sample_counts: list[int]
    scores: list[Estimate]
    last_gain: Estimate

    @property
    def is_improving(self) -> bool:
        """Whether the last doubling had a significant gain."""
        return self.last_gain.low > 0

    def describe(self) -> str:
        """Return the effect of the last doubling as a sentence."""
        half_count, full_count = self.sample_counts[-2:]
        return (
            f"From {half_count:,} to {full_count:,} training images, {self.model_name} gains "
            f"{self.last_gain} in {METRICS[self.metric].title}."
        )


def compute_sample_size_curve(
    out_of_fold: Predictions, group_ids: np.ndarray, fit_predict: FitPredict, model_name: str
) -> SampleSizeCurve | None:
    """Refit a model to nested subsets of each fold's training samples, and score it.

    Args:
        out_of_fold: The model's predictions after training on entire folds: the last point.
        group_ids: An integer for each sample. Subsets grow by entire groups, as new data would.
        fit_predict: The model.
        model_name: Its description.

    Returns:
        The curve, or `None` if there are too few samples for two sizes.
    """
    folds, task = out_of_fold.folds, out_of_fold.task.without_decision_rule()
    assert folds is not None
    fold_ids, fold_sizes = np.unique(folds, return_counts=True)
    fold_count = np.searchsorted(fold_sizes.cumsum(), _MIN_VALIDATION_SAMPLES) + 1
    fold_ids, training_counts = fold_ids[:fold_count], len(folds) - fold_sizes[:fold_count]
    min_count = max(_MIN_TRAINING_SAMPLES, _MIN_TRAINING_SAMPLES_PER_OUTPUT * task.output_count)
    fractions = [
        value for value in _TRAINING_FRACTIONS if value * min(training_counts) >= min_count
    ]
    if not fractions:
        return None

    validation_indices = [np.flatnonzero(folds == fold) for fold in fold_ids]
    training_orders = [
        _shuffle_groups(np.flatnonzero(folds != fold), group_ids, seed)
        for seed, fold in enumerate(fold_ids)
    ]
    validation = replace(out_of_fold, task=task).select_samples(np.concatenate(validation_indices))
    points = []
    for fraction in fractions:
        fold_values = [
            fit_predict(np.sort(order[: round(fraction * len(order))]), indices)
            for order, indices in zip(training_orders, validation_indices)
        ]
        points.append(validation.replace_values(np.concatenate(fold_values)))
    points.append(validation.replace_values(validation.values))  # Under the default rule.
    metric = out_of_fold.metric
    return SampleSizeCurve(
        model_name=model_name,
        metric=metric,
        sample_counts=[round(fraction * training_counts.mean()) for fraction in (*fractions, 1)],
        scores=[point.score(metric) for point in points],
        last_gain=estimate_gain(METRICS[metric], points[-1], points[-2]),
    )


def _shuffle_groups(sample_indices: np.ndarray, group_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return `sample_indices` in a random order in which each group is contiguous."""
    unique_ids, group_indices = np.unique(group_ids[sample_indices], return_inverse=True)
    group_ranks = np.random.default_rng(seed).permutation(len(unique_ids))
    return sample_indices[np.argsort(group_ranks[group_indices], kind="stable")]
