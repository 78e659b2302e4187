import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from keras_ensemblekit import InputError
from keras_ensemblekit.tasks import Multiclass, Multilabel
from tests.support.predictions import (
    SIMULATORS,
    make_predictions,
    simulate_multiclass,
    simulate_regression,
)
from tests.support.processes import run_python


def read_rows(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def test_scoring_without_targets_is_rejected(rng):
    with pytest.raises(InputError, match="no labels"):
        replace(simulate_multiclass(rng), targets=None).score()


def test_primary_metric_is_roc_auc_with_a_majority_class(rng):
    predictions = simulate_multiclass(rng, 2000, frequencies=(0.98, 0.02), signal=1.45)
    assert predictions.metric == "roc_auc"
    assert 0.9 < predictions.score().value < 0.96
    assert predictions.constant_score() == 0.5
    majority_fraction = np.mean(predictions.targets == 0)
    assert predictions.constant_score("accuracy") == pytest.approx(majority_fraction)
    assert set(predictions.compute_summary_scores()) == {"accuracy", "log_loss", "roc_auc"}
    assert not predictions.is_near_chance
    assert simulate_multiclass(rng).metric == "accuracy"


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_shuffled_labels_are_near_chance(simulate, rng):
    predictions = simulate(rng)
    assert not predictions.is_near_chance
    assert replace(predictions, targets=rng.permutation(predictions.targets)).is_near_chance


def test_confidence_is_the_probability_of_the_predicted_label(rng):
    values = [[0.7, 0.3], [0.9, 0.1]]
    multiclass = make_predictions(Multiclass(("a", "b"), priors=(1, 3)), values)
    np.testing.assert_allclose(multiclass.confidence, [0.3, 0.9])
    multilabel = make_predictions(Multilabel(("a", "b")), [[0.9, 0.4], [0.2, 0.95]])
    np.testing.assert_allclose(multilabel.confidence, [0.6, 0.8])
    with pytest.raises(InputError, match="undefined.*regression"):
        simulate_regression(rng).confidence  # noqa: B018


def test_details_follow_their_samples_into_the_table():
    predictions = replace(
        make_predictions(Multiclass(("a", "b")), [[0.75, 0.25], [0.5, 0.5], [0.125, 0.875]]),
        details={"ood_score": np.array([0.5, 1, 2.5]), "is_ood": np.array([False, False, True])},
        embeddings=np.eye(3),
    ).select_samples(np.array([2, 0]))
    np.testing.assert_array_equal(predictions.embeddings, np.eye(3)[[2, 0]])
    predictions.to_csv("details.csv", details=True, probabilities=True)
    assert read_rows("details.csv") == [
        ["id", "label", "confidence", "ood_score", "is_ood", "a", "b"],
        ["2.jpg", "b", "0.875", "2.5", "True", "0.125", "0.875"],
        ["0.jpg", "a", "0.75", "0.5", "False", "0.75", "0.25"],
    ]
    predictions.to_csv("default.csv")
    assert read_rows("default.csv")[0] == ["id", "label"]
    with pytest.raises(InputError, match="`details`.*`like`"):
        predictions.to_csv("submission.csv", like="default.csv", details=True)


@pytest.mark.slow
def test_writing_predictions_imports_no_slow_library():
    run_python(
        "import sys\n"
        "import keras_ensemblekit.scoring.outputs\n"
        "import keras_ensemblekit.scoring.postprocessing.confidence_threshold\n"
        "slow = {'scipy.special', 'scipy.sparse', 'scipy.optimize', 'matplotlib', 'keras'}\n"
        "assert not slow & set(sys.modules), slow & set(sys.modules)"
    )
