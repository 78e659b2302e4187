"""The commands, as a user types them."""

import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import click
import cv2
import keras
import numpy as np
import pytest
from click.testing import CliRunner

import keras_ensemblekit as ek
from keras_ensemblekit.cli import main
from tests.support.images import make_images, write_class_directories
from tests.support.models import make_image_model, to_numpy
from tests.support.processes import run_python

SMALL_JOB = "--folds 2 --epochs 3 --image-size 8 --batch-size 8"
CNN_JOB = f"{SMALL_JOB} --model cnn"
CUSTOM_JOB = f"{SMALL_JOB} --model custom.py:tiny_model"


def run_command(line, succeeds=True):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result


@pytest.fixture(autouse=True)
def copy_dataset(reset_global_state, dataset_path):
    shutil.copytree(dataset_path, ".", dirs_exist_ok=True)
    Path("custom.py").write_text("from tests.support.models import tiny_model")
    sys.modules.pop("custom", None)


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_every_option_has_help_and_every_command_an_example(command):
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    assert [option.name for option in options if option.hidden or not option.help] == []
    help_text = run_command(f"{command.name} --help").stdout
    assert re.search(rf"^ +ensemblekit {command.name}\b", help_text, re.M)


@pytest.mark.slow
def test_help_imports_no_large_library():
    code = """
import sys
from keras_ensemblekit.cli import main
main(["train", "--help"], standalone_mode=False)
assert not {"keras", "numpy", "cv2"} & set(sys.modules)
"""
    assert "--folds" in run_python(code).stdout


@pytest.mark.slow
def test_preview_and_argument_errors_do_not_import_keras():
    Path("invalid.keras").write_text("text")
    make_image_model().save("model.keras")
    invalid_lines = [
        "train nowhere --output run",
        "train train --output test",
        "train train --output run --freeze",
        "train train --output run --model absent.py:make",
        "train train --output run --model custom.py",
        "train train --output run --model custom.py:tiny_model --l2 0.1",
        "train train --output run --dropout 2",
        "train train --output run --test test --test-fraction 0.1",
        "build --members invalid.keras",
        "build --members model.keras --weights 1,2",
        "build --members model.keras --tta sideways",
        "build --members model.keras --metric unknown",
        "build --members model.keras --output model.pt",
        "build --members model.keras --int8",
        "predict model.keras test --outputs model.keras unknown",
        "predict model.keras test --like absent.csv",
        "evaluate model.keras test/red",
    ]
    run_python(f"""
import sys
from click.testing import CliRunner
from keras_ensemblekit.cli import main

for line in ["preview train", *{invalid_lines}]:
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == (line != "preview train"), (line, result.output)
    assert not {{"keras", "tensorflow"}} & set(sys.modules), line
""")


def test_train_build_predict_and_evaluate():
    assert (
        "18 held-out test images"
        in run_command(f"train train --output a {CUSTOM_JOB} --test test").stdout
    )
    assert "still missing" in run_command(f"train train --output b {CNN_JOB} --fold 1").stdout
    summary = run_command(f"train train --output b {CNN_JOB} --fold 0").stdout
    assert re.search("out.of.fold", summary, re.I)
    leaderboard = run_command("build --members a b --tta horizontal").stdout
    assert "fitted weights" in leaderboard and "b (cnn, 8 px, 3 epochs" in leaderboard
    run_command("predict ensemble.keras test --probabilities")
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert list(rows[0]) == ["id", "label", "blue", "green", "red"]
    assert [row["id"].split("/")[0] for row in rows] == [row["label"] for row in rows]
    output = run_command("evaluate ensemble.keras test --json --report scores.html").stdout
    scores = json.loads(output)
    assert (scores["accuracy"], scores["images"]) == (1, 18)
    assert len(list(Path().glob("**/*.html"))) == 4


@pytest.mark.slow
def test_test_split_is_excluded_from_training():
    run_command(
        f"train train --output run {CNN_JOB} --test-fraction 0.25 --no-batch-norm --l2 0.01"
    )
    training_images, test_images = ek.load_images("train").split(0.25)
    assert ek.Run("run").ids.tolist() == list(training_images.ids)
    assert len(training_images) + len(test_images) == 48
    message = f"{len(training_images)} of these 48 images, or their groups, were used to train"
    assert message in run_command("evaluate run train").stdout


@pytest.mark.slow
def test_force_replaces_a_run_and_its_report():
    line = f"train train --output run {CUSTOM_JOB}"
    run_command(line)
    assert "pass --force" in run_command(line, succeeds=False).stderr
    previous_report = Path("run/report.html").read_text()
    run_command(f"{line} --force --extra-data test")
    assert len(ek.Run("run").fingerprints) == 48 + 18
    assert Path("run/report.html").read_text() != previous_report
    assert ek.evaluate("run/ensemble.keras", "test").seen == 18


@pytest.mark.slow
def test_build_replaces_only_the_report_of_its_own_file(run):
    members = " ".join(map(str, run.model_paths))
    Path("report.html").write_text("user's page")
    for _ in range(2):
        assert "18 images" in run_command(f"build --members {members} --data test --force").stdout
    assert sorted(map(str, Path().glob("*.html"))) == ["ensemble-report.html", "report.html"]
    run_command(f"build --members {members} --force")
    assert [path.read_text() for path in Path().glob("*.html")] == ["user's page"]


