"""`predict` and `evaluate` with thresholds, embeddings, exports and a baseline."""

import csv
import json
import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.cli import main
from keras_ensemblekit.ensembles.ood.detector import OodDetector
from keras_ensemblekit.runs import layout
from tests.support.images import CLASS_NAMES, make_images, write_class_directories, write_image
from tests.support.models import make_image_model, to_numpy
from tests.support.processes import REPOSITORY_PATH, run_python

on_tensorflow = pytest.mark.backend("tensorflow")
OOD_COUNT = 4


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def read_table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture(scope="module")
def frozen_run(dataset_path, tmp_path_factory):
    """Linear probes on a random backbone that is wide enough to be quantized."""
    keras.utils.set_random_seed(0)
    body = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(128, "relu")]
    backbone = keras.Sequential([keras.Input((8, 8, 3)), *body])
    trainer = ek.KFoldTrainer(
        ek.Classifier(), 3, directory=tmp_path_factory.mktemp("frozen") / "run"
    )
    return trainer.fit(dataset_path / "train", backbone=backbone, verbose=0)


@pytest.fixture(scope="module")
def mixed_images(tmp_path_factory):
    """12 images like the training images, followed by `OOD_COUNT` far darker ones."""
    directory = tmp_path_factory.mktemp("mixed")
    images = make_images(12 + OOD_COUNT, seed=5)[0]
    images[-OOD_COUNT:] //= 4
    for index, image in enumerate(images):
        write_image(directory / f"{index:02}.png", image)
    return directory


@pytest.fixture(scope="module")
def exports(run, tmp_path_factory):
    """A directory with `model.onnx` and `model.tflite`, which have both thresholds."""
    pytest.importorskip("tf2onnx", reason="needs the [export] extra")
    directory = tmp_path_factory.mktemp("exports")
    for name in ("model.onnx", "model.tflite"):
        ek.build_ensemble([run], output=directory / name, target_accuracy=0.8)
    return directory


def test_details_flag_out_of_distribution_images(run, mixed_images):
    result = run_command("predict", run.directory, mixed_images)
    assert list(read_table("predictions.csv")[0]) == ["id", "label"]
    assert re.search(r"[45] of 16 images are flagged .* --details shows which", result.stderr)
    run_command("predict", run.directory, mixed_images, "--details", "--force")
    rows = read_table("predictions.csv")
    assert list(rows[0]) == ["id", "label", "confidence", "ood_score", "is_ood", "is_accepted"]
    assert {(row["is_ood"], row["is_accepted"]) for row in rows[-OOD_COUNT:]} == {("True", "False")}


def test_ood_score_survives_building_and_rebuilding(run, mixed_images):
    expected = ek.predict(run, mixed_images, embeddings=True)
    detector = OodDetector.load(run.directory / layout.OOD_DETECTOR)
    scores = detector.compute_scores(expected.embeddings)
    np.testing.assert_allclose(expected.details["ood_score"], scores, rtol=1e-3)
    assert len(ek.build_ensemble([run], output="first.keras").outputs) == 1
    other = ek.Member(make_image_model(), class_names=CLASS_NAMES)
    ek.build_ensemble([other, "first.keras"], tta="horizontal", output="second.keras")
    actual = ek.predict("second.keras", mixed_images, embeddings=True)
    np.testing.assert_allclose(actual.details["ood_score"], scores, rtol=1e-3)
    np.testing.assert_array_equal(actual.details["is_ood"], expected.details["is_ood"])
    np.testing.assert_allclose(actual.embeddings, expected.embeddings, atol=1e-5)


def test_detector_of_a_frozen_backbone_uses_all_embeddings(frozen_run, dataset_path, mixed_images):
    detector = OodDetector.load(frozen_run.directory / layout.OOD_DETECTOR)
    embeddings = ek.predict(frozen_run, dataset_path / "train", embeddings=True).embeddings
    np.testing.assert_allclose(detector.mean, embeddings.mean(axis=0), atol=1e-4)
    is_ood = ek.predict(frozen_run, mixed_images).details["is_ood"]
    assert is_ood[-OOD_COUNT:].all() and is_ood[:-OOD_COUNT].sum() <= 1


