"""Shared fixtures. This module does not import Keras, so that tests without it start quickly."""

import gc
import os
import sys

import cv2
import numpy as np
import pytest

import keras_ensemblekit as ek
from tests.support.images import make_images, write_class_directories

BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("backend"):
            if BACKEND not in mark.args:
                item.add_marker(pytest.mark.skip(reason=f"runs on {' and '.join(mark.args)}"))


@pytest.fixture(autouse=True)
def reset_global_state(tmp_path, monkeypatch):
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    monkeypatch.chdir(tmp_path)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)
    # Scanning the backend's objects in each collection would take an eighth of the suite's time.
    gc.collect()
    gc.freeze()
    yield
    if keras := sys.modules.get("keras"):
        keras.config.set_dtype_policy("float32")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def dataset_path(tmp_path_factory):
    """A directory with the splits `train` and `test`, of images whose class is their color."""
    path = tmp_path_factory.mktemp("data")
    write_class_directories(path / "train", *make_images(48, seed=1))
    write_class_directories(path / "test", *make_images(18, seed=2))
    return path


@pytest.fixture(scope="session")
def run(dataset_path, tmp_path_factory):
    """A finished two-fold run on the training split of `dataset_path`."""
    from tests.support.models import tiny_model

    trainer = ek.KFoldTrainer(tiny_model, 2, directory=tmp_path_factory.mktemp("runs") / "run")
    return trainer.fit(dataset_path / "train", epochs=4, batch_size=8, image_size=8, verbose=0)
