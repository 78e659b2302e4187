"""Convert a model for ONNX Runtime or LiteRT, and commit the file only if it is verified."""

import logging
import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import keras
import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.errors import InputError, format_truncated_list, get_first_line
from keras_ensemblekit.export import verification
from keras_ensemblekit.export.formats import ONNX_SUFFIX
from keras_ensemblekit.export.metadata import serialize_export_metadata
from keras_ensemblekit.export.runtime import Runtime, load_runtime
from keras_ensemblekit.export.verification import ExportResult
from keras_ensemblekit.models import signature
from keras_ensemblekit.saving.metadata import ModelMetadata, select_largest_input
from keras_ensemblekit.utils.files import atomic_write
from keras_ensemblekit.utils.process import suppress_stderr

logger = logging.getLogger(__name__)

_UNSUPPORTED_OP = re.compile(r"(?:error: 'tf\.|\): 'tf\.|No Op registered for )(\w+)")


def export_model(
    model: keras.Model, metadata: ModelMetadata, path: Path, int8: bool, images: ImageSet | None
) -> ExportResult:
    """Convert `model`, run the result, and compare it with `model`.

    Args:
        model: A float32 model with one input of a fixed size. It outputs the task's values, and
            an OOD score if `metadata` has a threshold for one.
        metadata: Its task, thresholds and image inputs.
        path: An `.onnx` or `.tflite` file. It is written only if the verification passes.
        int8: Whether to quantize the weights.
        images: What to verify on. Without any, a float export is verified on random inputs.

    Returns:
        The measurements.

    Raises:
        InputError: If the model does not convert, if a float export differs from it, or if an
            int8 export changes more than 2% of its predicted labels.
    """
    task = metadata.task
    assert task is not None
    samples, description = verification.select_samples(
        model, select_largest_input(metadata.image_inputs), images, int8
    )
    logger.info(
        "Converting to %s, then verifying on %d %s.", path.suffix, len(samples), description
    )
    # The writers import TensorFlow and the optional packages.
    writer = import_module(f"{__package__}.{'onnx' if path.suffix == ONNX_SUFFIX else 'litert'}")
    with atomic_write(path) as temporary_path:
        runtime = _convert(writer, model, temporary_path, int8)
        actual, seconds = verification.time_outputs(runtime, samples.astype(model.input.dtype))
        expected = verification.compute_reference_outputs(model, samples)
        if int8 and metadata.ood_threshold is not None:
            # Quantization noise adds to every distance, and would raise the false positive rate.
            shift = float(np.median(actual[1] - expected[1]))
            metadata = replace(metadata, ood_threshold=metadata.ood_threshold + shift)
        writer.write_metadata(temporary_path, serialize_export_metadata(metadata))
        result = ExportResult(
            path=path,
            byte_count=temporary_path.stat().st_size,
            seconds=seconds,
            sample_description=description,
            sample_count=len(samples),
            changed_count=verification.count_changed_labels(actual[0], expected[0], task),
            max_difference=float(np.abs(actual[0] - expected[0]).max()),
        )
        if int8:
            verification.check_int8_result(result)
        else:
            verification.check_float_outputs(actual, expected, path)
    return result


def _convert(writer: ModuleType, model: keras.Model, path: Path, int8: bool) -> Runtime:
    """Write the file, and load it as its users will."""
    from keras_ensemblekit.export.compatible_ops import use_compatible_ops

    try:
        with _suppress_converter_logs(), use_compatible_ops():
            writer.write_model(model, path, int8)
            runtime = load_runtime(path)
            # A runtime initializes itself in its first call.
            batch = signature.make_probe_batch(model.input, sample_count=1)
            runtime.run(batch.astype(model.input.dtype))
    except Exception as error:  # Each converter and runtime has exception types of its own.
        op_names = sorted(set(_UNSUPPORTED_OP.findall(str(error))))
        raise InputError(
            f"A member has an operation that a {path.suffix} file does not support "
            f"({format_truncated_list(op_names) or get_first_line(error)}). Write another format, "
            "or omit that member."
        ) from error
    return runtime


@contextmanager
def _suppress_converter_logs() -> Generator[None]:
    """The converters log many pages, from Python and from C++."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with suppress_stderr():
            yield
    finally:
        logging.disable(previous_level)
