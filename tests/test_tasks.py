"""Task inference from numbers, and the stored form of tasks."""

import json

import numpy as np
import pytest
from sklearn.utils.multiclass import type_of_target

from keras_ensemblekit.tasks import (
    Multiclass,
    Multilabel,
    Ordinal,
    Regression,
    Task,
    infer_task_class,
)

TASK_BY_TARGET_TYPE = {
    "binary": Multiclass,
    "multiclass": Multiclass,
    "continuous": Regression,
    "multilabel-indicator": Multilabel,
    "continuous-multioutput": Regression,
}


def test_inference_agrees_with_scikit_learn(rng):
    for targets in [
        rng.integers(2, size=30),
        rng.integers(-3, 3, 30).astype(float),
        rng.normal(size=30),
        rng.integers(2, size=(30, 4)),
        rng.normal(size=(30, 2)),
    ]:
        expected = TASK_BY_TARGET_TYPE[type_of_target(targets)]
        assert infer_task_class(targets, are_encoded=False) is expected


@pytest.mark.parametrize(
    ("targets", "encoded_class", "table_class"),
    [
        ([[1, 0], [0, 1]], Multiclass, Multiclass),
        ([[0.25, 0.75], [1, 0]], Multiclass, Regression),
        ([-1, 1], Regression, Multiclass),
        ([3, 2_000_000], Regression, Multiclass),
    ],
)
def test_encoded_classes_are_indices_or_probabilities(targets, encoded_class, table_class):
    assert infer_task_class(np.array(targets), are_encoded=True) is encoded_class
    assert infer_task_class(np.array(targets), are_encoded=False) is table_class


@pytest.mark.parametrize(
    ("task", "own_keys"),
    [
        (Multiclass(("a", "b"), priors=(1.0, 2.0)), {"name": "multiclass", "priors": [1, 2]}),
        (Multilabel(("a", "b")), {"name": "multilabel", "thresholds": None}),
        (
            Multilabel(("a", "b"), thresholds=(0.25, 0.5), separator=";"),
            {"name": "multilabel", "thresholds": [0.25, 0.5], "separator": ";"},
        ),
        (Ordinal(("a", "b"), cut_points=(0.25,)), {"name": "ordinal", "cut_points": [0.25]}),
        (Regression(("a", "b")), {"name": "regression"}),
    ],
)
def test_stored_keys(task, own_keys):
    config = {"class_names": ["a", "b"], "is_named": True, "metric": None} | own_keys
    assert json.loads(json.dumps(task.get_config())) == config
    assert Task.from_config(config) == task
    assert Task.from_config(config).get_config() == config
