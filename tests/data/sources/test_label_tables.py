"""Tables that list images: each image gets its label, or the table is rejected."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.data.loading import is_image_source, load_unlabeled_images, to_image_set
from keras_ensemblekit.data.sources.tables import read_text_table, write_table
from tests.support.images import make_images, write_image
from tests.support.tables import list_paths_and_labels, load_table, touch_images


@pytest.fixture
def competition_files():
    for name, image in zip(["007", "008", "010"], make_images(3)[0]):
        write_image(f"train/{name}.png", image)
        write_image(f"test/{name}.png", 255 - image)


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n007,cat\n008,dog\n010,cat\n",
        "\ufeffid;label\r\n007;cat\r\n\r\n008;dog\r\n010;cat\r\n;\r\n",
        "My labels\n\nImage, Label\n007, cat\n008, dog\n010, cat",
        ",label,file\n0,cat,007\n1,dog,008\n2,cat,010\n",
        "# Exported: 2024-05-11\nid,label\n007,cat\n008,dog\n010,cat\n",
        "007 cat\n008 dog\n010 cat\n",
        "id,label\n007,cat\nid,label\n008,dog\n010,cat\n",
        "Pet labels, May 2026\nimage,label\n007,cat\n008,dog\n010,cat\n",
        "Pets,2026,draft\nimage,label\n007,cat\n008,dog\n010,cat\n",
        "# Tool: x, version 2\nid,label\n007,cat\n# Checked, twice\n008,dog\n010,cat\n#9,eel\n",
        "# id,label\n007,cat\n008,dog\n010,cat\n",
        "#,image,kind\n1,007,cat\n2,008,dog\n3,010,cat\n",
        pytest.param(f"id,label,note\n007,cat,{'x' * 200_000}\n008,dog,\n010,cat,", id="long cell"),
        "007\tcat\n008\tdog\n010\tcat\n",
    ],
)
def test_table_variants_give_the_same_result(competition_files, text):
    Path("train.csv").write_bytes(text.encode())
    images = load_images("train.csv")
    assert (images.ids, images.class_names, images.labels.tolist()) == (
        ["007", "008", "010"],
        ["cat", "dog"],
        [0, 1, 0],
    )
    np.testing.assert_array_equal(images.pixels(64)[:], make_images(3)[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n007,cat\n9,dog\n", r"'9' \(line 3\)"),
        ("id,label\n007,cat\n008,\n", "empty on line 3"),
        ("id,label\n007,cat\n008,Cat\n", "both 'Cat' and 'cat'"),
        ("id,label,class\n007,a,b\n", "several columns"),
        ('id,label\n007,"12 inch\n008,cat\n010,cat\n', "line 2: a quote"),
        ('id,label\n007,"12 inch\n008,cat\n010,14 inch"\n', "line 2: a quote"),
        ("id,label\n007,shark, white\n008,shark, tiger\n", "more cells on line 2, 3"),
        ("id,label\n007,cat\n008,NA\n", "'NA', a missing value, on line 3"),
        ("id,label\n007,#N/A\n008,cat\n", "on line 2.*`keep_na=True`"),
        ("id,label\n007,01\n008,1\n", r"both '01' and '1' \(line 2, line 3\)"),
        ("9,cat\n007,cat\n008,dog\n", r"'9' \(line 1\)"),
        ("gone.png,eel\n007.png,cat\n008.png,dog\n", r"'gone.png' \(line 1\)"),
        ("id,label\n007,cat\n008,dog\n007,dog\n", "different labels, on line 2, line 4"),
        ("id,label\nx,cat\n", "No column.*`images`"),
        ("\n", "empty"),
        ("id,price\ngone,2.5\n007,1.5\n008,3.5\n", r"'gone' \(line 2\)"),
        ("id,price\n,$\n007,1.5\n008,3.5\n", r"'' \(line 2\)"),
        ("id,label\n007,cat\n008,None\n", "'None', a missing value, on line 3"),
        ("id,label\n007,?\n008,-\n010,cat\n", "missing value, on line 2, line 3"),
        ("id,label\ntrain,cat\ntest,dog\n", "name directories, such as 'test'"),
        (f"label,pixels\n3,{'17 ' * 100}\n", "contains pixels"),
        (f"3{',17' * 100}\n", "contains pixels"),
        ("1 5\n2 5\n3 6\n", "join the two lists"),
        ('id,label\n007,"[{""x"": 3, ""y"": 4}]"\n', "structured data.*line 2"),
    ],
)
def test_invalid_tables_are_rejected_with_the_cause(competition_files, text, message):
    Path("train.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_images("train.csv")


def test_groups_and_numeric_classes(competition_files):
    Path("train.csv").write_text("id,patient,kind\n007,a,10\n008,b,2\n010,a,2\n")
    images = load_images("train.csv", label_column="kind", group_column="patient")
    assert (images.class_names, images.groups.tolist()) == (["2", "10"], ["a", "b", "a"])


def test_formulas_stay_text_and_read_back(competition_files):
    write_table(
        Path("train.csv"), ["id", "label"], [["007", "=1+1"], ["008", "-1"], ["010", "@a b"]]
    )
    assert Path("train.csv").read_text() == "id,label\n007,'=1+1\n008,-1\n010,'@a b\n"
    assert load_images("train.csv").class_names == ["-1", "=1+1", "@a b"]


def test_numbers_stay_numbers():
    write_table(Path("out.csv"), ["id", "a"], [["-x3F", "-2e-05"], ["=A1", "-2+3"]])
    assert Path("out.csv").read_text() == "id,a\n-x3F,-2e-05\n'=A1,'-2+3\n"
    assert read_text_table(Path("out.csv")) == (["id", "a"], [["-x3F", "-2e-05"], ["=A1", "-2+3"]])


def test_a_class_may_be_named_na(competition_files):
    for option in ({"keep_na": True}, {"class_names": ["EU", "NA"]}):
        assert load_table("id,label\n007,NA\n008,EU\n", **option).labels.tolist() == [1, 0]


def test_file_names_outrank_counters_and_labels(capsys):
    touch_images("images", range(3))
    expected = [("images/2.jpg", "1"), ("images/0.jpg", "0")]
    assert (
        list_paths_and_labels(load_table("id,filename,label\n0,2.jpg,1\n1,0.jpg,0\n")) == expected
    )
    assert capsys.readouterr().err == (
        "Read 2 images from train.csv: ids in 'filename', files in images, labels in 'label'; "
        "2 classes.\n"
        "Unused columns of train.csv: 'id'.\n"
        "Ignored in images, images that the table does not list: 1 (1.jpg).\n"
    )
    assert (
        list_paths_and_labels(
            load_table("".join(f"{Path.cwd() / path},{y}\n" for path, y in expected))
        )
        == expected
    )


def test_two_columns_of_numbers_are_never_guessed():
    touch_images("images", range(3))
    text = "row,photo,label\n0,2,a\n1,0,b\n2,1,a\n"
    with pytest.raises(InputError, match="'row', 'photo'.*`id_column`"):
        load_table(text)
    assert load_table(text, id_column="photo").ids == ["2", "0", "1"]


def test_groups_apply_to_labels_from_names():
    touch_images("input", ["cat.1", "dog.1"])
    images = load_table("id,group\ncat.1,p\ndog.1,p\n", label_pattern="^[a-z]+")
    assert (images.class_names, images.groups.tolist()) == (["cat", "dog"], ["p", "p"])


def test_columns_by_number():
    touch_images("images", "ab")
    text = "a.jpg,5,6,7,x,cat\nb.jpg,5,8,9,y,dog\n"
    with pytest.raises(InputError, match="number of one as `label_column`"):
        load_table(text).check_trainable()
    assert load_table(text, label_column=6).class_names == ["cat", "dog"]


def test_a_fold_column_is_used_only_with_its_option(competition_files, capsys):
    assert load_table("id,fold,label\n007,1,a\n008,1,b\n010,0,a\n").folds is None
    assert '`fold_column="fold"`' in capsys.readouterr().err
    assert load_images("train.csv", fold_column="fold").folds.tolist() == [1, 1, 0]
    assert "`" not in capsys.readouterr().err


def test_prediction_ignores_what_is_not_an_id(competition_files):
    Path("test.csv").write_text("id,label,class,group\n008,NA,,\n007,,x,\n")
    assert list_paths_and_labels(load_unlabeled_images("test.csv")) == [
        ("test/008.png", None),
        ("test/007.png", None),
    ]


def test_data_frames():
    touch_images("images", range(3))
    frame = pd.DataFrame({"id": [2, 0, 1], "kind": ["a", "b", "a"]}, index=[5, 3, 4])
    expected = [("images/2.jpg", "a"), ("images/0.jpg", "b"), ("images/1.jpg", "a")]
    assert list_paths_and_labels(load_images(frame, images="images")) == expected
    assert list_paths_and_labels(load_images(frame.set_index("id"))) == expected
    assert list_paths_and_labels(load_images(pd.get_dummies(frame, prefix="", prefix_sep="")))[0][
        1
    ] == ("1", "0")
    frame.loc[3, "kind"] = None
    with pytest.raises(InputError, match="'kind' is empty on row 1"):
        load_images(frame)


def test_paths_with_labels():
    paths = ["a.jpg", "b.jpg", "c.jpg"]
    for labels, task, targets in [
        (np.array([10, 2, 2]), "multiclass", [1, 0, 0]),
        (pd.Series(["b", "a", "b"]), "multiclass", [1, 0, 1]),
        (np.eye(2)[[0, 1, 0]], "multiclass", [0, 1, 0]),
        ([["a b"], ["a b", "c"], ["c"]], "multilabel", [[1, 0], [1, 1], [0, 1]]),
        ([["a", "b"], [], ["a"]], "multilabel", [[1, 1], [0, 0], [1, 0]]),
        ([0.5, 1.25, 3], "regression", [[0.5], [1.25], [3]]),
    ]:
        images = to_image_set(pd.Series(paths), labels)
        assert (images.ids, images.task.name, images.labels.tolist()) == (paths, task, targets)
    with pytest.raises(InputError, match="3 paths, but 2 labels"):
        to_image_set(paths, [0, 1])


def test_is_image_source():
    paths = ["a.jpg", "b.jpg"]
    sources = ["a", paths, np.array(paths), pd.Series(paths), pd.DataFrame({"a": paths})]
    others = [[], None, np.zeros(3), ["some text"], [np.zeros(3)], pd.DataFrame({"a": [1.5]})]
    assert all(map(is_image_source, sources)) and not any(map(is_image_source, others))


def test_any_table_gives_the_true_pairs_or_is_rejected():
    """Vary the order and names of the columns, the file numbering and the form of the paths."""
    rng = np.random.default_rng(0)
    for directory in ("train", "test", "val"):
        touch_images(directory, [*range(30), *(f"im{index}" for index in range(30))])
    accepted_count = 0
    for _ in range(400):
        count, split = rng.integers(6, 25), rng.choice(["train", "test", "val"])
        stems = np.char.add(rng.choice(["", "", "im"]), rng.permutation(30)[:count].astype(str))
        is_complete = rng.random() < 0.8
        if not is_complete:
            stems[rng.choice([0, -1])] = stems[0].rstrip("0123456789") + "77"
        spelling = rng.choice(
            ["{}", "{}", "{}.jpg", "S/{}.jpg", "./S/{}", "S\\{}.jpg", "C/S/{}.jpg"]
        )
        spelling = spelling.replace("S", split).replace("C", str(Path.cwd()))
        labels = rng.permutation(
            np.resize([["0", "1", "2"], ["cat", "dog"]][rng.integers(2)], count)
        )
        label_header = rng.choice(["label", "Target", "kind"])
        columns = {
            rng.choice(["id", "file", "x", "Image Name"]): [
                spelling.format(stem) for stem in stems
            ],
            label_header: labels,
        }
        extras = {
            "": range(count),
            "row": range(1, count + 1),
            "ID": rng.permutation(count),
            "age": rng.integers(30, size=count),
            "fold": np.arange(count) % 3,
        }
        for name in rng.choice(list(extras), rng.integers(3), replace=False):
            columns[name] = extras[name]
        header = rng.permutation(list(columns)).tolist()
        with Path(f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file, delimiter=rng.choice([",", ";", "\t"]))
            has_header = rng.random() < 0.8
            writer.writerows([header] * has_header + list(zip(*map(columns.get, header))))
        try:
            images = load_images(f"{split}.csv")
            images.check_trainable()
        except InputError:
            continue
        expected = [(f"{split}/{stem}.jpg", label) for stem, label in zip(stems, labels)]
        assert list_paths_and_labels(images) == expected, Path(f"{split}.csv").read_text()
        accepted_count += 1
    assert accepted_count > 180


def test_an_export_of_a_labeling_tool():
    touch_images("images", "ab")
    images = load_table(
        "annotation_id,annotator,choice,id,image,lead_time,note\n"
        '5,1,"{""choices"": [""x"", ""y""]}",9,/data/upload/3/a.jpg,2.5,\n'
        "6,1,y,10,/data/upload/3/b.jpg,3.25,\n"
    )
    assert images.labels.tolist() == [[1, 1], [0, 1]]
    assert images.unused_columns == ["annotation_id", "annotator", "id", "lead_time", "note"]


def test_a_url_column_does_not_replace_the_file_names():
    touch_images("images", "ab")
    rows = "".join(f"https://example.com/{stem}.jpg,{stem}.jpg,{stem}\n" for stem in "ab")
    assert load_table(f"url,file,label\n{rows}").ids == ["a.jpg", "b.jpg"]


def test_a_list_of_indexed_file_names_has_no_labels():
    touch_images("images", range(12))
    images = load_table("".join(f"{index + 1} {index}.jpg\n" for index in range(12)), "list.txt")
    with pytest.raises(InputError, match="row index.*join the two lists"):
        images.check_trainable()


def test_an_image_with_a_row_for_each_box_counts_once():
    touch_images("images", "ab")
    images = load_table("file,class,xmin\na.jpg,cat,1\na.jpg,cat,9\nb.jpg,dog,4\n")
    assert (images.ids, images.unused_columns) == (["a.jpg", "b.jpg"], ["xmin"])


def test_any_layout_of_a_table_gives_the_clean_result(rng):
    """Vary the format, delimiter, letter case, title and empty rows of each kind of table."""
    stems = [f"im{index}" for index in range(12)]
    touch_images("images", stems)
    kinds = [
        {"label": ["cat", "dog", "red fox"] * 4},
        {"tags": ["sea", "sea sky", "sky"] * 4},
        {"a": [1, 0, 0] * 4, "b": [0, 1, 1] * 4, "c": [1, 1, 0] * 4},
        {"weight": [index + 0.25 for index in range(12)]},
        {"patient_id": [index // 2 for index in range(12)], "target": [0, 1] * 6},
    ]
    for columns in kinds:
        header, rows = ["image", *columns], list(zip(stems, *columns.values()))
        expected = load_images(pd.DataFrame(rows, columns=header))
        for _ in range(12):
            convert_case = rng.choice([str.lower, str.upper, str.title])
            title = [[], [["Labels"]], [["Labels", "May 2026"], []]][rng.integers(3)]
            lines = [*title, list(map(convert_case, header)), *rows]
            lines.insert(rng.integers(len(lines)), [""] * len(header))
            name = rng.choice(["labels.csv", "labels.csv", "labels.xlsx"])
            if name.endswith(".xlsx"):
                pd.DataFrame(lines).to_excel(name, header=False, index=False)
            else:
                with Path(name).open("w", newline="") as file:
                    csv.writer(file, delimiter=rng.choice([",", ";", "\t", "|"])).writerows(lines)
            images = load_images(name)
            assert (images.ids, images.task.name) == (stems, expected.task.name), lines
            np.testing.assert_array_equal(images.labels, expected.labels)
            np.testing.assert_array_equal(images.groups, expected.groups)
