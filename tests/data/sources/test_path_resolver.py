"""Resolving the references of a table to image files."""

from pathlib import Path

import pandas as pd
import pytest

from keras_ensemblekit import InputError, load_images
from tests.support.images import make_images, write_image
from tests.support.tables import list_paths_and_labels, load_table, touch_images


@pytest.mark.parametrize(
    ("name", "directory"),
    [("val.csv", "val"), ("train_latest.csv", "train"), ("sampleSubmission.csv", "test")],
)
def test_a_table_reads_the_directory_of_its_split(name, directory):
    for split in ("train", "val", "test"):
        touch_images(split, range(3))
    assert {
        path.split("/")[0]
        for path, _ in list_paths_and_labels(load_table("id,y\n0,a\n1,b\n", name))
    } == {directory}


def test_a_table_without_a_split_needs_an_unambiguous_directory():
    touch_images("train", range(4))
    touch_images("test", range(2))
    with pytest.raises(InputError, match="test, train.*`images`"):
        load_table("id,y\n0,a\n1,b\n", "solution.csv")
    assert list_paths_and_labels(load_images("solution.csv", images="test"))[0] == (
        "test/0.jpg",
        "a",
    )
    with pytest.raises(InputError, match="`images`"):
        load_table("id,y\n0,a\n1,b\n2,a\n", "solution.csv")
    assert list_paths_and_labels(load_table("id,y\n0,a\n1,b\n2,a\n3,b\n", "labels.csv"))[0] == (
        "train/0.jpg",
        "a",
    )


def test_missing_images_are_not_taken_from_another_split(capsys):
    touch_images("train", [0, 2])
    touch_images("test", range(3))
    with pytest.raises(InputError, match=r"below train: '1' \(line 3\)"):
        load_table("id,label\n0,a\n1,b\n2,c\n")
    for path in Path("train").iterdir():
        write_image(path, make_images(1)[0][0])
    images = load_images("train.csv", skip_unreadable=True)
    assert list_paths_and_labels(images) == [("train/0.jpg", "a"), ("train/2.jpg", "c")]
    assert "'1' (line 3)" in capsys.readouterr().err


def test_images_may_be_spread_over_directories():
    touch_images("part_1", "a")
    touch_images("part_2", "b")
    assert list_paths_and_labels(load_table("id,label\na,x\nb,y\n")) == [
        ("part_1/a.jpg", "x"),
        ("part_2/b.jpg", "y"),
    ]


def test_a_table_outside_the_image_directory():
    touch_images("input/images", "ab")
    expected = [("input/images/a.jpg", "x"), ("input/images/b.jpg", "y")]
    for directory, images in [("../input/images/", None), ("", "input"), ("images\\", "input")]:
        image_set = load_table(
            f"id,y\n{directory}a.jpg,x\n{directory}b.jpg,y\n", "work/t.csv", images=images
        )
        assert list_paths_and_labels(image_set) == expected


def test_exact_paths_need_no_search(monkeypatch):
    touch_images("input", "abcd")
    monkeypatch.delattr("keras_ensemblekit.data.sources.path_resolver.walk_directory")
    frame = pd.DataFrame({"path": [f"input/{name}.jpg" for name in "abcd"], "y": list("xxyy")})
    assert len(load_images(frame)) == len(load_table(frame.to_csv())) == 4


@pytest.mark.parametrize(
    "template",
    [
        "/data/upload/3/{}.jpg",
        "/data/local-files/?d=images/{}.jpg",
        "gs://bucket/images/{}.jpg",
        "https://example.com/x/{}.jpg?signature=a/b",
        "D:\\export\\{}.jpg",
    ],
)
@pytest.mark.parametrize("header", ["", "image,label\n"])
def test_references_resolve_by_the_end_of_their_path(template, header):
    touch_images("images", ["a", "b c"])
    second_stem = "b%20c" if "//" in template else "b c"
    images = load_table(f"{header}{template.format('a')},x\n{template.format(second_stem)},y\n")
    assert list_paths_and_labels(images) == [("images/a.jpg", "x"), ("images/b c.jpg", "y")]


def test_the_longest_matching_end_selects_the_file():
    touch_images("copy/cat", "12")
    touch_images("copy/dog", "13")
    images = load_table("s3://b/dog/1.jpg,dog\ns3://b/cat/1.jpg,cat\n")
    assert list_paths_and_labels(images) == [("copy/dog/1.jpg", "dog"), ("copy/cat/1.jpg", "cat")]


@pytest.mark.parametrize(
    ("references", "message"),
    [
        (["/srv/train/cat/1.jpg", "/srv/train/cat/3.jpg"], "not in or below.*cat/3.jpg"),
        (["/srv/train/dog/1.jpg", "/srv/train/fox/3.jpg"], "not in or below.*fox/3.jpg"),
        (["/srv/test/cat/1.jpg", "/srv/test/cat/2.jpg"], "not in or below.*test/cat/1.jpg"),
        (["/srv/a/2.jpg", "/srv/b/2.jpg"], "both match"),
    ],
)
def test_a_reference_never_resolves_to_another_class_or_split(references, message):
    touch_images("train/cat", "12")
    touch_images("train/dog", "13")
    with pytest.raises(InputError, match=message):
        load_table("".join(f"{path},c{index}\n" for index, path in enumerate(references)), "t.csv")


@pytest.mark.parametrize("text", ["id,label\nx,cat\n", "id,label\nx.jpg,cat\n"])
def test_errors_do_not_recommend_the_images_option_that_was_passed(text):
    touch_images("images", "a")
    with pytest.raises(InputError, match="below") as error:
        load_table(text, images="images")
    assert "`images`" not in str(error.value)
