"""Runs and model files of every format open whole, and unfinished runs resume."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.saving import model_file
from tests.support.directories import read_public_files
from tests.support.format_recipes import (
    FORMAT_1,
    FORMAT_2,
    FORMAT_3,
    fit_augmented,
    fit_built_in,
    fit_monitored,
    model_with_our_layers,
    write_photos,
)
from tests.support.models import to_numpy

# A run is resumed only on the backend that started it.
tensorflow_only = pytest.mark.backend("tensorflow")


def test_format_1_opens_whole():
    run, expected = ek.Run(FORMAT_1 / "run"), np.load(FORMAT_1 / "expected.npz")
    assert run.class_names == ["blue", "green", "red"]
    assert (run.num_folds, len(run.fingerprints)) == (2, 12)
    for name in ("oof_predictions", "labels", "folds", "ids"):
        np.testing.assert_array_equal(getattr(run, name), expected[name])
    assert [len(history["val_loss"]) for history in run.histories] == [3, 3]
    file = FORMAT_1 / "ensemble.keras"
    rebuilt = ek.build_ensemble([file])
    assert rebuilt.class_names == run.class_names
    loaded = map(keras.saving.load_model, [file, FORMAT_1 / "own_layers.keras"])
    for model in (*loaded, rebuilt, ek.WeightedEnsemble([run])):
        np.testing.assert_allclose(to_numpy(model(expected["x"])), expected["y"], atol=1e-5)


def test_format_1_frozen_run_keeps_its_predictions():
    run, expected = ek.Run(FORMAT_1 / "frozen"), np.load(FORMAT_1 / "expected_runs.npz")
    np.testing.assert_array_equal(run.oof_predictions, expected["frozen_oof"])
    photos = write_photos()
    built = ek.build_ensemble([run], output="e.keras")
    assert (
        built.count_params() < 2 * model_file.load_model_file(run.model_paths[0])[0].count_params()
    )
    for model in (run, "e.keras"):
        predicted = ek.predict(model, photos).probabilities
        np.testing.assert_allclose(predicted, expected["frozen_predicted"], atol=1e-5)
    assert ek.evaluate(run, photos).seen == 18


@tensorflow_only
def test_format_1_unfinished_run_resumes(capsys):
    write_photos()
    shutil.copytree(FORMAT_1 / "half_finished", "run")
    stored_files = read_public_files("run")
    with pytest.raises(ek.InputError, match=r"differs in: augmentation\."):
        fit_augmented("run", augmentation="strong")
    assert read_public_files("run") == stored_files
    run = fit_augmented("run")
    assert "Fold 1: resuming after epoch 2" in capsys.readouterr().err
    expected = np.load(FORMAT_1 / "expected_runs.npz")["unbroken"]
    np.testing.assert_allclose(run.oof_predictions, expected, atol=1e-5)
    assert Path("run/oof.csv").exists() and not Path("run/.work").exists()
    assert ek.evaluate(run, "photos").accuracy.value == 1
    finished_files = read_public_files("run")
    fit_augmented("run")  # The rewritten manifest still matches the call.
    assert read_public_files("run") == finished_files


def test_format_1_run_of_a_built_in_model_is_rejected_and_kept():
    write_photos()
    shutil.copytree(FORMAT_1 / "built_in", "run")
    stored_files = read_public_files("run")
    with pytest.raises(ek.InputError, match="built-in models and frozen backbones have changed"):
        fit_built_in("run")
    assert read_public_files("run") == stored_files


@pytest.mark.parametrize(
    "directory",
    [FORMAT_2 / "frozen", FORMAT_2 / "two_models", FORMAT_3 / "two_models"],
    ids=["format_2_frozen", "format_2_two_models", "format_3_two_models"],
)
def test_finished_run_opens_whole(directory):
    run, expected = ek.Run(directory), np.load(directory.with_suffix(".npz"))
    assert run.is_complete and run.class_names == ["blue", "green", "red"]
    member_values = [model.get_predictions().values for model in run.models]
    ensemble_values = sum(
        float(weight) * values for weight, values in zip(run.model_weights, member_values)
    )
    np.testing.assert_array_equal(ensemble_values, expected["out_of_fold"])
    with (run.directory / "oof.csv").open() as file:
        assert run.predictions.labels == [row["predicted"] for row in csv.DictReader(file)]
    photos = write_photos()
    for model in (run, *run.directory.glob("ensemble.keras")):
        evaluation = ek.evaluate(model, photos)
        assert (evaluation.seen, evaluation.predictions.task) == (18, run.task)
        np.testing.assert_allclose(evaluation.predictions.values, expected["values"], atol=1e-4)
        assert evaluation.predictions.labels == expected["labels"].tolist()


@tensorflow_only
@pytest.mark.parametrize("directory", [FORMAT_2, FORMAT_3], ids=["format_2", "format_3"])
def test_unfinished_run_resumes(directory):
    write_photos()
    shutil.copytree(directory / "half_finished", "run")
    expected = np.load(directory / "half_finished.npz")["out_of_fold"]
    np.testing.assert_allclose(fit_augmented("run").oof_predictions, expected, atol=1e-5)


@tensorflow_only
def test_format_2_checkpoint_restores_the_overfit_monitor():
    write_photos()
    shutil.copytree(FORMAT_2 / "monitored", "run")
    run, expected = fit_monitored("run"), np.load(FORMAT_2 / "monitored.npz")
    np.testing.assert_allclose(run.histories[1]["val_loss"], expected["val_loss_1"], atol=1e-4)
    # The best epoch precedes the checkpoint, so only the monitor's state has those weights.
    np.testing.assert_allclose(run.oof_predictions, expected["out_of_fold"], atol=1e-5)


def test_format_2_model_file_keeps_its_fitted_thresholds():
    expected = np.load(FORMAT_2 / "thresholds.npz")
    predictions = ek.predict(FORMAT_2 / "thresholds.keras", write_photos())
    np.testing.assert_allclose(predictions.task.thresholds, expected["thresholds"])
    np.testing.assert_allclose(predictions.values, expected["values"], atol=1e-4)
    assert predictions.labels == expected["labels"].tolist()


@tensorflow_only
@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2])
def test_migrated_run_rejects_other_layers(directory):
    def make_other_model(num_classes, input_shape, total_steps):
        model = model_with_our_layers(num_classes, input_shape, total_steps)
        model.layers[2].offset = 0  # No weight shows this change.
        return model

    write_photos()
    shutil.copytree(directory / "half_finished", "run")
    with pytest.raises(ek.InputError, match="differs in: layers"):
        fit_augmented("run", model_fn=make_other_model)


def test_format_2_rejection_becomes_a_decision():
    shutil.copytree(FORMAT_2 / "two_models", "run")
    config = json.loads(Path("run/run.json").read_text())
    config["models"][1]["is_on_trial"] = True
    Path("run/run.json").write_text(json.dumps(config))
    Path("run/model-with-our-layers/dropped.txt").write_text("No gain.\n")
    run = ek.Run("run")
    decisions = [(decision.status, decision.reason) for decision in run.decisions]
    assert decisions == [("selected", ""), ("rejected", "No gain.")]
    assert [model.record.name for model in run.models] == ["tiny_model"]
    assert Path("run/model-with-our-layers/dropped.txt") in run.files
