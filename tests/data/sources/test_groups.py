"""Groups: from subject columns, from directories, and from patterns."""

import pytest

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.data.loading import to_image_set
from tests.support.tables import load_columns, load_table, touch_images

SUBJECTS = [f"P{index // 2}" for index in range(12)]


def load_with_columns(columns, **options):
    """Load a table of alternating labels and the given other columns."""
    rows = [";".join(map(str, row)) for row in zip("ab" * 6, *columns.values())]
    return load_columns(";".join(["label", *columns]), rows, **options)


@pytest.mark.parametrize(
    "header",
    ["Patient ID", "patientid", "pid", "lesion_id", "StudyInstanceUID", "subject", "group"],
)
def test_a_subject_column_gives_the_groups_by_default(header):
    images = load_with_columns({"Patient Age": [30, 41, 52] * 4, header: SUBJECTS})
    assert (images.groups.tolist(), images.unused_columns) == (SUBJECTS, ["Patient Age"])
    assert load_images("train.csv", no_groups=True).groups is None


def test_attributes_are_not_groups(capsys):
    attributes = {
        "Patient Age": [index // 2 for index in range(12)],
        "patient_sex": "FFMM" * 3,
        "person": [0, 0, 1] * 4,
        "annotator_id": [1, 1, 2] * 4,
        "annotation_id": range(12),
    }
    assert load_with_columns(attributes).groups is None
    assert "group_column" not in capsys.readouterr().err


def test_an_id_of_the_class_is_not_a_group():
    rows = [f"name{index // 2};{index // 2}" for index in range(12)]
    assert load_columns("label;person_id", rows).groups is None


def test_subjects_with_one_continuous_target_each_are_groups():
    rows = [f"{index // 2 + 20.5};{subject}" for index, subject in enumerate(SUBJECTS)]
    assert load_columns("label;patient_id", rows).groups.tolist() == SUBJECTS


def test_a_subject_column_is_not_a_candidate_for_the_labels():
    rows = [f"{subject};{label}" for subject, label in zip(SUBJECTS, "ab" * 6)]
    assert load_columns("patient_id;diagnosis", rows).class_names == ["a", "b"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [("tile_id", [1, 2, 3, 4, 5, 6] * 2), ("mouse", SUBJECTS), ("subject", [1, 2, 3] * 4)],
)
def test_a_possible_subject_column_is_rejected_until_the_user_chooses(header, cells):
    with pytest.raises(InputError, match=f'`group_column="{header}"`.*`no_groups=True`'):
        load_with_columns({header: cells})
    assert load_images("train.csv", group_column=header).groups.tolist() == list(map(str, cells))
    assert load_images("train.csv", no_groups=True).groups is None


def test_a_function_that_takes_a_path_names_load_images_for_the_keyword():
    load_with_columns({"mouse": SUBJECTS}, no_groups=True)
    with pytest.raises(InputError, match=r"`no_groups=True`.*\n.*`ek.load_images`"):
        to_image_set("train.csv")


def test_nested_identifiers_group_by_the_coarsest():
    images = load_with_columns({"lesion_id": range(12), "patient_id": SUBJECTS})
    assert images.groups.tolist() == SUBJECTS
    with pytest.raises(InputError, match="'study_id', 'patient_id'.*`group_column"):
        load_with_columns({"study_id": [1, 2, 3] * 4, "patient_id": SUBJECTS})


def test_numeric_spellings_are_one_group_within_and_across_tables():
    training = load_columns("label;patient_id", ["a;3", "b;003", "a;30"])
    test = load_columns("label;patient_id", ["a;3.0", "b;4.0"], "test.csv")
    assert (training.groups.tolist(), test.groups.tolist()) == (["3", "3", "30"], ["3", "4"])


@pytest.mark.parametrize(
    ("cell", "message"), [("", "empty on line 13.*`no_groups=True`"), ("p0", "'P0' and 'p0'")]
)
def test_invalid_subjects_are_rejected(cell, message):
    with pytest.raises(InputError, match=message):
        load_with_columns({"patient": [*SUBJECTS[:-1], cell]})


def test_subject_directories_give_the_groups_by_default():
    for directory in ("sick/patient1", "sick/patient2", "well/patient1", "well/patient2"):
        touch_images(f"data/{directory}", "a")
    expected = ["patient1", "patient2"] * 2
    images = load_images("data")
    assert (images.class_names, images.groups.tolist()) == (["sick", "well"], expected)
    assert load_images("data", no_groups=True).groups is None
    table = "".join(f"data/{name},{index // 2}\n" for index, name in enumerate(images.ids))
    assert load_table(table).groups.tolist() == expected


def test_a_directory_above_the_whole_dataset_is_not_a_subject():
    paths = [f"study2024/patient{index // 2}/{index}.jpg" for index in range(4)]
    groups = load_images(paths, labels=[0.5, 1.5, 2.5, 3.5]).groups
    assert groups.tolist() == ["patient0", "patient0", "patient1", "patient1"]


def test_classes_named_like_subjects_are_not_groups():
    for directory in ("person1", "person2"):
        touch_images(f"data/{directory}", "ab")
    assert load_images("data").groups is None


def test_numbered_subdirectories_are_rejected_until_the_user_chooses():
    for index in range(6):
        touch_images(f"data/{'ab'[index % 2]}/{8860 + index}", "xy")
    with pytest.raises(InputError, match=r"`group_pattern`.*`no_groups=True`"):
        load_images("data")
    groups = load_images("data", group_pattern="^[^/]+/([^/]+)").groups
    assert groups.tolist() == [str(8860 + index) for index in (0, 2, 4, 1, 3, 5) for _ in "xy"]
    assert load_images("data", no_groups=True).groups is None


def test_group_pattern_on_file_names():
    touch_images("data/a", ["t01_x", "t1_y"])
    touch_images("data/b", ["t2_x"])
    assert load_images("data", group_pattern=r"t(\d+)_").groups.tolist() == ["1", "1", "2"]
    with pytest.raises(InputError, match="no group in t1_y.jpg"):
        load_images("data", group_pattern=r"t(\d+)_x")
    with pytest.raises(InputError, match="only one of"):
        load_images("data", group_pattern="t", no_groups=True)


def test_roboflow_versions_of_a_photo_are_one_group():
    touch_images("data/a", ["x_jpg.rf.1f", "x_jpg.rf.2e", "y_jpg.rf.3d"])
    first, second, third = load_images("data").groups
    assert first == second != third
