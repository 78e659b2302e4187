import numpy as np
from sklearn.neighbors import NearestNeighbors

from keras_ensemblekit.data.duplicates.neighbors import find_neighbors


def test_a_small_search_equals_an_exact_one(rng):
    vectors = rng.integers(1, 200, (700, 40)).astype("int16")
    expected = NearestNeighbors(metric="cosine").fit(vectors).kneighbors(n_neighbors=3)[1]
    assert np.mean(find_neighbors(vectors, 3) == expected) > 0.95  # Rounding swaps near ties.


def test_a_large_search_finds_close_pairs(rng):
    vectors = rng.integers(-100, 100, (3000, 40)).astype("int8")
    vectors = np.concatenate([vectors, vectors + rng.integers(-5, 6, vectors.shape, "int8")])
    neighbors = find_neighbors(vectors, 3)
    assert np.mean(neighbors[3000:, 0] == np.arange(3000)) > 0.99
    assert all(len({index, *others}) == 4 for index, others in enumerate(neighbors.tolist()))


def test_equal_vectors_are_partitioned():
    assert (find_neighbors(np.ones((5000, 4), "int8"), 1) >= 0).all()


def test_zero_vectors_and_one_group_are_not_neighbors():
    vectors = np.array([[9, 1], [9, 2], [0, 0], [1, 9]], "int8")
    neighbors = find_neighbors(vectors, 2, group_ids=np.array([0, 0, 1, 2]))
    assert neighbors.tolist() == [[3, -1], [3, -1], [-1, -1], [1, 0]]