@pytest.mark.slow
def test_parallel_jobs_match_one_process():
    run_command(f"train train --output serial {CUSTOM_JOB}")
    run_command(f"train train --output parallel {CUSTOM_JOB} --jobs 2")
    expected = ek.Run("serial").oof_predictions
    np.testing.assert_allclose(ek.Run("parallel").oof_predictions, expected, atol=1e-4)


@pytest.mark.slow
def test_import_option_registers_custom_layers():
    Path("custom_layers.py").write_text("import keras\nclass Custom(keras.layers.Identity): pass")
    run_python(
        "from tests.support.models import make_image_model; from custom_layers import Custom\n"
        "make_image_model(first=[Custom()]).save('model.keras')"
    )
    assert "--import" in run_command("predict model.keras test", succeeds=False).stderr
    run_command("predict model.keras test --import custom_layers.py")
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 18


def test_messages_name_flags_in_the_command_and_keywords_in_python():
    with pytest.raises(ek.InputError, match="`test` or `test_fraction`"):
        ek.train("train", "run", test="test", test_fraction=0.2)
    line = "train train --output run --test test --test-fraction 0.2"
    assert "--test or --test-fraction" in run_command(line, succeeds=False).stderr


@pytest.mark.slow
def test_build_needs_only_members():
    models = [make_image_model(first=[ek.RandomErasing()]), make_image_model()]
    for index, model in enumerate(models, 1):
        model.save(f"m{index}.keras")
    code = (
        "from keras_ensemblekit.cli import main; main('build --members m1.keras m2.keras'.split())"
    )
    messages = run_python(code, TF_CPP_MIN_LOG_LEVEL="3").stderr.splitlines()
    prefixes = ["Using the", "Using equal", "m1.keras does not name", "m2.keras does not name"]
    assert [line[: len(text)] for line, text in zip(messages, prefixes, strict=True)] == prefixes
    x = make_images(2, 8)[0].astype("float32")
    expected = np.mean([to_numpy(model(x)) for model in models], axis=0)
    actual = to_numpy(keras.saving.load_model("ensemble.keras")(x))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_evaluate_accepts_the_task_option_that_its_error_recommends():
    paths = sorted(Path("test").rglob("*.png"))
    rows = [f"{path},{tag}" for path in paths for tag in (path.parent.name, "photo")]
    Path("tags.csv").write_text("\n".join(["image,label", *rows]))
    run_command("train tags.csv --output run --task multilabel " + CNN_JOB)
    assert "--task multilabel" in run_command("evaluate run tags.csv", succeeds=False).stderr
    output = run_command("evaluate run tags.csv --task multilabel --json").stdout
    assert json.loads(output)["images"] == 18


def test_preview_writes_an_image():
    run_command("preview train --augment strong")
    assert cv2.imread("preview.png").std() > 10


@pytest.mark.slow
def test_demo_classifies_unseen_digits():
    assert "test images" in run_command("demo --output demo").stdout
    test_images = ek.load_images("demo/digits").split(0.25)[1]
    evaluation = ek.evaluate("demo/ensemble.keras", test_images)
    assert evaluation.seen == 0 and evaluation.accuracy.value > 0.97


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --output run", "nowhere does not exist"),
        ("train empty --output run", "has no images"),
        ("train one --output run", "one class only"),
        ("train . --output ../run", "contains splits (test, train), not classes. Use train"),
        ("train train --output train/run", "into the data"),
        ("train train --output test", "is not a run"),
        ("train train --output run --test train", "a duplicate or their group in the test data"),
        ("train train --output run --test-fraction 0.001", "at least 2 of the 48 images"),
        ("train train --output run --group-column patient", "needs a label table"),
        ("train train --output run --freeze", "needs a pretrained network"),
        ("train train --output run --model missing.py:make", "does not exist"),
        ("train train --output run --model cnn --fold 7", "indices in [0, 4]"),
        ("build --members invalid.keras", "not a Keras model"),
        ("build --members invalid.keras --output invalid.keras", "already exists"),
        ("build --members invalid.keras --weights 1,2", "1 non-negative number"),
        ("predict invalid.keras test --output invalid.keras", "already exists"),
        ("evaluate invalid.keras test/red", "no labels"),
        ("preview train --output train/preview.png", "into the data"),
        ("demo --output invalid.keras", "already exists"),
    ],
)
@pytest.mark.slow
def test_invalid_input_gives_one_message_and_changes_no_file(line, message):
    Path("empty").mkdir()
    Path("invalid.keras").write_text("text")
    write_class_directories("one", *make_images(4, classes=1))
    paths_before = sorted(Path().rglob("*"))
    assert message in run_command(line, succeeds=False).stderr.splitlines()[-1]
    assert sorted(Path().rglob("*")) == paths_before
    assert Path("invalid.keras").read_text() == "text"


@pytest.mark.slow
def test_unknown_backend_gives_one_message():
    code = "from keras_ensemblekit.cli import main; main(['demo'])"
    [message] = run_python(code, check=False, KERAS_BACKEND="unknown").stderr.splitlines()
    assert "Set KERAS_BACKEND" in message
