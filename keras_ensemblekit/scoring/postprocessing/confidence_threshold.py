"""A confidence threshold above which predictions reach a target accuracy, with 95% confidence.

Candidate thresholds are tested from the strictest to the loosest, each by a one-sided
Clopper-Pearson test at the effective sample size of the accepted samples' groups. Testing in a
fixed sequence and stopping at the first failure keeps the total error rate at 5%, however many
thresholds there are. One early error would end a single sequence, so the 5% is divided among
several starting points, and a sequence that reaches the next one adds its part to it. A
candidate with too few samples to pass even without errors is skipped, which depends on no label.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy  # Its submodules load on first use, which keeps `predict` fast to start.

from keras_ensemblekit.errors import InputError, check_argument, check_number
from keras_ensemblekit.scoring.metrics.formulas import compute_proportion
from keras_ensemblekit.scoring.metrics.intervals import (
    compute_effective_sample_size,
    pool_by_group,
)
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.tasks import Multiclass, Multilabel, Task

_ERROR_RATE = 0.05
_CANDIDATE_PERCENTAGES = range(10, 101)  # Of the samples, the most confident first.
_START_PERCENTAGES = (10, 30, 60)


@dataclass(frozen=True)
class ConfidenceThreshold:
    """The `Postprocessor` that adds `details["is_accepted"]`.

    Attributes:
        target_accuracy: The accuracy that the accepted predictions must reach.
        threshold: The lowest accepted confidence. `None` before `fit`, and if the data cannot
            support the target. Then no prediction is accepted.
        accepted_fraction: The fraction of the fitted samples that `threshold` accepts.
    """

    name: ClassVar[str] = "confidence_threshold"

    target_accuracy: float
    threshold: float | None = None
    accepted_fraction: float = 0.0

    def fit(self, predictions: Predictions) -> Self:
        """Return the loosest threshold that `predictions` support."""
        check_target_accuracy(self.target_accuracy, predictions.task)
        confidence = predictions.confidence
        descending = np.sort(confidence)[::-1]
        result = type(self)(self.target_accuracy)
        significance_level = 0.0
        for percentage in _CANDIDATE_PERCENTAGES:
            if percentage in _START_PERCENTAGES:
                significance_level += _ERROR_RATE / len(_START_PERCENTAGES)
            if not significance_level:
                continue
            # A threshold that accepts all samples must also accept less confident new ones.
            threshold = (
                0.0 if percentage == 100 else descending[percentage * len(confidence) // 100]
            )
            is_accepted = confidence >= threshold
            is_correct = predictions.is_correct[is_accepted]
            groups = None if predictions.groups is None else predictions.groups[is_accepted]
            if self._compute_p_value(is_correct, groups) <= significance_level:
                fraction = float(is_accepted.mean())
                result = replace(self, threshold=float(threshold), accepted_fraction=fraction)
            elif self._compute_p_value(np.ones_like(is_correct), groups) <= significance_level:
                significance_level = 0.0
        return result

    def apply(self, predictions: Predictions) -> Predictions:
        """Return `predictions` with the column `is_accepted`."""
        threshold = np.inf if self.threshold is None else self.threshold
        details = {**predictions.details, "is_accepted": predictions.confidence >= threshold}
        return replace(predictions, details=details)

    def describe(self) -> str:
        """Return the result of `fit` as a sentence."""
        target = f"{100 * self.target_accuracy:g}% accuracy"
        if self.threshold is None:
            return (
                f"The data cannot support {target} at any confidence threshold, so no prediction "
                "is accepted. Lower `target_accuracy`, or add labeled images."
            )
        if self.threshold == 0:
            return f"The predictions reach {target} without a threshold (95% confidence level)."
        return (
            f"Predictions with a confidence of at least {self.threshold:.6g} reach {target} "
            f"(95% confidence level). They are {self.accepted_fraction:.1%} of the scored images."
        )

    def get_config(self) -> dict[str, Any]:
        """Return the JSON form that runs and model files store."""
        return {
            "name": self.name,
            "target_accuracy": self.target_accuracy,
            "threshold": self.threshold,
            "accepted_fraction": self.accepted_fraction,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Restore the result of `get_config`."""
        threshold = config["threshold"]
        return cls(
            target_accuracy=check_number("target_accuracy", config["target_accuracy"], 0, 1),
            threshold=None if threshold is None else check_number("threshold", threshold),
            accepted_fraction=check_number("accepted_fraction", config["accepted_fraction"], 0, 1),
        )

    def _compute_p_value(self, is_correct: np.ndarray, groups: np.ndarray | None) -> float:
        """Test the null hypothesis that the accepted samples' accuracy is below the target."""
        score = compute_proportion(is_correct, np.full(len(is_correct), 1 / len(is_correct)))
        if groups is not None:
            group_ids, group_indices = np.unique(groups, return_inverse=True)
            if len(group_ids) == 1:
                return 1.0
            score = pool_by_group(score, group_indices)
        trial_count = min(compute_effective_sample_size(score), len(is_correct))
        success_count = score.value * trial_count
        if not success_count:
            return 1.0
        failure_count = trial_count - success_count
        return float(scipy.special.betainc(success_count, failure_count + 1, self.target_accuracy))


def check_target_accuracy(target_accuracy: float, task: Task | None = None) -> None:
    """Raise an `InputError` if no threshold can be fitted for these arguments."""
    is_fraction = isinstance(target_accuracy, Real) and 0 < float(target_accuracy) < 1
    check_argument(is_fraction, "target_accuracy", "above 0 and below 1", target_accuracy)
    if task is not None and not isinstance(task, Multiclass | Multilabel):
        raise InputError(
            "`target_accuracy` needs predicted probabilities, which only multiclass and multilabel "
            f"tasks have. Received: task={task.name!r}"
        )
