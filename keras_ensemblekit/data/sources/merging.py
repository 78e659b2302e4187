"""Merge the indices of several sources, so that each class and id has one meaning."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from keras_ensemblekit.data.sources.names import find_spelling_variants
from keras_ensemblekit.data.sources.numeric import are_fractions
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.data.sources.source_index import LoadOptions, SourceIndex
from keras_ensemblekit.data.sources.tags import parse_tags
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.tasks import Regression


def merge_indices(indices: Sequence[SourceIndex], options: LoadOptions) -> SourceIndex:
    """Return one index with the records of all `indices`, in order."""
    first = indices[0]
    has_classes = options.task_name != Regression.name
    for index in indices:
        if index.has_labels != first.has_labels:
            unlabeled = first if index.has_labels else index
            raise InputError(
                f"{unlabeled.unlabeled_reason} The other data has labels, so load them separately."
            )
        record = index.records[0]
        if (options.fold_column and not record.fold) or (options.split_column and not record.split):
            keyword = "fold_column" if options.fold_column else "split_column"
            raise InputError(f"`{keyword}` needs a table, which {index.name} is not.")
        _reject_undecodable_labels(index)
        _align_label_columns(index, first)
        if options.class_names and has_classes:
            _replace_class_indices(index, options.class_names)
    if len(indices) == 1:
        return first
    if has_classes:
        _reject_spelling_variants(indices)
    records = [record for index in indices for record in index.records]
    if _have_conflicting_ids(indices):
        records = [_qualify_id(record, index) for index in indices for record in index.records]
    return replace(
        first,
        name=format_truncated_list([index.name for index in indices], 3),
        records=records,
        dataset_paths=[path for index in indices for path in index.dataset_paths],
        inferences=_concatenate_unique(index.inferences for index in indices),
        notices=_concatenate_unique(index.notices for index in indices),
        unused_columns=_concatenate_unique(index.unused_columns for index in indices),
        labels_are_directories=any(index.labels_are_directories for index in indices),
    )


def _concatenate_unique(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _list_classes(index: SourceIndex) -> set[str]:
    return {label for label in {record.label for record in index.records} if isinstance(label, str)}


def _reject_undecodable_labels(index: SourceIndex) -> None:
    """Reject a label from a file name that is not UTF-8, since no model file can store it."""
    for label in _list_classes(index):
        try:
            label.encode()
        except UnicodeEncodeError as error:
            name = label.encode(errors="surrogateescape").decode(errors="backslashreplace")
            raise InputError(
                f"The class name '{name}' in {index.name} is not UTF-8. Rename it."
            ) from error


def _align_label_columns(index: SourceIndex, first: SourceIndex) -> None:
    """Reorder the label columns of `index` as those of `first`."""
    columns, expected = index.label_columns, first.label_columns
    if columns == expected or max(len(columns), len(expected)) < 2:
        return
    if sorted(columns) != sorted(expected):
        raise InputError(
            f"{first.name} and {index.name} must have the same label columns, but have "
            f"{format_truncated_list(expected) or 'none'} and "
            f"{format_truncated_list(columns) or 'none'}."
        )
    order = [columns.index(name) for name in expected]
    index.records = [
        record._replace(label=tuple(record.label[column] for column in order))
        for record in index.records
        if record.label is not None
    ]


def _replace_class_indices(index: SourceIndex, class_names: Sequence[str]) -> None:
    """Replace integer labels by the names that they index."""
    cells = _list_classes(index)
    tags_by_cell = parse_tags(cells)
    tags = {tag for cell_tags in tags_by_cell.values() for tag in cell_tags}
    if cells <= set(class_names) or tags <= set(class_names):
        return
    name_by_tag = {str(class_index): name for class_index, name in enumerate(class_names)}
    if not tags <= set(name_by_tag):
        unknown = format_truncated_list(sorted(cells - set(class_names)))
        raise InputError(f"{index.name} has classes outside `class_names`: {unknown}.")
    labels = {cell: "|".join(name_by_tag[tag] for tag in tags_by_cell[cell]) for cell in cells}
    index.records = [record._replace(label=labels[str(record.label)]) for record in index.records]


def _reject_spelling_variants(indices: Sequence[SourceIndex]) -> None:
    """Reject `Cat` in one source and `cat` in another, unless one source has both classes."""
    classes = list(map(_list_classes, indices))
    all_classes = set().union(*classes)
    if are_fractions(all_classes):
        return
    for variants in find_spelling_variants(all_classes):
        if not any(set(variants) <= names for names in classes):
            uses = [
                f"{index.name} has {name!r}"
                for index, names in zip(indices, classes)
                for name in sorted(names.intersection(variants))
            ]
            raise InputError(
                f"One class has several spellings: {format_truncated_list(uses)}. Use one."
            )


def _have_conflicting_ids(indices: Sequence[SourceIndex]) -> bool:
    """Return whether one id denotes different images in different sources."""
    path_by_id: dict[str, Path] = {}
    for index in indices:
        if any(path_by_id.get(record.id, record.path) != record.path for record in index.records):
            return True
        path_by_id |= {record.id: record.path for record in index.records}
    return False


def _qualify_id(record: ImageRecord, index: SourceIndex) -> ImageRecord:
    """Return `record` with an id that no other source has."""
    unique_id = f"{index.name}/{record.id}" if record.location else record.path.as_posix()
    return record._replace(id=unique_id)
