"""Infer groups: the patient, lesion or video that several images have in common."""

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto

from keras_ensemblekit.data.sources import cell_checks
from keras_ensemblekit.data.sources.names import has_digit, split_words
from keras_ensemblekit.data.sources.numeric import is_binary_column, is_number
from keras_ensemblekit.data.sources.records import ImageRecord
from keras_ensemblekit.data.sources.source_index import SourceIndex
from keras_ensemblekit.data.sources.tables import Table
from keras_ensemblekit.errors import InputError, format_truncated_list

# From the coarsest to the finest. A fixed order selects the same column in every table.
_SUBJECT_NOUNS = (
    *("group", "patient", "pid", "mrn", "participant", "subject", "person", "individual"),
    *("animal", "donor", "case", "specimen", "lesion", "slide", "study", "exam", "session"),
    *("visit", "video", "scene", "series"),
)
_UNAMBIGUOUS_NOUNS = ("group", "patient", "pid", "mrn", "participant")
_ID_WORD = "id|uid|uuid|guid|identifier"
# Matched against a header's concatenated words. "Patient Age" is an attribute, and does not match.
_SUBJECT_HEADER = re.compile(
    rf"({'|'.join(_SUBJECT_NOUNS)})(?:instance)?({_ID_WORD}|number|num|nr|no|code|key|name)?"
)
_SUBJECT_DIRECTORY = re.compile(
    rf"({'|'.join(_SUBJECT_NOUNS[1:])}|sub)[\W_]?(id)?[\W_]?[a-z]?\d[\w-]*", re.IGNORECASE
)
_CODE = re.compile(r"[A-Za-z]+[-_ ]?\d+")  # Such as P12 or HAM_0000118.
_PADDED_INTEGER = re.compile(r"\+?0*(\d+)(\.0*)?")
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-f]+\.\w+")  # photo_jpg.rf.HASH.jpg
_MIN_SUBJECT_COUNT = 5  # Fewer values are more likely a category, and cannot fill five folds.
_NO_GROUPS_ADVICE = "or `no_groups=True` if the images are independent"


class _Evidence(Enum):
    """How certain it is that a column identifies subjects."""

    NONE = auto()
    POSSIBLE = auto()
    CERTAIN = auto()


def infer_group_column(
    table: Table, candidates: Sequence[int], labels: Sequence[Hashable] | None
) -> int | None:
    """Return the column that identifies subjects, if any. Raise an error if that is ambiguous."""
    for column in candidates:
        if table.header[column].lower() == "group":
            return column
    evidence = {column: _assess_column(table, column) for column in candidates}
    identifiers = [
        column
        for column in candidates
        if evidence[column] is not _Evidence.NONE
        and not (labels and _is_determined_by_labels(table.columns[column], labels))
    ]
    certain = [column for column in identifiers if evidence[column] is _Evidence.CERTAIN]
    if certain:
        chosen = min(certain, key=lambda column: _get_noun_rank(table.header[column]))
        groups = table.columns[chosen]
        if all(_determines(table.columns[column], groups) for column in certain):
            return chosen
    if repeating := [
        column for column in certain or identifiers if _repeats(table.columns[column])
    ]:
        raise InputError(
            f"The values of {table.format_columns(repeating)} in {table.name} repeat, and may "
            "identify a subject. Scores are inflated if a subject's images span training and "
            f'validation. Pass `group_column="{table.get_column_name(repeating[0])}"`, '
            f"{_NO_GROUPS_ADVICE}."
        )
    return None


def is_identifier_column(table: Table, column: int, is_only_column: bool) -> bool:
    """Return whether a column identifies subjects so clearly that it cannot be the labels.

    A column such as "animal" may be either. So may "person_id", if there is no other column.
    """
    match = _match_subject_header(table.header[column])
    if match is None:
        return False
    noun, id_word = match.groups()
    if noun == "group" and not id_word:
        return not _is_categorical(set(table.columns[column]))
    return noun in _UNAMBIGUOUS_NOUNS or (id_word is not None and not is_only_column)


def is_subject_directory(name: str) -> bool:
    """Return whether a directory is named like "patient0012" or "sub-03"."""
    return _SUBJECT_DIRECTORY.fullmatch(name) is not None


def read_groups(table: Table, column: int, is_inferred: bool) -> list[str]:
    """Return the group of each row."""
    advice = "Give each such row a group of its own."
    if is_inferred:
        advice = f"It identifies the subjects. Fill those cells, {_NO_GROUPS_ADVICE}."
    cell_checks.reject_empty_cells(table, column, advice)
    columns = list(table.columns)
    columns[column] = list(map(normalize_group, columns[column]))
    cell_checks.reject_spelling_variants(replace(table, columns=columns), column)
    return columns[column]


def normalize_group(name: str) -> str:
    """Return `3` for `3.0` and `003`, which is how other tools rewrite the same identifier."""
    match = _PADDED_INTEGER.fullmatch(name)
    return match[1] if match else name


