"""Train many small models and store their curves: train_curves.py OUTPUT.json SEED."""

import itertools
import json
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers
from real_data import load_fashion_mnist, load_flowers

EPOCHS = 26
VALIDATION_SAMPLE_COUNT = 700


def build_model(architecture, is_regularized, class_count):
    body = [layers.Rescaling(1 / 255)]
    if architecture != "dense":
        for width in (16, 32):
            body.append(layers.Conv2D(width, 3, strides=2))
            body += [layers.BatchNormalization()] * (architecture == "batchnorm") + [layers.ReLU()]
    penalty = keras.regularizers.L2(3e-3) if is_regularized else None
    return keras.Sequential(
        [
            *body,
            layers.Flatten(),
            layers.Dropout(0.5 * is_regularized),
            layers.Dense(48 if is_regularized else 128, "relu", kernel_regularizer=penalty),
            layers.Dense(class_count, "softmax"),
        ]
    )


def main(output_path, seed):
    data = {"fashion": load_fashion_mnist(), "flowers": load_flowers(32)}
    sizes = [("fashion", 600), ("fashion", 3000), ("flowers", 2000)]
    histories = []
    for (name, sample_count), architecture, is_regularized, learning_rate in itertools.product(
        sizes, ["dense", "conv", "batchnorm"], [False, True], [3e-4, 2e-3]
    ):
        keras.utils.set_random_seed(seed * 1000 + len(histories))
        x, y = data[name]
        order = np.random.permutation(len(x))[: sample_count + VALIDATION_SAMPLE_COUNT]
        model = build_model(architecture, is_regularized, int(y.max()) + 1)
        model.compile(
            keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", None, ["acc"]
        )
        history = model.fit(
            x[order],
            y[order],
            validation_split=VALIDATION_SAMPLE_COUNT / len(order),
            epochs=EPOCHS,
            verbose=0,
        )
        title = f"{name} {sample_count} {architecture} "
        title += f"regularized={is_regularized} learning_rate={learning_rate}"
        rounded = {key: np.round(values, 4).tolist() for key, values in history.history.items()}
        histories.append({"name": title, **rounded})
        Path(output_path).write_text(json.dumps(histories))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