@on_tensorflow
@pytest.mark.parametrize("path", ["int8.onnx", "int8.tflite"])
def test_int8_export_flags_the_same_kind_of_images(frozen_run, mixed_images, path):
    pytest.importorskip("tf2onnx", reason="needs the [export] extra")
    ek.build_ensemble([frozen_run], output=path, int8=True)
    is_ood = ek.predict(path, mixed_images).details["is_ood"]
    assert is_ood[-OOD_COUNT:].all() and is_ood[:-OOD_COUNT].sum() <= 1


@pytest.mark.parametrize("structure", ["functional", "sequential", "feature_map", "backbone"])
def test_embedding_is_the_input_of_the_head(structure):
    inputs, convolution = keras.Input((8, 8, 3)), layers.Conv2D(5, 3)
    pooling, dense = layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")
    embedding = pooling(convolution(inputs))
    if structure == "functional":
        model = keras.Model(inputs, dense(embedding))
    else:
        body = {
            "sequential": [convolution, pooling],
            "feature_map": [keras.Model(inputs, convolution.output), pooling],
            "backbone": [keras.Model(inputs, embedding)],
        }
        model = keras.Sequential([keras.Input((8, 8, 3)), *body[structure], dense])
    x = make_images(2, 8)[0].astype("float32") / 255
    predictions = ek.predict(ek.build_ensemble([model]), x, embeddings=True)
    np.testing.assert_allclose(predictions.embeddings, to_numpy(pooling(convolution(x))), atol=1e-5)
    np.testing.assert_allclose(predictions.values, to_numpy(model(x)), atol=1e-5)


def test_embeddings_follow_the_order_of_the_table(run, mixed_images):
    run_command("predict", run.directory, mixed_images, "--embeddings", "all.npy")
    Path("sample.csv").write_text("id,label\n07,red\n02,red\n")
    options = ["--like", "sample.csv", "--embeddings", "two.npy", "--force"]
    run_command("predict", run.directory, mixed_images, *options)
    np.testing.assert_array_equal(np.load("two.npy"), np.load("all.npy")[[7, 2]])
    pooling_only = [keras.Input((8, 8, 3)), layers.GlobalAveragePooling2D(), layers.Softmax()]
    with pytest.raises(ek.InputError, match="no layer from which `embeddings` can be read"):
        ek.predict(keras.Sequential(pooling_only), np.zeros((1, 8, 8, 3)), embeddings=True)


@on_tensorflow
@pytest.mark.parametrize("name", ["model.onnx", "model.tflite"])
def test_export_predicts_as_its_run_does(exports, name, run, mixed_images, dataset_path):
    expected, actual = ek.predict(run, mixed_images), ek.predict(exports / name, mixed_images)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)
    np.testing.assert_allclose(actual.details["ood_score"], expected.details["ood_score"], 1e-3)
    np.testing.assert_array_equal(actual.details["is_ood"], expected.details["is_ood"])
    result = json.loads(
        run_command("evaluate", exports / name, dataset_path / "test", "--json").stdout
    )
    assert [caveat["code"] for caveat in result["caveats"]] == ["unchecked_overlap"]
    assert ek.evaluate(exports / name, dataset_path / "test").accuracy.value == 1


@on_tensorflow
@pytest.mark.slow
def test_commands_run_exports_without_importing_keras(exports, dataset_path):
    run_python(f"""
import sys
from keras_ensemblekit.cli import main
data, onnx, litert = {list(map(str, [dataset_path / "test", *sorted(exports.iterdir())]))}
main(["predict", onnx, data, "--details"], standalone_mode=False)
assert not {{"scipy.special", "scipy.stats", "matplotlib"}} & set(sys.modules)
main(["evaluate", litert, data, "--baseline", onnx, "--report", "r.html"], standalone_mode=False)
assert not {{"keras", "tensorflow"}} & set(sys.modules)
""")


@on_tensorflow
def test_options_that_an_export_cannot_honor_are_rejected(exports, mixed_images):
    path = exports / "model.onnx"
    Path("text.onnx").write_text("<html>")
    for arguments, message in {
        (path, "--embeddings", "e.npy"): "does not output --embeddings",
        (path, "--input-range", path, 0, 1): "records its classes and its preprocessing",
        (path, "--device", "gpu"): "An export runs on the CPU",
        ("text.onnx",): "is damaged, or is not an export",
        ("absent.tflite",): "does not exist",
    }.items():
        assert message in run_command("predict", arguments[0], mixed_images, *arguments[1:]).stderr
    with pytest.raises(ek.InputError, match="image files if the model is an export"):
        ek.predict(path, np.zeros((1, 8, 8, 3)))


