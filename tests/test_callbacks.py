"""`OverfitMonitor` as a callback. The diagnosis rules are tested with `diagnose_history`."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_ensemblekit import InputError, OverfitMonitor, WarmupDecay
from tests.support.images import make_blobs

EPOCHS = np.arange(25)
FALLING_CURVE = 0.2 + np.exp(-EPOCHS / 4)
OVERFITTING_CURVE = FALLING_CURVE + 0.05 * np.maximum(EPOCHS - 8, 0)
X, Y = make_blobs(40)
SHIFTED_LABELS = (Y + 1) % 3  # Whatever the model learns increases the loss on these.


def replay_curves(training, validation, name="loss", **arguments):
    monitor = OverfitMonitor(f"val_{name}", **arguments)
    monitor.set_model(keras.Sequential())
    for epoch, (training_value, validation_value) in enumerate(zip(training, validation)):
        monitor.on_epoch_end(epoch, {name: training_value, f"val_{name}": validation_value})
    return monitor


def fit_model(*callbacks, learning_rate=0.1, **arguments):
    model = keras.Sequential([keras.layers.Dense(3, "softmax", kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(learning_rate), "sparse_categorical_crossentropy")
    arguments = {"validation_data": (X, SHIFTED_LABELS), "epochs": 14, **arguments}
    return model.fit(X, Y, 40, callbacks=list(callbacks), verbose=0, **arguments)


def test_overfitting_is_reported_once(capsys):
    monitor = replay_curves(FALLING_CURVE, OVERFITTING_CURVE)
    assert (monitor.diagnosis, monitor.best_epoch, monitor.overfit_epoch) == ("overfitting", 8, 9)
    assert capsys.readouterr().err.count("epoch 10") == 1


@pytest.mark.parametrize(
    ("training", "validation", "expected"),
    [
        (FALLING_CURVE, FALLING_CURVE - 0.1, "healthy"),
        (FALLING_CURVE, FALLING_CURVE + 0.3, "healthy"),
        (FALLING_CURVE, FALLING_CURVE + 2.0 * (EPOCHS == 12), "healthy"),
        (FALLING_CURVE, np.maximum(FALLING_CURVE, 0.5), "plateau"),
        (FALLING_CURVE[:5], [1.6, 1.9, 2.3, 2.6, 2.2], "slow_start"),
        (FALLING_CURVE[::-1], FALLING_CURVE[::-1], "diverging"),
    ],
)
def test_only_overfitting_stops_training(training, validation, expected):
    monitor = replay_curves(training, validation, stop_training=True)
    assert (monitor.overfit_epoch, monitor.diagnosis) == (None, expected)
    assert not getattr(monitor.model, "stop_training", False)


def test_underfitting_is_reported_at_the_end(capsys):
    monitor = replay_curves(FALLING_CURVE[:6], FALLING_CURVE[:6], stop_training=True)
    assert not capsys.readouterr().err and not getattr(monitor.model, "stop_training", False)
    monitor.on_train_end()
    assert monitor.diagnosis == "underfitting"
    assert "more epochs" in capsys.readouterr().err


def test_accuracy_is_recorded_with_the_loss():
    monitor = OverfitMonitor()
    for epoch, loss in enumerate(FALLING_CURVE + 2):
        monitor.on_epoch_end(epoch, {"loss": loss, "val_loss": loss, "accuracy": 0.4})
    assert monitor.diagnosis == "underfitting"


def test_scores_are_maximized_and_nan_is_never_best():
    assert replay_curves(1 - FALLING_CURVE / 2, 1 - OVERFITTING_CURVE / 2, "auc").overfit_epoch == 9
    assert replay_curves([3, 2, 1], [3, 2, np.nan]).best_epoch == 1


def test_restored_state_continues_the_curves():
    monitor = OverfitMonitor()
    monitor.set_state(replay_curves(FALLING_CURVE[:10], OVERFITTING_CURVE).get_state())
    for epoch in EPOCHS[10:]:
        logs = {"loss": FALLING_CURVE[epoch], "val_loss": OVERFITTING_CURVE[epoch]}
        monitor.on_epoch_end(epoch, logs)
    assert monitor.get_state() == replay_curves(FALLING_CURVE, OVERFITTING_CURVE).get_state()


@pytest.mark.parametrize("validation_freq", [1, 2])
def test_stop_training_and_restore_best_weights(validation_freq):
    monitor = OverfitMonitor(stop_training=True, restore_best_weights=True)
    history = fit_model(monitor, epochs=40, validation_freq=validation_freq)
    assert monitor.overfit_epoch is not None and len(history.epoch) < 40
    loss = history.model.evaluate(X, SHIFTED_LABELS, verbose=0)
    assert loss == pytest.approx(min(history.history["val_loss"]))


def test_state_and_learning_rate_reach_an_earlier_csv_logger():
    monitor = OverfitMonitor()
    fit_model(keras.callbacks.CSVLogger("log.csv"), monitor)
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    assert len(rows) == 14 and monitor.overfit_epoch == 1
    assert [float(row["overfitting"]) for row in (rows[0], rows[-1])] == [0, 1]
    assert [float(row["epochs_since_best"]) for row in rows] == list(range(14))
    assert float(rows[0]["learning_rate"]) == pytest.approx(0.1)
    restored = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(monitor))
    assert restored.get_config() == monitor.get_config()


@pytest.mark.backend("tensorflow")
def test_state_and_learning_rate_reach_tensorboard():
    pytest.importorskip("tensorboard")
    fit_model(keras.callbacks.TensorBoard("logs", write_graph=False), OverfitMonitor(), epochs=1)
    [events_path] = Path("logs/train").iterdir()
    for name in (b"epoch_overfitting", b"epoch_epochs_since_best", b"epoch_learning_rate"):
        assert name in events_path.read_bytes()


def test_finished_schedule_is_named(capsys):
    schedule = WarmupDecay(1e-2, total_steps=4)
    fit_model(OverfitMonitor(), learning_rate=schedule, validation_data=(X, Y))
    messages = capsys.readouterr().err
    assert messages.count("schedule finished at step 4") == 1 and "more epochs" not in messages


def test_missing_validation_data_raises_before_training():
    monitor = OverfitMonitor()
    with pytest.raises(InputError, match="`validation_data` or `validation_split`"):
        fit_model(monitor, validation_data=None)
    assert int(monitor.model.optimizer.iterations.numpy()) == 0


def test_user_defined_callback_has_one_epoch_to_provide_the_metric():
    monitor = OverfitMonitor()
    validator = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(val_loss=1))
    assert len(fit_model(validator, monitor, validation_data=None, epochs=2).epoch) == 2
    with pytest.raises(InputError, match="validation_data"):
        fit_model(keras.callbacks.LambdaCallback(), monitor, validation_data=None)
    assert int(monitor.model.optimizer.iterations.numpy()) == 1


def test_unknown_metric_error_lists_the_logged_ones():
    with pytest.raises(InputError, match=r"val_acuracy.*\['loss', 'val_loss'\]"):
        fit_model(OverfitMonitor("val_acuracy"), validation_data=None, validation_split=0.5)
