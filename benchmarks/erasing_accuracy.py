"""The effect of `RandomErasing` on a ResNet's error rate on Fashion-MNIST, as in Zhong et al."""

import argparse
from functools import partial

import keras
import numpy as np
from keras import layers
from real_data import load_fashion_mnist
from timing import print_row, time_call

import keras_ensemblekit as ek

BATCH_SIZE = 128


def build_resnet(depth, augmentation):
    def apply_conv_bn(x, width, kernel, strides=1):
        convolution = layers.Conv2D(
            width, kernel, strides, "same", use_bias=False, kernel_initializer="he_normal"
        )
        return layers.BatchNormalization(momentum=0.9)(convolution(x))

    x = images = keras.Input((28, 28, 1), dtype="uint8")
    for layer in augmentation:
        x = layer(x)
    x = layers.ReLU()(apply_conv_bn(layers.Rescaling(1 / 90, -0.81)(x), 16, 3))
    for width in np.repeat([16, 32, 64], (depth - 2) // 6).tolist():
        strides = width // x.shape[-1]
        residual = apply_conv_bn(layers.ReLU()(apply_conv_bn(x, width, 3, strides)), width, 3)
        x = layers.ReLU()(residual + (x if strides == 1 else apply_conv_bn(x, width, 1, strides)))
    scores = layers.Dense(10, "softmax", dtype="float32")(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, scores)


def measure_error_rate(erase, seed, options):
    keras.utils.set_random_seed(seed)
    x, y = load_fashion_mnist()
    steps, epochs = options.images // BATCH_SIZE, options.epochs
    # A shift of up to 4 px over black is equivalent to padding by 4 and cropping.
    stack = [ek.Augmentation(flip="horizontal", translation=4 / 28, fill_mode="constant")]
    model = build_resnet(
        options.depth, stack + [ek.RandomErasing(scale=(0.02, 0.4), fill_value=73)] * erase
    )
    schedule = ek.WarmupDecay(0.1, epochs * steps, warmup_steps=steps)
    # Keras applies weight decay outside the momentum, which makes 5e-4 about ten times as much.
    optimizer = keras.optimizers.SGD(schedule, momentum=0.9, weight_decay=5e-3)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    model.fit(x[: steps * BATCH_SIZE], y[: steps * BATCH_SIZE], BATCH_SIZE, epochs, verbose=0)
    x, y = load_fashion_mnist("t10k")
    return np.mean(model.predict(x, 500, verbose=0).argmax(axis=1) != y)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=20, help="layers of the ResNet")
    parser.add_argument("--images", type=int, default=60_000, help="training images")
    parser.add_argument("--epochs", type=int, default=300, help="epochs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one run for each")
    parser.add_argument("--erase", type=int, nargs="+", default=[0, 1], help="1 enables erasing")
    options = parser.parse_args()
    for seed in options.seeds:
        for erase in options.erase:
            seconds, error_rate = time_call(partial(measure_error_rate, erase, seed, options))
            print_row(
                f"seed {seed}",
                "with" if erase else "without",
                f"{error_rate:.2%}",
                f"{seconds:.0f} s",
            )
