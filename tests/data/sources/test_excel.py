"""Label tables in spreadsheets."""

from pathlib import Path

import openpyxl
import pytest

from keras_ensemblekit import InputError, load_images
from tests.support.tables import touch_images

ROWS = [["id", "label"], [7, 1], [8, 2]]


def load_workbook(**rows_by_sheet):
    touch_images("images", [7, 8])
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save("labels.xlsx")
    return load_images("labels.xlsx")


def test_the_sheet_that_lists_images_is_read_with_its_integers():
    images = load_workbook(notes=[["Collected in May"]], data=ROWS)
    assert (images.ids, images.class_names) == (["7", "8"], ["1", "2"])


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"train": ROWS, "test": ROWS}, "Several sheets.*train, test"),
        ({"data": [[], *ROWS[:2], [8, "#N/A"]]}, "'#N/A', a missing value, on line 4"),
        ({"data": [*ROWS, *[[]] * 4000, {"XFD": 1}]}, "cell XFD4004.*limit"),
        ({}, "empty"),
    ],
)
def test_invalid_workbooks_are_rejected_with_the_cause(sheets, message):
    with pytest.raises(InputError, match=message):
        load_workbook(**sheets)


def test_a_truncated_workbook_is_rejected():
    load_workbook(data=ROWS)
    Path("labels.xlsx").write_bytes(Path("labels.xlsx").read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be read as a spreadsheet"):
        load_images("labels.xlsx")
