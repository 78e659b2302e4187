"""Applying the report's label corrections while loading."""

from pathlib import Path

import pytest

from keras_ensemblekit import InputError, load_images
from tests.support.tables import load_columns, touch_images


def write_corrections(*rows):
    Path("corrections.csv").write_text("\n".join(["id,label,corrected_label", *rows]))
    return "corrections.csv"


@pytest.mark.parametrize(
    ("header", "rows", "correction", "expected"),
    [
        ("y", ["a", "b", "a"], "im0,a,b", [1, 1, 0]),
        ("a;b", ["1;0", "0;1"], "im1,b,a", [0, 0]),
        ("y", ["x y|z", "x y", "z"], "im1,x y,x y|z", [[1, 1], [1, 1], [0, 1]]),
        ("y", ["b a", "a", "b"], "im0,a b,", [[0, 0], [1, 0], [0, 1]]),
        ("a;b;c", ["1;1;0", "0;0;1"], "im1,c,a c", [[1, 1, 0], [1, 0, 1]]),
        ("y", ["0.50", "1.25", "3"], "im0,0.5,7.75", [[7.75], [1.25], [3]]),
        ("y", ["=a", "b"], "im1,b,'=a", [0, 0]),
    ],
)
def test_corrections_replace_labels_of_every_task(header, rows, correction, expected):
    images = load_columns(header, rows, corrections=write_corrections(correction))
    assert images.labels.tolist() == expected
    assert images[:1].labels.tolist() == expected[:1]


def test_the_dataset_is_not_modified_and_reviews_are_kept(capsys):
    touch_images("data/cat", "abc")
    touch_images("data/dog", "d")
    touch_images("data/fox", "e")
    rows = ["cat/a.jpg,cat,dog", "cat/b.jpg,cat,cat", "cat/c.jpg,fox,dog", "cat/z.jpg,cat,dog"]
    images = load_images("data", corrections=write_corrections(*rows))
    assert images.labels.tolist() == [1, 0, 0, 1, 2]
    assert images.select(["dog"]).ids == ["cat/a.jpg", "dog/d.jpg"]
    assert [",".join(correction) for correction in images[:1].corrections] == rows
    log = capsys.readouterr().err
    assert "not in the data: cat/z.jpg" in log and "relabeled: cat/c.jpg" in log
    assert load_images("data").labels.tolist() == [0, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("row", "message"), [("im0,a,c", "'c'.*does not fit"), ("x,a,b", "No id.*'im0'")]
)
def test_corrections_for_other_data_are_rejected(row, message):
    with pytest.raises(InputError, match=message):
        load_columns("y", "ab", corrections=write_corrections(row))


def test_another_table_is_rejected_as_corrections():
    with pytest.raises(InputError, match="must have the columns"):
        load_columns("y", "ab", corrections="train.csv")
