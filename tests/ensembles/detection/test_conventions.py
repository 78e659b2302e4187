"""The input convention and the class order of external models are detected, stated or rejected."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers
from keras.applications.imagenet_utils import preprocess_input
from sklearn.datasets import load_sample_images

import keras_ensemblekit as ek
from keras_ensemblekit.cli import main
from tests.support.images import make_images, write_class_directories, write_image
from tests.support.models import make_constant_model, make_image_model, to_numpy

on_one_backend = pytest.mark.backend("tensorflow")

# By the end of the convention's description in messages.
PREPROCESSORS = {
    "0..255": lambda x: x,
    "0..1": lambda x: x / 255,
    "-1..1": lambda x: preprocess_input(x.copy(), mode="tf"),
    "(torch)": lambda x: preprocess_input(x.copy(), mode="torch"),
    "(caffe)": lambda x: preprocess_input(x.copy(), mode="caffe"),
}
BGR_PREPROCESSORS = {
    "0..1 read as BGR": lambda x: x[..., ::-1] / 255,
    "(caffe) read as BGR": lambda x: preprocess_input(x[..., ::-1].copy(), mode="caffe"),
}
NUMBERS = [str(number) for number in range(12)]
COLORS = np.random.default_rng(0).permutation(np.linspace(30, 225, 36)).reshape(12, 3)


def parametrize_conventions(names):
    """Caffe's uses every operation that the others do, so only it runs on every backend."""
    cases = [
        pytest.param(name, marks=() if name == "(caffe)" else on_one_backend) for name in names
    ]
    return pytest.mark.parametrize("name", cases)


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def make_swatches(count, class_count=12):
    """Return noisy images that have one color for each class, and their labels."""
    labels = np.arange(count) % class_count
    noise = np.random.default_rng(1).normal(0, 6, (count, 8, 8, 3))
    return (COLORS[labels, None, None] + noise).astype("uint8"), labels


def save_swatch_model(path, order=range(12), convention="0..255"):
    """Save a model that is perfect under `convention`. Its output i is the class `order[i]`."""
    preprocess = {**PREPROCESSORS, **BGR_PREPROCESSORS}[convention]
    centers = preprocess(COLORS[list(order), None, None].astype("float32"))[:, 0, 0]
    scores = layers.Dense(len(centers), "softmax")
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.GlobalAveragePooling2D(), scores])
    sharpness = 10 / centers.var()
    scores.set_weights([sharpness * 2 * centers.T, -sharpness * (centers**2).sum(axis=1)])
    model.save(path)
    return path


@pytest.fixture(scope="module")
def swatch_path(tmp_path_factory):
    """72 images of the classes 0 to 11, in the class directories `classes` and in `table.csv`."""
    path = tmp_path_factory.mktemp("swatches")
    images, labels = make_swatches(72)
    write_class_directories(path / "classes", images, labels, NUMBERS)
    rows = [f"classes/{label}/{index:03}.png,{label}" for index, label in enumerate(labels)]
    (path / "table.csv").write_text("\n".join(["file,label", *rows]))
    return path


@parametrize_conventions([*PREPROCESSORS, *BGR_PREPROCESSORS])
def test_labels_show_the_convention_and_the_file_keeps_it(swatch_path, name, capsys):
    path = save_swatch_model("external.keras", convention=name)
    model = ek.build_ensemble([path], data=swatch_path / "classes", output="e.keras")
    assert f"{name}, as detected on 72 images (72 correct)" in capsys.readouterr().err
    x, y = make_swatches(12)
    values = to_numpy(keras.saving.load_model("e.keras")(x.astype("float32")))
    assert [model.class_names[column] for column in values.argmax(axis=1)] == list(map(str, y))


@on_one_backend
def test_only_the_unstated_part_of_a_convention_is_detected(swatch_path):
    path = save_swatch_model("external.keras", convention="0..1 read as BGR")

    def compute_accuracy(**stated):
        member = ek.Member(path, class_names=NUMBERS, **stated)
        return ek.evaluate(member, swatch_path / "classes").accuracy.value

    assert compute_accuracy(input_range=(0, 1)) == compute_accuracy(channel_order="bgr") == 1
    assert compute_accuracy(input_range=(0, 1), channel_order="rgb") < 0.6


