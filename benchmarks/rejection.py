"""Measure the out-of-distribution (OOD) flag and the confidence threshold on test images.

Usage: rejection.py RUNS DATASET... Each DATASET has the directories `train` and `test`. Its default
run is RUNS/<dataset name>, which is trained unless it is finished. With `--held-out-class`,
a second run without the first class is trained too.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
from timing import print_header, print_row

import keras_ensemblekit as ek

SAMPLE_COUNT = 100  # Of each other dataset, and of the blurred images.
BLUR_FRACTION = 0.02  # The Gaussian's standard deviation, relative to the longer side.
TARGET_ACCURACY = 0.95


def sample_paths(images):
    indices = np.random.default_rng(0).permutation(len(images))[:SAMPLE_COUNT]
    return [images.records[index].path for index in indices]


def get_run(images, directory):
    is_finished = (directory / "ensemble.keras").exists()
    return ek.Run(directory) if is_finished else ek.train(images, directory)


def format_flagged_fraction(model, images):
    return f"{ek.predict(model, images).details['is_ood'].mean():.1%}"


def write_blurred_copies(paths, directory):
    for index, path in enumerate(paths):
        image = cv2.imread(str(path))
        blurred = cv2.GaussianBlur(image, (0, 0), BLUR_FRACTION * max(image.shape[:2]))
        cv2.imwrite(f"{directory}/{index}.png", blurred)


def measure_held_out_class(dataset, test, runs_directory):
    train = ek.load_images(dataset / "train")
    held_out, *kept = train.class_names
    run = get_run(train.select(kept), runs_directory / f"{dataset.name}-held-out")
    return format_flagged_fraction(run, test.select([held_out]))


def main(runs_directory, datasets, held_out_class):
    tests = {dataset: ek.load_images(dataset / "test") for dataset in datasets}
    print_header(
        "Dataset",
        "Test images flagged",
        "Other datasets",
        "Blurred",
        "Held-out class",
        f"Confident at {TARGET_ACCURACY:.0%}: out of fold",
        "Test",
        "Their accuracy",
    )
    for dataset, test in tests.items():
        run = get_run(dataset / "train", runs_directory / dataset.name)
        ensemble = ek.build_ensemble([run], target_accuracy=TARGET_ACCURACY).ensemble
        [threshold] = ensemble.postprocessors
        predictions = ek.evaluate(ensemble, test).predictions
        is_confident = threshold.apply(predictions).details["is_accepted"]
        others = [path for key in tests if key != dataset for path in sample_paths(tests[key])]
        with tempfile.TemporaryDirectory() as directory:
            write_blurred_copies(sample_paths(test), directory)
            blurred = format_flagged_fraction(ensemble, directory)
        print_row(
            dataset.name,
            f"{predictions.details['is_ood'].mean():.1%}",
            format_flagged_fraction(ensemble, others),
            blurred,
            measure_held_out_class(dataset, test, runs_directory) if held_out_class else "",
            f"{threshold.accepted_fraction:.1%}",
            f"{is_confident.mean():.1%}",
            f"{predictions.is_correct[is_confident].mean():.3f}" if is_confident.any() else "",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs_directory", type=Path)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--held-out-class", action="store_true")
    main(**vars(parser.parse_args()))
