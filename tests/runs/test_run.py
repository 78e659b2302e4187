"""Reading a run, and resuming one that trains a Keras model."""

import csv
import json
import platform
import shutil
from pathlib import Path
from unittest.mock import Mock

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.runs.manifest import FORMAT_VERSION, Manifest
from keras_ensemblekit.training import cross_validation
from tests.support.format_recipes import FORMAT_1
from tests.support.images import make_blobs
from tests.support.models import make_dense_model_fn, make_stateful_model
from tests.support.processes import run_python

KILLED_JOB = """
import os
from tests.runs.test_run import train
train("run", lambda: os.kill(os.getpid(), 9))
"""


class Interrupter(keras.callbacks.Callback):
    """Calls `interrupt` in the middle of the third epoch of the second fold."""

    def __init__(self, directory, interrupt):
        super().__init__()
        # A mock is opaque to the fingerprint, which would otherwise cover `interrupt`.
        self._interrupt = Mock(
            side_effect=lambda: interrupt and Path(directory, "fold_0").exists() and interrupt()
        )

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (2, 1):
            self._interrupt()


def train(directory, interrupt=None, model_fn=make_stateful_model, data=None, **options):
    # It stops each fold after the fifth epoch, but only if its counter is restored.
    stopping = keras.callbacks.EarlyStopping(min_delta=9, patience=4, restore_best_weights=False)
    callbacks = [Interrupter(directory, interrupt), stopping]
    options = {"epochs": 7, "batch_size": 8, "verbose": 0, "callbacks": callbacks, **options}
    trainer = ek.KFoldTrainer(model_fn, 2, directory=directory)
    return trainer.fit(*(data or make_blobs()), **options)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("uninterrupted"))


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "cause", ["ctrl-c", pytest.param("kill", marks=pytest.mark.slow), "full disk"]
)
def test_resumed_run_equals_uninterrupted_run(cause, uninterrupted, monkeypatch, capsys):
    def write_half_a_file(model, path, metadata):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:

        def fill_disk():
            patch.setattr(cross_validation, "save_with_metadata", write_half_a_file)

        if cause == "kill":
            assert run_python(KILLED_JOB, check=False).returncode == -9
        else:
            with pytest.raises((KeyboardInterrupt, OSError)):
                train("run", raise_keyboard_interrupt if cause == "ctrl-c" else fill_disk)
    with pytest.raises(ek.InputError, match="fold 1 is missing"):
        ek.build_ensemble(["run"])
    shutil.move("run", "moved")
    resumed = train("moved", verbose="auto")
    assert f"resuming after epoch {5 if cause == 'full disk' else 2}" in capsys.readouterr().err
    np.testing.assert_allclose(resumed.oof_predictions, uninterrupted.oof_predictions, atol=1e-6)
    np.testing.assert_allclose(
        resumed.histories[1]["loss"], uninterrupted.histories[1]["loss"], atol=1e-6
    )
    assert not resumed.directory.joinpath(".ensemblekit/work").exists()


def test_other_settings_are_rejected_by_name(uninterrupted):
    def make_wider_model(num_classes, input_shape, total_steps):
        return make_stateful_model(num_classes + 1, input_shape, total_steps)

    expected = uninterrupted.oof_predictions
    for name, change in {
        r"epochs \(7 then, 8 now\)": {"epochs": 8},
        "data": {"data": make_blobs(seed=1)},
        "groups": {"groups": np.arange(60) // 2},
        "layers": {"model_fn": make_wider_model},
        "callbacks": {"callbacks": []},
    }.items():
        with pytest.raises(ek.InputError, match=f"differs in: {name}"):
            train(uninterrupted.directory, **change)
    np.testing.assert_array_equal(train(uninterrupted.directory).oof_predictions, expected)


def test_early_stopping_is_a_caveat_of_the_score(uninterrupted):
    [caveat] = ek.Run(uninterrupted.directory).predictions.caveats
    assert "make_stateful_model" in caveat.message


def test_thresholds_are_fitted_on_other_folds_than_they_score(rng):
    x = rng.normal(size=(120, 4)).astype("float32")
    y = (x[:, :3] + rng.normal(size=(120, 3)) > 1).astype("float32")
    model_fn = make_dense_model_fn(3, "sigmoid", "binary_crossentropy")
    run = ek.KFoldTrainer(model_fn, 3, directory="run").fit(x, y, epochs=5, metric="f2", verbose=0)
    with Path("run/oof.csv").open() as file:
        assert run.predictions.labels == [row["predicted"] for row in csv.DictReader(file)]
    assert (run.predictions.decisions != run.task.predict_labels(run.predictions.values)).any()


def test_manifest_has_the_documented_keys(uninterrupted):
    config = json.loads((uninterrupted.directory / "run.json").read_text())
    [model], [decision] = config["models"], config["decisions"]
    expected_keys = [
        "format_version original_format_version written_by versions settings task preparation "
        "decisions models results",
        "num_folds seed backend data folds extra_data test_data sample_weight target_accuracy",
        "name status reason requested time_limit reduction",
        "name directory output_type image_size shares_backbone overrides fingerprint",
    ]
    sections = [config, config["settings"], decision, model]
    assert [" ".join(section) for section in sections] == expected_keys
    assert config["format_version"] == 3 and ek.__version__ in config["written_by"]
    assert config["versions"] == {"python": platform.python_version(), "keras": keras.__version__}
    assert model["fingerprint"]["settings"]["epochs"] == 7
    assert json.loads(json.dumps(Manifest.from_config(config).get_config())) == config
    for name in ("oof.csv", "suspects.csv"):
        with (uninterrupted.directory / name).open() as file:
            assert {row["id"] for row in csv.DictReader(file)} <= set(uninterrupted.ids)


def read_run(directory):
    run = ek.Run(directory)
    assert len(run.scores) == len(run.histories) == 2
    return run.oof_predictions, run.ids, run.labels, run.folds


def generate_damaged_files(source, rng):
    manifest = json.loads((source / "run.json").read_text())
    for key in manifest:
        for value in (None, -1, 10**9, "x", [], {"num_folds": 3}):
            yield "run.json", json.dumps({**manifest, key: value}).encode()
    yield "run.json", b"[" * 100_000
    for name in ("run.json", "rows.npz", "fold_0/predictions.npy", "fold_0/history.json"):
        content = (source / name).read_bytes()
        for offset in rng.integers(len(content), size=20):
            yield name, content[:offset]
            yield name, content[:offset] + rng.bytes(1) + content[offset + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("format_version", [1, FORMAT_VERSION])
def test_damage_is_rejected_or_changes_nothing_else(format_version, uninterrupted, rng):
    source = FORMAT_1 / "run" if format_version == 1 else uninterrupted.directory
    shutil.copytree(source, "run")
    expected_predictions, *expected_columns = read_run("run")
    cases, rejected_count = list(generate_damaged_files(source, rng)), 0
    for name, content in cases:
        Path("run", name).write_bytes(content)
        try:
            predictions, *columns = read_run("run")
        except ek.InputError:
            rejected_count += 1
        else:
            np.testing.assert_equal(columns, expected_columns)
            # A .npy file has no checksum, so one of its values may have changed.
            assert np.sum(predictions != expected_predictions) <= name.endswith(".npy")
        shutil.copy(source / name, Path("run", name))
    assert len(cases) / 2 < rejected_count < len(cases)


def test_newer_format_is_rejected():
    Path("run.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(ek.InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        ek.Run(".")
