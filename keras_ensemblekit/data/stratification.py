"""Stratified splits that keep groups whole, on plain arrays.

scikit-learn's `StratifiedGroupKFold` takes minutes when nearly every sample is its own group,
rejects rare classes, and assigns differently from one release to the next.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from keras_ensemblekit.errors import InputError


def assign_splits(
    strata: np.ndarray, group_ids: np.ndarray | None, fractions: Sequence[float], seed: int
) -> np.ndarray:
    """Return each sample's index into `fractions`, which are the splits' relative sizes.

    Groups are assigned in order of decreasing size, each to the split that most lacks its strata.
    """
    groups = _list_groups(np.arange(len(strata)) if group_ids is None else group_ids)
    if len(groups) < len(fractions):
        raise InputError(
            f"Cannot make {len(fractions)} splits from {len(groups)} independent samples or "
            "groups. Duplicates of one image count as one. Use fewer folds or more data."
        )
    groups = [groups[index] for index in np.random.RandomState(seed).permutation(len(groups))]
    sample_strata = strata.tolist()
    split_counts: list[Counter[int]] = [Counter() for _ in fractions]
    split_sizes = [0] * len(fractions)
    split_indices = np.empty(len(strata), "int64")
    for members in sorted(groups, key=len, reverse=True):
        added = Counter(sample_strata[index] for index in members)
        # The first term is the increase in the split's sum of squared stratum counts.
        costs = [
            (
                sum(count * (counts[stratum] + count / 2) for stratum, count in added.items())
                / fraction,
                size / fraction,
            )
            for counts, size, fraction in zip(split_counts, split_sizes, fractions)
        ]
        split = costs.index(min(costs))
        split_counts[split].update(added)
        split_sizes[split] += len(members)
        split_indices[members] = split
    return split_indices


def sample_by_hash(
    strata: np.ndarray, group_ids: np.ndarray, keys: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Return a mask of whole groups that hold about `fraction` of each stratum.

    Each stratum's groups are ordered by a hash of `seed` and their smallest key, and the first
    ones are selected. A change to other samples leaves that order intact, so it can only move the
    groups next to the cutoff. The last group of a stratum is never selected.

    Args:
        strata: Each sample's stratum. A group belongs to its most frequent one.
        group_ids: Each sample's group.
        keys: An integer for each sample, which identifies it in any dataset.
        fraction: The fraction to select.
        seed: Selects the hash function.
    """
    sample_strata, sample_keys = strata.tolist(), keys.tolist()
    groups_by_stratum: dict[int, list[tuple[bytes, list[int]]]] = {}
    for members in _list_groups(group_ids):
        key = min(sample_keys[index] for index in members)
        [(stratum, _)] = Counter(sorted(sample_strata[index] for index in members)).most_common(1)
        groups_by_stratum.setdefault(stratum, []).append((_hash_values(seed, key), members))

    mask = np.zeros(len(strata), bool)
    for stratum, groups in groups_by_stratum.items():
        remaining_count = fraction * sum(len(members) for _, members in groups)
        # Stochastic rounding of the cutoff keeps the total unbiased over many small strata.
        rounding = (_hash_values(seed, "stratum", stratum)[0] + 0.5) / 256
        for _, members in sorted(groups)[:-1]:
            if remaining_count <= rounding * len(members):
                break
            mask[members] = True
            remaining_count -= len(members)
    return mask


def interleave_strata(strata: np.ndarray) -> np.ndarray:
    """Return all sample indices, shuffled so that any prefix holds the strata about equally."""
    shuffled = np.random.default_rng(0).permutation(len(strata))
    indices = shuffled[np.argsort(strata[shuffled], kind="stable")]
    ranks = np.arange(len(strata)) - np.searchsorted(strata[indices], strata[indices])
    return indices[np.argsort(ranks, kind="stable")]


def _hash_values(*values: object) -> bytes:
    return hashlib.sha256(" ".join(map(str, values)).encode()).digest()


def _list_groups(group_ids: np.ndarray) -> list[list[int]]:
    """Return the sample indices of each group, in order of first appearance."""
    groups: dict[object, list[int]] = {}
    for index, group_id in enumerate(group_ids.tolist()):
        groups.setdefault(group_id, []).append(index)
    return list(groups.values())
