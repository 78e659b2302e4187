"""Verify a candidate pair: align the two thumbnails, and compare them pixel by pixel."""

from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from keras_ensemblekit.data.duplicates.dct import FLIPS
from keras_ensemblekit.data.duplicates.fingerprints import THUMBNAIL_SIZE

_SIZE = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
_LAST_INDEX = THUMBNAIL_SIZE - 1
_CORNERS = [(0, 0), (0, _LAST_INDEX), (_LAST_INDEX, 0), (_LAST_INDEX, _LAST_INDEX)]
_KERNEL = np.ones((3, 3), "uint8")

MAX_MATCH_DISTANCE = 0.15
_MAX_SCALE = 2.0
_MIN_OVERLAP_FRACTION = 0.25

_FILL_TOLERANCE = 4  # In gray levels.
_MAX_FILL_FRACTION = 0.55
_MAX_CONCAVE_FRACTION = 0.03
_FILL_SIGMA = 4.0

# In thumbnail pixels.
_FINE_SIGMA = 1.0
_COARSE_SIGMA = 2.5
_CONTRAST_WINDOW = (13, 13)
_RESIDUAL_WINDOW = (3, 3)

# Contrast normalization does not amplify what lies below the sum of these variances.
_NOISE_VARIANCE = 1.0  # In squared gray levels.
_RELATIVE_NOISE_VARIANCE = 0.1  # As a fraction of the mean local variance.

# Refining the alignment cannot change the outcome outside of these distances.
_MAX_EXACT_DISTANCE = 0.01
_MAX_REFINABLE_DISTANCE = 0.55
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 1e-3)

_TYPICAL_QUANTILE = 0.9
_MIN_TYPICAL_RESIDUAL = 0.02
_MAX_PEAK_RATIO = 5.0
_MAX_PEAK_RESIDUAL = 1.0

_MAX_STATIC_DISPLACEMENT = 2.0  # In thumbnail pixels.
_MAX_STATIC_DISTANCE = 0.006


class Comparison(NamedTuple):
    """How two aligned thumbnails differ, after band-pass filtering and contrast normalization.

    Attributes:
        distance: Their cosine distance.
        peak_residual: The largest local difference, in units of the local contrast.
        typical_residual: The 90th percentile of the local differences, where there is contrast.
        is_static: Whether the images have one size and one framing, as those of a fixed camera do.
    """

    distance: float
    peak_residual: float
    typical_residual: float
    is_static: bool = False

    @property
    def is_changed_scene(self) -> bool:
        """Whether the images have one framing, as those of a form do, but different content."""
        return self.is_static and not self.is_same_image

    @property
    def is_same_image(self) -> bool:
        """Whether no region differs much, or far more than the rest, as a defect would."""
        max_peak = _MAX_PEAK_RATIO * (self.typical_residual + _MIN_TYPICAL_RESIDUAL)
        return self.peak_residual <= min(max_peak, _MAX_PEAK_RESIDUAL)

    @property
    def is_confirmed(self) -> bool:
        """As `is_same_image`, but stricter where no resampling explains a difference."""
        return self.is_same_image and not (self.is_static and self.distance > _MAX_STATIC_DISTANCE)


NO_MATCH = Comparison(distance=1.0, peak_residual=np.inf, typical_residual=np.inf)


class _MaskedImage(NamedTuple):
    pixels: np.ndarray  # float32
    mask: np.ndarray  # uint8, 1 where the pixel is valid

    def blur(self, sigma: float) -> np.ndarray:
        """Return a Gaussian blur to which only the valid pixels contribute."""
        weights = self.mask.astype("float32")
        blurred = cv2.GaussianBlur(self.pixels * weights, (0, 0), sigma)
        return blurred / (cv2.GaussianBlur(weights, (0, 0), sigma) + 1e-12)

    def apply_band_pass(self) -> np.ndarray:
        return (self.blur(_FINE_SIGMA) - self.blur(_COARSE_SIGMA)) * self.mask


def get_orientation_transform(orientation: int) -> np.ndarray:
    """Return the affine transform for an orientation from `dct.compute_distances`."""
    is_transposed, flip_index = divmod(orientation, len(FLIPS))
    factors = np.array(FLIPS[flip_index][::-1], "float64")
    transform = np.column_stack([np.diag(factors), _LAST_INDEX * (factors < 0)])
    return transform[::-1].copy() if is_transposed else transform


def replace_fill(pixels: np.ndarray) -> np.ndarray:
    """Replace the corners that a rotation has filled with a smooth continuation of the content.

    The edges of the fill would otherwise be the strongest features, and alike in distinct images.
    """
    corner_values = pixels[::_LAST_INDEX, ::_LAST_INDEX]
    if np.ptp(corner_values) > _FILL_TOLERANCE or (image := _mask_fill(pixels)).mask.all():
        return pixels
    return np.where(image.mask, pixels, cv2.convertScaleAbs(image.blur(_FILL_SIGMA)))


