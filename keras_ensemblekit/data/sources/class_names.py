"""Read the names of a model's outputs from a text file."""

import re
from pathlib import Path

from keras_ensemblekit.data.sources.records import normalize_unicode
from keras_ensemblekit.data.sources.tables import read_text
from keras_ensemblekit.errors import InputError

_MAX_BYTES = 2**24
_INDEXED_NAME = re.compile(r"(\d+)[\s:,;]+(.+)")


def read_class_names(path: Path) -> list[str]:
    """Return the class name on each line of `path`.

    Blank lines are skipped. Leading indices that count from 0, as in the `labels.txt` of Teachable
    Machine, are removed.

    Example:
        >>> _ = Path("labels.txt").write_text("0 cat\\n1 sea lion\\n")
        >>> read_class_names(Path("labels.txt"))
        ['cat', 'sea lion']
    """
    lines = read_text(path, _MAX_BYTES).splitlines()
    names = [normalize_unicode(line.strip()) for line in lines if line.strip()]
    if not names:
        raise InputError(f"{path} is empty. Expected one class name on each line.")
    matches = [match for match in map(_INDEXED_NAME.fullmatch, names) if match]
    if [int(match[1]) for match in matches] == list(range(len(names))):
        return [match[2] for match in matches]
    return names
