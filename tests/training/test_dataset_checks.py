"""Datasets as inputs: those that are read, and those that are infinite or augment."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.models import datasets
from keras_ensemblekit.training.training_data import TrainingData
from tests.support.images import make_images

X, Y = make_images(24, 8)
ONE_HOT = np.eye(3, dtype="float32")[Y]
AUGMENTS = "give the random step as `augmentation`"


class Batches(keras.utils.PyDataset):
    def __init__(self, transform=np.asarray):
        super().__init__()
        self.transform = transform

    def __getitem__(self, index):
        return self.transform(X[8 * index : 8 * index + 8]), Y[8 * index : 8 * index + 8]


class FiniteBatches(Batches):
    def __len__(self):
        return 3


def read_examples(dataset):
    return TrainingData.load(dataset, None, None, None, None).main


def test_py_dataset_is_read_whole():
    examples = read_examples(FiniteBatches())
    np.testing.assert_array_equal(examples.inputs[:], X)
    np.testing.assert_array_equal(examples.targets, Y)


def test_py_dataset_that_augments_or_has_no_length_is_rejected(rng):
    with pytest.raises(ek.InputError, match=AUGMENTS):
        read_examples(FiniteBatches(lambda images: images + rng.normal()))
    with pytest.raises(ek.InputError, match="does not end"):
        read_examples(Batches())


@pytest.mark.backend("tensorflow")
def test_tf_dataset_that_augments_or_mixes_is_rejected():
    import tensorflow as tf

    samples = tf.data.Dataset.from_tensor_slices((X.astype("float32"), ONE_HOT))
    batches = samples.shuffle(24).batch(8)
    mixup = layers.MixUp()
    for dataset in (
        batches.map(lambda x, y: mixup({"images": x, "labels": y})).map(
            lambda batch: (batch["images"], batch["labels"])
        ),
        samples.map(lambda x, y: (tf.image.random_flip_left_right(x), y)).prefetch(1),
        batches.map(ek.Augmentation(cutmix=0.5)),
        batches.map(ek.RandomErasing()),
        batches.map(lambda x, y: ((x + x[::-1]) / 2, (y + y[::-1]) / 2)).cache(),
    ):
        with pytest.raises(ek.InputError, match=AUGMENTS):
            read_examples(dataset)


@pytest.mark.backend("tensorflow")
def test_tf_dataset_that_only_shuffles_or_preprocesses_is_read(dataset_path):
    import tensorflow as tf

    def negate_in_python(x, y):
        return tf.ensure_shape(tf.numpy_function(np.negative, [x], x.dtype), x.shape), y

    samples = tf.data.Dataset.from_tensor_slices((X.astype("float32"), ONE_HOT)).shuffle(24)
    for dataset, expected_count in [
        (samples.batch(8).map(lambda x, y: (x / 255, 0.9 * y + 0.1 / 3)), 24),
        (samples.batch(10, drop_remainder=True).map(negate_in_python), 20),
        (samples.take(12).cache(), 12),
        (keras.utils.image_dataset_from_directory(dataset_path / "train", image_size=(8, 8)), 48),
    ]:
        assert len(read_examples(dataset)) == expected_count


@pytest.mark.backend("tensorflow")
def test_infinite_tf_dataset_of_small_samples_is_rejected_at_the_limit():
    import tensorflow as tf

    batch = np.zeros((1000, 2), "float32"), np.arange(1000) % 2
    counter = itertools.count()
    specs = tf.TensorSpec((None, 2)), tf.TensorSpec((None,), "int64")
    dataset = tf.data.Dataset.from_generator(
        lambda: (batch for _ in counter), output_signature=specs
    )
    options = tf.data.Options()
    options.autotune.enabled = False  # Prefetching would advance the counter by a varying amount.
    options.experimental_optimization.inject_prefetch = False
    dataset = dataset.with_options(options)
    for infinite in (dataset, dataset.take(1).repeat()):
        with pytest.raises(ek.InputError, match="does not end"):
            read_examples(infinite)
    assert 1000 * next(counter) < 1.1 * datasets.MAX_UNSIZED_SAMPLES

    sized = dataset.take(201).apply(tf.data.experimental.assert_cardinality(201))
    assert len(datasets.read_dataset(sized)[1]) > datasets.MAX_UNSIZED_SAMPLES
