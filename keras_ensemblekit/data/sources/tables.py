"""`Table`, a set of text columns, and the reading and writing of delimited text files."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from keras_ensemblekit.data.sources.records import normalize_unicode
from keras_ensemblekit.errors import InputError, format_truncated_list

MAX_TABLE_BYTES = 2**30
TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = ",;\t| "
# How much of a file is parsed with each delimiter in order to choose one.
_TRIAL_ROW_COUNT = 200
_TRIAL_CHARACTER_COUNT = 1_000_000
# What a spreadsheet would evaluate. Numbers, and ids such as "-x3F", must stay unchanged.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\w.]*$|[\d.]+[eE][+-]\d+$)")


class Row(NamedTuple):
    """The cells of one row of a file, and the number of its first line."""

    line_number: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that a spreadsheet appends."""
        width = len(self.cells)
        while not self.cells[width - 1]:
            width -= 1
        return width

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """Columns of text, of equal length. Rows and columns are referred to by their indices.

    Attributes:
        name: The table, for messages.
        header: The name of each column. All are empty if the table has no header.
        columns: The cells of each column.
        format_row: Returns the position of a row as the user knows it, such as "line 12".
        delimiter: The delimiter, if the table was read from a text file.
    """

    name: str
    header: list[str]
    columns: list[list[str]]
    format_row: Callable[[int], str]
    delimiter: str | None = None

    @classmethod
    def from_rows(
        cls, name: str, header: Row | None, rows: Sequence[Row], delimiter: str | None = None
    ) -> Self:
        """Create a table. A row with too many cells has an unquoted delimiter, and is rejected."""
        widths = [row.width for row in rows]
        column_count = header.width if header else Counter(widths).most_common(1)[0][0]
        if lines := [row.line_number for row, width in zip(rows, widths) if width > column_count]:
            raise InputError(
                f"{name} has {column_count} columns, but more cells on line "
                f"{format_truncated_list(lines)}. Quote any cell that contains the delimiter, and "
                "give every column a header."
            )
        return cls(
            name=name,
            header=header.cells[:column_count] if header else [""] * column_count,
            columns=[[row.get_cell(column) for row in rows] for column in range(column_count)],
            format_row=lambda row: f"line {rows[row].line_number}",
            delimiter=delimiter,
        )

    @classmethod
    def from_columns(
        cls,
        name: str,
        columns: Iterable[tuple[object, Iterable[object]]],
        format_row: Callable[[int], str] = "row {}".format,
    ) -> Self:
        """Create a table from (header, values) pairs, such as a DataFrame's `items()`."""
        pairs = [(str(header), list(map(format_cell, values))) for header, values in columns]
        return cls(name, [header for header, _ in pairs], [cells for _, cells in pairs], format_row)

    @property
    def has_header(self) -> bool:
        return any(self.header)

    def select_rows(self, rows: Sequence[int]) -> Self:
        columns = [[cells[row] for row in rows] for cells in self.columns]
        return replace(self, columns=columns, format_row=lambda row: self.format_row(rows[row]))

    def find_column(self, name: str) -> int:
        """Return the column whose header is `name`, in any case, or whose number (from 1) it is."""
        key = normalize_unicode(name.strip())
        headers = list(enumerate(self.header))
        matches = [column for column, header in headers if header == key] or [
            column for column, header in headers if header.lower() == key.lower()
        ]
        if len(matches) > 1:
            raise InputError(f"{self.name} has several columns named {name!r}. Pass a number.")
        if matches:
            return matches[0]
        if key.isdecimal() and 1 <= int(key) <= len(headers):
            return int(key) - 1
        numbers = f"numbered 1 to {len(headers)}"
        choices = format_truncated_list(self.header, 20) if self.has_header else numbers
        raise InputError(f"{self.name} has no column {name!r}. Its columns are {choices}.")

    def get_column_name(self, column: int) -> str:
        """Return the name by which an option refers to a column: its header, or its number."""
        return self.header[column] or str(column + 1)

    def format_column(self, column: int) -> str:
        return repr(self.header[column]) if self.header[column] else f"column {column + 1}"

    def format_columns(self, columns: Iterable[int], limit: int = 5) -> str:
        return format_truncated_list([self.format_column(column) for column in columns], limit)

    def format_rows(self, rows: Iterable[int]) -> str:
        return format_truncated_list([self.format_row(row) for row in rows])


def is_sample_submission_path(path: Path) -> bool:
    """Return whether `path` is a text table with "submission" in its name."""
    return "submission" in path.name.lower() and path.suffix.lower() in TEXT_TABLE_SUFFIXES


