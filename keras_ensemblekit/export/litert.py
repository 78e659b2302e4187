"""Write a model as a LiteRT file."""

import json
import zipfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_ensemblekit.export.metadata import LITERT_METADATA_ENTRY


def write_model(model: keras.Model, path: Path, int8: bool) -> None:
    """Convert `model` to a file that takes one sample at a time."""
    spec = keras.InputSpec(model.input.dtype, (1, *model.input.shape[1:]), name=model.input.name)
    model.export(
        path,
        "litert",
        verbose=False,
        input_signature=[spec],
        # By default the file may hold operations that require all of TensorFlow to run.
        target_spec={"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS]},
        optimizations=[tf.lite.Optimize.DEFAULT] if int8 else [],
    )
    _sort_outputs(path)


def write_metadata(path: Path, config: dict[str, Any]) -> None:
    """Append `config` as a zip archive, which is how LiteRT attaches files to a model."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(LITERT_METADATA_ENTRY, json.dumps(config, indent=2))


def _sort_outputs(path: Path) -> None:
    """Put the graph's outputs in the order of their signature names, `output_0` first.

    The converter orders them arbitrarily, and most clients read them by position.
    """
    content = bytearray(path.read_bytes())
    model = schema.Model.GetRootAs(content)
    signature = model.SignatureDefs(0)
    outputs = [signature.Outputs(index) for index in range(signature.OutputsLength())]
    outputs.sort(key=lambda output: output.Name())
    tensor_indices = model.Subgraphs(signature.SubgraphIndex()).OutputsAsNumpy()  # A view.
    tensor_indices[:] = [output.TensorIndex() for output in outputs]
    path.write_bytes(content)
