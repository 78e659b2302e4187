"""Train a small network on the flowers under each input convention, and save it with no metadata.

The table shows whether the convention is detected, with labeled images and without.
"""

import itertools
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers
from real_data import FLOWERS_PATH, load_flowers
from timing import print_header, print_row

import keras_ensemblekit as ek
from keras_ensemblekit.data.images.decoding import BASIC_PREPARATION
from keras_ensemblekit.ensembles.normalization import list_conventions

IMAGE_SIZE = 48


def train_model(x, y, batch_norm):
    model = keras.Sequential([keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3))])
    for width in (16, 32, 32):
        model.add(layers.Conv2D(width, 3, 2))
        if batch_norm:
            model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(5, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=6, verbose=0)
    return model


def main(path):
    keras.utils.set_random_seed(0)
    x, y = load_flowers(IMAGE_SIZE)
    test = ek.load_images(FLOWERS_PATH / "test")
    test_pixels = test.pixels(IMAGE_SIZE, BASIC_PREPARATION)[:].astype("float32")

    def format_accuracy(values):
        return f"{np.mean(values.argmax(axis=1) == test.labels):.2f}"

    print_header(
        "Trained on", "BatchNorm", "Stated", "Given 0..255", "With labels", "Without labels"
    )
    for batch_norm, convention in itertools.product((True, False), list_conventions(is_color=True)):
        model = train_model(convention.apply(x.astype("float32")), y, batch_norm)
        model.save(path)
        try:
            without_labels = format_accuracy(ek.predict(path, test).values)
        except ek.InputError:
            without_labels = "rejected"
        print_row(
            convention.description,
            "yes" if batch_norm else "no",
            format_accuracy(model.predict(convention.apply(test_pixels), verbose=0)),
            format_accuracy(model.predict(test_pixels, verbose=0)),
            f"{ek.evaluate(path, test).accuracy.value:.2f}",
            without_labels,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory, "external.keras"))
