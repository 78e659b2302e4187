"""Resizing on the host equals the resizing inside a model file."""

import cv2
import keras
import numpy as np
import pytest
from PIL import Image

from keras_ensemblekit import load_images
from keras_ensemblekit.data.images.resizing import resize_image
from tests.support.images import make_images, write_image
from tests.support.models import to_numpy

pytestmark = pytest.mark.backend("tensorflow")  # One backend's result is reference enough.


def resize_with_keras(image, size, antialias=True):
    return to_numpy(keras.ops.image.resize(image.astype("float32"), size, antialias=antialias))


def test_resizing_without_antialiasing_matches_keras():
    image = make_images(1)[0][0]
    expected = resize_with_keras(image, (20, 30), antialias=False)
    np.testing.assert_allclose(resize_image(image, (20, 30), antialias=False), expected, atol=1)


def test_antialiased_resizing_matches_keras_at_any_size(rng):
    for _ in range(30):
        image = rng.integers(256, size=(*rng.integers(1, 90, 2), 3), dtype="uint8")
        size = tuple(rng.integers(1, 60, 2).tolist())
        resized = resize_image(image, size, antialias=True)
        np.testing.assert_allclose(resized, resize_with_keras(image, size), atol=1)


@pytest.mark.parametrize(
    ("shape", "size"), [((1500, 1600), 224), ((1403, 1501), 64), ((1500, 1600), 400)]
)
def test_large_jpeg_matches_keras_and_keeps_its_fingerprint(rng, shape, size):
    texture = rng.integers(256, size=(150, 150, 3), dtype="uint8")
    write_image("a.jpg", cv2.resize(texture, shape[::-1], interpolation=cv2.INTER_CUBIC))
    expected = resize_with_keras(np.asarray(Image.open("a.jpg")), (size, size))
    images = load_images("a.jpg")
    assert np.abs(images.pixels(size)[:] - expected).mean() < 1
    assert images.fingerprints == load_images("a.jpg").fingerprints


def test_thin_line_survives_downscaling():
    for position in range(500, 516):
        image = np.zeros((1024, 1024, 3), "uint8")
        image[:, position : position + 3] = 255
        assert resize_image(image, (64, 64), antialias=True).max() > 20
