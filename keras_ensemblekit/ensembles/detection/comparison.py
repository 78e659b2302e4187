"""Compare input conventions and class orders by a model's errors on labeled samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from keras_ensemblekit.data.sources.numeric import is_number
from keras_ensemblekit.ensembles.normalization import InputConvention
from keras_ensemblekit.tasks import Multiclass, Task

type ClassOrder = tuple[str, ...]  # The class of each of a model's outputs.

MIN_SAMPLES_PER_CLASS = 4  # With fewer, some permutation of the classes fits any model.
_SIGNIFICANT_Z = 2.5  # In standard errors of a paired difference.
_NAN_ERROR = 1e30
_TIE_BREAKER = 1e-9


def list_sorted_orders(class_names: Sequence[str]) -> list[ClassOrder]:
    """List the class names sorted as text, as Keras does, and as numbers if that differs.

    Example:
        >>> list_sorted_orders(["2", "10", "1"])
        [('1', '10', '2'), ('1', '2', '10')]
    """
    orders = [tuple(sorted(class_names))]
    if all(map(is_number, class_names)):
        orders.append(tuple(sorted(orders[0], key=float)))
    return list(dict.fromkeys(orders))


@dataclass(frozen=True, kw_only=True, eq=False)
class Trial:
    """A model's values for labeled samples under one input convention.

    Attributes:
        is_order_known: Whether the columns of `values` are known to be those of `task`.
    """

    convention: InputConvention
    values: np.ndarray
    targets: np.ndarray
    task: Task
    is_order_known: bool

    @cached_property
    def sample_errors(self) -> np.ndarray:
        """The error of each sample, under the class order that suits the model best."""
        if isinstance(self.task, Multiclass):
            return self._compute_errors(self._matched_order or self._default_order)
        differences = self.values - self.targets.reshape(self.values.shape)
        return np.nan_to_num(np.square(differences, dtype=float).mean(axis=1), nan=_NAN_ERROR)

    @property
    def mean_error(self) -> float:
        return float(np.average(self.sample_errors, weights=self._sample_weights))

    @cached_property
    def class_order(self) -> ClassOrder | None:
        """The class order that the samples support, or `None` if two sorted orders are tied."""
        matched, default = self._matched_order, self._default_order
        if matched is not None:
            # The critical value grows with the number of permutations that could fit by chance.
            moved_count = sum(new != old for new, old in zip(matched, default))
            critical_z = math.sqrt(_SIGNIFICANT_Z**2 + 2 * moved_count * math.log(len(matched)))
            if self._compare_orders(matched, default) > critical_z:
                return matched
        if self.is_order_known or len(list_sorted_orders(default)) == 1:
            return default
        alternatives = [order for order in list_sorted_orders(default) if order != default]
        z_score = min(self._compare_orders(default, order) for order in alternatives)
        return default if z_score > _SIGNIFICANT_Z else None

    @property
    def has_permuted_classes(self) -> bool:
        """Whether the errors are only that low under an unsorted order of the classes."""
        is_multiclass = isinstance(self.task, Multiclass)
        return is_multiclass and self.class_order not in (None, self._default_order)

    @property
    def correct_count(self) -> int:
        return int(np.sum(self._compute_errors(self.class_order or self._default_order) == 0))

    def is_significantly_better(self, other: "Trial") -> bool:
        return self._compute_z_score(self.sample_errors, other.sample_errors) > _SIGNIFICANT_Z

    @cached_property
    def _sample_weights(self) -> np.ndarray:
        """Balances the classes, or always predicting the majority class would score well."""
        strata = self.task.compute_strata(self.targets)
        return 1 / np.bincount(strata)[strata]

    def _compute_z_score(self, errors: np.ndarray, other_errors: np.ndarray) -> float:
        """By how many standard errors `errors` are lower. For classes, this is McNemar's test."""
        gains = self._sample_weights * (other_errors - errors)
        return float(gains.sum() / np.linalg.norm(gains)) if gains.any() else 0.0

    def _compare_orders(self, order: ClassOrder, other_order: ClassOrder) -> float:
        return self._compute_z_score(self._compute_errors(order), self._compute_errors(other_order))

    def _compute_errors(self, order: ClassOrder) -> np.ndarray:
        predicted = self.task.encode(order)[self.values.argmax(axis=1)]
        return (predicted != self.targets).astype(float)

    @cached_property
    def _default_order(self) -> ClassOrder:
        """The task's own order, unless a sorted order is significantly better."""
        best_order = self.task.class_names
        for order in [] if self.is_order_known else list_sorted_orders(best_order):
            if self._compare_orders(order, best_order) > _SIGNIFICANT_Z:
                best_order = order
        return best_order

    @cached_property
    def _matched_order(self) -> ClassOrder | None:
        """The order with the fewest errors, if there are enough samples to search for it."""
        class_count = len(self.task.class_names)
        if self.is_order_known or len(self.targets) < MIN_SAMPLES_PER_CLASS * class_count:
            return None
        votes = np.zeros((class_count, class_count))
        np.add.at(votes, (self.values.argmax(axis=1), self.targets), self._sample_weights)
        votes[np.arange(class_count), self.task.encode(self._default_order)] += _TIE_BREAKER
        return tuple(self.task.decode(linear_sum_assignment(votes, maximize=True)[1]))


def select_plausible_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that are not significantly worse than the best, in their given order.

    BGR is rare, and so are unsorted classes, so each is kept only if no other trial remains.
    """
    best = min(trials, key=lambda trial: trial.mean_error)
    plausible = [trial for trial in trials if not best.is_significantly_better(trial)]
    plausible = [trial for trial in plausible if not trial.has_permuted_classes] or plausible
    return [trial for trial in plausible if not trial.convention.is_bgr] or plausible
