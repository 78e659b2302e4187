"""Write a model as an ONNX file."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper

from keras_ensemblekit.export.onnx_quantization import quantize_model

_OPSET = 18
_OUTPUT_NAMES = ("values", "ood_score")


def write_model(model: keras.Model, path: Path, int8: bool) -> None:
    """Convert `model` to a file that takes a batch of any length."""
    proto = _convert(model)
    _divide_before_erf(proto.graph)
    onnx.save(quantize_model(proto, path) if int8 else proto, path)


def write_metadata(path: Path, config: dict[str, Any]) -> None:
    """Store each entry of `config` as a metadata property whose value is JSON."""
    proto = onnx.load(path)
    helper.set_model_props(proto, {key: json.dumps(value) for key, value in config.items()})
    onnx.save(proto, path)


def _convert(model: keras.Model) -> onnx.ModelProto:
    """Keras's exporter does the same, but hides the traced function, whose captures are needed."""

    @tf.function
    def serve(x: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(_OUTPUT_NAMES, keras.tree.flatten(model(x, training=False))))

    signature = [tf.TensorSpec(model.input.shape, model.input.dtype, model.input.name)]
    proto, _ = tf2onnx.convert.from_function(serve, signature, _OPSET)
    proto.graph.output.sort(key=lambda output: _OUTPUT_NAMES.index(output.name))
    # tf2onnx makes an input of each constant that a layer holds, such as `Normalization`'s mean.
    inputs = {spec.name: spec for spec in proto.graph.input}
    for constant, placeholder in serve.get_concrete_function(*signature).graph.captures:
        if placeholder.name in inputs:
            proto.graph.input.remove(inputs[placeholder.name])
            proto.graph.initializer.append(
                numpy_helper.from_array(constant.numpy(), placeholder.name)
            )
    return proto


def _divide_before_erf(graph: onnx.GraphProto) -> None:
    """ONNX Runtime fuses GELU only if it has a division, which TensorFlow optimizes away."""
    scalars = {tensor.name: tensor for tensor in graph.initializer if not tensor.dims}
    erf_inputs = {node.input[0] for node in graph.node if node.op_type == "Erf"}
    for node in graph.node:
        if node.op_type == "Mul" and node.output[0] in erf_inputs and node.input[1] in scalars:
            divisor = 1 / numpy_helper.to_array(scalars[node.input[1]])
            node.op_type, node.input[1] = "Div", f"{node.name}/divisor"
            graph.initializer.append(numpy_helper.from_array(np.array(divisor), node.input[1]))
