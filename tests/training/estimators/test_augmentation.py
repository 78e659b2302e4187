"""`augmentation=`: any layer or function, and mixing within a fold."""

import os
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.cli import main
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.tasks import Multiclass
from keras_ensemblekit.training.estimators.augmentation import resolve_augmenter
from keras_ensemblekit.training.estimators.batching import BatchLoader
from tests.support.images import make_images
from tests.support.models import tiny_model
from tests.support.processes import run_python

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
X, Y = make_images(24, 8)
ONE_HOT = np.eye(3, dtype="float32")[Y]


def make_loader(augmentation, x=X, targets=Y, weights=None):
    indices = np.arange(len(x))
    task = Multiclass.from_class_count(3)
    examples = Examples(
        inputs=LazyArray(x), targets=indices, ids=indices, task=task, sample_weight=weights
    )
    return BatchLoader(examples, targets, resolve_augmenter(augmentation, examples))


def get_batch(loader, seed=0):
    return loader.get_training_batch(np.arange(len(loader)), np.random.default_rng(seed))


def fit(augmentation, x=X, y=Y, model=tiny_model, directory=None, **options):
    options = {"epochs": 1, "batch_size": 12, "verbose": 0, **options}
    trainer = ek.KFoldTrainer(model, 2, directory=directory)
    return trainer.fit(x, y, augmentation=augmentation, **options)


class Darken(keras.Layer):
    def __init__(self, max_shift=30, **kwargs):
        super().__init__(**kwargs)
        self.max_shift = max_shift
        self.seeds = keras.random.SeedGenerator()

    def call(self, images, training=False):
        return images - self.max_shift * keras.random.uniform((), seed=self.seeds) * training


def make_albumentations():
    library = pytest.importorskip("albumentations")
    return library.Compose([library.HorizontalFlip(), library.RandomBrightnessContrast()])


@pytest.mark.parametrize(
    "make_augmentation",
    [
        lambda: layers.RandomFlip(),
        lambda: layers.Pipeline([ek.RandomErasing(), layers.RandomBrightness(0.1)]),
        lambda: keras.Sequential([layers.RandomTranslation(0.2, 0.2), Darken(20)]),
        lambda: lambda images, rng: images + rng.normal(size=images.shape),
        make_albumentations,
    ],
    ids=["layer", "pipeline", "sequential", "function", "albumentations"],
)
def test_batch_depends_only_on_its_generator_in_any_process(make_augmentation):
    import cloudpickle

    first = make_loader(make_augmentation())
    images, labels = get_batch(first)
    assert images.dtype == "float32" and not np.array_equal(images, X)
    assert not np.array_equal(get_batch(first, seed=1)[0], images)
    np.testing.assert_array_equal(labels, Y)
    for same in (first, make_loader(make_augmentation()), pickle.loads(cloudpickle.dumps(first))):
        np.testing.assert_array_equal(get_batch(same)[0], images)


def test_default_value_range_follows_the_pixels():
    unit_images = X.astype("float32") / 255
    erased, _ = get_batch(make_loader(ek.RandomErasing(1.0, fill_value="noise"), unit_images))
    assert not np.array_equal(erased, unit_images) and erased.max() <= 1
    with pytest.raises(ek.InputError, match="value_range"):
        make_loader(ek.RandomErasing(value_range=(0, 1)))


def test_albumentations_gets_floats_in_its_own_range():
    inversion = pytest.importorskip("albumentations").InvertImg(p=1)
    np.testing.assert_allclose(get_batch(make_loader(inversion, X * 1.0))[0], 255 - X, atol=1e-3)


def make_uniform_images(values):
    return np.broadcast_to(np.reshape(values, (-1, 1, 1, 1)), (len(values), 8, 8, 1)).astype("f4")


@pytest.mark.parametrize(
    "make_augmentation",
    [
        lambda: ek.Augmentation(mixup=0.5, cutmix=0.5),
        lambda: layers.MixUp(1.0),
        lambda: layers.Pipeline([layers.RandomFlip(), ek.Augmentation(cutmix=1.0)]),
    ],
)
def test_mixing_gives_the_weighted_sum_of_both_losses(make_augmentation):
    classes = np.arange(40) % 3 % 2
    images, weights = (
        make_uniform_images(200.0 * classes),
        np.where(classes, 3.0, 0.5).astype("float32"),
    )
    mixing = make_loader(make_augmentation(), images, np.eye(2, dtype="float32")[classes], weights)
    mixed, targets, new_weights = get_batch(mixing)
    fraction = mixed.mean(axis=(1, 2, 3)) / 200
    assert np.sum((fraction > 0.01) & (fraction < 0.99)) > 5
    expected = np.stack([0.5 * (1 - fraction), 3 * fraction], axis=1)
    np.testing.assert_allclose(targets * new_weights[:, None], expected, atol=1e-4)


