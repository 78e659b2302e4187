"""Importing the package: any order works, and a broken backend gives one message."""

from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import keras_ensemblekit as ek
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

LOAD_MODELS = """
import keras_ensemblekit.{first_module}
import keras, numpy as np
from keras_ensemblekit.registration import CLASS_MODULES

for path in {paths}:
    assert keras.saving.load_model(path).predict(np.ones((1, 8, 8, 3)), verbose=0).shape == (1, 3)
import keras_ensemblekit as ek
[getattr(ek, name) for name in ek.__all__]
registered = keras.saving.get_custom_objects()
classes = [cls for name, cls in registered.items() if name.startswith("keras_ensemblekit>")]
assert sorted(cls.__name__ for cls in classes) == sorted(CLASS_MODULES)
"""


def test_modules_have_no_import_cycle_even_under_type_checking():
    graph = pytest.importorskip("grimp").build_graph("keras_ensemblekit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # Or `CycleError`.


@pytest.mark.parametrize("first_module", ["schedules", "models.embeddings"])
def test_any_module_can_be_the_first_to_import_keras(first_module):
    import keras

    layers = [ek.RandomErasing(), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((8, 8, 3)), ek.Augmentation(rotation=0.1), *layers])
    model.compile(keras.optimizers.Adam(ek.WarmupDecay(0.2, 10)), "categorical_crossentropy")
    paths = ["custom.h5", "custom.keras", "cnn.keras"]
    model.save(paths[0])
    model.save(paths[1])
    ek.Classifier()(3, (8, 8, 3), 10).save(paths[2])
    result = run_python(LOAD_MODELS.format(first_module=first_module, paths=paths), check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("raise ModuleNotFoundError(\"No module named 'tensorflow'\")", "No module named"),
        ("raise TypeError('incompatible NumPy')", "TypeError: incompatible NumPy"),
    ],
    ids=["missing", "broken"],
)
def test_backend_import_failure_gives_one_message_in_python_and_in_the_command(statement, cause):
    Path("tensorflow.py").write_text(statement)  # Shadows the installed package.
    code = "import keras_ensemblekit as ek; ek.KFoldTrainer(print)"
    python_error = run_python(code, check=False, KERAS_BACKEND="tensorflow").stderr.splitlines()[-1]
    code = "from keras_ensemblekit.cli import main; main(['demo'])"
    [command_error] = run_python(code, check=False, KERAS_BACKEND="tensorflow").stderr.splitlines()
    message = command_error.removeprefix("Error: ")
    assert python_error.endswith(f"InputError: {message}")
    assert all(text in message for text in (cause, "numpy 2.", "keras 3.", "Set KERAS_BACKEND"))
