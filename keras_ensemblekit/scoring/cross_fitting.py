"""Cross-fitting: each fold gets ensemble weights and a decision rule from the other folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np

from keras_ensemblekit.scoring.metrics.registry import Metric, MetricFunction, get_metric
from keras_ensemblekit.scoring.outputs import normalize_scores
from keras_ensemblekit.scoring.postprocessing.decision_rules import (
    DecisionRule,
    refit_decision_rule,
)
from keras_ensemblekit.scoring.predictions import Predictions, compute_metric
from keras_ensemblekit.scoring.solver import WeightSolver, compute_weighted_sum
from keras_ensemblekit.tasks import Multiclass

_DEFAULT_FOLD_COUNT = 5
_MIN_SCORE = 1e-12


@dataclass(frozen=True)
class EnsembleFitter:
    """Combines members' predictions under one weight rule.

    Attributes:
        members: Each member's predictions, which share samples, targets, folds and task.
        rule: `"fit"`, `"equal"`, `"score"`, `"max"`, or a weight for each member.
        metric: The metric that weights and decision rules are fitted to.
    """

    members: Sequence[Predictions]
    rule: str | np.ndarray
    metric: Metric

    @classmethod
    def from_members(
        cls,
        members: Sequence[Predictions],
        rule: str | np.ndarray,
        metric: str | MetricFunction | None = None,
    ) -> Self:
        """Create a fitter. It discards the members' decision rules, and keeps all their caveats."""
        task = members[0].task.without_decision_rule()
        task = task.with_metric(metric if isinstance(metric, str) else None)
        caveats = tuple(dict.fromkeys(caveat for member in members for caveat in member.caveats))
        members = [
            replace(member, task=task, fold_decisions=None, caveats=caveats, details={})
            for member in members
        ]
        metric = metric or task.metric or task.loss_metric
        return cls(members, rule, get_metric(metric, members[0].y_true, task))

    @property
    def rule_name(self) -> str:
        return self.rule if isinstance(self.rule, str) else "given"

    @cached_property
    def weights(self) -> np.ndarray:
        """A weight for each member, fitted to all samples."""
        return self._build_weight_function()(self._all_members)

    @cached_property
    def final_predictions(self) -> Predictions:
        """The ensemble as it is stored: weights and decision rule are fitted to all samples."""
        values = self._combine_values(self.weights)
        return refit_decision_rule(self.members[0].replace_values(values))

    @cached_property
    def cross_fitted_predictions(self) -> Predictions:
        """The ensemble, with each fold's weights and decision rule fitted to the other folds."""
        first = self.members[0]
        folds = _get_or_assign_folds(first)
        values, decisions = np.empty_like(first.values), np.empty_like(first.decisions)
        for fold in np.unique(folds):
            fold_mask = folds == fold
            fit_mask = fold_mask if fold_mask.all() else ~fold_mask  # One sample has no others.
            weights = self._build_weight_function(fit_mask)(self._all_members)
            decision_rule = DecisionRule(first.task)
            if decision_rule.metric:
                ensemble = first.replace_values(self._combine_values(weights))
                decision_rule = decision_rule.fit(ensemble.select_samples(fit_mask))
            values[fold_mask] = fold_values = self._combine_values(weights, fold_mask)
            decisions[fold_mask] = decision_rule.task.predict_labels(fold_values)
        return replace(first, values=values, fold_decisions=decisions)

    def cross_fit_alternative(self, values: np.ndarray) -> Predictions:
        """Return `values` with their own decision rule, which makes a comparison fair."""
        alternative = self.members[0].replace_values(values)
        if not self.metric.uses_predicted_labels:
            return alternative
        return EnsembleFitter([alternative], "equal", self.metric).cross_fitted_predictions

    def compute_removal_costs(self) -> list[float]:
        """Return how much worse `final_predictions` score without each member."""
        costs = [0.0] * len(self.members)
        if len(self.members) == 1:
            return costs
        compute_weights = self._build_weight_function()
        score = compute_metric(self.metric, self.final_predictions)
        for member_index in np.flatnonzero(self.weights):
            weights = compute_weights(np.arange(len(self.members)) != member_index)
            reduced = self.final_predictions.replace_values(self._combine_values(weights))
            if self.metric.uses_predicted_labels:
                reduced = refit_decision_rule(reduced)
            costs[member_index] = self.metric.sign * (score - compute_metric(self.metric, reduced))
        return costs

    @property
    def _all_members(self) -> np.ndarray:
        return np.ones(len(self.members), bool)

    def _build_weight_function(
        self, sample_mask: np.ndarray | None = None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from a member mask to weights that are fitted to `sample_mask`."""
        if self.rule_name == "fit":
            return WeightSolver(
                self.members,
                self.metric,
                sample_weight=None if sample_mask is None else sample_mask.astype(float),
                fit_decision_rule=self.metric.uses_predicted_labels,
            ).solve_weights
        raw_weights = np.ones(len(self.members)) if isinstance(self.rule, str) else self.rule
        if self.rule_name == "score":
            selection = slice(None) if sample_mask is None else sample_mask
            scores = [
                compute_metric(self.metric, member.select_samples(selection))
                for member in self.members
            ]
            raw_weights = np.fmax(scores, _MIN_SCORE) ** self.metric.sign

        def normalize_weights(member_mask: np.ndarray) -> np.ndarray:
            weights = raw_weights * member_mask
            return weights / weights.sum() if weights.any() else member_mask / member_mask.sum()

        return normalize_weights

    def _combine_values(
        self, weights: np.ndarray, selection: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        member_values = [member.values for member in self.members]
        if self.rule_name != "max":
            return compute_weighted_sum(member_values, weights, selection)
        included = [values[selection] for values, weight in zip(member_values, weights) if weight]
        maxima = reduce(np.maximum, included)
        return normalize_scores(maxima) if isinstance(self.members[0].task, Multiclass) else maxima


def _get_or_assign_folds(predictions: Predictions) -> np.ndarray:
    """Return the samples' folds. With fewer than two, assign each stratum round-robin."""
    if predictions.folds is not None and np.ptp(predictions.folds):
        return predictions.folds
    order = np.argsort(predictions.task.compute_strata(predictions.y_true), kind="stable")
    return np.argsort(order) % _DEFAULT_FOLD_COUNT
