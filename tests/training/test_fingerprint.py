"""Which changes prevent a run from resuming, and which do not."""

import itertools
import json
from dataclasses import asdict
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from keras_ensemblekit import backend
from keras_ensemblekit.training import fingerprint
from keras_ensemblekit.training.estimators.base import Fingerprint
from keras_ensemblekit.training.fingerprint import configs
from tests.support.images import make_blobs, make_images
from tests.support.models import make_stateful_model
from tests.training.estimators.support import make_estimator

TRAINING_CODE = """
import keras

FACTOR = 0.5


def lower(rate):
    return FACTOR * rate


class Lowering(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        optimizer = self.model.optimizer  # A comment.
        optimizer.learning_rate = lower(optimizer.learning_rate) + 0


class SignDescent(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(keras.ops.sign(gradient), variable, learning_rate)


class Doubled(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def model_fn(input_shape):
    model = Doubled([keras.Input(input_shape), keras.layers.Dense(3, "softmax")])
    model.compile(SignDescent(), "sparse_categorical_crossentropy")
    return model


Lambda = keras.callbacks.LambdaCallback
callbacks = [Lowering(), Lambda(on_train_begin=lambda logs: 6, on_train_end=lambda logs: 7)]
"""
FILE_INDICES = itertools.count()


def compute_fingerprint(model_fn=make_stateful_model, data=None, **options):
    """Return the fingerprint as a run stores it."""
    result = make_estimator(model_fn, *(data or make_blobs()), **options).compute_fingerprint()
    return Fingerprint(**json.loads(json.dumps(asdict(result))))


def fingerprint_code(old="", new=""):
    assert old in TRAINING_CODE
    path = Path(f"training_{next(FILE_INDICES)}.py").resolve()
    path.write_text(TRAINING_CODE.replace(old, new))
    names = {"__name__": path.stem}
    exec(compile(path.read_text(), path, "exec"), names)
    return compute_fingerprint(names["model_fn"], callbacks=names["callbacks"])


def test_change_to_training_code_is_a_difference():
    stored = fingerprint_code()
    for change in [
        ("0.5", "0.1"),
        ("FACTOR * rate", "FACTOR + rate"),
        ("+ 0", "+ 1"),
        ("ops.sign", "ops.tanh"),
        ("2 *", "3 *"),
        ("logs: 6", "logs: 8"),
        ("logs: 7", "logs: 8"),
        ("on_epoch_end", "on_epoch_begin"),
    ]:
        assert fingerprint.find_differences(stored, fingerprint_code(*change)) == ["user_code"]


def test_reformatting_and_renaming_are_not_differences():
    stored = fingerprint_code()
    for change in [
        ("A comment", "Another"),
        ("lower(", "reduce("),
        ("gradient", "slope"),
        ("lower(optimizer.learning_rate)", "lower(\n    optimizer.learning_rate,\n)"),
        (", on_train_end", ",\n    on_train_end"),
        ("def lower(rate):", 'def lower(rate: float) -> float:\n    """Halve."""'),
    ]:
        assert fingerprint.find_differences(stored, fingerprint_code(*change)) == []


def fingerprint_behavior(
    gain=1.0, power=1.0, decay=0.9, start=1.0, scale=1.0, pooling="Average", module="mine"
):
    """Each argument changes the backbone, or a function body that no config shows."""

    class Gain(layers.Layer):
        def call(self, x):
            return gain * x

    def loss(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred) ** power

    def model_fn(input_shape):
        first, last = layers.Dense(4), layers.Dense(3, "softmax", kernel_initializer="zeros")
        model = keras.Sequential([keras.Input(input_shape), first, Gain(), last])
        first.kernel.assign(start * first.kernel)
        model.compile("adam", loss)
        return model

    Gain.__module__ = loss.__module__ = module
    body = [layers.Rescaling(scale / 255), getattr(layers, f"Global{pooling}Pooling2D")()]
    return compute_fingerprint(
        model_fn,
        make_images(12, 8),
        backbone=keras.Sequential([keras.Input((8, 8, 3)), *body]),
        callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * decay)],
    )


