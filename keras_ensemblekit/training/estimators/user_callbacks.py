"""Create and check each fold's copies of the user's callbacks."""

import copy
from collections.abc import Sequence
from pathlib import Path

import keras
from keras.callbacks import Callback

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.training.estimators.base import Callbacks

_PATH_ATTRIBUTES = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
}
_RATE_CALLBACKS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


def create_fold_callbacks(callbacks: Callbacks, fold_index: int) -> list[Callback]:
    """Return new callbacks for one fold, from a function of its index or by copying a list."""
    if callable(callbacks):
        return list(callbacks(fold_index))
    check_argument(
        isinstance(callbacks, Sequence) and all(isinstance(item, Callback) for item in callbacks),
        "callbacks",
        "a list of callbacks, or a function from a fold index to such a list",
        callbacks,
    )
    return [_copy_callback(callback, fold_index) for callback in callbacks]


def check_callbacks(callbacks: list[Callback], model: keras.Model) -> None:
    """Reject callbacks that conflict with the trainer or with the model's schedule."""
    has_schedule = any(map(backend.get_schedule, backend.get_inner_optimizers(model.optimizer)))
    for callback in callbacks:
        name = type(callback).__name__
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise InputError(f"Remove {name}: the trainer resumes from its own checkpoints.")
        if has_schedule and isinstance(callback, _RATE_CALLBACKS):
            raise InputError(
                f"{name} cannot change a learning rate that follows a schedule. Use one of them."
            )


def _copy_callback(original: Callback, fold_index: int) -> Callback:
    """Copy `original` without the model of an earlier `fit`, and prefix the files it writes."""
    previous_model = backend.get_callback_model(original)
    try:
        callback = copy.deepcopy(original, {id(previous_model): None})
    except TypeError as error:
        raise InputError(
            f"{type(original).__name__} cannot be copied for each fold ({error}). "
            "Pass `callbacks=lambda fold: [...]`, which creates new ones."
        ) from error
    if previous_model is not None and isinstance(callback, keras.callbacks.ModelCheckpoint):
        callback.best = None
    if isinstance(callback, keras.callbacks.TensorBoard):
        callback.log_dir = f"{callback.log_dir}/fold_{fold_index}"
    for callback_class, attribute in _PATH_ATTRIBUTES.items():
        if isinstance(callback, callback_class):
            path = getattr(callback, attribute)
            name = Path(path).name
            setattr(callback, attribute, f"{path.removesuffix(name)}fold_{fold_index}_{name}")
    return callback
