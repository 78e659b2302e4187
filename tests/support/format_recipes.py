"""The calls that wrote the runs in `tests/fixtures`. A model function's name is stored there."""

from pathlib import Path

import keras
from keras import layers

import keras_ensemblekit as ek
from tests.support.images import make_images, write_class_directories
from tests.support.models import tiny_model

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
FORMAT_2 = Path(__file__).parents[1] / "fixtures" / "format_2"
FORMAT_3 = Path(__file__).parents[1] / "fixtures" / "format_3"


def write_photos():
    return write_class_directories("photos", *make_images(18, size=40, seed=7))


def model_with_our_layers(num_classes, input_shape, total_steps):
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            ek.Augmentation(rotation=0.05, erasing=0.2),
            ek.RandomErasing(0.3),
            layers.Rescaling(1 / 64, -2),
            layers.GlobalAveragePooling2D(),
            layers.Dense(num_classes, "softmax"),
        ]
    )
    optimizer = keras.optimizers.Adam(ek.WarmupDecay(0.2, total_steps))
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def fit_augmented(directory, model_fn=model_with_our_layers, **changes):
    options = {"epochs": 4, "batch_size": 4, "image_size": 8, "augmentation": "light", **changes}
    trainer = ek.KFoldTrainer(model_fn, 2, directory=directory)
    return trainer.fit("photos", callbacks=[keras.callbacks.EarlyStopping(patience=9)], **options)


def fit_frozen(directory):
    convolution = layers.Conv2D(6, 3, kernel_initializer=keras.initializers.GlorotUniform(0))
    body = [layers.Rescaling(1 / 255), convolution, layers.GlobalAveragePooling2D()]
    backbone = keras.Sequential([keras.Input((8, 8, 3)), *body])
    trainer = ek.KFoldTrainer(ek.Classifier(), 2, directory=directory)
    return trainer.fit("photos", backbone=backbone, epochs=6, batch_size=4)


def fit_built_in(directory, **options):
    trainer = ek.KFoldTrainer(ek.Classifier(), 2, directory=directory)
    return trainer.fit("photos", image_size=8, **options)


def train_two_models(directory):
    """Since format 2: an ordinal task, with fitted cut points."""
    options = {"num_folds": 2, "image_size": 8, "epochs": 2, "batch_size": 4}
    images = ek.load_images("photos", task="ordinal", class_names=["blue", "green", "red"])
    return ek.train(images, directory, model=[tiny_model, model_with_our_layers], **options)


def fit_monitored(directory):
    """Format 2 only. Fold 1 was interrupted after epoch 4, which is after its best epoch."""
    labels = [0, 1, 2, 1, 1, 0, 2, 0, 2] * 2  # Partly wrong, so that the validation loss rises.
    paths = sorted(map(str, Path("photos").rglob("*.png")))
    monitor = ek.OverfitMonitor(patience=2, restore_best_weights=True)
    trainer = ek.KFoldTrainer(tiny_model, 2, directory=directory)
    return trainer.fit(paths, labels, epochs=6, batch_size=4, image_size=8, callbacks=[monitor])


def train_multilabel(directory):
    """Format 2 only: a multilabel task, whose thresholds are fitted to macro F1."""
    images, classes = make_images(240, size=24, seed=8)
    write_class_directories("tagged", images, classes)
    paths = sorted(Path("tagged").rglob("*.png"))
    rows = [
        f"{path},{int(path.parent.name == 'red')},{int(index % 4 == 0)}"
        for index, path in enumerate(paths)
    ]
    Path("tags.csv").write_text("\n".join(["image,red,marked", *rows]))

    def make_model(num_classes, input_shape):
        body = [layers.Rescaling(1 / 64, -2), layers.GlobalAveragePooling2D()]
        model = keras.Sequential(
            [keras.Input(input_shape), *body, layers.Dense(num_classes, "sigmoid")]
        )
        model.compile(keras.optimizers.Adam(0.1), "binary_crossentropy")
        return model

    options = {"num_folds": 2, "image_size": 8, "epochs": 3, "augmentation": "none"}
    images = ek.load_images("tags.csv", label_column=["red", "marked"])
    return ek.train(images, directory, model=make_model, metric="macro_f1", **options)
