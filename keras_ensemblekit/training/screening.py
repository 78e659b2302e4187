"""Decide whether a candidate model improves the ensemble of the models before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from keras_ensemblekit.scoring.leaderboard import build_leaderboard
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.predictions import Predictions, estimate_gain


@dataclass(frozen=True, kw_only=True)
class ScreeningRule:
    """On which folds a candidate is screened, and how much it must lower the loss.

    Attributes:
        fold: The index of the one fold, or `None` for all.
        min_fraction_of_loss: The minimum gain, relative to the loss without the candidate.
        min_fraction_of_baseline_loss: The same, relative to a constant prediction's loss. A large
            fraction of a loss that is already negligible is still negligible.
        requires_significance: Whether the gain's confidence interval must exclude 0.
    """

    fold: int | None
    min_fraction_of_loss: float
    min_fraction_of_baseline_loss: float
    requires_significance: bool


# A smaller gain is not worth the time of the other folds.
TRAINED_MODEL_RULE = ScreeningRule(
    fold=0,
    min_fraction_of_loss=0.05,
    min_fraction_of_baseline_loss=0.01,
    requires_significance=True,
)
# Its embeddings are computed already, so the gain need only repay a slower ensemble.
LINEAR_PROBE_RULE = ScreeningRule(
    fold=None,
    min_fraction_of_loss=0.02,
    min_fraction_of_baseline_loss=0.001,
    requires_significance=False,
)


def evaluate_candidate(
    members: Sequence[Predictions], candidate: Predictions, rule: ScreeningRule
) -> tuple[bool, str]:
    """Return whether `candidate` lowers the loss of `members` enough, and the losses as text.

    Both ensembles are scored on samples that their weights were not fitted to.
    """
    # Samples count individually: one fold can hold too few groups for any gain to be significant.
    predictions = [replace(member, groups=None) for member in (*members, candidate)]
    names = [str(index) for index in range(len(predictions))]
    loss = candidate.task.loss_metric
    with_candidate, without_candidate = (
        build_leaderboard(names[:count], predictions[:count], "fit", "screening", loss)
        for count in (len(predictions), len(members))
    )
    gain = estimate_gain(METRICS[loss], with_candidate.predictions, without_candidate.predictions)
    min_gain = max(
        rule.min_fraction_of_loss * without_candidate.ensemble.value,
        rule.min_fraction_of_baseline_loss * candidate.constant_score(loss),
    )
    losses = (
        f"{loss} {without_candidate.ensemble.value:.3g} without it, "
        f"{with_candidate.ensemble.value:.3g} with it"
    )
    is_significant = gain.low > 0 or not rule.requires_significance
    return bool(gain.value > min_gain and is_significant), losses
