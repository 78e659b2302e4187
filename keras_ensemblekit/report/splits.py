"""`ScoredSplit`: one set of scored samples in a report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.data.duplicates import list_duplicate_sets
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.decoding import decode_thumbnail
from keras_ensemblekit.data.sources.records import Correction, ImageRecord, normalize_unicode
from keras_ensemblekit.scoring.evaluation import Evaluation
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.utils.files import PathLike


class DuplicateSet(NamedTuple):
    """The samples that are confirmed duplicates of one image."""

    sample_indices: np.ndarray
    has_label_conflict: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredSplit:
    """Labeled predictions, with what the report needs to show their images.

    Attributes:
        title: A description of the samples.
        predictions: The predictions, with targets.
        images: An `ImageSet`, a path or `None` for each sample, or `None`.
        duplicate_ids: An integer for each sample, equal for confirmed duplicates, or `None`.
    """

    title: str
    predictions: Predictions
    images: ImageSet | Sequence[PathLike | None] | None = None
    duplicate_ids: np.ndarray | None = None

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.predictions)

    @cached_property
    def corrections(self) -> dict[str, Correction]:
        """The rows of the corrections file that was applied to the images, by sample id."""
        rows = self.images.corrections if isinstance(self.images, ImageSet) else []
        return {correction.id: correction for correction in rows}

    @cached_property
    def label_issue_indices(self) -> np.ndarray:
        """The unreviewed samples whose label the model contradicts, the most probable first."""
        issues = self.predictions.suspects()
        is_listed = [
            label != predicted_label and not self.is_reviewed(sample_id)
            for sample_id, label, predicted_label in zip(issues.ids, issues.labels, issues.likelier)
        ]
        return issues.rows[is_listed]

    @cached_property
    def duplicate_sets(self) -> list[DuplicateSet] | None:
        """The confirmed duplicates, those with conflicting labels first. `None` if unknown."""
        if self.duplicate_ids is None:
            return None
        y_true = self.predictions.y_true
        duplicate_sets = [
            DuplicateSet(indices, bool((y_true[indices] != y_true[indices[0]]).any()))
            for indices in list_duplicate_sets(self.duplicate_ids[: len(y_true)])
        ]
        return sorted(duplicate_sets, key=lambda duplicates: not duplicates.has_label_conflict)

    def is_reviewed(self, sample_id: str) -> bool:
        """Return whether the applied corrections have a row for `sample_id`."""
        return normalize_unicode(sample_id) in self.corrections

    def load_thumbnail(self, sample_index: int, max_side: int) -> np.ndarray | None:
        """Decode a sample as RGB with its aspect ratio. Return `None` if that is impossible."""
        with suppress(OSError, ValueError):  # The file has moved or changed since it was scored.
            if isinstance(self.images, ImageSet):
                record = self.images.records[sample_index]
                return decode_thumbnail(record, max_side)
            if self.images is not None and (path := self.images[sample_index]):
                return decode_thumbnail(ImageRecord(str(path), Path(path)), max_side)
        return None
