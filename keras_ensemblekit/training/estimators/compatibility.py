"""Match a model to the data: its image size, its task, and the targets that its loss takes."""

import logging
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models import signature
from keras_ensemblekit.scoring.outputs import OutputType, infer_training_task
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task
from keras_ensemblekit.training.estimators.base import Estimator

logger = logging.getLogger(__name__)


def to_size(image_size: int | Size) -> Size:
    """Return an `image_size` argument as (height, width)."""
    return image_size if isinstance(image_size, tuple) else (image_size, image_size)


def resolve_image_shape(
    model: keras.Model, image_size: int | Size | None, image_input: keras.KerasTensor | None = None
) -> tuple[Size, bool]:
    """Return the size to decode images to, and whether `model` takes grayscale.

    `image_input` selects one input of a model that has several.
    """
    specs = signature.get_input_specs(model) if image_input is None else image_input
    shape: tuple[Any, ...] = (None, None, 3) if specs is None else getattr(specs, "shape", ())[1:]
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(
            "A model for image files must have one input of shape (height, width, 3 or 1). "
            f"Received a model with the input {shape or specs}"
        )
    requested = None if image_size is None else to_size(image_size)
    size = requested if requested and None in shape else signature.infer_image_size(model, shape)
    if requested and size != requested:
        raise InputError(
            f"`image_size` must match the model's input, {size[0]} x {size[1]}. "
            f"Received: image_size={image_size}"
        )
    return size, shape[2] == 1


def infer_output_type_from_task(task: Task, unit_count: int) -> OutputType:
    """Return the meaning of a linear output whose loss does not reveal it."""
    if isinstance(task, Regression) or (unit_count == 1 and len(task.class_names) > 2):
        return OutputType.REGRESSION
    if isinstance(task, Multilabel) or unit_count == 1:
        return OutputType.SIGMOID_LOGITS
    return OutputType.LOGITS


def resolve_task(estimator: Estimator, task: Task, unnamed_examples: Examples | None) -> Task:
    """Return the task that `estimator` learns, or raise if it cannot learn the labels.

    Args:
        estimator: Any estimator.
        task: The task that the labels suggest.
        unnamed_examples: The data, if its labels are numbers that could be classes or regression
            targets. The model then decides.
    """
    if unnamed_examples is not None:
        return infer_task_from_model(unnamed_examples, estimator.output_type, estimator.unit_count)
    return match_task_to_model(task, estimator.output_type, estimator.unit_count)


def infer_task_from_model(examples: Examples, output_type: OutputType, unit_count: int) -> Task:
    """Return the task of numeric labels. The model may have more classes than the labels."""
    task = infer_training_task(output_type, unit_count, None, examples.labels)
    if isinstance(task, Multiclass) and isinstance(examples.task, Multiclass):
        is_wide_enough = max(unit_count, 2) >= len(examples.task.class_names)
        _check_unit_count(is_wide_enough, unit_count, examples.task)
    return task


def match_task_to_model(task: Task, output_type: OutputType, unit_count: int) -> Task:
    """Return `task`, or its ordinal form for classes under a single regression output."""
    class_count = len(task.class_names)
    is_regression = output_type is OutputType.REGRESSION
    if isinstance(task, Multiclass | Ordinal) and is_regression and unit_count == 1:
        if isinstance(task, Multiclass):
            logger.info("The model has one regression output, so the classes are ordinal levels.")
        return Ordinal(task.class_names, is_named=task.is_named, metric=task.metric)
    if isinstance(task, Multiclass | Ordinal):
        is_compatible = not is_regression
        is_binary = (unit_count, class_count) == (1, 2)
        _check_unit_count(unit_count == class_count or is_binary, unit_count, task)
    else:
        is_compatible = output_type.are_independent or (
            is_regression and isinstance(task, Regression)
        )
        _check_unit_count(unit_count == class_count, unit_count, task)
    if not is_compatible:
        head = task.get_head_config()
        raise InputError(
            f"The model's last layer and loss give {output_type} outputs, which do not suit a "
            f"{task.name} task. End it with Dense({head.units}, {head.activation!r}) and a "
            "matching loss."
        )
    return task


def encode_targets_for_loss(
    examples: Examples, unit_count: int, takes_dense_targets: bool | None
) -> np.ndarray:
    """Return int32 class indices or a float32 value for each unit, whichever the loss takes.

    If `takes_dense_targets` is `None`, the loss is unknown and the labels keep their form.
    """
    labels, targets = examples.labels, examples.targets
    if targets.ndim > 1 or unit_count == 1:  # Not class indices.
        values = labels if labels[0].size == unit_count else targets
        return (values if values.ndim > 1 else values[:, None]).astype("float32")
    are_labels_dense = labels.size > len(labels)
    if takes_dense_targets is None:
        takes_dense_targets = are_labels_dense
    if takes_dense_targets:
        dense = labels if are_labels_dense else targets[:, None] == np.arange(unit_count)
        return dense.astype("float32")
    if are_labels_dense and not np.isin(labels, (0, 1)).all():
        raise InputError("The labels are soft, but the model's loss takes class indices.")
    return targets.astype("int32")


def _check_unit_count(is_valid: bool, unit_count: int, task: Task) -> None:
    if not is_valid:
        raise InputError(
            f"The model has {unit_count} outputs, but the data has {len(task.class_names)} "
            f"{task.target_noun}."
        )
