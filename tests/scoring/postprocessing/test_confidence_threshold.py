"""The threshold of `--target-accuracy`, checked on simulated populations."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from keras_ensemblekit import InputError
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import (
    ConfidenceThreshold,
    check_target_accuracy,
)
from tests.support.predictions import simulate_multiclass, simulate_multilabel, simulate_regression


def fit_on_splits(population, target_accuracy, size, repeats=1, has_groups=True):
    """Return the population's accepted accuracy and fraction under each split's threshold."""
    results = []
    for indices in np.arange(len(population)).reshape(-1, size).repeat(repeats, axis=1):
        groups = indices if has_groups and repeats > 1 else None
        split = replace(population.select_samples(indices), groups=groups)
        threshold = ConfidenceThreshold(target_accuracy).fit(split).threshold
        is_accepted = population.confidence >= (np.inf if threshold is None else threshold)
        accuracy = population.is_correct[is_accepted].mean() if is_accepted.any() else 1
        results.append((accuracy, is_accepted.mean()))
    return np.array(results).T


@pytest.mark.parametrize(
    ("simulate", "target_accuracy"), [(simulate_multiclass, 0.95), (simulate_multilabel, 0.75)]
)
def test_target_holds_in_95_percent_of_splits(simulate, target_accuracy, rng):
    population = simulate(rng, 100_000)
    accuracies, fractions = fit_on_splits(population, target_accuracy, size=1000)
    assert np.mean(accuracies >= target_accuracy) >= 0.95
    order = np.argsort(-population.confidence)
    running_accuracy = population.is_correct[order].cumsum() / np.arange(1, len(order) + 1)
    assert fractions.mean() > 0.7 * np.mean(running_accuracy >= target_accuracy)


def test_target_holds_for_correlated_samples_only_with_groups(rng):
    population = simulate_multiclass(rng, 20_000)
    accuracies, fractions = fit_on_splits(population, 0.9, size=200, repeats=10)
    assert np.mean(accuracies >= 0.9) >= 0.95
    assert fractions.mean() > 0.2
    accuracies, _ = fit_on_splits(population, 0.9, size=200, repeats=10, has_groups=False)
    assert np.mean(accuracies >= 0.9) < 0.9


def test_threshold_of_single_fold_models_holds_for_their_average(rng):
    population = simulate_multiclass(rng, 60_000, signal=2.5)
    logits = np.log(population.values) + rng.normal(0, 1, (5, *population.values.shape))
    fold_values = special.softmax(1.5 * logits, axis=-1)  # Noisy and overconfident.
    out_of_fold = population.replace_values(fold_values[0])
    average = population.replace_values(fold_values.mean(axis=0))
    accuracies = []
    for indices in np.arange(len(population)).reshape(-1, 1500):
        postprocessor = ConfidenceThreshold(0.95).fit(out_of_fold.select_samples(indices))
        accuracies.append(
            average.is_correct[postprocessor.apply(average).details["is_accepted"]].mean()
        )
    assert np.mean(np.array(accuracies) >= 0.95) >= 0.95


def test_accurate_model_accepts_everything(rng):
    predictions = simulate_multiclass(rng, signal=4)
    assert stats.binomtest(int(predictions.is_correct.sum()), 400, 0.9, "greater").pvalue < 0.001
    postprocessor = ConfidenceThreshold(0.9).fit(predictions)
    assert (postprocessor.threshold, postprocessor.accepted_fraction) == (0, 1)
    assert "90% accuracy without a threshold" in postprocessor.describe()


@pytest.mark.parametrize("sample_count", [1, 50])
def test_too_few_samples_cannot_support_the_target(sample_count, rng):
    predictions = simulate_multiclass(rng, sample_count, signal=9)
    postprocessor = ConfidenceThreshold(0.99).fit(predictions)
    assert postprocessor.threshold is None
    assert "cannot support 99% accuracy" in postprocessor.describe()
    assert not postprocessor.apply(predictions).details["is_accepted"].any()


def test_stored_threshold_accepts_the_reported_fraction(rng):
    predictions = simulate_multiclass(rng, 1000)
    predictions = predictions.replace_values(predictions.values.astype("float32"))
    fitted = ConfidenceThreshold(0.95).fit(predictions)
    restored = ConfidenceThreshold.from_config(json.loads(json.dumps(fitted.get_config())))
    assert restored == fitted
    fraction = restored.apply(predictions).details["is_accepted"].mean()
    assert 0 < fraction < 1
    assert f"{fraction:.1%}" in restored.describe()


def test_invalid_target_and_task_are_rejected(rng):
    for target_accuracy in (0, 1, 99, float("nan"), "0.9"):
        with pytest.raises(InputError, match="`target_accuracy` must be above 0 and below 1"):
            check_target_accuracy(target_accuracy)
    with pytest.raises(InputError, match="`target_accuracy` needs.*regression"):
        ConfidenceThreshold(0.9).fit(simulate_regression(rng))
