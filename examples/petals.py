"""Kaggle's "Petals to the Metal": DenseNet201 and EfficientNetB7, fine-tuned from TFRecords.

petals.py SHARDS, where SHARDS holds train/, val/ and test/, as tfrecords-jpeg-331x331 does.
"""

import argparse
from pathlib import Path

import keras

import keras_ensemblekit as ek

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shards", type=Path)
parser.add_argument("--extra-data", nargs="+", help="other datasets' shards")
parser.add_argument("--image-size", type=int, default=331)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
options = parser.parse_args()


def make_model_fn(name, replica_count):
    def model_fn(num_classes, total_steps):
        backbone = ek.load_backbone(name, options.image_size, pretrained=options.pretrained)
        model = keras.Sequential([backbone, keras.layers.Dense(num_classes, "softmax")])
        schedule = ek.WarmupDecay.from_epochs(
            5e-5 * replica_count,
            epochs=options.epochs,
            steps_per_epoch=total_steps // options.epochs,
            warmup_epochs=options.epochs / 4,
            decay="exponential",
            decay_rate=0.8,
            initial_learning_rate=1e-5,
            end_learning_rate=1e-5,
        )
        model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy")
        return model

    return model_fn


images = ek.load_images(options.shards / "train", options.shards / "val")
extra = options.extra_data and ek.load_images(*options.extra_data)
with ek.strategy_scope() as devices:
    runs = [
        ek.KFoldTrainer(
            make_model_fn(name, devices.num_replicas), options.folds, directory=f"runs/{name}"
        ).fit(
            images,
            extra_data=extra,
            augmentation="strong",
            epochs=options.epochs,
            batch_size=16 * devices.num_replicas,
        )
        for name in ("DenseNet201", "EfficientNetB7")
    ]
    ensemble = ek.build_ensemble(runs, metric="macro_f1", output="ensemble.keras")
    print(ensemble.leaderboard)
    ek.predict(ensemble, options.shards / "test").to_csv("submission.csv")
