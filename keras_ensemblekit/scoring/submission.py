"""Read a competition's sample submission, and write predictions in its format."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.data.sources.names import has_image_suffix
from keras_ensemblekit.data.sources.numeric import is_number
from keras_ensemblekit.data.sources.records import normalize_unicode
from keras_ensemblekit.data.sources.tables import (
    clean_cell,
    is_formula,
    read_text_table,
    write_table,
)
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task
from keras_ensemblekit.utils.files import PathLike

_METRICS_ON_VALUES = ("roc_auc", "log_loss", "brier", "mse", "rmse", "mae")
_TAG_SEPARATORS = (" ", ";", "|", ", ", ",")


class CellFormat(NamedTuple):
    """What a submission contains next to each id.

    Attributes:
        description: A phrase for the log.
        format_cells: Converts one image's predicted values and predicted label to its cells.
    """

    description: str
    format_cells: Callable[[np.ndarray, np.ndarray], list[str]]


def format_numbers(numbers: np.ndarray) -> list[str]:
    """Return `numbers` as text. Fewer digits would tie probabilities near 1, and lower an AUC."""
    return [f"{number:.9g}" for number in numbers.tolist()]


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A sample submission, matched to a model's task and to the predicted images.

    Attributes:
        description: What is written, as a sentence.
        header: The sample's header.
        id_column: The index of the id column.
        ids: The sample's ids, in its order.
        prediction_indices: For each id, the index of its prediction.
        cell_format: Gives the other cells of a row.
    """

    description: str
    header: list[str]
    id_column: int
    ids: list[str]
    prediction_indices: list[int]
    cell_format: CellFormat

    def write(self, path: Path, values: np.ndarray, predicted_labels: np.ndarray) -> None:
        """Write the submission. Nothing is escaped, since a grader compares the text exactly."""

        def format_row(image_id: str, index: int) -> list[str]:
            cells = self.cell_format.format_cells(values[index], predicted_labels[index])
            cells.insert(self.id_column, image_id)
            return cells

        rows = map(format_row, self.ids, self.prediction_indices)
        write_table(path, self.header, rows, escape_formulas=False)


@dataclass(frozen=True)
class SampleSubmission:
    """The content of a sample submission, exactly as its file spells it."""

    path: Path
    header: list[str]
    rows: list[list[str]]

    def match_model(
        self, task: Task, ids: Sequence[str], probabilities: bool = False
    ) -> Submission:
        """Match the sample to a model and to images, or reject it. No prediction is needed yet.

        Args:
            task: The model's task.
            ids: The images' ids. The sample may omit their directories and suffixes.
            probabilities: Write probabilities where the sample could mean those or labels.
        """
        id_column, prediction_indices = self._match_ids(ids)
        columns = [column for column in range(len(self.header)) if column != id_column]
        placeholders = {row[column] for row in self.rows for column in columns}
        cell_format = _FormatSelector(
            path=self.path,
            task=task,
            columns=[clean_cell(self.header[column]) for column in columns],
            placeholders=set(map(clean_cell, placeholders)) - {""},
            probabilities=probabilities,
        ).select_format()
        description = f"Following {self.path.name}, the submission has {cell_format.description}."
        if omitted_count := len(ids) - len(set(prediction_indices)):
            description += f" Images that the sample does not list are omitted: {omitted_count}."
        return Submission(
            description=description,
            header=self.header,
            id_column=id_column,
            ids=[row[id_column] for row in self.rows],
            prediction_indices=prediction_indices,
            cell_format=cell_format,
        )

    def _match_ids(self, ids: Sequence[str]) -> tuple[int, list[int]]:
        """Return the column that names the most images, and the image index of each cell."""
        index_by_id = _index_ids(ids)
        columns = [list(map(clean_cell, cells)) for cells in zip(*self.rows)]
        scores = [(len(index_by_id.keys() & cells), len(set(cells))) for cells in columns]
        id_column = scores.index(max(scores))
        if missing := [cell for cell in columns[id_column] if cell not in index_by_id]:
            raise InputError(
                f"{self.path} lists ids that name none of the images, or several: "
                f"{format_truncated_list(missing)}. The images' ids are "
                f"{format_truncated_list(ids)}."
            )
        return id_column, [index_by_id[cell] for cell in columns[id_column]]


