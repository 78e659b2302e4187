"""95% confidence intervals from per-sample influence values.

The standard error of a score is the norm of its influence values (the delta method; DeLong's method
for ROC AUC). That takes one pass over the samples, where a bootstrap takes hundreds. It is 0 for a
perfect score, so each interval also allows for one unobserved error. Errors within a group are
correlated, so the influence values of a group are summed first.
"""

from typing import NamedTuple

import numpy as np
import scipy  # Its submodules load on first use, which keeps `predict` fast to start.

Z_95 = 1.959964
_TAIL_PROBABILITY = 0.025
_ROUNDING_ERROR = 1e-12


class Estimate(NamedTuple):
    """A value and its 95% confidence interval.

    Attributes:
        value: The point estimate.
        low: The lower bound of the interval.
        high: The upper bound of the interval.

    Example:
        >>> print(Estimate(1.0, 0.8389, 1.0))
        1.0000 (0.8389 to 1.0000)
    """

    value: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        """The distance to the farther bound, so that `value` ± `margin` contains the interval."""
        return max(self.value - self.low, self.high - self.value)

    @property
    def value_text(self) -> str:
        """The formatted value."""
        return format_score(self.value)

    @property
    def interval_text(self) -> str:
        """The formatted interval."""
        return f"{format_score(self.low)} to {format_score(self.high)}"

    def __str__(self) -> str:
        is_defined = not np.isnan(self.value)
        return f"{self.value_text} ({self.interval_text})" if is_defined else self.value_text


class Score(NamedTuple):
    """A metric's value, with the statistics that its confidence interval needs.

    Attributes:
        value: The metric over all samples.
        influences: The first-order effect of each sample on `value`. They sum to 0.
        error_step: The change in `value` that one more error would cause.
    """

    value: float
    influences: np.ndarray
    error_step: float

    @property
    def variance(self) -> float:
        return float(np.square(self.influences).sum())


def format_score(number: float) -> str:
    """Format with four decimals, or with three significant digits if that would print 0."""
    if np.isnan(number):
        return "undefined"
    return f"{number:.3g}" if _ROUNDING_ERROR < abs(number) < 1e-4 else f"{number:z.4f}"


def pool_by_group(score: Score, groups: np.ndarray | None) -> Score:
    """Return `score` with one influence value per group.

    Args:
        score: A score with one influence value per sample.
        groups: Each sample's group index, consecutive from 0, or `None` for independent samples.
    """
    if groups is None:
        return score
    group_sizes = np.bincount(groups)
    group_count = len(group_sizes)
    typical_size = group_sizes @ group_sizes / len(groups)
    pooled = score._replace(influences=np.bincount(groups, score.influences))
    # The design effect if one more group had been entirely incorrect: the number of samples that
    # an unobserved error would affect.
    extra_variance = typical_size * score.error_step**2
    design_effect = (pooled.variance + typical_size * extra_variance) / (
        score.variance + extra_variance or 1
    )
    # The variance of a few groups is itself uncertain, so use Student's t quantile.
    t_quantile = scipy.special.stdtrit(group_count - 1, 1 - _TAIL_PROBABILITY)
    inflation = np.sqrt(group_count / (group_count - 1)) * t_quantile / Z_95
    error_step = score.error_step * max(float(design_effect), 1)
    return Score(score.value, inflation * pooled.influences, error_step)


def compute_effective_sample_size(score: Score) -> float:
    """Return the number of independent trials for which a proportion has `score`'s variance."""
    proportion = float(np.clip(score.value, 0, 1))
    return (proportion * (1 - proportion) + score.error_step) / (
        score.variance + score.error_step**2
    )


def compute_normal_interval(value: float, standard_error: float) -> Estimate:
    """Return the symmetric interval of a normally distributed estimate."""
    return Estimate(value, value - Z_95 * standard_error, value + Z_95 * standard_error)


def compute_proportion_interval(score: Score) -> Estimate:
    """Return Wilson's interval at the effective sample size."""
    proportion = float(np.clip(score.value, 0, 1))
    shrinkage = Z_95**2 / compute_effective_sample_size(score)
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    radius = np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4) / (1 + shrinkage)
    bounds = np.clip([center - radius, center + radius], [0, proportion], [proportion, 1])
    return Estimate(proportion, *bounds.tolist())


def compute_agreement_interval(score: Score) -> Estimate:
    """Return Wilson's interval, rescaled for a score in [-1, 1]."""
    rescaled = Score((score.value + 1) / 2, score.influences / 2, score.error_step / 2)
    return Estimate(*(2 * number - 1 for number in compute_proportion_interval(rescaled)))


def compute_loss_interval(score: Score) -> Estimate:
    """Return Fay and Feuer's gamma interval, which is right-skewed like a mean of losses."""
    low = _compute_gamma_quantile(score.value, score.variance, _TAIL_PROBABILITY)
    high = _compute_gamma_quantile(
        score.value + score.error_step, score.variance + score.error_step**2, 1 - _TAIL_PROBABILITY
    )
    return Estimate(score.value, min(low, score.value), max(high, score.value))


def compute_paired_difference(first: Score, second: Score, min_step: float = 0) -> Estimate:
    """Return `first` minus `second`, paired by sample.

    If the scores differ on any sample, the variance includes one unobserved sample whose difference
    is the largest observed one, or `min_step`. Otherwise four samples that all favor one model
    would be significant.
    """
    differences = np.abs(first.influences - second.influences)
    unobserved = max(differences.max(), min_step) if differences.any() else 0
    standard_error = np.sqrt(np.square(differences).sum() + unobserved**2)
    return compute_normal_interval(first.value - second.value, float(standard_error))


def _compute_gamma_quantile(mean: float, variance: float, level: float) -> float:
    if not (mean and variance):
        return mean
    return float(scipy.special.gammaincinv(mean**2 / variance, level) * variance / mean)
