"""Run by test_frozen_backbone.py in a new process, since a backend fixes its devices at start."""

import keras
import numpy as np
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.models.backbones import applications
from tests.support.images import make_images

if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def build_network(input_shape, **options):
    body = [layers.Conv2D(8, 3, activation="relu"), layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input(input_shape), *body])


def embed_with_transformer():
    return embeddings.compute_embeddings(
        embeddings.build_frozen_backbone("dinov2-small", (14, 14)), x
    )


application = applications.Application("net", build_network, lambda pixels: pixels / 99)
applications.list_applications = lambda: {"net": application}
x, y = make_images(35, 14)
expected = keras.ops.convert_to_numpy(
    embeddings.build_frozen_backbone("dinov2-small", (14, 14))(x.astype("float32"))
)

with ek.strategy_scope("cpu") as devices:
    assert devices.num_replicas == 2
    assert np.linalg.norm(embed_with_transformer() - expected) < 0.02 * np.linalg.norm(expected)

    options = {"epochs": 2, "batch_size": 8, "verbose": 0}
    frozen = ek.KFoldTrainer(ek.Classifier(), 2).fit(
        x, y, backbone=ek.load_backbone("net", 14), **options
    )
    fine_tuned = ek.KFoldTrainer(ek.Classifier("net"), 2).fit(x, y, **options)
    for run in (frozen, fine_tuned):
        assert (run.oof_predictions.argmax(axis=1) == y).mean() > 0.9
