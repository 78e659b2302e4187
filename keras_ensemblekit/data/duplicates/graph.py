"""The graph of matching images, and groups, which are given as one id for each sample."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import scipy  # Its submodules load on first use, which `predict` never reaches.


class Level(IntEnum):
    """The strength of a match. `DuplicateGroups` describes what each one is used for."""

    SIMILAR = 0
    PROBABLE = 1
    CONFIRMED = 2


class Edges(NamedTuple):
    """Pairs of matching images.

    Attributes:
        pairs: The two images of each edge, of shape (2, edges).
        relative_distances: Their distance, divided by the radius of their neighborhood.
        levels: The `Level` of their match.
    """

    pairs: np.ndarray
    relative_distances: np.ndarray
    levels: np.ndarray

    def select(self, mask: np.ndarray) -> "Edges":
        return Edges(*(column[..., mask] for column in self))

    def concatenate(self, *others: "Edges") -> "Edges":
        return Edges(*map(np.hstack, zip(self, *others)))

    def group_images(self, image_count: int, min_level: Level = Level.SIMILAR) -> np.ndarray:
        """Return each image's connected component, under the edges of at least `min_level`."""
        return _find_components(image_count, self.pairs[:, self.levels >= min_level])


def _find_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return each node's connected component. `edges` has the shape (2, edge count)."""
    graph = scipy.sparse.coo_array(
        (np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count,) * 2
    )
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the ids of the finest grouping that splits no group of `first` or `second`."""
    edges = []
    for groups in (first, second):
        unique = np.unique_all(groups)
        edges.append([np.arange(len(groups)), unique.indices[unique.inverse_indices]])
    return _find_components(len(first), np.hstack(edges))


def list_duplicate_sets(group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the sample indices of each group that has more than one sample."""
    indices = np.flatnonzero(np.bincount(group_ids)[group_ids] > 1)
    if len(indices) == 0:
        return []
    indices = indices[np.argsort(group_ids[indices], kind="stable")]
    return np.split(indices, np.flatnonzero(np.diff(group_ids[indices])) + 1)
