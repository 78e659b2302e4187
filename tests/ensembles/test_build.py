"""What may be a member, and the file that `build_ensemble` makes of the members."""

import dataclasses
import json
import zipfile
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import softmax

import keras_ensemblekit as ek
from keras_ensemblekit.ensembles.loading import MemberLoader
from keras_ensemblekit.saving import model_file
from tests.support.images import make_blobs, make_images
from tests.support.models import make_constant_model, make_image_model, to_numpy
from tests.support.processes import run_python

ZEROS = np.zeros((2, 4), "float32")


def call_model(model, x):
    return to_numpy(model(keras.tree.map_structure(keras.ops.convert_to_tensor, x)))


def resize(images, size):
    return to_numpy(keras.ops.image.resize(images.astype("float32"), (size, size)))


def save_model(model, path):
    model.save(path)
    return path


@keras.saving.register_keras_serializable("tests")
class SubclassedModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3, "softmax")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


@pytest.mark.slow
def test_file_loads_without_this_package_on_another_backend():
    other_backends = [
        name
        for name in ("jax", "torch", "tensorflow")
        if name != keras.config.backend() and find_spec(name)
    ]
    if not other_backends:
        pytest.skip("needs a second backend")
    first = make_image_model(first=[ek.RandomErasing(1.0), layers.RandomFlip()])
    inputs = keras.Input((12, 12, 3))
    augmented = ek.Augmentation.from_preset("strong")(inputs, training=True)
    second = make_image_model((12, 12, 3))
    paths = [
        save_model(first, "a.keras"),
        save_model(keras.Model(inputs, second(augmented)), "b.keras"),
    ]
    ek.build_ensemble(paths, output="e.keras")
    x = make_images(3, 20)[0].astype("float32")
    expected = (first.predict(resize(x, 8)) + second.predict(resize(x, 12))) / 2
    np.savez("case", x=x, expected=expected)
    code = f"""
import sys; sys.modules["keras_ensemblekit"] = None
import keras, numpy as np
assert keras.config.backend() != {keras.config.backend()!r}
case, model = np.load("case.npz"), keras.saving.load_model("e.keras")
nested = keras.Sequential([model])
for actual in model.predict(case["x"]), model(case["x"]), nested.predict(case["x"]):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(actual), case["expected"], atol=1e-5)
"""
    run_python(code, KERAS_BACKEND=other_backends[0])


def test_members_run_in_inference_mode_under_any_flag():
    stateful_layers = [layers.Resizing(8, 8), layers.BatchNormalization(), layers.Dropout(0.5)]
    member = make_image_model((None, None, 3), first=stateful_layers)
    x = make_images(4, 8)[0].astype("float32")
    model, expected = ek.build_ensemble([member, member]), member.predict(x)
    for keywords in ({}, {"training": True}, {}):
        np.testing.assert_allclose(to_numpy(model(x, **keywords)), expected, atol=1e-5)


def test_accepts_every_model_type_and_repeated_names():
    x = make_blobs(6)[0]
    inputs = keras.Input((4,))
    functional = keras.Model(inputs, layers.Dense(3, "softmax")(inputs), name="same")
    sequential = make_constant_model([0, 1, 2], "softmax", name="same")
    models = [functional, sequential, SubclassedModel(name="same"), functional, sequential]
    expected = np.mean([call_model(model, x) for model in models], axis=0)
    members = [*models[:3], save_model(functional, "f.keras"), save_model(sequential, "s.h5")]
    built = ek.build_ensemble(members, output="e.keras")
    np.testing.assert_allclose(call_model(built, x), expected, atol=1e-6)
    nested = ek.build_ensemble(["e.keras", "e.keras", ek.WeightedEnsemble(models), built])
    np.testing.assert_allclose(call_model(nested, x), expected, atol=1e-6)
    assert all(model.name == "same" and model.trainable for model in models)


