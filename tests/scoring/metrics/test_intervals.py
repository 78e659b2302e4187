"""Confidence intervals against SciPy, and their coverage of simulated populations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mean_absolute_error

from keras_ensemblekit.tasks import Multiclass
from tests.support.predictions import (
    make_predictions,
    simulate_binary,
    simulate_multiclass,
    simulate_multilabel,
    simulate_ordinal,
    simulate_regression,
)

BINARY = Multiclass.from_class_count(2)


def repeat_as_groups(predictions):
    indices = np.arange(len(predictions)).repeat(10)
    return replace(predictions.select_samples(indices), groups=indices)


def split_population(population, size):
    return list(map(population.select_samples, np.arange(len(population)).reshape(-1, size)))


def measure_coverage(scores, expected):
    return np.mean([score.low <= expected <= score.high for score in scores])


@pytest.mark.parametrize("correct_count", [0, 1, 13, 20])
def test_accuracy_has_the_wilson_interval(correct_count):
    targets = (np.arange(20) >= correct_count).astype(int)
    score = make_predictions(BINARY, np.eye(2)[[0] * 20], targets).score("accuracy")
    expected = stats.binomtest(correct_count, 20).proportion_ci(method="wilson")
    assert score == pytest.approx((correct_count / 20, *expected), abs=1e-6)


@pytest.mark.parametrize("name", [name for name in Multiclass.metrics if name != "mse"])
def test_perfect_score_on_twenty_samples_has_a_margin(name):
    y = np.arange(20) % 2
    assert make_predictions(BINARY, np.eye(2)[y], y).score(name).margin > 0.04


@pytest.mark.parametrize(
    ("simulate", "name"),
    [
        (simulate_multiclass, "accuracy"),
        (simulate_multiclass, "macro_f1"),
        (simulate_multiclass, "balanced_accuracy"),
        (simulate_multiclass, "log_loss"),
        (simulate_binary, "roc_auc"),
        (simulate_binary, "f2"),
        (simulate_multilabel, "f2"),
        (simulate_ordinal, "kappa"),
        (simulate_regression, "rmse"),
    ],
)
def test_intervals_cover_the_population_score(simulate, name, rng):
    population = simulate(rng, 20_000)
    scores = [subset.score(name) for subset in split_population(population, 100)]
    assert measure_coverage(scores, population.score(name).value) > 0.9
    standard_error = np.std([score.value for score in scores])
    assert np.mean([score.high - score.low for score in scores]) < 6 * standard_error


@pytest.mark.parametrize(
    ("simulate", "name"),
    [
        (simulate_multiclass, "accuracy"),
        (simulate_multiclass, "log_loss"),
        (simulate_multiclass, "roc_auc"),
        (simulate_regression, "rmse"),
    ],
)
def test_intervals_cover_the_population_score_with_groups(simulate, name, rng):
    population = simulate(rng, 8000)
    expected = population.score(name).value
    subsets = list(map(repeat_as_groups, split_population(population, 40)))
    assert measure_coverage([subset.score(name) for subset in subsets], expected) > 0.9
    ungrouped_scores = [replace(subset, groups=None).score(name) for subset in subsets]
    assert measure_coverage(ungrouped_scores, expected) < 0.7


def test_repeating_samples_within_groups_does_not_narrow_the_interval(rng):
    predictions = simulate_regression(rng)
    expected = pytest.approx(predictions.score("mae").margin, rel=0.25)
    for metric in ("mae", mean_absolute_error):
        assert repeat_as_groups(predictions).score(metric).margin == expected
    perfect = repeat_as_groups(simulate_multiclass(rng, 20, signal=9))
    wilson = stats.binomtest(20, 20).proportion_ci(method="wilson")
    assert perfect.score("accuracy").low == pytest.approx(wilson.low)


def test_groups_of_independent_samples_barely_widen_the_interval(rng):
    predictions = simulate_multiclass(rng, 2000)
    grouped = replace(predictions, groups=np.arange(2000) // 5)
    assert grouped.score().margin == pytest.approx(predictions.score().margin, rel=0.15)
    assert not replace(predictions, groups=np.arange(2000) % 2).is_near_chance
