"""A linear probe: one dense layer on embeddings, fitted by a solver rather than by epochs."""

import time
import timeit
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.models.heads.model import adapt_head, build_head
from keras_ensemblekit.models.prediction import predict_eagerly
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.tasks import Task
from keras_ensemblekit.training.estimators.base import ArrayStore, Fingerprint, Fold, FoldResult
from keras_ensemblekit.training.estimators.batching import share_inputs
from keras_ensemblekit.training.estimators.stored_models import (
    check_finite,
    load_stored_model,
    strip_optimizer,
)

_OUTPUT_TYPES = {
    "softmax": OutputType.SOFTMAX,
    "sigmoid": OutputType.SIGMOID,
    None: OutputType.REGRESSION,
}
# The solver's cost, in products of the embedding matrix with its own transpose.
_GRAM_PRODUCTS_PER_FIT = 6
_FIXED_FOLD_SECONDS = 0.3
_TIMED_MATRIX_SIZE = 512


class LinearProbeEstimator:
    """Solves a linear head on vectors. It has no hyperparameters, epochs or checkpoints."""

    backbone = None

    def __init__(self, task: Task) -> None:
        head = task.get_head_config()
        self.image_size: Size | None = None
        self.output_type = _OUTPUT_TYPES[head.activation]
        self.unit_count = head.units
        self._measured_fold_seconds: float | None = None

    def prepare_data(self, examples: Examples) -> None:
        self._examples = examples

    def compute_fingerprint(self) -> Fingerprint:
        return Fingerprint(settings={"estimator": "linear probe"}, measurements={})

    def estimate_setup_seconds(self) -> float:
        return 0.0

    def estimate_fold_seconds(self, fold: Fold) -> float:
        if self._measured_fold_seconds is not None:
            return self._measured_fold_seconds
        shape = len(fold.training_indices), self._examples.single_input.shape[1]
        gram_seconds = max(shape) * min(shape) ** 2 * _measure_multiply_add_seconds()
        return _FIXED_FOLD_SECONDS + _GRAM_PRODUCTS_PER_FIT * gram_seconds

    def estimate_prediction_seconds(self) -> float:
        weight_count = self._examples.single_input.shape[1] * self.unit_count
        return weight_count * _measure_multiply_add_seconds()

    def fit_fold(
        self,
        fold: Fold,
        checkpoint_path: Path,
        deadline: float | None = None,
        finish_early: bool = False,
    ) -> FoldResult:
        """Solve the head. The solver cannot be interrupted, so `deadline` is not checked."""
        start_time = time.monotonic()
        embeddings = self._examples.single_input
        model = build_head(embeddings.shape[1], self._examples.task)
        adapt_head(model, self._examples.select_samples(fold.training_indices))
        outputs = predict_eagerly(model, embeddings, fold.validation_indices)
        check_finite(model, outputs, fold)
        self._measured_fold_seconds = time.monotonic() - start_time
        return FoldResult(strip_optimizer(model), outputs, history={})

    def predict_from_files(
        self, stored_folds: Sequence[tuple[Fold, Path]], backbone_path: Path | None = None
    ) -> list[np.ndarray]:
        return [
            predict_eagerly(load_stored_model(path), self._examples.inputs, fold.validation_indices)
            for fold, path in stored_folds
        ]

    def share_data(self, store: ArrayStore) -> None:
        self._examples = share_inputs(self._examples, store)


@cache
def _measure_multiply_add_seconds() -> float:
    """Return the time of one multiply-add within a float32 matrix product on this CPU."""
    matrix = np.ones((_TIMED_MATRIX_SIZE, _TIMED_MATRIX_SIZE), "float32")
    seconds = min(timeit.repeat(lambda: matrix @ matrix, repeat=3, number=1))
    return seconds / _TIMED_MATRIX_SIZE**3
