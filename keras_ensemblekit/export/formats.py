"""The export formats, and checks of their optional dependencies. Nothing here imports Keras."""

from importlib.util import find_spec
from pathlib import Path

from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.utils.files import PathLike

ONNX_SUFFIX = ".onnx"
LITERT_SUFFIX = ".tflite"

_RUNTIME_PACKAGES = {ONNX_SUFFIX: "onnxruntime", LITERT_SUFFIX: "ai_edge_litert"}
_CONVERTER_PACKAGES = {
    ONNX_SUFFIX: ("tensorflow", "onnx", "tf2onnx"),
    LITERT_SUFFIX: ("tensorflow",),
}
_INSTALL_HINT = 'install the [export] extra: pip install ".[export]"'


def is_export_path(source: object) -> bool:
    """Return whether `source` is the path of an `.onnx` or `.tflite` file."""
    return isinstance(source, str | Path) and Path(source).suffix in _RUNTIME_PACKAGES


def check_output_format(output: PathLike | None, int8: bool, backend: str | None = None) -> None:
    """Raise an `InputError` if this installation cannot write `output`.

    Args:
        output: The argument of `build_ensemble`.
        int8: Whether the weights are to be quantized.
        backend: The Keras backend, or `None` before Keras is imported.
    """
    suffix = ".keras" if output is None else Path(output).suffix
    is_known = suffix in (".keras", *_RUNTIME_PACKAGES)
    check_argument(is_known, "output", "a .keras, .onnx or .tflite file", str(output))
    if suffix == ".keras":
        if int8:
            raise InputError("`int8=True` requires an `output` that ends in .onnx or .tflite.")
        return
    fixes = []
    if not all(map(find_spec, (_RUNTIME_PACKAGES[suffix], *_CONVERTER_PACKAGES[suffix]))):
        fixes.append(_INSTALL_HINT)
    if backend not in (None, "tensorflow"):
        fixes.append("set KERAS_BACKEND=tensorflow (members of any backend load there)")
    if fixes:
        raise InputError(f"To write a {suffix} file, {'; and '.join(fixes)}.")


def check_runtime_installed(path: Path) -> None:
    """Raise an `InputError` if the runtime for the export at `path` is not installed."""
    if not find_spec(_RUNTIME_PACKAGES[path.suffix]):
        raise InputError(f"To run a {path.suffix} file, {_INSTALL_HINT}.")
