"""The `Estimator` protocol and the types that it exchanges. Does not import Keras."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.diagnostics.learning_curves import History
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.tasks import Task

if TYPE_CHECKING:
    import keras

type ModelFn = Callable[..., keras.Model]
type CallbackSequence = Sequence[keras.callbacks.Callback]
type Callbacks = CallbackSequence | Callable[[int], CallbackSequence]
type Verbosity = int | str
# Saves an array under a name, and returns a view that other processes can memory-map.
type ArrayStore = Callable[[str, LazyArray], LazyArray]


class DeadlineExceeded(Exception):
    """Raised by `Estimator.fit_fold` at its deadline. A later call resumes from the checkpoint."""


def is_past(deadline: float | None) -> bool:
    """Return whether `deadline`, a value of `time.time()`, is set and has passed."""
    return deadline is not None and time.time() > deadline


@dataclass(frozen=True)
class DataSpec:
    """What is known about the data before any image is decoded.

    Attributes:
        task: The task that the labels suggest.
        training_sample_count: The number of training samples in a typical fold.
        examples: The data if it is arrays, or `None` if it is image files.
    """

    task: Task
    training_sample_count: int
    examples: Examples | None = None


@dataclass(frozen=True)
class Fold:
    """One cross-validation split of the examples that `Estimator.prepare_data` received.

    Attributes:
        index: The fold's index, which seeds its model and its batches.
        training_indices: The samples to train on.
        validation_indices: The samples to predict.
        max_training_count: The number of training samples in the longest fold of the run.
        title: The fold's name in progress and error messages.
    """

    index: int
    training_indices: np.ndarray
    validation_indices: np.ndarray
    max_training_count: int
    title: str = "Fold"


@dataclass(frozen=True)
class FoldResult:
    """A fitted fold.

    Attributes:
        model: The model to store, or only the head if the estimator has a backbone. The next
            fold may reuse its variables, so save it first.
        outputs: The model's float32 outputs for the validation samples.
        history: The metrics of each epoch. Empty for a model that is not trained by epochs.
    """

    model: "keras.Model"
    outputs: np.ndarray
    history: History


@dataclass(frozen=True)
class Fingerprint:
    """JSON data that identifies what an estimator trains.

    Attributes:
        settings: Hyperparameters and digests, which are compared exactly.
        measurements: What the model, loss and schedule compute on fixed inputs. They reveal
            changes to code, and are compared with a tolerance.
    """

    settings: dict[str, Any]
    measurements: dict[str, list[float]]


class Estimator(Protocol):
    """All that cross-validation knows about a model. Call `prepare_data` first.

    Attributes:
        image_size: The size to decode image files to, or `None` if the data is arrays.
        output_type: What the last layer outputs.
        unit_count: The width of that output.
    """

    image_size: Size | None
    output_type: OutputType
    unit_count: int

    @property
    def backbone(self) -> "keras.Model | None":
        """The frozen model that all folds share, if there is one."""
        ...

    def prepare_data(self, examples: Examples) -> None:
        """Validate and keep the samples of all folds. Expensive work is deferred."""

    def compute_fingerprint(self) -> Fingerprint:
        """Return what a stored run must match in order to be resumed."""
        ...

    def estimate_setup_seconds(self) -> float:
        """Return the duration of the remaining work that all folds share."""
        ...

    def estimate_fold_seconds(self, fold: Fold) -> float:
        """Return the duration of `fit_fold`, without the setup."""
        ...

    def estimate_prediction_seconds(self) -> float:
        """Return the time that one fold's model, with its backbone, takes for one sample."""
        ...

    def fit_fold(
        self,
        fold: Fold,
        checkpoint_path: Path,
        deadline: float | None = None,
        finish_early: bool = False,
    ) -> FoldResult:
        """Fit a new model, or resume the one in `checkpoint_path`.

        Args:
            fold: The samples to train on and to predict.
            checkpoint_path: Where progress is saved. The caller deletes it.
            deadline: A value of `time.time()` at which to raise `DeadlineExceeded`.
            finish_early: Whether to return the model as it is at `deadline` instead.
        """
        ...

    def predict_from_files(
        self, stored_folds: Sequence[tuple[Fold, Path]], backbone_path: Path | None = None
    ) -> list[np.ndarray]:
        """Return each stored model's outputs for its fold's validation samples, with no cache."""
        ...

    def share_data(self, store: ArrayStore) -> None:
        """Move the inputs into `store`, so that pickling the estimator does not copy them."""
