"""Test on labeled images whether a horizontal flip preserves the label.

A ridge regression on coarse features is the proxy for the network. Flips are enabled only if both
of these hold out of fold:

1. Flipping an image does not make the prediction of any class worse.
2. Flip-invariant features still separate every class from every other.

The second condition makes the result safe. Two classes that are each other's mirror image can never
meet it, even if the features are too coarse to show how the two differ.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.stratification import interleave_strata
from keras_ensemblekit.errors import check_argument, format_truncated_list
from keras_ensemblekit.tasks import Multiclass, Ordinal

logger = logging.getLogger(__name__)

_MAX_SAMPLE_COUNT = 3000
_FOLD_COUNT = 5

_IMAGE_SIZE = 32
_GRID_SIZE = 4  # Cells along each side.
_GRADIENT_BIN_COUNT = 12
_COLOR_BIN_COUNT = 4  # For each channel.

# Samples that trained each other's folds are not independent, so this exceeds the usual z-score.
_MIN_Z_SCORE = 3.5
# Relative to a column's squared error. Noise reaches 0.2, and digits and shoes exceed 1.
_TOLERATED_ERROR_INCREASE = 0.5


@dataclass(frozen=True)
class FlipInvarianceResult:
    """The decision on horizontal flips. `str()` gives the message that reports it.

    Attributes:
        is_invariant: Whether the data shows that a flip preserves the label.
        reason: The evidence, or what it lacks.
    """

    is_invariant: bool
    reason: str

    def __str__(self) -> str:
        return f"Horizontal flip {'enabled' if self.is_invariant else 'disabled'}: {self.reason}."


def is_flip_invariant(examples: Examples) -> bool:
    """Log the result of `evaluate_flip_invariance`, and return its decision."""
    result = evaluate_flip_invariance(examples)
    logger.info(str(result))
    return result.is_invariant


def evaluate_flip_invariance(examples: Examples) -> FlipInvarianceResult:
    """Test whether a horizontal flip preserves the label. Without evidence, the answer is no.

    Args:
        examples: Grayscale or RGB pixels in 0..255, channels last, with targets of any task. At
            most 3,000 samples are read.

    Returns:
        The decision and its reason.
    """
    shape = examples.single_input.shape
    is_image_batch = len(shape) == 4 and shape[-1] in (1, 3)
    check_argument(is_image_batch, "x", "a batch of grayscale or RGB images", shape)
    examples = _select_independent_samples(examples)
    targets, names = _encode_varying_columns(examples)
    group_ids = examples.group_ids
    if len(np.unique(group_ids)) < _FOLD_COUNT or not names:
        return FlipInvarianceResult(False, "there are too few distinct images to test invariance")

    images = _resize_images(examples)
    features, flipped_features = _compute_features(images), _compute_features(images[:, :, ::-1])

    predictions, flipped_predictions = _predict_out_of_fold(
        features, flipped_features, targets, group_ids
    )
    is_worse = _is_error_higher((predictions - targets) ** 2, (flipped_predictions - targets) ** 2)
    if is_worse.any():
        affected = format_truncated_list(np.array(names)[is_worse])
        return FlipInvarianceResult(False, f"a flip increases the error for {affected}")

    invariant_features = (features + flipped_features) / 2
    predictions, _ = _predict_out_of_fold(
        invariant_features, invariant_features, targets, group_ids
    )
    if unconfirmed := next(_iter_unconfirmed_columns(predictions, targets, names), None):
        return FlipInvarianceResult(False, f"invariance was not confirmed for {unconfirmed}")
    return FlipInvarianceResult(True, "a flip preserves the label in this data")


def _select_independent_samples(examples: Examples) -> Examples:
    """Select at most one sample for each stratum of each group, since more add no evidence."""
    strata = examples.task.compute_strata(examples.targets)
    indices = np.sort(interleave_strata(strata)[:_MAX_SAMPLE_COUNT])  # Keeps all of a rare class.
    examples = examples.select_samples(indices).find_duplicates()
    units = np.column_stack([examples.group_ids, strata[indices]])
    return examples.select_samples(np.unique(units, axis=0, return_index=True)[1])


def _encode_varying_columns(examples: Examples) -> tuple[np.ndarray, list[str]]:
    """Return the targets as a column for each non-constant output, and the columns' names."""
    task = examples.task
    names = ["the level"] if isinstance(task, Ordinal) else list(map(repr, task.class_names))
    if isinstance(task, Multiclass):
        targets = examples.targets[:, None] == np.arange(task.output_count)
    else:
        targets = examples.targets.reshape(len(examples), task.output_count)
    columns = np.flatnonzero((targets != targets[:1]).any(axis=0))
    return targets[:, columns].astype("float64"), [names[column] for column in columns]


