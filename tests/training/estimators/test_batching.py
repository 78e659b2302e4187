"""`BatchLoader` and `TrainingBatches`."""

import pickle
from dataclasses import replace

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit import backend
from keras_ensemblekit.models.arrays import convert_to_examples
from keras_ensemblekit.training.estimators import batching
from keras_ensemblekit.training.estimators.augmentation import resolve_augmenter
from keras_ensemblekit.training.estimators.batching import BatchLoader, TrainingBatches
from tests.support.images import make_images
from tests.support.models import tiny_model, to_numpy
from tests.training.estimators.support import make_estimator, make_folds

X, Y = make_images(24, 8)
DECODED = replace(convert_to_examples(X, Y), is_decoded=True)


def test_each_epoch_has_every_sample_in_a_new_order():
    fold = make_folds(20, 20)[1]
    batches = TrainingBatches(None, fold, 8, seed=0)
    first, second = batches.get_epoch_indices(0), batches.get_epoch_indices(1)
    assert set(first.ravel()) == set(second.ravel()) == set(range(20))
    assert set(map(frozenset, first)).isdisjoint(map(frozenset, second))


@pytest.mark.parametrize(
    ("validation_counts", "expected"), [((18, 21, 21), [6, 6, 6]), ((10, 10, 40), [7, 7, 3])]
)
def test_only_folds_of_similar_length_take_equal_steps(validation_counts, expected):
    folds = make_folds(*validation_counts)
    assert [len(TrainingBatches(None, fold, 8, seed=0)) for fold in folds] == expected


def test_pixels_stay_uint8_only_for_a_model_that_casts_them():
    class Subclass(keras.Sequential):
        pass

    def make_subclass(num_classes, input_shape):
        model = Subclass([keras.Input(input_shape), *tiny_model(num_classes, input_shape).layers])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    for model_fn, dtype in [(tiny_model, "uint8"), (make_subclass, "float32")]:
        estimator = make_estimator(model_fn, X, Y, augmentation="light")
        estimator.prepare_data(DECODED)
        images, _ = estimator.loader.get_training_batch(np.arange(4), np.random.default_rng(0))
        assert images.dtype == estimator.loader[np.arange(4)].dtype == dtype


def test_pixels_are_copied_to_the_gpu_once(monkeypatch, rng):
    monkeypatch.setattr(batching, "_has_gpu_batches", lambda: True)
    loader = BatchLoader(DECODED, Y, keeps_uint8=True)
    loader.get_training_batch(np.arange(4), rng)
    device_pixels = loader._device_pixels
    images, _ = loader.get_training_batch(np.array([5, 2]), rng)
    assert keras.ops.is_tensor(images) and backend.is_concrete(images)
    assert to_numpy(images).dtype == "uint8"
    np.testing.assert_array_equal(to_numpy(images), X[[5, 2]])
    assert loader._device_pixels is device_pixels
    assert "_device_pixels" not in vars(pickle.loads(pickle.dumps(loader)))


def test_other_inputs_are_mixed_with_their_images(rng):
    values = np.arange(24, dtype="float32") * 10
    inputs = {
        "image": np.broadcast_to(values[:, None, None, None], (24, 8, 8, 3)),
        "number": values[:, None],
        "category": np.arange(24),
    }
    examples = convert_to_examples(inputs, Y)
    loader = BatchLoader(examples, Y, resolve_augmenter(ek.Augmentation(mixup=1.0), examples))
    mixed, _ = loader.get_training_batch(np.arange(24), rng)
    assert not np.allclose(mixed["number"], inputs["number"])
    np.testing.assert_allclose(mixed["number"][:, 0], mixed["image"][:, 0, 0, 0], atol=1e-3)
    assert mixed["category"].dtype.kind == "i"
