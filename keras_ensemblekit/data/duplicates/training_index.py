"""`TrainingIndex`: recognize a model's training images, however they were saved since."""

import base64
from typing import Self

import numpy as np

from keras_ensemblekit.data.duplicates.dct import count_differing_signs, pack_signs
from keras_ensemblekit.data.duplicates.search import DuplicateGroups, find_duplicates

# Model files store these records as bytes, so the layout is fixed. A copy differs from `signs`, the
# signs of the DCT descriptor, in fewer than `tolerance` bits.
_RECORD_DTYPE = np.dtype(
    [("digest", "<u8"), ("picture", "<u8"), ("signs", "<u4", 8), ("tolerance", "u1")]
)


class TrainingIndex:
    """The images that a model was fitted to, at 49 bytes each. The model's file stores it."""

    def __init__(self, records: np.ndarray) -> None:
        records = records[np.lexsort([records["tolerance"], records["digest"]])]
        records = records[records["digest"] != 0]
        self._records = records[np.unique(records["digest"], return_index=True)[1]]

    @classmethod
    def from_fingerprints(
        cls, fingerprints: np.ndarray, duplicates: DuplicateGroups | None = None
    ) -> Self:
        """Index images. Pass their `duplicates`, where known, to avoid another search."""
        records = np.zeros(len(fingerprints), _RECORD_DTYPE)
        if len(fingerprints):
            records["digest"] = fingerprints["digest"]
            records["picture"] = fingerprints["picture"]
            records["signs"] = pack_signs(fingerprints["sketch"])[0]
            records["tolerance"] = (duplicates or find_duplicates(fingerprints)).sign_tolerances
        return cls(records)

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros(0, _RECORD_DTYPE))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(np.frombuffer(base64.b64decode(text), _RECORD_DTYPE))

    @classmethod
    def from_format_1(cls, text: str) -> Self:
        """Read the digests of a format 1 file, which recognize exact copies only."""
        digests = np.frombuffer(base64.b64decode(text), "<u8")
        records = np.zeros(len(digests), _RECORD_DTYPE)
        records["digest"] = digests
        return cls(records)

    def to_text(self) -> str:
        return base64.b64encode(self._records.tobytes()).decode()

    def __len__(self) -> int:
        return len(self._records)

    def __or__(self, other: "TrainingIndex") -> "TrainingIndex":
        return TrainingIndex(np.concatenate([self._records, other._records]))

    def contains(self, fingerprints: np.ndarray) -> np.ndarray:
        """Return a mask of the images that are indexed, as a file or a copy in any orientation."""
        is_indexed = np.zeros(len(fingerprints), bool)
        for name in ("digest", "picture"):
            digests = fingerprints[name]
            is_indexed |= np.isin(digests, self._records[name]) & (digests != 0)
        records = self._records[self._records["tolerance"] > 0]
        if len(records) == 0:
            return is_indexed
        views = pack_signs(fingerprints["sketch"])
        # A few changed signs leave some 32-bit word intact, and binary search finds that word.
        for word in range(views.shape[-1]):
            ordered = records[np.argsort(records["signs"][:, word], kind="stable")]
            positions = np.searchsorted(ordered["signs"][:, word], views[..., word])
            matches = ordered[positions.clip(max=len(records) - 1)]
            distances = count_differing_signs(matches["signs"], views)
            is_indexed |= (distances < matches["tolerance"]).any(axis=0)
        return is_indexed
