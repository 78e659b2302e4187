import numpy as np
import pytest

from keras_ensemblekit import InputError
from keras_ensemblekit.diagnostics.learning_curves import diagnose_history, infer_monitor_mode

EPOCHS = np.arange(25)
FALLING = 0.2 + np.exp(-EPOCHS / 4)
TURNING = FALLING + 0.05 * np.maximum(EPOCHS - 8, 0)


def test_overfitting_starts_after_the_best_epoch():
    diagnosis = diagnose_history({"loss": FALLING, "val_loss": TURNING})
    assert (diagnosis.kind, diagnosis.best_epoch, diagnosis.onset_epoch) == ("overfitting", 8, 9)
    assert diagnosis.finding == "Overfitting began at epoch 10."


def test_falling_loss_is_never_diverging(rng):
    for length in rng.integers(2, 6, 100):
        falling = np.sort(rng.random(length))[::-1]
        assert diagnose_history({"loss": falling, "val_loss": falling}).kind != "diverging"


@pytest.mark.parametrize("seed", range(4))
def test_noise_alone_rarely_raises_an_alarm(seed):
    curves = np.maximum(FALLING, 0.4) + np.random.default_rng(seed).normal(0, 0.03, (320, 25))
    kinds = [diagnose_history({"loss": FALLING, "val_loss": curve}).kind for curve in curves]
    assert kinds.count("overfitting") <= 20


def test_equal_noise_does_not_hide_overfitting(rng):
    for curve in TURNING + rng.normal(0, 0.03, (100, 25)):
        diagnosis = diagnose_history({"loss": FALLING, "val_loss": curve})
        assert diagnosis.kind == "overfitting"
        assert diagnosis.alarm_epoch <= 8 + 10


@pytest.mark.parametrize(
    ("history", "finding"),
    [
        ({"loss": FALLING[:6], "val_loss": FALLING[:6]}, "still improving"),
        ({"loss": FALLING[:2], "val_loss": FALLING[:2]}, "still improving"),
        ({"loss": [1.61] * 9, "val_loss": [1.61] * 9}, "never fitted"),
        ({"loss": FALLING + 2, "val_loss": FALLING + 2, "accuracy": [0.4] * 25}, "never fitted"),
    ],
)
def test_underfitting_is_diagnosed(history, finding):
    diagnosis = diagnose_history(history)
    assert (diagnosis.kind, diagnosis.onset_epoch) == ("underfitting", None)
    assert finding in diagnosis.finding
    assert "more epochs" not in diagnosis.finding
    assert str(diagnosis) == f"{diagnosis.finding} {diagnosis.recommendation}"


@pytest.mark.parametrize(
    "history",
    [
        {"loss": 0.7**EPOCHS, "val_loss": 0.7**EPOCHS},  # A large relative gain, near 0.
        {"loss": FALLING[:9] - 0.3, "val_loss": FALLING[:9]},  # A generalization gap.
        {"loss": [0.1] * 9, "val_loss": [0.1] * 9, "accuracy": [0.97] * 9},  # Fitted at once.
        {"loss": [1.0], "val_loss": [0.5]},
    ],
)
def test_fitted_model_is_not_underfitting(history):
    assert diagnose_history(history).kind in ("healthy", "plateau")


def test_noise_on_a_converged_run_is_not_underfitting(rng):
    for training, validation in FALLING + rng.normal(0, 0.03, (100, 2, 25)):
        assert diagnose_history({"loss": training, "val_loss": validation}).kind != "underfitting"


def test_monitor_mode_is_inferred_from_the_name():
    for name in ("auc", "f1_score", "recall", "accuracy"):
        assert infer_monitor_mode(f"val_{name}") == "max"
    assert infer_monitor_mode("val_loss") == "min"
    with pytest.raises(InputError, match="mode=.*monitor='val_custom'"):
        infer_monitor_mode("val_custom")
