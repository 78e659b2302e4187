"""Apply the label corrections that the report exports, without modifying the dataset."""

from pathlib import Path

from keras_ensemblekit.data.sources.labels import LabelEncoder, ParsedLabel
from keras_ensemblekit.data.sources.records import Correction, normalize_unicode
from keras_ensemblekit.data.sources.source_index import SourceIndex
from keras_ensemblekit.data.sources.tables import read_text_table
from keras_ensemblekit.data.sources.tags import parse_tags
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.tasks import Multilabel, Regression, Task


def read_corrections(path: Path) -> list[Correction]:
    """Read a table with the columns id, label and corrected_label. An id's last row applies."""
    header, rows = read_text_table(path)
    names = [name.lower() for name in header]
    if not set(Correction._fields) <= set(names):
        raise InputError(
            f"`corrections` must have the columns {', '.join(Correction._fields)}. "
            f"Received: {format_truncated_list(header)} in {path}"
        )
    columns = [names.index(name) for name in Correction._fields]
    corrections = [Correction(*(row[column] for column in columns)) for row in rows]
    return list({correction.id: correction for correction in corrections}.values())


def apply_corrections(index: SourceIndex, encoder: LabelEncoder, path: Path) -> None:
    """Replace the labels of the records of `index` by its corrections, which came from `path`.

    A correction is skipped if its image is gone, or was relabeled in the dataset since the review.
    """
    task = encoder.task
    labels = [record.label for record in index.records if record.label is not None]
    current_labels = task.decode(encoder.encode(labels, task))
    pending = {correction.id: correction for correction in index.corrections}
    matched_ids, outdated_ids = set(), []
    changed_count = 0
    for position, (record, current_label) in enumerate(zip(index.records, current_labels)):
        if not (correction := pending.get(normalize_unicode(record.id))):
            continue
        matched_ids.add(correction.id)
        if correction.corrected_label in (correction.label, current_label):
            continue
        corrected_label = _parse_corrected_label(correction.corrected_label, task, path)
        if _parse_label(current_label, task) == _parse_label(correction.label, task):
            index.records[position] = record._replace(label=corrected_label)
            changed_count += 1
        else:
            outdated_ids.append(record.id)

    unknown_ids = [name for name in pending if name not in matched_ids]
    if unknown_ids and not matched_ids:
        raise InputError(
            f"No id of {path} ({format_truncated_list(unknown_ids, 3)}) is in {index.name}, whose "
            f"ids are like {index.records[0].id!r}."
        )
    index.notices.append(
        f"Applied {path}: {changed_count} labels corrected, of {len(matched_ids)} reviewed."
    )
    for ids, reason in [(unknown_ids, "are not in the data"), (outdated_ids, "were relabeled")]:
        if ids:
            index.notices.append(
                f"Skipped the corrections of {len(ids)} images that {reason}: "
                f"{format_truncated_list(ids)}."
            )


def _parse_label(text: str, task: Task) -> ParsedLabel:
    """Return the parts of a label that `task.decode` wrote."""
    if isinstance(task, Multilabel) and text not in task.class_names:
        return ParsedLabel(sorted(parse_tags([text], task.class_names)[text]))
    return ParsedLabel(text.split() if isinstance(task, Regression) else [text])


def _parse_corrected_label(text: str, task: Task, path: Path) -> ParsedLabel:
    """Return the parts of a label, after checking that it is valid for `task`."""
    label = _parse_label(text, task)
    try:
        task.encode([label if isinstance(task, Multilabel | Regression) else text])
    except InputError as error:
        raise InputError(
            f"The corrected label {text!r} in {path} does not fit the task, {task.description}."
        ) from error
    return label
