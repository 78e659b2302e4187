"""Compare an export with the Keras model that it was converted from."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.export.runtime import Runtime, convert_pixels
from keras_ensemblekit.models import signature
from keras_ensemblekit.models.prediction import predict_samples
from keras_ensemblekit.saving.metadata import ImageInput
from keras_ensemblekit.tasks import Regression, Task
from keras_ensemblekit.utils.progress import show_progress

_MAX_CHANGED_FRACTION = 0.02
_FLOAT_TOLERANCE = 1e-3  # Of a probability, or of the largest regression value.
_REGRESSION_TOLERANCE = 0.1  # In standard deviations of the predictions.
_MAX_INT8_SAMPLE_COUNT = 500
_MAX_FLOAT_SAMPLE_COUNT = 50
_RANDOM_SAMPLE_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The measurements from the verification of an export. `str()` gives them in one line.

    Attributes:
        path: The file.
        byte_count: Its size.
        seconds: Its median time for one sample, on this machine's CPU.
        sample_description: What it was verified on: images or random inputs.
        sample_count: The number of those samples.
        changed_count: How many of them get another predicted label than from the Keras model.
        max_difference: The largest difference between a value of the two.

    Example:
        >>> import keras_ensemblekit as ek
        >>> ek.build_ensemble(["runs/first"], output="model.onnx").exported.changed_count
        0
    """

    path: Path
    byte_count: int
    seconds: float
    sample_description: str
    sample_count: int
    changed_count: int
    max_difference: float

    def __str__(self) -> str:
        return (
            f"{self.path}: {self.byte_count / 1e6:.1f} MB. One prediction takes "
            f"{self.seconds * 1000:.2f} ms. It agrees with the Keras model on "
            f"{self.sample_count - self.changed_count} of {self.sample_count} "
            f"{self.sample_description}, and its values differ by at most "
            f"{self.max_difference:.1g}."
        )


def select_samples(
    model: keras.Model, image_input: ImageInput | None, images: ImageSet | None, int8: bool
) -> tuple[np.ndarray, str]:
    """Return the inputs on which to verify an export of `model`, and their description."""
    if images is not None and image_input is not None:
        max_count = _MAX_INT8_SAMPLE_COUNT if int8 else _MAX_FLOAT_SAMPLE_COUNT
        indices = np.sort(np.random.default_rng(0).permutation(len(images))[:max_count])
        pixels = images[indices].pixels(*image_input)[:]
        return convert_pixels(pixels, model.input.shape[-1]), "images"
    if int8:
        raise InputError(
            "An int8 export must be verified on real images, and there are none. Pass `data`."
        )
    max_value = 255 if image_input else 1
    return signature.make_probe_batch(model.input, _RANDOM_SAMPLE_COUNT, max_value), "random inputs"


def compute_reference_outputs(model: keras.Model, samples: np.ndarray) -> list[np.ndarray]:
    """Run `model` in true float32. A GPU's TF32 products would exceed the tolerance."""
    with backend.full_precision_scope():
        return keras.tree.flatten(predict_samples(model, samples))


def time_outputs(runtime: Runtime, samples: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Run one sample at a time, and return each output and the median seconds per sample."""
    results, durations = [], []
    with show_progress("Verifying the export", len(samples)) as advance:
        for sample in samples:
            start = time.perf_counter()
            results.append(runtime.run(sample[None]))
            durations.append(time.perf_counter() - start)
            advance()
    return [np.concatenate(arrays) for arrays in zip(*results)], statistics.median(durations)


def count_changed_labels(actual: np.ndarray, expected: np.ndarray, task: Task) -> int:
    """Count the samples whose predicted label differs between two arrays of values."""
    if isinstance(task, Regression):
        are_equal = np.abs(actual - expected) <= _REGRESSION_TOLERANCE * expected.std(axis=0)
    else:
        are_equal = task.predict_labels(actual) == task.predict_labels(expected)
    are_equal = are_equal.reshape(len(actual), -1).all(axis=1)
    return int(np.sum(~(are_equal & np.isfinite(actual).all(axis=1))))


def check_int8_result(result: ExportResult) -> None:
    """Raise an `InputError` if quantization changed too many predicted labels."""
    fraction = result.changed_count / result.sample_count
    if fraction > _MAX_CHANGED_FRACTION:
        raise InputError(
            f"In int8 the ensemble changes {result.changed_count} of {result.sample_count} "
            f"predicted labels ({fraction:.1%}), which exceeds the limit of "
            f"{_MAX_CHANGED_FRACTION:.0%}. {result.path} was not written. Omit `int8=True` for an "
            "export that matches."
        )


def check_float_outputs(actual: list[np.ndarray], expected: list[np.ndarray], path: Path) -> None:
    """Raise an `InputError` if any output of a float export exceeds the tolerance."""
    for actual_array, expected_array in zip(actual, expected, strict=True):
        difference = np.abs(actual_array - expected_array).max()
        if not difference <= _FLOAT_TOLERANCE * max(1.0, np.abs(expected_array).max()):
            raise InputError(
                f"The export's outputs differ from the Keras model's by up to {difference:.2g}, "
                f"so {path} was not written. Write another format."
            )