@on_one_backend
@pytest.mark.parametrize("source", ["classes", "table.csv"])
@pytest.mark.parametrize("order", [NUMBERS, sorted(NUMBERS)])
def test_numbered_classes_in_either_sorted_order(swatch_path, source, order, capsys):
    path = save_swatch_model("external.keras", map(int, order), "0..1")
    assert ek.evaluate(path, swatch_path / source).accuracy.value == 1
    assert f"Using sorted order: {', '.join(order)}." in capsys.readouterr().err


@on_one_backend
def test_classes_in_an_unsorted_order(capsys):
    write_class_directories("photos", *make_swatches(30, class_count=3), ["ant", "bee", "cow"])
    path = save_swatch_model("external.keras", [2, 0, 1])
    assert ek.evaluate(path, "photos").accuracy.value == 1
    assert "Detected from labels: cow, ant, bee." in capsys.readouterr().err
    stated = ek.Member(
        path, class_names=["ant", "bee", "cow"], input_range=(0, 255), channel_order="rgb"
    )
    assert ek.evaluate(stated, "photos").accuracy.value == 0


@on_one_backend
def test_undetectable_order_of_numbered_classes_is_rejected(swatch_path):
    make_constant_model(np.zeros(12), "softmax", (8, 8, 3)).save("constant.keras")
    message = r"as text \(0, 1, 10, 11 and 8 more\) or as numbers"
    with pytest.raises(ek.InputError, match=message):
        ek.evaluate("constant.keras", swatch_path / "table.csv")
    with pytest.raises(ek.InputError, match=message):
        ek.build_ensemble([ek.Member("constant.keras", class_names=NUMBERS), "constant.keras"])


@on_one_backend
def test_advice_for_more_output_units_than_classes_works():
    class_names = list("abcde")
    write_class_directories("photos", *make_swatches(20, class_count=5), class_names)
    save_swatch_model("m.keras", range(10))
    assert "State its --class-names" in run_command("evaluate", "m.keras", "photos").stderr
    member = ek.Member("m.keras", class_names=[*class_names, *"vwxyz"])
    assert ek.evaluate(member, "photos").accuracy.value == 1


@parametrize_conventions(PREPROCESSORS)
def test_without_labels_batch_statistics_show_the_normalization(name, capsys):
    body = [layers.Conv2D(16, 3), layers.BatchNormalization(momentum=0.0), layers.Flatten()]
    model = keras.Sequential([keras.Input((48, 48, 3)), *body, layers.Dense(3, "softmax")])
    photos = np.array(load_sample_images().images, "float32")[:, 21:405:4, :576:4]
    tiles = photos.reshape(2, 2, 48, 3, 48, 3).swapaxes(2, 3).reshape(-1, 48, 48, 3)
    model(PREPROCESSORS[name](tiles), training=True)
    model.save("external.keras")
    images, labels = make_images(3, 48, seed=9)
    expected = to_numpy(model(PREPROCESSORS[name](images.astype("float32"))))
    write_class_directories("new", images, labels, names="abc")
    np.testing.assert_allclose(ek.predict("external.keras", "new").values, expected, atol=1e-4)
    assert f"{name}: the statistics" in capsys.readouterr().err


def test_without_labels_a_model_that_rescales_its_inputs_gets_bytes(dataset_path, capsys):
    model = make_image_model((64, 64, 3))
    images = ek.load_images(dataset_path / "test")
    expected = to_numpy(model(images.pixels(64)[:].astype("float32")))
    np.testing.assert_allclose(ek.predict(model, images).values, expected, atol=1e-5)
    message = capsys.readouterr().err
    assert "pixels" not in message and "numbered from 0" in message


@on_one_backend
def test_without_labels_conventions_that_disagree_are_rejected(swatch_path):
    path = save_swatch_model("external.keras", convention="-1..1")
    with pytest.raises(ek.InputError, match=r"for \d+ of 72 images. State its `input_range`"):
        ek.predict(path, swatch_path / "classes")
    with pytest.raises(ek.InputError, match="synthetic images. State its `input_range`"):
        ek.build_ensemble([path])
    predictions = ek.predict(ek.Member(path, input_range=(-1, 1)), swatch_path / "classes")
    assert predictions.labels == [image_id.split("/")[0] for image_id in predictions.ids]


