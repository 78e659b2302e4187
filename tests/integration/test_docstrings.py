"""Public docstrings describe every argument and result, and their examples run."""

import doctest
import inspect
import re
import shutil
from functools import cached_property
from importlib import import_module
from pathlib import Path

import keras
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.report import plots

PACKAGE = Path(ek.__file__).parent
DOCTEST_PATHS = [path for path in sorted(PACKAGE.rglob("*.py")) if ">>>" in path.read_text()]
KERAS_METHODS = {*dir(keras.Model), *dir(keras.callbacks.Callback)} - {"fit"}


def get_public_members(cls):
    """Return the public members that this package defines, by name."""
    package_bases = [
        base for base in cls.__mro__ if base.__module__.startswith("keras_ensemblekit")
    ]
    names = {name for base in package_bases for name in vars(base) if not name.startswith("_")}
    return {name: getattr(cls, name) for name in sorted(names - KERAS_METHODS)}


def get_public_functions(public):
    if not inspect.isclass(public):
        return [public]
    return [
        member
        for member in get_public_members(public).values()
        if inspect.isroutine(member) and not isinstance(member, cached_property)
    ]


def get_argument_names(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def find_undocumented(names, docstring):
    return [name for name in names if not re.search(rf"^ +\**{name}: ", docstring, re.M)]


@pytest.mark.parametrize("name", ek.__all__)
def test_every_argument_and_result_is_described(name):
    public = getattr(ek, name)
    if inspect.isclass(public) and not issubclass(public, Exception | list):
        assert not find_undocumented(get_argument_names(public), inspect.getdoc(public))
    for function in get_public_functions(public):
        docstring = inspect.getdoc(function) or ""
        assert docstring and not find_undocumented(get_argument_names(function), docstring), (
            function
        )
        result = inspect.signature(function).return_annotation
        if result is not None:
            assert re.search("^(Returns|Yields):", docstring, re.M), function


@pytest.mark.parametrize("name", plots.__all__)
def test_every_plot_is_described(name):
    plot = getattr(plots, name)
    assert not find_undocumented(get_argument_names(plot), inspect.getdoc(plot))
    assert "Returns:" in inspect.getdoc(plot)


@pytest.mark.parametrize("name", ek.__all__)
def test_every_public_name_has_an_example(name):
    assert re.search(r"^Example:\n(.*\n)*? +>>> ", inspect.getdoc(getattr(ek, name)), re.M)


@pytest.mark.parametrize("path", DOCTEST_PATHS, ids=lambda path: str(path.relative_to(PACKAGE)))
@pytest.mark.slow
def test_docstring_examples_run(path, dataset_path, run):
    """The examples assume these datasets and runs in the working directory."""
    if "export" in path.parts:
        pytest.importorskip("tf2onnx")
    for source, name in [
        (dataset_path / "train", "photos"),
        (dataset_path / "test", "held_out"),
        (run.directory, "runs/first"),
        (run.directory, "runs/second"),
    ]:
        shutil.copytree(source, name)
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    result = doctest.testmod(import_module(".".join(parts).removesuffix(".__init__")))
    assert result.attempted and not result.failed
