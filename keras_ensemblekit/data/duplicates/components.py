"""Decide whether a connected component of matches holds copies of one image, or distinct frames.

A neighborhood cannot decide that once the component fills it: 40 copies of a photo are as close to
each other as 40 frames of a fixed camera. So every image is compared with a central one.
"""

from dataclasses import dataclass, field

import numpy as np

from keras_ensemblekit.data.duplicates.dct import NEIGHBOR_COUNT
from keras_ensemblekit.data.duplicates.graph import Edges, Level
from keras_ensemblekit.data.duplicates.verification import MAX_MATCH_DISTANCE, Comparison

_MAX_UNEQUAL_FRACTION = 0.25
_MAX_FALSE_DEFECT_FRACTION = 0.05
# The copies of one image are at most this fraction of a dataset. It is less if they have one size,
# as a camera's frames do.
_MAX_DATASET_FRACTION = 0.5
_MAX_ONE_SIZE_DATASET_FRACTION = 0.2
_FIRST_BATCH_SIZE = 32


@dataclass
class Component:
    """A connected component, and the comparisons of its `center` with the first of the `others`."""

    center: int
    others: np.ndarray
    dataset_fraction: float
    has_one_size: bool
    comparisons: list[Comparison] = field(default_factory=list)

    @property
    def members(self) -> np.ndarray:
        return np.append(self.others, self.center)

    @property
    def is_copy_set(self) -> bool:
        """Whether the comparisons so far show copies of one image."""
        unequal_count = sum(not comparison.is_same_image for comparison in self.comparisons)
        return (
            unequal_count <= _MAX_UNEQUAL_FRACTION * len(self.comparisons)
            and self.dataset_fraction <= _MAX_DATASET_FRACTION
            and not self._could_be_frames
        )

    @property
    def is_scene(self) -> bool:
        """Whether these are many frames of one scene or product, which all match each other."""
        distance = np.median([comparison.distance for comparison in self.comparisons])
        is_large = len(self.others) >= NEIGHBOR_COUNT
        return bool(is_large and distance <= MAX_MATCH_DISTANCE and self._could_be_frames)

    def get_next_batch(self) -> list[tuple[int, int]]:
        """Return the next pairs to compare. Batches double for as long as they show copies."""
        start = len(self.comparisons)
        if start > 0 and not self.is_copy_set:
            return []
        others = self.others[start : 2 * start + _FIRST_BATCH_SIZE]
        return [(self.center, other) for other in others]

    def to_edges(self) -> Edges:
        """Return an edge of distance 0 from the center to each other image of a set of copies."""
        are_confirmed = np.array([comparison.is_confirmed for comparison in self.comparisons])
        are_equal = np.array([comparison.is_same_image for comparison in self.comparisons])
        # In a smaller set, the DCT matcher has already found the probable duplicates.
        are_probable = are_equal & (len(self.others) >= NEIGHBOR_COUNT)
        return Edges(
            pairs=np.stack([np.full_like(self.others, self.center), self.others]),
            relative_distances=np.zeros(len(self.others)),
            levels=np.select([are_confirmed, are_probable], [Level.CONFIRMED, Level.PROBABLE]),
        )

    @property
    def _could_be_frames(self) -> bool:
        """Frames have one size. Only their number, or a rare defect, tells them from copies."""
        defects = [
            comparison
            for comparison in self.comparisons
            if comparison.distance <= MAX_MATCH_DISTANCE and not comparison.is_same_image
        ]
        return self.has_one_size and (
            self.dataset_fraction > _MAX_ONE_SIZE_DATASET_FRACTION
            or len(defects) > _MAX_FALSE_DEFECT_FRACTION * len(self.comparisons)
            # Resampling occasionally looks like a defect, but static images were not resampled.
            or any(defect.is_static for defect in defects)
        )
