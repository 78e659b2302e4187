"""Quantize an ONNX model to int8, without a calibration set."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

_MATMUL_OPS = ("MatMul", "Gemm")
# A matrix with this many rows and columns is multiplied in integers. A narrower one is probably
# a head, where that would save little time and lose much accuracy.
_MIN_INTEGER_DIMENSION = 128
_MIN_PACKED_WEIGHT_COUNT = 2**12  # Fewer weights are not worth their rounding errors.


def quantize_model(proto: onnx.ModelProto, scratch_path: Path) -> onnx.ModelProto:
    """Make wide dense layers compute in int8, and store other large kernels in int8.

    Args:
        proto: A float model with one input. It is modified.
        scratch_path: A file that ONNX Runtime's quantizer may overwrite.
    """
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    integer_nodes, packed_kernels = [], {}
    for node in proto.graph.node:
        if node.op_type not in (*_MATMUL_OPS, "Conv") or node.input[1] not in weights:
            continue
        kernel = weights[node.input[1]]
        if node.op_type in _MATMUL_OPS and min(kernel.dims) >= _MIN_INTEGER_DIMENSION:
            integer_nodes += [node.name, f"{node.name}_MatMul"]  # The name that a Gemm gets.
        elif np.prod(kernel.dims) >= _MIN_PACKED_WEIGHT_COUNT:
            packed_kernels[kernel.name] = kernel
    for kernel in packed_kernels.values():
        _pack_kernel(proto.graph, kernel)
    if not integer_nodes:
        return proto
    quantize_dynamic(
        proto,
        scratch_path,
        ["MatMul"],
        per_channel=True,
        # With the full range, sums overflow on CPUs without VNNI, which verification cannot see.
        reduce_range=True,
        nodes_to_quantize=integer_nodes,
    )
    proto = onnx.load(scratch_path)
    proto.graph.CopyFrom(_scan_over_batch(proto.graph))
    return proto


def _pack_kernel(graph: onnx.GraphProto, kernel: onnx.TensorProto) -> None:
    """Store 8 bits per weight and a scale per slice. The runtime unpacks them when it loads.

    ONNX Runtime's integer convolutions are slower than its float ones, unless they are calibrated.
    """
    name, values = kernel.name, numpy_helper.to_array(kernel)
    maxima = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True)
    scales = np.where(maxima > 0, maxima / np.iinfo("int8").max, 1).astype(values.dtype)
    unpack_nodes = [
        helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float"], to=kernel.data_type),
        helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [name]),
    ]
    kernel.CopyFrom(
        numpy_helper.from_array((values / scales).round().astype("int8"), f"{name}/int8")
    )
    graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
    for index, node in enumerate(unpack_nodes):
        graph.node.insert(index, node)


def _scan_over_batch(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Wrap `graph` in a loop that runs it on one sample at a time.

    Dynamic quantization computes one activation scale for a whole tensor, so in a batch each
    sample's outputs would depend on the other samples.
    """
    body = onnx.compose.add_prefix_graph(graph, "sample/")
    [input_name] = [spec.name for spec in graph.input]
    output_names = [spec.name for spec in graph.output]
    scanned_names = [f"{name}/scanned" for name in output_names]
    # `Scan` slices off the first axis, so a second one takes its place as a batch of 1.
    nodes = [
        helper.make_node("Unsqueeze", [input_name, "batch_axis"], ["batches"]),
        helper.make_node("Scan", ["batches"], scanned_names, body=body, num_scan_inputs=1),
        *(
            helper.make_node("Squeeze", [scanned_name, "batch_axis"], [name])
            for scanned_name, name in zip(scanned_names, output_names)
        ),
    ]
    batch_axis = numpy_helper.from_array(np.array([1], "int64"), "batch_axis")
    return helper.make_graph(nodes, graph.name, graph.input, graph.output, [batch_axis])
