"""Separate the header of a label table from its titles, comments and data rows."""

from collections.abc import Sequence

from keras_ensemblekit.data.sources.id_columns import SAMPLE_SIZE, find_image_columns, sample_evenly
from keras_ensemblekit.data.sources.names import has_digit, has_image_suffix
from keras_ensemblekit.data.sources.numeric import is_number
from keras_ensemblekit.data.sources.path_resolver import PathResolver
from keras_ensemblekit.data.sources.tables import Row, list_rows_below


def split_header(
    name: str, rows: list[Row], resolver: PathResolver
) -> tuple[Row | None, list[Row]]:
    """Return the header, if there is one, and the data rows.

    The header is above the first row that lists an image. Of several such rows, it is the last of
    the fullest that do not resemble data.
    """
    is_comment = {
        row.line_number: not any(map(resolver.names_image, row.cells))
        for row in rows
        if row.cells[0].startswith("#")
    }
    comments = [row for row in rows if is_comment.get(row.line_number)]
    rows = [row for row in rows if not is_comment.get(row.line_number)] or rows

    sample = sample_evenly(rows)
    width = max(len(row.cells) for row in rows[:SAMPLE_SIZE])
    columns = [[row.get_cell(column) for row in sample] for column in range(width)]
    # Labels and counters may match numbered images too, but then so do the ids in the same row.
    id_column = max(
        find_image_columns(name, columns, resolver), key=lambda column: len(set(columns[column]))
    )
    start = next(
        (index for index, row in enumerate(rows) if _is_data_row(row, id_column, sample, resolver)),
        0,
    )
    data_width = max(row.width for row in rows[start : start + SAMPLE_SIZE])
    candidates = [row for row in rows[:start] if row.width > 1 or rows[start].filled_count == 1]
    # A header may start with "#" too: as the name of a counter, or because NumPy writes it so.
    candidates += [
        row._replace(cells=[row.cells[0].lstrip("# ") or "#", *row.cells[1:]])
        for row in comments
        if row.line_number < rows[start].line_number
        and row.filled_count == data_width
        and (row.cells[0] == "#" or not candidates)
    ]
    if not candidates:
        return None, rows[start:]

    def score_header(row: Row) -> tuple[bool, int, int]:
        # The first header of a table from pandas is empty, so that cell counts only for the ids.
        counted_columns = {id_column, *range(1, data_width)}
        filled_count = sum(bool(row.get_cell(column)) for column in counted_columns)
        return not _has_data_values(row, id_column, sample), filled_count, row.line_number

    header = max(candidates, key=score_header)
    return header, list_rows_below(header, rows)


def _is_data_row(row: Row, id_column: int, sample: Sequence[Row], resolver: PathResolver) -> bool:
    """Return whether `row` lists an image. If its file is missing, it is still not a header."""
    name = row.get_cell(id_column)
    last_name = sample[-1].get_cell(id_column)
    if has_image_suffix(name):
        return True
    if has_image_suffix(last_name):  # Resolving a mere word would start a directory search.
        return ("." in name or has_digit(name)) and resolver.names_image(name)
    if resolver.names_image(name):
        return True
    if not name or row is sample[-1] or has_digit(name) != has_digit(last_name):
        return False
    return (
        _resembles_later_cells(row, id_column, sample)
        or (has_digit(name) and len(name) == len(last_name))
        or _has_data_values(row, id_column, sample)
    )


def _has_data_values(row: Row, id_column: int, sample: Sequence[Row]) -> bool:
    """Return whether all cells of `row` other than the id resemble those of later rows."""
    columns = [column for column in range(sample[-1].width) if column != id_column]
    return bool(columns) and all(_resembles_later_cells(row, column, sample) for column in columns)


def _resembles_later_cells(row: Row, column: int, sample: Sequence[Row]) -> bool:
    """Return whether a cell recurs further down its column, or is a number as the last one is."""
    later_rows = [other for other in sample if other.line_number > row.line_number]
    cells = [other.get_cell(column) for other in later_rows[-SAMPLE_SIZE // 2 :]]
    cell = row.get_cell(column)
    return bool(cell and cells) and (cell in cells or (is_number(cell) and is_number(cells[-1])))
