import numpy as np
import pytest
from sklearn import metrics as reference

from keras_ensemblekit.report import plots
from keras_ensemblekit.scoring.evaluation import Evaluation
from tests.report.histories import OVERFITTING
from tests.support.predictions import simulate_multiclass, simulate_multilabel


@pytest.mark.parametrize("class_count", [2, 104])
def test_confusion_matrix_equals_scikit_learn(rng, class_count):
    evaluation = Evaluation(simulate_multiclass(rng, 2000, [1 / class_count] * class_count))
    axes = plots.confusion_matrix(evaluation).axes[0]
    plotted = sum(image.get_array().filled(0) for image in axes.images)
    expected = reference.confusion_matrix(evaluation.labels, evaluation.predicted, normalize="true")
    np.testing.assert_allclose(plotted, expected)
    assert [label.get_text() for label in axes.get_yticklabels()] == evaluation.class_names


def test_area_under_the_roc_curves_equals_the_score(rng):
    predictions = simulate_multilabel(rng)
    *curves, _diagonal = plots.roc(Evaluation(predictions)).axes[0].lines
    areas = [reference.auc(*curve.get_data()) for curve in curves]
    assert np.mean(areas) == pytest.approx(predictions.score("roc_auc").value)


def test_learning_curves_mark_the_onset_of_overfitting():
    title = plots.learning_curves([OVERFITTING]).axes[0].get_title()
    assert title == "fold 0: overfits from epoch 8"


def test_calibrated_model_lies_on_the_diagonal(rng):
    evaluation = Evaluation(simulate_multiclass(rng, 20_000, signal=1))
    confidence, accuracy = plots.calibration(evaluation).axes[0].lines[0].get_data()
    np.testing.assert_allclose(confidence, accuracy, atol=0.03)
