"""Checks on two virtual CPUs. Run in a new process: the devices are fixed when a backend starts."""

import json
from pathlib import Path

import keras
import numpy as np
import safetensors.numpy
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.training import presets
from keras_ensemblekit.training.config import ModelConfig
from tests.support.images import make_blobs, make_images, write_class_directories

X, Y = make_blobs(67)  # Folds of 33 and 34 samples, so one ends in a batch of a single sample.


def create_model():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(ek.WarmupDecay(0.1, 20)), "sparse_categorical_crossentropy")
    return model


def write_transformer(directory, width=8):
    """Write a one-block DINOv2 with random weights, in Hugging Face's file format."""
    block, rng = "encoder.layer.0", np.random.default_rng(0)
    dense_names = ["mlp.fc1", "mlp.fc2", "attention.output.dense"]
    dense_names += [f"attention.attention.{part}" for part in ("query", "key", "value")]
    weights = {f"{block}.{name}": rng.normal(0, 0.3, (width, width)) for name in dense_names}
    weights |= dict.fromkeys([f"{block}.norm1", f"{block}.norm2", "layernorm"], np.ones(width))
    weights["embeddings.patch_embeddings.projection"] = rng.normal(0, 0.3, (width, 3, 4, 4))
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    tensors |= {f"{name}.bias": np.zeros(width) for name in weights}
    tensors |= {f"{block}.layer_scale{index}.lambda1": np.ones(width) for index in (1, 2)}
    tensors["embeddings.cls_token"] = np.zeros((1, 1, width))
    tensors["embeddings.position_embeddings"] = np.zeros((1, 5, width))
    config = {"model_type": "dinov2", "hidden_size": width, "mlp_ratio": 1, "patch_size": 4}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-6}
    config["image_size"] = 8
    directory.mkdir()
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def check_trainer_and_ensembles():
    arguments = {"epochs": 2, "batch_size": 8, "verbose": 0}
    serial_run = ek.KFoldTrainer(create_model, 2).fit(X, Y, **arguments)
    with ek.strategy_scope("cpu") as devices:
        assert devices.num_replicas == 2
        run = ek.KFoldTrainer(create_model, 2).fit(
            X, Y, callbacks=[ek.OverfitMonitor()], **arguments
        )
        np.testing.assert_allclose(run.oof_predictions, serial_run.oof_predictions, atol=1e-3)
        built = ek.build_ensemble([run, serial_run], data=make_blobs(31, seed=1))
        assert built.leaderboard.ensemble.value < 1
        ensemble = ek.WeightedEnsemble(run.model_paths)
        optimal_weights = ensemble.optimize_weights(X, Y)
        ensemble.fit(X, Y, verbose=0)
        np.testing.assert_allclose(ensemble.member_weights, optimal_weights, atol=0.03)


class AlwaysErasing(layers.Layer):
    def __init__(self):
        super().__init__()
        self.erasing = ek.RandomErasing(1.0)

    def call(self, images):
        return self.erasing(images, training=True)


def check_replicas_sample_independently():
    with ek.strategy_scope("cpu"):
        model = keras.Sequential([keras.Input((16, 16, 3)), AlwaysErasing()])
        erased = model.predict(np.ones((8, 16, 16, 3), "float32"), batch_size=8, verbose=0)
    assert len(np.unique(erased, axis=0)) == 8


def check_built_in_models_under_mixed_precision():
    dataset_path = write_class_directories("photos", *make_images(35, 8))
    backbone = write_transformer(Path("backbone"))
    presets.PRESETS["best"] = (
        ModelConfig(name="frozen", model=backbone, freeze=True),
        ModelConfig(name="cnn", model="cnn"),
        ModelConfig(name="fine-tuned", model=backbone),
    )
    arguments = {"num_folds": 2, "image_size": 8, "epochs": 2, "batch_size": 6}
    with ek.strategy_scope("cpu", mixed_precision=True):
        augmentation = ek.Augmentation.from_preset("light", cutmix=0.2)
        run = ek.train(dataset_path, "run", model="best", augmentation=augmentation, **arguments)
        assert len(run.all_models) == 3 and run.oof_predictions.dtype == np.float32
        assert keras.saving.load_model("run/ensemble.keras").outputs[0].dtype == "float32"
        assert run.report.out_of_fold.score("accuracy").value > 0.8
    assert keras.distribution.distribution() is None


def check_overflow_on_the_second_replica():
    """Also checks that a schedule finds the length of `fit` from a replica's thread."""
    with ek.strategy_scope("cpu"):
        keras.config.set_dtype_policy("mixed_float16")
        dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), dense])
        schedule = ek.WarmupDecay(1e-3, warmup_steps=0, end_learning_rate=1e-3)
        model.compile(keras.optimizers.SGD(schedule), "mse")
        # Only the second replica's gradient overflows, until the loss scale has decreased.
        inputs = np.tile([[0.0], [10.0]], (50, 1))
        model.fit(inputs, 2 * inputs, batch_size=2, shuffle=False, verbose=0)
        np.testing.assert_allclose(model.get_weights()[0], 2, atol=0.05)
        assert schedule.total_steps == 50


def run_checks():
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    check_trainer_and_ensembles()
    check_replicas_sample_independently()
    check_built_in_models_under_mixed_precision()
    check_overflow_on_the_second_replica()