@on_one_backend
def test_without_labels_conventions_that_agree_are_accepted(swatch_path, capsys):
    model = make_constant_model([0, 1], "softmax", (8, 8, 3))
    assert set(ek.predict(model, swatch_path / "classes").labels) == {"1"}
    assert "give the same predicted labels" in capsys.readouterr().err


@on_one_backend
def test_weighted_ensemble_with_a_run_on_files_requires_each_normalization(run):
    path = save_swatch_model("external.keras", range(3), "0..1")
    with pytest.raises(ek.InputError, match="State its `input_range`"):
        ek.WeightedEnsemble([run, path])
    x = make_swatches(6, class_count=3)[0].astype("float32")
    expected = to_numpy(keras.saving.load_model(path)(x / 255))
    ensemble = ek.WeightedEnsemble([run, ek.Member(path, input_range=(0, 1))], [0, 1])
    np.testing.assert_allclose(to_numpy(ensemble(x)), expected, atol=1e-4)


@on_one_backend
def test_arrays_reach_a_model_unchanged(capsys):
    model = keras.saving.load_model(save_swatch_model("m.keras", convention="0..1"))
    x, y = make_swatches(12)
    assert ek.evaluate("m.keras", x / 255, y).accuracy.value == 1
    assert to_numpy(ek.build_ensemble([model])(x / 255)).argmax(axis=1).tolist() == y.tolist()
    assert not capsys.readouterr().err


@on_one_backend
def test_commands_take_class_names_and_a_convention():
    save_swatch_model("m.h5", range(3), "(caffe) read as BGR")
    for index, image in enumerate(make_swatches(3)[0]):
        write_image(f"photos/{index}.png", image)
    Path("empty.txt").touch()
    Path("labels.txt").write_text("0 ant\n1 honey bee\n2 cow\n")
    command = ["predict", "m.h5", "photos", "--force"]
    command += ["--preprocessing", "m.h5", "caffe", "--channel-order", "m.h5", "bgr"]
    for names in ("ant, honey bee,cow", "labels.txt"):
        assert not run_command(*command, "--class-names", "m.h5", names).exit_code
        rows = csv.DictReader(Path("predictions.csv").read_text().splitlines())
        assert [row["label"] for row in rows] == ["ant", "honey bee", "cow"]
    assert "state its --class-names" in run_command(*command).stderr
    for names, message in {
        "a,b": "3 classes, but 2 names were given",
        "a,b,a": "distinct",
        "empty.txt": "empty.txt is empty",
        "label.txt": "label.txt does not exist",
    }.items():
        result = run_command("build", "--members", "m.h5", "--class-names", "m.h5", names)
        assert message in result.stderr


@on_one_backend
def test_commands_name_their_options_for_a_file_that_does_not_load():
    class UnregisteredLayer(layers.Identity):
        pass

    for layer, flag in [
        (UnregisteredLayer(), "--import"),
        (layers.Lambda(lambda x: x), "--no-safe-mode"),
    ]:
        make_image_model(first=[layer]).save("m.keras")
        assert flag in run_command("build", "--members", "m.keras").stderr
    assert not run_command("build", "--members", "m.keras", "--no-safe-mode").exit_code


def test_input_range_for_a_model_without_a_channel_axis():
    model = keras.Sequential([keras.Input((28, 28)), layers.Flatten(), layers.Dense(3, "softmax")])
    model.save("m.keras")
    result = run_command("build", "--members", "m.keras", "--input-range", "m.keras", 0, 1)
    assert not result.exit_code
    x = make_images(2, 28)[0][..., :1].astype("float32")
    built = keras.saving.load_model("ensemble.keras")
    np.testing.assert_allclose(to_numpy(built(x)), to_numpy(model(x[..., 0] / 255)), atol=1e-5)
    for stated in ({"preprocessing": "torch"}, {"channel_order": "bgr"}):
        with pytest.raises(ek.InputError, match="takes grayscale images"):
            ek.build_ensemble([ek.Member(model, **stated)])
