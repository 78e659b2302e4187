"""The `WarmupDecay` learning rate schedule."""

import math
from typing import Any, Self

import keras
from keras import ops

from keras_ensemblekit import backend
from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.errors import (
    InputError,
    check_argument,
    check_choice,
    check_integer,
    check_number,
)

_DEFAULT_WARMUP_DIVISOR = 10
_DEFAULT_FINAL_FRACTION = 0.01  # What an exponential decay without `decay_rate` ends at.
_MIN_DECAY_RATE = 1e-30  # Its logarithm must be finite.


@keras.saving.register_keras_serializable("keras_ensemblekit")
class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate schedule with a linear warm-up, an optional hold at the peak, and a decay.

    Pass it to an optimizer as `learning_rate`. A step is one batch, with or without gradient
    accumulation. After the hold, with `progress` running from 0 to 1, the learning rate is
    `end + (peak - end) * remaining`, where `remaining` is

    - `(1 + cos(pi * progress)) / 2` for `"cosine"`,
    - `1 - progress` for `"linear"`,
    - `decay_rate ** steps_since_the_hold` for `"exponential"`.

    Args:
        peak_learning_rate: The learning rate at the end of the warm-up.
        total_steps: The length of the schedule, after which the learning rate is constant. By
            default, the length of the first `Model.fit`, or of a fold of `KFoldTrainer`. If that
            is unknown, an error is raised before the first step.
        warmup_steps: The length of the warm-up. By default, a tenth of `total_steps`.
        hold_steps: The number of steps at the peak.
        decay: `"cosine"`, `"linear"` or `"exponential"`.
        decay_rate: For `"exponential"`: the factor by which each step multiplies the distance to
            `end_learning_rate`. By default, 1% of the distance remains at the end.
        initial_learning_rate: The learning rate at step 0. By default, one warm-up step above 0.
        end_learning_rate: The learning rate that the decay approaches.

    Returns:
        A callable that maps the optimizer's step to the learning rate, as a float32 scalar.

    Example:
        >>> schedule = WarmupDecay(1.0, 100, warmup_steps=20, decay="linear")
        >>> [float(schedule(step)) for step in (20, 60, 100)]
        [1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        peak_learning_rate: float,
        total_steps: int | None = None,
        *,
        warmup_steps: int | None = None,
        hold_steps: int = 0,
        decay: str = "cosine",
        decay_rate: float | None = None,
        initial_learning_rate: float | None = None,
        end_learning_rate: float = 0.0,
    ) -> None:
        peak = check_number("peak_learning_rate", peak_learning_rate)
        check_choice("decay", decay, ["cosine", "linear", "exponential"])
        if warmup_steps is not None:
            warmup_steps = check_integer("warmup_steps", warmup_steps, 0)
        if decay_rate is not None:
            expected = '"exponential" to use `decay_rate`'
            check_argument(decay == "exponential", "decay", expected, decay)
            decay_rate = check_number("decay_rate", decay_rate, _MIN_DECAY_RATE, 1)
        if initial_learning_rate is not None:
            initial_learning_rate = check_number(
                "initial_learning_rate", initial_learning_rate, 0, peak
            )
        self.peak_learning_rate = peak
        self.total_steps: int | None = None
        self.hold_steps = check_integer("hold_steps", hold_steps, 0)
        self.warmup_steps = warmup_steps
        self.decay = decay
        self.decay_rate = decay_rate
        self.initial_learning_rate = initial_learning_rate
        self.end_learning_rate = check_number("end_learning_rate", end_learning_rate, 0, peak)
        if total_steps is not None:
            self._set_total_steps(total_steps)

    @classmethod
    def from_epochs(
        cls,
        peak_learning_rate: float,
        *,
        epochs: int,
        steps_per_epoch: int,
        warmup_epochs: float | None = None,
        hold_epochs: float = 0,
        decay: str = "cosine",
        decay_rate: float | None = None,
        initial_learning_rate: float | None = None,
        end_learning_rate: float = 0.0,
    ) -> Self:
        """Create a schedule whose phases and `decay_rate` are given in epochs.

        Args:
            peak_learning_rate: The learning rate at the end of the warm-up.
            epochs: The length of the schedule.
            steps_per_epoch: The number of batches in an epoch.
            warmup_epochs: The length of the warm-up. By default, a tenth of the schedule.
            hold_epochs: The number of epochs at the peak.
            decay: `"cosine"`, `"linear"` or `"exponential"`.
            decay_rate: For `"exponential"`: the factor by which each epoch multiplies the distance
                to `end_learning_rate`. By default, 1% of the distance remains at the end.
            initial_learning_rate: The learning rate at step 0. By default, one warm-up step
                above 0.
            end_learning_rate: The learning rate that the decay approaches.

        Returns:
            A `WarmupDecay`, which still changes the learning rate at every step.

        Example:
            >>> schedule = WarmupDecay.from_epochs(1.0, epochs=10, steps_per_epoch=50)
            >>> schedule.total_steps, schedule.warmup_steps
            (500, 50)
        """
        check_integer("epochs", epochs)
        check_integer("steps_per_epoch", steps_per_epoch)

        def count_steps(name: str, epoch_count: float) -> int:
            return round(check_number(name, epoch_count, 0, epochs) * steps_per_epoch)

        if decay_rate is not None:
            decay_rate = check_number("decay_rate", decay_rate, _MIN_DECAY_RATE, 1)
            decay_rate **= 1 / steps_per_epoch
        warmup_steps = (
            None if warmup_epochs is None else count_steps("warmup_epochs", warmup_epochs)
        )
        return cls(
            peak_learning_rate,
            epochs * steps_per_epoch,
            warmup_steps=warmup_steps,
            hold_steps=count_steps("hold_epochs", hold_epochs),
            decay=decay,
            decay_rate=decay_rate,
            initial_learning_rate=initial_learning_rate,
            end_learning_rate=end_learning_rate,
        )

    def __call__(self, step: Tensor) -> Tensor:
        if self.total_steps is None:
            self._set_total_steps(self._count_fit_steps())
        total_steps, warmup_steps = self.total_steps, self.warmup_steps
        initial, peak = self.initial_learning_rate, self.peak_learning_rate
        assert total_steps is not None and warmup_steps is not None and initial is not None
        end = self.end_learning_rate
        step = ops.cast(ops.convert_to_tensor(step), "float32")
        warmup_rate = initial + (peak - initial) * step / max(warmup_steps, 1)
        decay_start = warmup_steps + self.hold_steps
        decay_steps = max(total_steps - decay_start, 1)
        progress = ops.clip((step - decay_start) / decay_steps, 0.0, 1.0)
        decayed_rate = end + (peak - end) * self._compute_remaining_fraction(progress, decay_steps)
        return ops.where(step < warmup_steps, warmup_rate, decayed_rate)

    def _compute_remaining_fraction(self, progress: Tensor, decay_steps: int) -> Tensor:
        if self.decay == "cosine":
            return (1 + ops.cos(math.pi * progress)) / 2
        if self.decay == "linear":
            return 1 - progress
        if self.decay_rate is None:
            return ops.exp(math.log(_DEFAULT_FINAL_FRACTION) * progress)
        return ops.exp(math.log(self.decay_rate) * decay_steps * progress)

    def _set_total_steps(self, total_steps: int) -> None:
        """Set the length, and the defaults that depend on it."""
        total_steps = check_integer("total_steps", total_steps)
        max_warmup_steps = total_steps - check_integer(
            "hold_steps", self.hold_steps, 0, total_steps
        )
        if self.warmup_steps is None:
            self.warmup_steps = min(total_steps // _DEFAULT_WARMUP_DIVISOR, max_warmup_steps)
        check_integer("warmup_steps", self.warmup_steps, 0, max_warmup_steps)
        if self.initial_learning_rate is None:
            self.initial_learning_rate = self.peak_learning_rate / (self.warmup_steps + 1)
        self.total_steps = total_steps

    def _count_fit_steps(self) -> int:
        """Return the number of steps of the running `Model.fit` that uses this schedule."""
        fit_call = backend.find_fit_call(lambda call: self in find_schedules(call.model.optimizer))
        if fit_call is None:
            raise InputError(
                "WarmupDecay needs `total_steps` outside `Model.fit` and `KFoldTrainer`. "
                "Received: total_steps=None"
            )
        parameters = fit_call.callbacks.params or {}
        if parameters.get("steps") is None:
            raise InputError(
                "The length of the dataset is unknown, so WarmupDecay cannot infer its own. Pass "
                "`steps_per_epoch` to `fit`, or set `total_steps`. Received: total_steps=None"
            )
        return (parameters["epochs"] - fit_call.initial_epoch) * parameters["steps"]

    def get_config(self) -> dict[str, Any]:
        return {
            "peak_learning_rate": self.peak_learning_rate,
            "total_steps": self.total_steps,
            "hold_steps": self.hold_steps,
            "warmup_steps": self.warmup_steps,
            "decay": self.decay,
            "decay_rate": self.decay_rate,
            "initial_learning_rate": self.initial_learning_rate,
            "end_learning_rate": self.end_learning_rate,
        }


def find_schedules(optimizer: keras.Optimizer | None) -> list[WarmupDecay]:
    """Return every `WarmupDecay` of `optimizer` and of the optimizers that it wraps."""
    optimizers = [] if optimizer is None else backend.get_inner_optimizers(optimizer)
    schedules = map(backend.get_schedule, optimizers)
    return [schedule for schedule in schedules if isinstance(schedule, WarmupDecay)]


def resolve_total_steps(optimizer: keras.Optimizer | None, total_steps: int) -> None:
    """Set the length of each `WarmupDecay` of `optimizer` that has none."""
    for schedule in find_schedules(optimizer):
        if schedule.total_steps is None:
            schedule._set_total_steps(total_steps)
