"""Seeding, precision and patches."""

import random
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit import backend
from tests.support.models import to_numpy


def test_seed_scope_patches_randint_only_with_dask(monkeypatch):
    seeds = []
    for has_dask in (False, True):
        monkeypatch.setitem(sys.modules, "distributed", SimpleNamespace())
        if not has_dask:
            monkeypatch.delitem(sys.modules, "distributed")
        original = random.randint
        with backend.seed_scope(5):
            assert (random.randint is not original) == has_dask
            ek.RandomErasing()
            seeds.append(keras.layers.Dense(1).kernel_initializer.seed)
        assert random.randint is original
    assert seeds[0] == seeds[1]


def test_preserve_random_state_hides_seeding():
    keras.utils.set_random_seed(1)
    expected = random.random(), np.random.random()
    keras.utils.set_random_seed(1)
    with backend.preserve_random_state():
        keras.utils.set_random_seed(2)
    assert (random.random(), np.random.random()) == expected


def test_full_precision_scope_computes_float32_products(rng):
    matrix = rng.normal(size=(64, 64)).astype("float32")
    with backend.full_precision_scope():
        product = to_numpy(keras.ops.matmul(matrix, matrix))
    np.testing.assert_allclose(product, matrix.astype("float64") @ matrix, atol=1e-4)


def test_replace_attribute_restores_an_inherited_attribute_after_an_error():
    subclass = type("Subclass", (keras.layers.Dense,), {})
    with pytest.raises(KeyError), backend.patches.replace_attribute(subclass, "call", None):
        raise KeyError(subclass.call)
    assert "call" not in vars(subclass) and subclass.call is keras.layers.Dense.call
