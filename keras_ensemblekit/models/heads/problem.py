"""The training data of a linear probe: standardized features, targets and inner folds."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
from threadpoolctl import threadpool_limits

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.errors import InputError

MAX_LEAVE_ONE_OUT_SAMPLES = 6000
MAX_VALIDATION_SAMPLES = 8000
_INNER_FOLD_COUNT = 3
_MIN_HOLDOUT_FOLD_COUNT = 5
_CHUNK_SIZE = 4096
_VARIANCE_FLOOR = 0.003  # A fraction of the median variance.


class LinearMap(NamedTuple):
    """Maps features `x` to the scores `x @ kernel + bias`."""

    kernel: np.ndarray
    bias: np.ndarray


class BaseModel(NamedTuple):
    """One of the linear models that the probe stacks.

    Attributes:
        linear_map: Its fit to all samples. The kernel may omit trailing features.
        validation_scores: Its scores for the validation samples, each from a fit without it.
    """

    linear_map: LinearMap
    validation_scores: np.ndarray


class ProbeProblem:
    """Standardizes the features as they are read, and assigns the inner validation samples.

    Attributes:
        fold_indices: The inner fold of each sample. A group never spans two folds.
        uses_holdout: Whether there are too many samples for leave-one-out validation.
        validation_indices: All samples, or those of fold 0 if `uses_holdout`.
    """

    def __init__(self, examples: Examples) -> None:
        self.activation = examples.task.get_head_config().activation
        targets = _encode_targets(examples)
        weights = examples.sample_weight
        weights = np.ones(len(examples)) if weights is None else weights
        indices = np.flatnonzero(weights > 0)
        examples = examples.select_samples(indices)
        sample_count = len(examples)

        self.features = examples.single_input
        self.targets = targets[indices]
        self.weights = (weights[indices] / weights[indices].mean()).astype("float32")
        self.sqrt_weights = np.sqrt(self.weights)
        self.target_mean = self.weights @ self.targets / sample_count
        self.feature_mean, self.feature_scale = self._compute_standardization()

        self.group_ids = _get_consecutive_group_ids(examples)
        self.uses_holdout = sample_count > MAX_LEAVE_ONE_OUT_SAMPLES
        fold_count = _INNER_FOLD_COUNT
        if self.uses_holdout:
            fold_count = max(_MIN_HOLDOUT_FOLD_COUNT, sample_count // MAX_VALIDATION_SAMPLES)
        strata = examples.task.compute_strata(examples.targets)
        self.fold_indices = _assign_inner_folds(self.group_ids, strata, fold_count)
        self.validation_indices = (
            np.flatnonzero(self.fold_indices == 0) if self.uses_holdout else np.arange(sample_count)
        )
        self.validation_targets = self.targets[self.validation_indices]
        self.validation_weights = self.weights[self.validation_indices]
        if self.activation == "softmax":
            # If a class has one group, holding it out removes the class under every penalty.
            group_classes = np.unique(np.stack([examples.targets, self.group_ids]), axis=1)[0]
            group_counts = np.bincount(group_classes)
            self.validation_weights *= group_counts[examples.targets[self.validation_indices]] > 1

    def iter_chunks(self) -> Iterator[slice]:
        """Yield slices of the samples that bound the size of temporary arrays."""
        for start in range(0, len(self.features), _CHUNK_SIZE):
            yield slice(start, start + _CHUNK_SIZE)

    def get_features(self, indices: slice | np.ndarray) -> np.ndarray:
        """Return standardized features, whose mean squared norm over all samples is 1."""
        standardized = (self.features[indices] - self.feature_mean) / self.feature_scale
        return standardized.astype("float32", copy=False)

    def project_features(self, axes: np.ndarray) -> np.ndarray:
        """Return the standardized features of all samples, multiplied by `axes`."""
        return np.vstack([self.get_features(chunk) @ axes for chunk in self.iter_chunks()])

    def convert_to_raw_features(self, linear_map: LinearMap) -> LinearMap:
        """Fold the standardization into a map whose first inputs are the standardized features."""
        kernel = linear_map.kernel.copy()
        feature_kernel = kernel[: len(self.feature_mean)]
        feature_kernel /= self.feature_scale[:, None]
        bias = linear_map.bias - self.feature_mean @ feature_kernel
        return LinearMap(kernel.astype("float32"), bias.astype("float32"))

    def compute_loss(
        self, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the task's weighted sum of losses, and its gradient with respect to `scores`."""
        if self.activation == "softmax":
            log_probabilities = scipy.special.log_softmax(scores, axis=1)
            losses = -targets * log_probabilities
            predictions = np.exp(log_probabilities)
        elif self.activation == "sigmoid":
            losses = np.logaddexp(0, scores) - targets * scores
            predictions = scipy.special.expit(scores)
        else:
            losses = (scores - targets) ** 2 / 2
            predictions = scores
        total_loss = weights @ losses.sum(axis=1, dtype="float64")
        return float(total_loss), weights[:, None] * (predictions - targets)

    def compute_validation_loss(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return `compute_loss` on the validation samples."""
        return self.compute_loss(scores, self.validation_targets, self.validation_weights)

    def _compute_standardization(self) -> tuple[np.ndarray, np.ndarray]:
        fractions = self.weights / self.weights.sum(dtype="float64")
        mean, variance = np.zeros((2, self.features.shape[1]))
        for chunk in self.iter_chunks():
            mean += fractions[chunk] @ self.features[chunk]
        for chunk in self.iter_chunks():
            variance += fractions[chunk] @ (self.features[chunk] - mean) ** 2
        if not np.isfinite(variance).all():
            raise InputError(
                "The features of the linear probe contain NaN or infinity. Check the inputs."
            )
        # The floor prevents amplifying the noise of a nearly constant feature.
        varies = variance > (np.finfo("float32").eps * mean) ** 2
        median_variance = np.median(variance[varies]) if varies.any() else 1
        floored_variance = variance + _VARIANCE_FLOOR * median_variance
        scale = np.sqrt(floored_variance * max(np.sum(variance / floored_variance), 1))
        return mean.astype("float32"), scale.astype("float32")


def minimize_objective(
    compute_objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    initial_parameters: np.ndarray,
    **options: Any,
) -> scipy.optimize.OptimizeResult:
    """Run L-BFGS-B on a function that returns its value and its gradient."""
    # SciPy and NumPy each have a BLAS thread pool. The two contend during many small calls.
    with threadpool_limits(1, "blas"):
        return scipy.optimize.minimize(
            compute_objective, initial_parameters, jac=True, method="L-BFGS-B", **options
        )


def _encode_targets(examples: Examples) -> np.ndarray:
    """Return a column for each output: one-hot, multi-hot, or standardized numbers."""
    head_config = examples.task.get_head_config()
    if head_config.activation == "softmax":
        return (examples.targets[:, None] == np.arange(head_config.units)).astype("float32")
    targets = examples.targets.reshape(len(examples), -1)
    if head_config.activation is None:
        deviation = targets.std(axis=0)
        targets = (targets - targets.mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    return targets.astype("float32")


def _get_consecutive_group_ids(examples: Examples) -> np.ndarray:
    """Return group ids from 0. A sole group cannot be held out, so it is split into samples."""
    if len(examples) < 2:
        raise InputError(
            "A linear probe needs at least 2 training samples in each fold. "
            f"Received: {len(examples)}"
        )
    group_ids = np.unique(examples.group_ids, return_inverse=True)[1]
    return group_ids if group_ids.any() else np.arange(len(examples))


def _assign_inner_folds(group_ids: np.ndarray, strata: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each sample's fold. The shuffled groups of each stratum are assigned round-robin."""
    first_indices = np.unique(group_ids, return_index=True)[1]
    permutation = np.random.default_rng(0).permutation(len(first_indices))
    ranks = np.argsort(np.lexsort((permutation, strata[first_indices])))
    return (ranks % fold_count)[group_ids]
