"""`KFoldTrainer`: inputs, targets, callbacks, and the independence of folds."""

import random
import re
from importlib import import_module
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

import keras_ensemblekit as ek
from tests.support.images import make_blobs, make_images, write_class_directories
from tests.support.models import make_dense_model_fn, make_stateful_model, tiny_model, to_numpy

SOFTMAX = make_dense_model_fn(3, "softmax", "sparse_categorical_crossentropy")


def fit(model_fn, *data, **options):
    return ek.KFoldTrainer(model_fn, 2).fit(
        *data, **{"epochs": 2, "batch_size": 8, "verbose": 0, **options}
    )


def test_saved_models_reproduce_the_out_of_fold_predictions(run, dataset_path):
    images = ek.load_images(dataset_path / "train")
    x = images.pixels(8)[:].astype("float32")
    assert run.ids.tolist() == images.ids
    assert run.class_names == ["blue", "green", "red"]
    fold_outputs = [to_numpy(keras.saving.load_model(path)(x)) for path in run.model_paths]
    for fold, (predicted, scores) in enumerate(zip(fold_outputs, run.scores)):
        mask = run.folds == fold
        np.testing.assert_allclose(run.oof_predictions[mask], predicted[mask], atol=1e-5)
        assert scores["log_loss"] == pytest.approx(
            log_loss(run.labels[mask], predicted[mask]), abs=1e-4
        )
        assert scores["accuracy"] == 1
    np.testing.assert_allclose(
        to_numpy(ek.WeightedEnsemble([run])(x)), np.mean(fold_outputs, axis=0), atol=1e-5
    )
    assert run.histories[0]["learning_rate"] == pytest.approx([0.2] * 4)


def test_random_labels_stay_at_chance_despite_duplicates(rng):
    x, y = rng.normal(size=(60, 8, 8, 3)).astype("float32"), rng.integers(3, size=60)
    run = fit(SOFTMAX, np.concatenate([x, x]), np.concatenate([y, y]), epochs=4)
    np.testing.assert_array_equal(run.folds[:60], run.folds[60:])
    assert all(history["loss"][-1] < 0.1 for history in run.histories)
    assert all(score["accuracy"] < 0.6 for score in run.scores)


def test_shared_state_is_rejected():
    model, optimizer, body = SOFTMAX((4,)), keras.optimizers.Adam(), layers.Dense(3, "softmax")

    def compile_model(layer, optimizer):
        model = keras.Sequential([keras.Input((4,)), layer])
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model

    for component, model_fn in {
        "model": lambda: model,
        "optimizer": lambda: compile_model(layers.Dense(3, "softmax"), optimizer),
        "trainable layers": lambda: compile_model(body, "adam"),
    }.items():
        with pytest.raises(ek.InputError, match=f"same {component} twice"):
            fit(model_fn, *make_blobs())


def test_dask_threads_that_use_the_global_generator_change_nothing():
    import_module("distributed")

    def make_model_after_a_draw(input_shape):
        random.random()  # As a Dask worker's threads do, at any time.
        return SOFTMAX(input_shape)

    np.testing.assert_array_equal(
        *(fit(f, *make_blobs()).oof_predictions for f in (SOFTMAX, make_model_after_a_draw))
    )


