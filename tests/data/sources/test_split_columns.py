"""Columns that assign rows to splits."""

import pytest

from keras_ensemblekit import InputError, load_images
from tests.support.tables import load_columns


@pytest.mark.parametrize(
    ("header", "cells", "test_ids"),
    [
        ("split", ["train", "Train", "valid", "test"], ["im3"]),
        ("Usage", ["Training", "PublicTest", "Training", "PrivateTest"], ["im1", "im3"]),
        ("set", ["val", "train", "train", "train"], ["im0"]),
        ("is_valid", ["False", "True", "False", "False"], ["im1"]),
        ("is_training_image", [1, 1, 0, 1], ["im2"]),
    ],
)
def test_a_split_column_is_rejected_until_it_is_passed(header, cells, test_ids):
    rows = [f"{index % 2};{1 - index % 2};{cell}" for index, cell in enumerate(cells)]
    with pytest.raises(InputError, match=f'`split_column="{header}"`'):
        load_columns(f"cat;dog;{header}", rows)
    images = load_images("train.csv", split_column=header)
    assert images.test_split.ids == test_ids
    assert sorted(images.ids + test_ids) == ["im0", "im1", "im2", "im3"]
    assert images.class_names == images.test_split.class_names == ["cat", "dog"]


def test_labels_may_be_named_like_splits():
    images = load_columns("bus;car;train", ["1;0;1", "0;1;0"])
    assert images.class_names == ["bus", "car", "train"]
    assert load_columns("is_valid", [0, 1], label_column="is_valid").class_names == ["0", "1"]


@pytest.mark.parametrize(
    ("cells", "message"), [(["0", "2"], "must contain train"), (["test", "test"], "every row")]
)
def test_an_invalid_split_column_is_rejected(cells, message):
    with pytest.raises(InputError, match=message):
        load_columns("label;part", [f"a;{cell}" for cell in cells], split_column="part")
