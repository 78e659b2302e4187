"""`ensemblekit demo`: the whole job on scikit-learn's digits."""

from pathlib import Path

import cv2
import keras
from keras import layers
from sklearn.datasets import load_digits

from keras_ensemblekit.augment.layers.augmentation import Augmentation
from keras_ensemblekit.data.loading import load_images
from keras_ensemblekit.schedules import WarmupDecay
from keras_ensemblekit.training.pipeline import TrainedRun, train

_IMAGE_SIZE = 8
_MAX_INTENSITY = 16  # In scikit-learn's digits.


def run_demo(output_directory: Path) -> TrainedRun:
    """Write the digits as class directories into `output_directory`, and train two models there."""
    digits = load_images(_write_digits(output_directory / "digits"))
    return train(
        digits,
        output_directory,
        model=["cnn", build_mlp],
        test_fraction=0.25,
        num_folds=3,
        image_size=_IMAGE_SIZE,
        epochs=12,
        batch_size=32,
        augmentation=Augmentation(translation=0.05, rotation=0.02, fill_mode="constant"),
        overwrite=True,
    )


def build_mlp(num_classes: int, total_steps: int) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((_IMAGE_SIZE, _IMAGE_SIZE, 1)),
            layers.Rescaling(1 / 128, -1),
            layers.Flatten(),
            layers.Dense(256, "relu"),
            layers.Dense(num_classes, "softmax"),
        ]
    )
    optimizer = keras.optimizers.Adam(WarmupDecay(0.02, total_steps))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def _write_digits(directory: Path) -> Path:
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = (image * 255 / _MAX_INTENSITY).round().astype("uint8")
        (directory / f"{label}/{index:04}.png").write_bytes(
            cv2.imencode(".png", pixels)[1].tobytes()
        )
    return directory
