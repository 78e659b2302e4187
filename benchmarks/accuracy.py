"""Whole jobs, from class directories to a test accuracy: accuracy.py CONTENDER...

A contender is one of:
  release          the default command of the checkout at $RELEASE
  timm             the fine-tune in timm_job.py
  again            `auto` with --force, after ten labels were changed; list it after `auto`
  anything else    a value of --model, with further options: "best --time-limit 300"

Each job is a new process. Its time includes predicting the test split.
"""

import argparse
import os
import re
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
from real_data import DATA_PATH, FLOWERS_PATH, load_fashion_mnist
from sklearn.datasets import load_digits
from timing import print_header, print_row, run_command, run_process

BENCHMARKS_PATH = Path(__file__).parent.resolve()
SUITE = ["magnetic_tile", "deepweeds", "trashnet", "blood_cells", "omniglot"]
SUMMARY_ACCURACY = re.compile(r"accuracy (\d\.\d+)")


def write_class_directories(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / f"{label}/{index}.png"), image)
    return directory


def copy_training_split(source, directory, images_per_class=None):
    for class_directory in sorted((source / "train").glob("*/")):
        destination = directory / "train" / class_directory.name
        destination.mkdir(parents=True)
        for path in sorted(class_directory.iterdir())[:images_per_class]:
            shutil.copyfile(path, destination / path.name)
    return directory / "train", source / "test"


def write_fashion_mnist(directory):
    return [
        write_class_directories(
            directory / split, *(array[:count] for array in load_fashion_mnist(split))
        )
        for split, count in {"train": 3000, "t10k": 2000}.items()
    ]


def write_digits(directory):
    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype("uint8")
    return [
        write_class_directories(directory / split, images[indices], digits.target[indices])
        for split, indices in {"train": slice(1200), "test": slice(1200, None)}.items()
    ]


def prepare_dataset(name, directory):
    """Return the paths of a writable training split, and of the test split."""
    match name:
        case "flowers":
            return copy_training_split(FLOWERS_PATH, directory)
        case "ten_flowers":
            return copy_training_split(FLOWERS_PATH, directory, images_per_class=10)
        case "fashion_mnist":
            return write_fashion_mnist(directory)
        case "digits":
            return write_digits(directory)
        case _:
            return copy_training_split(DATA_PATH / "suite" / name, directory)


def change_ten_labels(train_path):
    source, destination, *_ = sorted(train_path.glob("*/"))
    for path in sorted(source.iterdir())[:10]:
        path.rename(destination / path.name)


def run_train_command(train_path, test_path, run_path, *options):
    result = run_command("train", train_path, "--test", test_path, "--output", run_path, *options)
    run_path.with_suffix(".txt").write_text(result.output)
    out_of_fold_accuracy, test_accuracy = SUMMARY_ACCURACY.findall(result.output)[:2]
    return result, out_of_fold_accuracy, float(test_accuracy)


def run_contender(name, train_path, test_path, directory):
    """Return the process's result, the out-of-fold accuracy as text, and the test accuracy."""
    match name:
        case "timm":
            result = run_process(BENCHMARKS_PATH / "timm_job.py", train_path, test_path)
            return result, "", result.json["accuracy"]
        case "release":
            with chdir(os.environ["RELEASE"]):  # `python -m` imports from the working directory.
                return run_train_command(train_path, test_path, directory / name)
        case "again":
            change_ten_labels(train_path)
            return run_train_command(train_path, test_path, directory / "auto", "--force")
        case _:
            run_path = directory / re.sub(r"\W+", "_", name)
            return run_train_command(train_path, test_path, run_path, "--model", *name.split())


def main():
    default_datasets = ["flowers", *SUITE]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    parser.add_argument(
        "--datasets",
        nargs="+",
        choices=[*default_datasets, "ten_flowers", "fashion_mnist", "digits"],
        default=default_datasets,
    )
    parser.add_argument("--keep", type=Path, help="a new directory for the data and the runs")
    options = parser.parse_args()
    print_header("Dataset", "Contender", "Seconds", "Out-of-fold accuracy", "Test accuracy", "MB")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for dataset in options.datasets:
            directory = (options.keep or Path(temporary_directory)).resolve() / dataset
            train_path, test_path = prepare_dataset(dataset, directory)
            for name in options.contenders:
                result, out_of_fold, test = run_contender(name, train_path, test_path, directory)
                seconds, megabytes = f"{result.seconds:.0f}", f"{result.megabytes:.0f}"
                print_row(dataset, name, seconds, out_of_fold, f"{test:.4f}", megabytes)


if __name__ == "__main__":
    main()
