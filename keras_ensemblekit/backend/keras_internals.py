"""Access to Keras state that has no public API. Check this module when upgrading Keras."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import keras
from keras.optimizers.schedules import LearningRateSchedule


class FitCall(NamedTuple):
    """The state of a running `Model.fit` that Keras does not pass to schedules and callbacks."""

    model: keras.Model
    callbacks: keras.callbacks.CallbackList
    initial_epoch: int
    has_validation_data: bool


def find_fit_call(matches: Callable[[FitCall], bool]) -> FitCall | None:
    """Return the innermost running `Model.fit` that `matches`, from its local variables.

    All threads are searched, because a TensorFlow strategy traces each replica in its own thread.
    """
    for innermost_frame in sys._current_frames().values():
        frame: FrameType | None = innermost_frame
        while frame is not None:
            if (fit_call := _read_fit_frame(frame)) and matches(fit_call):
                return fit_call
            frame = frame.f_back
    return None


def _read_fit_frame(frame: FrameType) -> FitCall | None:
    if frame.f_code.co_name != "fit" or not frame.f_globals["__name__"].startswith("keras."):
        return None
    variables = frame.f_locals
    if not isinstance(variables.get("callbacks"), keras.callbacks.CallbackList):
        return None
    return FitCall(
        model=variables["self"],
        callbacks=variables["callbacks"],
        initial_epoch=variables["initial_epoch"],
        has_validation_data=variables["validation_data"] is not None,  # Also by `validation_split`.
    )


def is_called_directly(layer: keras.Layer) -> bool:
    """Return whether the running `layer` is the outermost layer or model on the call stack."""
    return layer._get_call_context().entry_layer is layer


@contextmanager
def preserve_training_flag(layer: keras.Layer) -> Iterator[None]:
    """Prevent a `training=False` in the block from propagating to the layers after `layer`."""
    context = layer._get_call_context()
    training = context.get_value("training")
    try:
        yield
    finally:
        context.set_value("training", training)


def flatten_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return `model` and all of its nested layers."""
    return model._flatten_layers()


def get_source_operation(tensor: keras.KerasTensor) -> keras.Operation:
    """Return the layer or operation whose output is `tensor`."""
    return tensor._keras_history.operation


def get_callback_model(callback: keras.callbacks.Callback) -> keras.Model | None:
    """Return the callback's model, without the state synchronization of its `model` property."""
    return vars(callback).get("_model")


def get_inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return the optimizers in a `LossScaleOptimizer` or a `MultiOptimizer`, or `[optimizer]`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def get_schedule(optimizer: keras.Optimizer) -> LearningRateSchedule | None:
    """Return the optimizer's schedule. Its `learning_rate` property returns only the value."""
    learning_rate = optimizer._learning_rate
    return learning_rate if isinstance(learning_rate, LearningRateSchedule) else None


def get_step_count(optimizer: keras.Optimizer) -> int:
    """Return the step that schedules receive. `iterations` is lower under gradient accumulation."""
    return int(keras.ops.convert_to_numpy(get_inner_optimizers(optimizer)[0]._iterations))