def test_each_member_gets_its_size_channels_range_and_flips():
    rgb, grayscale, bgr = make_image_model(), make_image_model((12, 12, 1)), make_image_model()
    members = [rgb, grayscale, ek.Member(bgr, input_range=(0, 1), channel_order="bgr")]
    model = ek.build_ensemble(members, tta="horizontal")

    def average_members(x):
        luma = to_numpy(keras.ops.image.rgb_to_grayscale(resize(x, 12)))
        inputs = [resize(x, 8), luma, resize(x, 8)[..., ::-1] / 255]
        return np.mean(list(map(call_model, [rgb, grayscale, bgr], inputs)), axis=0)

    x = make_images(4, 30)[0].astype("float32")
    expected = (average_members(x) + average_members(x[:, :, ::-1])) / 2
    np.testing.assert_allclose(call_model(model, x), expected, atol=1e-5)
    table_model = make_constant_model([0] * 3, "softmax", name="table")
    with pytest.raises(ek.InputError, match=r"table takes \(4,\), but photos takes images"):
        ek.build_ensemble([ek.Member(rgb, name="photos"), table_model])


def test_rgb_input_makes_a_grayscale_ensemble_take_three_channels():
    member = make_image_model((8, 8, 1))
    assert ek.build_ensemble([member]).input.shape[-1] == 1
    assert ek.build_ensemble([MemberLoader(member, rgb_input=True)]).input.shape[-1] == 3


def test_output_types_are_made_comparable(capsys):
    sigmoid = make_constant_model([np.log(4)], "sigmoid")
    two_units = make_constant_model(np.log([0.4, 0.6]), "softmax")
    actual = call_model(ek.build_ensemble([sigmoid, two_units]), ZEROS)[0]
    np.testing.assert_allclose(actual, [0.3, 0.7], 1e-5)
    multilabel = make_constant_model([3, 3], "sigmoid")
    assert call_model(ek.build_ensemble([multilabel, multilabel]), ZEROS)[0].sum() > 1.9

    logits, regression = make_constant_model([1, 3]), make_constant_model([1, 3])
    with pytest.raises(ek.InputError, match="logits or regression"):
        ek.build_ensemble([logits])
    logits.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    regression.compile("adam", "mse")
    model = ek.build_ensemble([save_model(logits, "logits.keras"), two_units])
    expected = np.add(softmax([1, 3]), [0.4, 0.6]) / 2
    np.testing.assert_allclose(call_model(model, ZEROS)[0], expected, 1e-5)
    assert "logits.keras outputs logits" in capsys.readouterr().err
    np.testing.assert_allclose(call_model(ek.build_ensemble([regression] * 2), ZEROS)[0], [1, 3])
    with pytest.raises(ek.InputError, match="regression outputs"):
        ek.build_ensemble([two_units, regression])


def test_classes_are_aligned_by_name():
    member = make_constant_model(np.log([0.1, 0.2, 0.7]), "softmax")
    abc, cab, abd = (ek.Member(member, class_names=list(names)) for names in ("abc", "cab", "abd"))
    model = ek.build_ensemble([abc, cab], output="e.keras")
    np.testing.assert_allclose(call_model(model, ZEROS)[0], [0.15, 0.45, 0.4], 1e-5)
    stored = json.loads(zipfile.ZipFile("e.keras").read("ensemblekit.json"))
    assert stored["class_names"] == model.class_names == ["a", "b", "c"]
    with pytest.raises(ek.InputError, match="different classes: c, d"):
        ek.build_ensemble([abc, abd])


