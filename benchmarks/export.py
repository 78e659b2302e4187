"""Compare a run on the flowers as a Keras file and as int8 exports: size, accuracy and latency.

Usage: export.py RUN DIRECTORY [accuracy] [speed] [command]. RUN is the output of `ensemblekit train
flowers/train`. The exports are written to DIRECTORY, unless they already exist.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from real_data import FLOWERS_PATH
from timing import measure_median_seconds, print_header, print_row, run_command

import keras_ensemblekit as ek
from keras_ensemblekit.export.runtime import load_runtime
from keras_ensemblekit.saving.metadata import select_largest_input

EXPORT_NAMES = ["int8.onnx", "int8.tflite"]


def compare_accuracy(run, paths, images):
    expected = ek.evaluate(run, images)
    print_header("File", "Test accuracy", "Labels changed", "Flagged as OOD")
    for path in [run, *paths]:
        evaluation = expected if path == run else ek.evaluate(path, images)
        print_row(
            path.name,
            f"{evaluation.accuracy.value:.4f}",
            np.sum(evaluation.predicted != expected.predicted),
            f"{evaluation.predictions.details['is_ood'].mean():.1%}",
        )


def compare_latency(run, paths, images):
    """Keras is also timed at its best: as one compiled call, with and without XLA."""
    model = ek.build_ensemble([run])
    image_input = select_largest_input(model.ensemble_metadata.image_inputs)
    batch = images[:1].pixels(*image_input)[:].astype("float32")
    functions = {
        "Keras, predict": partial(model.predict, verbose=0),
        "Keras, compiled": tf.function(model, jit_compile=False),
        "Keras, XLA": tf.function(model, jit_compile=True),
    }
    for path in paths:
        functions[f"{path.name}, {path.stat().st_size / 1e6:.1f} MB"] = load_runtime(path).run
    # Long rounds, since each runtime's threads spin for a while after its last call.
    calls = {name: partial(function, batch) for name, function in functions.items()}
    seconds = measure_median_seconds(calls, 7, 0.6)
    best_keras_seconds = min(seconds["Keras, compiled"], seconds["Keras, XLA"])
    print_header("One image", "ms", "Speedup over Keras's best")
    for name, duration in seconds.items():
        print_row(name, f"{duration * 1000:.1f}", f"{best_keras_seconds / duration:.1f}")


def compare_commands(run, paths, images):
    options = [images.records[0].path, "--output", paths[0].with_name("one.csv"), "--force"]
    print_header("`predict` of one image", "Seconds")
    for path in [run, *paths]:
        seconds = [run_command("predict", path, *options).seconds for _ in range(3)]
        print_row(path.name, f"{np.median(seconds):.2f}")


COMPARISONS = {"speed": compare_latency, "accuracy": compare_accuracy, "command": compare_commands}


def main(run, directory, names):
    paths = [directory / name for name in EXPORT_NAMES]
    for path in paths:
        if not path.exists():
            print(ek.build_ensemble([run], output=path, int8=True).exported)
    for name in names:
        COMPARISONS[name](run, paths, ek.load_images(FLOWERS_PATH / "test"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or COMPARISONS)
