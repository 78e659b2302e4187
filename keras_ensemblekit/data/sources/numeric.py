"""Parse the numbers in table cells, whose decimal mark depends on the locale."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from keras_ensemblekit.errors import InputError, format_truncated_list

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_INTEGER = re.compile(r"[+-]?\d+(\.0*)?")
# A number as a spreadsheet displays it, such as 1,5 or $1 200 or 12%.
_FORMATTED_NUMBER = re.compile(
    r"[-+\u2212(]?[$€£]?\s?(\d{1,3}([.,'\s]\d{3})+|\d+)([.,]\d+)?\s?[$€£%]?\)?"
)
_THOUSANDS = {
    separator: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{mark}]\d*)?")
    for separator, mark in (".,", ",.")
}
_BINARY_CELLS = {"true": "1", "false": "0", 1.0: "1", 0.0: "0", -1.0: "-1"}
# An integer this many times the largest fraction suggests that the fractions are thousands.
_MAX_INTEGER_RATIO = 5


@dataclass(frozen=True)
class NumberFormat:
    """What is known about the way a table writes numbers.

    Attributes:
        decimal_mark: "." or ",", if the user passed it.
        delimiter: The delimiter of a text file. `None` for a source with typed cells.
    """

    decimal_mark: str | None = None
    delimiter: str | None = None

    def parse_numbers(self, cells: Collection[str], source: str) -> dict[str, float]:
        """Return the value of each distinct cell. `source` names the cells in errors."""
        mark = self.decimal_mark or self._infer_decimal_mark(cells, source)
        separator = "," if mark == "." else "."
        values, invalid = {}, []
        for cell in cells:
            is_grouped = _THOUSANDS[separator].fullmatch(cell)
            text = cell.replace(separator, "") if is_grouped else cell
            if separator not in text and is_number(text := text.replace(mark, ".")):
                values[cell] = float(text)
            else:
                invalid.append(repr(cell))
        if invalid:
            raise InputError(
                f"Expected plain numbers such as 1234{mark}5 in {source}, without units. "
                f"Received: {format_truncated_list(sorted(invalid), 3)}"
            )
        return values

    def _infer_decimal_mark(self, cells: Collection[str], source: str) -> str:
        marks = [mark for mark in ".," if any(mark in cell for cell in cells)]
        if not marks:
            return "."
        if len(marks) == 2:  # The last mark of 1.234,5 is the decimal one.
            longest = max(sorted(cells), key=lambda cell: ("." in cell and "," in cell, len(cell)))
            return max(marks, key=longest.rfind) if "." in longest and "," in longest else "."
        [mark] = marks
        marked = sorted(cell for cell in cells if mark in cell)
        if not all(map(_THOUSANDS[mark].fullmatch, marked)):
            return mark
        if any(cell.count(mark) > 1 for cell in marked):
            return "," if mark == "." else "."
        if mark == "." and self.delimiter in (None, ","):
            return mark
        # Spreadsheets write semicolons where the decimal mark is a comma.
        is_usual_mark = mark == ("," if self.delimiter == ";" else ".")
        largest_fraction = max(abs(float(cell.replace(mark, "."))) for cell in marked)
        limit = min(100, _MAX_INTEGER_RATIO * largest_fraction)
        integers = [abs(float(cell)) for cell in cells if mark not in cell and is_number(cell)]
        if is_usual_mark and max(integers, default=0) < limit:
            return mark
        raise InputError(
            f"In {source}, the {mark!r} of {marked[0]!r} could be a decimal mark or a thousands "
            'separator. Pass `decimal_mark="."` or `decimal_mark=","`.'
        )


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_formatted_number(text: str) -> bool:
    """Return whether `text` is a number, possibly with separators, a currency or a percent sign."""
    return is_number(text) or _FORMATTED_NUMBER.fullmatch(text) is not None


def is_integer(text: str) -> bool:
    return _INTEGER.fullmatch(text) is not None


def are_fractions(cells: Collection[str]) -> bool:
    """Return whether all cells are numbers, and at least one is not an integer."""
    return all(map(is_number, cells)) and not all(map(is_integer, cells))


def normalize_binary_cells(cells: Sequence[str]) -> list[str]:
    """Return `cells` with `True` and `1.0` written as `1`, and likewise for 0 and -1."""
    normalized = {
        cell: _BINARY_CELLS.get(float(cell) if is_number(cell) else cell.lower(), cell)
        for cell in set(cells)
    }
    return [normalized[cell] for cell in cells]


def is_binary_column(cells: Sequence[str]) -> bool:
    """Return whether every cell is 1, 0, -1 or empty, in any spelling."""
    return set(normalize_binary_cells(cells)) <= {"1", "0", "-1", ""}
