"""Find and read the label columns of a table."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from keras_ensemblekit.data.sources import cell_checks
from keras_ensemblekit.data.sources.groups import is_identifier_column
from keras_ensemblekit.data.sources.labels import MAX_DISCRETE_VALUES
from keras_ensemblekit.data.sources.names import is_label_header, split_words
from keras_ensemblekit.data.sources.numeric import (
    are_fractions,
    is_binary_column,
    is_number,
    normalize_binary_cells,
)
from keras_ensemblekit.data.sources.source_index import LoadOptions
from keras_ensemblekit.data.sources.tables import (
    Table,
    format_cell,
    is_sample_submission_path,
    read_text_table,
)
from keras_ensemblekit.data.sources.tags import are_tag_lists
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.tasks import Label, Multilabel, Regression

_COUNTER_HEADER = re.compile(r"|unnamed: \d+|#|id|idx|index|row|no\.?", re.IGNORECASE)
_FOLD_WORDS = {"fold", "folds", "kfold", "split", "partition"}
_JSON_START = re.compile(r"\[?\s*\{")
_MIN_BINARY_COLUMNS = 3  # Of two 0/1 columns, one is as likely to be metadata as a label.
_MIN_COUNTER_LENGTH = 10  # Fewer consecutive numbers without a header may be classes.


class SampleColumns(NamedTuple):
    """The columns that a sample submission asks for, and its first placeholders."""

    headers: list[str]
    first_row: list[str]


def find_sample_columns(table_path: Path) -> SampleColumns | None:
    """Return the columns of the sample submission next to `table_path`, if it is unambiguous."""
    samples = []
    for path in sorted(filter(is_sample_submission_path, table_path.parent.iterdir())):
        if path != table_path and not path.name.startswith("."):
            try:
                header, rows = read_text_table(path)
            except InputError:  # The user did not pass this file, so it must not cause an error.
                continue
            samples += [SampleColumns(header[1:], row[1:]) for row in rows[:1]]
    return samples[0] if len({tuple(sample.headers) for sample in samples}) == 1 else None


def infer_label_columns(
    table: Table, candidates: list[int], options: LoadOptions, sample: SampleColumns | None
) -> list[int]:
    """Return the label columns by the first rule that applies, or none."""
    sample_headers = [header.lower() for header in sample.headers] if sample else []
    in_sample = [column for column in candidates if table.header[column].lower() in sample_headers]
    if in_sample and len(in_sample) == len(sample_headers):
        return in_sample
    named = [column for column in candidates if is_label_header(table.header[column])]
    if len(named) > 1:
        raise InputError(
            f"{table.name} has several columns that could be the labels: "
            f"{table.format_columns(named)}. Pass one as `label_column`."
        )
    if named:
        return named
    if find_empty_label_columns(table):
        return []
    # Labeling tools name the column after the widget.
    if choices := [column for column in candidates if table.header[column].lower() == "choice"]:
        return choices
    remaining = [
        column
        for column in candidates
        if not is_counter_column(table, column) and not is_fold_header(table.header[column])
    ]
    remaining = [
        column
        for column in remaining
        if not is_identifier_column(table, column, is_only_column=len(remaining) == 1)
    ]
    return remaining if len(remaining) == 1 or _are_binary_labels(table, remaining, options) else []


def find_empty_label_columns(table: Table) -> list[int]:
    """Return the columns that are named as labels and have no values, as in a test table."""
    return [
        column
        for column, cells in enumerate(table.columns)
        if is_label_header(table.header[column]) and not any(cells)
    ]


def is_fold_header(header: str) -> bool:
    return not _FOLD_WORDS.isdisjoint(split_words(header))


def is_counter_column(table: Table, column: int) -> bool:
    """Return whether a column only numbers the rows."""
    cells = table.columns[column]
    if len(set(cells)) < len(cells):
        return False
    if table.has_header:
        return _COUNTER_HEADER.fullmatch(table.header[column]) is not None
    counters = ([str(start + row) for row in range(len(cells))] for start in (0, 1))
    return len(cells) >= _MIN_COUNTER_LENGTH and cells in counters


def may_be_continuous(sample: SampleColumns | None, labels: Sequence[Label]) -> bool:
    """Return whether the sample's placeholder, such as 50.0 for labels 41 and 4, is no class."""
    if sample is None or len(sample.first_row) != 1 or not isinstance(labels[0], str):
        return False
    [placeholder] = sample.first_row
    distinct_labels = set(labels)
    if not is_number(placeholder) or "." not in placeholder or placeholder in distinct_labels:
        return False
    # With two classes, a fraction is a probability. With a few, 0.0 may be a class.
    return len(distinct_labels) > (2 if are_fractions([placeholder]) else MAX_DISCRETE_VALUES)


