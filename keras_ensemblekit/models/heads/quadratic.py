"""Quadratic features, which make the probe non-linear without storing any training sample.

The embeddings are projected onto their principal axes and normalized to unit vectors `u`. The
features are `u` and its pairwise products, whose inner product is the kernel `(u·u' + c)² - c²`.
"""

import numpy as np

from keras_ensemblekit.models.heads.problem import ProbeProblem

COMPONENT_COUNT = 64
# The length of `u` followed by its flattened outer product, as the Keras head computes them.
EXPANDED_LENGTH = COMPONENT_COUNT + COMPONENT_COUNT**2
_KERNEL_OFFSET = 0.25
_EPSILON = 1e-7

# The outer product is symmetric, so the fit uses only its upper triangle.
_ROWS, _COLUMNS = np.triu_indices(COMPONENT_COUNT)
_EXPANDED_INDICES = np.append(np.arange(COMPONENT_COUNT), COMPONENT_COUNT * (1 + _ROWS) + _COLUMNS)
_FEATURE_SCALES = np.sqrt(
    np.append(np.full(COMPONENT_COUNT, 2 * _KERNEL_OFFSET), np.where(_ROWS == _COLUMNS, 1, 2))
).astype("float32")


class QuadraticFeatures:
    """The centered quadratic features of a problem's samples, computed as they are read.

    Attributes:
        projection: The kernel from standardized features to `u` before its normalization.
    """

    def __init__(self, problem: ProbeProblem, principal_axes: np.ndarray) -> None:
        components = problem.project_features(principal_axes)
        # Half whitening: otherwise the first few components would dominate every product.
        scales = np.sqrt(components.std(axis=0) + _EPSILON)
        padding = [(0, 0), (0, COMPONENT_COUNT - len(scales))]
        self.projection = np.pad(principal_axes / scales, padding)
        components = np.pad(components / scales, padding)
        norms = np.linalg.norm(components, axis=1, keepdims=True)
        self._unit_vectors = components / np.maximum(norms, _EPSILON)
        weighted_sums = [
            problem.weights[chunk] @ self._compute_products(chunk)
            for chunk in problem.iter_chunks()
        ]
        self._mean = np.sum(weighted_sums, axis=0) / len(components)

    def get_features(self, indices: slice | np.ndarray) -> np.ndarray:
        """Return the centered features of the samples at `indices`."""
        return self._compute_products(indices) - self._mean

    def expand_kernel(self, kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert a kernel on these features to a kernel and a bias on the expanded features."""
        expanded_kernel = np.zeros((EXPANDED_LENGTH, kernel.shape[1]), kernel.dtype)
        expanded_kernel[_EXPANDED_INDICES] = _FEATURE_SCALES[:, None] * kernel
        return expanded_kernel, -self._mean @ kernel

    def _compute_products(self, indices: slice | np.ndarray) -> np.ndarray:
        vectors = self._unit_vectors[indices]
        return np.hstack([vectors, vectors[:, _ROWS] * vectors[:, _COLUMNS]]) * _FEATURE_SCALES
