"""Read TFRecord and Parquet shards as one table whose columns are the records' features."""

from collections.abc import Sequence
from pathlib import Path

from keras_ensemblekit.data.sources import parquet
from keras_ensemblekit.data.sources.columns import annotate_records, find_assigned_columns
from keras_ensemblekit.data.sources.features import decode_text
from keras_ensemblekit.data.sources.names import (
    has_image_suffix,
    has_tfrecord_suffix,
    infer_split,
    is_label_header,
    split_words,
)
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.data.sources.source_index import LoadOptions, SourceIndex
from keras_ensemblekit.data.sources.tables import Table
from keras_ensemblekit.data.sources.walking import FileTree, format_ignored_files
from keras_ensemblekit.errors import InputError, format_truncated_list

_ID_WORDS = {"id", "name", "filename", "path"}
_IMAGE_WORDS = {"image", "img", "file", "filename"}


def is_shard(path: Path) -> bool:
    """Return whether `path` is a file that contains encoded images."""
    if not path.is_file():
        return False
    return has_tfrecord_suffix(path) or (
        parquet.is_parquet_path(path) and parquet.has_encoded_images(path)
    )


def find_shards(directory: Path, files: Sequence[str]) -> list[str]:
    """Return the shards among the `files` of `directory`, if it is a directory of shards."""
    text = "\n".join(files).lower()
    if ".tfrec" not in text and parquet.SUFFIX not in text:
        return []
    if shards := list(filter(has_tfrecord_suffix, files)):
        return shards
    # A Parquet file among many images is their metadata, which needs no optional library.
    candidates = list(filter(parquet.is_parquet_path, files))
    if len(candidates) < sum(map(has_image_suffix, files)):
        return []
    return [file for file in candidates if is_shard(directory / file)]


def read_shard_directory(
    directory: Path, shards: Sequence[str], tree: FileTree, options: LoadOptions
) -> SourceIndex:
    """List the images of `shards`, which are paths relative to `directory`."""
    paths = [directory / shard for shard in shards]
    _check_single_split(directory, paths)
    index = read_shards(str(directory), paths, options)
    index.dataset_paths = [directory]
    other_files = sorted(set(tree.files).difference(shards)) + tree.special + tree.hidden
    index.notices += format_ignored_files(directory, {"files that are not shards": other_files})
    return index


def read_shards(name: str, paths: Sequence[Path], options: LoadOptions) -> SourceIndex:
    """List the images of shards in one pass. Only the other features are kept in memory."""
    records: list[ImageRecord] = []
    rows = []
    spool = None
    for path in paths:
        if parquet.is_parquet_path(path):
            spool = spool or parquet.ImageSpool()
            shard_records = parquet.read_records(path, spool)
        else:
            from keras_ensemblekit.data.sources import tfrecords  # protobuf is slow to import.

            shard_records = tfrecords.read_records(path)
        for location, features in shard_records:
            default_id = f"{path.name}:{location.record_index}"
            records.append(ImageRecord(default_id, path, location=location))
            rows.append({key: decode_text(value) for key, value in features.items()})
    if not records:
        raise InputError(f"{name} contains no images.")
    keys = sorted({key for row in rows for key in row})
    columns = [(key, [row.get(key) for row in rows]) for key in keys]
    table = Table.from_columns(name, columns, lambda row: str(records[row]))

    index = SourceIndex(name, records, list(paths))
    id_columns = _find_id_columns(table, options)
    for column in id_columns:
        index.records = [
            record._replace(id=cell or record.id)
            for record, cell in zip(records, table.columns[column])
        ]
        index.inferences.append(f"ids in {table.format_column(column)}")
    if not options.is_for_prediction:
        annotate_records(index, table, id_columns, options, merge_rows=False)
    return index


def _check_single_split(directory: Path, paths: Sequence[Path]) -> None:
    """Reject a directory whose shards are several datasets, or several splits of one."""
    if len(parents := sorted({path.parent for path in paths})) > 1:
        raise InputError(
            f"{directory} has shards in several directories: {format_truncated_list(parents)}. "
            "Pass one of them."
        )
    path_by_split = {infer_split(path.name): path for path in paths if infer_split(path.name)}
    if len(path_by_split) > 1:
        path = path_by_split.get("train") or path_by_split["validation"]
        word = next(word for word in split_words(path.name) if infer_split(word))
        prefix = path.name[: path.name.lower().index(word) + len(word)]
        raise InputError(
            f"{directory} contains the shards of several splits "
            f"({format_truncated_list(list(path_by_split))}). "
            f"Use {path.with_name(prefix)}*{path.suffix}, or another split."
        )


def _find_id_columns(table: Table, options: LoadOptions) -> list[int]:
    """Return the feature that names the images, or none."""
    if options.id_column:
        return [table.find_column(options.id_column)]
    if "id" in table.header:
        return [table.header.index("id")]
    assigned = find_assigned_columns(table, options)
    words = [split_words(header) for header in table.header]
    candidates = [
        column
        for column, cells in enumerate(table.columns)
        if not _ID_WORDS.isdisjoint(words[column][-1:])
        and not is_label_header(table.header[column])
        and column not in assigned
        and len(set(cells)) == len(cells)
    ]
    preferred = [column for column in candidates if words[column][0] in _IMAGE_WORDS]
    return (preferred or candidates)[:1]
