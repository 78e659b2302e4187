"""Interpret the names of files, directories and columns."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePath

from keras_ensemblekit.data.images.formats import IMAGE_SUFFIXES

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "submission"], "test"),
}
# Words may be concatenated: "TrainingSet", "trainlabels".
_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_GENERIC_ENDING = re.compile(r"(set|data|dataset|images|imgs|labels)$")
_LABEL_HEADERS = {
    *("label", "labels", "class", "class_name", "target", "category", "breed", "species")
}


def has_image_suffix(name: str | PurePath) -> bool:
    return str(name).lower().endswith(IMAGE_SUFFIXES)


def has_tfrecord_suffix(name: str | PurePath) -> bool:
    """Return whether a file is named like `a.tfrec` or `a.tfrecord-00000-of-00004`."""
    return ".tfrec" in str(name).rpartition("/")[2].lower()


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def is_label_header(header: str) -> bool:
    """Return whether a column's name denotes labels. Shards use paths: "image/class/label"."""
    return header.lower().rpartition("/")[2] in _LABEL_HEADERS


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, without digits and punctuation."""
    return [word.lower() for word in _WORD.findall(name)]


def infer_split(name: str) -> str | None:
    """Return "train", "validation" or "test" if `name` mentions exactly one of them."""
    splits = {_get_split(word) for word in split_words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def remove_split_words(name: str) -> tuple[str, ...]:
    """Return the other words of `name`, which are equal for "seg_train" and "seg_test"."""
    words = (_GENERIC_ENDING.sub("", word) for word in split_words(name) if not _get_split(word))
    return tuple(filter(None, words))


def find_spelling_variants(names: Collection[str]) -> list[list[str]]:
    """Return the sets of names that differ only in case, spaces, a final dot, or zero padding."""
    variants_by_key = defaultdict(list)
    for name in sorted(names):
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".\0")
        integer = re.fullmatch(r"\+?0*(\d+)([.,]0+)?", key)
        variants_by_key[integer[1] if integer else key or name].append(name)
    return [variants for variants in variants_by_key.values() if len(variants) > 1]


def _get_split(word: str) -> str | None:
    return _SPLIT_BY_WORD.get(_GENERIC_ENDING.sub("", word))
