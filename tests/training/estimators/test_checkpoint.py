"""`Checkpoint`, and how often `FitLoop` validates."""

from pathlib import Path

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.training.estimators import checkpoint
from keras_ensemblekit.training.estimators.checkpoint import Checkpoint, TrainingState
from keras_ensemblekit.training.estimators.fit_loop import FitLoop
from keras_ensemblekit.training.estimators.model_factory import build_variables
from tests.support.models import make_dense_model_fn
from tests.training.estimators.support import make_folds

PATH = Path("checkpoint.npz")


def make_model(policy="float32", unit_count=3):
    keras.config.set_dtype_policy(policy)
    model = make_dense_model_fn(unit_count, "softmax", "sparse_categorical_crossentropy")((4,))
    build_variables(model, None)
    model.stop_training = False
    return model


def make_checkpoint(model, callbacks=(), **options):
    callback = Checkpoint(PATH, model, list(callbacks), **options)
    callback.set_model(model)
    return callback


def test_plain_attributes_of_a_callback_are_restored():
    state = {"count": 3, "pair": (1, "a"), "nested": {2: [None, 0.5]}, "array": np.arange(3)}
    saved, restored = keras.callbacks.Callback(), keras.callbacks.Callback()
    vars(saved).update(state, function=len)
    make_checkpoint(make_model(), [saved]).on_epoch_end(0, {"loss": 1.0})
    make_checkpoint(make_model(), [restored]).on_train_begin()
    np.testing.assert_equal({name: getattr(restored, name) for name in state}, state)
    assert not hasattr(restored, "function")


@pytest.mark.parametrize("policies", [("mixed_float16", "float32"), ("float32", "mixed_float16")])
def test_checkpoint_resumes_under_another_precision(policies):
    saved, restored = map(make_model, policies)
    saved_optimizer, restored_optimizer = (
        getattr(model.optimizer, "inner_optimizer", model.optimizer) for model in (saved, restored)
    )
    saved_optimizer.variables[-1].assign(np.full(3, 0.25, "float32"))
    make_checkpoint(saved).on_epoch_end(4, {})
    assert make_checkpoint(restored).epoch_count == 5
    np.testing.assert_equal(restored.get_weights(), saved.get_weights())
    np.testing.assert_array_equal(restored_optimizer.variables[-1].numpy(), 0.25)


def test_checkpoint_of_another_model_is_rejected():
    make_checkpoint(make_model()).on_epoch_end(0, {})
    with pytest.raises(ek.InputError, match="do not match the model"):
        make_checkpoint(make_model(unit_count=4))


def test_slow_checkpoints_are_spaced_and_the_history_stays_complete(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    def save_slowly(state, path):
        clock.now += 1
        saved_epoch_counts.append(state.epoch_count)

    clock = Clock()
    saved_epoch_counts = []
    monkeypatch.setattr(checkpoint, "time", clock)
    monkeypatch.setattr(TrainingState, "save", save_slowly)
    callback = make_checkpoint(make_model(), max_overhead=0.05)
    for epoch in range(10):
        clock.now += 5
        callback.on_epoch_end(epoch, {"loss": epoch})
    assert saved_epoch_counts == [1, 5, 9]
    assert callback.history == {"loss": list(range(10))}


@pytest.mark.parametrize(
    ("epochs", "callbacks", "expected"),
    [
        (11, [], [1, 3, 5, 7, 9, 11]),
        (4, [], [1, 2, 3, 4]),
        (10, [keras.callbacks.EarlyStopping()], list(range(1, 11))),
    ],
)
def test_validation_is_spaced_only_in_a_long_fit_without_callbacks(epochs, callbacks, expected):
    loop = FitLoop(
        model=None,
        fold=make_folds(*[10] * 5)[0],
        batches=None,
        epochs=epochs,
        callbacks=callbacks,
        may_skip_validation=True,
        verbose=0,
    )
    assert sorted(loop._select_validated_epochs()) == expected