def read_text(path: Path, max_bytes: int) -> str:
    """Return the content of a UTF-8 file of at most `max_bytes`."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} exceeds the limit of {max_bytes // 2**20:,} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def clean_cell(cell: str) -> str:
    """Return `cell` stripped, normalized, and without the apostrophe that escapes a formula."""
    cell = normalize_unicode(cell.strip())
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell


def is_formula(cell: str) -> bool:
    """Return whether a spreadsheet would try to evaluate `cell`."""
    return _FORMULA.match(cell) is not None


def escape_formula(cell: str) -> str:
    """Return `cell` with a leading apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if is_formula(cell) else cell


def format_cell(value: object) -> str:
    """Return a typed value as the text of a cell."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return f"[{'|'.join(map(format_cell, value))}]"
    return "" if value is None else normalize_unicode(str(value).strip())


def read_rows(
    path: Path,
    image_predicates: Sequence[Callable[[str], bool]] = (),
    convert_cell: Callable[[str], str] = clean_cell,
) -> tuple[list[Row], str]:
    """Return the non-blank rows of a text file, and its delimiter.

    The delimiter is the one that isolates the most image names, and then the one that gives the
    most rows of one width.

    Args:
        path: The file.
        image_predicates: Each recognizes an image's name. A later, slower one is used only if
            the earlier ones recognize no cell.
        convert_cell: Applied to every cell.
    """
    text = read_text(path, MAX_TABLE_BYTES)
    with _field_size_limit_scope(MAX_TABLE_BYTES):
        trials = {delimiter: _parse_first_rows(path, text, delimiter) for delimiter in _DELIMITERS}
        cells = [cell for rows in trials.values() for row in rows for cell in row.cells]
        usable = (predicate for predicate in image_predicates if any(map(predicate, cells)))
        names_image = next(usable, lambda _: False)

        def score_delimiter(delimiter: str) -> tuple[int, int]:
            rows = trials[delimiter]
            widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
            equal_width_count = 0 if delimiter == " " else max(widths.values(), default=0)
            return sum(any(map(names_image, row.cells)) for row in rows), equal_width_count

        delimiter = max(_DELIMITERS, key=score_delimiter)
        rows = list(_parse_rows(path, text, delimiter, convert_cell, strict=True))
    if not rows:
        raise InputError(f"{path} is empty.")
    for row in rows:
        inner_lines = [line for cell in row.cells if "\n" in cell for line in cell.split("\n")[1:]]
        quoted_rows = [line.split(delimiter) for line in inner_lines if delimiter in line]
        if any(map(names_image, chain(*quoted_rows))):
            raise InputError(f"{path}, line {row.line_number}: a quote is opened and not closed.")
    return rows, delimiter


def read_text_table(
    path: Path, convert_cell: Callable[[str], str] = clean_cell
) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a file that has a header, such as a sample submission."""
    rows, _ = read_rows(path, convert_cell=convert_cell)
    header = next((row for row in rows if row.width > 1), rows[0])  # A title has one cell.
    table = Table.from_rows(str(path), header, list_rows_below(header, rows))
    return table.header, [list(cells) for cells in zip(*table.columns)]


def list_rows_below(header: Row, rows: Sequence[Row]) -> list[Row]:
    """Return the rows after `header`, without the repeats of it that concatenated files have."""
    return [
        row for row in rows if row.line_number > header.line_number and row.cells != header.cells
    ]


def write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[str]], escape_formulas: bool = True
) -> None:
    """Write a CSV or TSV file. Reading it removes the escapes again."""
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        for row in chain([header], rows):
            writer.writerow(map(escape_formula, row) if escape_formulas else row)


@contextmanager
def _field_size_limit_scope(limit: int) -> Iterator[None]:
    """Raise the `csv` module's global limit of 131,072 characters for a cell."""
    previous_limit = csv.field_size_limit(limit)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _parse_first_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    rows = _parse_rows(path, text[:_TRIAL_CHARACTER_COUNT], delimiter, clean_cell, strict=False)
    return list(islice(rows, _TRIAL_ROW_COUNT))


def _parse_rows(
    path: Path, text: str, delimiter: str, convert_cell: Callable[[str], str], strict: bool
) -> Iterator[Row]:
    """Yield the non-blank rows. Unless `strict`, accept stray quotes, and stop at an error."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line_number = 1
    try:
        for cells in reader:
            row = Row(line_number, list(map(convert_cell, cells)))
            if any(row.cells):
                yield row
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}, line {line_number}: a quote is not closed, or text follows it ({error})."
            ) from error