def test_change_in_behavior_is_a_difference():
    stored = fingerprint_behavior()
    for expected, change in [
        ("layers", {"gain": 1.1}),
        ("loss", {"power": 2.0}),
        ("learning_rate", {"decay": 0.8}),
        ("backbone", {"scale": 2.0}),
        ("backbone", {"pooling": "Max"}),
        ("initial_weights", {"start": 1.01}),
    ]:
        assert fingerprint.find_differences(stored, fingerprint_behavior(**change))[-1] == expected
    assert fingerprint.find_differences(stored, fingerprint_behavior(module="elsewhere")) == []


def test_augmentation_function_is_identified_by_its_effect_or_its_source():
    def make_noise(stddev):
        return lambda images: images + stddev * np.random.normal(size=images.shape)

    def find_differences(*augmentations):
        data = make_images(12, 8)
        return fingerprint.find_differences(
            *(compute_fingerprint(data=data, augmentation=item) for item in augmentations)
        )

    unseeded = np.random.default_rng()

    def brighten(images):
        return images + unseeded.random()

    def darken(images):
        return images - unseeded.random()

    assert find_differences(make_noise(5), make_noise(5)) == []
    assert find_differences(make_noise(5), make_noise(6)) == ["augmentation"]
    assert find_differences(brighten, brighten) == []
    assert find_differences(brighten, darken) == ["augmentation"]


@pytest.mark.parametrize(
    ("keras_class", "argument"),
    [(layers.BatchNormalization, "epsilon"), (keras.optimizers.Adam, "beta_1")],
)
def test_argument_that_a_newer_keras_adds_is_not_a_difference(keras_class, argument, monkeypatch):
    get_config = keras_class.get_config

    def get_older_config(self):
        return {key: value for key, value in reversed(get_config(self).items()) if key != argument}

    current = compute_fingerprint()
    monkeypatch.setattr(keras_class, "get_config", get_older_config)
    assert fingerprint.find_differences(compute_fingerprint(), current) == []


def test_axis_counted_from_either_end_is_not_a_difference():
    def fingerprint_axis(axis):
        def model_fn(input_shape):
            body = [layers.LayerNormalization(axis), layers.Dense(3, "softmax")]
            model = keras.Sequential([keras.Input(input_shape), *body])
            model.compile("sgd", "sparse_categorical_crossentropy")
            return model

        config = fingerprint.serialize_model(model_fn((4,)))
        config[0]["config"]["layers"][1]["config"]["axis"] = [axis]  # As each version stores it.
        return configs.compute_layers_digest(config)

    assert fingerprint_axis(-1) == fingerprint_axis(1)


def test_option_that_is_turned_off_or_on_is_a_difference():
    def make_model_fn(use_bias=True, clipnorm=None):
        def model_fn(input_shape):
            dense = layers.Dense(3, "softmax", use_bias=use_bias)
            model = keras.Sequential([keras.Input(input_shape), dense])
            model.compile(keras.optimizers.SGD(clipnorm=clipnorm), "categorical_crossentropy")
            return model

        return model_fn

    default = compute_fingerprint(make_model_fn())
    for name, options in [("layers", {"use_bias": False}), ("clipnorm", {"clipnorm": 1.0})]:
        changed = compute_fingerprint(make_model_fn(**options))
        for pair in [(default, changed), (changed, default)]:
            assert name in fingerprint.find_differences(*pair)[0]


def test_moving_from_a_gpu_to_a_cpu_is_not_a_difference(monkeypatch):
    def model_fn_with_other_generator(num_classes, input_shape, total_steps):
        model = make_stateful_model(num_classes, input_shape, total_steps)
        kernel = model.layers[-1].kernel
        kernel.assign(keras.initializers.GlorotUniform(seed=1)(kernel.shape, "float32"))
        return model

    on_cpu = compute_fingerprint()
    reseeded = compute_fingerprint(model_fn_with_other_generator)
    assert fingerprint.find_differences(reseeded, on_cpu) == ["initial_weights"]

    monkeypatch.setattr(backend, "get_accelerator", lambda: "gpu")
    keras.config.set_dtype_policy("mixed_float16")
    on_gpu = compute_fingerprint(model_fn_with_other_generator)
    assert fingerprint.find_differences(on_gpu, on_cpu) == []
