"""Validate the arguments of `build_ensemble` without importing Keras, so that errors are quick."""

from collections.abc import Sequence

from keras_ensemblekit.errors import check_choice
from keras_ensemblekit.scoring.leaderboard import WEIGHT_RULES, WeightRule
from keras_ensemblekit.scoring.metrics.registry import METRICS, MetricFunction
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import check_target_accuracy
from keras_ensemblekit.scoring.weights import check_weights

type FlipAxes = tuple[int, ...]

# For each kind of test-time augmentation, the flipped views that join the unflipped one.
TTA_FLIPS: dict[str, list[FlipAxes]] = {
    "horizontal": [(2,)],
    "vertical": [(1,)],
    "horizontal_and_vertical": [(2,), (1,), (1, 2)],
}


def parse_weight_rule(
    weights: str | Sequence[float] | None, member_count: int
) -> WeightRule | None:
    """Validate `weights`, and return the name of a rule or an array with a weight per member."""
    if weights is None or isinstance(weights, str):
        check_choice("weights", weights, [None, *WEIGHT_RULES])
        return weights
    return check_weights("weights", weights, member_count)


def check_fit_options(
    metric: str | MetricFunction | None, tta: str | None, target_accuracy: float | None
) -> None:
    """Raise an `InputError` if one of these options is invalid for every task."""
    check_choice("tta", tta, [None, *TTA_FLIPS])
    if not callable(metric):
        check_choice("metric", metric, [None, *METRICS])
    if target_accuracy is not None:
        check_target_accuracy(target_accuracy)
