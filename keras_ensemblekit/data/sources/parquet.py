"""Stream the rows of a Parquet file, which contains either encoded images or file names."""

import json
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keras_ensemblekit.data.sources.features import Features, pop_image
from keras_ensemblekit.data.sources.records import RecordLocation
from keras_ensemblekit.data.sources.tables import MAX_TABLE_BYTES, Table
from keras_ensemblekit.errors import InputError, get_first_line

SUFFIX = ".parquet"

_BATCH_SIZE = 64
_BUFFER_BYTES = 2**20


class ImageSpool:
    """An unnamed temporary file of encoded images.

    Parquet pages are compressed, so reading one image means decompressing hundreds. Decoding reads
    images in any order and on several threads, so they are copied here in one sequential pass.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # Closed with the last record.
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append_image(self, record_index: int, image: bytes) -> RecordLocation:
        with self._lock:
            offset = self._file.seek(0, 2)
            self._file.write(image)
        return RecordLocation(record_index, offset, len(image), self.read_range)

    def read_range(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


def is_parquet_path(path: str | Path) -> bool:
    return str(path).lower().endswith(SUFFIX)


def has_encoded_images(path: Path) -> bool:
    """Return whether the first row of `path` has a binary value."""
    with _open_file(path) as file:
        first_row = next(_iterate_rows(file), {})
    return any(isinstance(value, bytes) for value in first_row.values())


def read_records(path: Path, spool: ImageSpool) -> Iterator[tuple[RecordLocation, Features]]:
    """Yield the location of each row's image within `spool`, and the row's other values."""
    with _open_file(path) as file:
        for index, features in enumerate(_iterate_rows(file)):
            image = pop_image(features, f"{path}, record {index}")
            yield spool.append_image(index, image), features


def read_table(path: Path) -> Table:
    """Return a Parquet file without encoded images as a table."""
    with _open_file(path) as file:
        row_groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(row_group.total_byte_size for row_group in row_groups) > MAX_TABLE_BYTES:
            raise InputError(f"{path} exceeds the limit of 1 GiB for a table, uncompressed.")
        rows = list(_iterate_rows(file))
    if not rows:
        raise InputError(f"{path} is empty.")
    columns = [(name, [row.get(name) for row in rows]) for name in rows[0]]
    return Table.from_columns(str(path), columns)


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"Reading {path} requires pyarrow: pip install 'keras-ensemblekit[formats]'"
        ) from error
    try:
        # Without a buffer, or with pre-buffering, a whole row group is read into memory.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {get_first_line(error)}") from error


def _iterate_rows(file: Any) -> Iterator[Features]:
    """Yield each row, with the conventions of Hugging Face datasets resolved.

    There, an image is a struct of `bytes` and `path`, and a class is an index into names that the
    schema's metadata lists. The index -1 denotes an unlabeled row.
    """
    names_by_column = _read_class_names(file.schema_arrow.metadata or {})
    for batch in file.iter_batches(_BATCH_SIZE, use_threads=False):
        for row in batch.to_pylist():
            for column, value in list(row.items()):
                if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
                    row[column] = value["bytes"]
                    row[f"{column}_path"] = value["path"]
                elif names := names_by_column.get(column):
                    is_list = isinstance(value, list)
                    row[column] = list(map(names.get, value)) if is_list else names.get(value)
            yield row


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Return the class name of each index, for each column of classes or of lists of classes."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(feature.get("feature", feature).get("names", ())))
            for column, feature in features.items()
            if isinstance(feature, dict) and isinstance(feature.get("feature", feature), dict)
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
