"""Time `KFoldTrainer` against plain Keras: training.py loop|epoch|workers|memory|large."""

import argparse
import os
import tempfile
import time
from functools import partial

import keras
import numpy as np
import psutil
import stock
from data import write_crops
from keras import layers
from real_data import FLOWERS_PATH, load_flowers
from timing import print_header, print_row, run_command, run_process

import keras_ensemblekit as ek
from keras_ensemblekit.models import embeddings
from keras_ensemblekit.utils.threads import get_usable_cores

TRAIN_PATH = FLOWERS_PATH / "train"


def measure_seconds(function):
    """Return the wall-clock time and this process's CPU time."""
    start = np.array([time.perf_counter(), time.process_time()])
    function()
    return np.array([time.perf_counter(), time.process_time()]) - start


def benchmark_loop(options):
    """Train the same network on the same arrays, with the same transforms."""
    pixels, labels = load_flowers(options.size, limit=options.limit)
    floats = pixels.astype("float32")

    def fit_trainer(n_jobs):
        model_fn = partial(stock.build_cnn, options.size, False)
        ek.KFoldTrainer(model_fn, stock.FOLD_COUNT, n_jobs=n_jobs).fit(
            pixels,
            labels,
            epochs=options.epochs,
            augmentation=ek.Augmentation(
                flip="horizontal", rotation=0.08, zoom=0.15, translation=0.1
            ),
            verbose=0,
        )

    stock.build_cnn(options.size, False).fit(floats[:64], labels[:64], verbose=0)  # Warm-up.
    fit_stock = partial(stock.cross_validate, floats, labels, options.epochs)
    candidates = {"KFoldTrainer": partial(fit_trainer, 1), "Stock loop": fit_stock}
    if options.limit is None:
        candidates["KFoldTrainer, n_jobs=2"] = partial(fit_trainer, 2)
        candidates["Stock loop without augmentation"] = partial(fit_stock, is_augmented=False)
    print_header(keras.config.backend(), "Seconds", "CPU seconds of this process")
    for name, function in candidates.items():
        print_row(name, *(f"{seconds:.1f}" for seconds in measure_seconds(function)))


def benchmark_epoch(options):
    """Find the fixed cost of an epoch, as the intercept of its time over its number of batches."""

    def model_fn():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    def measure_epoch_seconds(batch_count):
        x = np.random.default_rng(0).normal(size=(16 * batch_count, 4)).astype("float32")
        fit = partial(
            ek.KFoldTrainer(model_fn, 2).fit, x, np.arange(len(x)) % 2, batch_size=8, verbose=0
        )
        short, long = (measure_seconds(partial(fit, epochs=epochs)) for epochs in (5, 205))
        return (long - short) / (2 * 200)

    ek.KFoldTrainer(model_fn, 2).fit(np.eye(4), np.arange(4) % 2, verbose=0)  # Warm-up.
    one_batch, three_batches = measure_epoch_seconds(1), measure_epoch_seconds(3)
    fixed = one_batch - (three_batches - one_batch) / 2
    print_header(keras.config.backend(), "Milliseconds", "CPU milliseconds")
    for name, seconds in {"Epoch of one batch, validated": one_batch, "Fixed cost": fixed}.items():
        print_row(name, *(f"{1000 * value:.1f}" for value in seconds))


def benchmark_workers(options):
    cores = get_usable_cores()
    print_header("Processes", "Cores", "Seconds")
    for job_count, core_count in [(1, 1), (1, 2), (2, 2)]:
        os.sched_setaffinity(0, cores[:core_count])
        flags = ["--model", "cnn", "--folds", 4, "--epochs", options.epochs, "--jobs", job_count]
        with tempfile.TemporaryDirectory() as directory:
            result = run_command("train", TRAIN_PATH, "--output", directory, *flags)
        print_row(job_count, core_count, f"{result.seconds:.0f}")


def benchmark_memory(options):
    """Show whether memory grows with the number of folds."""
    megabytes = []

    def record_memory(logs):
        megabytes.append(psutil.Process().memory_info().rss / 1e6)

    def build_for_each_fold(num_classes, input_shape, total_steps, fold):
        return ek.Classifier()(num_classes, input_shape, total_steps)

    print_header("Model", "MB after fold 2", "MB after fold 15")
    model_fns = {"Compiled once": ek.Classifier(), "Compiled for each fold": build_for_each_fold}
    for name, model_fn in model_fns.items():
        ek.KFoldTrainer(model_fn, 15).fit(
            TRAIN_PATH,
            image_size=64,
            callbacks=lambda fold: [keras.callbacks.LambdaCallback(on_train_end=record_memory)],
            verbose=0,
        )
        print_row(name, f"{megabytes[-14]:.0f}", f"{megabytes[-1]:.0f}")


def benchmark_large(options):
    """Measure the peak memory of the default job on 80,000 images."""
    with tempfile.TemporaryDirectory() as directory:
        write_crops(f"{directory}/data", 80_000, classes=10)
        result = run_process(__file__, "large_job", "--directory", directory)
    print(f"{result.megabytes:.0f} MB")


def run_large_job(options):
    """Train with a proxy backbone, which is fast and has embeddings as wide as DINOv2's."""

    def build_proxy_backbone(name, image_size, **unused):
        body = [layers.Resizing(7, 7), layers.Flatten(), layers.Dense(4608, "relu")]
        return keras.Sequential([keras.Input((*image_size, 3)), *body])

    embeddings.build_frozen_backbone = build_proxy_backbone
    ek.train(f"{options.directory}/data", f"{options.directory}/run", epochs=1)


if __name__ == "__main__":
    benchmarks = {
        "loop": benchmark_loop,
        "epoch": benchmark_epoch,
        "workers": benchmark_workers,
        "memory": benchmark_memory,
        "large": benchmark_large,
        "large_job": run_large_job,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--size", type=int, default=64, help="image size, for loop")
    parser.add_argument("--limit", type=int, help="number of images, for a shorter loop")
    parser.add_argument("--directory", help="for large_job, which large starts")
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)
