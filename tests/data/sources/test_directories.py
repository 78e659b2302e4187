"""Class directories, and merging sources."""

import os
import shutil
import sys
import unicodedata
from pathlib import Path

import cv2
import numpy as np
import pytest

from keras_ensemblekit import InputError, load_images
from keras_ensemblekit.data.loading import load_unlabeled_images
from tests.support.images import make_images, write_class_directories, write_image

IMAGE = make_images(1, 8)[0][0]


def make_directories(*directories, root="data"):
    for directory in directories:
        write_image(f"{root}/{directory}/0.png", IMAGE)
    return root


def test_hidden_and_other_files_are_counted_and_ignored(capsys):
    root = write_class_directories("data", *make_images(6), names=["1", "2", "10"])
    clean = load_images(root)
    for name in (
        "1/._x.jpg",
        "__MACOSX/1/x.jpg",
        ".ipynb_checkpoints/x.jpg",
        "2/.ipynb_checkpoints/x.png",
    ):
        write_image(root / name, IMAGE)
    for name in (".DS_Store", "1/Thumbs.db", "LICENSE.txt"):
        (root / name).write_text("x")
    assert load_images(root).ids == clean.ids
    assert load_images(root).class_names == ["1", "10", "2"]  # As in Keras.
    log = capsys.readouterr().err
    assert "files that are not images: 2" in log and "hidden or system entries: 5" in log


def test_parent_of_splits_is_rejected_with_the_training_directory(dataset_path):
    with pytest.raises(InputError, match=f"Use {dataset_path / 'train'}"):
        load_images(dataset_path)


def test_sources_merge_by_class_name():
    write_class_directories(
        "a", *make_images(3), names=["x", unicodedata.normalize("NFD", "é"), "z"]
    )
    write_class_directories("b", *make_images(3), names=["é", "w", "z"])
    images = load_images("a", "b")
    assert images.class_names == ["w", "x", "z", "é"]
    assert np.bincount(images.labels).tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("layout", "recommended"),
    [
        (["color/sick", "color/well", "grey/sick", "grey/well"], "color"),
        (["sick", "well", "cells/sick", "cells/well"], "cells"),
        (["TrainingSet/a", "TrainingSet/b", "TestSet"], "TrainingSet"),
        (["val", "test"], "val"),
        (["train", "test1"], "train"),
        (["seg_train", "seg_test", "seg_pred"], "seg_train"),
        (["train_v2", "test"], "train_v2"),
    ],
)
def test_directories_that_are_not_classes_are_rejected(layout, recommended):
    with pytest.raises(InputError, match=f"Use data/{recommended},"):
        load_images(make_directories(*layout))
    assert len(load_unlabeled_images("data")) == len(layout)


@pytest.mark.parametrize(
    "layout",
    [
        ["test_tube", "train_station", "zebra"],
        ["bus", "train"],
        ["invalid", "valid"],
        ["cat/images", "dog/images"],
        ["sick/patient1", "sick/patient2", "well/patient3", "well/patient4"],
    ],
)
def test_classes_may_have_any_name_and_subdirectories(layout):
    assert load_images(make_directories(*layout)).class_names == sorted(
        {path.split("/")[0] for path in layout}
    )


def test_recommended_patterns_resolve_repeated_directories():
    make_directories("color/sick", "color/well", "grey/sick", "grey/well")
    assert load_images("data", label_pattern="^([^/]+)/").class_names == ["color", "grey"]
    assert load_images("data", label_pattern="([^/]+)/[^/]+$").class_names == ["sick", "well"]


def test_labels_in_file_names():
    for name in ("cat.1", "dog.1", "dog.2"):
        write_image(f"train/{name}.jpg", IMAGE)
    images = load_images("train", label_pattern=r"^(\w+)\.")
    assert (images.class_names, images.labels.tolist()) == (["cat", "dog"], [0, 1, 1])
    with pytest.raises(InputError, match="`label_pattern`"):
        load_images("train").check_trainable()
    for pattern, message in [
        ("(cat)", "no label in dog.1.jpg"),
        ("(", "regular"),
        ("(a)(b)", "one"),
    ]:
        with pytest.raises(InputError, match=message):
            load_images("train", label_pattern=pattern)


def test_spelling_variants_across_sources_are_rejected():
    with pytest.raises(InputError, match="a has 'Cat', b has 'cat'"):
        load_images(
            make_directories("Cat", "dog", root="a"), make_directories("cat", "dog", root="b")
        )


def test_ids_stay_distinct_across_sources():
    images = load_images(
        make_directories("cat", root="a"), make_directories("cat", "dog", root="b")
    )
    assert images.ids == ["a/cat/0.png", "b/cat/0.png", "b/dog/0.png"]


def test_no_class_is_dropped_silently(capsys):
    root = Path(make_directories("cat", "dog", "bare", "scans", "notes"))
    (root / "bare/0.png").rename(root / "bare/0")
    (root / "notes/0.png").rename(root / "notes/0.txt")
    (root / "scans/0.png").unlink()
    (root / "scans/0.dcm").write_bytes(bytes(128) + b"DICM")
    (root / "cat/README").write_text("Cats.")
    images = load_images(root)
    assert images.ids == ["bare/0", "cat/0.png", "dog/0.png", "scans/0.dcm"]
    assert "are not classes: notes" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"1 of 4 .*\n.*scans.0\.dcm"):
        images.pixels(8)


