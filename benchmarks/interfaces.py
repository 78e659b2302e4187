"""Time each command and public function on 270 and on 27,000 images.

The backend is $KERAS_BACKEND. The models are `cnn` for one epoch, so that what is measured is the
work around them. `--default` times the default `train` instead.
"""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from real_data import FLOWERS_PATH
from timing import print_header, print_row, run_command, run_process, time_call

import keras_ensemblekit as ek

SCRIPT = Path(__file__).resolve()
COMMANDS = [
    "--help",
    "preview data",
    "train data --output run --model cnn --folds 2 --epochs 1",
    "build --members run",
    "build --members run --data data --allow-seen-data --output fitted.keras",
    "predict ensemble.keras data",
    "evaluate ensemble.keras data --report scores.html",
]
EXPORTS = ["build --members run --output model.onnx", "build --members run --output model.tflite"]
INVALID_COMMANDS = [
    "train absent --output other",
    "train data --output other --metric rmse",
    "train data --output other --model resnet",
    "train data --output run --folds 3",
    "build --members absent.keras --output other.keras",
    "build --members run",
    "predict ensemble.keras absent --output other.csv",
    "predict absent.keras data --output other.csv",
    "evaluate ensemble.keras absent",
]


def write_crops(directory, count):
    """Write random 128 px crops of the flower photos, each into its photo's class."""
    rng, paths = np.random.default_rng(0), sorted(FLOWERS_PATH.glob("train/*/*.jpg"))
    for index, path_index in enumerate(rng.integers(len(paths), size=count)):
        photo = cv2.imread(str(paths[path_index]))
        size = int(rng.uniform(0.5, 1) * min(photo.shape[:2]))
        top, left = (rng.integers(length - size + 1) for length in photo.shape[:2])
        crop = cv2.resize(photo[top : top + size, left : left + size], (128, 128))
        path = directory / paths[path_index].parent.name / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), crop)


def build_linear_model(num_classes, input_shape, total_steps):
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.GlobalAveragePooling2D(),
            layers.Dense(num_classes, "softmax"),
        ]
    )
    optimizer = keras.optimizers.Adam(ek.WarmupDecay(0.05, total_steps))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def create_timed_functions():
    """Return the functions to time, on the data and the run that the commands wrote."""
    images, run = ek.load_images("data"), ek.Run("run")
    x, y = images.pixels(64)[:], images.labels
    ensemble = ek.WeightedEnsemble(run.model_paths)
    trainer = ek.KFoldTrainer(build_linear_model, 2, directory="linear")
    members = [run.oof_predictions, np.roll(run.oof_predictions, 1, 0)]
    strong = ek.Augmentation.from_preset("strong")
    return {
        "load_images, decoded": lambda: ek.load_images("data").pixels(64),
        "ImageSet.split": lambda: images.split(0.2),
        "Augmentation.transform, strong": lambda: strong.transform(x),
        "RandomErasing.transform": lambda: ek.RandomErasing().transform(x),
        "strategy_scope": lambda: ek.strategy_scope().__enter__(),
        "KFoldTrainer.fit, linear, with WarmupDecay and OverfitMonitor": lambda: trainer.fit(
            x, y, epochs=2, callbacks=[ek.OverfitMonitor()], verbose=0
        ),
        "Run.scores": lambda: ek.Run("run").scores,
        "Predictions.suspects": lambda: ek.Run("run").predictions.suspects(),
        "Predictions.to_csv": lambda: run.predictions.to_csv("out_of_fold.csv"),
        "Evaluation.as_dict": lambda: ek.Evaluation(run.predictions).as_dict(),
        "optimize_weights": lambda: ek.optimize_weights(y, members),
        "optimize_weights, macro F1": lambda: ek.optimize_weights(y, members, metric="macro_f1"),
        "build_ensemble": lambda: ek.build_ensemble([run], output="python.keras"),
        "predict": lambda: ek.predict(run, x),
        "evaluate": lambda: ek.evaluate(run, x, y),
        "WeightedEnsemble.optimize_weights": lambda: ensemble.optimize_weights(x, y),
        "WeightedEnsemble.fit": lambda: ensemble.fit(x, y, verbose=0),
        "load_backbone, DINOv2": lambda: ek.load_backbone("dinov2-small", 140),
    }


def format_result(result):
    return f"{result.seconds:.1f} s, {result.megabytes:.0f} MB"


def measure_all_interfaces(backend):
    """Yield each interface's name and its formatted result."""
    for line in COMMANDS + (EXPORTS if backend == "tensorflow" else []):
        yield line, format_result(run_command(*line.split()))
    for line in INVALID_COMMANDS:
        yield f"Rejecting {line}", format_result(run_command(*line.split(), exit_code=1))
    result = run_process(SCRIPT, "--functions")
    for name, seconds in json.loads(Path("functions.json").read_text()).items():
        yield name, f"{seconds:.2f} s"
    yield "All functions, in one process", format_result(result)


def measure_default_training(backend):
    yield "train data --output run", format_result(run_command("train", "data", "--output", "run"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[270, 27_000])
    parser.add_argument("--default", action="store_true")
    parser.add_argument("--functions", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.functions:
        seconds = {
            name: time_call(function)[0] for name, function in create_timed_functions().items()
        }
        Path("functions.json").write_text(json.dumps(seconds))
        raise SystemExit
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    measure = measure_default_training if options.default else measure_all_interfaces
    results = defaultdict(list)
    for count in options.counts:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            write_crops(Path("data"), count)
            for name, cell in measure(backend):
                results[name].append(cell)
    print_header(backend, *(f"{count} images" for count in options.counts))
    for name, cells in results.items():
        print_row(name, *cells)
