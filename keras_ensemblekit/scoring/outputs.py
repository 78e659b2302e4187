"""The types of model outputs, and their conversion to a task's values."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
import scipy  # Its submodules load on first use, which keeps `predict` fast to start.

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task


class OutputType(StrEnum):
    """What a model's last layer returns. The values are stored in runs and model files."""

    SOFTMAX = "softmax"
    LOGITS = "logits"
    SCORES = "scores"  # Sigmoids that were trained as if they were a softmax.
    SIGMOID = "sigmoid"
    SIGMOID_LOGITS = "sigmoid_logits"
    REGRESSION = "regression"

    @property
    def are_independent(self) -> bool:
        """Whether each unit is a separate binary classifier."""
        return self in (OutputType.SIGMOID, OutputType.SIGMOID_LOGITS)


def infer_model_task(
    output_type: OutputType, unit_count: int, class_names: Sequence[str] | None
) -> Task:
    """Infer the task of a model that does not record one."""
    task_class: type[Task] = Multiclass
    class_count = max(unit_count, 2)
    if output_type is OutputType.REGRESSION:
        is_ordinal = unit_count == 1 and class_names is not None and len(class_names) > 1
        task_class = Ordinal if is_ordinal else Regression
        class_count = unit_count
    elif output_type.are_independent and unit_count > 1:
        task_class = Multilabel
    if class_names is None:
        return task_class.from_class_count(class_count)
    return task_class(tuple(class_names))


def infer_training_task(
    output_type: OutputType, unit_count: int, class_names: Sequence[str] | None, labels: np.ndarray
) -> Task:
    """Infer the task of a model that is trained on `labels` without a stated task."""
    task = infer_model_task(output_type, unit_count, class_names)
    has_one_label_per_sample = labels.size == len(labels)
    if isinstance(task, Multilabel) and has_one_label_per_sample:
        return Multiclass(task.class_names, is_named=task.is_named)
    return task


def convert_to_targets(labels: np.ndarray, task: Task) -> np.ndarray:
    """Convert numeric labels, in any form that Keras's losses accept, to the targets of `task`."""
    columns = labels.reshape(len(labels), -1)
    class_count = len(task.class_names)
    if columns.shape[1] == class_count:
        if isinstance(task, Multilabel):
            return (columns > 0.5).astype("float32")
        return columns.astype(float) if isinstance(task, Regression) else columns.argmax(axis=1)
    if columns.shape[1] == 1 and not isinstance(task, Regression):
        numbers = columns[:, 0].astype(float)
        are_integers = np.all(numbers == numbers.round())
        are_soft_binary = class_count == 2 and numbers.max() <= 1
        if (are_integers or are_soft_binary) and numbers.min() >= 0 and numbers.max() < class_count:
            class_indices = numbers.round().astype("int64")
            if isinstance(task, Multilabel):
                return (class_indices[:, None] == np.arange(class_count)).astype("float32")
            return class_indices
    raise InputError(
        f"The labels do not fit a {task.name} task with {class_count} {task.target_noun}. "
        f"Received: shape={labels.shape}, min={columns.min():g}, max={columns.max():g}"
    )


def apply_activation(outputs: np.ndarray, output_type: OutputType) -> np.ndarray:
    """Convert a classifier's outputs to probabilities. Regression outputs are unchanged."""
    outputs = outputs.reshape(len(outputs), -1)
    if output_type is OutputType.LOGITS:
        return scipy.special.softmax(outputs, axis=1)
    if output_type is OutputType.SIGMOID_LOGITS:
        return scipy.special.expit(outputs)
    return normalize_scores(outputs) if output_type is OutputType.SCORES else outputs


def convert_to_values(outputs: np.ndarray, output_type: OutputType, task: Task) -> np.ndarray:
    """Convert a model's outputs to the values of `task`, as `ensembles.graph` does with layers."""
    values = apply_activation(outputs, output_type)
    if output_type is OutputType.REGRESSION or isinstance(task, Multilabel | Regression):
        return values
    if values.shape[1] == 1:
        values = np.hstack([1 - values, values])
    elif output_type.are_independent:
        values = normalize_scores(values)
    if isinstance(task, Ordinal):
        return values @ np.arange(values.shape[1], dtype=values.dtype)[:, None]
    return values


def normalize_scores(scores: np.ndarray) -> np.ndarray:
    """Scale each sample's non-negative scores to sum to 1."""
    return scores / scores.sum(axis=1, keepdims=True)
