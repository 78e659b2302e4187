import keras
import numpy as np
import pytest
from keras import layers

from keras_ensemblekit import backend
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.models.embeddings import build_frozen_backbone, compute_embeddings
from tests.support.images import make_images
from tests.support.models import to_numpy

WIDTH = 400  # A square kernel of this size is large enough for half precision.


@pytest.fixture
def force_bfloat16(monkeypatch):
    monkeypatch.setattr(embeddings, "_has_cpu_bfloat16", lambda: True)


def build_dense_backbone():
    return keras.Sequential([keras.Input((WIDTH,)), layers.Dense(WIDTH), layers.Dense(32)])


def get_policy_names(model):
    return {layer.dtype_policy.name for layer in backend.flatten_layers(model)}


def test_half_precision_is_used_for_distinct_samples_and_then_undone(force_bfloat16, rng):
    backbone = build_dense_backbone()
    samples = rng.normal(size=(410, WIDTH)).astype("float32")
    expected = to_numpy(backbone(samples))
    assert 1e-4 < np.abs(compute_embeddings(backbone, samples) - expected).max() < 0.05
    assert get_policy_names(backbone) == {"float32"}
    np.testing.assert_allclose(backbone.predict_on_batch(samples), expected, atol=1e-5)


@pytest.mark.parametrize("scene_count", [1, 200])
def test_nearly_identical_samples_are_computed_in_float32(force_bfloat16, scene_count, rng):
    backbone = build_dense_backbone()
    scenes = rng.normal(size=(scene_count, WIDTH))[np.arange(410) % scene_count]
    samples = (scenes + rng.normal(0, 0.01, scenes.shape)).astype("float32")
    actual = compute_embeddings(backbone, LazyArray(samples))
    np.testing.assert_allclose(actual, to_numpy(backbone(samples)), atol=1e-5)


@pytest.mark.backend("tensorflow")
def test_float16_overflow_is_recomputed_in_float32(rng):
    backbone = build_dense_backbone()
    samples = rng.normal(size=(410, WIDTH)).astype("float32")
    samples[1] *= 1e6
    expected = to_numpy(backbone(samples))
    keras.config.set_dtype_policy("mixed_float16")
    np.testing.assert_allclose(compute_embeddings(backbone, samples)[2:], expected[2:], atol=1e-5)


def test_subclassed_model_keeps_its_precision(force_bfloat16, rng):
    class Residual(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(WIDTH)

        def call(self, x):
            return x + self.dense(x)

    backbone = Residual()
    samples = rng.normal(size=(410, WIDTH)).astype("float32")
    expected = to_numpy(backbone(samples))
    np.testing.assert_allclose(compute_embeddings(backbone, samples), expected, atol=1e-5)


@pytest.mark.parametrize("sample_count", [1, 33, 1001])
def test_embeddings_keep_the_order_of_the_samples(sample_count, rng):
    backbone = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    samples = rng.normal(size=(sample_count, 3)).astype("float32")
    actual = compute_embeddings(backbone, LazyArray(samples))
    np.testing.assert_allclose(actual, to_numpy(backbone(samples)), atol=1e-5)


@pytest.mark.backend("tensorflow")
def test_flip_averaging_shares_one_float32_network():
    images = make_images(2, 28)[0].astype("float32")
    keras.config.set_dtype_policy("mixed_float16")
    averaged = build_frozen_backbone("dinov2-small", (28, 28), average_flips=True)
    assert keras.config.dtype_policy().name == "mixed_float16"
    assert get_policy_names(averaged) == {"float32"}
    network = averaged.get_layer("backbone")
    assert averaged.count_params() == network.count_params()
    expected = (to_numpy(network(images)) + to_numpy(network(images[:, :, ::-1].copy()))) / 2
    np.testing.assert_allclose(to_numpy(averaged(images)), expected, atol=1e-4)
