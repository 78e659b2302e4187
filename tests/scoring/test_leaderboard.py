from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as reference

from keras_ensemblekit import optimize_weights
from keras_ensemblekit.scoring.caveats import Caveat
from keras_ensemblekit.scoring.leaderboard import build_leaderboard, cross_fit_ensemble
from keras_ensemblekit.tasks import Multiclass
from tests.support.predictions import make_predictions, simulate_members, simulate_multiclass


def wrap_members(y, members, folds=None):
    task = Multiclass.from_class_count(members[0].shape[1])
    return [replace(make_predictions(task, values, y), folds=folds) for values in members]


def rank_members(y, members, rule="fit", metric=None, folds=None):
    names = "abcdefghijkl"[: len(members)]
    return build_leaderboard(names, wrap_members(y, members, folds), rule, "samples", metric)


def test_weights_are_scored_out_of_fold(rng):
    y, members = simulate_members(rng, member_count=12, count=60)
    folds = np.arange(60) % 3
    leaderboard = rank_members(y, members, folds=folds)
    weights = optimize_weights(y[folds != 0], members[:, folds != 0])
    expected = np.tensordot(weights, members[:, folds == 0], 1)
    np.testing.assert_allclose(leaderboard.predictions.values[folds == 0], expected, atol=1e-4)
    in_sample_loss = reference.log_loss(y, np.tensordot(leaderboard.weights, members, 1))
    assert leaderboard.ensemble.value > in_sample_loss

    top_index = leaderboard.weights.argmax()
    others = np.delete(members, top_index, 0)
    reduced_loss = reference.log_loss(y, np.tensordot(optimize_weights(y, others), others, 1))
    expected_cost = reduced_loss - in_sample_loss
    assert leaderboard.members[top_index].cost == pytest.approx(expected_cost, abs=1e-5)


def test_fitted_weights_that_lose_to_equal_weights_are_replaced(rng):
    y = rng.integers(5, size=40)
    members = special.softmax(1.5 * np.eye(5)[y] + rng.normal(size=(8, 40, 5)), axis=-1)
    assert np.ptp(optimize_weights(y, members)) > 0.1
    leaderboard = rank_members(y, members)
    assert leaderboard.rule == "equal"
    np.testing.assert_allclose(leaderboard.weights, 1 / 8)
    assert leaderboard.ensemble.value == pytest.approx(reference.log_loss(y, members.mean(axis=0)))
    assert leaderboard.rejected_fit.value > leaderboard.ensemble.value
    assert "fitted weights (not used)" in str(leaderboard)
    assert "did not beat them out of fold" in str(leaderboard)


@pytest.mark.parametrize("metric", [None, "accuracy", "macro_f1"])
@pytest.mark.parametrize("seed", range(4))
def test_ensemble_never_scores_worse_than_equal_weights(metric, seed):
    y, members = simulate_members(np.random.default_rng(seed), member_count=3, count=30)
    leaderboard = rank_members(y, members, metric=metric)
    sign = -1 if metric is None else 1
    assert sign * (leaderboard.ensemble.value - leaderboard.equal.value) >= 0
    stored = [replace(member, task=leaderboard.task) for member in wrap_members(y, members)]
    restored = cross_fit_ensemble(stored, leaderboard.rule)
    np.testing.assert_allclose(restored.values, leaderboard.predictions.values)
    np.testing.assert_array_equal(restored.decisions, leaderboard.predictions.decisions)


def test_loss_breaks_a_tie_with_equal_weights():
    y = np.arange(40) % 2
    members = [0.05 + 0.9 * np.eye(2)[y], np.full((40, 2), 0.5)]
    leaderboard = rank_members(y, members, metric="accuracy")
    assert leaderboard.equal.value == leaderboard.ensemble.value == 1
    assert leaderboard.weights.tolist() == [1, 0]


def test_conclusion_reports_an_insignificant_gain(rng):
    y, members = simulate_members(rng)
    conclusion = rank_members(y, [members[0]] * 2, metric="accuracy").conclusion
    assert "not significantly better than a" in conclusion


def test_each_weight_rule_combines_as_documented(rng):
    y, members = simulate_members(rng, member_count=2)
    maxima = members.max(axis=0)
    expected = maxima / maxima.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(rank_members(y, members, "max").predictions.values, expected)
    given = rank_members(y, members, np.array([3.0, 1.0]))
    np.testing.assert_allclose(given.predictions.values, 0.75 * members[0] + 0.25 * members[1])
    assert given.equal.value == pytest.approx(reference.log_loss(y, members.mean(axis=0)))
    scores = np.array([reference.accuracy_score(y, values.argmax(axis=1)) for values in members])
    weights = rank_members(y, members, "score", "accuracy").weights
    np.testing.assert_allclose(weights, scores / scores.sum())


def test_metric_may_be_a_function(rng):
    y, members = simulate_members(rng, member_count=2, count=100)

    def compute_error_rate(y_true, y_pred):
        return np.mean(y_pred.argmax(axis=1) != y_true)

    leaderboard = rank_members(y, members, metric=compute_error_rate)
    assert leaderboard.metric == "compute_error_rate"
    assert leaderboard.best.score.value == min(compute_error_rate(y, values) for values in members)


def test_ensemble_has_the_caveats_of_all_members(rng):
    shared, other = Caveat("shared", "Shared."), Caveat("other", "Other.")
    predictions = simulate_multiclass(rng)
    members = [replace(predictions, caveats=caveats) for caveats in [(shared,), (shared, other)]]
    leaderboard = build_leaderboard(["a", "b"], members, "equal", "samples")
    assert leaderboard.predictions.caveats == (shared, other)
    assert str(leaderboard).endswith("Caveat: Shared.\nCaveat: Other.")