def read_sample_submission(path: PathLike) -> SampleSubmission:
    """Read a sample submission: a header, then an id and placeholders for each image."""
    path = Path(path).expanduser()
    header, rows = read_text_table(path, convert_cell=str.strip)
    if len(header) < 2 or not rows:
        raise InputError(
            f"{path} is not a sample submission. Expected a header such as id,label, "
            "and a row for each image."
        )
    return SampleSubmission(path, header, rows)


def _index_ids(ids: Sequence[str]) -> dict[str, int]:
    """Return each image's index by its id, and by every unambiguous abbreviation of the id."""
    ids = list(map(normalize_unicode, ids))
    abbreviations = []
    for index, image_id in enumerate(ids):
        path = PurePosixPath(image_id)
        names = {path.name}
        if has_image_suffix(image_id):
            names |= {path.stem, image_id.removesuffix(path.suffix)}
        abbreviations += [(name, index) for name in names]
    counts = Counter(name for name, _ in abbreviations)
    unique = {name: index for name, index in abbreviations if counts[name] == 1}
    return unique | {image_id: index for index, image_id in enumerate(ids)}


@dataclass(frozen=True, kw_only=True)
class _FormatSelector:
    """Infers what a sample submission expects from its columns and their distinct placeholders."""

    path: Path
    task: Task
    columns: list[str]
    placeholders: set[str]
    probabilities: bool

    def select_format(self) -> CellFormat:
        task = self.task
        if len(self.columns) == task.output_count == 1 and isinstance(task, Regression):
            return CellFormat("a number for each image", lambda values, _: format_numbers(values))
        if (order := self._match_class_columns()) and not isinstance(task, Ordinal):
            return self._select_per_class_format(order)
        if len(self.columns) == 1:
            if isinstance(task, Multilabel):
                return self._select_tag_format(task)
            if isinstance(task, Ordinal):
                return self._select_ordinal_format()
            if isinstance(task, Multiclass):
                return self._select_multiclass_format()
        raise self._create_mismatch_error("its columns are not the model's")

    @property
    def _unknown_placeholders(self) -> set[str]:
        return self.placeholders - set(self.task.class_names)

    @property
    def _has_fractions(self) -> bool:
        numbers = map(float, filter(is_number, self._unknown_placeholders))
        return not all(number.is_integer() for number in numbers)

    @property
    def _expects_values(self) -> bool:
        return self.probabilities or self._has_fractions or self.task.metric in _METRICS_ON_VALUES

    def _match_class_columns(self) -> list[int] | None:
        """Return each column's class index, if the columns are classes, as `cat` or `is_cat`."""
        first = self.columns[0]
        prefix_lengths = [
            length
            for length in range(len(first))
            if all(column.startswith(first[:length]) for column in self.columns)
        ]
        class_names = self.task.class_names
        for normalize in (str, _normalize_name):
            index_by_name = {normalize(name): index for index, name in enumerate(class_names)}
            for length in prefix_lengths:
                order = [index_by_name.get(normalize(name[length:]), -1) for name in self.columns]
                if sorted(order) == list(range(len(class_names))):
                    return order
        return None

    def _select_per_class_format(self, order: list[int]) -> CellFormat:
        def format_values(values: np.ndarray, _: np.ndarray) -> list[str]:
            return format_numbers(values[order])

        if isinstance(self.task, Regression):
            return CellFormat("a number in each column", format_values)
        # Zeros in such a sample are no evidence: most that have them are scored on probabilities.
        if self._expects_values or self.task.metric is None:
            return CellFormat("a probability in each column", format_values)
        if isinstance(self.task, Multilabel):
            return CellFormat(
                "0 or 1 in each column", lambda _, label: format_numbers(label[order])
            )
        return CellFormat(
            "1 in the column of the class", lambda _, label: format_numbers(label == order)
        )

    def _select_tag_format(self, task: Multilabel) -> CellFormat:
        if any(map(is_number, self._unknown_placeholders)):
            raise self._create_mismatch_error(
                "it has one number for each image, not a list of tags"
            )
        self._reject_formulas()
        names = np.array(task.class_names)

        def count_known_tags(separator: str) -> int:
            tags = [tag for cell in self.placeholders for tag in cell.split(separator)]
            return int(np.isin(tags, names).sum())

        separator = max((task.separator, *_TAG_SEPARATORS), key=count_known_tags)
        return CellFormat(
            f"a list of tags for each image, separated by {separator!r}",
            lambda _, label: [separator.join(names[label > 0])],
        )

    def _select_ordinal_format(self) -> CellFormat:
        names = self.task.class_names
        if not (self._expects_values and all(map(is_number, names))):
            return self._select_name_format("level")
        indices, scale = np.arange(len(names)), np.array(names, float)
        return CellFormat(
            f"a number from {names[0]} to {names[-1]} for each image",
            lambda values, _: format_numbers(np.interp(values, indices, scale)),
        )

    def _select_multiclass_format(self) -> CellFormat:
        names = self.task.class_names
        if len(names) > 2 or not all(map(is_number, self.placeholders)):
            return self._select_name_format("class")
        positive = self._find_positive_class()
        has_decimals = any("." in cell for cell in self._unknown_placeholders)  # As in "0.0".
        if self._expects_values or (has_decimals and self.task.metric is None):
            return CellFormat(
                f"the probability of the class {names[positive]!r}",
                lambda values, _: format_numbers(values[[positive]]),
            )
        hint = "" if self.task.metric else " (for a probability, pass `probabilities=True`)"
        if self.placeholders and not any(map(is_number, names)):
            return CellFormat(
                f"1 for the class {names[positive]!r}, and 0 for {names[1 - positive]!r}{hint}",
                lambda _, label: [str(int(label == positive))],
            )
        name_format = self._select_name_format("class")
        return name_format._replace(description=name_format.description + hint)

    def _find_positive_class(self) -> int:
        """Return the class that the header names, as `is_iceberg` does, or else the second."""
        names = [_normalize_name(name) for name in self.task.class_names]
        header = _normalize_name(self.columns[0])
        if named := [name for name in names if f" {name} " in f" {header} "]:
            return names.index(max(named, key=len))
        return names.index("1") if "1" in names else 1

    def _select_name_format(self, noun: str) -> CellFormat:
        names, unknown = self.task.class_names, self._unknown_placeholders
        if self._has_fractions:
            raise self._create_mismatch_error(f"it has one fraction for each image, not a {noun}")
        if any(len(set(cell.split()) & set(names)) > 1 for cell in unknown):
            raise self._create_mismatch_error(
                f"it has several names for each image, not one {noun}"
            )
        # One unknown value may be a mere placeholder, such as "unknown", or 0 for levels 1 to 5.
        is_numbered = any(map(is_number, names))
        if len(unknown) > 1 or any(is_number(cell) != is_numbered for cell in unknown):
            raise self._create_mismatch_error(
                f"it has {format_truncated_list(sorted(unknown))}, which is no {noun} of the model"
            )
        self._reject_formulas()
        return CellFormat(f"a {noun} for each image", lambda _, label: [names[int(label)]])

    def _reject_formulas(self) -> None:
        """Reject class names that a spreadsheet would run. `+/-` has no operand, and is safe."""
        for name in self.task.class_names:
            if is_formula(name) and any(map(str.isalnum, name)):
                raise InputError(
                    f"The class name {name!r} would run as a spreadsheet formula, and a submission "
                    "cannot escape it. Rename the class."
                )

    def _create_mismatch_error(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} does not fit the model: {reason}. Next to the ids, the sample has the "
            f"columns {format_truncated_list(self.columns, 20)}. The model's task is "
            f"{self.task.name}, with {format_truncated_list(self.task.class_names, 20)}."
        )


def _normalize_name(name: str) -> str:
    """Return `name` in lower case, with single spaces between its words."""
    return " ".join(re.split(r"[\s_-]+", normalize_unicode(name).casefold()))