def read_labels(table: Table, columns: list[int], options: LoadOptions) -> Sequence[Label]:
    """Return the label of each row: its cell, or its cells if there are several `columns`."""
    table = _normalize_labels(table, columns, options)
    cells = table.columns[columns[0]]
    distinct_cells = set(cells)
    class_names = options.class_names or ()
    are_tags = len(columns) == 1 and (
        options.task_name == Multilabel.name or are_tag_lists(distinct_cells)
    )
    for column in columns:
        if not are_tags or options.task_name not in (None, Multilabel.name):
            is_binary = len(columns) > 1 and is_binary_column(table.columns[column])
            advice = 'Pass `uncertain_labels="negative"` to read that as 0.' if is_binary else ""
            cell_checks.reject_empty_cells(table, column, advice)
        cell_checks.reject_control_characters(table, column)
        if not options.keep_na:
            cell_checks.reject_missing_values(table, column, class_names)
    if len(columns) > 1:
        return list(zip(*(table.columns[column] for column in columns)))
    if options.task_name != Regression.name and not are_fractions(distinct_cells):
        cell_checks.reject_spelling_variants(table, columns[0], class_names, are_tags)
    return cells


def _are_binary_labels(table: Table, columns: list[int], options: LoadOptions) -> bool:
    """Return whether there is a binary column for each class. Empty cells are reported later."""
    if len(columns) < 2 or not table.has_header:
        return False
    if not all(is_binary_column(table.columns[column]) for column in columns):
        return False
    if len(columns) >= _MIN_BINARY_COLUMNS or options.task_name == Multilabel.name:
        return True
    rows = zip(*(normalize_binary_cells(table.columns[column]) for column in columns))
    return all(row.count("1") == 1 for row in rows)


def _normalize_labels(table: Table, columns: list[int], options: LoadOptions) -> Table:
    """Return `table` with JSON labels unpacked, and binary labels written as 0 and 1."""
    cells = list(table.columns)
    is_binary = all(is_binary_column(cells[column]) for column in columns)
    if options.uncertain_labels and not is_binary:
        raise InputError(
            f"`uncertain_labels` applies to columns of 1, 0, -1 and empty cells, but "
            f"{table.format_columns(columns)} of {table.name} has other values."
        )
    if len(columns) == 1 and not options.uncertain_labels:
        cells[columns[0]] = _unpack_json_cells(table, columns[0])
    elif is_binary:
        for column in columns:
            cells[column] = normalize_binary_cells(cells[column])
        values = {cell for column in columns for cell in set(cells[column])}
        replacements = _get_binary_replacements(table, columns, values, options)
        for column in columns:
            cells[column] = [replacements.get(cell, cell) for cell in cells[column]]
    return replace(table, columns=cells)


def _get_binary_replacements(
    table: Table, columns: list[int], values: set[str], options: LoadOptions
) -> dict[str, str]:
    """Return the meaning of -1 and of an empty cell, given the distinct `values` of `columns`."""
    if options.uncertain_labels:
        return {"-1": "1" if options.uncertain_labels == "positive" else "0", "": "0"}
    if "-1" not in values or options.task_name == Regression.name:
        return {}
    if values == {"-1", "1"}:
        return {"-1": "0"}
    raise InputError(
        f"{table.name}: {table.format_columns(columns)} contain -1, which may mean uncertain. Pass "
        '`uncertain_labels="positive"` or `uncertain_labels="negative"` to read it as 1 or 0. '
        "Both read an empty cell as 0."
    )


def _unpack_json_cells(table: Table, column: int) -> list[str]:
    """Return the cells, with objects such as `{"choices": ["a", "b"]}` replaced by their lists."""
    cells = table.columns[column]
    tags_by_cell = {}
    for cell in filter(_JSON_START.match, dict.fromkeys(cells)):
        try:
            value = json.loads(cell)
            [[tags]] = [item.values() for item in (value if isinstance(value, list) else [value])]
        except (ValueError, AttributeError, RecursionError):
            tags = None
        if not isinstance(tags, list) or not all(isinstance(tag, str) for tag in tags):
            raise InputError(
                f"{table.name}: {table.format_column(column)} is structured data, not a label, on "
                f"{table.format_row(cells.index(cell))}. Expected a name, or an object with one "
                f"list of names. Received: {cell[:80]}"
            )
        tags_by_cell[cell] = tags
    if not tags_by_cell:
        return cells
    tag_lists = [tags_by_cell.get(cell, [cell] if cell else []) for cell in cells]
    if all(len(tags) <= 1 for tags in tags_by_cell.values()):
        return [format_cell("".join(tags)) for tags in tag_lists]
    return list(map(format_cell, tag_lists))
