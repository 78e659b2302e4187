"""`ImageRecord`: one listed image and its annotations."""

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from keras_ensemblekit.tasks import Label

MAX_FILE_BYTES = 2**31 - 1


class RecordLocation(NamedTuple):
    """The position of an image that is stored inside a shard.

    Attributes:
        record_index: The index of the record in the shard.
        offset: The offset of the image's bytes.
        length: The number of bytes.
        read_range: Returns the bytes at (offset, length), if they are not in the shard file itself.
    """

    record_index: int
    offset: int
    length: int
    read_range: Callable[[int, int], bytes] | None = None


class ImageRecord(NamedTuple):
    """An image, and its annotations as the source spells them.

    Attributes:
        id: The identifier that `predict` writes.
        path: The image file, or the shard that contains the image.
        label: One cell or directory name, or the cells of several label columns.
        group: The subject that the image shows. A group never spans training and validation.
        fold: The cell of the fold column.
        location: The position within the shard, if `path` is one.
        split: `"train"`, `"validation"` or `"test"`, from the split column.
    """

    id: str
    path: Path
    label: Label | None = None
    group: str | None = None
    fold: str | None = None
    location: RecordLocation | None = None
    split: str | None = None

    def open_file(self) -> BinaryIO:
        """Open `path` for reading. A FIFO does not block, and reads as empty."""
        # Unbuffered, because every system call hands the interpreter lock to another thread.
        return open(self.path, "rb", buffering=0, opener=_open_without_blocking)

    def read_bytes(self) -> bytes:
        """Return the encoded image."""
        location = self.location
        if location and location.read_range:
            return location.read_range(location.offset, location.length)
        with self.open_file() as file:
            length = location.length if location else os.fstat(file.fileno()).st_size
            if length > MAX_FILE_BYTES:
                raise ValueError("the file exceeds the limit of 2 GiB")
            if location:
                file.seek(location.offset)
            data = b""
            while len(data) < length and (chunk := file.read(length - len(data))):
                data += chunk
            return data

    def __str__(self) -> str:
        if self.location:
            return f"{self.path}, record {self.location.record_index}"
        return str(self.path)


class Correction(NamedTuple):
    """A reviewed label. If `corrected_label` equals `label`, the review confirmed it."""

    id: str
    label: str
    corrected_label: str


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form. macOS file names decompose accents, and keyboards do not."""
    return unicodedata.normalize("NFC", name)


def _open_without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
