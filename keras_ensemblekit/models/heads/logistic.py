"""Logistic regression on the principal components of the features."""

import numpy as np

from keras_ensemblekit.models.heads.problem import (
    BaseModel,
    LinearMap,
    ProbeProblem,
    minimize_objective,
)

_PENALTIES = (0.1, 0.02, 0.004)
# The loss's typical second derivative at a fitted sample. It affects only the preconditioner.
_TYPICAL_CURVATURE = 0.03
_SOLVER_OPTIONS = {"maxiter": 100, "ftol": 1e-4}


def fit_logistic_model(problem: ProbeProblem, principal_axes: np.ndarray) -> BaseModel:
    """Fit a logistic regression, with the penalty that has the lowest validation loss."""
    components = problem.project_features(principal_axes)
    x = np.pad(components, [(0, 0), (0, 1)], constant_values=1)  # The last column is the bias's.
    folds = np.unique(problem.fold_indices[problem.validation_indices])
    # Each fold's solution initializes the solver for the next penalty.
    kernels = np.zeros((len(folds), x.shape[1], problem.targets.shape[1]), "float32")
    validation_scores = {}
    for penalty in _PENALTIES:
        scores = np.zeros_like(problem.targets)
        for fold in folds:
            is_validation = problem.fold_indices == fold
            kernels[fold] = _minimize_loss(problem, x, ~is_validation, penalty, kernels[fold])
            scores[is_validation] = x[is_validation] @ kernels[fold]
        validation_scores[penalty] = scores[problem.validation_indices]
    best_penalty = min(
        _PENALTIES,
        key=lambda penalty: problem.compute_validation_loss(validation_scores[penalty])[0],
    )
    kernel = _minimize_loss(problem, x, np.full(len(x), True), best_penalty, kernels.mean(axis=0))
    linear_map = LinearMap(principal_axes @ kernel[:-1], kernel[-1])
    return BaseModel(linear_map, validation_scores[best_penalty])


def _minimize_loss(
    problem: ProbeProblem,
    x: np.ndarray,
    sample_mask: np.ndarray,
    penalty: float,
    initial_kernel: np.ndarray,
) -> np.ndarray:
    x = x[sample_mask]
    targets = problem.targets[sample_mask]
    weights = problem.weights[sample_mask]
    # A diagonal preconditioner equalizes the curvature, so L-BFGS needs few iterations.
    preconditioner = 1 / np.sqrt(_TYPICAL_CURVATURE * (weights @ x**2) + penalty)[:, None]

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = (parameters.reshape(initial_kernel.shape) * preconditioner).astype("float32")
        loss, gradient = problem.compute_loss(x @ kernel, targets, weights)
        loss += penalty * float(np.sum(kernel**2)) / 2
        return loss, ((x.T @ gradient + penalty * kernel) * preconditioner).ravel()

    result = minimize_objective(
        compute_objective,
        (initial_kernel / preconditioner).ravel(),
        options=_SOLVER_OPTIONS,
    )
    return result.x.reshape(initial_kernel.shape) * preconditioner
