"""The cost of each augmentation recipe: in `fit`, in `dataset.map` and in `KFoldTrainer`.

The model is minimal, so that augmentation is the largest possible fraction of the time.
"""

import argparse
import itertools
import statistics
import time

import augmentation_peers as peers
import keras
import numpy as np
import tensorflow as tf
from real_data import load_flowers
from timing import measure_median_seconds, print_header, print_row

import keras_ensemblekit as ek
from keras_ensemblekit.utils.process import import_keras

BATCH_SIZE = 32
BATCH_COUNT = 4


def create_model(input_shape, first_layers=()):
    body = [keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")]
    model = keras.Sequential([keras.Input(input_shape), *first_layers, *body])
    model.compile(keras.optimizers.SGD(1e-9), "binary_crossentropy")
    return model


def time_fit(layer, images, labels):
    """Return the seconds for each image. `layer` is `None` for a pipeline without augmentation."""
    if layer is not None and layer.augmentation_config.mixes_images:
        return None
    model = create_model(images.shape[1:], [] if layer is None else [layer])
    batch = keras.ops.convert_to_tensor(images[:BATCH_SIZE], "float32")
    step = {"step": lambda: model.train_on_batch(batch, labels[:BATCH_SIZE])}
    return measure_median_seconds(step, 3, 0.04)["step"] / BATCH_SIZE


def time_dataset_map(layer, images, labels):
    batches = tf.data.Dataset.from_tensors((images[:BATCH_SIZE], labels[:BATCH_SIZE])).repeat(
        4 * BATCH_COUNT
    )
    batches = batches.map(layer or (lambda x, y: (tf.cast(x, "float32"), y)))
    epoch = {"pass": lambda: sum(1 for _ in batches)}
    return measure_median_seconds(epoch, 3, 0)["pass"] / (4 * BATCH_COUNT * BATCH_SIZE)


def time_trainer(layer, images, labels):
    starts, seconds = [], []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: starts.append(time.perf_counter()),
        on_train_batch_end=lambda step, logs: seconds.append(time.perf_counter() - starts[-1]),
    )
    ek.KFoldTrainer(create_model, 2).fit(
        images,
        labels,
        epochs=4,
        batch_size=BATCH_SIZE,
        augmentation=layer,
        callbacks=lambda fold: [timer],
        cv=np.arange(len(images)) // 2 % 2,
        folds=[0],
        verbose=0,
    )
    last_steps = seconds[BATCH_COUNT - 1 :: BATCH_COUNT]
    return statistics.median(last_steps[1:]) / (BATCH_COUNT * BATCH_SIZE)


def time_transform(layer, images, labels):
    if layer is None:
        return None
    call = {"call": lambda: layer.transform(images[:BATCH_SIZE], labels[:BATCH_SIZE])}
    return measure_median_seconds(call, 3, 0.02)["call"] / BATCH_SIZE


PIPELINES = {
    "transform": time_transform,
    "fit": time_fit,
    "map": time_dataset_map,
    "trainer": time_trainer,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["none", *peers.RECIPES], help="recipes")
    parser.add_argument("--sizes", nargs="+", type=int, default=[32, 224, 512], help="image sizes")
    parser.add_argument(
        "--pipelines", nargs="+", choices=PIPELINES, default=list(PIPELINES), help="pipelines"
    )
    options = parser.parse_args()
    import_keras()  # It makes malloc keep freed memory, as in the commands.
    print_header("µs an image", "px", *options.pipelines)
    for size, recipe in itertools.product(options.sizes, options.recipes):
        images, classes = load_flowers(size, limit=2 * BATCH_COUNT * BATCH_SIZE)
        labels = (classes[:, None] % 2).astype("float32")
        layer = None if recipe == "none" else peers.create_layer(recipe)
        costs = [PIPELINES[pipeline](layer, images, labels) for pipeline in options.pipelines]
        print_row(recipe, size, *("" if cost is None else f"{cost * 1e6:.0f}" for cost in costs))


if __name__ == "__main__":
    main()
