"""Assign the columns of a table their roles, and annotate the image records with them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from keras_ensemblekit.data.sources import cell_checks, groups, label_columns, split_columns
from keras_ensemblekit.data.sources.label_columns import SampleColumns
from keras_ensemblekit.data.sources.numeric import NumberFormat
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.data.sources.source_index import LoadOptions, SourceIndex
from keras_ensemblekit.data.sources.tables import Table
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.tasks import Label, Multilabel


def find_assigned_columns(table: Table, options: LoadOptions) -> set[int]:
    """Return the columns to which the user assigned a role other than the ids."""
    names = [
        *options.label_columns,
        options.group_column,
        options.fold_column,
        options.split_column,
    ]
    return {table.find_column(name) for name in names if name}


def annotate_records(
    index: SourceIndex,
    table: Table,
    id_columns: Collection[int],
    options: LoadOptions,
    sample: SampleColumns | None = None,
    merge_rows: bool = True,
) -> None:
    """Give each record of `index` the label, group, fold and split in its row of `table`.

    Args:
        index: Has one record for each row. It is modified.
        table: The annotations.
        id_columns: The columns that refer to the images.
        options: The user's options.
        sample: The sample submission next to the table.
        merge_rows: Whether rows with the same path, such as one for each box, are one image.
    """
    assigned = find_assigned_columns(table, options).union(id_columns)
    unused = [
        column
        for column, cells in enumerate(table.columns)
        if column not in assigned and any(cells)
    ]
    split_columns.reject_split_columns(
        table, unused, may_be_label=options.reads_source_labels and not options.label_columns
    )
    rows_by_image = _list_rows_by_image(index.records) if merge_rows else None
    has_repeated_images = rows_by_image is not None and len(rows_by_image) < len(index.records)

    selected = list(dict.fromkeys(map(table.find_column, options.label_columns)))
    if options.reads_source_labels and not selected:
        selected = label_columns.infer_label_columns(table, unused, options, sample)
    unused = [column for column in unused if column not in selected]
    labels = None
    if selected:
        labels = label_columns.read_labels(table, selected, options)
        index.label_columns = tuple(map(table.get_column_name, selected))
        index.may_be_continuous = label_columns.may_be_continuous(sample, labels)
        index.number_format = NumberFormat(options.decimal_mark, table.delimiter)
        index.inferences.append(f"labels in {table.format_columns(selected)}")
    else:
        index.unlabeled_reason = _explain_missing_labels(table, unused)

    group_column = table.find_column(options.group_column) if options.group_column else None
    # Without labels, the error about them comes first: a label column may look like an identifier.
    if options.infers_groups and (labels or options.label_pattern):
        image_table, image_labels = table, labels
        if rows_by_image and has_repeated_images:
            first_rows = [rows[0] for rows in rows_by_image]
            image_table = table.select_rows(first_rows)
            image_labels = labels and [labels[row] for row in first_rows]
        group_column = groups.infer_group_column(image_table, unused, image_labels)
    unused = [column for column in unused if column != group_column]

    _set_annotations(index, table, labels, group_column, options)
    if rows_by_image and has_repeated_images:
        _merge_rows(index, table, rows_by_image, options)
    if labels or options.label_pattern:
        empty = [column for column, cells in enumerate(table.columns) if not any(cells)]
        empty = [column for column in empty if table.header[column] and column not in assigned]
        _report_unused_columns(index, table, sorted(unused + empty), options)


def _set_annotations(
    index: SourceIndex,
    table: Table,
    labels: Sequence[Label] | None,
    group_column: int | None,
    options: LoadOptions,
) -> None:
    group_names: Sequence[str | None]
    folds: Sequence[str | None]
    splits: Sequence[str | None]
    group_names = folds = splits = absent = [None] * len(index.records)
    if group_column is not None:
        group_names = groups.read_groups(table, group_column, options.infers_groups)
        index.inferences.append(
            f"{len(set(group_names))} groups in {table.format_column(group_column)}"
        )
    if options.fold_column:
        column = table.find_column(options.fold_column)
        cell_checks.reject_empty_cells(table, column)
        cell_checks.reject_spelling_variants(table, column)
        folds = table.columns[column]
        index.inferences.append(f"{len(set(folds))} folds in {table.format_column(column)}")
    if options.split_column:
        splits = split_columns.read_splits(table, table.find_column(options.split_column))
    index.records = [
        ImageRecord(record.id, record.path, label, group, fold, record.location, split=split)
        for record, label, group, fold, split in zip(
            index.records, labels or absent, group_names, folds, splits
        )
    ]


def _explain_missing_labels(table: Table, unused: list[int]) -> str:
    if empty := label_columns.find_empty_label_columns(table):
        return f"{table.name} has no labels: {table.format_columns(empty)} is empty."
    counters = [column for column in unused if label_columns.is_counter_column(table, column)]
    if len(unused) > len(counters):
        return (
            f"The labels of {table.name} could be in {table.format_columns(unused, 20)}. "
            f"Pass the {'header' if table.has_header else 'number'} of one as `label_column`."
        )
    if counters:
        return (
            f"{table.name} has no labels: {table.format_columns(counters)} is a row index. If "
            "another list has the labels under that index, join the two lists into one table."
        )
    return f"{table.name} has no labels: no column is left to contain them."


def _report_unused_columns(
    index: SourceIndex, table: Table, unused: list[int], options: LoadOptions
) -> None:
    index.unused_columns = list(map(table.get_column_name, unused))
    if unused:
        index.notices.append(f"Unused columns of {table.name}: {table.format_columns(unused, 50)}.")
    for column in unused:
        is_varying = len(set(table.columns[column])) > 1
        if (
            not options.fold_column
            and is_varying
            and label_columns.is_fold_header(table.header[column])
        ):
            index.notices.append(
                f"To train on the folds in {table.format_column(column)}, "
                f'pass `fold_column="{table.header[column]}"`.'
            )


def _list_rows_by_image(records: Sequence[ImageRecord]) -> list[list[int]]:
    rows_by_path: dict[Path, list[int]] = {}
    for row, record in enumerate(records):
        rows_by_path.setdefault(record.path, []).append(row)
    return list(rows_by_path.values())


def _merge_rows(
    index: SourceIndex, table: Table, rows_by_image: list[list[int]], options: LoadOptions
) -> None:
    """Keep one record for each image. In a multilabel task, each of its rows contributes a tag."""
    can_merge_tags = len(index.label_columns) == 1 and options.task_name in (None, Multilabel.name)
    merged_records = []
    for rows in rows_by_image:
        records = [index.records[row] for row in rows]
        record = records[0]
        labels = dict.fromkeys(str(other.label) for other in records)
        if len(labels) > 1 and can_merge_tags and options.task_name:
            record = record._replace(label="|".join(labels))
        elif len(labels) > 1:
            advice = ', or pass `task="multilabel"` if each row is a tag' if can_merge_tags else ""
            raise InputError(
                f"{table.name} gives {record.id!r} different labels, on "
                f"{table.format_rows(rows)}. Keep one row{advice}."
            )
        if len({(other.group, other.fold, other.split) for other in records}) > 1:
            raise InputError(
                f"{table.name} gives {record.id!r} different groups, folds or splits, on "
                f"{table.format_rows(rows)}. Keep one row."
            )
        merged_records.append(record)
    index.inferences.append(f"{len(index.records)} rows merged by image")
    index.records = merged_records