def test_sparse_loss_gets_the_same_sum_in_expectation():
    classes = np.repeat([0, 1], 500)
    weights = np.where(classes, 3.0, 0.0).astype("float32")
    images = make_uniform_images(200.0 * classes)
    _, targets, _ = get_batch(make_loader(ek.Augmentation(mixup=1.0), images, classes, weights))
    assert set(targets) == {1}  # A sample of weight 0 never gives its label.
    mixed, targets = get_batch(make_loader(ek.Augmentation(mixup=1.0), images, classes))
    fraction = mixed[:, 0, 0, 0] / 200
    assert targets[fraction < 0.5].mean() == pytest.approx(0.25, abs=0.06)
    assert targets[fraction > 0.5].mean() == pytest.approx(0.75, abs=0.06)


def make_model_fn(units, activation, loss):
    def model_fn():
        body = [layers.Rescaling(1 / 64, -2), layers.GlobalAveragePooling2D()]
        model = keras.Sequential([keras.Input((8, 8, 3)), *body, layers.Dense(units, activation)])
        model.compile(keras.optimizers.Adam(0.1), loss)
        return model

    return model_fn


@pytest.mark.parametrize(
    ("model", "y", "task"),
    [
        (tiny_model, Y, "multiclass"),
        (make_model_fn(2, "sigmoid", "binary_crossentropy"), 1 - ONE_HOT[:, :2], "multilabel"),
        (make_model_fn(1, None, "mse"), Y, "ordinal"),
        (make_model_fn(1, None, "mse"), Y + 0.25, "regression"),
    ],
)
@pytest.mark.slow
def test_every_task_learns_from_mixed_images(model, y, task):
    mixing = ek.Augmentation(mixup=0.5, cutmix=0.5)
    run = fit(mixing, y=y, model=model, task=task, epochs=12, batch_size=6)
    values = run.oof_predictions.reshape(len(y), -1)
    targets = ONE_HOT if task == "multiclass" else y
    assert np.corrcoef(values.ravel(), targets.ravel())[0, 1] > 0.9


@pytest.mark.backend("tensorflow")
def test_function_receives_the_training_samples_of_one_fold_at_a_time():
    folds = np.arange(24) % 2
    batch_indices = []

    def record_batch(images, labels):
        batch_indices.append(
            {next(i for i in range(24) if (X[i] == image).all()) for image in images}
        )
        return images, labels

    fit(record_batch, cv=folds)
    training_batches = [
        indices for indices in batch_indices if len(indices) == 12
    ]  # The others are probes.
    assert {frozenset(folds[list(indices)]) for indices in training_batches} == {
        frozenset([0]),
        frozenset([1]),
    }


def test_training_with_a_keras_layer_is_reproducible():
    runs = [fit(layers.Pipeline([layers.RandomFlip(), layers.MixUp()])) for _ in range(2)]
    np.testing.assert_array_equal(runs[0].oof_predictions, runs[1].oof_predictions)
    assert not np.array_equal(runs[0].oof_predictions, fit(None).oof_predictions)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    ("augmentation", "message"),
    [
        (lambda images: images / 255, "into the model"),
        (lambda images: images[:, 2:], "keep the shape"),
        (lambda images, labels: images, "return both"),
        (lambda images, labels: (images, (labels + labels[::-1]) / 4), "blended class indices"),
        (lambda a, b, c: a, r"needs \(a, b, c\)"),
        (layers.RandomFlip, "a layer"),
        ("heavy", "'trivial'"),
    ],
)
def test_invalid_augmentation_is_rejected_before_training(augmentation, message):
    with pytest.raises(ek.InputError, match=message):
        fit(augmentation, directory="run")
    assert not Path("run").exists()


@pytest.mark.backend("tensorflow")
def test_command_takes_a_function_from_a_file(dataset_path):
    Path("mine.py").write_text("def invert(images, labels):\n    return 255 - images, labels\n")
    options = "--augment mine.py:invert --image-size 8"
    for command in ("preview", "train --output run --model cnn --folds 2 --epochs 1"):
        result = CliRunner().invoke(
            main, [*f"{command} {options}".split(), str(dataset_path / "train")]
        )
        assert result.exit_code == 0, result.output
    result = CliRunner().invoke(
        main, ["preview", str(dataset_path / "train"), "--augment", "mine.py"]
    )
    assert result.exit_code == 2 and "file.py:name" in result.output


@pytest.mark.backend("tensorflow")
def test_preview_of_a_preset_does_not_import_keras(dataset_path):
    arguments = ["preview", str(dataset_path / "train"), "--augment", "trivial"]
    run_python(
        "import sys; from keras_ensemblekit.cli import main\n"
        f"main({arguments}, standalone_mode=False)\n"
        "assert not {'keras', 'tensorflow'} & set(sys.modules)"
    )
    assert Path("preview.png").exists()
