"""Translate the config of a Keras 2 model into that of the same model in Keras 3.

Keras 3 reads Keras 2's weights, but not its graphs. The translation is from data to data, with
one entry for each layer, so the weights still match and no code in the file is run.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py

from keras_ensemblekit.saving.configs import Config

type Reference = list[Any]  # A layer name, a call index and an output index.

# Maps a TensorFlow function to the Keras operation and the keyword of its second operand.
_BINARY_FUNCTIONS = {
    "__operators__.add": ("Add", "y"),
    "math.add": ("Add", "y"),
    "nn.bias_add": ("Add", "bias"),
    "math.subtract": ("Subtract", "y"),
    "math.multiply": ("Multiply", "y"),
    "math.truediv": ("TrueDivide", "y"),
    "math.divide": ("TrueDivide", "y"),
    "math.maximum": ("Maximum", "y"),
    "math.minimum": ("Minimum", "y"),
}
# Maps a TensorFlow function to the Keras operation and the keywords that both accept.
_UNARY_FUNCTIONS = {
    "cast": ("Cast", {"dtype"}),
    "concat": ("Concatenate", {"axis"}),
    "expand_dims": ("ExpandDims", {"axis"}),
    "math.reduce_max": ("Max", {"axis", "keepdims"}),
    "math.reduce_mean": ("Mean", {"axis", "keepdims"}),
    "math.reduce_sum": ("Sum", {"axis", "keepdims"}),
    "math.sigmoid": ("Sigmoid", set()),
    "nn.relu": ("Relu", set()),
    "nn.relu6": ("Relu6", set()),
    "nn.softmax": ("Softmax", {"axis"}),
}
_OPERATION_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_CONSTANT_MARKER = "_CONSTANT_VALUE"  # In a reference, instead of a layer's name.
_REVERSED_CHANNELS = [
    {"class_name": "__ellipsis__", "config": {}},
    {"start": None, "stop": None, "step": -1},
]

_TRAINING_SETTINGS = re.compile(
    r".*_(initializer|regularizer|constraint)|renorm.*|batch_input_shape"
)
# Settings that Keras 3 has dropped, with the value at which they had no effect.
_REMOVED_SETTINGS = {"groups": 1, "ragged": False, "time_major": False}


class TranslationError(ValueError):
    """A part of a Keras 2 model that has no equivalent in Keras 3. The message names the part."""


def translate_entry(entry: Config) -> Any:
    """Translate one object of a Keras 2 config, whose nested objects are already translated.

    This is an `object_hook` for `json.loads`.

    Args:
        entry: Any JSON object in the config.

    Returns:
        What Keras 3 would have written, except that layers do not name their module.

    Example:
        >>> settings = {"name": "a/b", "alpha": 0.1}
        >>> translate_entry({"class_name": "LeakyReLU", "config": settings})
        {'class_name': 'LeakyReLU', 'config': {'name': 'a__b', 'negative_slope': 0.1}}
    """
    class_name, settings = entry.get("class_name"), entry.get("config")
    if class_name == "__ellipsis__":
        return {"class_name": class_name, "config": {}}
    if class_name in ("__tuple__", "TensorShape"):
        return entry["items"]
    if class_name == "Policy":
        return entry["config"]["name"]
    if class_name == "Sequential":
        return _translate_sequential(entry)
    if class_name in ("Functional", "Model"):
        return _create_entry(entry, "Functional", _translate_graph(entry["config"]))
    if isinstance(settings, dict) and ("trainable" in settings or "name" in settings):
        return _translate_layer(entry)
    return entry


def rename_weights(path: Path) -> None:
    """Move the weights that were extracted from a `.keras` file to the paths that Keras 3 reads.

    A path names each layer by its class and a number, as in `layers/dense_1/vars`. Keras 2.12 and
    2.13 numbered some layers twice, under another name. On Windows, the separator was a backslash.
    """
    with h5py.File(path, "r+") as file:
        stored_paths: list[str] = []
        file.visit(stored_paths.append)
        components_by_path = {
            old_path: re.split(
                r"[/\\]", old_path.replace("_layer_checkpoint_dependencies", "layers")
            )
            for old_path in stored_paths
            if old_path.endswith("/vars")
        }
        used_numbers = defaultdict(set)  # For each class in each model.
        for components in components_by_path.values():
            for _, model_path, class_name, number in _find_numbered_layers(components):
                used_numbers[model_path, class_name].add(number)
        for old_path, components in components_by_path.items():
            new_components = list(components)
            for index, model_path, class_name, number in _find_numbered_layers(components):
                rank = sorted(used_numbers[model_path, class_name]).index(number)
                new_components[index] = f"{class_name}_{rank}" if rank else class_name
            if (new_path := "/".join(new_components)) != old_path:
                file.move(old_path, new_path)


def _find_numbered_layers(components: list[str]) -> Iterator[tuple[int, str, str, int]]:
    """Yield the index, the model's path, the class name and the number of each layer on a path."""
    for index in range(1, len(components)):
        if components[index - 1] == "layers":
            class_name, _, number = components[index].rpartition("_")
            if not number.isdecimal():
                class_name, number = components[index], "0"
            yield index, "/".join(components[:index]), class_name, int(number)