def test_adapted_layer_keeps_the_statistics_of_its_fold():
    means = []

    def model_fn():
        means.append(float(len(means)))
        normalization = layers.Normalization()
        normalization.adapt(np.array([[-1.0] * 4, [1.0] * 4]) + means[-1])
        model = keras.Sequential([keras.Input((4,)), normalization, layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    x, y = make_blobs()
    run = fit(model_fn, x, y)
    for fold, (path, mean) in enumerate(zip(run.model_paths, means[-2:])):
        model, mask = keras.saving.load_model(path), run.folds == fold
        np.testing.assert_allclose(model.layers[0].get_weights()[0], mean, atol=1e-5)
        np.testing.assert_allclose(to_numpy(model(x))[mask], run.oof_predictions[mask], atol=1e-5)


def test_every_fold_keeps_the_dtype_policy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    models = map(keras.saving.load_model, fit(SOFTMAX, *make_blobs()).model_paths)
    assert [model.layers[-1].compute_dtype for model in models] == ["bfloat16"] * 2


def test_fold_near_chance_is_reported(capsys):
    fit(SOFTMAX, np.zeros((60, 4), "float32"), np.arange(60) % 3, verbose="auto")
    assert capsys.readouterr().err.count("near chance") == 2


@pytest.mark.parametrize("task", ["one-hot", "names", "binary", "multi-label", "regression"])
def test_each_target_type_trains(task):
    x, y = make_blobs(90)
    multi_hot = (x[:, :2] > 1.5).astype("float32")
    model_fn, targets = {
        "one-hot": (make_dense_model_fn(3, "softmax", "categorical_crossentropy"), np.eye(3)[y]),
        "names": (
            make_dense_model_fn(3, "softmax", "categorical_crossentropy"),
            np.array(list("cab"))[y],
        ),
        "binary": (
            make_dense_model_fn(1, None, keras.losses.BinaryCrossentropy(from_logits=True)),
            y == 0,
        ),
        "multi-label": (make_dense_model_fn(2, "sigmoid", "binary_crossentropy"), multi_hot),
        "regression": (make_dense_model_fn(1, None, "mse"), x[:, 0] - x[:, 1]),
    }[task]
    run = fit(model_fn, x, targets, epochs=10)
    for score in run.scores:
        assert score["mse"] < 0.1 if task == "regression" else score["accuracy"] > 0.75
    built = ek.build_ensemble([run, run])
    assert to_numpy(built(x)).shape == run.oof_predictions.shape
    assert not ek.evaluate(run, x, targets).predictions.is_near_chance


def custom_binary_loss(y_true, y_pred):
    return keras.losses.binary_crossentropy(y_true, y_pred)


def sparse_by_name_only(y_true, y_pred):
    return keras.losses.categorical_crossentropy(y_true, y_pred, from_logits=True)


def crossentropy_by_name_only(y_true, y_pred):
    return keras.ops.abs(y_true - y_pred)


def test_output_type_does_not_depend_on_the_name_of_the_loss():
    x, y = make_blobs()
    for model_fn, labels, outputs, task in [
        (make_dense_model_fn(1, "sigmoid", custom_binary_loss), y == 0, "sigmoid", "multiclass"),
        (make_dense_model_fn(3, None, sparse_by_name_only), y, "logits", "multiclass"),
        (make_dense_model_fn(1, None, crossentropy_by_name_only), y, "regression", "regression"),
        (make_dense_model_fn(3, "softmax", "kl_divergence"), y, "softmax", "multiclass"),
    ]:
        run = fit(model_fn, x, labels, epochs=6)
        assert (run.models[0].record.output_type, run.task.name) == (outputs, task)
        assert not run.predictions.is_near_chance


@pytest.mark.slow
def test_soft_targets_are_not_rounded_for_training():
    x = np.zeros((40, 4), "float32")
    soft = np.where(np.arange(40) % 2, 0.6, 0.9)
    run = fit(make_dense_model_fn(1, "sigmoid", "binary_crossentropy"), x, soft, epochs=15)
    np.testing.assert_allclose(run.oof_predictions, 0.75, atol=0.06)
    np.testing.assert_array_equal(run.labels, soft)
    with pytest.raises(ek.InputError, match="labels are soft"):
        fit(SOFTMAX, x, np.tile([0.5, 0.3, 0.2], (40, 1)))


@pytest.mark.parametrize(
    ("head", "task"),
    [((3, "sigmoid", "binary_crossentropy"), "multiclass"), ((1, None, "mse"), "ordinal")],
)
def test_unusual_output_layer_predicts_evaluates_and_builds(dataset_path, head, task):
    def model_fn(input_shape):
        body = [layers.Rescaling(1 / 64, -2), layers.GlobalAveragePooling2D()]
        model = keras.Sequential([keras.Input(input_shape), *body, layers.Dense(*head[:2])])
        model.compile(keras.optimizers.Adam(0.1), head[2])
        return model

    run = fit(model_fn, dataset_path / "train", image_size=8, epochs=12)
    assert run.task.name == task
    ek.build_ensemble([run], data=dataset_path / "test", output="e.keras")
    for model in (run, "e.keras", run.model_paths[0]):
        assert ek.evaluate(model, dataset_path / "test").accuracy.value == 1
    assert set(ek.predict("e.keras", dataset_path / "test/red").labels) == {"red"}


def test_linear_probe_is_fitted_inside_a_user_defined_model_fn():
    def model_fn(num_classes, input_shape):
        return ek.Classifier()(num_classes, input_shape, total_steps=1)

    run = fit(model_fn, *make_blobs())
    assert min(score["accuracy"] for score in run.scores) > 0.8


@pytest.mark.slow
def test_user_defined_folds():
    x, y = make_blobs()
    fold_indices = np.arange(60) // 20
    np.testing.assert_array_equal(fit(SOFTMAX, x, y, cv=fold_indices).folds, fold_indices)
    np.testing.assert_array_equal(fit(SOFTMAX, x, y, cv=KFold(3)).folds, fold_indices)
    with pytest.raises(ek.InputError, match="use `cv`"):
        fit(SOFTMAX, x, y, folds=np.arange(60) % 2)


@pytest.mark.slow
def test_paths_and_labels(dataset_path, run):
    paths = sorted((dataset_path / "train").glob("*/*.png"))
    other = fit(tiny_model, paths, [path.parent.name for path in paths], image_size=8)
    assert other.class_names == run.class_names
    np.testing.assert_array_equal(other.folds, run.folds)
    assert [path.resolve() for path in other.image_paths] == [path.resolve() for path in paths]


def test_global_random_state_is_preserved():
    def draw_numbers():
        return random.random(), np.random.uniform()

    keras.utils.set_random_seed(1)
    expected = [draw_numbers(), draw_numbers()]
    keras.utils.set_random_seed(1)
    drawn, by_keras = [], set()
    for _ in range(2):
        fit(SOFTMAX, *make_blobs())
        drawn.append(draw_numbers())
        state = random.getstate()
        by_keras.add(float(to_numpy(keras.random.uniform(()))))
        random.setstate(state)
    assert drawn == expected
    assert len(by_keras) == 2


def test_history_validates_the_stored_moving_average():
    def make_ema_model(input_shape):
        model = SOFTMAX(input_shape)
        optimizer = keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.9)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model

    run = fit(make_ema_model, *make_blobs(), epochs=3)
    for history, scores in zip(run.histories, run.scores):
        assert history["val_loss"][-1] == pytest.approx(scores["log_loss"], rel=1e-4)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs Keras 3.16")
def test_several_optimizers():
    def model_fn(input_shape):
        model = SOFTMAX(input_shape)
        optimizers = keras.optimizers.OptimizerMap(
            keras.optimizers.Adam(0.1), {".*bias": keras.optimizers.SGD(0.01)}
        )
        model.compile(keras.optimizers.MultiOptimizer(optimizers), model.loss)
        return model

    run = fit(model_fn, *make_blobs(), epochs=6)
    assert run.histories[0]["learning_rate"][0] == pytest.approx(0.1)
    assert min(score["accuracy"] for score in run.scores) > 0.75


def test_scores_are_shown_while_training(capsys):
    fit(SOFTMAX, *make_blobs(), verbose="auto")
    pattern = r"Fold 1, epoch 1 of 2: loss \d\.\d+, val_loss \d\.\d+"
    assert re.search(pattern, capsys.readouterr().err)


@pytest.mark.slow
def test_dict_inputs_with_groups_and_a_rare_class(capsys):
    def model_fn():
        inputs = {name: keras.Input((2,), name=name) for name in "ab"}
        model = keras.Model(
            inputs, layers.Dense(4, "softmax")(layers.Concatenate()(list(inputs.values())))
        )
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    (x, y), groups = make_blobs(), np.arange(60) // 5
    y[0] = 3
    run = fit(model_fn, {"a": x[:, :2], "b": x[:, 2:]}, y, groups=groups, verbose="auto")
    assert run.oof_predictions.shape == (60, 4)
    assert np.ptp(run.folds.reshape(12, 5), axis=1).max() == 0
    assert "Some folds lack these classes" in capsys.readouterr().err


@pytest.mark.slow
def test_dataset_that_reshuffles():
    tf = pytest.importorskip("tensorflow")
    y = np.arange(60) % 3
    dataset = tf.data.Dataset.from_tensor_slices((5 * np.eye(3, dtype="float32")[y], y)).shuffle(60)
    for form in (dataset, dataset.batch(7)):
        run = fit(SOFTMAX, form, epochs=4)
        assert len(run.labels) == 60
        np.testing.assert_array_equal(run.oof_predictions.argmax(axis=1), run.labels)
    with pytest.raises(ek.InputError, match="does not end"):
        fit(SOFTMAX, dataset.batch(7).repeat())


@pytest.mark.slow
def test_class_and_sample_weights_affect_training():
    x, y = np.zeros((60, 4), "float32"), np.arange(60) % 3
    for weights in ({"class_weight": {1: 20}}, {"sample_weight": 1 + 19 * (y == 1)}):
        assert fit(SOFTMAX, x, y, epochs=5, **weights).oof_predictions[:, 1].min() > 0.6


def test_extra_data_and_augmentation_affect_only_training(dataset_path, run, capsys):
    new, labels = make_images(9, seed=5)
    write_class_directories("extra", new, labels, ["red", "green", "violet"])
    write_class_directories("extra/red", make_images(1, seed=1)[0], [0], ["copies"])
    black = ek.Augmentation(brightness=(-1, -1))
    other = fit(
        tiny_model,
        dataset_path / "train",
        extra_data="extra",
        augmentation=black,
        image_size=12,
        verbose="auto",
    )
    messages = capsys.readouterr().err
    assert "lacks: violet" in messages
    assert "Excluded 1 extra" in messages
    assert len(other.fingerprints) == 48 + 6
    np.testing.assert_array_equal(other.folds, run.folds)
    assert min(other.histories[0]["loss"]) > 1  # It trained on black images.
    assert (
        np.ptp(other.oof_predictions[other.folds == 0], axis=0).max() > 0.01
    )  # It predicts on the originals.
    assert ek.build_ensemble([run, other]).member_weights[0] > 0.9


def test_overfit_monitor_receives_the_validation_metrics():
    run = fit(SOFTMAX, *make_blobs(), callbacks=[ek.OverfitMonitor(verbose=0)])
    assert run.histories[0]["overfitting"] == [0, 0]


def test_each_fold_has_its_own_callbacks_and_files():
    best = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
    fit(SOFTMAX, *make_blobs(), callbacks=[best, keras.callbacks.CSVLogger("log.csv")])
    written = {path.name for path in Path().iterdir()}
    assert written == {f"fold_{k}_{name}" for k in "01" for name in ("best.keras", "log.csv")}
    assert (best.best, best.filepath) == (None, "best.keras")


def test_invalid_arguments_are_rejected():
    x, y = make_blobs()
    for message, arguments, options in [
        (
            "cannot change a learning rate",
            (make_stateful_model, x, y),
            {"callbacks": [keras.callbacks.ReduceLROnPlateau()]},
        ),
        ("60 samples, but `y` has 59", (SOFTMAX, x, y[1:]), {}),
        ("3 outputs, but the data has 4 classes", (SOFTMAX, x, y + 1), {}),
        ("must return a compiled", (lambda: keras.Sequential(), x, y), {}),
        ("needs images", (SOFTMAX, x, y), {"augmentation": "light"}),
        (
            "`class_weight` needs one class for each",
            (make_dense_model_fn(4, "sigmoid", "binary_crossentropy"), x, x > 0),
            {"class_weight": "balanced"},
        ),
        ("NaN", (make_dense_model_fn(1, None, "mse"), x * np.nan, x[:, 0]), {}),
    ]:
        with pytest.raises(ek.InputError, match=message):
            fit(*arguments, **options)
