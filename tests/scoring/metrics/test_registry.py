"""Every metric against scikit-learn."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics as reference

from keras_ensemblekit import InputError
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.predictions import compute_metric
from tests.support.predictions import (
    SIMULATORS,
    simulate_binary,
    simulate_multiclass,
    simulate_multilabel,
    simulate_regression,
)

CASES = [
    (simulate, name)
    for simulate in [*SIMULATORS, simulate_binary]
    for name in simulate(np.random.default_rng(0)).task.metrics
]


def compute_reference(name, predictions, **options):
    y, values, labels = predictions.targets, predictions.values, predictions.decisions
    is_multilabel = predictions.task.name == "multilabel"
    is_binary = predictions.class_names == ["0", "1"]
    one_hot = np.eye(values.shape[1])[y] if predictions.task.name == "multiclass" else y

    def average_labels(score, y_pred):
        if is_multilabel:
            return np.mean([score(*pair, **options) for pair in zip(y.T, y_pred.T)])
        return score(y, y_pred, **options)

    f2_average = "samples" if is_multilabel else "binary" if is_binary else "macro"
    f_score = partial(reference.fbeta_score, y, labels, zero_division=0, **options)
    return {
        "accuracy": lambda: reference.accuracy_score(y, labels, **options),
        "balanced_accuracy": lambda: average_labels(reference.balanced_accuracy_score, labels),
        "macro_f1": lambda: f_score(beta=1, average="macro"),
        "f2": lambda: f_score(beta=2, average=f2_average),
        "kappa": lambda: reference.cohen_kappa_score(y, labels, weights="quadratic", **options),
        "roc_auc": lambda: reference.roc_auc_score(one_hot, values, **options),
        "log_loss": lambda: average_labels(reference.log_loss, values),
        "brier": lambda: average_labels(reference.brier_score_loss, values),
        "mse": lambda: reference.mean_squared_error(one_hot, values, **options),
        "rmse": lambda: reference.root_mean_squared_error(y, values, **options),
        "mae": lambda: reference.mean_absolute_error(y, values, **options),
    }[name]()


@pytest.mark.parametrize(("simulate", "name"), CASES)
def test_metric_equals_scikit_learn(simulate, name, rng):
    predictions, weights = simulate(rng), rng.random(400) * (rng.random(400) < 0.9)
    assert predictions.score(name).value == pytest.approx(compute_reference(name, predictions))
    expected = compute_reference(name, predictions, sample_weight=weights)
    assert compute_metric(METRICS[name], predictions, weights) == pytest.approx(expected)


@pytest.mark.parametrize(("simulate", "name"), CASES)
def test_influence_is_the_derivative_by_sample_weight(simulate, name, rng):
    predictions, metric, perturbation = simulate(rng), METRICS[name], 1e-4 * rng.normal(size=400)
    arguments = (predictions.y_true, predictions.get_y_pred(metric), predictions.task)
    score = metric.compute_score(*arguments)
    change = metric.compute_value(*arguments, 1 + perturbation) - score.value
    assert change == pytest.approx(score.influences @ perturbation, rel=0.01, abs=1e-11)


@pytest.mark.parametrize(("simulate", "name"), CASES)
def test_no_constant_prediction_beats_the_baseline(simulate, name, rng):
    predictions, metric = simulate(rng), METRICS[name]
    baseline = predictions.constant_score(name)
    for values in predictions.values[:15]:
        constant = predictions.replace_values(np.tile(values, (400, 1)))
        assert metric.sign * (baseline - compute_metric(metric, constant)) > -1e-6


@pytest.mark.parametrize("seed", range(3))
def test_roc_auc_counts_ties_as_half(seed):
    predictions = simulate_multilabel(np.random.default_rng(seed), 100, frequencies=[0.3] * 20)
    predictions = predictions.replace_values(predictions.values.round(1))
    expected = compute_reference("roc_auc", predictions)
    assert predictions.score("roc_auc").value == pytest.approx(expected)


def test_absent_classes_are_excluded_as_in_scikit_learn(rng):
    predictions = simulate_multiclass(rng)
    subset = predictions.select_samples((predictions.targets < 3) & (predictions.decisions < 4))
    assert subset.score("macro_f1").value == pytest.approx(compute_reference("macro_f1", subset))
    assert str(subset.select_samples(subset.targets == 0).score("roc_auc")) == "undefined"


def test_function_bootstrap_agrees_with_the_analytic_interval(rng):
    predictions = simulate_regression(rng)
    actual, expected = predictions.score(reference.mean_absolute_error), predictions.score("mae")
    assert actual.value == pytest.approx(expected.value)
    assert actual.margin == pytest.approx(expected.margin, rel=0.25)


def test_function_takes_one_or_two_columns_for_two_classes(rng):
    predictions = simulate_binary(rng, 60)
    auc = predictions.score(reference.roc_auc_score).value
    assert auc == pytest.approx(predictions.score("roc_auc").value)
    accuracy = predictions.score(lambda y_true, y_pred: np.mean(y_pred.argmax(1) == y_true)).value
    assert accuracy == pytest.approx(predictions.score("accuracy").value)


def test_metric_of_another_task_is_rejected(rng):
    with pytest.raises(InputError, match="(?s)(?=.*regression)(?=.*rmse)"):
        simulate_regression(rng).score("accuracy")
