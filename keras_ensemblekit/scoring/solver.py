"""The solver for ensemble weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize

from keras_ensemblekit.scoring.metrics import formulas
from keras_ensemblekit.scoring.metrics.registry import METRICS, Metric
from keras_ensemblekit.scoring.postprocessing.decision_rules import refit_decision_rule
from keras_ensemblekit.scoring.predictions import Predictions, compute_metric, estimate_gain
from keras_ensemblekit.scoring.sampling import subsample_indices

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # Weights to loss and gradient.

_CONVEX_METRICS = [METRICS[name] for name in ("log_loss", "brier", "mse")]
_MIN_LIKELIHOOD = 1e-9
_MIN_WEIGHT = 1e-6
_VALUES_PER_BLOCK = 2**16
_SEARCH_STEPS = (1.0, 0.5, 0.2)  # Fractions of the distance to a single member.
_SEARCH_ITERATIONS = 5
# In 95% margins. The best of many candidates exceeds a single margin by sampling noise.
_MIN_SEARCH_GAIN = 1.5


def compute_weighted_sum(
    member_values: Sequence[np.ndarray],
    weights: np.ndarray,
    selection: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Return the weighted sum of the members' values, for the samples in `selection`."""
    members = zip(weights.tolist(), member_values)
    return np.asarray(sum(weight * values[selection] for weight, values in members if weight > 0))


@dataclass
class WeightSolver:
    """Finds ensemble weights on one set of samples, for all members or a subset.

    Attributes:
        members: Each member's predictions for the same samples, with their targets.
        metric: The metric to optimize.
        sample_weight: A weight for each sample, or `None` for equal weights.
        fit_decision_rule: Whether the ensemble will get its own priors, thresholds or cut points.
    """

    members: Sequence[Predictions]
    metric: Metric
    sample_weight: np.ndarray | None = None
    fit_decision_rule: bool = False

    def solve_weights(self, member_mask: np.ndarray | None = None) -> np.ndarray:
        """Return non-negative weights that sum to 1, and are 0 outside `member_mask`."""
        member_mask = np.ones(len(self.members), bool) if member_mask is None else member_mask
        if member_mask.sum() == 1:
            return member_mask.astype(float)
        weights = minimize(
            self._objective,
            member_mask / member_mask.sum(),
            jac=True,
            method="SLSQP",
            bounds=[(0, float(is_included)) for is_included in member_mask],
            constraints={"type": "eq", "fun": lambda x: x.sum() - 1, "jac": np.ones_like},
            options={"ftol": 1e-12, "maxiter": 500},
        ).x
        weights[weights < _MIN_WEIGHT] = 0
        weights /= weights.sum()
        if self.metric in _CONVEX_METRICS:
            return weights
        return self._search_weights(weights, member_mask)

    @cached_property
    def _objective(self) -> Objective:
        first = self.members[0]
        sample_weight = np.ones(len(first)) if self.sample_weight is None else self.sample_weight
        sample_weight = sample_weight / sample_weight.sum()
        if "log_loss" in first.task.metrics and self.metric.name not in ("brier", "mse"):
            return _build_log_loss_objective(self.members, sample_weight)
        return _build_squared_error_objective(self.members, sample_weight)

    def _search_weights(self, initial_weights: np.ndarray, member_mask: np.ndarray) -> np.ndarray:
        """Run a greedy search on a metric that has no gradient.

        The optimum of such a metric on a small set is mostly sampling noise, so the result replaces
        `initial_weights` only if its gain is significant.
        """
        indices, sample_weight = self._select_search_samples()
        member_values = [member.values for member in self.members]
        initial = replace(self.members[0], groups=None).select_samples(indices)
        initial = initial.replace_values(
            compute_weighted_sum(member_values, initial_weights, indices)
        )
        if self.fit_decision_rule:
            initial = refit_decision_rule(initial)

        def score_values(values: np.ndarray) -> float:
            candidate = initial.replace_values(values)
            return self.metric.sign * compute_metric(self.metric, candidate, sample_weight)

        weights, values = initial_weights, initial.values
        best_score = score_values(values)
        for _ in range(_SEARCH_ITERATIONS):
            best_move = None
            for member_index in np.flatnonzero(member_mask & (weights < 1 - _MIN_WEIGHT)).tolist():
                direction = member_values[member_index][indices] - values
                removal_step = float(-weights[member_index] / (1 - weights[member_index]))
                for step in filter(None, (*_SEARCH_STEPS, removal_step)):
                    if (score := score_values(values + step * direction)) > best_score:
                        best_score, best_move = score, (member_index, step)
            if best_move is None:
                break
            member_index, step = best_move
            weights = ((1 - step) * weights + step * np.eye(len(weights))[member_index]).round(12)
            values = compute_weighted_sum(member_values, weights, indices)
        if weights is initial_weights:
            return initial_weights
        gain = estimate_gain(self.metric, initial.replace_values(values), initial, sample_weight)
        is_significant = gain.value > _MIN_SEARCH_GAIN * gain.margin
        return weights / weights.sum() if is_significant else initial_weights

    def _select_search_samples(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return sample indices and weights: `None` if equal, which every function accepts."""
        first = self.members[0]
        sample_weight = np.ones(len(first)) if self.sample_weight is None else self.sample_weight
        indices = subsample_indices(np.flatnonzero(sample_weight), first.task.output_count)
        return indices, sample_weight[indices] if np.ptp(sample_weight[indices]) else None


def _build_log_loss_objective(
    members: Sequence[Predictions], sample_weight: np.ndarray
) -> Objective:
    """Build the log loss from the targets' probabilities alone, so other classes are read once."""
    y_true, task = members[0].y_true, members[0].task
    likelihoods = np.array(
        [formulas.compute_likelihoods(y_true, member.values, task).ravel() for member in members],
        float,
    )
    likelihoods.clip(_MIN_LIKELIHOOD, out=likelihoods)
    label_count = likelihoods.shape[1] // len(sample_weight)
    term_weights = np.repeat(sample_weight / label_count, label_count)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        combined = np.maximum(weights @ likelihoods, _MIN_LIKELIHOOD / 2)
        return -np.sum(term_weights * np.log(combined)), -(likelihoods @ (term_weights / combined))

    return compute_loss_and_gradient


def _build_squared_error_objective(
    members: Sequence[Predictions], sample_weight: np.ndarray
) -> Objective:
    """Build the squared error. As weights sum to 1, it is a quadratic form in the residuals."""
    ideal_values = formulas.compute_ideal_values(members[0].y_true, members[0].task)
    gram = np.zeros((len(members), len(members)))
    block_size = max(1, _VALUES_PER_BLOCK // ideal_values.shape[1])
    for start in range(0, len(sample_weight), block_size):
        block = slice(start, start + block_size)
        scale = np.sqrt(sample_weight[block, None])
        residuals = np.array(
            [((member.values[block] - ideal_values[block]) * scale).ravel() for member in members]
        )
        gram += residuals @ residuals.T
    gram /= np.median(gram.diagonal()) or gram.max() or 1
    return lambda weights: (float(weights @ gram @ weights), 2 * gram @ weights)
