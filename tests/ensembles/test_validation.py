"""Weights and thresholds are fitted only to samples that no member trained on."""

import csv
from pathlib import Path

import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.saving.metadata import read_metadata
from tests.support.images import CLASS_NAMES, make_images, write_image
from tests.support.models import tiny_model


def write_patient_table(directory, seed):
    """Write 24 images of 6 patients, and return them loaded with their groups."""
    rows = [("file", "label", "patient")]
    for index, (image, label) in enumerate(zip(*make_images(24, seed=seed))):
        write_image(directory / f"{index}.png", image)
        rows.append((f"{index}.png", CLASS_NAMES[label], f"p{index % 6}"))
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return ek.load_images(directory / "labels.csv", group_column="patient")


def fit_run(directory, images, **keywords):
    trainer = ek.KFoldTrainer(tiny_model, 2, directory=directory, **keywords)
    return trainer.fit(images, epochs=1, batch_size=8, image_size=8, verbose=0)


def get_caveat_codes(evaluation):
    return [caveat["code"] for caveat in evaluation.as_dict()["caveats"]]


@pytest.fixture(scope="module")
def grouped_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grouped")
    return fit_run(directory / "run", write_patient_table(directory / "data", seed=3))


def test_training_images_cannot_set_weights(dataset_path, run):
    for members in ([run], run.model_paths):
        with pytest.raises(ek.InputError, match="trained on 48 of the 48"):
            ek.build_ensemble(members, data=dataset_path / "train")
    model = ek.build_ensemble([run], data=dataset_path / "train", allow_seen_data=True)
    assert "training_overlap" in [caveat.code for caveat in model.leaderboard.predictions.caveats]


def test_images_that_set_the_weights_count_as_training_images(dataset_path, run):
    data = dataset_path / "test"
    ek.build_ensemble(run.model_paths, data=data, weights="score", output="fitted.keras")
    ek.build_ensemble(run.model_paths, data=data, weights="equal", output="equal.keras")
    assert ek.evaluate("fitted.keras", data).as_dict()["seen_images"] == 18
    assert ek.evaluate("equal.keras", data).seen == 0


def test_wrong_stated_pixel_range_is_flagged(dataset_path, run, capsys):
    """The same trained model is accurate on 0..255, and sees only black images on 0..1."""
    members = [
        ek.Member(run.model_paths[0], name="correct"),
        ek.Member(run.model_paths[0], name="wrong", input_range=(0, 1)),
    ]
    model = ek.build_ensemble(members, data=dataset_path / "test")
    assert "Near chance: wrong." in capsys.readouterr().err
    assert model.member_weights[0] > 0.9


def test_run_whose_folds_split_the_groups_of_another_is_rejected(grouped_run):
    paths = sorted((grouped_run.directory.parent / "data").glob("*.png"), key=lambda p: int(p.stem))
    ungrouped_run = fit_run("ungrouped", ek.load_images(paths, labels=CLASS_NAMES * 8))
    assert len(set(zip(np.arange(24) % 6, ungrouped_run.folds))) > 6
    for runs in ([grouped_run, ungrouped_run], [ungrouped_run, grouped_run]):
        with pytest.raises(ek.InputError, match=r"folds of \S*ungrouped split \d of the groups"):
            ek.build_ensemble(runs)
    assert ek.build_ensemble([grouped_run, ungrouped_run], weights="equal").leaderboard is None


def test_file_records_groups_and_evaluate_says_that_it_cannot_check_them(grouped_run):
    new_images = write_patient_table(Path("new"), seed=4)
    ek.build_ensemble([grouped_run], output="e.keras")
    assert read_metadata(Path("e.keras")).has_groups
    from_run, from_file = ek.evaluate(grouped_run, new_images), ek.evaluate("e.keras", new_images)
    assert (from_run.seen, get_caveat_codes(from_run)) == (24, ["training_overlap"])
    assert (from_file.seen, get_caveat_codes(from_file)) == (0, ["unchecked_groups"])


def test_confidence_threshold_is_stored_and_kept_only_while_it_holds(run, dataset_path, capsys):
    ek.build_ensemble([run], target_accuracy=0.8, output="e.keras")
    [threshold] = read_metadata(Path("e.keras")).postprocessors
    assert threshold.target_accuracy == 0.8 and threshold.accepted_fraction > 0.5
    assert "reach 80% accuracy" in capsys.readouterr().err
    assert ek.build_ensemble(["e.keras"]).ensemble.postprocessors == (threshold,)
    assert ek.build_ensemble(["e.keras"], tta="horizontal").ensemble.postprocessors == ()
    assert "does not hold for this ensemble" in capsys.readouterr().err

    unsupported = ek.build_ensemble([run], target_accuracy=0.999)
    assert "cannot support 99.9% accuracy" in capsys.readouterr().err
    assert not ek.predict(unsupported, dataset_path / "test").details["is_accepted"].any()
    with pytest.raises(ek.InputError, match="`target_accuracy` requires predictions"):
        ek.build_ensemble(["e.keras"], target_accuracy=0.8)
