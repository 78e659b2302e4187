"""`LabelEncoder`: infer the task from text labels, and encode them as targets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from keras_ensemblekit.data.sources import tags
from keras_ensemblekit.data.sources.names import is_label_header, split_words
from keras_ensemblekit.data.sources.numeric import (
    NumberFormat,
    are_fractions,
    is_formatted_number,
    is_number,
)
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.tasks import (
    Label,
    Multiclass,
    Multilabel,
    Ordinal,
    Regression,
    Task,
    get_task_class,
    infer_task_class,
)

# Up to this many distinct numbers may be classes or ordinal levels, such as 0.5, 1 and 1.5.
MAX_DISCRETE_VALUES = 20
_MIN_CONTINUOUS_VALUES = 10
_MIN_NUMERIC_FRACTION = 0.75
_MIN_INDEX_COVERAGE = 0.9
_QUANTITY_WORDS = {"age", "year", "years", "count", "price", "weight", "height", "length", "score"}
_TASK_BY_METRIC: dict[str | None, type[Task]] = {
    "kappa": Ordinal,
    "rmse": Regression,
    "mae": Regression,
}


class ParsedLabel(tuple[str, ...]):
    """A label that needs no parsing: a class name, tags, or a number for each column."""


@dataclass(frozen=True, kw_only=True)
class LabelEncoder:
    """All labels of a dataset, and the evidence for their meaning.

    Attributes:
        source: The origin of the labels, for messages.
        labels: One for each image.
        columns: The headers of the label columns, if there are any.
        labels_are_directories: Directories are classes whatever their names, and sort as text.
        may_be_continuous: Whether a sample submission suggests that integers are quantities.
        number_format: How numeric labels are written.
        class_names: The classes in order, if the user passed them.
        task_name: The task, if the user passed it.
        metric: The metric, if the user passed it.
    """

    source: str
    labels: Sequence[Label]
    columns: tuple[str, ...] = ()
    labels_are_directories: bool = False
    may_be_continuous: bool = False
    number_format: NumberFormat = field(default_factory=NumberFormat)
    class_names: tuple[str, ...] | None = None
    task_name: str | None = None
    metric: str | None = None

    @cached_property
    def task(self) -> Task:
        task_class = get_task_class(self.task_name) if self.task_name else self._infer_task_class()
        class_names = self.class_names or self._list_class_names(task_class)
        if task_class is Multilabel and len(self.columns) <= 1:
            separator = tags.infer_separator(self._distinct_cells)
            return Multilabel(class_names, metric=self.metric, separator=separator)
        return task_class(class_names, metric=self.metric)

    def describe_task(self) -> str:
        """Return a short phrase for the log, also if the task is ambiguous."""
        try:
            task = self.task
        except InputError:
            return f"{len(self._distinct_cells)} distinct values"
        if isinstance(task, Regression):
            return "regression targets"
        description = f"{len(task.class_names)} {task.target_noun}"
        return description if isinstance(task, Multiclass) else f"{description} ({task.name})"

    def encode(self, labels: Sequence[Label], task: Task) -> np.ndarray:
        """Return the targets of `task` for a subset of the labels."""
        try:
            unparsed = [label for label in labels if not isinstance(label, ParsedLabel)]
            parsed = iter(self._parse_labels(unparsed, task))
            return task.encode(
                [
                    _unwrap_label(label, task) if isinstance(label, ParsedLabel) else next(parsed)
                    for label in labels
                ]
            )
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from error

    @cached_property
    def _distinct_cells(self) -> set[str]:
        if len(self.columns) > 1:
            return {cell for label in self.labels for cell in label}
        return set(map(str, self.labels))

    @cached_property
    def _value_by_cell(self) -> dict[str, float]:
        columns = format_truncated_list(list(map(repr, self.columns))) or "the labels"
        return self.number_format.parse_numbers(self._distinct_cells, columns)

    def _infer_task_class(self) -> type[Task]:
        implied_class = _TASK_BY_METRIC.get(self.metric)
        if len(self.columns) > 1:
            if implied_class is Regression:
                return Regression
            return infer_task_class(self._to_matrix(self.labels), are_encoded=False)
        if implied_class is Ordinal and len(self._distinct_cells) == 2:
            return Multiclass  # Two levels have no order to learn.
        if implied_class:
            return implied_class
        if self.labels_are_directories:
            return Multiclass
        if self.number_format.decimal_mark:
            return Regression
        if all(map(is_number, self._distinct_cells)):
            return self._infer_from_numbers()
        return self._infer_from_text()

    def _infer_from_numbers(self) -> type[Task]:
        if self.class_names:
            return Multiclass
        values = np.unique(list(self._value_by_cell.values()))
        task_class = infer_task_class(values, are_encoded=False)
        if task_class is Regression:
            is_ambiguous = len(values) <= min(MAX_DISCRETE_VALUES, len(self.labels) / 2)
        elif self.metric is not None and self.metric not in Regression.metrics:
            is_ambiguous = False
        elif values.tolist() == [-1, 0, 1]:
            raise InputError(
                f"The labels of {self.source} are 1, 0 and -1, which may mean uncertain. Pass "
                '`uncertain_labels="positive"` or `uncertain_labels="negative"` to map -1, or '
                '`task="multiclass"` if it is a class.'
            )
        else:
            is_ambiguous = self.may_be_continuous or self._may_be_quantities(values)
        if is_ambiguous:
            raise self._create_ambiguity_error(
                "classes, ordinal levels or regression targets", Multiclass, Ordinal, Regression
            )
        return task_class

    def _may_be_quantities(self, integers: np.ndarray) -> bool:
        """Return whether sorted distinct `integers` are too many or too sparse for classes."""
        header = self.columns[0] if self.columns else ""
        words = split_words(header)
        are_many = len(integers) > MAX_DISCRETE_VALUES
        if len(integers) < _MIN_CONTINUOUS_VALUES:
            return False
        if not _QUANTITY_WORDS.isdisjoint(words[-1:]):
            return True
        if integers[0] >= 0 and len(integers) >= _MIN_INDEX_COVERAGE * integers[-1]:
            return False  # Class indices.
        denotes_classes = not header or any(word == "id" or is_label_header(word) for word in words)
        return 2 * len(integers) > len(self.labels) or (are_many and not denotes_classes)

    def _infer_from_text(self) -> type[Task]:
        cells = self._distinct_cells
        if self.class_names and cells <= set(self.class_names):
            return Multiclass
        if all(map(is_formatted_number, cells)):
            raise self._create_ambiguity_error(
                "classes, tags or regression targets", Multiclass, Multilabel, Regression
            )
        numbers = set(filter(is_number, cells))
        are_continuous = are_fractions(numbers) or len(numbers) > MAX_DISCRETE_VALUES
        if are_continuous and len(numbers) > _MIN_NUMERIC_FRACTION * len(cells):
            raise InputError(
                f"The labels of {self.source} are numbers, except {_format_cells(cells - numbers)}."
                ' Correct those, or pass `task="multiclass"` or `task="multilabel"` if they are '
                "names."
            )
        if tags.are_tag_lists(cells):
            return Multilabel
        tag_lists = tags.parse_tags(cells).values()
        single_tags = {tag_list[0] for tag_list in tag_lists if len(tag_list) == 1}
        combines_single_tags = any(len(single_tags.intersection(item)) > 1 for item in tag_lists)
        if tags.do_tags_recombine(tag_lists) or combines_single_tags:
            raise self._create_ambiguity_error("classes or lists of tags", Multiclass, Multilabel)
        return Multiclass

    def _create_ambiguity_error(self, meanings: str, *task_classes: type[Task]) -> InputError:
        options = " or ".join(f'`task="{task_class.name}"`' for task_class in task_classes)
        return InputError(
            f"The labels of {self.source} ({_format_cells(self._distinct_cells)}) could be "
            f"{meanings}. Pass {options}."
        )

    def _list_class_names(self, task_class: type[Task]) -> tuple[str, ...]:
        if len(self.columns) > 1 or task_class is Regression:
            return self.columns or ("label",)
        cells = names = self._distinct_cells
        if task_class is Multilabel:
            names = {tag for label in self._parse_tags(list(cells), ()) for tag in label}
            is_multi_hot = names == {"0", "1"} and any(cell.count("0") > 1 for cell in cells)
            if is_multi_hot or are_fractions(names):
                raise InputError(
                    f"The labels of {self.source} are vectors of numbers, not tags. "
                    "Put each number in its own column."
                )
        are_numbers = all(map(is_number, names))
        if task_class is Ordinal and not are_numbers:
            raise InputError(
                f"The levels of {self.source} ({format_truncated_list(sorted(names))}) have no "
                'known order. Number them, or pass `task="multiclass"`. In Python, `load_images` '
                "takes their order as class_names."
            )
        if are_numbers and (task_class is Ordinal or not self.labels_are_directories):
            return tuple(sorted(sorted(names), key=float))
        return tuple(sorted(names))

    def _parse_labels(self, labels: Sequence[Label], task: Task) -> Sequence[Label]:
        """Return `labels` in the form that `task.encode` takes."""
        if len(self.columns) > 1:
            return self._parse_columns(labels, task)
        if isinstance(task, Multilabel):
            return self._parse_tags(labels, task.class_names)
        if isinstance(task, Regression):
            return [str(self._value_by_cell[str(label)]) for label in labels]
        return _match_numeric_names(labels, task.class_names)

    def _parse_tags(self, labels: Sequence[Label], known_tags: Collection[str]) -> list[Label]:
        single_tags = self._distinct_cells if self.labels_are_directories else set(known_tags)
        tags_by_cell = tags.parse_tags(self._distinct_cells - single_tags, known_tags)
        return [tags_by_cell.get(str(label), (str(label),)) for label in labels]

    def _parse_columns(self, labels: Sequence[Label], task: Task) -> Sequence[Label]:
        values = self._to_matrix(labels)
        columns = format_truncated_list(self.columns)
        # The outputs of a model without class names are in the order of the columns.
        is_positional = not task.is_named and len(task.class_names) == len(self.columns)
        names = np.array(task.class_names if is_positional else self.columns)
        if isinstance(task, Regression):
            if set(names) != set(task.class_names):
                raise InputError(
                    f"The label columns are {columns}, "
                    f"but the model predicts {format_truncated_list(task.class_names)}."
                )
            order = [names.tolist().index(name) for name in task.class_names]
            return [tuple(map(str, row)) for row in values[:, order].tolist()]
        if not np.isin(values, (0, 1)).all():
            raise InputError(f"A {task.name} task needs 0 or 1 in each of {columns}.")
        if isinstance(task, Multilabel):
            return [tuple(names[is_present].tolist()) for is_present in values == 1]
        if invalid_count := np.count_nonzero(values.sum(axis=1) != 1):
            raise InputError(
                f"A {task.name} task needs exactly one 1 among {columns}, "
                f"but {invalid_count} rows have none or several."
            )
        return names[values.argmax(axis=1)].tolist()

    def _to_matrix(self, labels: Sequence[Label]) -> np.ndarray:
        value_by_cell = self._value_by_cell
        values = np.fromiter((value_by_cell[cell] for label in labels for cell in label), "float64")
        return values.reshape(len(labels), len(self.columns))


def get_implied_task_name(task: str | None, metric: str | None) -> str | None:
    """Return the name of the task, if the arguments determine it before any label is read."""
    task_class = get_task_class(task) if task else _TASK_BY_METRIC.get(metric)
    return task_class.name if task_class else None


def _unwrap_label(label: ParsedLabel, task: Task) -> Label:
    return label if isinstance(task, Multilabel | Regression) else " ".join(label)


def _format_cells(cells: Collection[str]) -> str:
    return format_truncated_list([repr(cell) for cell in sorted(cells)], 3)


def _match_numeric_names(labels: Sequence[Label], class_names: Sequence[str]) -> list[Label]:
    """Map a table's `1.0`, as pandas writes it after any arithmetic, to a model's class `1`."""
    name_by_value = {float(name): name for name in class_names if is_number(name)}
    unknown_labels = {str(label) for label in set(labels) - set(class_names)}
    name_by_label: dict[Label, str] = {
        label: name_by_value.get(float(label), label) for label in filter(is_number, unknown_labels)
    }
    return [name_by_label.get(label, label) for label in labels]
