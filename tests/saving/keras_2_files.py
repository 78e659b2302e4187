"""Write small model files with Keras 2, each next to its Keras 2 predictions.

Run in a separate process, as `python keras_2_files.py DIRECTORY`.
"""

import io
import json
import os
import re
import sys
import zipfile
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import h5py
import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers
from tf_keras.applications.imagenet_utils import preprocess_input

SHAPE = (12, 12, 3)


def build_base(shape=SHAPE):
    """Build a network with the layers of keras.applications, and two same-shaped branches."""
    images = keras.Input(shape)
    x = layers.Normalization(axis=3)(layers.Rescaling([0.5, 0.25, 0.125])(images))
    x = layers.ZeroPadding2D(((0, 1), (0, 1)))(x)
    x = layers.Conv2D(4, 3, 2, activation="swish", name="conv1/conv")(x)
    x = layers.BatchNormalization(name="conv1/bn")(x)
    left = layers.DepthwiseConv2D(3, padding="same")(layers.ReLU(6.0)(x))
    left = layers.Conv2D(4, 1, kernel_regularizer="l2")(layers.LeakyReLU(0.1)(left))
    right = layers.Conv2D(4, 1)(x)
    x = layers.Subtract()([left, right])
    x = layers.SeparableConv2D(4, 1)(layers.Dropout(0.2, (None, 1, 1, 1))(x))
    x = layers.BatchNormalization()(x * layers.ReLU(6.0)(x + 3.0) * (1 / 6))
    return keras.Model(images, layers.Concatenate()([x, right]))


def apply_head(x):
    return layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(x))


def build_flat_model():
    network = build_base()
    return keras.Model(network.input, apply_head(network.output))


def build_tutorial_model(mode):
    """Build the model of TensorFlow's transfer learning tutorial, with half of the base frozen."""
    network = build_base((None, None, 3))
    for layer in network.layers[:8]:
        layer.trainable = False
    augmentation = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.2)])
    images = keras.Input(SHAPE)
    x = preprocess_input(augmentation(images), mode=mode)
    return keras.Model(images, apply_head(network(x, training=False)))


def build_teachable_machine_model():
    features = keras.Sequential([build_base(), layers.GlobalAveragePooling2D()])
    features.trainable = False
    top = [layers.Dense(5, "relu", input_shape=(8,)), layers.Dense(3, "softmax", use_bias=False)]
    return keras.Sequential([features, keras.Sequential(top)])


def build_late_input_model():
    model = keras.Sequential([layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(3)])
    model.build((None, *SHAPE))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build_operator_model():
    """Build a model that calls nested models twice, also for its output."""
    shared = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
    inputs = keras.Input((3,))
    last = keras.Model(inputs, layers.Dense(3, "softmax")(inputs))
    images = keras.Input(SHAPE)
    x = 1 - tf.cast(images, tf.float32) / 127.5
    branches = [shared(tf.reduce_mean(x, axis=[1, 2])), shared(tf.nn.relu(x[:, 2:, 0][:, 1]))]
    joined = layers.Dense(3)(tf.concat(branches, axis=-1))
    return keras.Model(images, last(last(joined) - branches[0]))


def build_model_with(function):
    images = keras.Input(SHAPE)
    return keras.Model(images, apply_head(function(images)))


class Doubling(layers.Layer):
    def call(self, x):
        return 2 * x


class KerasLayer(Doubling):
    """Has the class name under which a TensorFlow Hub layer is saved."""


MODELS = {
    "flat": build_flat_model,
    "tutorial_tf": lambda: build_tutorial_model("tf"),
    "tutorial_caffe": lambda: build_tutorial_model("caffe"),
    "tutorial_torch": lambda: build_tutorial_model("torch"),
    "teachable_machine": build_teachable_machine_model,
    "late_input": build_late_input_model,
    "operators": build_operator_model,
    "lambda": lambda: build_model_with(layers.Lambda(lambda x: x / 255)),
    "lambda_with_global": lambda: build_model_with(layers.Lambda(lambda x: tf.sqrt(x))),
    "unknown_function": lambda: build_model_with(lambda x: tf.math.cumsum(x)),
    "hard_sigmoid": lambda: build_model_with(layers.Activation("hard_sigmoid")),
    "custom_layer": lambda: build_model_with(Doubling()),
    "tensorflow_hub": lambda: build_model_with(KerasLayer()),
}


def randomize_weights(model, rng):
    """Replace the initial zeros and ones, which would hide a weight loaded into another layer."""
    for weight in model.weights:
        if len(weight.shape) == 1:
            is_scale = "variance" in weight.name or "gamma" in weight.name
            weight.assign(rng.uniform(-0.2, 0.2, weight.shape) + is_scale)
    for layer in model.submodules:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()


def convert_to_keras_2_4(path):
    """Add the `DepthwiseConv2D` arguments that Teachable Machine's Keras version wrote."""

    def add_arguments(entry):
        if entry.get("class_name") == "DepthwiseConv2D":
            entry["config"].update(groups=1, kernel_initializer="glorot_uniform")
        return entry

    with h5py.File(path, "a") as file:
        config = json.loads(file.attrs["model_config"], object_hook=add_arguments)
        file.attrs["model_config"] = json.dumps(config)


def convert_to_keras_2_13_on_windows(source, path):
    """Double the layer numbers and use backslashes in the weight paths, as that version did."""
    weights, names = io.BytesIO(), []
    with zipfile.ZipFile(source) as source_archive, zipfile.ZipFile(path, "w") as archive:
        with h5py.File(io.BytesIO(source_archive.read("model.weights.h5"))) as file:
            file.visit(names.append)
            with h5py.File(weights, "w") as renamed:
                for name in (name[:-5] for name in names if name.endswith("/vars")):
                    doubled = re.sub(r"_(\d+)", lambda count: f"_{2 * int(count[1])}", name)
                    doubled = doubled.replace("layers", "_layer_checkpoint_dependencies")
                    file.copy(f"{name}/vars", renamed, doubled.replace("/", "\\") + "/vars")
        archive.writestr("model.weights.h5", weights.getvalue())
        for name in ("config.json", "metadata.json"):
            archive.writestr(name, source_archive.read(name))


def write_model(model, images, stem):
    np.savez(stem, images=images, outputs=model(images, training=False).numpy())
    model.save(f"{stem}.h5")
    if '"__ellipsis__"' not in model.to_json():  # Keras 2 cannot put `x[..., ::-1]` in a .keras.
        model.save(f"{stem}.keras")


if __name__ == "__main__":
    directory, rng = Path(sys.argv[1]), np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    for name, build_model in MODELS.items():
        model = build_model()
        randomize_weights(model, rng)
        max_value = 255 if name.startswith(("tutorial", "late", "operators", "lambda")) else 8
        write_model(
            model, rng.uniform(0, max_value, (4, *SHAPE)).astype("float32"), directory / name
        )
    convert_to_keras_2_4(directory / "teachable_machine.h5")
    convert_to_keras_2_13_on_windows(
        directory / "teachable_machine.keras", directory / "teachable_machine.windows"
    )
