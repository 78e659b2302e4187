"""Reconcile the class names and class orders of several members."""

from collections.abc import Sequence
from dataclasses import replace

from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.tasks import Ordinal, Task


def assign_class_names(task: Task, class_names: Sequence[str], model_name: str) -> Task:
    """Return `task` with `class_names`, of which there must be one for each class."""
    if len(class_names) != len(task.class_names):
        raise InputError(
            f"{model_name} has {len(task.class_names)} {task.target_noun}, but "
            f"{len(class_names)} names were given: {format_truncated_list(class_names)}."
        )
    return replace(task, class_names=tuple(class_names), is_named=True)


def find_common_task(named_tasks: Sequence[tuple[str, Task]]) -> Task:
    """Return the task that all models share, in the class order of the first with class names.

    Args:
        named_tasks: The name and the task of each model.

    Raises:
        InputError: If the task types or the classes differ.
    """
    first_name, first = next((pair for pair in named_tasks if pair[1].is_named), named_tasks[0])
    for name, task in named_tasks:
        if (task.name, len(task.class_names)) != (first.name, len(first.class_names)):
            raise InputError(
                f"{first_name} has {first.name} outputs for {len(first.class_names)} "
                f"{first.target_noun}, but {name} has {task.name} outputs for "
                f"{len(task.class_names)}."
            )
        if task.is_named and (unshared := set(task.class_names) ^ set(first.class_names)):
            raise InputError(
                f"{first_name} and {name} have different classes: "
                f"{format_truncated_list(sorted(unshared))}."
            )
        if isinstance(task, Ordinal) and find_column_order(task, first):
            raise InputError(f"{first_name} and {name} order their ordinal levels differently.")
    return first


def find_column_order(source: Task, target: Task) -> list[int] | None:
    """Return the columns of `source` in the class order of `target`, or `None` if they agree."""
    if not source.is_named or source.class_names == target.class_names:
        return None
    index_by_name = {name: index for index, name in enumerate(source.class_names)}
    return [index_by_name[name] for name in target.class_names]