def _create_entry(old_entry: Config, class_name: str, settings: Config) -> Config:
    if "name" in settings:
        settings = {**settings, "name": _sanitize_name(settings["name"])}
    graph_fields: Config = {
        key: old_entry[key] for key in ("name", "inbound_nodes") if key in old_entry
    }
    return {**graph_fields, "class_name": class_name, "config": settings}


def _sanitize_name(name: str) -> str:
    """Replace the slashes that Keras 3 forbids in a name, and the dots that PyTorch forbids."""
    return re.sub(r"[/.]", "__", name)


def _translate_layer(entry: Config) -> Config:
    class_name, old_config = entry.get("registered_name") or entry["class_name"], entry["config"]
    if class_name == "TensorFlowOpLayer":
        raise TranslationError(f"the TensorFlow operation {old_config['node_def']['op']}")
    if "hard_sigmoid" in (old_config.get("activation"), old_config.get("recurrent_activation")):
        raise TranslationError("hard_sigmoid with its old slope")
    settings = {
        key: value
        for key, value in old_config.items()
        if not _TRAINING_SETTINGS.fullmatch(key)
        and (class_name == "GroupNormalization" or (key, value) not in _REMOVED_SETTINGS.items())
    }
    if class_name == "InputLayer":
        settings["batch_shape"] = old_config["batch_input_shape"]
    elif class_name == "BatchNormalization" and isinstance(old_config["axis"], list):
        [settings["axis"]] = old_config["axis"]
    elif class_name == "LeakyReLU":
        settings["negative_slope"] = settings.pop("alpha")
    elif class_name == "Lambda":
        settings = _translate_lambda(old_config)
    layer = _create_entry(entry, class_name, settings)
    if "batch_input_shape" in old_config:
        layer["build_config"] = {"input_shape": old_config["batch_input_shape"]}
    return layer


def _translate_lambda(old_config: Config) -> Config:
    """Translate a `Lambda` layer's settings. Safe mode rejects the result like any lambda."""
    function = old_config["function"]
    if isinstance(function, list):
        code = dict(zip(("code", "defaults", "closure"), function))
        function = {"class_name": "__lambda__", "config": code}
    return {
        "name": old_config["name"],
        "function": function,
        "arguments": old_config.get("arguments"),
    }


def _translate_sequential(entry: Config) -> Config:
    """Translate a `Sequential` model, without its `trainable` flag.

    Keras 3 would propagate the flag to the layers, whose flags determine the order of the weights
    in an `.h5` file.
    """
    old_config = entry["config"]
    if not isinstance(old_config, dict):
        old_config = {"layers": old_config}
    settings = {key: old_config[key] for key in ("name", "layers") if key in old_config}
    model = _create_entry(entry, "Sequential", settings)
    first_layer = old_config["layers"][0]
    while first_layer["class_name"] == "Functional":
        first_layer = first_layer["config"]["layers"][0]
    build_config = first_layer.get("build_config") or entry.get("build_config") or {}
    if shape := build_config.get("input_shape") or old_config.get("build_input_shape"):
        model["build_config"] = {"input_shape": shape}
    return model


