"""Submissions, and the other tables that predictions are written to."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from keras_ensemblekit import InputError
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression
from tests.support.predictions import SIMULATORS, make_predictions

PETS = Multiclass(("cat", "dog")), [[0.75, 0.25], [0.125, 0.875]]
BINARY = Multiclass(("0", "1")), PETS[1]
THREE = Multiclass(("ant", "bee", "wasp")), [[0.5, 0.25, 0.25], [0.125, 0.25, 0.625]]
DIGITS = Multiclass(("0", "1", "2")), THREE[1]
TAGS = Multilabel(("sea", "sky"), thresholds=(0.2, 0.5)), [[0.25, 0.75], [0.125, 0.25]]
LEVELS = Ordinal(("1", "2", "3"), cut_points=(0.2, 1.8)), [[0.25], [1.5]]
ONE_TARGET = Regression(("size",)), [[-2e-05], [31.5]]
TWO_TARGETS = Regression(("x", "y")), [[1.0, 2.0], [3.0, 4.0]]


def write_submission(model, header, placeholder, metric=None, **options):
    """Return the cells written for the second image and the first, as the sample orders them."""
    task, values = model
    Path("sample.csv").write_text(f"Id,{header}\n1,{placeholder}\n0,{placeholder}\n")
    make_predictions(task.with_metric(metric), values).to_csv(
        "out.csv", like="sample.csv", **options
    )
    first_line, *lines = Path("out.csv").read_text().splitlines()
    assert first_line == f"Id,{header}"
    assert [line[:2] for line in lines] == ["1,", "0,"]
    return [line[2:] for line in lines]


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("model", "header", "placeholder", "metric", "expected", "message"),
    [
        (DIGITS, "label", "2", None, ["2", "0"], "a class"),
        (DIGITS, "label", "0", "log_loss", ["2", "0"], "a class"),
        (THREE, "kind", "", None, ["wasp", "ant"], "a class"),
        (THREE, "kind", "unknown", None, ["wasp", "ant"], "a class"),
        (PETS, "label", "0.5", None, ["0.875", "0.25"], "probability of the class 'dog'"),
        (PETS, "is_cat", "0.5", None, ["0.125", "0.75"], "probability of the class 'cat'"),
        (PETS, "label", "cat", "roc_auc", ["dog", "cat"], "a class"),
        (PETS, "label", "0", "accuracy", ["1", "0"], "1 for the class 'dog'"),
        (BINARY, "target", "0", "roc_auc", ["0.875", "0.25"], "probability of the class '1'"),
        (BINARY, "target", "0", "log_loss", ["0.875", "0.25"], "probability"),
        (BINARY, "target", "0.0", None, ["0.875", "0.25"], "probability"),
        (BINARY, "target", "0", None, ["1", "0"], "a class.*probabilities"),
        (
            THREE,
            "wasp,ant,bee",
            "0,0,0",
            None,
            ["0.625,0.125,0.25", "0.25,0.5,0.25"],
            "probability",
        ),
        (THREE, "Wasp,Ant,Bee", "0,0,0", "accuracy", ["1,0,0", "0,1,0"], "1 in the column"),
        (DIGITS, "c0,c1,c2", "0.3,0.3,0.3", None, ["0.125,0.25,0.625", "0.5,0.25,0.25"], "each"),
        (TAGS, "tags", "sea sky", "f2", ["", "sea sky"], "tags"),
        (TAGS, "tags", "sky|sea", None, ["", "sea|sky"], "tags"),
        (TAGS, "sky,sea", "0,0", "roc_auc", ["0.25,0.125", "0.75,0.25"], "probability"),
        (TAGS, "sky,sea", "0,0", "macro_f1", ["0,0", "1,1"], "0 or 1"),
        (LEVELS, "grade", "0", "kappa", ["2", "2"], "a level"),
        (LEVELS, "grade", "0.0", None, ["2", "2"], "a level"),
        (LEVELS, "grade", "1", "rmse", ["2.5", "1.25"], "a number from 1 to 3"),
        (ONE_TARGET, "Score", "50", None, ["31.5", "-2e-05"], "a number"),
        (TWO_TARGETS, "y,x", "0,0", None, ["4,3", "2,1"], "a number in each column"),
    ],
)
def test_the_sample_determines_the_format(
    model, header, placeholder, metric, expected, message, capsys
):
    assert write_submission(model, header, placeholder, metric) == expected
    assert re.search(message, capsys.readouterr().err)


def test_probabilities_resolve_a_sample_of_zeros():
    assert write_submission(BINARY, "target", "0", probabilities=True) == ["0.875", "0.25"]


@pytest.mark.parametrize(
    ("model", "header", "placeholder"),
    [
        (THREE, "ant,bee,fly", "0,0,0"),
        (THREE, "ant,bee", "0,0"),
        (THREE, "label", "0"),
        (THREE, "label", "ant bee wasp"),
        (DIGITS, "label", "0.5"),
        (TAGS, "label", "0.5"),
        (LEVELS, "1,2,3", "0,0,0"),
        (TWO_TARGETS, "x", "0"),
    ],
)
def test_a_sample_that_does_not_fit_is_rejected_with_both_sets_of_columns(
    model, header, placeholder
):
    columns, names = header.replace(",", ", "), ", ".join(model[0].class_names)
    with pytest.raises(InputError, match=f"does not fit.*columns {columns}\\..*with {names}\\."):
        write_submission(model, header, placeholder)
    assert not Path("out.csv").exists()


def test_ids_follow_the_sample_in_any_column(capsys):
    predictions = replace(make_predictions(*THREE), ids=["test/007.png", "test/a.b.jpg"])
    Path("sample.csv").write_text("kind,image\nant,a.b\n")
    predictions.to_csv("out.csv", like="sample.csv")
    assert Path("out.csv").read_text() == "kind,image\nwasp,a.b\n"
    assert "omitted: 1." in capsys.readouterr().err
    with pytest.raises(InputError, match="already exists"):
        predictions.to_csv("out.csv", like="sample.csv")
    Path("sample.csv").write_text("kind,image\nant,a.b\nant,c\n")
    with pytest.raises(InputError, match="none of the images, or several: a.b"):
        replace(predictions, ids=["x/a.b.jpg", "y/a.b.jpg"]).to_csv("other.csv", like="sample.csv")


def test_without_a_sample_numbers_stay_numbers_and_text_stays_text():
    replace(make_predictions(*ONE_TARGET), ids=["=1+1", "b"]).to_csv("out.csv", probabilities=True)
    assert Path("out.csv").read_text() == "id,label,size\n'=1+1,-2e-05,-2e-05\nb,31.5,31.5\n"


def test_written_probabilities_keep_their_order_near_one():
    values = np.float32(1) - np.arange(4, dtype="float32")[:, None] * np.float32(6e-8)
    make_predictions(BINARY[0], np.hstack([1 - values, values])).to_csv(
        "out.csv", probabilities=True
    )
    assert len({row["1"] for row in read_rows("out.csv")}) == 4


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_the_out_of_fold_table_has_every_sample(simulate, rng):
    predictions = replace(simulate(rng, 30), folds=np.arange(30) % 3)
    predictions.write_out_of_fold("oof.csv")
    rows = read_rows("oof.csv")
    assert [row["id"] for row in rows] == predictions.ids
    assert [int(row["fold"]) for row in rows] == predictions.folds.tolist()
    assert [row["label"] for row in rows] == predictions.task.decode(predictions.targets)
    np.testing.assert_allclose(
        np.array([list(row.values())[4:] for row in rows], float), predictions.values
    )


def test_a_tsv_file_has_tabs():
    make_predictions(Multiclass(("a, b", "c")), [[0.9, 0.1]]).to_csv("out.tsv")
    assert Path("out.tsv").read_text() == "id\tlabel\n0.jpg\ta, b\n"


def test_a_submission_matches_its_sample_exactly():
    ids = ["-0a1_Bc", "-a-b", "cafe\u0301"]
    predictions = make_predictions(Multiclass(("+", "+/-", "-ve")), np.eye(3))
    predictions = replace(predictions, ids=[f"{name}.jpg" for name in ids])
    Path("sample.csv").write_text("id,+/- result\n" + "".join(f"{name},+\n" for name in ids))
    predictions.to_csv("out.csv", like="sample.csv")
    expected = "id,+/- result\n-0a1_Bc,+\n-a-b,+/-\ncafe\u0301,-ve\n"
    assert Path("out.csv").read_text() == expected


@pytest.mark.parametrize("task_class", [Multiclass, Multilabel])
def test_a_class_name_that_is_a_formula_is_rejected_in_a_submission(task_class):
    with pytest.raises(InputError, match="'=SUM.*formula"):
        write_submission((task_class(("cat", "=SUM(A1)")), PETS[1]), "label", "cat")


def test_tags_with_spaces_are_not_joined_with_spaces():
    task = Multilabel(("blue sea", "sky"), thresholds=(0.2, 0.5))
    assert write_submission((task, TAGS[1]), "tags", "sky") == ["", "blue sea|sky"]
