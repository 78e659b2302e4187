import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from keras_ensemblekit import InputError
from keras_ensemblekit.scoring.caveats import (
    find_overlap_caveats,
    find_selection_caveats,
    find_split_caveats,
    find_test_caveats,
)
from keras_ensemblekit.scoring.evaluation import Evaluation
from tests.support.predictions import (
    simulate_multiclass,
    simulate_multilabel,
    simulate_ordinal,
    simulate_regression,
)


@pytest.mark.parametrize("simulate", [simulate_multiclass, simulate_multilabel, simulate_ordinal])
def test_class_scores_equal_scikit_learn(simulate, rng):
    predictions = simulate(rng)
    y_true, y_pred = predictions.targets, predictions.decisions
    result = Evaluation(predictions).as_dict()
    expected = reference.classification_report(y_true, y_pred, output_dict=True, zero_division=0)
    assert result["macro_f1"] == pytest.approx(expected["macro avg"]["f1-score"])
    assert len(result["per_class"]) == len(predictions.class_names)
    for name, *scores in (row.values() for row in result["per_class"]):
        assert scores == pytest.approx(list(expected[name].values()))
    if simulate is not simulate_multilabel:
        assert result["confusion_matrix"] == reference.confusion_matrix(y_true, y_pred).tolist()
        np.testing.assert_array_equal(
            Evaluation(predictions).confusion_matrix(np.array([3, 1])),
            reference.confusion_matrix(y_true, y_pred, labels=[3, 1]),
        )


def test_json_keeps_the_released_keys(rng):
    result = Evaluation(simulate_multiclass(rng)).as_dict()
    assert set(result) >= {
        *("images", "seen_images", "task", "metric", "scores", "accuracy", "accuracy_margin"),
        *("log_loss", "macro_precision", "macro_recall", "macro_f1", "per_class", "class_names"),
        "confusion_matrix",
    }
    assert set(result["scores"]["accuracy"]) == {"value", "low", "high", "constant"}


def test_undefined_score_is_null_in_json(rng):
    predictions = simulate_multiclass(rng)
    result = Evaluation(predictions.select_samples(predictions.targets == 0)).as_dict(["roc_auc"])
    assert json.loads(json.dumps(result, allow_nan=False))["roc_auc"] is None


def test_regression_is_scored_by_column(rng):
    evaluation = Evaluation(simulate_regression(rng))
    y_true, y_pred = evaluation.labels, evaluation.probabilities
    expected = reference.r2_score(y_true, y_pred, multioutput="raw_values")
    assert [column.r2 for column in evaluation.per_column] == pytest.approx(expected)
    with pytest.raises(InputError, match="confusion matrix.*regression"):
        evaluation.confusion_matrix()


def test_deferring_keeps_the_most_confident_samples(rng):
    predictions = simulate_multiclass(rng)
    confidence, accuracy = Evaluation(predictions).deferring(0.25)
    kept = predictions.select_samples(predictions.values.max(axis=1) >= confidence)
    assert len(kept) == 300
    assert accuracy == reference.accuracy_score(kept.targets, kept.decisions)


def test_deferral_table_on_fifty_images_has_intervals(rng):
    table = Evaluation(simulate_multiclass(rng, 50, signal=9)).deferral_table
    wilson = stats.binomtest(25, 25).proportion_ci(method="wilson")
    assert table[-1][-1] == f"1.0000 ({wilson.low:.4f} to 1.0000)"


def test_caveats_are_in_the_summary_and_the_json(rng):
    caveats = (
        *find_split_caveats(has_groups=False, unused_columns=["site"], corrected_label_count=2),
        *find_selection_caveats(epoch_selected_models=["cnn"], screened_models=["vit"]),
        *find_test_caveats(similar_image_count=4),
        *find_overlap_caveats(
            overlap_count=3, sample_count=9, has_training_record=False, has_unchecked_groups=True
        ),
    )
    predictions = replace(simulate_multiclass(rng), caveats=caveats)
    evaluation = Evaluation(predictions.select_samples(predictions.targets != 3))
    entries = evaluation.as_dict()["caveats"]
    assert [entry["code"] for entry in entries] == [
        *("no_groups", "unused_columns", "corrected_labels", "epoch_selection", "model_selection"),
        "similar_test_images",
        *("training_overlap", "unchecked_overlap", "unchecked_groups", "missing_classes"),
    ]
    summary = str(evaluation)
    assert all(entry["message"] in summary for entry in entries)
    assert all(text in summary for text in ("'site'", "'cnn'", "'vit'", "3 of these 9"))
    assert "no image of '3'." in summary


def test_sound_evaluation_has_no_caveats(rng):
    assert not find_split_caveats(has_groups=True) + find_selection_caveats()
    assert not find_test_caveats(similar_image_count=0)
    assert not find_overlap_caveats(overlap_count=0, sample_count=9)
    assert Evaluation(simulate_multiclass(rng)).as_dict()["caveats"] == []


def test_rejected_samples_are_counted_and_accepted_ones_scored(rng):
    predictions = simulate_multiclass(rng)
    is_accepted = np.arange(400) >= 100
    details = {"is_ood": np.arange(400) < 20, "is_accepted": is_accepted}
    evaluation = Evaluation(replace(predictions, details=details))
    expected = predictions.is_correct[is_accepted].mean()
    result = evaluation.as_dict()
    assert (result["ood_images"], result["accepted_images"]) == (20, 300)
    assert result["accepted_accuracy"]["value"] == pytest.approx(expected)
    assert "out of distribution: 20 of 400" in str(evaluation)
    assert f"Accepted: 300 of 400 images (75.0%), with accuracy {expected:.4f}" in str(evaluation)
    assert "Accepted" not in str(Evaluation(predictions))