def _resize_images(examples: Examples) -> np.ndarray:
    """Return the images as RGB uint8, at `_IMAGE_SIZE`."""
    resized = np.empty((len(examples), _IMAGE_SIZE, _IMAGE_SIZE, 3), "uint8")
    images = (image for chunk in examples.single_input.iter_chunks() for image in chunk)
    for index, image in enumerate(images):
        size = (_IMAGE_SIZE, _IMAGE_SIZE)
        resized[index] = np.atleast_3d(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
    return resized


def _compute_features(images: np.ndarray) -> np.ndarray:
    """Return each cell's gradient histogram and mean color, and each image's color histogram."""
    red, green, blue = np.moveaxis(np.ascontiguousarray(images), -1, 0)
    cell_coordinates = np.arange(_IMAGE_SIZE) * _GRID_SIZE // _IMAGE_SIZE
    cell_indices = cell_coordinates[:, None] * _GRID_SIZE + cell_coordinates

    dy, dx = np.gradient(red.astype("float32") + green + blue, axis=(1, 2))
    angles = np.arctan2(dy, dx) / (2 * np.pi)
    gradient_bins = np.rint(angles * _GRADIENT_BIN_COUNT).astype("int16") % _GRADIENT_BIN_COUNT
    gradient_histograms = _compute_histograms(
        cell_indices * _GRADIENT_BIN_COUNT + gradient_bins,
        _GRID_SIZE**2 * _GRADIENT_BIN_COUNT,
        weights=np.sqrt(dy**2 + dx**2),
    )

    step = 256 // _COLOR_BIN_COUNT
    color_bins = (red // step * _COLOR_BIN_COUNT + green // step) * _COLOR_BIN_COUNT + blue // step
    color_histograms = _compute_histograms(color_bins, _COLOR_BIN_COUNT**3)

    cell_colors = [
        cv2.resize(image, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA).ravel()
        for image in images
    ]
    return np.sqrt(np.hstack([gradient_histograms, color_histograms, cell_colors]))


def _compute_histograms(
    bins: np.ndarray, bin_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return a histogram for each image, given the bin of each of its pixels."""
    offsets = np.arange(len(bins))[:, None, None] * bin_count
    counts = np.bincount(
        (offsets + bins).ravel(),
        weights=None if weights is None else weights.ravel(),
        minlength=len(bins) * bin_count,
    )
    return counts.reshape(len(bins), bin_count)


def _predict_out_of_fold(
    features: np.ndarray, flipped_features: np.ndarray, targets: np.ndarray, group_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold ridge predictions for the images, and for their flipped versions."""
    scaler = StandardScaler().fit(np.vstack([features, flipped_features]))
    features, flipped_features = scaler.transform(features), scaler.transform(flipped_features)
    predictions, flipped_predictions = np.empty_like(targets), np.empty_like(targets)
    for training, validation in GroupKFold(_FOLD_COUNT).split(features, groups=group_ids):
        ridge = Ridge(alpha=features.shape[1]).fit(features[training], targets[training])
        shape = (len(validation), -1)
        predictions[validation] = ridge.predict(features[validation]).reshape(shape)
        flipped_predictions[validation] = ridge.predict(flipped_features[validation]).reshape(shape)
    return predictions, flipped_predictions


def _is_error_higher(errors: np.ndarray, flipped_errors: np.ndarray) -> np.ndarray:
    """Return for each column whether flipping raises its error significantly and substantially."""
    increases = flipped_errors - errors
    noise = _MIN_Z_SCORE * increases.std(axis=0) / np.sqrt(len(increases))
    tolerance = _TOLERATED_ERROR_INCREASE * errors.mean(axis=0)
    return increases.mean(axis=0) > np.maximum(noise, tolerance)


def _iter_unconfirmed_columns(
    predictions: np.ndarray, targets: np.ndarray, names: list[str]
) -> Iterator[str]:
    """Name the pairs of columns, and the columns, that are not predicted significantly."""
    for first, second in combinations(range(len(names)), 2):
        differences = targets[:, first] - targets[:, second]
        indices = np.flatnonzero(differences)
        can_swap = (differences > 0).any() and (differences < 0).any()
        margins = predictions[indices, first] - predictions[indices, second]
        if can_swap and not _are_correlated(margins, differences[indices]):
            yield f"{names[first]} against {names[second]}"
    for column, name in enumerate(names):
        if not _are_correlated(predictions[:, column], targets[:, column]):
            yield name


def _are_correlated(predictions: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether the correlation is significant. Its standard error is `1 / sqrt(n)`."""
    covariance = np.mean((predictions - predictions.mean()) * (targets - targets.mean()))
    standard_error = predictions.std() * targets.std() / np.sqrt(len(targets))
    return bool(covariance > _MIN_Z_SCORE * standard_error)
