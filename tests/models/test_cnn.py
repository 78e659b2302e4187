import json
from dataclasses import replace

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models import cnn
from keras_ensemblekit.models.whitening import WHITENING_LAYER_NAME
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression
from tests.support.images import make_images
from tests.support.models import to_numpy
from tests.support.processes import run_python

THREE_CLASSES = Multiclass.from_class_count(3)


def make_examples(images, targets, task=THREE_CLASSES):
    return Examples(
        inputs=LazyArray(images), targets=targets, ids=np.arange(len(targets)), task=task
    )


def train_cnn(examples, steps=40, adapt=True, **options):
    """Return a model after `steps` batches of 16, and its predictions on the training samples."""
    images = examples.single_input[:].astype("float32")
    model = cnn.build_cnn(images.shape[1:], examples.task, steps, **options)
    if adapt:
        cnn.adapt_cnn(model, examples)
    indices = np.arange(16 * steps) % len(examples)
    model.fit(images[indices], examples.targets[indices], batch_size=16, verbose=0)
    return model, to_numpy(model(images))


def test_learns_digits_without_adapt():
    digits = load_digits()
    images = digits.images[..., None] * 255 / 16
    examples = make_examples(images[::2], digits.target[::2], Multiclass.from_class_count(10))
    model, _ = train_cnn(examples, steps=120, adapt=False)
    assert np.mean(to_numpy(model(images[1::2])).argmax(axis=1) == digits.target[1::2]) > 0.95


@pytest.mark.parametrize(
    "task",
    [Multilabel.from_class_count(3), Ordinal.from_class_count(3)],
    ids=["multilabel", "ordinal"],
)
def test_learns_multilabel_and_ordinal_targets(task):
    images, labels = make_images(48, 8)
    targets = labels if isinstance(task, Ordinal) else np.eye(3, dtype="float32")[labels]
    _, predictions = train_cnn(make_examples(images, targets, task))
    assert np.mean(task.predict_labels(predictions) == targets) > 0.9


@pytest.mark.parametrize("unit", [1e-5, 1e6])
def test_learns_regression_targets_of_any_scale(unit):
    images, _ = make_images(48, 8)
    targets = unit * images.mean(axis=(1, 2))[:, :2]
    _, predictions = train_cnn(make_examples(images, targets, Regression.from_class_count(2)))
    assert np.mean((predictions - targets) ** 2) < 0.2 * targets.var()


def test_every_option_applies_under_mixed_precision_and_channels_first():
    keras.config.set_dtype_policy("mixed_bfloat16")
    keras.config.set_image_data_format("channels_first")
    examples = make_examples(*make_images(48, 8))
    try:
        model, predictions = train_cnn(
            examples, learning_rate=3e-3, batch_norm=False, dropout=0.1, l2=1e-3
        )
    finally:
        keras.config.set_image_data_format("channels_last")
    assert (
        predictions.dtype == np.float32
        and np.mean(predictions.argmax(axis=1) == examples.targets) > 0.9
    )
    layers_by_type = {type(layer): layer for layer in model.layers}
    assert keras.layers.BatchNormalization not in layers_by_type
    assert layers_by_type[keras.layers.Dropout].rate == 0.1
    assert model.optimizer.get_config()["learning_rate"]["config"]["peak_learning_rate"] == 3e-3
    kernel = model.layers[-1].kernel.numpy()
    assert to_numpy(sum(model.losses)) == pytest.approx(1e-3 * np.sum(kernel**2), rel=1e-4)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 30, 3), (47, 47, 3), (64, 64, 1), (331, 224, 3)])
def test_any_size_ends_in_a_small_grid_of_built_in_layers(shape):
    model = cnn.build_cnn(shape, THREE_CLASSES, 10)
    [pooling] = [layer for layer in model.layers if isinstance(layer, keras.layers.GlobalAvgPool2D)]
    assert 3 <= min(pooling.input.shape[1:3]) <= 6
    assert "keras_ensemblekit" not in json.dumps(model.get_config())


def test_adapt_whitens_the_patches(rng):
    images = rng.uniform(0, 100, (30, 48, 48, 3)) + rng.uniform(0, 150, (30, 1, 1, 1))
    model = cnn.build_cnn((48, 48, 3), THREE_CLASSES, 10)
    cnn.adapt_cnn(model, make_examples(images, np.arange(30) % 3))
    stem = keras.Model(model.inputs[0], model.get_layer(WHITENING_LAYER_NAME).output)
    positive, negative = np.split(to_numpy(stem(images)).reshape(-1, 24), 2, axis=1)
    np.testing.assert_allclose(np.cov(positive - negative, rowvar=False), np.eye(12), atol=0.02)
    np.testing.assert_allclose(np.mean(positive - negative, axis=0), 0, atol=1e-3)


@pytest.mark.backend("tensorflow")
def test_adapt_accepts_constant_images_and_rgb_for_a_grayscale_model():
    examples = make_examples(*make_images(6, 9))
    model = cnn.build_cnn((9, 9, 1), THREE_CLASSES, 10)
    for images in (examples.single_input[:], np.zeros((6, 9, 9, 1), "uint8")):
        cnn.adapt_cnn(model, replace(examples, inputs=LazyArray(images)))
        assert np.abs(model.get_layer(WHITENING_LAYER_NAME).kernel.numpy()).max() < 100


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("sample_count", [2, 50, 500, 1000, 3000, 100_000])
def test_training_defaults_give_enough_steps(sample_count):
    defaults = cnn.get_training_defaults(sample_count)
    assert defaults["epochs"] * np.ceil(sample_count / defaults["batch_size"]) >= 200
    assert "flip" not in defaults["augmentation"]


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.slow
def test_trains_on_two_devices_as_on_an_accelerator():
    run_python(
        """
import keras, numpy as np, keras_ensemblekit as ek
from keras_ensemblekit import backend
from tests.models.test_cnn import make_examples, make_images, train_cnn

if keras.config.backend() == "tensorflow":
    import tensorflow as tf
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
backend.get_accelerator = lambda: "gpu"
examples = make_examples(*make_images(48, 8))
with ek.strategy_scope("cpu") as devices:
    assert devices.num_replicas == 2
    assert np.mean(train_cnn(examples, 24)[1].argmax(axis=1) == examples.targets) > 0.9
""",
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )
