"""Infer what a loss expects by calling it. Its name is never used."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.backend import Tensor

type LossFunction = Callable[[Tensor, Tensor], Tensor]

_RELATIVE_TOLERANCE = 1e-3  # Two values of a loss that differ by less are equal.


def resolve_loss_function(loss: Any) -> LossFunction | None:
    """Return the function for an argument of `compile` or its config, or `None` if unavailable."""
    is_config = isinstance(loss, dict) and "class_name" in loss
    if isinstance(loss, dict | list | tuple) and not is_config:
        losses = list(loss.values() if isinstance(loss, dict) else loss)
        return resolve_loss_function(losses[0]) if len(losses) == 1 else None
    candidates = [loss]
    if is_config and isinstance(loss.get("config"), dict):
        # Keras 2 stored arguments that Keras 3 rejects. Only `from_logits` changes the meaning.
        arguments = {"from_logits": True} if loss["config"].get("from_logits") else {}
        candidates.append({"class_name": loss["class_name"], "config": arguments})
    elif is_config:
        candidates.append(loss.get("config"))
    for candidate in candidates:
        with suppress(TypeError, ValueError, ImportError):
            return keras.losses.get(candidate)
    return None


class LossProbe:
    """Evaluates `loss` on synthetic predictions that are `unit_count` wide."""

    def __init__(self, loss: LossFunction, unit_count: int) -> None:
        self._loss = loss
        self._unit_count = unit_count
        # With as many samples as units, class indices would broadcast like one dense target.
        sample_count = 3 if unit_count == 2 else 2
        self._class_indices = np.arange(sample_count) % max(unit_count, 2)
        unit_classes = np.arange(unit_count) if unit_count > 1 else 1
        self._one_hot = (self._class_indices[:, None] == unit_classes).astype("float32")
        self._correct = 0.9 * self._one_hot + 0.1 / max(unit_count, 2)
        self._incorrect = np.roll(self._correct, 1, axis=1) if unit_count > 1 else 1 - self._correct

    @cached_property
    def takes_dense_targets(self) -> bool:
        """Whether it takes a target for each unit. A sparse loss takes class indices instead."""
        return _is_less(
            self._evaluate(self._one_hot, self._correct),
            self._evaluate(self._one_hot, self._incorrect),
        )

    @property
    def is_distance(self) -> bool:
        """Whether it is lowest where a prediction equals a target that is not a probability."""
        targets = np.full(self._one_hot.shape, 3.0)
        minimum = self._evaluate(targets, targets)
        return all(_is_less(minimum, self._evaluate(targets, targets + step)) for step in (-1, 1))

    @property
    def takes_logits(self) -> bool:
        """Whether it keeps decreasing beyond 0 and 1, where a loss on probabilities clips."""
        signs = 2 * self._one_hot - 1
        return _is_less(
            self._evaluate(self._targets, 4 * signs), self._evaluate(self._targets, 2 * signs)
        )

    @property
    def normalizes_over_classes(self) -> bool:
        """Whether it is unchanged when all units change alike, as under a softmax."""
        shifted = self._correct + 1 if self.takes_logits else self._correct / 2
        before = self._evaluate(self._targets, self._correct)
        after = self._evaluate(self._targets, shifted)
        return self._unit_count > 1 and math.isclose(before, after, rel_tol=_RELATIVE_TOLERANCE)

    def measure(self) -> list[float]:
        """Return values that distinguish it from another loss. Runs store them."""
        correct, incorrect = self._correct, self._incorrect
        predictions = (correct, incorrect, (correct + incorrect) / 2, 5 * incorrect - 2)
        losses = [self._evaluate(self._targets, values) for values in predictions]
        return np.nan_to_num(losses).tolist()

    @property
    def _targets(self) -> np.ndarray:
        is_dense = self.takes_dense_targets or self._unit_count == 1
        return self._one_hot if is_dense else self._class_indices

    def _evaluate(self, targets: np.ndarray, predictions: np.ndarray) -> float:
        """Return the mean loss, or NaN if the loss rejects these arguments."""
        targets = targets.astype("int32" if targets.dtype.kind == "i" else "float32")
        tensors = map(keras.ops.convert_to_tensor, (targets, predictions.astype("float32")))
        try:
            return float(keras.ops.convert_to_numpy(self._loss(*tensors)).astype(float).mean())
        except Exception:  # Each backend raises its own errors for incompatible shapes.
            return math.nan


def _is_less(first: float, second: float) -> bool:
    is_close = math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE, abs_tol=1e-6)
    return first < second and not is_close
