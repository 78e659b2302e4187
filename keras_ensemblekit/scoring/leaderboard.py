"""`Leaderboard`: ensemble weights, and cross-fitted scores of the members and the ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.scoring.caveats import format_caveats
from keras_ensemblekit.scoring.cross_fitting import EnsembleFitter
from keras_ensemblekit.scoring.metrics.intervals import Estimate, format_score
from keras_ensemblekit.scoring.metrics.registry import METRICS, Metric, MetricFunction
from keras_ensemblekit.scoring.predictions import (
    Predictions,
    compute_metric,
    estimate_gain,
    estimate_metric,
)
from keras_ensemblekit.scoring.table import Table
from keras_ensemblekit.tasks import Task

WEIGHT_RULES = ("fit", "equal", "score", "max")
FITTED_WEIGHT_RULES = ("fit", "score")  # These need labeled predictions.
type WeightRule = str | np.ndarray  # One of `WEIGHT_RULES`, or the weights themselves.

_RULE_TITLES = {
    "fit": "fitted weights",
    "score": "weights by score",
    "max": "maximum",
    "given": "given weights",
}
_TIE_TOLERANCE = 1e-9  # Relative to the score.


class MemberScore(NamedTuple):
    """A member's result. `cost` is how much worse the ensemble scores without it."""

    name: str
    score: Estimate
    weight: float
    cost: float


@dataclass(frozen=True, kw_only=True)
class Leaderboard:
    """The scores of an ensemble and its members. `print` shows a table and a conclusion.

    Attributes:
        metric: The name of the metric.
        source: A description of the scored samples.
        rule: The rule that gave `weights`: `"fit"`, `"equal"`, `"score"`, `"max"` or `"given"`.
        members: Each member's name, score, weight and removal cost.
        best: The member with the best score.
        equal: The score of equal weights.
        rejected_fit: The score of fitted weights if they did not beat equal weights, which
            replace them. Otherwise `None`.
        ensemble: The score of `predictions`.
        gain: The paired improvement of `ensemble` over `best`.
        task: The task, with priors, thresholds or cut points fitted to all samples.
        predictions: The ensemble's predictions. Each fold's weights and decision rule are fitted
            to the other folds.

    Example:
        >>> import keras_ensemblekit as ek
        >>> members = ["runs/first", "runs/second"]
        >>> leaderboard = ek.build_ensemble(members, weights=[3, 1]).leaderboard
        >>> leaderboard.metric, leaderboard.weights.tolist()
        ('log_loss', [0.75, 0.25])
    """

    metric: str
    source: str
    rule: str
    members: list[MemberScore]
    best: MemberScore
    equal: Estimate
    rejected_fit: Estimate | None
    ensemble: Estimate
    gain: Estimate
    task: Task
    predictions: Predictions

    def __str__(self) -> str:
        caveat_lines = format_caveats(self.predictions.all_caveats)
        return "\n".join([str(self.table), self.conclusion, *caveat_lines])

    @property
    def weights(self) -> np.ndarray:
        """A weight for each member, fitted to all samples."""
        return np.array([member.weight for member in self.members])

    @property
    def table(self) -> Table:
        """A row for each member, then one for each way to combine them."""
        if len(self.members) == 1:
            return Table([("member", self.metric), (self.best.name, str(self.best.score))])
        table = Table([("member", self.metric, "weight", "removal cost")])
        for name, score, weight, cost in self.members:
            table.append((name, str(score), f"{weight:.3f}", format_score(cost)))
        table.append(("best member", str(self.best.score), "", ""))
        table.append(("equal weights", str(self.equal), "", ""))
        if self.rejected_fit is not None:
            table.append(("fitted weights (not used)", str(self.rejected_fit), "", ""))
        if self.rule != "equal":
            table.append((_RULE_TITLES[self.rule], str(self.ensemble), "", ""))
        return table

    @property
    def conclusion(self) -> str:
        """Whether the ensemble improves on its best member, in sentences."""
        if len(self.members) == 1:
            return f"Scored on {self.source}."
        sentences = [f"Paired gain over the best member: {self.gain}, on {self.source}."]
        if self.rejected_fit is not None:
            sentences.append(
                "Equal weights are used: fitted weights did not beat them out of fold."
            )
        if self.rule in FITTED_WEIGHT_RULES:
            sentences.append("The weights are scored on samples that they were not fitted to.")
        if not self.gain.low > 0:
            sentences.append(f"The ensemble is not significantly better than {self.best.name}.")
        return " ".join(sentences)


def build_leaderboard(
    names: Sequence[str],
    members: Sequence[Predictions],
    rule: WeightRule,
    source: str,
    metric: str | MetricFunction | None = None,
) -> Leaderboard:
    """Fit ensemble weights and a decision rule, and score both out of fold.

    Args:
        names: A name for each member.
        members: Their predictions, which share samples, targets, folds and task. Samples without
            folds are assigned to five.
        rule: One of `WEIGHT_RULES`, or the weights. `"fit"` falls back to equal weights unless
            the fitted ones score better out of fold.
        source: A description of the samples.
        metric: A name or a function. Default: the task's metric, or else its loss.

    Returns:
        The `Leaderboard`.
    """
    fitter = EnsembleFitter.from_members(members, rule, metric)
    scorer = fitter.metric
    ensemble = fitter.cross_fitted_predictions
    member_predictions, equal, rejected_fit = [ensemble], ensemble, None
    if len(members) > 1:
        member_predictions = [fitter.cross_fit_alternative(member.values) for member in members]
        equal_fitter = replace(fitter, rule="equal")
        equal = equal_fitter.cross_fitted_predictions
        if fitter.rule_name == "fit" and not _is_better(scorer, ensemble, equal):
            rejected_fit = estimate_metric(scorer, ensemble)
            fitter, ensemble = equal_fitter, equal
    member_scores = [
        MemberScore(name, estimate_metric(scorer, predictions), weight, cost)
        for name, predictions, weight, cost in zip(
            names, member_predictions, fitter.weights.tolist(), fitter.compute_removal_costs()
        )
    ]
    best_index = int(np.argmax([scorer.sign * member.score.value for member in member_scores]))
    return Leaderboard(
        metric=scorer.name,
        source=source,
        rule=fitter.rule_name,
        members=member_scores,
        best=member_scores[best_index],
        equal=estimate_metric(scorer, equal),
        rejected_fit=rejected_fit,
        ensemble=estimate_metric(scorer, ensemble),
        gain=estimate_gain(scorer, ensemble, member_predictions[best_index]),
        task=fitter.final_predictions.task,
        predictions=replace(ensemble, task=fitter.final_predictions.task),
    )


def cross_fit_ensemble(members: Sequence[Predictions], rule: str = "fit") -> Predictions:
    """Return the predictions that `build_leaderboard` gives when its resulting rule is `rule`."""
    return EnsembleFitter.from_members(members, rule).cross_fitted_predictions


def _is_better(metric: Metric, predictions: Predictions, reference: Predictions) -> bool:
    """Return whether `predictions` beat `reference`.

    The task's loss breaks ties, which are frequent for accuracy on a few samples.
    """
    for scorer in (metric, METRICS[predictions.task.loss_metric]):
        score, reference_score = (compute_metric(scorer, p) for p in (predictions, reference))
        if abs(score - reference_score) > _TIE_TOLERANCE * abs(reference_score):
            return scorer.sign * (score - reference_score) > 0
    return False
