import numpy as np
import pytest

from keras_ensemblekit.data.stratification import assign_splits, interleave_strata, sample_by_hash


@pytest.mark.parametrize("seed", range(5))
def test_splits_are_stratified_and_keep_groups_whole(seed):
    rng = np.random.default_rng(seed)
    fractions = [1] * rng.integers(2, 6)
    labels = rng.choice(4, 300, p=[0.6, 0.3, 0.09, 0.01])
    folds = assign_splits(labels, None, fractions, seed)
    counts = [np.bincount(labels[folds == fold], minlength=4) for fold in range(len(fractions))]
    assert np.ptp(counts, axis=0).max() <= 1

    groups = rng.integers(100, size=300)
    folds = assign_splits(labels, groups, fractions, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert np.ptp(np.bincount(folds)) < 15
    np.testing.assert_array_equal(folds, assign_splits(labels, groups, fractions, seed))


@pytest.mark.parametrize("seed", range(5))
def test_a_hash_sample_is_stratified_and_stable(seed):
    rng = np.random.default_rng(seed)
    labels, keys = rng.choice(3, 500, p=[0.6, 0.3, 0.1]), np.arange(500)
    is_test = sample_by_hash(labels, keys, keys, 0.2, seed)
    np.testing.assert_allclose(np.bincount(labels[is_test]), 0.2 * np.bincount(labels), atol=1)
    assert (is_test != sample_by_hash(labels, keys, keys, 0.2, seed + 1)).sum() > 100

    order = rng.permutation(500)
    shuffled = sample_by_hash(labels[order], keys, keys[order], 0.2, seed)
    np.testing.assert_array_equal(shuffled, is_test[order])
    for index in range(20):
        relabeled = np.where(keys == index, (labels + 1) % 3, labels)
        assert (sample_by_hash(relabeled, keys, keys, 0.2, seed) != is_test).sum() <= 3
        kept = np.delete(keys, index)
        assert (sample_by_hash(labels[kept], kept, kept, 0.2, seed) != is_test[kept]).sum() <= 1
    larger = sample_by_hash(labels, keys, keys, 0.4, seed)
    assert larger[is_test].all()


def test_a_hash_sample_is_unbiased_over_small_classes_and_leaves_each_in_training():
    labels = np.append(np.arange(3000) // 3, 1000 + np.arange(100))
    keys = np.arange(len(labels))
    is_test = sample_by_hash(labels, keys, keys, 0.2, 0)
    assert is_test[:3000].mean() == pytest.approx(0.2, abs=0.02)
    assert set(labels[~is_test]) == set(labels)


def test_interleaving_puts_each_stratum_in_any_prefix():
    strata = np.repeat([0, 1, 2], [50, 5, 2])
    indices = interleave_strata(strata)
    assert sorted(indices) == list(range(57))
    assert np.bincount(strata[indices[:6]]).tolist() == [2, 2, 2]
