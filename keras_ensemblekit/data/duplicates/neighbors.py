"""Approximate nearest neighbors by cosine similarity, in O(n log n) time.

A k-means tree partitions the vectors into small leaves, within which all pairs are compared.
Several trees recover the neighbors that one partition separates. Each node is clustered on its own
vectors, so the search resolves a dense region as well as a sparse one.

Vectors are rounded to integers whose products are exact in float32, so the result is the same on
every machine.
"""

from collections.abc import Iterator

import numpy as np

from keras_ensemblekit.utils.threads import run_in_threads

_NORM = 2000
_MAX_EXACT_SEARCH_SIZE = 4096
_MAX_LEAF_SIZE = 512
_MEAN_LEAF_SIZE = 160
_MAX_BRANCH_COUNT = 256
_SAMPLES_PER_CENTROID = 8
_TREE_COUNT = 4
_VECTORS_PER_CHUNK = 8192
_QUERIES_PER_CHUNK = 512
_NO_NEIGHBOR = np.iinfo("int64").max


def find_neighbors(
    vectors: np.ndarray, neighbor_count: int, group_ids: np.ndarray | None = None
) -> np.ndarray:
    """Return the indices of each vector's nearest neighbors, nearest first, padded with -1.

    Args:
        vectors: An integer array of shape (vectors, dimensions), which may be memory-mapped.
            A zero vector has no neighbors, and is not one.
        neighbor_count: The number of neighbors for each vector.
        group_ids: Vectors of one group are not neighbors. Default: a group for each vector.
    """
    vector_count = len(vectors)
    indices = np.flatnonzero(vectors.any(axis=1))
    groups = np.arange(vector_count) if group_ids is None else group_ids
    # A key is `squared distance * vector_count + index`, so sorting leaves no tie.
    keys = np.full((vector_count, neighbor_count), _NO_NEIGHBOR)

    def search_leaves(leaves: list[np.ndarray]) -> None:
        run_in_threads(
            lambda index: _search_leaf(vectors, groups, leaves[index], keys), len(leaves)
        )

    if len(indices) <= _MAX_EXACT_SEARCH_SIZE:
        search_leaves([indices])
    else:
        rng = np.random.RandomState(0)
        for _ in range(_TREE_COUNT):
            search_leaves(list(_iter_leaves(vectors, indices, rng)))
    is_missing = keys == _NO_NEIGHBOR
    keys %= max(vector_count, 1)
    keys[is_missing] = -1
    return keys


def _normalize(vectors: np.ndarray) -> np.ndarray:
    points = vectors.astype("float32")
    norms = np.sqrt(np.einsum("ij,ij->i", points, points, dtype="float64")).clip(1)
    points *= (_NORM / norms).astype("float32")[:, None]
    return np.rint(points, out=points)


def _iter_leaves(
    vectors: np.ndarray, indices: np.ndarray, rng: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Partition `indices` by recursive k-means."""
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    branch_count = min(len(indices) // _MEAN_LEAF_SIZE, _MAX_BRANCH_COUNT)
    samples = _normalize(vectors[rng.choice(indices, branch_count * _SAMPLES_PER_CENTROID)])
    centroids = samples[:branch_count].copy()
    np.add.at(centroids, (samples @ centroids.T).argmax(axis=1), samples)
    centroids = _normalize(centroids)
    chunks = np.array_split(indices, len(indices) // _VECTORS_PER_CHUNK + 1)
    branches = np.concatenate(
        [(vectors[chunk].astype("float32") @ centroids.T).argmax(axis=1) for chunk in chunks]
    )
    sizes = np.bincount(branches)
    if sizes.max() > 0.9 * len(indices):  # Mostly equal vectors, which no centroids separate.
        children = np.array_split(rng.permutation(indices), branch_count)
    else:
        children = np.split(indices[np.argsort(branches, kind="stable")], sizes.cumsum()[:-1])
    for child in children:
        yield from _iter_leaves(vectors, child, rng)


def _search_leaf(
    vectors: np.ndarray, group_ids: np.ndarray, indices: np.ndarray, keys: np.ndarray
) -> None:
    """Compare all vectors at `indices`, and merge their nearest neighbors into `keys`."""
    points, groups = _normalize(vectors[indices]), group_ids[indices]
    half_norms = np.einsum("ij,ij->i", points, points) / 2
    neighbor_count = keys.shape[1]
    for start in range(0, len(indices), _QUERIES_PER_CHUNK):
        queries = slice(start, start + _QUERIES_PER_CHUNK)
        scores = points[queries] @ points.T
        scores -= half_norms
        scores[groups[queries, None] == groups] = -np.inf
        rows = np.arange(len(scores))
        new_keys = np.full((len(scores), neighbor_count), _NO_NEIGHBOR)
        for rank in range(neighbor_count):
            columns = scores.argmax(axis=1)
            distances = 2 * (half_norms[queries] - scores[rows, columns])
            scores[rows, columns] = -np.inf
            exists = np.isfinite(distances)
            new_keys[exists, rank] = (
                distances[exists].astype("int64") * len(keys) + indices[columns[exists]]
            )
        merged = np.sort(np.hstack([keys[indices[queries]], new_keys]), axis=1)
        merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = _NO_NEIGHBOR
        keys[indices[queries]] = np.sort(merged, axis=1)[:, :neighbor_count]
