"""Read tables that list image files: table files, DataFrames, and paths with their labels."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_ensemblekit.data.sources import parquet
from keras_ensemblekit.data.sources.columns import annotate_records
from keras_ensemblekit.data.sources.excel import SPREADSHEET_SUFFIXES, read_sheets
from keras_ensemblekit.data.sources.headers import split_header
from keras_ensemblekit.data.sources.id_columns import find_id_columns, sample_evenly
from keras_ensemblekit.data.sources.label_columns import SampleColumns, find_sample_columns
from keras_ensemblekit.data.sources.names import has_image_suffix
from keras_ensemblekit.data.sources.path_resolver import PathResolver, normalize_path
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.data.sources.source_index import LoadOptions, SourceIndex
from keras_ensemblekit.data.sources.tables import TEXT_TABLE_SUFFIXES, Row, Table, read_rows
from keras_ensemblekit.data.sources.walking import format_ignored_files
from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list
from keras_ensemblekit.utils.files import PathLike

TABLE_SUFFIXES = (*TEXT_TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES, parquet.SUFFIX)

type DataFrame = Any  # pandas is not a dependency.


def read_table_file(path: Path, options: LoadOptions) -> SourceIndex:
    """List the images that a text, spreadsheet or Parquet file refers to."""
    resolver = PathResolver(path.parent, options.images)
    table = _load_table(path, resolver)
    needs_sample = options.reads_source_labels and len(table.columns) > 1
    sample = find_sample_columns(path) if needs_sample else None
    index = _index_table(table, resolver, options, sample)
    index.dataset_paths.insert(0, path)
    return index


def read_data_frame(frame: DataFrame, options: LoadOptions) -> SourceIndex:
    """List the images of a DataFrame, whose paths start from `images` or the current directory."""
    check_argument(len(frame), "sources", "a DataFrame with rows", frame)
    if any(name is not None for name in frame.index.names) or frame.index.dtype.kind == "O":
        frame = frame.reset_index(allow_duplicates=True)
    table = Table.from_columns("the DataFrame", _list_frame_columns(frame))
    return _index_table(table, PathResolver(Path(), options.images), options, sample=None)


def read_paths(paths: Sequence[PathLike], labels: Any, options: LoadOptions) -> SourceIndex:
    """List exact paths. `labels` has a class, a list of tags or a row of numbers for each."""
    start = options.images or Path()
    records = [ImageRecord(os.fspath(path), start / Path(path).expanduser()) for path in paths]
    index = SourceIndex("the paths", records, _list_image_directories(records, Path()))
    if labels is None:
        index.unlabeled_reason = "The paths have no labels. Pass `labels` or `label_pattern`."
        return index
    if len(labels) != len(records):
        raise InputError(f"There are {len(records)} paths, but {len(labels)} labels.")
    table = Table.from_columns("the labels", _list_label_columns(labels))
    label_options = replace(
        options,
        label_columns=tuple(table.header),
        group_column=None,
        fold_column=None,
        split_column=None,
    )
    annotate_records(index, table, (), label_options, merge_rows=False)
    index.inferences.clear()  # Everything was explicit.
    return index


def _load_table(path: Path, resolver: PathResolver) -> Table:
    suffix = path.suffix.lower()
    if suffix == parquet.SUFFIX:
        return parquet.read_table(path)
    if suffix in SPREADSHEET_SUFFIXES:
        rows, delimiter = _select_sheet(path, resolver), None
    else:
        rows, delimiter = read_rows(path, [resolver.is_image_path, resolver.names_image])
    header, data_rows = split_header(str(path), rows, resolver)
    if not data_rows:
        raise InputError(f"{path} has no rows below its header.")
    return Table.from_rows(str(path), header, data_rows, delimiter)


def _select_sheet(path: Path, resolver: PathResolver) -> list[Row]:
    """Return the rows of the only sheet that refers to images."""
    sheets = read_sheets(path)

    def lists_images(rows: list[Row]) -> bool:
        sample = sample_evenly(rows)
        return 2 * sum(any(map(resolver.names_image, row.cells)) for row in sample) >= len(sample)

    names = list(sheets)
    if len(names) > 1:
        names = [name for name in names if lists_images(sheets[name])] or names[:1]
    if len(names) > 1:
        raise InputError(
            f"Several sheets of {path} list images: {format_truncated_list(names)}. "
            "Save each as a file of its own."
        )
    return sheets[names[0]]


def _list_frame_columns(frame: DataFrame) -> list[tuple[object, Any]]:
    return [
        (header, np.where(values.isna(), None, values.to_numpy(object)))
        for header, values in frame.items()
    ]


def _list_label_columns(labels: Any) -> Sequence[tuple[object, Any]]:
    if hasattr(labels, "columns"):
        return _list_frame_columns(labels)
    values = np.array(labels, object)
    if values.ndim == 2 and not isinstance(next(iter(values.flat), ""), str):
        return list(enumerate(values.T))
    return [("label", values[:, 0] if values.shape[1:] == (1,) else values)]


def _index_table(
    table: Table, resolver: PathResolver, options: LoadOptions, sample: SampleColumns | None
) -> SourceIndex:
    id_columns = find_id_columns(table, resolver, options)
    ids = table.columns[id_columns[0]]
    paths = resolver.resolve_references(table.name, ids)
    _reject_ambiguous_references(table, ids, paths)
    resolved_rows = [row for row, candidates in enumerate(paths) if candidates]
    records = [ImageRecord(ids[row], paths[row][0]) for row in resolved_rows]
    directory = _get_common_directory(records) if records else resolver.root

    index = SourceIndex(
        table.name, records, _list_image_directories(records, resolver.table_directory)
    )
    index.inferences += [f"ids in {table.format_column(id_columns[0])}", f"files in {directory}"]
    if len(records) < len(ids):
        missing = [
            f"{ids[row]!r} ({table.format_row(row)})"
            for row, candidates in enumerate(paths)
            if not candidates
        ]
        message = (
            f"{table.name} names images that are not in or below {directory}: "
            f"{format_truncated_list(missing)}."
        )
        if not records:
            advice = "" if options.images else " Pass the directory of the images as `images`."
            raise InputError(message + advice)
        if not options.skip_unreadable:
            raise InputError(f"{message} Pass `skip_unreadable=True` to continue without them.")
        index.notices.append(f"{message} Continuing without them.")
        table = table.select_rows(resolved_rows)
    if not options.is_for_prediction:
        annotate_records(index, table, id_columns, options, sample)
        unlisted = {"images that the table does not list": _find_unlisted_images(records)}
        index.notices += format_ignored_files(directory, unlisted)
    return index


def _reject_ambiguous_references(
    table: Table, ids: Sequence[str], paths: Sequence[Sequence[Path]]
) -> None:
    """Reject a reference that matches several files, and different paths that match one file."""
    first_row_by_path: dict[Path, int] = {}
    for row, candidates in enumerate(paths):
        if len(candidates) > 1:
            raise InputError(
                f"{table.name}, {table.format_row(row)}: {ids[row]!r} could be "
                f"{format_truncated_list(candidates)}. Write the directory and the suffix in the "
                "table."
            )
        if candidates and "/" in (reference := normalize_path(ids[row])):
            first_row = first_row_by_path.setdefault(candidates[0], row)
            other = normalize_path(ids[first_row])
            if not (other.endswith(reference) or reference.endswith(other)):
                raise InputError(
                    f"{table.name}: {ids[first_row]!r} and {ids[row]!r} "
                    f"({table.format_rows([first_row, row])}) both match {candidates[0]}. Copy the "
                    "images with the directories that distinguish them."
                )


def _find_unlisted_images(records: Sequence[ImageRecord]) -> list[str]:
    """Return the names of the other images in the directories of `records`."""
    names_by_directory = defaultdict(set)
    for record in records:
        directory, name = os.path.split(record.path)
        names_by_directory[directory].add(name)
    return sorted(
        name
        for directory, listed_names in names_by_directory.items()
        for _, _, names in [next(os.walk(directory or "."), ("", [], []))]
        for name in names
        if name not in listed_names and has_image_suffix(name)
    )


def _list_image_directories(records: Sequence[ImageRecord], table_directory: Path) -> list[Path]:
    """Return the images' directories, except any that contains the user's working files too."""
    directories = {record.path.parent for record in records}
    table_directory = table_directory.resolve()
    return sorted(
        path for path in directories if not table_directory.is_relative_to(path.resolve())
    )


def _get_common_directory(records: Sequence[ImageRecord]) -> Path:
    directories = {record.path.parent for record in records}
    if len(directories) == 1:
        return directories.pop()
    return Path(os.path.commonpath([directory.resolve() for directory in directories]))