@on_tensorflow
def test_export_of_format_2_is_migrated(exports, mixed_images):
    import onnx

    proto = onnx.load(exports / "model.onnx")
    del proto.graph.output[1:]
    properties = {
        "class_names": ["blue", "green", "red"],
        "task": {"name": "multiclass", "class_names": ["blue", "green", "red"], "is_named": True}
        | {"metric": None, "priors": None},
        "input_size": [8, 8],
        "preparation": {"antialias": True, "is_faithful": True, "deep_range": None},
    }
    onnx.helper.set_model_props(proto, {k: json.dumps(v) for k, v in properties.items()})
    onnx.save(proto, "old.onnx")
    expected = ek.predict(exports / "model.onnx", mixed_images)
    np.testing.assert_array_equal(ek.predict("old.onnx", mixed_images).values, expected.values)


@on_tensorflow
@pytest.mark.parametrize("is_external", [False, True])
def test_serving_example_in_the_docs_agrees_with_predict(
    exports, mixed_images, is_external, capsys
):
    page = (REPOSITORY_PATH / "docs/deploying.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", page, re.S)
    assert "keras" not in code
    if is_external:
        member = ek.Member(make_image_model((8, 10, 3)), class_names=CLASS_NAMES)
        ek.build_ensemble([member], output="model.onnx")
    else:
        shutil.copy(exports / "model.onnx", "model.onnx")
    answers = set()
    for image in ek.load_images(mixed_images).pixels(64)[-OOD_COUNT - 3 :]:
        write_image("photo.jpg", image)
        namespace = {}
        exec(code, namespace)
        expected = ek.predict("model.onnx", "photo.jpg")
        answer = expected.labels[0] if expected.details["is_accepted"][0] else "rejected"
        assert capsys.readouterr().out.strip() == answer
        np.testing.assert_allclose(namespace["values"], expected.values[0], atol=5e-3)
        answers.add(answer)
    assert ("rejected" in answers) != is_external


def test_baseline_may_lack_a_class(run, dataset_path):
    """The baseline is correct on its two classes, and cannot be correct on the third."""
    baseline = keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(1 / 255)])
    baseline.add(layers.GlobalAveragePooling2D())
    baseline.add(layers.Dense(2, "softmax"))
    baseline.set_weights([np.eye(3, 2), np.zeros(2)])
    baseline.save("old.keras")
    options = ["--baseline", "old.keras", "--class-names", "old.keras", "red,green", "--json"]
    result = run_command("evaluate", run.directory, dataset_path / "test", *options)
    comparison = json.loads(result.stdout)["comparison"]
    assert comparison["added_classes"] == ["blue"]
    differences = {score["images"]: score["difference"] for score in comparison["scores"]}
    assert differences[12]["value"] == 0
    assert differences[18]["value"] == pytest.approx(1 / 3) and differences[18]["low"] > 0


def test_multilabel_predictions_keep_the_separator_of_the_table():
    tags = ["Pleural Effusion|Mass", "Mass", "Pleural Effusion"]
    images, labels = make_images(12)
    write_class_directories("data", images, 0 * labels, ["images"])
    rows = [f"images/{index:03}.png,{tags[label]}" for index, label in enumerate(labels)]
    Path("data/labels.csv").write_text("\n".join(["file,findings", *rows]))
    model = make_image_model(classes=2, activation="sigmoid")
    model.layers[-1].bias.assign([50.0, 50.0])
    ek.build_ensemble([model], data="data/labels.csv", output="e.keras")
    run_command("predict", "e.keras", "data/images")
    assert {row["label"] for row in read_table("predictions.csv")} == {"Mass|Pleural Effusion"}


def test_report_cannot_replace_a_model(run, dataset_path):
    shutil.copy(run.model_paths[0], "m.keras")
    for command in (
        ["build", "--members", "m.keras", "--output", "e.keras", "--report", "./e.keras"],
        ["build", "--members", "m.keras", "--report", "m.keras"],
        ["evaluate", "m.keras", dataset_path / "test", "--report", "m.keras"],
    ):
        assert "--report would replace the model" in run_command(*command, "--force").stderr
    assert [path.name for path in Path().iterdir()] == ["m.keras"]
