import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.models.backbones import applications
from keras_ensemblekit.tasks import Multiclass, Multilabel, Regression
from tests.support.images import make_images
from tests.support.models import to_numpy


@pytest.fixture(autouse=True)
def register_tiny_application(monkeypatch):
    """Register an application named "net", with the BatchNorm momentum of MobileNetV2."""

    def build_network(input_shape, **options):
        body = []
        for seed in range(2):
            initializer = keras.initializers.RandomNormal(stddev=0.04, seed=seed)
            body += [layers.Conv2D(8, 3, kernel_initializer=initializer)]
            body += [layers.BatchNormalization(momentum=0.999), layers.ReLU()]
        return keras.Sequential([keras.Input(input_shape), *body, layers.GlobalAveragePooling2D()])

    application = applications.Application("net", build_network, lambda x: x / [50, 60, 70] - 2)
    monkeypatch.setattr(applications, "list_applications", lambda: {"net": application})


def build_adapted_model(classifier, x, y, task, steps=20):
    model = classifier(len(task.class_names), x.shape[1:], steps, task)
    classifier.adapt(
        model, Examples(inputs=LazyArray(x), targets=y, ids=np.arange(len(y)), task=task)
    )
    return model


@pytest.mark.parametrize("task_class", [Multiclass, Multilabel, Regression])
def test_fine_tuning_starts_at_the_frozen_score_and_stays_as_good(task_class):
    x, y = make_images(96, 8)
    y = {Multiclass: y, Multilabel: np.eye(3)[y], Regression: np.eye(3)[y] * 1000}[task_class]
    task = task_class.from_class_count(3)
    frozen_embeddings = embeddings.compute_embeddings(
        embeddings.build_frozen_backbone("net", (8, 8)), x
    )
    head = build_adapted_model(ek.Classifier(), frozen_embeddings[:64], y[:64], task)
    model = build_adapted_model(ek.Classifier("net"), x[:64], y[:64], task)
    expected, tolerance = head.predict_on_batch(frozen_embeddings[64:]), 0.05 * y.max()
    assert np.abs(model.predict_on_batch(x[64:]) - expected).mean() < tolerance / 5
    statistics = [variable.numpy().copy() for variable in model.non_trainable_weights]
    model.fit(x[:64], y[:64], batch_size=16, epochs=5, verbose=0)
    assert np.abs(model.predict_on_batch(x[64:]) - expected).mean() < tolerance
    np.testing.assert_equal(
        [variable.numpy() for variable in model.non_trainable_weights], statistics
    )


def test_learning_rate_decreases_towards_the_input():
    x, y = make_images(16, 8)
    model = build_adapted_model(
        ek.Classifier("net", learning_rate=1e-3), x, y, Multiclass.from_class_count(3), steps=1
    )
    kernels = [variable for variable in model.trainable_variables if variable.name == "kernel"]
    before = [kernel.numpy().copy() for kernel in kernels]
    model.train_on_batch(x, y)
    first, second, head = (np.abs(new.numpy() - old).max() for new, old in zip(kernels, before))
    assert first == pytest.approx(1e-4, rel=0.2)
    assert 3 * first < second < head


def test_batch_norm_from_random_weights_has_converged_moving_statistics():
    x, y = make_images(96, 8)
    classifier = ek.Classifier("net", pretrained=False, learning_rate=0.03, dropout=0)
    model = build_adapted_model(classifier, x, y, Multiclass.from_class_count(3), steps=54)
    model.fit(x, y, batch_size=16, epochs=9, verbose=0)
    with_batch_statistics = to_numpy(model(x, training=True))
    assert (with_batch_statistics.argmax(axis=1) == y).mean() > 0.9
    assert np.abs(model.predict_on_batch(x) - with_batch_statistics).mean() < 0.05


def test_small_dataset_takes_enough_steps():
    few, many = (ek.Classifier("net").get_training_defaults(count) for count in (40, 5000))
    assert few["epochs"] * np.ceil(40 / few["batch_size"]) >= 100
    assert many["epochs"] <= 5


def test_images_keep_their_axes_under_channels_first():
    x = make_images(3, 8)[0][:, :6].astype("float32")
    expected = to_numpy(embeddings.build_frozen_backbone("net", (6, 8))(x))
    keras.config.set_image_data_format("channels_first")
    try:
        outputs = to_numpy(embeddings.build_frozen_backbone("net", (6, 8))(x))
        assert keras.config.image_data_format() == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
