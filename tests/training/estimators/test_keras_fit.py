"""`KerasFitEstimator`: compilation, deadlines, flips, validation and stored models."""

import pickle
import time
import warnings
from dataclasses import replace
from pathlib import Path

import cloudpickle
import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit import backend
from keras_ensemblekit.training.estimators import callbacks
from keras_ensemblekit.training.estimators.base import DeadlineExceeded
from tests.support.images import make_blobs, make_images
from tests.support.models import make_dense_model_fn, make_stateful_model, to_numpy
from tests.training.estimators.support import fit_fold, make_estimator, make_folds

SOFTMAX = make_dense_model_fn(3, "softmax", "sparse_categorical_crossentropy")
FOLD = make_folds(30, 30)[0]


@pytest.fixture
def trained_models(monkeypatch):
    """The model of each call to `train_step`, which a compiled function calls only to trace."""
    models = []
    train_step = keras.Sequential.train_step

    def record_call(model, *arguments):
        models.append(model)
        return train_step(model, *arguments)

    monkeypatch.setattr(keras.Sequential, "train_step", record_call)
    return models


def test_folds_of_different_length_share_one_compiled_step(trained_models):
    def never_reused(num_classes, input_shape, total_steps, fold):
        return make_stateful_model(num_classes, input_shape, total_steps)

    folds = make_folds(18, 21, 21)  # Alone, they would take 6, 5 and 5 steps.
    estimator = make_estimator(make_stateful_model, *make_blobs())
    fit_fold(estimator, folds[0])
    first_call_count = len(trained_models)
    reused = fit_fold(estimator, folds[1])
    assert len(set(map(id, trained_models))) == 1
    if keras.config.backend() != "torch":  # It runs eagerly.
        assert len(trained_models) == first_call_count

    Path("checkpoint_1.npz").unlink()
    fresh = fit_fold(make_estimator(never_reused, *make_blobs()), folds[1])
    np.testing.assert_array_equal(reused.outputs, fresh.outputs)


def test_worker_reuses_the_compiled_step_across_unpickled_copies(trained_models):
    pickled = cloudpickle.dumps(make_estimator(SOFTMAX, *make_blobs()))
    for fold in make_folds(30, 30):
        fit_fold(pickle.loads(pickled), fold)
    assert len(set(map(id, trained_models))) == 1


def test_warmup_decay_gets_the_length_of_the_fold():
    def model_fn(input_shape):
        model = SOFTMAX(input_shape)
        schedule = ek.WarmupDecay(0.1, warmup_steps=0, decay="linear")
        model.compile(keras.optimizers.SGD(schedule), model.loss)
        return model

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Such as JAX's about int64.
        history = fit_fold(make_estimator(model_fn, *make_blobs(), epochs=4), FOLD).history
    assert history["learning_rate"] == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_deadline_keeps_the_checkpoint_and_estimating_changes_nothing(monkeypatch):
    estimator = make_estimator(make_stateful_model, *make_blobs(), epochs=3)
    expected = estimator.fit_fold(FOLD, Path("uninterrupted.npz"))

    estimator._measured_fold_seconds = None
    assert estimator.estimate_fold_seconds(FOLD) > estimator.estimate_prediction_seconds() > 0
    checks = iter([False] * 6 + [True])  # The deadline passes within the second epoch.
    monkeypatch.setattr(callbacks, "is_past", lambda deadline: next(checks))
    with pytest.raises(DeadlineExceeded):
        fit_fold(estimator, FOLD, deadline=0.0)
    assert Path("checkpoint_0.npz").exists()
    resumed = fit_fold(estimator, FOLD)
    np.testing.assert_allclose(resumed.outputs, expected.outputs, atol=1e-6)
    np.testing.assert_allclose(resumed.history["loss"], expected.history["loss"], atol=1e-6)


def test_finish_early_returns_a_model_at_the_deadline():
    estimator = make_estimator(SOFTMAX, *make_blobs(), epochs=50)
    result = fit_fold(estimator, FOLD, deadline=time.time() - 1, finish_early=True)
    assert len(result.history["val_loss"]) == 1
    assert result.outputs.shape == (30, 3)


def test_flip_at_test_time_is_scored_and_stored():
    x, y = make_images(24, 8)
    x = x.astype("float32") / 255
    fold = make_folds(12, 12)[0]
    # A high learning rate would saturate the softmax, and hide the effect of the flip.
    model_fn = make_dense_model_fn(3, "softmax", "sparse_categorical_crossentropy", 1e-3)
    estimator = make_estimator(model_fn, x, y, flip_at_test_time=True)
    result = fit_fold(estimator, fold)
    [network] = [layer for layer in result.model.layers if isinstance(layer, keras.Model)]
    plain, flipped = to_numpy(network(x[:12])), to_numpy(network(x[:12, :, ::-1].copy()))
    assert np.abs(plain - flipped).max() > 0.01
    np.testing.assert_allclose(result.outputs, (plain + flipped) / 2, atol=1e-5)
    result.model.save("fold.keras")
    [stored_outputs] = estimator.predict_from_files([(fold, Path("fold.keras"))])
    np.testing.assert_allclose(stored_outputs, result.outputs, atol=1e-5)


def test_stored_weights_of_an_unregistered_layer_are_checked():
    class Double(layers.Layer):
        def call(self, x):
            return 2 * x

    def model_fn(input_shape):
        model = keras.Sequential([keras.Input(input_shape), Double(), layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
        return model

    estimator = make_estimator(model_fn, *make_blobs())
    result = fit_fold(estimator, FOLD)
    result.model.save("fold.keras")
    sample = replace(FOLD, validation_indices=FOLD.validation_indices[:4])
    [stored_outputs] = estimator.predict_from_files([(sample, Path("fold.keras"))])
    np.testing.assert_allclose(stored_outputs, result.outputs[:4], atol=1e-5)


def test_callbacks_see_the_validation_that_evaluate_computes():
    class Recorder(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            events.append("test")

        def on_epoch_end(self, epoch, logs=None):
            events.append(logs["val_loss"])

        def on_train_end(self, logs=None):
            events.append(logs["val_loss"])
            events.append(self.model.evaluate(x[:30], y[:30], verbose=0))

    events = []
    x, y = make_blobs()
    fit_fold(make_estimator(SOFTMAX, x, y, epochs=1, callbacks=lambda fold: [Recorder()]), FOLD)
    assert events[0] == "test"
    assert events[1:] == pytest.approx([events[-1]] * 3, rel=1e-5)


def test_grouped_steps_train_like_single_steps():
    def grouped(input_shape):
        model = SOFTMAX(input_shape)
        model.compile(keras.optimizers.Adam(0.1), model.loss, steps_per_execution=3)
        return model

    if not backend.supports_multi_step_execution():
        pytest.skip("this backend cannot group steps")
    outputs = [
        make_estimator(model_fn, *make_blobs()).fit_fold(FOLD, Path(f"{index}.npz")).outputs
        for index, model_fn in enumerate([SOFTMAX, grouped])
    ]
    np.testing.assert_allclose(*outputs, atol=1e-5)
