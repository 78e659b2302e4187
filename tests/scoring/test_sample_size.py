from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from keras_ensemblekit.scoring.sample_size import compute_sample_size_curve
from tests.support.predictions import simulate_multiclass


def simulate_run(rng, count):
    return replace(simulate_multiclass(rng, count, [0.2] * 5), folds=np.arange(count) // 4 % 5)


def test_subsets_are_nested_whole_groups_outside_the_validation_fold(rng):
    predictions, group_ids, calls = simulate_run(rng, 3200), np.arange(3200) // 4, []

    def fit_predict(training_indices, validation_indices):
        calls.append((set(training_indices), set(predictions.folds[validation_indices])))
        assert not calls[-1][1] & set(predictions.folds[training_indices])
        assert set(np.bincount(group_ids[training_indices])) == {0, 4}
        return predictions.values[validation_indices]

    curve = compute_sample_size_curve(predictions, group_ids, fit_predict, "a model")
    assert curve.sample_counts == [320, 640, 1280, 2560]
    assert [folds for _, folds in calls] == [{0}, {1}] * 3
    assert all(smaller < larger for (smaller, _), (larger, _) in zip(calls, calls[2:]))
    assert not curve.is_improving


def test_model_that_lacks_data_is_improving(rng):
    predictions = simulate_run(rng, 600)
    y, folds = predictions.targets, predictions.folds
    x = 0.17 * rng.normal(size=(5, 300))[y] + rng.normal(size=(600, 300))

    def fit_predict(training_indices, validation_indices):
        model = LogisticRegression().fit(x[training_indices], y[training_indices])
        return model.predict_proba(x[validation_indices])

    cv = PredefinedSplit(folds)
    values = cross_val_predict(LogisticRegression(), x, y, cv=cv, method="predict_proba")
    out_of_fold = predictions.replace_values(values)
    curve = compute_sample_size_curve(out_of_fold, np.arange(600), fit_predict, "a model")
    expected = np.mean(values.argmax(axis=1) == y)
    assert curve.scores[-1].value == pytest.approx(expected)
    assert curve.last_gain.value == pytest.approx(expected - curve.scores[-2].value)
    assert curve.is_improving


def test_too_few_samples_give_no_curve(rng):
    assert compute_sample_size_curve(simulate_run(rng, 36), np.arange(36), None, "a model") is None
