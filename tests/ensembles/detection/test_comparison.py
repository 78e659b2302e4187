"""The statistical comparison of input conventions and class orders. No Keras is needed."""

import numpy as np
import pytest

from keras_ensemblekit.ensembles.detection.comparison import Trial, select_plausible_trials
from keras_ensemblekit.ensembles.normalization import BYTE_RANGE, UNIT_RANGE, InputConvention
from keras_ensemblekit.tasks import Multiclass, Regression

BYTE, UNIT = InputConvention(BYTE_RANGE), InputConvention(UNIT_RANGE)
UNIT_BGR = InputConvention(UNIT_RANGE, "bgr")


def select_trials(values_by_convention, targets, task, is_order_known=True):
    return select_plausible_trials(
        [
            Trial(
                convention=convention,
                values=values,
                targets=targets,
                task=task,
                is_order_known=is_order_known,
            )
            for convention, values in values_by_convention.items()
        ]
    )


@pytest.mark.parametrize("class_count", [2, 5, 9])
def test_noise_rarely_rules_out_the_default(class_count):
    task, changed_count = Multiclass(tuple("abcdefghi"[:class_count])), 0
    for seed in range(50):
        rng = np.random.default_rng(seed)
        targets = rng.integers(class_count, size=200)
        values = {key: rng.random((200, class_count)) for key in (BYTE, UNIT)}
        first, *_ = select_trials(values, targets, task, is_order_known=False)
        changed_count += first.convention != BYTE or first.class_order != task.class_names
    assert changed_count <= 2


def test_majority_class_predictor_loses_on_imbalanced_labels(rng):
    targets = (np.arange(200) < 15).astype(int)
    values = {BYTE: np.eye(2)[0 * targets], UNIT: np.eye(2)[targets ^ (rng.random(200) < 0.03)]}
    [trial] = select_trials(values, targets, Multiclass("ab"))
    assert trial.convention == UNIT


def test_regression_targets_show_the_convention(rng):
    targets = rng.normal(size=(100, 1))
    values = {BYTE: 255 * targets, UNIT: targets + rng.normal(0, 0.3, (100, 1))}
    [trial] = select_trials(values, targets, Regression("a"))
    assert trial.convention == UNIT


@pytest.mark.parametrize(("rgb_error_count", "expected"), [(2, UNIT), (20, UNIT_BGR)])
def test_bgr_must_be_significantly_better(rgb_error_count, expected):
    targets = np.arange(100) % 2
    rgb_labels = targets ^ (np.arange(100) < rgb_error_count)
    values = {UNIT: np.eye(2)[rgb_labels], UNIT_BGR: np.eye(2)[targets]}
    [trial] = select_trials(values, targets, Multiclass("ab"))
    assert trial.convention == expected
