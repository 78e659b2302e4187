"""One fold's call to `Model.fit`, with its validation, checkpoints, progress and deadline."""

import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from keras_ensemblekit import backend
from keras_ensemblekit.diagnostics.learning_curves import History
from keras_ensemblekit.training.estimators.base import Fold, Verbosity
from keras_ensemblekit.training.estimators.batching import TrainingBatches, ValidationBatches
from keras_ensemblekit.training.estimators.callbacks import (
    DeadlineCallback,
    DirectValidation,
    EmaValidation,
    EpochSetup,
    ProgressStatus,
)
from keras_ensemblekit.training.estimators.checkpoint import Checkpoint
from keras_ensemblekit.utils.progress import show_progress

logger = logging.getLogger(__name__)

INFERENCE_COST = 1 / 3  # Of a forward pass, relative to a training step.
# The fraction of the training time that validation, and checkpoints, may each add.
_MAX_OVERHEAD = 0.05
_MIN_VALIDATION_COUNT = 5  # Fewer points would not show a learning curve.
_TIMED_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class FitLoop:
    """Trains `model` on `batches`.

    The user's callbacks may read validation metrics and write files in any epoch, so with
    callbacks every epoch is validated and checkpointed. Without them, checkpoints are spaced to
    add at most 5% to the training time.

    Attributes:
        callbacks: This fold's copies of the user's callbacks.
        may_skip_validation: Whether validation is spaced likewise, which leaves gaps in the
            history.
    """

    model: keras.Model
    fold: Fold
    batches: TrainingBatches
    epochs: int
    callbacks: list[keras.callbacks.Callback]
    may_skip_validation: bool
    verbose: Verbosity

    def run(self, checkpoint_path: Path, deadline: float | None, finish_early: bool) -> History:
        """Train the epochs that the checkpoint lacks, and return the history of all epochs."""
        max_overhead = math.inf if self.callbacks else _MAX_OVERHEAD
        checkpoint = Checkpoint(checkpoint_path, self.model, self.callbacks, max_overhead)
        if checkpoint.epoch_count and self.verbose:
            logger.info("%s: resuming after epoch %d.", self.fold.title, checkpoint.epoch_count)
        initial_epoch = self.epochs if checkpoint.is_stopped else checkpoint.epoch_count

        callbacks = list(self.callbacks)
        if EmaValidation.is_needed(self.model, callbacks):
            callbacks.append(EmaValidation())
        validation_arguments, validation_callbacks = self._configure_validation(callbacks)
        callbacks = [*validation_callbacks, EpochSetup(self.batches), *callbacks]
        if deadline is not None:
            callbacks.append(DeadlineCallback(deadline, finish_early))

        backend.patch_loss_scaling()  # The distribution strategy may be the user's.
        step_count = len(self.batches) * (self.epochs - initial_epoch)
        with show_progress(self.fold.title, step_count, show=self.verbose == "auto") as meter:
            self.model.fit(
                **self.batches.create_fit_arguments(self.model, initial_epoch, self.epochs, meter),
                **validation_arguments,
                callbacks=[*callbacks, ProgressStatus(meter), checkpoint],
                verbose=0 if self.verbose == "auto" else self.verbose,
            )
        return checkpoint.history

    def _configure_validation(
        self, callbacks: list[keras.callbacks.Callback]
    ) -> tuple[dict[str, Any], list[keras.callbacks.Callback]]:
        """Return the arguments of `fit`, or else the callback, that validate the model."""
        batches = ValidationBatches(
            self.batches.loader, self.fold.validation_indices, self.batches.batch_size
        )
        epochs = self._select_validated_epochs()
        if DirectValidation.is_faster():
            return {}, [DirectValidation(batches, epochs, callbacks)]
        dataset = backend.create_dataset(batches.__getitem__, len(batches))
        return {"validation_data": dataset, "validation_freq": epochs}, []

    def _select_validated_epochs(self) -> list[int]:
        """Return epoch numbers from 1. They depend on sample counts, not on the machine's speed."""
        interval = 1
        if self.may_skip_validation and not self.callbacks:
            size_ratio = len(self.fold.validation_indices) / len(self.fold.training_indices)
            interval = math.ceil(INFERENCE_COST * size_ratio / _MAX_OVERHEAD)
            interval = max(min(interval, self.epochs // _MIN_VALIDATION_COUNT), 1)
        return list(range(self.epochs, 0, -interval))


def measure_step_seconds(model: keras.Model, batches: TrainingBatches) -> float:
    """Train `model` for a few steps, and return the duration of one after compilation."""
    step_count = max(_TIMED_STEPS, model.steps_per_execution)
    end_times: list[float] = []
    model.fit(
        backend.create_dataset(
            lambda index: batches.get_batch(0, index % len(batches)), step_count
        ),
        epochs=2,
        shuffle=False,
        callbacks=[
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda epoch, logs: end_times.append(time.monotonic())
            )
        ],
        verbose=0,
    )
    return (end_times[1] - end_times[0]) / step_count