def test_weight_rules():
    probabilities = np.array([[0.8, 0.2], [0.3, 0.7]])
    members = [make_constant_model(np.log(values), "softmax") for values in probabilities]
    data = make_blobs(50)[0], (np.arange(50) < 20).astype(int)
    for weights, expected in {
        "equal": [0.55, 0.45],
        (3, 1): [0.675, 0.325],
        (0, 1): probabilities[1],
        "max": [8 / 15, 7 / 15],
        "fit": [0.6, 0.4],
    }.items():
        model = ek.build_ensemble(members, data=data, weights=weights)
        np.testing.assert_allclose(call_model(model, ZEROS)[0], expected, atol=1e-4)
    by_score = ek.build_ensemble(members, data=data, weights="score", metric="accuracy")
    np.testing.assert_allclose(by_score.member_weights, [0.6, 0.4])
    assert ek.build_ensemble(members, weights=[0, 1]).count_params() == members[1].count_params()


def test_equal_weights_are_written_if_fitted_ones_score_worse(rng):
    """The members have independent noise of equal size, so fitting can only overfit."""
    y = np.arange(20) % 2
    x = (y[:, None] - 0.5 + rng.normal(0, 1.5, (20, 6))).astype("float32")
    members = []
    for column in np.eye(6):
        members.append(keras.Sequential([keras.Input((6,)), layers.Dense(1, "sigmoid")]))
        members[-1].set_weights([column[:, None], np.zeros(1)])
    model = ek.build_ensemble(members, data=(x, y))
    assert model.leaderboard.rule == "equal"
    expected = np.mean([call_model(member, x) for member in members], axis=0)
    np.testing.assert_allclose(call_model(model, x), expected, atol=1e-6)


def test_file_has_no_optimizer_state_and_needs_no_loss():
    member = make_image_model((32, 32, 3), 30)
    weights_size = Path(save_model(member, "uncompiled.keras")).stat().st_size
    member.compile("adam", lambda y_true, y_pred: y_pred[:, 0])
    member.optimizer.build(member.trainable_variables)
    ek.build_ensemble([save_model(member, "m.keras")], output="e.keras")
    assert Path("e.keras").stat().st_size < 1.2 * weights_size < Path("m.keras").stat().st_size


def test_single_run_is_loaded_once_and_keeps_its_task(run, dataset_path, monkeypatch):
    loaded_paths, load_model_file = [], model_file.load_model_file

    def record_load(path, safe_mode):
        loaded_paths.append(path)
        return load_model_file(path, safe_mode)

    monkeypatch.setattr(model_file, "load_model_file", record_load)
    loader = MemberLoader(run)
    loader.load_fold(run.models[0], 0)
    ensemble = ek.build_ensemble([loader]).ensemble
    assert ek.evaluate(ensemble, dataset_path / "test").accuracy.value == 1
    assert loaded_paths == run.model_paths
    assert ensemble.task == run.task
    with pytest.raises(dataclasses.FrozenInstanceError):
        ensemble.tta = "horizontal"


def test_unloadable_files_are_rejected():
    class UnregisteredLayer(layers.Identity):
        pass

    make_constant_model([0]).save_weights("m.weights.h5")
    Path("text.keras").write_text("<html>")
    Path("exported").mkdir()
    Path("exported/saved_model.pb").touch()
    for path, layer in {
        "custom.keras": UnregisteredLayer(),
        "lambda.keras": layers.Lambda(lambda x: x),
    }.items():
        keras.Sequential([keras.Input((4,)), layer, layers.Softmax()]).save(path)
    for path, message in {
        "m.weights.h5": "weights only",
        "text.keras": "not a Keras model",
        "exported": "SavedModel",
        "custom.keras": "custom.keras.*UnregisteredLayer.*`import`",
        "lambda.keras": "Lambda.*`safe_mode=False`",
        "hf://someone/model.keras": "does not exist",
    }.items():
        with pytest.raises(ek.InputError, match=message):
            ek.build_ensemble([path], output="e.keras")
    assert not list(Path().glob("*e.keras"))
    trusted = ek.Member("lambda.keras", safe_mode=False)
    assert call_model(ek.build_ensemble([trusted]), ZEROS).shape == (2, 4)
