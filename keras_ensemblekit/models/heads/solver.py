"""Fit a probe for any task, without Keras.

1. Fit base models: ridge regressions on prefixes of the features, a logistic regression for a task
   with probabilities, and optionally a ridge regression on quadratic features.
2. Select each penalty on inner validation samples. A group is always held out whole.
3. Stack them: minimize the task's loss on those validation scores over a coefficient for each base
   model, and a bias. This also calibrates the probabilities, and gives a single linear map.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.special

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.models.heads import quadratic
from keras_ensemblekit.models.heads.logistic import fit_logistic_model
from keras_ensemblekit.models.heads.problem import (
    BaseModel,
    LinearMap,
    ProbeProblem,
    minimize_objective,
)
from keras_ensemblekit.models.heads.ridge import HoldoutRidge, LeaveOneOutRidge

type Ridge = LeaveOneOutRidge | HoldoutRidge

# A frozen backbone lists its deepest features first. With few samples, those alone score best.
_PREFIX_FRACTIONS = (1 / 6, 1 / 4)
_MIN_PREFIX_LENGTH = 64
# For features whose mean squared norm is 1.
_RIDGE_PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(2, -7, -1))
_LOGISTIC_COMPONENT_COUNT = 256
_LOGISTIC_MAX_OUTPUTS = 128  # More outputs would need more components, and take minutes.
_LOGISTIC_MIN_SAMPLES_PER_OUTPUT = 20  # With fewer, ridge regression alone scores better.
# With fewer, the principal axes overfit, and validation scores do not represent new samples.
_QUADRATIC_MIN_SAMPLES = 4 * quadratic.COMPONENT_COUNT
# Standard deviations of Gaussian priors, which matter only with few validation samples.
_COEFFICIENT_PRIOR_STD = 2.0
_BIAS_PRIOR_STD = 1.0
_STACKING_OPTIONS = {"maxiter": 100, "ftol": 1e-6}


def solve_head(examples: Examples) -> LinearMap:
    """Return the map from the features of `examples` to the input of the task's activation.

    Numeric targets are predicted in standard units, as `adapt_target_scale` expects.
    """
    problem = ProbeProblem(examples)
    base_models, _ = _fit_linear_models(problem)
    return _stack_models(problem, base_models)


def solve_quadratic_head(examples: Examples) -> tuple[LinearMap, LinearMap]:
    """Like `solve_head`, with quadratic features appended to the features of `examples`.

    Returns:
        The projection from which the quadratic features are computed, and the map to the scores.
    """
    problem = ProbeProblem(examples)
    base_models, principal_axes = _fit_linear_models(problem)
    if len(problem.targets) < _QUADRATIC_MIN_SAMPLES:
        principal_axes = np.zeros_like(principal_axes)  # Makes every quadratic feature zero.
    features = quadratic.QuadraticFeatures(problem, principal_axes[:, : quadratic.COMPONENT_COUNT])
    [ridge] = _build_ridges(problem, features.get_features)
    quadratic_model = _fit_ridge_model(problem, ridge)
    kernel, bias = features.expand_kernel(quadratic_model.linear_map.kernel)
    kernel = np.pad(kernel, [(len(problem.feature_mean), 0), (0, 0)])
    base_models.append(quadratic_model._replace(linear_map=LinearMap(kernel, bias)))
    projection = LinearMap(features.projection, np.zeros(quadratic.COMPONENT_COUNT))
    return problem.convert_to_raw_features(projection), _stack_models(problem, base_models)


def _fit_linear_models(problem: ProbeProblem) -> tuple[list[BaseModel], np.ndarray]:
    """Return the base models that are linear in the features, and the principal axes."""
    lengths = [int(fraction * len(problem.feature_mean)) for fraction in _PREFIX_FRACTIONS]
    lengths = [length for length in lengths if length >= _MIN_PREFIX_LENGTH]
    ridges = list(_build_ridges(problem, problem.get_features, lengths))
    base_models = [_fit_ridge_model(problem, ridge) for ridge in ridges]
    principal_axes = ridges[-1].get_principal_axes(_LOGISTIC_COMPONENT_COUNT)
    if _should_fit_logistic_model(problem):
        base_models.append(fit_logistic_model(problem, principal_axes))
    return base_models, principal_axes


def _should_fit_logistic_model(problem: ProbeProblem) -> bool:
    sample_count, output_count = problem.targets.shape
    return (
        problem.activation is not None
        and output_count <= _LOGISTIC_MAX_OUTPUTS
        and sample_count >= _LOGISTIC_MIN_SAMPLES_PER_OUTPUT * output_count
    )


def _build_ridges(
    problem: ProbeProblem,
    get_features: Callable[[slice | np.ndarray], np.ndarray],
    prefix_lengths: Sequence[int] = (),
) -> Iterator[Ridge]:
    """Yield a ridge regression for each prefix of the centered features, then one for all."""

    def get_weighted_data(indices: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        factors = problem.sqrt_weights[indices, None]
        centered_targets = problem.targets[indices] - problem.target_mean
        return get_features(indices) * factors, centered_targets * factors

    x, targets = get_weighted_data(problem.validation_indices)
    sqrt_weights = problem.sqrt_weights[problem.validation_indices]
    feature_count = x.shape[1]
    lengths = [*prefix_lengths, feature_count]
    if not problem.uses_holdout:
        for length in lengths:
            yield LeaveOneOutRidge(x[:, :length], targets, sqrt_weights, problem.group_ids)
        return
    covariance = np.zeros((feature_count, feature_count), "float32")
    cross_covariance = np.zeros((feature_count, targets.shape[1]), "float32")
    for chunk_x, chunk_targets in map(get_weighted_data, problem.iter_chunks()):
        covariance += chunk_x.T @ chunk_x
        cross_covariance += chunk_x.T @ chunk_targets
    for length in lengths:
        moments = covariance[:length, :length], cross_covariance[:length]
        yield HoldoutRidge(moments, x[:, :length], targets, sqrt_weights)


def _fit_ridge_model(problem: ProbeProblem, ridge: Ridge) -> BaseModel:
    weights = problem.validation_weights[:, None]
    weighted_targets = weights * (problem.validation_targets - problem.target_mean)

    def compute_correlation(penalty: float) -> float:
        """Unlike a loss, a correlation ignores the scale of the scores, which stacking sets."""
        scores = ridge.compute_validation_scores(penalty)
        norm = np.sqrt(np.sum(weights * scores**2))
        return float(np.sum(scores * weighted_targets) / norm) if norm else 0.0

    penalty = max(_RIDGE_PENALTIES, key=compute_correlation)
    kernel = ridge.compute_kernel(penalty)
    linear_map = LinearMap(kernel, np.zeros(kernel.shape[1]))
    return BaseModel(linear_map, ridge.compute_validation_scores(penalty))


def _stack_models(problem: ProbeProblem, base_models: list[BaseModel]) -> LinearMap:
    """Return `sum(coefficient * base_model) + bias` on raw features, with coefficients >= 0.

    The classes of a softmax share their coefficients. Otherwise each output has its own.
    """
    shared_axes = (1, 2) if problem.activation == "softmax" else (1,)
    scores = np.stack([model.validation_scores for model in base_models])
    score_scales = np.sqrt(np.mean(scores**2, axis=shared_axes, keepdims=True))
    score_scales[score_scales < np.finfo("float32").eps] = np.inf  # Ignore a constant model.
    scores /= score_scales

    coefficient_count = score_scales.size
    output_count = scores.shape[2]
    prior_mean = np.append(
        np.full(coefficient_count, 1 / len(base_models)), _compute_baseline_scores(problem)
    )
    prior_std = np.repeat(
        [_COEFFICIENT_PRIOR_STD, _BIAS_PRIOR_STD], [coefficient_count, output_count]
    )

    def split_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coefficients, bias = np.split(parameters.astype("float32"), [coefficient_count])
        return coefficients.reshape(score_scales.shape), bias

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients, bias = split_parameters(parameters)
        stacked_scores = np.sum(coefficients * scores, axis=0) + bias
        loss, score_gradient = problem.compute_validation_loss(stacked_scores)
        coefficient_gradient = np.sum(scores * score_gradient, axis=shared_axes)
        gradient = np.append(coefficient_gradient, score_gradient.sum(axis=0))
        z_scores = (parameters - prior_mean) / prior_std
        return loss + z_scores @ z_scores / 2, gradient + z_scores / prior_std

    result = minimize_objective(
        compute_objective,
        prior_mean,
        bounds=[(0, None)] * coefficient_count + [(None, None)] * output_count,
        options=_STACKING_OPTIONS,
    )
    coefficients, bias = split_parameters(result.x)
    kernel = np.zeros((max(len(model.linear_map.kernel) for model in base_models), output_count))
    for factor, (linear_map, _) in zip((coefficients / score_scales)[:, 0], base_models):
        kernel[: len(linear_map.kernel)] += factor * linear_map.kernel
        bias = bias + factor * linear_map.bias
    return problem.convert_to_raw_features(LinearMap(kernel, bias))


def _compute_baseline_scores(problem: ProbeProblem) -> np.ndarray:
    """Return the best constant scores. Half a sample is added to each class, as smoothing."""
    if problem.activation is None:
        return problem.target_mean
    sample_count = len(problem.targets)
    frequencies = (problem.target_mean * sample_count + 0.5) / (sample_count + 1)
    if problem.activation == "softmax":
        return np.log(frequencies)
    return scipy.special.logit(frequencies)
