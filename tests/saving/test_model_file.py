"""A model file loads, or is rejected with the cause, without touching any other file."""

import json
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from keras.applications.imagenet_utils import preprocess_input

import keras_ensemblekit as ek
from keras_ensemblekit.saving import file_checks
from keras_ensemblekit.saving.model_file import copy_for_inference, load_model_file
from tests.saving.archives import edit_entry
from tests.support.images import make_images
from tests.support.models import make_image_model, to_numpy

MARKER = Path("marker.h5")
BIAS_SHAPE = (3,)
IDENTITY_LAYER = {"class_name": "Identity", "config": {"name": "identity"}}


def add_external_link(group, name):
    group[name] = h5py.ExternalLink(str(MARKER.resolve()), "/values")


def add_external_storage(group, name):
    group.create_dataset(name, BIAS_SHAPE, "float32", external=[(str(MARKER.resolve()), 0, 12)])


def add_virtual_dataset(group, name):
    layout = h5py.VirtualLayout(BIAS_SHAPE, "float32")
    layout[:] = h5py.VirtualSource(str(MARKER.resolve()), "values", BIAS_SHAPE)
    group.create_virtual_dataset(name, layout)


def add_huge_empty_dataset(group, name):
    group.create_dataset(name, (2**34,), "float32", chunks=(1024,))


def replace_bias(path, add_entry):
    with h5py.File(path, "r+") as file:
        names = []
        file.visit(names.append)
        [name] = [name for name in names if getattr(file[name], "shape", None) == BIAS_SHAPE]
        del file[name]
        add_entry(file, name)


def edit_weights(archive_path, edit):
    def edit_content(content):
        weights_path = Path("weights.h5")
        weights_path.write_bytes(content)
        edit(weights_path)
        return weights_path.read_bytes()

    edit_entry(archive_path, "model.weights.h5", edit_content)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("suffix", ["h5", "keras"])
@pytest.mark.parametrize(
    ("add_entry", "message"),
    [
        (add_external_link, "ExternalLink"),
        (add_external_storage, "external storage"),
        (add_virtual_dataset, "external storage"),
        (add_huge_empty_dataset, "100 times its size"),
    ],
)
def test_weights_that_are_not_in_the_file_are_rejected(suffix, add_entry, message):
    with h5py.File(MARKER, "w") as file:
        file["values"] = np.ones(BIAS_SHAPE, "float32")
    path = Path(f"model.{suffix}")
    make_image_model().save(path)
    if suffix == "h5":
        replace_bias(path, add_entry)
    else:
        edit_weights(path, lambda weights_path: replace_bias(weights_path, add_entry))
    with pytest.raises(ek.InputError, match=message):
        load_model_file(path, safe_mode=False)


@pytest.mark.backend("tensorflow")
def test_renaming_keras_2_weights_does_not_write_through_an_external_link():
    with h5py.File(MARKER, "w") as file:
        file.create_group("values")
    original_content = MARKER.read_bytes()

    def link_the_destination(weights_path):
        with h5py.File(weights_path, "w") as file:
            file["_layer_checkpoint_dependencies/dense/vars/0"] = np.ones(3)
            add_external_link(file, "layers")

    make_image_model().save("model.keras")
    empty_model = {"class_name": "Sequential", "config": {"layers": [IDENTITY_LAYER]}}
    edit_entry("model.keras", "config.json", lambda _: json.dumps(empty_model))
    edit_entry("model.keras", "metadata.json", lambda _: json.dumps({"keras_version": "2.12.0"}))
    edit_weights("model.keras", link_the_destination)
    with pytest.raises(ek.InputError, match="'layers' is an HDF5 ExternalLink"):
        load_model_file(Path("model.keras"))
    assert MARKER.read_bytes() == original_content


@pytest.mark.backend("tensorflow")
def test_config_over_the_size_limit_is_rejected():
    with (
        zipfile.ZipFile("model.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("config.json", "w") as entry,
    ):
        for _ in range(260):
            entry.write(b" " * 2**20)
    with pytest.raises(ek.InputError, match="config.json in model.keras exceeds .* 256 MiB"):
        load_model_file(Path("model.keras"))


@pytest.mark.backend("tensorflow")
def test_size_limit_applies_to_the_config_of_an_h5_file(monkeypatch):
    make_image_model().save("model.h5")
    monkeypatch.setattr(file_checks, "MAX_JSON_BYTES", 100)
    with pytest.raises(ek.InputError, match="model_config in model.h5 exceeds the limit"):
        load_model_file(Path("model.h5"))


@pytest.mark.backend("tensorflow")
def test_files_without_a_model_are_rejected_with_the_cause():
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
    for name in ("pointer.keras", "pointer.h5"):
        Path(name).write_text(pointer)
    Path("model.onnx").write_bytes(b"\x08\x08")
    with zipfile.ZipFile("download.keras", "w") as archive:
        archive.writestr("labels.txt", "0 cat")
    with zipfile.ZipFile("huge.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", bytes(2**26 + 1))
    make_image_model().save("complete.h5")
    make_image_model().save_weights("model.weights.h5")
    Path("truncated.h5").write_bytes(Path("complete.h5").read_bytes()[:4000])
    for name, message in {
        "pointer.keras": "Git LFS pointer",
        "pointer.h5": "Git LFS pointer",
        "model.onnx": "is an export",
        "download.keras": "zip file, but not a Keras model",
        "huge.keras": "100 times its size",
        "truncated.h5": "damaged.*truncated file",
        "model.weights.h5": "holds weights only",
    }.items():
        with pytest.raises(ek.InputError, match=message):
            load_model_file(Path(name))


@pytest.mark.parametrize("mode", ["tf", "caffe", "torch"])
def test_keras_3_h5_file_with_preprocess_input_loads(mode):
    normalization = layers.Normalization()
    inner_model = make_image_model(first=[layers.RandomFlip(), normalization])
    images = make_images(4, 8)[0].astype("float32")
    normalization.adapt(images / 50)
    inputs = keras.Input((8, 8, 3))
    model = keras.Model(inputs, inner_model(preprocess_input(inputs, mode=mode)))
    model.save("model.h5")
    loaded = load_model_file(Path("model.h5"))[0]
    np.testing.assert_allclose(to_numpy(loaded(images)), to_numpy(model(images, training=False)))


def test_copy_keeps_adapted_state_and_removes_dropout():
    normalization = layers.Normalization()
    normalization.adapt(np.array([[1.0], [5.0]]))
    model = keras.Sequential([keras.Input((1,)), normalization, layers.Dropout(0.9)])
    copied = copy_for_inference(model)[0]
    np.testing.assert_allclose(to_numpy(copied(np.array([[7.0]]), training=True)), [[2.0]])
