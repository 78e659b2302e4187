"""No load runs code from a model file that the user did not trust."""

import json
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.saving.model_file import (
    convert_to_float32,
    copy_for_inference,
    load_model_file,
    reload_model,
)
from tests.saving.archives import SERIALIZED_LAMBDAS, edit_config
from tests.support.models import to_numpy

INPUTS = np.array([[1.0, -2.0]], "float32")
MARKER = Path("marker")
SCALE = 255


@keras.saving.register_keras_serializable("tests")
def apply_function(x, function):
    return function(x)


def build_model(*body):
    return keras.Sequential([keras.Input((2,)), *body])


def serialize_marker_layer():
    """Return the config of a layer whose function creates `MARKER` in the current directory."""
    layer = layers.Lambda(lambda x: (open("marker", "w").close(), x)[1])  # noqa: PTH123
    return keras.saving.serialize_keras_object(layer)


@pytest.fixture
def member_with_hidden_code():
    """A model that safe mode accepted. Saving it turns a 0-d array into a serialized lambda."""
    build_model(layers.Lambda(keras.activations.relu, dtype="mixed_float16")).save("hidden.keras")
    hidden = {"value": serialize_marker_layer(), "dtype": "object"}

    def hide_code(config):
        arguments = {"max_value": {"class_name": "__numpy__", "config": hidden}}
        config["config"]["layers"][1]["config"].update(arguments=arguments, output_shape=[2])

    edit_config("hidden.keras", hide_code)
    model = load_model_file(Path("hidden.keras"))[0]
    model.save("saved_again.keras")
    with zipfile.ZipFile("saved_again.keras") as archive:
        saved_layer = json.loads(archive.read("config.json"))["config"]["layers"][1]
    assert saved_layer["config"]["arguments"]["max_value"]["class_name"] == "Lambda"
    return model


@pytest.mark.parametrize("has_trusted_member", [False, True])
def test_code_hidden_in_data_is_rejected_after_a_save(member_with_hidden_code, has_trusted_member):
    trusted_members = [layers.Lambda(lambda x: x * 2)] if has_trusted_member else []
    model = build_model(*trusted_members, member_with_hidden_code)
    model.save("ensemble.keras")
    for load in (
        lambda: reload_model(model, Path("ensemble.keras")),
        lambda: copy_for_inference(model),
        lambda: convert_to_float32(model),
    ):
        with pytest.raises(ek.InputError, match="contains code that is not a layer's function"):
            load()
    assert not MARKER.exists()


def test_lambda_in_a_file_runs_only_without_safe_mode():
    build_model(layers.Identity()).save("model.keras")
    edit_config(
        "model.keras", lambda config: config["config"]["layers"].append(serialize_marker_layer())
    )
    with pytest.raises(ek.InputError, match="would run code from the file"):
        load_model_file(Path("model.keras"))
    assert not MARKER.exists()
    load_model_file(Path("model.keras"), safe_mode=False)
    assert MARKER.exists()


@pytest.mark.backend("tensorflow")
def test_class_in_place_of_a_function_is_rejected():
    build_model(layers.Lambda(keras.activations.relu)).save("model.keras")
    function = {"module": "keras.layers", "class_name": "function", "config": "Identity"}
    edit_config(
        "model.keras",
        lambda config: config["config"]["layers"][1]["config"].update(function=function),
    )
    with pytest.raises(ek.InputError, match="Received: the class Identity"):
        load_model_file(Path("model.keras"))


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_lambdas_of_the_saved_model_are_reloaded():
    def create_scaling(factor):
        return layers.Lambda(lambda x: x * factor, output_shape=lambda shape: shape)

    shift = layers.Lambda(apply_function, arguments={"function": lambda x: x + 1.0})
    model = build_model(create_scaling(2.0), create_scaling(3.0), shift)
    model.save("model.keras")
    for loaded in (reload_model(model, Path("model.keras")), copy_for_inference(model)[0]):
        np.testing.assert_allclose(to_numpy(loaded(INPUTS)), 6 * INPUTS + 1)


@pytest.mark.backend("torch")
def test_torch_module_is_reloaded_only_if_the_model_contains_it():
    import torch

    models = [
        build_model(layers.TorchModuleWrapper(torch.nn.Linear(2, 3), output_shape=(None, 3)))
        for _ in range(2)
    ]
    models[0].save("model.keras")
    loaded = reload_model(models[0], Path("model.keras"))
    np.testing.assert_allclose(to_numpy(loaded(INPUTS)), to_numpy(models[0](INPUTS)))
    with pytest.raises(ek.InputError, match="contains code"):
        reload_model(models[1], Path("model.keras"))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("safe_mode", [True, False])
def test_lambda_from_another_python_version_is_rejected(safe_mode):
    build_model(layers.Lambda(lambda x: x / 255.0)).save("model.keras")

    def replace_code(config):
        function = config["config"]["layers"][1]["config"]["function"]
        function["config"]["code"] = SERIALIZED_LAMBDAS["3.11"]

    edit_config("model.keras", replace_code)
    message = rf"Python 3.11 or 3.12, and cannot run in Python 3\.{sys.version_info.minor}"
    with pytest.raises(ek.InputError, match=message) as raised:
        load_model_file(Path("model.keras"), safe_mode)
    assert "safe_mode" not in str(raised.value)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("output_shape", [None, (2,)])
def test_lambda_that_uses_a_global_is_rejected(output_shape):
    model = build_model(layers.Lambda(lambda x: x / SCALE, output_shape))
    model.save("model.keras")
    with pytest.raises(ek.InputError, match="uses the global name 'SCALE'"):
        copy_for_inference(model)
    with pytest.raises(ek.InputError, match="uses the global name 'SCALE'"):
        load_model_file(Path("model.keras"), safe_mode=False)
