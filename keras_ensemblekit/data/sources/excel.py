"""Read the rows of a spreadsheet."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from keras_ensemblekit.data.sources.tables import MAX_TABLE_BYTES, Row, format_cell
from keras_ensemblekit.errors import InputError, get_first_line

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

_MAX_CELL_COUNT = 50_000_000
_CELL_WITH_VALUE = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*>')


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """Return the non-blank rows of each visible sheet that has any, by the sheet's name."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    try:
        _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            for metadata in workbook.sheets_metadata:
                if metadata.visible == SheetVisibleEnum.Visible:
                    sheet = workbook.get_sheet_by_name(metadata.name)
                    first_line = (sheet.start or (0, 0))[0] + 1
                    cells: Sequence[Sequence[object]] = sheet.to_python(preserve_errors=True)
                    rows = [
                        Row(line_number, list(map(_format_value, values)))
                        for line_number, values in enumerate(cells, first_line)
                    ]
                    sheets[metadata.name] = [row for row in rows if row.filled_count]
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(
            f"{path} cannot be read as a spreadsheet: {get_first_line(error)}."
        ) from error
    if not any(sheets.values()):
        raise InputError(f"{path} is empty.")
    return {name: rows for name, rows in sheets.items() if rows}


def _check_size(path: Path) -> None:
    """Reject a workbook that would exhaust the memory. A sheet is loaded as a dense rectangle."""
    size_error = InputError(f"{path} exceeds the limit of 1 GiB for a table, uncompressed.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise size_error
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_TABLE_BYTES:
            raise size_error
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                last_row, last_column = 0, b""
                for match in _CELL_WITH_VALUE.finditer(archive.read(name)):
                    last_row = max(last_row, int(match[2]))
                    last_column = max(last_column, match[1].rjust(3))
                letters = reversed(last_column.strip())
                width = sum((letter - 64) * 26**power for power, letter in enumerate(letters))
                if last_row * width > _MAX_CELL_COUNT:
                    raise InputError(
                        f"{path} extends to cell {last_column.strip().decode()}{last_row}, which "
                        f"exceeds the limit of {_MAX_CELL_COUNT:,} cells. Delete any stray cells."
                    )


def _format_value(value: object) -> str:
    """Return a cell as it is displayed. A spreadsheet stores integers as floats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return format_cell(getattr(value, "value", value))  # A `CellError` has a value, such as #N/A.
