"""Group near-duplicate images.

1. Images with equal files or pixels are merged.
2. Three matchers propose the edges of a graph: DCT descriptors (`dct.py`), textures (`texture.py`)
   and keypoints (`keypoints.py`). `ThumbnailMatcher` verifies them on aligned thumbnails.
3. A connected component whose images all equal one of them is a set of copies, at any size.
4. Any other large component holds similar but distinct images, such as the frames of a fixed
   camera. It loses its weakest edges until its groups are small.

The result depends only on the images and their order.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_ensemblekit.data.duplicates import dct
from keras_ensemblekit.data.duplicates.fingerprints import find_unique_images
from keras_ensemblekit.data.duplicates.graph import Edges, Level
from keras_ensemblekit.data.duplicates.thumbnail_matcher import ThumbnailMatcher
from keras_ensemblekit.data.lazy_array import LazyArray

_MAX_GROUP_SIZE = 30
_MAX_GROUP_FRACTION = 0.1
_RELATIVE_DISTANCE_STEPS = (1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)


@dataclass(frozen=True)
class DuplicateGroups:
    """The result of a duplicate search, with one entry for each sample.

    Attributes:
        near_duplicate_ids: Equal for samples that must share a fold. These err towards merging,
            because a similar image in the same fold does no harm.
        probable_ids: Equal for samples that are most likely versions of one image, perhaps with
            an edit such as a watermark. These are excluded from training if the other is scored.
        confirmed_ids: Equal only for samples whose pixels were verified to show the same image.
            Only these may be reported as duplicates, or as having conflicting labels.
        sign_tolerances: How closely `TrainingIndex` must match each sample to recognize it.
    """

    near_duplicate_ids: np.ndarray
    probable_ids: np.ndarray
    confirmed_ids: np.ndarray
    sign_tolerances: np.ndarray

    @classmethod
    def create_singletons(cls, sample_count: int) -> Self:
        """Return the result for samples without duplicates."""
        ids = np.arange(sample_count)
        return cls(ids, ids, ids, np.zeros(sample_count, "uint8"))

    def select_samples(self, indices: np.ndarray | slice) -> Self:
        """Return the entries at `indices`. The ids keep their values."""
        return type(self)(
            near_duplicate_ids=self.near_duplicate_ids[indices],
            probable_ids=self.probable_ids[indices],
            confirmed_ids=self.confirmed_ids[indices],
            sign_tolerances=self.sign_tolerances[indices],
        )


def find_duplicates(
    fingerprints: np.ndarray, thumbnails: LazyArray | None = None
) -> DuplicateGroups:
    """Group the images. Without `thumbnails`, only their DCT descriptors are matched."""
    unique_indices, inverse_indices = find_unique_images(fingerprints)
    unique = fingerprints[unique_indices]
    pairs = dct.find_neighbor_pairs(unique)
    # Without thumbnails there is nothing to verify a probable match against.
    levels = np.where(pairs.are_probable, Level.CONFIRMED, Level.SIMILAR)
    edges = Edges(pairs.indices, pairs.relative_distances, levels).select(pairs.are_similar)
    if thumbnails is not None:
        matcher = ThumbnailMatcher(unique["sketch"], thumbnails.select_samples(unique_indices))
        edges = matcher.extend_graph(edges)
    probable_ids = edges.group_images(len(unique), Level.PROBABLE)
    groups = DuplicateGroups(
        near_duplicate_ids=_split_large_components(len(unique), edges),
        probable_ids=probable_ids,
        confirmed_ids=edges.group_images(len(unique), Level.CONFIRMED),
        sign_tolerances=dct.compute_sign_tolerances(unique["sketch"], pairs, probable_ids),
    )
    return groups.select_samples(inverse_indices)


def match_duplicates(fingerprints: np.ndarray, other_fingerprints: np.ndarray) -> np.ndarray:
    """Return a mask of the `fingerprints` with a probable duplicate in `other_fingerprints`."""
    ids = find_duplicates(np.concatenate([fingerprints, other_fingerprints])).probable_ids
    return np.isin(ids[: len(fingerprints)], ids[len(fingerprints) :])


def _split_large_components(image_count: int, edges: Edges) -> np.ndarray:
    """Return the components that remain after the large ones have lost their weakest edges."""
    max_size = np.clip(_MAX_GROUP_FRACTION * image_count, dct.NEIGHBOR_COUNT, _MAX_GROUP_SIZE)
    for max_distance in _RELATIVE_DISTANCE_STEPS:
        ids = edges.group_images(image_count)
        is_small = np.bincount(ids)[ids[edges.pairs[0]]] <= max_size
        is_strong = (edges.levels >= Level.PROBABLE) | (edges.relative_distances <= max_distance)
        edges = edges.select(is_small | is_strong)
    return edges.group_images(image_count)
