"""Find the column of a table that refers to the image files."""

import re
from collections.abc import Callable, Sequence

from keras_ensemblekit.data.sources.columns import find_assigned_columns
from keras_ensemblekit.data.sources.names import has_image_suffix, is_label_header
from keras_ensemblekit.data.sources.numeric import is_number
from keras_ensemblekit.data.sources.path_resolver import PathResolver, normalize_path
from keras_ensemblekit.data.sources.source_index import LoadOptions
from keras_ensemblekit.data.sources.tables import Table
from keras_ensemblekit.errors import InputError

SAMPLE_SIZE = 500  # The number of rows from which the id column is inferred.

_MIN_DISTINCT_FRACTION = 0.9
_MIN_PIXEL_COUNT = 64
_MIN_ENCODED_LENGTH = 200
_INDEX_HEADER = re.compile(r"|Unnamed: \d+")  # What pandas writes above its row index.
_ENCODED_PIXELS = re.compile(r"(data:image/\w+;base64,)?[\w+/=]+|[\d\s.,\[\]]+")


def find_id_columns(table: Table, resolver: PathResolver, options: LoadOptions) -> list[int]:
    """Return the column that refers to the images, followed by any that abbreviate it."""
    if options.id_column:
        return [table.find_column(options.id_column)]
    assigned = find_assigned_columns(table, options)
    samples = [sample_evenly(cells) for cells in table.columns]
    unassigned = [[""] if column in assigned else cells for column, cells in enumerate(samples)]
    candidates = find_image_columns(table.name, unassigned, resolver)
    candidates = _prefer(candidates, lambda column: not is_label_header(table.header[column]))
    candidates = _prefer(
        candidates, lambda column: not _INDEX_HEADER.fullmatch(table.header[column])
    )
    min_count = _MIN_DISTINCT_FRACTION * max(len(set(samples[column])) for column in candidates)
    candidates = [column for column in candidates if len(set(samples[column])) >= min_count]
    candidates = _prefer(candidates, lambda column: "://" not in samples[column][-1])
    longest = max(candidates, key=lambda column: len("".join(samples[column])))
    aliases = [
        column
        for column, cells in enumerate(samples)
        if all(map(_is_abbreviation, cells, samples[longest]))
    ]
    if not set(candidates) <= set(aliases):
        raise InputError(
            f"The images of {table.name} could be named by {table.format_columns(candidates)}. "
            f"Pass the {'header' if table.has_header else 'number'} of one as `id_column`."
        )
    return [longest, *aliases]


def find_image_columns(
    table_name: str, samples: Sequence[Sequence[str]], resolver: PathResolver
) -> list[int]:
    """Return the columns that could refer to images, given only a sample of each one's cells."""
    columns = list(samples)

    def is_mostly(column: int, predicate: Callable[[str], bool]) -> bool:
        return 2 * sum(map(predicate, columns[column])) >= len(columns[column])

    def could_be_ids(column: int) -> bool:
        """Next to file names, numbers and repeating values match an image only by accident."""
        if not file_columns or column in file_columns:
            return True
        are_distinct = len(set(columns[column])) >= _MIN_DISTINCT_FRACTION * len(columns[column])
        return are_distinct and not is_mostly(column, is_number)

    indices = range(len(columns))
    file_columns = [column for column in indices if is_mostly(column, has_image_suffix)]
    file_columns = _prefer(file_columns, lambda column: "://" not in columns[column][-1])
    if file_columns and "://" in columns[file_columns[0]][-1]:  # Perhaps only the images' origin.
        file_columns = [
            column for column in file_columns if is_mostly(column, resolver.names_image)
        ]
    for column in file_columns:  # Resolving the header would start a directory search.
        columns[column] = [cell if has_image_suffix(cell) else "" for cell in columns[column]]
    matching = [
        column
        for column in indices
        if could_be_ids(column) and any(map(resolver.names_image, columns[column]))
    ]
    if not matching and not file_columns:
        raise InputError(_explain_layout(table_name, columns, resolver))
    return _prefer(matching or file_columns, lambda column: is_mostly(column, resolver.names_image))


def sample_evenly[T](items: Sequence[T]) -> Sequence[T]:
    """Return at most `SAMPLE_SIZE` items, evenly spaced from the first to the last."""
    return items[:: len(items) // SAMPLE_SIZE + 1]


def _explain_layout(
    table_name: str, columns: Sequence[Sequence[str]], resolver: PathResolver
) -> str:
    """Return the error message for a table in which no column refers to image files."""
    last_row = [cells[-1] for cells in columns]
    long_cells = [cell for cell in last_row if len(cell) >= _MIN_ENCODED_LENGTH]
    has_pixel_columns = sum(map(is_number, last_row)) >= _MIN_PIXEL_COUNT
    if has_pixel_columns or any(map(_ENCODED_PIXELS.fullmatch, long_cells)):
        return (
            f"{table_name} contains pixels, not file names. Save each row as an image file in one "
            "directory per class. In Python, KFoldTrainer.fit also takes the pixels as an array."
        )
    for cells in columns:
        directories = set(filter(resolver.names_directory, cells))
        if 2 * len(directories) > len(cells):
            return (
                f"The rows of {table_name} name directories, such as {min(directories)!r}, not "
                "images. Write one row for each image file, with its directory's name in a column "
                "named group."
            )
    message = f"No column of {table_name} names an image in or below {resolver.root.absolute()}."
    if not resolver.has_explicit_root:
        message += " Pass the directory of the images as `images`."
    if all(map(is_number, " ".join(last_row).split())):
        message += (
            " If its numbers index another list of file names, join the two lists into one table."
        )
    return message


def _prefer(candidates: list[int], is_preferred: Callable[[int], bool]) -> list[int]:
    """Return the preferred candidates, or all of them if none is preferred."""
    return list(filter(is_preferred, candidates)) or candidates


def _is_abbreviation(short_reference: str, reference: str) -> bool:
    """Return whether the two are equal, except for leading directories or the suffix."""
    path = f"/{normalize_path(reference)}"
    stem = path.rpartition(".")[0] if has_image_suffix(path) else path
    ending = f"/{normalize_path(short_reference).lstrip('/')}"
    return path.endswith(ending) or stem.endswith(ending)
