"""Inferring the task from labels, and encoding them."""

from pathlib import Path

import numpy as np
import pytest

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.tasks import Multiclass, Multilabel, Regression, Task
from tests.support.tables import load_columns, load_table, touch_images

MULTI_HOT = [[1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("header", "rows", "options", "task", "names", "targets"),
    [
        ("y", [10, 2, 103], {}, "multiclass", ["2", "10", "103"], [1, 0, 2]),
        (
            "y",
            ["hot dog", "dog", "red fox"],
            {},
            "multiclass",
            ["dog", "hot dog", "red fox"],
            [1, 0, 2],
        ),
        ("b;a", ["1;0", "0;1", "1;0"], {}, "multiclass", ["b", "a"], [0, 1, 0]),
        ("a;b;c", ["1;1;0", "0;0;0"], {}, "multilabel", list("abc"), [[1, 1, 0], [0, 0, 0]]),
        (
            "a;b",
            ["1;0", "1;1", "0;1"],
            {"label_column": ["a", "b"]},
            "multilabel",
            ["a", "b"],
            MULTI_HOT,
        ),
        ("y", ["a", "a b", "b"], {}, "multilabel", ["a", "b"], MULTI_HOT),
        ("y", ["a x", "a x|b", "b"], {}, "multilabel", ["a x", "b"], MULTI_HOT),
        ("y", ["['a']", "['a', 'b']", "['b']"], {}, "multilabel", ["a", "b"], MULTI_HOT),
        ("y", ["2", "2 10", "10", ""], {}, "multilabel", ["2", "10"], [*MULTI_HOT, [0, 0]]),
        ("y", ["0", "0 1", "1"], {"class_names": "xy"}, "multilabel", ["x", "y"], MULTI_HOT),
        ("y", [2, 0, 10], {"metric": "kappa"}, "ordinal", ["0", "2", "10"], [1, 0, 2]),
        ("y", "mls", {"task": "ordinal", "class_names": "sml"}, "ordinal", list("sml"), [1, 2, 0]),
        ("y", ["+", "-", "+/-"], {}, "multiclass", ["+", "+/-", "-"], [0, 2, 1]),
        ("y", [-1, 1], {}, "multiclass", ["-1", "1"], [0, 1]),
        (
            "y",
            [-1, 1, 0, ""],
            {"uncertain_labels": "positive"},
            "multiclass",
            ["0", "1"],
            [1, 1, 0, 0],
        ),
        ("a;b;c", ["1;-1;1", "-1;-1;1"], {}, "multilabel", list("abc"), [[1, 0, 1], [0, 0, 1]]),
        *[
            (
                "a;b;c",
                ["1.0;-1.0;1.0", "0.0;;1.0"],
                {"uncertain_labels": value},
                "multilabel",
                list("abc"),
                [[1, uncertain, 1], [0, 0, 1]],
            )
            for value, uncertain in [("positive", 1), ("negative", 0)]
        ],
        ("y", ["a", '{"choices": ["a", "b c"]}', "b c"], {}, "multilabel", ["a", "b c"], MULTI_HOT),
        ("y", ["a", '{"choices": ["b"]}'], {}, "multiclass", ["a", "b"], [0, 1]),
        ("y", ["1,375", "2,125"], {"task": "regression"}, "regression", ["y"], [[1.375], [2.125]]),
        ("y", ["1.234,5", "12"], {"task": "regression"}, "regression", ["y"], [[1234.5], [12]]),
        ("y", ["900", "1.008"], {"decimal_mark": "."}, "regression", ["y"], [[900], [1.008]]),
        (
            "y",
            ["900", "1.008"],
            {"decimal_mark": ","},
            "regression",
            ["y"],
            [[900], [1008]],
        ),
        ("y", [3, 41], {"metric": "rmse"}, "regression", ["y"], [[3], [41]]),
        ("y", ["0.5", "1", "1.0", "-2e-05"], {}, "regression", ["y"], [[0.5], [1], [1], [-2e-5]]),
        ("y", ["0,5", "12"], {"task": "regression"}, "regression", ["y"], [[0.5], [12]]),
        (
            "a;b",
            ["1;2.5", "3;4"],
            {"label_column": ["b", "a"]},
            "regression",
            ["b", "a"],
            [[2.5, 1], [4, 3]],
        ),
    ],
)
def test_task_inference(header, rows, options, task, names, targets):
    images = load_columns(header, rows, **options)
    images.check_trainable()
    assert (images.task.name, images.class_names, images.labels.tolist()) == (task, names, targets)
    assert images[:1].task == images.task and images.task.metric == options.get("metric")


@pytest.mark.parametrize(
    ("header", "rows", "options", "message"),
    [
        ("y", [0.5, 1, 1.5] * 2, {}, "classes, ordinal levels or regression targets.*`task="),
        ("y", ["a", "b", "c", "a b", "d e"], {}, "classes or lists of tags"),
        ("y", ["fig", "old fig", "pear", "old pear"], {}, "classes or lists of tags"),
        ("y", ["1,5", "2", "2,1", "1", "5"], {}, "tags or regression targets"),
        ("y", ["1,234", "12"], {"task": "regression"}, "'1,234'.*`decimal_mark"),
        ("price", ["900", "1.008", "1.017"], {}, "'1.008'.*`decimal_mark"),
        ("y", ["12 kg", "3"], {"task": "regression"}, "plain numbers.*'12 kg'"),
        ("label;date", [";2024-03-10", ";2024-03-11"], {}, "no labels: 'label' is empty"),
        ("patient_id", [1, 1, 2], {}, "could be in 'patient_id'"),
        ("animal;camera", [f"{index};{index % 2}" for index in range(8)], {}, "'animal', 'camera'"),
        ("y", [1, 0, -1], {}, "may mean uncertain"),
        ("y", "ab", {"uncertain_labels": "positive"}, "other values"),
        ("age", [*range(20, 50), 20, 21, 22, 23, 24], {}, "regression targets.*`task="),
        ("age", [*range(40)] * 3, {}, "regression targets.*`task="),
        ("label", range(100, 400, 20), {}, "regression targets.*`task="),
        ("group;age", ["control;20", "treated;21"] * 2, {}, "'group', 'age'.*`label_column`"),
        ("y", [1.5, 2, 3, 4, "about 5"], {}, "numbers, except 'about 5'"),
        ("y", ["[0.1, 0.5]", "[0.2, 0.3]"], {}, "vectors of numbers"),
        ("y", ["a", "a\tb"], {}, "control character, on line 3"),
        ("y", ["mild", "severe", "none"], {"metric": "kappa"}, "no known order"),
        ("y", ["a", "a b", "b", "A b"], {}, "both 'A' and 'a'"),
        ("cropped;sick", ["1;1", "0;1"], {}, "'cropped', 'sick'.*`label_column`"),
        ("a;b;c", ["1;1;0", "0;;0"], {}, "'b' is empty on line 3"),
        ("a;b", ["1;-1", "0;1"], {"label_column": ["a", "b"]}, "contain -1.*`uncertain_labels"),
        ("a;b;c", ["1;1;0", "0;1;0"], {"task": "multiclass"}, "1 rows have none or several"),
        ("y", range(30), {}, "a class of its own"),
    ],
)
def test_ambiguous_labels_are_rejected(header, rows, options, message):
    with pytest.raises(InputError, match=message):
        load_columns(header, rows, **options).check_trainable()


def test_a_sample_submission_names_the_label_columns():
    Path("sample_submission.csv").write_text("id,Score\nx,50.0\n")
    rows = ["0;41", "1;4", "0;7"]
    assert load_columns("Cropped;Score", rows, metric="mae").labels.tolist() == [[41], [4], [7]]
    assert load_columns("Cropped;Score", rows).class_names == ["4", "7", "41"]
    with pytest.raises(InputError, match="classes, ordinal levels or regression targets"):
        load_columns("Cropped;Score", [f"0;{score % 25}" for score in range(50)]).check_trainable()


def test_a_row_for_each_tag():
    load_columns("y", ["a", "b"])
    Path("train.csv").write_text("id,y\nim0,a\nim1,a\nim1,b\n")
    assert load_images("train.csv", task="multilabel").labels.tolist() == [[1, 0], [1, 1]]


def test_labels_are_encoded_for_the_task_of_a_model():
    ambiguous = load_columns("y", [0.5, 1.0] * 2)
    assert ambiguous.encode_targets(Regression(("y",)))[:2].tolist() == [[0.5], [1]]
    assert ambiguous.encode_targets(Multiclass(("1", "0.5")))[:2].tolist() == [1, 0]
    one_hot = load_columns("a;b", ["1;0", "0;1"])
    assert one_hot.encode_targets(Multiclass(("c", "b", "a"))).tolist() == [2, 1]
    assert one_hot.encode_targets(Multilabel(("b", "a"))).tolist() == [[0, 1], [1, 0]]
    assert one_hot.encode_targets(Multiclass.from_class_count(2)).tolist() == [0, 1]
    names = load_columns("y", ["red fox", "cat"])
    np.testing.assert_array_equal(names.encode_targets(Multilabel(("red fox", "cat"))), np.eye(2))
    with pytest.raises(InputError, match="train.csv.*the model lacks: red fox"):
        names.encode_targets(Multiclass(("cat", "dog")))


def test_sources_merge_by_column_name():
    load_columns("a;b", ["1;0", "0;1"], "first.csv")
    load_columns("b;a", ["1;0", "1;0"], "second.csv")
    assert load_images("first.csv", "second.csv").labels.tolist() == [0, 1, 1, 1]
    load_columns("y", "ab", "third.csv")
    with pytest.raises(InputError, match="the same label columns"):
        load_images("first.csv", "third.csv")


def test_many_class_indices_are_classes():
    assert load_columns("y", [*range(40)] * 2).task.name == "multiclass"
    assert load_columns("species_id", [*range(0, 400, 10)] * 3).task.name == "multiclass"
    assert load_columns("age", [*range(40)] * 2, metric="accuracy").task.name == "multiclass"


def test_three_decimals_are_unambiguous_with_commas_as_delimiters():
    touch_images(".", "ab")
    assert load_table("id,y\na,900\nb,1.008\n").labels.tolist() == [[900], [1.008]]


@pytest.mark.parametrize(
    "cells",
    [["Pleural Effusion|Mass", "Mass", "Pleural Effusion"], ["a|b", "a", "b"], ["a b", "a", "b"]],
)
def test_written_tags_keep_the_separator_and_read_back(cells):
    images = load_columns("y", cells)
    task = Task.from_config(images.task.without_decision_rule().get_config())
    written = task.decode(images.labels)
    assert sorted(written[0].split(task.separator)) == sorted(cells[1:])
    assert ("|" in written[0]) == ("|" in cells[0])
    np.testing.assert_array_equal(load_columns("y", written[:1]).encode_targets(task), [[1, 1]])
