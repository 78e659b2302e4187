"""Find and read a column that assigns each row to a training, validation or test split."""

from collections.abc import Sequence

from keras_ensemblekit.data.sources import cell_checks
from keras_ensemblekit.data.sources.names import (
    infer_split,
    is_label_header,
    remove_split_words,
    split_words,
)
from keras_ensemblekit.data.sources.numeric import normalize_binary_cells
from keras_ensemblekit.data.sources.tables import Table
from keras_ensemblekit.errors import InputError, format_truncated_list

# Words that may accompany a split's name: "is_valid", "is_training_image", "PublicTest".
_QUALIFIERS = {"is", "in", "for", "image", "split", "public", "private"}
_MAX_DISTINCT_CELLS = 10


def reject_split_columns(table: Table, candidates: Sequence[int], may_be_label: bool) -> None:
    """Reject a split column that the user did not pass, since its test rows would be trained on."""
    may_be_label = may_be_label and not any(map(is_label_header, table.header))
    for column in candidates:
        if is_label_header(table.header[column]):
            continue
        splits = set(_parse_splits(table, column).values())
        if len(splits) > 1 and None not in splits:
            name = table.get_column_name(column)
            label_advice = f', `label_column="{name}"` if it is the label' if may_be_label else ""
            raise InputError(
                f"{table.format_column(column)} of {table.name} assigns rows to splits. Pass "
                f'`split_column="{name}"` to hold out its test rows{label_advice}, or remove the '
                "column to use all rows."
            )


def read_splits(table: Table, column: int) -> list[str | None]:
    """Return "train", "validation" or "test" for each row."""
    cell_checks.reject_empty_cells(table, column)
    cells = table.columns[column]
    split_by_cell = _parse_splits(table, column, is_explicit=True)
    if invalid := sorted(repr(cell) for cell in set(cells) if not split_by_cell.get(cell)):
        raise InputError(
            f"`split_column` must contain train, validation and test, or 0 and 1 under a header "
            f"such as is_test. Received: {format_truncated_list(invalid)} in "
            f"{table.format_column(column)} of {table.name}"
        )
    return [split_by_cell[cell] for cell in cells]


def _parse_splits(table: Table, column: int, is_explicit: bool = False) -> dict[str, str | None]:
    """Return the split that each distinct, non-empty cell denotes."""
    cells = list(set(table.columns[column]) - {""})
    if len(cells) > _MAX_DISTINCT_CELLS:
        return {}
    header = table.header[column]
    binary_cells = normalize_binary_cells(cells)
    flagged_split = _parse_split_name(header)
    # A binary column named only "train" is more likely the label of a vehicle.
    is_vehicle = split_words(header) == ["train"] and not is_explicit
    if flagged_split and not is_vehicle and set(binary_cells) <= {"0", "1"}:
        other_split = "test" if flagged_split == "train" else "train"
        return {
            cell: flagged_split if value == "1" else other_split
            for cell, value in zip(cells, binary_cells)
        }
    return {cell: _parse_split_name(cell) for cell in cells}


def _parse_split_name(name: str) -> str | None:
    return infer_split(name) if _QUALIFIERS.issuperset(remove_split_words(name)) else None
