"""Reject the cells that cannot be a label, a group or a fold, and name their rows."""

import re
from collections.abc import Collection

from keras_ensemblekit.data.sources.names import find_spelling_variants
from keras_ensemblekit.data.sources.tables import Table
from keras_ensemblekit.data.sources.tags import parse_tags
from keras_ensemblekit.errors import InputError

# How R, Python, databases, spreadsheets and people write a missing value. A lowercase "none" is
# more often a class, as in none, mild and severe.
_MISSING_VALUE = re.compile(
    r"(?i:n/?a|<na>|nan|null|\\N|#n/a|#(value|ref|div/0|name|num)[!?])|None|\?+|[-–—]+"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def reject_empty_cells(table: Table, column: int, advice: str = "") -> None:
    if rows := _find_rows(table, column, {""}):
        raise InputError(
            f"{table.name}: {table.format_column(column)} is empty on {table.format_rows(rows)}. "
            f"{advice}".rstrip()
        )


def reject_control_characters(table: Table, column: int) -> None:
    cells = table.columns[column]
    if rows := _find_rows(table, column, set(filter(_CONTROL_CHARACTER.search, set(cells)))):
        raise InputError(
            f"{table.name}: the label {cells[rows[0]]!r} contains a line break or another control "
            f"character, on {table.format_rows(rows)}."
        )


def reject_missing_values(table: Table, column: int, class_names: Collection[str]) -> None:
    cells = table.columns[column]
    distinct_cells = set(cells)
    placeholders = set(filter(_MISSING_VALUE.fullmatch, distinct_cells)).difference(class_names)
    if "+" in distinct_cells:  # Then "-" is the negative class.
        placeholders.discard("-")
    if rows := _find_rows(table, column, placeholders):
        raise InputError(
            f"{table.name}: {table.format_column(column)} is {cells[rows[0]]!r}, a missing value, "
            f"on {table.format_rows(rows)}. Correct or remove such rows, or pass `keep_na=True` "
            "if it is the name of a class."
        )


def reject_spelling_variants(
    table: Table, column: int, class_names: Collection[str] = (), are_tags: bool = False
) -> None:
    cells = table.columns[column]
    names_by_cell = parse_tags(set(cells)) if are_tags else {cell: (cell,) for cell in cells}
    all_names = {name for names in names_by_cell.values() for name in names}
    for variants in find_spelling_variants(all_names):
        if not set(variants) <= set(class_names):
            first_rows = [
                next(row for row, cell in enumerate(cells) if name in names_by_cell[cell])
                for name in variants
            ]
            raise InputError(
                f"{table.name} has both {' and '.join(map(repr, variants))} "
                f"({table.format_rows(first_rows)}). Use one spelling."
            )


def _find_rows(table: Table, column: int, values: Collection[str]) -> list[int]:
    if not values:
        return []
    return [row for row, cell in enumerate(table.columns[column]) if cell in values]