def compare_thumbnails(thumbnails: np.ndarray, transform: np.ndarray) -> Comparison:
    """Compare two thumbnails, given an approximate `transform` from the first to the second."""
    scales = np.linalg.svd(transform[:, :2], compute_uv=False)
    if scales[0] > _MAX_SCALE or scales[1] < 1 / _MAX_SCALE:
        return NO_MATCH
    first, second = thumbnails["pixels"]
    if scales.prod() < 1:  # Resample the finer image, which loses less.
        first, second, transform = second, first, cv2.invertAffineTransform(transform)
    reference, moving = _mask_fill(first), _mask_fill(second)
    sizes = np.sort(thumbnails["size"])
    has_one_size = bool((sizes[0] == sizes[1]).all())

    def compare_under(transform: np.ndarray) -> Comparison:
        is_static = has_one_size and _keeps_framing(transform)
        return _compare_aligned(reference, moving, transform)._replace(is_static=is_static)

    comparison = compare_under(transform)
    is_exact = comparison.is_confirmed and comparison.distance <= _MAX_EXACT_DISTANCE
    if not is_exact and comparison.distance <= _MAX_REFINABLE_DISTANCE:
        with suppress(cv2.error):  # ECC raises if it diverges.
            _, refined = cv2.findTransformECCWithMask(
                reference.apply_band_pass(),
                moving.apply_band_pass(),
                reference.mask,
                moving.mask,
                transform.astype("float32"),
                motionType=cv2.MOTION_AFFINE,
                criteria=_ECC_CRITERIA,
                gaussFiltSize=1,
            )
            comparison = min(comparison, compare_under(refined))
    return comparison


def _keeps_framing(transform: np.ndarray) -> bool:
    """Return whether `transform` maps each corner close to a corner."""
    corners = np.array(_CORNERS) @ transform[:, :2].T + transform[:, 2]
    displacements = np.minimum(np.abs(corners), np.abs(corners - _LAST_INDEX))
    return bool(displacements.max() <= _MAX_STATIC_DISPLACEMENT)


def _mask_fill(pixels: np.ndarray) -> _MaskedImage:
    """Mask what a rotation leaves in the corners: black, or one gray level in all four."""
    unmasked = _MaskedImage(pixels.astype("float32"), np.ones(_SIZE, "uint8"))
    corner_values = [int(pixels[corner]) for corner in _CORNERS]
    are_equal = max(corner_values) - min(corner_values) <= _FILL_TOLERANCE
    seeds = [corner for corner in _CORNERS if are_equal or pixels[corner] <= _FILL_TOLERANCE]
    if not seeds:
        return unmasked
    padded = np.zeros((THUMBNAIL_SIZE + 2, THUMBNAIL_SIZE + 2), "uint8")
    flags = 8 | cv2.FLOODFILL_MASK_ONLY | cv2.FLOODFILL_FIXED_RANGE
    for seed in seeds:
        cv2.floodFill(pixels.copy(), padded, seed, 0, _FILL_TOLERANCE, _FILL_TOLERANCE, flags)
    fill = padded[1:-1, 1:-1]
    if fill.mean() > _MAX_FILL_FRACTION:
        return unmasked
    hull = np.zeros(_SIZE, "uint8")
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(1 - fill)), 1)
    # A fill is usually black. Another gray level can also be a background, which reaches between
    # the objects, or a page's margin, which covers whole sides.
    is_background = (fill & hull).mean() > _MAX_CONCAVE_FRACTION
    is_margin = fill[0].all() or fill[:, 0].all()
    if pixels[seeds[0]] > _FILL_TOLERANCE and (is_background or is_margin):
        return unmasked
    return unmasked._replace(mask=cv2.erode(hull, _KERNEL))


def _compare_aligned(
    reference: _MaskedImage, moving: _MaskedImage, transform: np.ndarray
) -> Comparison:
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    warped = cv2.warpAffine(
        moving.pixels, transform, _SIZE, flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    warped_mask = cv2.warpAffine(moving.mask, transform, _SIZE, flags=flags)
    overlap = cv2.erode(reference.mask & warped_mask, _KERNEL, borderValue=0)
    if cv2.countNonZero(overlap) < _MIN_OVERLAP_FRACTION * overlap.size:
        return NO_MATCH
    bands = [
        _MaskedImage(pixels, overlap).apply_band_pass() for pixels in (reference.pixels, warped)
    ]
    variances = [cv2.blur(band * band, _CONTRAST_WINDOW) for band in bands]
    first, second = (
        band / np.sqrt(variance + _NOISE_VARIANCE + _RELATIVE_NOISE_VARIANCE * variance.mean())
        for band, variance in zip(bands, variances)
    )
    residuals = cv2.blur((first - second) ** 2, _RESIDUAL_WINDOW).clip(0) ** 0.5
    # The residuals of a plain background are zero, however the rest was resampled.
    variance = np.minimum(*variances) * overlap
    typical = residuals[variance > min(_NOISE_VARIANCE, variance.mean())]
    if len(typical) == 0:
        return NO_MATCH
    rank = int(_TYPICAL_QUANTILE * len(typical))
    interior = cv2.erode(overlap, _KERNEL, iterations=2, borderValue=0)
    return Comparison(
        distance=float(1 - np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)),
        peak_residual=cv2.minMaxLoc(residuals, interior)[1],
        typical_residual=float(np.partition(typical, rank)[rank]),
    )
