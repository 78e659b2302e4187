"""Subsampling that bounds the cost of a search over predictions."""

import numpy as np

_MAX_VALUE_COUNT = 2_000_000


def subsample_indices(sample_indices: np.ndarray, output_count: int) -> np.ndarray:
    """Return `sample_indices`, or a seeded random subset if their values would be too many."""
    max_sample_count = max(_MAX_VALUE_COUNT // output_count, 1)
    if len(sample_indices) <= max_sample_count:
        return sample_indices
    return np.sort(np.random.default_rng(0).permutation(sample_indices)[:max_sample_count])
