"""`OodDetector`: the distance of an embedding from the training distribution.

The training embeddings are modeled by probabilistic PCA, so that the detector holds a mean and a
few principal axes, and no embedding of an individual image.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.files import atomic_write

# Half of the 5% that may be flagged, which leaves room for the noise of a small calibration set.
FALSE_POSITIVE_RATE = 0.025
_MAX_COMPONENT_COUNT = 32
_MIN_SAMPLES_PER_COMPONENT = 4
_OVERSAMPLING = 16
_POWER_ITERATION_COUNT = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class OodDetector:
    """Scores embeddings by their squared Mahalanobis distance, in units of a typical distance.

    With `x = (embedding - mean) / scale`, the score is `|x|^2 - |x @ projection|^2`.

    Attributes:
        model_name: The model of the run whose embeddings it takes, from that model's fold 0.
        mean: The mean training embedding.
        scale: Makes the mean score of the training embeddings 1.
        projection: `(width, components)`. The principal axes, each scaled by how much a
            displacement along it is discounted.
        threshold: An embedding with a higher score is out of distribution.

    Example:
        >>> embeddings = np.random.default_rng(0).normal(size=(200, 16))
        >>> detector = OodDetector.fit("model", embeddings)
        >>> (detector.compute_scores(np.array([[0.0] * 16, [5.0] * 16])) > 3).tolist()
        [False, True]
    """

    model_name: str
    mean: np.ndarray
    scale: float
    projection: np.ndarray
    threshold: float = math.inf

    @classmethod
    def fit(cls, model_name: str, embeddings: np.ndarray) -> Self:
        """Estimate the statistics of `embeddings`. The threshold is set by `calibrate`."""
        sample_count, width = embeddings.shape
        mean = embeddings.mean(axis=0, dtype="float64").astype("float32")
        centered = (embeddings - mean).astype("float32", copy=False)
        count = min(_MAX_COMPONENT_COUNT, sample_count // _MIN_SAMPLES_PER_COMPONENT, width // 2)
        count = max(count, 1)
        variances, axes = _compute_principal_axes(centered, count + 1)
        # Every axis after the first `count` is given the variance of the next one.
        ratios = variances[-1] / np.fmax(variances[:count], np.finfo("float32").tiny)
        projection = axes[:, :count] * np.sqrt(1 - np.fmin(ratios, 1))
        detector = cls(model_name=model_name, mean=mean, scale=1.0, projection=projection)
        mean_score = max(float(detector.compute_scores(embeddings).mean()), 0.0)
        return replace(detector, scale=math.sqrt(mean_score) or 1.0)

    def calibrate(self, validation_scores: np.ndarray) -> Self:
        """Return a copy whose threshold flags `FALSE_POSITIVE_RATE` of such held-out scores."""
        rank = math.ceil((len(validation_scores) + 1) * (1 - FALSE_POSITIVE_RATE))
        threshold = np.sort(validation_scores)[min(rank, len(validation_scores)) - 1]
        return replace(self, threshold=float(threshold))

    def compute_scores(self, embeddings: np.ndarray) -> np.ndarray:
        """Compute the score of each row of `embeddings`."""
        x = (embeddings - self.mean) / self.scale
        return np.square(x).sum(axis=1) - np.square(x @ self.projection).sum(axis=1)

    def save(self, path: Path) -> None:
        """Write the detector to an `.npz` file. Its keys are part of the run format."""
        with atomic_write(path) as temporary_path:
            np.savez(
                temporary_path,
                model_name=self.model_name,
                mean=self.mean,
                scale=self.scale,
                projection=self.projection,
                threshold=self.threshold,
            )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        try:
            with np.load(path) as arrays:
                return cls(
                    model_name=str(arrays["model_name"]),
                    mean=arrays["mean"],
                    scale=float(arrays["scale"]),
                    projection=arrays["projection"],
                    threshold=float(arrays["threshold"]),
                )
        except Exception as error:  # zipfile and NumPy raise a dozen types between them.
            raise InputError(f"{path} is damaged ({error!r}).") from error


def _compute_principal_axes(centered: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the top variances and axes by randomized subspace iteration, in linear time."""
    shape = centered.shape[1], count + _OVERSAMPLING
    basis = np.random.default_rng(0).standard_normal(shape, "float32")
    for _ in range(_POWER_ITERATION_COUNT):
        basis = np.linalg.qr(centered.T @ np.linalg.qr(centered @ basis).Q).Q
    _, singular_values, rotation = np.linalg.svd(centered @ basis, full_matrices=False)
    return np.square(singular_values[:count]), basis @ rotation[:count].T
