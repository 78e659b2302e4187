"""Ridge regression that gives validation scores at any penalty from one eigendecomposition.

Features and targets must be centered, and multiplied by the square root of the sample weights.
"""

import numpy as np
import scipy.linalg

# An eigenvalue below this fraction of the largest one is rounding error.
_MIN_RELATIVE_EIGENVALUE = 1e-6


class LeaveOneOutRidge:
    """Scores each sample with a fit that excludes its group, in closed form.

    With the hat matrix `H`, a group's validation residuals are `(I - H_gg)⁻¹` times its training
    residuals. All samples must fit in memory.
    """

    def __init__(
        self, x: np.ndarray, targets: np.ndarray, sqrt_weights: np.ndarray, group_ids: np.ndarray
    ) -> None:
        self.x = x
        self.targets = targets
        self.sqrt_weights = sqrt_weights[:, None]
        if len(x) <= x.shape[1]:
            self.eigenvalues, self.basis = _compute_eigenpairs(x @ x.T)
        else:
            self.eigenvalues, principal_axes = _compute_eigenpairs(x.T @ x)
            self.basis = x @ (principal_axes / np.sqrt(self.eigenvalues))
        self.projected_targets = self.basis.T @ targets
        self.group_batches = _batch_groups_by_size(group_ids)

    def compute_validation_scores(self, penalty: float) -> np.ndarray:
        """Return the scores of all samples, without the intercept.

        Excluding a sample shifts the intercept away from its target, which would leak the target.
        """
        shrinkage = self.eigenvalues / (self.eigenvalues + penalty)
        fitted = self.basis @ (shrinkage[:, None] * self.projected_targets)
        intercept_basis = self.sqrt_weights / np.linalg.norm(self.sqrt_weights)
        scores = np.empty_like(fitted)
        for indices in self.group_batches:
            basis = self.basis[indices]
            targets = self.targets[indices]
            identity = np.eye(indices.shape[1], dtype="float32")
            # `I - H_gg` for the intercept alone, and for the intercept with the features.
            intercept_system = identity - intercept_basis[indices] @ intercept_basis[indices].mT
            full_system = intercept_system - (basis * shrinkage) @ basis.mT
            intercept_residuals = np.linalg.solve(intercept_system, targets)
            full_residuals = np.linalg.solve(full_system, targets - fitted[indices])
            scores[indices] = intercept_residuals - full_residuals
        return scores / self.sqrt_weights

    def compute_kernel(self, penalty: float) -> np.ndarray:
        """Return the coefficients of the fit to all samples."""
        coefficients = self.projected_targets / (self.eigenvalues + penalty)[:, None]
        return self.x.T @ (self.basis @ coefficients)

    def get_principal_axes(self, count: int) -> np.ndarray:
        """Return the first `count` principal axes as columns."""
        return self.x.T @ (self.basis[:, :count] / np.sqrt(self.eigenvalues[:count]))


class HoldoutRidge:
    """Scores a validation subset with a fit to the other samples, of which there may be any number.

    `moments` is `(xᵀx, xᵀ targets)` over all samples, including the validation subset.
    """

    def __init__(
        self,
        moments: tuple[np.ndarray, np.ndarray],
        validation_x: np.ndarray,
        validation_targets: np.ndarray,
        validation_sqrt_weights: np.ndarray,
    ) -> None:
        self.covariance, self.cross_covariance = moments
        self.eigenvalues, self.principal_axes = _compute_eigenpairs(
            self.covariance - validation_x.T @ validation_x
        )
        self.projected_targets = self.principal_axes.T @ (
            self.cross_covariance - validation_x.T @ validation_targets
        )
        self.validation_components = (
            validation_x @ self.principal_axes / validation_sqrt_weights[:, None]
        )

    def compute_validation_scores(self, penalty: float) -> np.ndarray:
        """Return the scores of the validation subset."""
        coefficients = self.projected_targets / (self.eigenvalues + penalty)[:, None]
        return self.validation_components @ coefficients

    def compute_kernel(self, penalty: float) -> np.ndarray:
        """Return the coefficients of the fit to all samples."""
        system = self.covariance + penalty * np.eye(len(self.covariance))
        kernel = scipy.linalg.solve(system, self.cross_covariance, assume_a="symmetric")
        return kernel.astype("float32")

    def get_principal_axes(self, count: int) -> np.ndarray:
        """Return the first `count` principal axes as columns."""
        return self.principal_axes[:, :count]


def _compute_eigenpairs(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-negligible eigenvalues in descending order, and their vectors as columns."""
    values, vectors = scipy.linalg.eigh(symmetric, driver="evd", overwrite_a=True)
    indices = np.flatnonzero(values > _MIN_RELATIVE_EIGENVALUE * max(values[-1], 0))[::-1]
    return values[indices], vectors.take(indices, axis=1)


def _batch_groups_by_size(group_ids: np.ndarray) -> list[np.ndarray]:
    """Return, for each group size, the sample indices with shape `(group_count, size)`."""
    sizes = np.bincount(group_ids)[group_ids]
    order = np.argsort(group_ids, kind="stable")
    return [order[sizes[order] == size].reshape(-1, size) for size in np.unique(sizes)]
