"""A model with an image input and other inputs."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.training.estimators.image_inputs import decode_image_inputs
from tests.support.images import make_images


def make_model_fn(image_shape=None):
    def model_fn(num_classes, input_shape):
        image = keras.Input(image_shape or input_shape["image"], name="image")
        site = keras.Input(input_shape["site"], name="site")
        color = layers.GlobalAveragePooling2D()(layers.Rescaling(1 / 64, -2)(image))
        outputs = layers.Dense(num_classes, "softmax")(layers.Concatenate()([color, site]))
        model = keras.Model({"image": image, "site": site}, outputs)
        model.compile(keras.optimizers.Adam(0.2), "sparse_categorical_crossentropy")
        return model

    return model_fn


@pytest.fixture
def paths(dataset_path):
    return sorted((dataset_path / "train").glob("*/*.png"), key=lambda path: path.name)


def test_paths_are_decoded_in_order_at_the_size_of_the_model(paths):
    x = {"image": paths, "site": np.zeros((48, 1), "float32")}
    y = np.arange(48) % 3
    pixels = decode_image_inputs(x, y, None, make_model_fn((64, 64, 3)), None)["image"]
    np.testing.assert_array_equal(pixels[:], make_images(48, seed=1)[0])
    for model_fn, image_size, shape in [
        (make_model_fn(), 12, (48, 12, 12, 3)),
        (make_model_fn((6, 10, 1)), None, (48, 6, 10, 1)),
    ]:
        assert decode_image_inputs(x, y, None, model_fn, image_size)["image"].shape == shape


def test_paths_and_metadata_train_with_augmentation(paths):
    sites = np.arange(48) // 24
    labels = 2 * (np.arange(48) % 3) + sites  # Neither input alone gives the class.
    x = {"image": paths, "site": np.eye(2, dtype="float32")[sites]}
    run = ek.KFoldTrainer(make_model_fn(), 2).fit(
        x, labels, image_size=8, augmentation="light", epochs=12, batch_size=8, verbose=0
    )
    assert np.mean(run.oof_predictions.argmax(axis=1) == labels) > 0.9
