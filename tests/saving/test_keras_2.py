"""A Keras 2 file predicts what Keras 2 predicts, or is rejected with the cause."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.saving.model_file import load_model_file
from tests.support.models import to_numpy

MODEL_NAMES = [
    "flat",
    "tutorial_tf",
    "tutorial_torch",
    "teachable_machine",
    "late_input",
    "operators",
]
FILE_NAMES = [f"{name}.{suffix}" for name in MODEL_NAMES for suffix in ("h5", "keras")]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The files that keras_2_files.py writes."""
    if find_spec("tf_keras") is None:
        pytest.skip("needs the tf-keras package")
    path = tmp_path_factory.mktemp("keras_2")
    script = Path(__file__).with_name("keras_2_files.py")
    subprocess.run([sys.executable, script, path], check=True, capture_output=True)
    return path


def assert_matches_keras_2(model, path):
    expected = np.load(path.with_suffix(".npz"))
    assert np.ptp(expected["outputs"], axis=0).max() > 1e-3  # The outputs depend on the images.
    np.testing.assert_allclose(to_numpy(model(expected["images"])), expected["outputs"], atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [*FILE_NAMES, "tutorial_caffe.h5"])
def test_loaded_model_matches_keras_2(directory, name):
    assert_matches_keras_2(load_model_file(directory / name)[0], directory / name)


@pytest.mark.parametrize("name", ["tutorial_caffe.h5", "teachable_machine.h5", "operators.keras"])
def test_built_ensemble_matches_keras_2(directory, name):
    ek.build_ensemble([directory / name], output="built.keras")
    assert_matches_keras_2(keras.saving.load_model("built.keras"), directory / name)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_loss_config_is_returned(directory, suffix):
    assert load_model_file(directory / f"late_input.{suffix}")[1]["config"]["from_logits"]


@pytest.mark.backend("tensorflow")
def test_content_determines_the_format(directory):
    copies = {"flat.h5": "a.keras", "flat.keras": "b.h5", "teachable_machine.windows": "c.keras"}
    for source, copy in copies.items():
        shutil.copyfile(directory / source, copy)
        assert_matches_keras_2(load_model_file(Path(copy))[0], directory / source)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_untranslatable_part_is_named(directory, suffix):
    for name, message in {
        "unknown_function": "Keras 2 wrote it, and it uses tf.math.cumsum",
        "hard_sigmoid": "Keras 2 wrote it, and it uses hard_sigmoid",
        "custom_layer": "uses Doubling, which is not part of Keras 3",
        "lambda": "Lambda layer, which would run code",
    }.items():
        with pytest.raises(ek.InputError, match=message):
            load_model_file(directory / f"{name}.{suffix}")


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_trusted_lambda_loads_unless_it_uses_a_global(directory, suffix):
    path = directory / f"lambda.{suffix}"
    assert_matches_keras_2(load_model_file(path, safe_mode=False)[0], path)
    with pytest.raises(ek.InputError, match="uses the global name 'tf'"):
        load_model_file(directory / f"lambda_with_global.{suffix}", safe_mode=False)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_tensorflow_hub_layer_gets_a_replacement_backbone(directory, suffix):
    with pytest.raises(ek.InputError, match="TensorFlow Hub layer") as raised:
        load_model_file(directory / f"tensorflow_hub.{suffix}")
    assert "import" not in str(raised.value)
    [name] = re.findall(r"--model (\S+)", str(raised.value))
    assert ek.load_backbone(name, 32).output_shape == (None, 1280)
