"""The effect of each transform on the small network in a long run, on one fold of the flowers."""

import argparse

import numpy as np
from real_data import load_flowers
from sklearn.metrics import log_loss
from timing import print_header, print_row

import keras_ensemblekit as ek

BATCH_SIZE = 64
FOLD_COUNT = 4
BASE_ARGUMENTS = {"flip": "horizontal", "translation": 0.08, "zoom": 0.15}
SETTINGS = {
    "base": {},
    "trivial": {"trivial": True},
    "mixing": {"mixup": 0.25, "cutmix": 0.25},
    "erasing": {"erasing": 0.5},
}


def score_setting(setting, images, labels, options):
    """Return the validation accuracy and log loss."""
    fold = options.seed % FOLD_COUNT
    fold_indices = np.arange(len(labels)) % FOLD_COUNT
    run = ek.KFoldTrainer(ek.Classifier("cnn"), FOLD_COUNT, seed=options.seed).fit(
        images,
        labels,
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        augmentation=ek.Augmentation(**BASE_ARGUMENTS, **SETTINGS[setting]),
        cv=fold_indices,
        folds=[fold],
        verbose=0,
    )
    predictions, targets = run.models[0].get_predictions(fold).values, labels[fold_indices == fold]
    return np.mean(predictions.argmax(axis=1) == targets), log_loss(targets, predictions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="settings to run")
    add("--size", type=int, default=48, help="image size")
    add("--epochs", type=int, default=50, help="epochs")
    add("--seed", type=int, default=0, help="random seed, which also selects the fold")
    options = parser.parse_args()
    images, labels = load_flowers(options.size)
    print_header("Setting", "Accuracy", "Log loss")
    for setting in options.settings:
        print_row(
            setting, *(f"{score:.3f}" for score in score_setting(setting, images, labels, options))
        )


if __name__ == "__main__":
    main()
