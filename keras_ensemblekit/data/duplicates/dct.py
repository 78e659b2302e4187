"""Match DCT descriptors, which finds resized, recompressed, recolored and reoriented copies.

The distance of two images is the cosine distance of their descriptors in the best of the eight
orientations (flips and rotations by 90 degrees). No fixed distance separates duplicates from
similar images: two invoices are closer than a photo and its thumbnail. So a pair's distance is
also compared with the radius of its neighborhood.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_ensemblekit.data.duplicates.fingerprints import FREQUENCY_COUNT
from keras_ensemblekit.data.duplicates.neighbors import find_neighbors

# The distance to this neighbor is the neighborhood's radius. It exceeds the eight orientations.
NEIGHBOR_COUNT = 12

_MAX_PROBABLE_RELATIVE_DISTANCE = 1 / 8
_MAX_PROBABLE_THRESHOLD_RATIO = 1 / 2
# A neighbor is clearly distinct beyond this fraction of the radius, or beyond this distance.
_DISTINCT_RELATIVE_DISTANCE = 0.4
_DISTINCT_DISTANCE = 0.1
_QUANTIZATION_DISTANCE = 1e-4  # The distance that rounding a descriptor to int8 can hide.

_MAX_ALIGNED_DISTANCE = 0.3
_MIN_ALIGNED_FRACTION = 0.95
_PAIRS_PER_CHUNK = 2048

_MAX_SIGN_TOLERANCE = 14
_SIGN_TOLERANCE_FRACTION = 1 / 5

# The factors (vertical, horizontal) of each flip. A flip negates the odd frequencies on its axis.
FLIPS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
_FREQUENCIES = np.arange(FREQUENCY_COUNT)
_FLIP_SIGNS = np.array(
    [np.outer(vertical**_FREQUENCIES, horizontal**_FREQUENCIES) for vertical, horizontal in FLIPS],
    "int8",
).reshape(len(FLIPS), -1)


class NeighborPairs(NamedTuple):
    """Each image paired with its nearest neighbors.

    Attributes:
        indices: The two images of each pair, of shape (2, pairs).
        relative_distances: Their distance, divided by the smaller radius of their neighborhoods.
        threshold_ratios: Their distance, divided by the distance that their fingerprints allow.
        have_gap: Whether all neighbors of both images are either very close or clearly distinct.
            Similar images that vary gradually can be very close, but then others are nearly so.
    """

    indices: np.ndarray
    relative_distances: np.ndarray
    threshold_ratios: np.ndarray
    have_gap: np.ndarray

    @property
    def are_similar(self) -> np.ndarray:
        return self.threshold_ratios <= 1

    @property
    def are_probable(self) -> np.ndarray:
        return (
            self.have_gap
            & (self.relative_distances <= _MAX_PROBABLE_RELATIVE_DISTANCE)
            & (self.threshold_ratios <= _MAX_PROBABLE_THRESHOLD_RATIO)
        )


def find_neighbor_pairs(fingerprints: np.ndarray) -> NeighborPairs:
    """Pair each of the unique `fingerprints` with its nearest neighbors."""
    descriptors = fingerprints["sketch"]
    neighbors = find_neighbors(_remove_orientation(descriptors), NEIGHBOR_COUNT)
    exists = neighbors >= 0
    pairs = np.stack([np.nonzero(exists)[0], neighbors[exists]])
    distances = np.ones(neighbors.shape)  # With too few images, the radius is 1.
    distances[exists] = compute_distances(descriptors, pairs)[0] + _QUANTIZATION_DISTANCE
    radii = distances.max(axis=1, keepdims=True)
    is_distinct = distances >= np.minimum(_DISTINCT_RELATIVE_DISTANCE * radii, _DISTINCT_DISTANCE)
    has_gap = (is_distinct | (distances <= _MAX_PROBABLE_RELATIVE_DISTANCE * radii)).all(axis=1)
    thresholds = 1 - fingerprints["bar"][pairs].min(axis=0)
    return NeighborPairs(
        indices=pairs,
        relative_distances=distances[exists] / radii[pairs, 0].min(axis=0),
        threshold_ratios=distances[exists] / thresholds,
        have_gap=has_gap[pairs].all(axis=0),
    )


def compute_distances(descriptors: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's distance, and the orientation of its second image that gives it.

    An orientation is an index into the sequence of `iter_orientations`.
    """
    distances, orientations = np.empty(pairs.shape[1]), np.empty(pairs.shape[1], "int8")
    for start in range(0, pairs.shape[1], _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        first, second = both = descriptors[pairs[:, chunk]].astype("float32")
        views = (second, _transpose(second))
        products = np.hstack([(first * view) @ _FLIP_SIGNS.T for view in views])
        norms = np.sqrt(np.einsum("pij,pij->pi", both, both).astype("float64"))
        distances[chunk] = 1 - products.max(axis=1) / norms.prod(axis=0).clip(1)
        orientations[chunk] = products.argmax(axis=1)
    return distances, orientations


def iter_orientations(descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `descriptors` under each of `FLIPS`, and then their transposes under each."""
    for view in (descriptors, _transpose(descriptors)):
        for signs in _FLIP_SIGNS:
            yield view * signs


def are_aligned(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays of fingerprints describe the same images in the same order."""
    if not len(first) == len(second) > 0:
        return False
    descriptors = np.concatenate([first["sketch"], second["sketch"]])
    distances, _ = compute_distances(descriptors, np.arange(len(descriptors)).reshape(2, -1))
    are_equal = (distances < _MAX_ALIGNED_DISTANCE) | (first["digest"] == second["digest"])
    return bool(are_equal.mean() > _MIN_ALIGNED_FRACTION)


def pack_signs(descriptors: np.ndarray) -> np.ndarray:
    """Return the signs of `descriptors` as bits, of shape (orientations, images, 32-bit words)."""
    views = iter_orientations(descriptors)
    return np.array([np.packbits(view > 0, axis=1).view("<u4") for view in views])


def count_differing_signs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the Hamming distance of packed signs."""
    return np.bitwise_count(first ^ second).sum(axis=-1)


def compute_sign_tolerances(
    descriptors: np.ndarray, pairs: NeighborPairs, probable_ids: np.ndarray
) -> np.ndarray:
    """Return for each image the Hamming distance below which signs identify a copy of it.

    That is a fraction of the distance to its nearest neighbor that is not a probable duplicate.
    """
    # `pairs` cannot recognize a set of copies that fills the neighborhood.
    ids = probable_ids[pairs.indices]
    is_in_large_set = (ids[0] == ids[1]) & (np.bincount(probable_ids)[ids[0]] >= NEIGHBOR_COUNT)
    is_distinct = ~pairs.are_probable & ~is_in_large_set
    first, second = pairs.indices[:, is_distinct]
    views = pack_signs(descriptors)
    # Most signs of a very regular image are those of zeros, which carry no information.
    distances = np.bitwise_count(views[0]).sum(axis=-1)
    for view in views:
        np.minimum.at(distances, first, count_differing_signs(views[0, first], view[second]))
    distances[pairs.indices[0, is_distinct & pairs.are_similar & ~pairs.have_gap]] = 0
    return np.minimum(distances * _SIGN_TOLERANCE_FRACTION, _MAX_SIGN_TOLERANCE).astype("uint8")


def _transpose(descriptors: np.ndarray) -> np.ndarray:
    squares = descriptors.reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)
    return squares.swapaxes(1, 2).reshape(descriptors.shape)


def _remove_orientation(descriptors: np.ndarray) -> np.ndarray:
    """Add the magnitudes of each frequency and its transpose, which no orientation changes."""
    magnitudes = np.abs(descriptors).view("uint8")
    sums = magnitudes + _transpose(magnitudes)
    return sums.take(np.flatnonzero(np.tri(FREQUENCY_COUNT)), axis=1)
