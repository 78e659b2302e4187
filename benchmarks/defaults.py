"""Test accuracy of the `cnn` with its default settings: defaults.py [--both-flips] DATASET...

With --both-flips, it also trains with the opposite flip setting.
"""

import argparse
import time

import cv2
import numpy as np
from real_data import load_fashion_mnist, load_flowers
from sklearn.datasets import load_digits
from timing import print_header, print_row

import keras_ensemblekit as ek
from keras_ensemblekit.data import flip_invariance
from keras_ensemblekit.data.duplicates.fingerprints import compute_array_fingerprints
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.tasks import Multiclass
from keras_ensemblekit.utils.process import import_keras

FOLD_COUNT = 5
IMAGE_SIZE = 80


def enlarge_images(images, labels):
    return np.stack(
        [cv2.resize(image.repeat(3, axis=2), (IMAGE_SIZE, IMAGE_SIZE)) for image in images]
    ), labels


def load_flower_splits():
    return load_flowers(IMAGE_SIZE), load_flowers(IMAGE_SIZE, "test")


def load_fashion_splits():
    (x, y), (test_x, test_y) = load_fashion_mnist(), load_fashion_mnist("t10k")
    return enlarge_images(x[:3000], y[:3000]), enlarge_images(test_x[:2000], test_y[:2000])


def load_digit_splits():
    digits = load_digits()
    x, y = enlarge_images((digits.images[..., None] * 255 / 16).astype("uint8"), digits.target)
    return (x[::2], y[::2]), (x[1::2], y[1::2])


def is_flip_invariant(x, y):
    task = Multiclass.from_class_count(y.max() + 1)
    return flip_invariance.is_flip_invariant(
        Examples(LazyArray(x), y, np.arange(len(y)), task, compute_array_fingerprints(x))
    )


def measure_accuracy(training, test, flips):
    """Return the out-of-fold accuracy, the test accuracy and the CPU seconds per fold."""
    (x, y), (test_x, test_y) = training, test
    classifier = ek.Classifier()
    defaults = classifier.get_training_defaults(len(x) - len(x) // FOLD_COUNT)
    augmentation = ek.Augmentation(flip="horizontal" if flips else None, **defaults["augmentation"])
    start = time.process_time()
    run = ek.KFoldTrainer(classifier, FOLD_COUNT).fit(
        x,
        y,
        augmentation=augmentation,
        epochs=defaults["epochs"],
        batch_size=defaults["batch_size"],
    )
    seconds = (time.process_time() - start) / FOLD_COUNT
    ensemble = ek.WeightedEnsemble([run])
    predicted = ensemble.predict(test_x.astype("float32"), verbose=0).argmax(axis=1)
    out_of_fold = np.mean(run.oof_predictions.argmax(axis=1) == y)
    return f"{out_of_fold:.3f}", f"{np.mean(predicted == test_y):.3f}", f"{seconds:.0f}"


if __name__ == "__main__":
    datasets = {
        "flowers": load_flower_splits,
        "fashion": load_fashion_splits,
        "digits": load_digit_splits,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=datasets)
    parser.add_argument("--both-flips", action="store_true")
    arguments = parser.parse_args()
    import_keras()
    print_header("Data", "Flips", "Out of fold", "Test, mean of the folds", "CPU seconds per fold")
    for name in arguments.names:
        training, test = datasets[name]()
        is_invariant = is_flip_invariant(*training)
        for flips in [is_invariant, not is_invariant] if arguments.both_flips else [is_invariant]:
            print_row(name, flips, *measure_accuracy(training, test, flips))
