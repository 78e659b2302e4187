"""The paired comparison of `evaluate --baseline`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as reference

from keras_ensemblekit import InputError
from keras_ensemblekit.scoring.caveats import Caveat
from keras_ensemblekit.scoring.comparison import compare_predictions
from keras_ensemblekit.scoring.evaluation import Evaluation
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression
from tests.support.predictions import (
    SIMULATORS,
    make_predictions,
    simulate_multiclass,
    simulate_multilabel,
    simulate_regression,
)


def add_noise(predictions, rng, scale):
    logits = np.log(predictions.values) + rng.normal(0, scale, predictions.values.shape)
    return replace(predictions.replace_values(special.softmax(logits, axis=1)), targets=None)


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_model_does_not_differ_from_itself(simulate, rng):
    predictions = simulate(rng)
    [paired] = compare_predictions(predictions, replace(predictions, targets=None)).scores
    assert paired.score == paired.baseline_score == predictions.score()
    assert (paired.difference.value, paired.result) == (0, "inconclusive")


def test_agreement_on_few_samples_leaves_a_margin(rng):
    predictions = simulate_multiclass(rng, 20)
    [paired] = compare_predictions(predictions, predictions).scores
    assert paired.difference == pytest.approx((0, -1.96 / 20, 1.96 / 20), abs=1e-4)


def test_difference_has_the_interval_of_a_paired_t_test(rng):
    predictions = simulate_multiclass(rng, 2000)
    baseline = add_noise(predictions, rng, 2)
    loss, accuracy = compare_predictions(predictions, baseline, ["log_loss"]).scores
    is_correct = [(each.decisions == predictions.targets) * 1.0 for each in (predictions, baseline)]
    expected = stats.ttest_rel(*is_correct).confidence_interval()
    assert accuracy.difference[1:] == pytest.approx(expected, abs=2e-4)
    assert loss.difference.high < 0 < accuracy.difference.low
    assert loss.result == accuracy.result == "better"
    [reverse] = compare_predictions(predictions.replace_values(baseline.values), predictions).scores
    assert reverse.result == "worse"


def test_groups_widen_the_interval(rng):
    predictions = simulate_multiclass(rng, 200)
    baseline, indices = add_noise(predictions, rng, 2), np.arange(200).repeat(10)
    grouped = replace(predictions.select_samples(indices), groups=indices)
    [actual] = compare_predictions(grouped, baseline.select_samples(indices)).scores
    [expected] = compare_predictions(predictions, baseline).scores
    assert actual.difference.margin == pytest.approx(expected.difference.margin, rel=0.05)


def test_classes_are_matched_by_name_after_additions_and_removals(rng):
    predictions = replace(simulate_multiclass(rng), task=Multiclass(tuple("abcde")))
    baseline_values = predictions.values[:, [3, 2, 1, 0]] * [1, 1, 1, 0.1]
    baseline = make_predictions(Multiclass(tuple("dcbz"), priors=(2, 1, 1, 1)), baseline_values)
    comparison = compare_predictions(predictions, baseline)
    overall, shared = comparison.scores
    y_true, y_pred = np.array(predictions.task.decode(predictions.targets)), baseline.labels
    is_shared = np.isin(y_true, list("bcd"))
    assert comparison.added_classes == ["a", "e"]
    assert overall.score == predictions.score()
    assert overall.baseline_score.value == pytest.approx(reference.accuracy_score(y_true, y_pred))
    assert shared.sample_count == is_shared.sum()
    assert shared.baseline_score.value == pytest.approx((y_true == y_pred)[is_shared].mean())
    assert (overall.result, shared.result) == ("better", "worse")


def test_added_label_is_excluded_from_the_shared_score(rng):
    predictions = replace(simulate_multilabel(rng), task=Multilabel(tuple("abcd")))
    baseline = make_predictions(Multilabel(tuple("dbcz")), predictions.values[:, [3, 1, 2, 0]])
    overall, shared = compare_predictions(predictions, baseline).scores
    assert (overall.result, shared.difference.value) == ("better", 0)
    y_true, y_pred = predictions.targets[:, 1:], predictions.decisions[:, 1:]
    assert shared.score.value == pytest.approx(reference.f1_score(y_true, y_pred, average="macro"))


def test_added_ordinal_level_shifts_the_baseline_scale():
    predictions = make_predictions(Ordinal(("low", "mid", "high")), [[0], [1], [2]], [0, 1, 2])
    baseline = make_predictions(Ordinal(("low", "high")), [[0], [0.5], [1]])
    mae = compare_predictions(predictions, baseline, ["mae"]).scores[0]
    assert mae.baseline_score.value == 0


def test_regression_targets_are_matched_by_name(rng):
    predictions = simulate_regression(rng)
    baseline = make_predictions(Regression(("tilt", "size")), predictions.values[:, ::-1])
    assert compare_predictions(predictions, baseline).scores[0].difference.value == 0


@pytest.mark.parametrize("task", [Multiclass(("x", "y")), Multilabel(("a", "b"))])
def test_baseline_for_another_task_is_rejected(task):
    predictions = make_predictions(Multiclass(("a", "b")), np.eye(2), [0, 1])
    with pytest.raises(InputError, match="`baseline` must be a model for a comparable task"):
        compare_predictions(predictions, make_predictions(task, np.eye(2)))


def test_comparison_is_in_the_summary_and_the_json(rng):
    predictions = simulate_multiclass(rng)
    baseline = replace(add_noise(predictions, rng, 4), caveats=(Caveat("code", "Overlap."),))
    comparison = compare_predictions(predictions, baseline)
    evaluation = Evaluation(predictions, comparison=comparison)
    assert str(comparison.scores[0].difference) in str(evaluation)
    assert "Caveat for the baseline model: Overlap." in str(evaluation)
    result = json.loads(json.dumps(evaluation.as_dict(), allow_nan=False))["comparison"]
    assert result["scores"][0]["difference"] == comparison.scores[0].difference._asdict()
    assert result["caveats"] == [{"code": "code", "message": "Overlap."}]
