"""Parquet files, with encoded images or with file names."""

import json
import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest

from keras_ensemblekit import InputError, load_images
from tests.support.images import make_images
from tests.support.tables import touch_images

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

IMAGES, LABELS = make_images(6, 16)
ENCODED = [cv2.imencode(".png", image[..., ::-1])[1].tobytes() for image in IMAGES]


def write_parquet(path, columns, metadata=None, **options):
    Path(path).parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.table(columns, metadata=metadata), path, **options)


def test_hugging_face_shards_load_with_their_class_names():
    features = {"label": {"names": ["red", "green", "blue"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    structs = [{"bytes": data, "path": f"{index}.png"} for index, data in enumerate(ENCODED)]
    for shard, rows in enumerate([slice(4), slice(4, None)]):
        columns = {"image": structs[rows], "label": LABELS[rows]}
        write_parquet(f"data/train-{shard}.parquet", columns, metadata, row_group_size=3)
    images = load_images("data")
    assert images.ids == [f"{index}.png" for index in range(6)]
    assert images.task.decode(images.labels) == ["red", "green", "blue"] * 2
    np.testing.assert_array_equal(images[::-1].pixels(16)[:], IMAGES[::-1])

    write_parquet("data/test-0.parquet", {"image": structs[:1], "label": [-1]}, metadata)
    with pytest.raises(InputError, match=r"Use data/train\*\.parquet"):
        load_images("data")
    with pytest.raises(InputError, match="'label' is empty|no labels"):
        load_images("data/test-0.parquet").check_trainable()


def test_a_binary_column_and_other_columns():
    write_parquet("a.parquet", {"png": ENCODED, "patient_id": [1, 1, 2, 2, 3, 3], "y": LABELS})
    images = load_images("a.parquet")
    assert (images.ids[1], images.groups.tolist()) == ("a.parquet:1", list("112233"))
    np.testing.assert_array_equal(images.labels, LABELS)


def test_a_parquet_file_of_file_names_is_a_label_table():
    touch_images("images", "ab")
    write_parquet("labels.parquet", {"file": ["b.jpg", "a.jpg"], "label": [["x"], ["x", "y"]]})
    images = load_images("labels.parquet")
    assert (images.ids, images.labels.tolist()) == (["b.jpg", "a.jpg"], [[1, 0], [1, 1]])


def test_listing_does_not_keep_the_images_in_memory(rng):
    count, size = 1000, 20_000
    images = [b"\xff\xd8" + rng.bytes(size) for _ in range(count)]
    write_parquet("a.parquet", {"image": images, "label": np.arange(count) % 2})
    tracemalloc.start()
    records = load_images("a.parquet").records
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < count * size / 3
    assert records[-1].read_bytes() == images[-1]


def test_errors_name_the_cause(monkeypatch):
    Path("a.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        load_images("a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"keras-ensemblekit\[formats\]"):
        load_images("a.parquet")
