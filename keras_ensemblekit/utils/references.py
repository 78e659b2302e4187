"""References of the form `file.py:name`, which name an object in the user's code."""

import re
from pathlib import Path

from keras_ensemblekit.errors import InputError

_REFERENCE = re.compile(r"(?P<path>.*\.py)(?::(?P<name>.*))?")


def is_file_reference(text: object) -> bool:
    """Return whether `text` is intended as a reference, even if it lacks the `:name` part."""
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


def parse_reference(reference: str) -> tuple[str, str]:
    """Return the file's path and the object's name, after checking that the file exists."""
    match = _REFERENCE.fullmatch(reference)
    if not (match and match["name"]):
        raise InputError(f"Expected a reference of the form file.py:name. Received: {reference}")
    if not Path(match["path"]).expanduser().is_file():
        raise InputError(f"{match['path']} does not exist.")
    return match["path"], match["name"]
