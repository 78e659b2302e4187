"""`build_ensemble` never runs code from a member that the user did not trust."""

from pathlib import Path

import keras
import pytest
from keras import layers

import keras_ensemblekit as ek
from tests.saving.archives import edit_config


@keras.saving.register_keras_serializable("tests")
def ignore_arguments(x, **_):
    return x


def save_member(path, layer):
    keras.Sequential([keras.Input((2,)), layer, layers.Dense(2, "softmax")]).save(path)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("has_trusted_member", [False, True])
def test_code_that_a_save_would_activate_is_rejected(has_trusted_member):
    """Safe mode accepts a 0-d object array as data, and saving writes it as a live config."""
    marker_layer = layers.Lambda(lambda x: (open("marker", "w").close(), x)[1])  # noqa: PTH123
    array = {"value": keras.saving.serialize_keras_object(marker_layer), "dtype": "object"}

    def hide_code(config):
        config["config"]["layers"][1]["config"]["arguments"] = {
            "unused": {"class_name": "__numpy__", "config": array}
        }

    save_member("untrusted.keras", layers.Lambda(ignore_arguments, output_shape=(2,)))
    edit_config("untrusted.keras", hide_code)
    members = ["untrusted.keras"]
    if has_trusted_member:
        save_member("trusted.keras", layers.Lambda(lambda x: 2 * x))
        members.append(ek.Member("trusted.keras", safe_mode=False))
    with pytest.raises(ek.InputError, match="contains code"):
        ek.build_ensemble(members, output="e.keras")
    assert not Path("marker").exists() and not Path("e.keras").exists()