def _translate_graph(old_config: Config) -> Config:
    # Keras 2 numbers the calls of a nested model from 1, and those of other layers from 0.
    first_calls: dict[str, int] = {}
    nodes = [layer["inbound_nodes"] for layer in old_config["layers"]]
    for name, call, *_ in _find_references(
        [nodes, old_config["input_layers"], old_config["output_layers"]]
    ):
        first_calls[name] = min(call, first_calls.setdefault(name, call))
    model_names = {
        layer["name"] for layer in old_config["layers"] if layer["class_name"] == "Functional"
    }

    def get_history(reference: Reference) -> Reference:
        name, call, output, *_ = reference
        return [_sanitize_name(name), call - first_calls[name], output]

    def translate_tensor(reference: Reference) -> Any:
        if reference[0] == _CONSTANT_MARKER:
            return reference[2]
        spec = {"shape": [], "dtype": "float32", "keras_history": get_history(reference)}
        return {"class_name": "__keras_tensor__", "config": spec}

    def translate_endpoint(reference: Reference) -> Reference:
        name, call, output = get_history(reference)
        # In a model's inputs and outputs, Keras 3 also numbers a nested model's calls from 1.
        return [name, call + (reference[0] in model_names), output]

    layers = []
    for layer in old_config["layers"]:
        calls = [_translate_call(node, translate_tensor) for node in layer["inbound_nodes"]]
        layer = {**layer, "name": _sanitize_name(layer["name"]), "inbound_nodes": calls}
        layers.append(
            _translate_operation(layer) if layer["class_name"] in _OPERATION_LAYERS else layer
        )
    return {
        "name": old_config["name"],
        "layers": layers,
        "input_layers": _replace_references(
            _unwrap_single_item(old_config["input_layers"]), translate_endpoint
        ),
        "output_layers": _replace_references(
            _unwrap_single_item(old_config["output_layers"]), translate_endpoint
        ),
    }


def _translate_call(node: Any, translate_tensor: Callable[[Reference], Any]) -> Config:
    """Translate a node, which lists the first argument's tensors, each with the keywords."""
    first_reference = next(_find_references(node))
    keywords = first_reference[3] if len(first_reference) > 3 else {}
    call = {"args": [_unwrap_single_item(node)], "kwargs": keywords}
    return _replace_references(call, translate_tensor)


def _translate_operation(layer: Config) -> Config:
    """Translate a TensorFlow function call on a model's tensors into a Keras operation."""
    function = layer["config"]["function"]
    [call] = layer["inbound_nodes"]
    operands = call["args"]
    settings = {
        key: value
        for key, value in call["kwargs"].items()
        if key != "name" and value is not None and (key, value) != ("data_format", "NHWC")
    }
    if function in _BINARY_FUNCTIONS and set(settings) == {_BINARY_FUNCTIONS[function][1]}:
        class_name, operand_name = _BINARY_FUNCTIONS[function]
        operands = [
            _convert_to_array(operand) for operand in (*operands, settings.pop(operand_name))
        ]
    elif function in _UNARY_FUNCTIONS and set(settings) <= _UNARY_FUNCTIONS[function][1]:
        class_name = _UNARY_FUNCTIONS[function][0]
    elif settings == {"slice_spec": _REVERSED_CHANNELS}:
        class_name, settings = "Flip", {"axis": -1}  # PyTorch cannot slice backwards.
    elif set(settings) == {"slice_spec"}:
        class_name, operands = "GetItem", [*operands, _translate_index(settings.pop("slice_spec"))]
    else:
        raise TranslationError(f"tf.{function}")
    return {
        "class_name": class_name,
        "config": {"name": layer["name"], **settings},
        "name": layer["name"],
        "inbound_nodes": [{"args": operands, "kwargs": {}}],
    }


def _convert_to_array(operand: Any) -> Any:
    if isinstance(operand, list):
        return {"class_name": "__numpy__", "config": {"value": operand, "dtype": "float32"}}
    return operand


def _translate_index(spec: Any) -> Any:
    if isinstance(spec, list):
        return [_translate_index(element) for element in spec]
    is_slice = isinstance(spec, dict) and "step" in spec
    return {"class_name": "__slice__", "config": spec} if is_slice else spec


def _unwrap_single_item(references: Any) -> Any:
    """Unwrap a single tensor, which Keras 2 lists. Keras 3 would pass the list to the layer."""
    return references[0] if isinstance(references, list) and len(references) == 1 else references


def _is_reference(entry: Any) -> bool:
    return (
        isinstance(entry, list)
        and len(entry) in (3, 4)
        and isinstance(entry[0], str)
        and isinstance(entry[1], int)
    )


def _find_references(entry: Any) -> Iterator[Reference]:
    if _is_reference(entry):
        yield entry
        yield from _find_references(entry[3:])
    elif isinstance(entry, list | dict):
        for element in entry.values() if isinstance(entry, dict) else entry:
            yield from _find_references(element)


def _replace_references(entry: Any, replace: Callable[[Reference], Any]) -> Any:
    if _is_reference(entry):
        return replace(entry)
    if isinstance(entry, dict):
        return {key: _replace_references(value, replace) for key, value in entry.items()}
    if isinstance(entry, list):
        return [_replace_references(element, replace) for element in entry]
    return entry
