"""Priors, thresholds and cut points, scored on samples that they were not fitted to."""

from dataclasses import replace

import numpy as np
import pytest

from keras_ensemblekit.scoring.leaderboard import build_leaderboard
from keras_ensemblekit.scoring.postprocessing.decision_rules import DecisionRule
from keras_ensemblekit.tasks import Task
from tests.support.predictions import simulate_multiclass, simulate_multilabel, simulate_ordinal

SIMULATORS = [simulate_multiclass, simulate_multilabel, simulate_ordinal]


def fit_rule(predictions):
    return DecisionRule(predictions.task).fit(predictions)


def measure_mean_gain(simulate, rng, **options):
    """Return the gain on new samples of rules that are fitted to 400 samples."""
    test = simulate(rng, 10_000, **options)
    rules = [fit_rule(simulate(rng, 400, **options)) for _ in range(4)]
    return np.mean([rule.apply(test).score().value for rule in rules]) - test.score().value


@pytest.mark.parametrize(
    ("simulate", "options", "min_gain"),
    [
        (simulate_multiclass, {"metric": "balanced_accuracy"}, 0.02),
        (simulate_multiclass, {"metric": "macro_f1", "bias": 2}, 0.02),
        (simulate_multiclass, {"metric": "f2", "frequencies": (0.9, 0.1), "signal": 1.2}, 0.1),
        (simulate_multilabel, {"metric": "f2"}, 0.02),
        (simulate_multilabel, {"bias": 2.5}, 0.03),
        (simulate_multilabel, {"metric": "balanced_accuracy"}, 0.04),
        (simulate_ordinal, {"bias": 0.5}, 0.05),
        (simulate_ordinal, {"metric": "accuracy", "bias": 0.5}, 0.1),
    ],
)
def test_fitted_rule_improves_on_a_suboptimal_default(simulate, options, min_gain, rng):
    assert measure_mean_gain(simulate, rng, **options) > min_gain


@pytest.mark.parametrize(
    ("simulate", "options"),
    [
        (simulate_multiclass, {"metric": "accuracy"}),
        (simulate_multiclass, {"metric": "macro_f1", "frequencies": [0.2] * 5}),
        (simulate_multilabel, {"metric": "macro_f1", "frequencies": [0.5] * 4, "signal": 3}),
        (simulate_multilabel, {"metric": "accuracy"}),
        (simulate_ordinal, {"signal": 3}),
    ],
)
def test_fitted_rule_does_not_degrade_an_optimal_default(simulate, options, rng):
    assert measure_mean_gain(simulate, rng, **options) > -0.003


@pytest.mark.parametrize("metric", [None, "log_loss", "roc_auc"])
def test_multiclass_keeps_argmax_unless_the_metric_uses_predicted_labels(metric, rng):
    assert fit_rule(simulate_multiclass(rng, bias=3, metric=metric)).task.priors is None


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_each_fold_uses_the_rule_of_the_other_folds(simulate, rng):
    predictions = replace(simulate(rng, bias=2, metric="macro_f1"), folds=np.arange(400) % 4)
    leaderboard = build_leaderboard(["only"], [predictions], "fit", "samples")
    assert leaderboard.task == fit_rule(predictions).task != predictions.task
    assert Task.from_config(leaderboard.task.get_config()) == leaderboard.task
    fold_mask = predictions.folds == 0
    expected = fit_rule(predictions.select_samples(~fold_mask)).apply(predictions).decisions
    np.testing.assert_array_equal(leaderboard.predictions.decisions[fold_mask], expected[fold_mask])
    assert leaderboard.ensemble == leaderboard.predictions.score()


def test_ensemble_gain_excludes_the_gain_of_thresholds(rng):
    predictions = simulate_multilabel(rng, bias=2)
    leaderboard = build_leaderboard(["a", "b"], [predictions] * 2, "fit", "samples", "f2")
    assert leaderboard.task.metric == "f2"
    assert leaderboard.gain.value == pytest.approx(0)


@pytest.mark.parametrize("simulate", SIMULATORS)
@pytest.mark.parametrize("sample_count", [1, 2, 7])
def test_few_samples_with_saturated_values_give_a_valid_rule(simulate, sample_count, rng):
    predictions = simulate(rng, sample_count, metric="balanced_accuracy")
    is_multiclass = simulate is simulate_multiclass
    saturated = np.eye(5)[predictions.decisions] if is_multiclass else predictions.values.round()
    members = [predictions.replace_values(saturated)] * 2
    with np.errstate(all="raise", under="ignore"):
        leaderboard = build_leaderboard(["a", "b"], members, "fit", "samples")
    assert 0 <= leaderboard.ensemble.low <= leaderboard.ensemble.high <= 1