def infer_groups_from_paths(index: SourceIndex) -> None:
    """Group the records of `index` by their subject directories, or by their file names."""
    if index.records[0].group is not None:
        return
    parents = [record.id.replace("\\", "/").rpartition("/")[0] for record in index.records]
    names_by_parent = {parent: parent.split("/") for parent in set(parents)}
    # A directory that contains the whole dataset, such as "study2024", is not a subject.
    common_names = set.intersection(*map(set, names_by_parent.values()))
    subject_by_parent = {
        parent: next(
            (name for name in names if name not in common_names and is_subject_directory(name)),
            None,
        )
        for parent, names in names_by_parent.items()
    }
    subjects = [subject_by_parent[parent] for parent in parents]
    labels = [record.label for record in index.records]
    subject_count = len(set(subject_by_parent.values()) - {None})
    if subject_count and not (index.has_labels and _is_determined_by_labels(subjects, labels)):
        index.records = [
            record._replace(group=subject) for record, subject in zip(index.records, subjects)
        ]
        example = next(filter(None, subjects))
        index.inferences.append(f"{subject_count} groups in directories such as {example!r}")
        return
    if index.labels_are_directories:
        _reject_numbered_subdirectories(index, set(parents))
    if any(".rf." in record.id for record in index.records):
        index.records = list(map(_group_by_original, index.records))


def _reject_numbered_subdirectories(index: SourceIndex, parents: Collection[str]) -> None:
    """Reject class directories that are divided into many numbered ones, which may be subjects."""
    subdirectories = {"/".join(parent.split("/")[:2]) for parent in parents if "/" in parent}
    numbered = sorted(path for path in subdirectories if has_digit(path.partition("/")[2]))
    if len(numbered) >= _MIN_SUBJECT_COUNT and len(parents) < len(index.records):
        raise InputError(
            f"The classes of {index.name} have subdirectories "
            f"({format_truncated_list(numbered, 3)}), which may each hold one subject. Scores are "
            "inflated if a subject's images span training and validation. Pass `group_pattern` "
            f"with '^[^/]+/([^/]+)' to group by them, {_NO_GROUPS_ADVICE}."
        )


def _group_by_original(record: ImageRecord) -> ImageRecord:
    """Group the augmented versions that Roboflow exports for one photo."""
    match = _ROBOFLOW_NAME.fullmatch(record.path.name)
    return record._replace(group=f"{record.label}/{match[1]}") if match else record


def _assess_column(table: Table, column: int) -> _Evidence:
    words = split_words(table.header[column])
    values = set(table.columns[column]) - {""}
    if match := _match_subject_header(table.header[column]):
        noun, id_word = match.groups()
        if id_word or noun in _UNAMBIGUOUS_NOUNS or not _is_categorical(values):
            return _Evidence.CERTAIN
        # A column such as "person" or "lesion" may also tell whether there is one.
        return _Evidence.NONE if is_binary_column(list(values)) else _Evidence.POSSIBLE
    has_id_header = bool(words) and re.fullmatch(_ID_WORD, words[-1]) is not None
    has_id_values = has_id_header or all(map(_CODE.fullmatch, values))
    is_possible = has_id_values and len(values) >= _MIN_SUBJECT_COUNT
    return _Evidence.POSSIBLE if is_possible else _Evidence.NONE


def _match_subject_header(header: str) -> re.Match[str] | None:
    return _SUBJECT_HEADER.fullmatch("".join(split_words(header)))


def _get_noun_rank(header: str) -> int:
    name = "".join(split_words(header))
    return next(rank for rank, noun in enumerate(_SUBJECT_NOUNS) if name.startswith(noun))


def _is_categorical(values: Collection[str]) -> bool:
    """Return whether distinct `values` look like categories, such as control and treated."""
    are_words = all(len(value) > 2 and not has_digit(value) for value in values)
    return len(values) < _MIN_SUBJECT_COUNT or are_words


def _repeats(cells: Sequence[str]) -> bool:
    filled_cells = list(filter(None, cells))
    return len(set(filled_cells)) < len(filled_cells)


def _determines(keys: Sequence[Hashable], values: Sequence[Hashable]) -> bool:
    """Return whether rows with the same non-empty key have the same value."""
    pairs = {(key, value) for key, value in zip(keys, values) if key}
    return len(pairs) == len({key for key, _ in pairs})


def _is_determined_by_labels(cells: Sequence[Hashable], labels: Sequence[Hashable]) -> bool:
    """Return whether `cells` restate the classes, as a class id or a supercategory does.

    A quantity that is measured once for each subject determines the subject too, so numeric labels
    that are not class indices do not count.
    """
    distinct_labels = set(labels)
    numbers = [float(str(label)) for label in distinct_labels if is_number(str(label))]
    are_indices = all(number.is_integer() and 0 <= number <= len(numbers) for number in numbers)
    are_classes = are_indices and all(isinstance(label, str) for label in distinct_labels)
    return are_classes and len(distinct_labels) < len(labels) and _determines(labels, cells)
