"""TFRecord shards, as TensorFlow writes them."""

from pathlib import Path

import numpy as np
import pytest

from keras_ensemblekit import InputError, load_images
from tests.support.images import make_images
from tests.support.processes import run_python

pytestmark = pytest.mark.backend("tensorflow")  # TensorFlow writes the reference files.
IMAGE = make_images(1)[0][0]


def write_shard(path, images, labels=None, image_feature="image", **features):
    tf = pytest.importorskip("tensorflow")
    if labels is not None:
        features["class"] = labels
    features = features or {"id": [f"id{index}" for index in range(len(images))]}
    features[image_feature] = [tf.io.encode_png(image).numpy() for image in images]
    with tf.io.TFRecordWriter(path) as writer:
        for row in zip(*features.values()):
            example = tf.train.Example()
            for name, value in zip(features, row):
                feature = example.features.feature[name]
                if isinstance(value, str | bytes):
                    feature.bytes_list.value.append(tf.compat.as_bytes(value))
                elif isinstance(value, float):
                    feature.float_list.value.append(value)
                else:
                    feature.int64_list.value.extend(np.ravel(value))
            writer.write(example.SerializeToString())


def test_tfrecords():
    x, y = make_images(12, classes=12)
    write_shard("00.tfrec", x[:5], y[:5])
    write_shard("01.tfrec", x[5:], y[5:])
    images = load_images(".")
    np.testing.assert_array_equal(images.pixels(64)[:], x)
    np.testing.assert_array_equal(images.labels, y)
    write_shard("test.tfrec", x[:2])
    assert load_images("test.tfrec").ids == ["id0", "id1"]


def test_corruption_is_reported_with_the_record(rng):
    write_shard("a.tfrec", [IMAGE[:8, :8]] * 4, [1] * 4)
    original = Path("a.tfrec").read_bytes()
    for offset in rng.integers(len(original), size=25):
        flipped = original[:offset] + bytes([original[offset] ^ 0x40]) + original[offset + 1 :]
        for content in (
            flipped,
            original[: offset + 1] if (offset + 1) % (len(original) // 4) else flipped,
        ):
            Path("a.tfrec").write_bytes(content)
            with pytest.raises(
                InputError, match=rf"a\.tfrec .* record {offset * 4 // len(original)} "
            ):
                load_images("a.tfrec")


def test_other_feature_names():
    x = make_images(3, 8)[0]
    write_shard(
        "a.tfrec", x, target=[1, 0, 1], image_name="abc", patient="ppq", age=[0.5, 2.25, 4.0]
    )
    images = load_images("a.tfrec", group_column="patient")
    assert (images.ids, images.labels.tolist()) == (list("abc"), [1, 0, 1])
    assert images.groups.tolist() == list("ppq")
    assert load_images("a.tfrec", label_column="age").labels.ravel().tolist() == [0.5, 2.25, 4]
    write_shard(
        "b.tfrec", x, image_feature="image/encoded", label=[[0], [0, 2], [2]], height=[8] * 3
    )
    images = load_images("b.tfrec")
    assert images.labels.tolist() == [[1, 0], [1, 1], [0, 1]]
    np.testing.assert_array_equal(images.pixels(8)[:], x)


def test_splits_in_one_directory_are_rejected():
    for name in ("train00", "train01", "test00"):
        write_shard(f"{name}.tfrec", [IMAGE], [1])
    with pytest.raises(InputError, match=r"Use train\*\.tfrec"):
        load_images(".")
    assert load_images("train*.tfrec").ids == ["train00.tfrec:0", "train01.tfrec:0"]
    assert len(load_images("train00.tfrec", "test00.tfrec")) == 2


@pytest.mark.slow
def test_shards_need_no_tensorflow():
    write_shard("a.tfrec", [IMAGE], [1])
    code = "import sys, keras_ensemblekit as ek; ek.load_images('a.tfrec'); print(*sys.modules)"
    assert "tensorflow" not in run_python(code).stdout.split()
