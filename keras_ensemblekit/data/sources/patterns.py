"""Extract labels and groups from file names and paths with regular expressions."""

import re
from collections import Counter

from keras_ensemblekit.data.sources.groups import normalize_group
from keras_ensemblekit.data.sources.path_resolver import normalize_path
from keras_ensemblekit.data.sources.records import normalize_unicode
from keras_ensemblekit.data.sources.source_index import SourceIndex
from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list


def apply_label_pattern(index: SourceIndex, pattern: str) -> None:
    """Set the label of every record of `index` to the text that `pattern` captures."""
    labels = _capture_names(index, pattern, "label")
    index.records = [record._replace(label=label) for record, label in zip(index.records, labels)]
    counts = [f"{count} {label!r}" for label, count in Counter(labels).most_common()]
    index.inferences.append(f"labels in the names ({format_truncated_list(counts, 3)})")


def apply_group_pattern(index: SourceIndex, pattern: str) -> None:
    """Set the group of every record of `index` to the text that `pattern` captures."""
    groups = list(map(normalize_group, _capture_names(index, pattern, "group")))
    index.records = [record._replace(group=group) for record, group in zip(index.records, groups)]
    index.inferences.append(f"{len(set(groups))} groups in the names, such as {groups[0]!r}")


def _capture_names(index: SourceIndex, pattern: str, role: str) -> list[str]:
    """Search each file name for `pattern`, or each whole id if the pattern contains a slash."""
    keyword = f"{role}_pattern"
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"`{keyword}` is not a regular expression: {error}.") from error
    check_argument(expression.groups <= 1, keyword, "a pattern with one group (...)", pattern)
    captures, unmatched = [], []
    for record in index.records:
        uses_id = "/" in pattern or record.location
        name = normalize_path(record.id) if uses_id else record.path.name
        match = expression.search(normalize_unicode(name))
        if match and match[expression.groups]:
            captures.append(match[expression.groups])
        else:
            unmatched.append(name)
    if unmatched:
        advice = "" if "/" in pattern else " A pattern with a / is matched against the whole id."
        raise InputError(
            f"`{keyword}` finds no {role} in {format_truncated_list(unmatched)} of {index.name}."
            f"{advice}"
        )
    return captures
