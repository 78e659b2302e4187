"""Epoch checkpoints, from which a fold resumes as if it had not been interrupted.

A checkpoint is an `.npz` archive. Its `content` entry is a JSON object, in which
`{"array": N}` refers to the entry `arr_N`.
"""

import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from keras_ensemblekit.callbacks import OverfitMonitor
from keras_ensemblekit.diagnostics.learning_curves import History
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.files import atomic_write, check_format_version

FORMAT_VERSION = 3
# Keras sets these at the start of each `fit`, and negates `min_delta` in place.
_TRANSIENT_ATTRIBUTES = {"params", "min_delta"}


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """The content of a checkpoint.

    Attributes:
        epoch_count: The number of finished epochs.
        is_stopped: Whether a callback has ended the training.
        history: The metrics of each finished epoch.
        variables: The values of the model's variables, then those of its optimizer.
        loss_scale: The values of a `LossScaleOptimizer`'s own variables. They are separate, so
            that a fold can resume on a device with another precision.
        callback_states: The plain-data attributes of each of the user's callbacks.
    """

    epoch_count: int
    is_stopped: bool
    history: History
    variables: list[np.ndarray]
    loss_scale: list[np.ndarray]
    callback_states: list[dict[str, Any]]

    def save(self, path: Path) -> None:
        arrays: list[np.ndarray] = []
        content = {
            "format_version": FORMAT_VERSION,
            "epoch_count": self.epoch_count,
            "is_stopped": self.is_stopped,
            "history": self.history,
            "variables": _encode(self.variables, arrays),
            "loss_scale": _encode(self.loss_scale, arrays),
            "callbacks": [_encode(state, arrays) for state in self.callback_states],
        }
        with atomic_write(path) as temporary_path:
            np.savez(temporary_path, *arrays, content=json.dumps(content))

    @classmethod
    def load(cls, path: Path, model: keras.Model) -> Self:
        """Read a checkpoint of any format that was written for `model`."""
        with np.load(path) as archive:
            content = json.loads(archive["content"].item())
            if "format_version" not in content:
                content = _migrate_format_2(content, model)
            check_format_version(path, content["format_version"], FORMAT_VERSION)
            return cls(
                epoch_count=content["epoch_count"],
                is_stopped=content["is_stopped"],
                history=content["history"],
                variables=_decode(content["variables"], archive),
                loss_scale=_decode(content["loss_scale"], archive),
                callback_states=[_decode(state, archive) for state in content["callbacks"]],
            )


class Checkpoint(keras.callbacks.Callback):
    """Restores `model` from `path` if that exists, and saves it there after epochs.

    It must be the last callback, so that it saves what the others did, and restores their state
    after they have reset it.

    Args:
        path: The checkpoint file.
        model: A built model with a built optimizer.
        callbacks: The user's callbacks, whose state is saved too.
        max_overhead: The fraction of the training time that saving may add. Epochs are skipped
            to stay below it, except for the first.
    """

    def __init__(
        self,
        path: Path,
        model: keras.Model,
        callbacks: list[keras.callbacks.Callback],
        max_overhead: float = math.inf,
    ) -> None:
        super().__init__()
        self.history: History = {}
        self.epoch_count = 0
        self.is_stopped = False
        self._path = path
        self._max_overhead = max_overhead
        self._next_save_time = -math.inf
        self._callback_states: list[dict[str, Any]] = []
        csv_loggers = [item for item in callbacks if isinstance(item, keras.callbacks.CSVLogger)]
        self._callbacks = [callback for callback in callbacks if callback not in csv_loggers]
        if path.exists():
            self._restore(model)
            for csv_logger in csv_loggers:
                csv_logger.append = True

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        for callback, state in zip(self._callbacks, self._callback_states):
            if type(callback) is OverfitMonitor:
                callback.set_state(state)
            else:
                vars(callback).update(state)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        for name, value in (logs or {}).items():
            if np.asarray(value).dtype.kind in "biuf":
                curve = self.history.setdefault(name, [])
                curve += [None] * (epoch - len(curve)) + [float(np.mean(value))]
        start_time = time.monotonic()
        if start_time < self._next_save_time:
            return
        variables, loss_scale = _split_variables(self.model)
        state = TrainingState(
            epoch_count=epoch + 1,
            is_stopped=self.model.stop_training,
            history=self.history,
            variables=[variable.numpy() for variable in variables],
            loss_scale=[variable.numpy() for variable in loss_scale],
            callback_states=[_get_callback_state(callback) for callback in self._callbacks],
        )
        state.save(self._path)
        end_time = time.monotonic()
        self._next_save_time = end_time + (end_time - start_time) / self._max_overhead

    def _restore(self, model: keras.Model) -> None:
        state = TrainingState.load(self._path, model)
        variables, loss_scale = _split_variables(model)
        if [tuple(item.shape) for item in variables] != list(map(np.shape, state.variables)):
            raise InputError(
                f"The variables in {self._path} do not match the model, which a callback may "
                "have changed. Delete that file to restart the fold."
            )
        for variable, value in [
            *zip(variables, state.variables),
            *zip(loss_scale, state.loss_scale),
        ]:
            variable.assign(np.asarray(value).astype(variable.dtype))
        self.epoch_count = state.epoch_count
        self.is_stopped = state.is_stopped
        self.history = state.history
        self._callback_states = state.callback_states


def _split_variables(model: keras.Model) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """Return the variables of the model and its optimizer, and those that scale the loss."""
    inner_variables = getattr(model.optimizer, "inner_optimizer", model.optimizer).variables
    loss_scale_count = len(model.optimizer.variables) - len(inner_variables)
    return [*model.variables, *inner_variables], model.optimizer.variables[:loss_scale_count]


def _migrate_format_2(content: dict[str, Any], model: keras.Model) -> dict[str, Any]:
    """Convert formats 1 and 2, whose first arrays are the model's variables and the optimizer's."""
    references = [{"array": index} for index in range(content["variables"])]
    start = len(model.variables)
    end = start + len(_split_variables(model)[1])
    return {
        "format_version": FORMAT_VERSION,
        "epoch_count": content["epochs_done"],
        "is_stopped": content["stopped"],
        "history": content["history"],
        "variables": {"list": references[:start] + references[end:]},
        "loss_scale": {"list": references[start:end]},
        "callbacks": content["callbacks"],
    }


def _get_callback_state(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Return the attributes that can be stored. Others, such as open files, are recreated."""
    if type(callback) is OverfitMonitor:
        return callback.get_state()
    return {
        name: value
        for name, value in vars(callback).items()
        if name not in _TRANSIENT_ATTRIBUTES and _is_plain_data(value)
    }


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and _is_plain_data(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return value is None or isinstance(value, bool | int | float | str)


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return plain data as JSON with tagged containers, and append its arrays to `arrays`."""
    if isinstance(value, np.ndarray | np.generic):
        is_bfloat16 = value.dtype.name == "bfloat16"  # NumPy cannot load that dtype.
        arrays.append(np.asarray(value, "float32" if is_bfloat16 else None))
        return {"array": len(arrays) - 1}
    if isinstance(value, dict):
        pairs = [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    return value


def _decode(value: Any, archive: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    if tag == "array":
        return archive[f"arr_{content}"][()]
    if tag == "dict":
        return {_decode(key, archive): _decode(item, archive) for key, item in content}
    return (tuple if tag == "tuple" else list)(_decode(item, archive) for item in content)