def test_prediction_includes_top_level_images():
    make_directories("old/a", "old/b", ".")
    images = load_unlabeled_images("data")
    assert images.ids == ["0.png", "old/a/0.png", "old/b/0.png"] and not images.has_labels


def test_select_and_split(dataset_path):
    images = load_images(dataset_path / "train", dataset_path / "train").select(["red", "blue"])
    assert [name.split("/")[0] for name in images.ids] == [
        ["red", "blue"][label] for label in images.labels
    ]
    training, test = images.split(0.25)
    assert np.bincount(test.labels).tolist() == [8, 8]
    assert set(training.ids).isdisjoint(test.ids)


def test_images_with_unusual_suffixes_are_recognized_by_content():
    names = ["a.jpg", "b.jpg_large", "c.jpg?w=300", "d 2020.01.05", "e.php"]
    write_image("data/cat/a.jpg", IMAGE)
    for name in names[1:]:
        shutil.copy("data/cat/a.jpg", f"data/cat/{name}")
    Path("data/cat/IM1").write_bytes(bytes(128) + b"DICM")
    Path("data/cat/index.php").write_text("<html>")
    assert load_images("data").ids == [f"cat/{name}" for name in ["IM1", *names]]
    Path("labels.csv").write_text("file,label\n" + "".join(f"{name},x\n" for name in names[::-1]))
    assert load_images("labels.csv").ids == names[::-1]


def write_images_and_masks(image_template, mask_template):
    image_paths = []
    for index, image in enumerate(make_images(6, 32)[0]):
        names = {"label": ["cat", "dog"][index % 2], "index": index}
        mask = cv2.circle(np.zeros_like(image), (10 + index, 16), 8, (255, 255, 255), -1)
        image_paths.append(image_template.format(**names))
        write_image(f"data/{image_paths[-1]}", image)
        write_image(f"data/{mask_template.format(**names)}", mask)
    return sorted(image_paths)


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("{label}/{index}.png", "{label}/{index}_mask.png"),
        ("{label}/scan ({index}).png", "{label}/scan ({index})_mask_1.png"),
        ("{label}/img_{index}.jpg", "{label}/mask_{index}.png"),
        ("{label}/{index}.jpg", "{label}/{index}.png"),
        ("{label}/images/{index}.png", "{label}/masks/{index}.png"),
        ("{label}/{index}.jpg", "{label}/Ground Truth/other{index}.png"),
        ("images/{index}.jpg", "masks/{index}.png"),
        ("images/{index}.jpg", "annotations/trimaps/{index}.png"),
    ],
)
def test_segmentation_masks_are_counted_and_ignored(image_template, mask_template, capsys):
    expected = write_images_and_masks(image_template, mask_template)
    assert load_images("data").ids == expected
    assert "segmentation masks: 6" in capsys.readouterr().err
    assert len(load_unlabeled_images("data")) == 12


@pytest.mark.parametrize(
    "templates",
    [("mask/{}.png", "no_mask/{}.png"), ("a/{}_mask.png", "a/{}.png"), ("a/{}.png", "a/{}.jpg")],
)
def test_photos_with_the_names_of_masks_are_kept(templates):
    for seed, template in enumerate(templates):
        for index, image in enumerate(make_images(4, 32, seed)[0]):
            write_image(f"data/{template.format(index)}", image)
    assert len(load_images("data")) == 8


def test_a_table_does_not_resolve_to_masks():
    expected = write_images_and_masks("images/{index}.jpg", "annotations/trimaps/{index}.png")
    Path("data/annotations/list.txt").write_text("".join(f"{i} a{i % 2}\n" for i in range(6)))
    with pytest.raises(InputError, match="trimaps.*masks.*`images`"):
        load_images("data/annotations/list.txt")
    records = load_images("data/annotations/list.txt", images="data").records
    assert [record.path.relative_to("data").as_posix() for record in records] == expected
    assert len(load_images("data/annotations/list.txt", images="data/annotations/trimaps")) == 6


@pytest.mark.parametrize(
    ("target", "message"),
    [("../..", "contains the link"), (".", "contains the link"), ("link", "cannot be read")],
)
def test_cyclic_symbolic_links_are_rejected(target, message):
    make_directories("train/cat", "train/dog", "test/dog")
    Path("data/train/cat/link").symlink_to(target)
    with pytest.raises(InputError, match=f"cat/link.*{message}"):
        load_images("data/train")


def test_a_linked_class_directory_loads_once():
    make_directories("train/cat", "elsewhere")
    Path("data/train/dog").symlink_to("../elsewhere")
    assert load_images("data/train").ids == ["cat/0.png", "dog/0.png"]
    Path("data/train/fox").symlink_to("../elsewhere")
    with pytest.raises(InputError, match="another link"):
        load_images("data/train")


def test_a_fifo_is_rejected_without_blocking():
    make_directories("cat", "dog")
    for name in ("data/cat/x.jpg", "labels.csv"):
        os.mkfifo(name)
    for source in ("data", "data/cat/x.jpg", "labels.csv"):
        with pytest.raises(InputError, match="not a regular file"):
            load_images(source)
    assert load_images(["data/cat/x.jpg"]).records[0].read_bytes() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_a_class_directory_that_is_not_utf_8_is_rejected():
    make_directories("cat", os.fsdecode(b"caf\xe9"))
    with pytest.raises(InputError, match=r"'caf\\xe9'.*not UTF-8"):
        load_images("data")
