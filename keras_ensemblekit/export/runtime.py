"""Run an ONNX or LiteRT file on the CPU. Neither Keras nor TensorFlow is imported."""

import json
import zipfile
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from keras_ensemblekit.export.formats import ONNX_SUFFIX, check_runtime_installed
from keras_ensemblekit.export.metadata import LITERT_METADATA_ENTRY
from keras_ensemblekit.utils.threads import get_usable_cores


class Runtime(Protocol):
    """A loaded export."""

    channel_count: int  # The length of the input's last axis.

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        """Compute each output of the file for a batch of any length."""

    def read_metadata(self) -> dict[str, Any]:
        """Read the metadata that `export_model` stored."""


def load_runtime(path: Path) -> Runtime:
    """Load the export at `path` with the runtime that its suffix names."""
    check_runtime_installed(path)
    return _OnnxRuntime(path) if path.suffix == ONNX_SUFFIX else _LiteRtRuntime(path)


def convert_pixels(pixels: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert a batch of decoded RGB images to the float32 input of an export."""
    pixels = pixels.astype("float32")
    if channel_count == 1:
        return np.array([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in pixels])[..., None]
    return pixels


class _OnnxRuntime:
    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(get_usable_cores())
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        [self._input] = self._session.get_inputs()
        self.channel_count = self._input.shape[-1]

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {self._input.name: batch})

    def read_metadata(self) -> dict[str, Any]:
        properties = self._session.get_modelmeta().custom_metadata_map
        return {key: json.loads(text) for key, text in properties.items()}


class _LiteRtRuntime:
    def __init__(self, path: Path) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._path = path
        # Loaded from bytes, since a memory-mapped file cannot be renamed on Windows.
        self._interpreter = Interpreter(
            model_content=path.read_bytes(), num_threads=len(get_usable_cores())
        )
        self._interpreter.allocate_tensors()
        [self._input] = self._interpreter.get_input_details()
        self.channel_count = int(self._input["shape"][-1])

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        indices = [details["index"] for details in self._interpreter.get_output_details()]
        results = []
        for sample in batch:  # The file takes one sample at a time.
            self._interpreter.set_tensor(self._input["index"], sample[None])
            self._interpreter.invoke()
            results.append([self._interpreter.get_tensor(index) for index in indices])
        return [np.concatenate(arrays) for arrays in zip(*results)]

    def read_metadata(self) -> dict[str, Any]:
        from keras_ensemblekit.saving.file_checks import check_json_size  # It imports h5py.

        with zipfile.ZipFile(self._path) as archive:
            entry = archive.getinfo(LITERT_METADATA_ENTRY)
            check_json_size(self._path, entry.filename, entry.file_size)
            return json.loads(archive.read(entry))
