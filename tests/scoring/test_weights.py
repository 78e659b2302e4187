"""`optimize_weights`."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn import metrics as reference

from keras_ensemblekit import optimize_weights
from keras_ensemblekit.tasks import Multiclass
from tests.support.predictions import simulate_members

REFERENCE_LOSSES = {"log_loss": reference.log_loss, "brier": reference.brier_score_loss}


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
@pytest.mark.parametrize("seed", range(3))
def test_convex_metrics_reach_the_optimum(name, seed):
    rng = np.random.default_rng(seed)
    (y, members), sample_weight = simulate_members(rng), rng.random(400)

    def compute_loss(weights):
        values = np.tensordot(weights, members, 1)
        return REFERENCE_LOSSES[name](y, values, sample_weight=sample_weight)

    weights = optimize_weights(y, members, metric=name, sample_weight=sample_weight)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    optimum = optimize.minimize(lambda logits: compute_loss(special.softmax(logits)), np.zeros(4))
    assert compute_loss(weights) <= optimum.fun + 1e-7


def test_regression_recovers_known_weights(rng):
    members, expected = rng.normal(1000, 50, (3, 200)), [0.2, 0.8, 0]
    weights = optimize_weights(expected @ members, members, metric="mse")
    np.testing.assert_allclose(weights, expected, atol=1e-4)


def test_label_encodings_give_equal_weights(rng):
    y, members = simulate_members(rng, class_count=2)
    expected = optimize_weights(y, members)
    np.testing.assert_allclose(optimize_weights(np.eye(2)[y], list(members)), expected, atol=1e-4)
    np.testing.assert_allclose(optimize_weights(y, members[..., 1]), expected, atol=1e-4)


def test_multilabel_prefers_the_informative_member(rng):
    y = rng.integers(2, size=(200, 3))
    assert optimize_weights(y, [rng.random((200, 3)), 0.1 + 0.8 * y])[1] > 0.95


@pytest.mark.parametrize("metric", ["kappa", "rmse", "mae"])
def test_ordinal_and_regression_prefer_the_informative_member(metric, rng):
    y = rng.integers(5, size=300)
    members = [y + rng.normal(0, noise, 300) for noise in (3, 0.2)]
    assert optimize_weights(y, members, metric=metric)[1] > 0.95


@pytest.mark.parametrize("name", Multiclass.metrics)
def test_identical_members_with_saturated_values_and_absent_classes(name):
    y = np.arange(30) % 2
    correct, incorrect = np.eye(4)[y], np.eye(4)[1 - y]
    weights = optimize_weights(y, [correct, correct, incorrect], metric=name)
    np.testing.assert_allclose(weights, [0.5, 0.5, 0], atol=1e-4)


def test_search_replaces_the_convex_solution_only_for_a_significant_gain(rng):
    y, members = simulate_members(rng, count=30)
    expected = optimize_weights(y, members)
    np.testing.assert_array_equal(optimize_weights(y, members, metric="accuracy"), expected)

    def compute_error_rate(y_true, y_pred):
        return np.mean((y_pred > 0.5) != y_true)

    y = np.arange(1000) % 2
    underconfident = 0.49 + 0.02 * y
    noisy = np.where(rng.random(1000) < 0.8, y, 1 - y) * 0.6 + 0.2
    assert optimize_weights(y, [underconfident, noisy])[1] > 0.9
    for metric in ("accuracy", compute_error_rate):
        assert optimize_weights(y, [underconfident, noisy], metric=metric)[0] > 0.95


def test_errors_name_the_invalid_member(rng):
    y, members = simulate_members(rng)
    with pytest.raises(ValueError, match="Member 1's predictions must have the shape"):
        optimize_weights(y, [members[0], members[1, :-1]])
    with pytest.raises(ValueError, match="Member 1.*not probabilities"):
        optimize_weights(y, [members[0], np.log(members[1])])
    with pytest.raises(ValueError, match="class indices"):
        optimize_weights(y + 1, members)
    members[2, 7, 0] = np.nan
    with pytest.raises(ValueError, match="Member 2.*NaN"):
        optimize_weights(y, members)
