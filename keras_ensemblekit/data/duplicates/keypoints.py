"""Match SIFT keypoints, which finds cropped and rotated copies and estimates their transform."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from keras_ensemblekit.data.duplicates.fingerprints import MEMORY_BUDGET, THUMBNAIL_SIZE
from keras_ensemblekit.data.duplicates.neighbors import find_neighbors
from keras_ensemblekit.data.lazy_array import allocate_array

# SIFT runs on an area of this size squared. A larger one costs more, and finds no more copies.
_DETECTION_SIZE = 48
_MAX_ASPECT_RATIO = 2
_CONTRAST_THRESHOLD = 0.005
_EDGE_THRESHOLD = 30
_BLUR_SIGMA = 1.2
_MAX_KEYPOINT_COUNT = 48
_INDEXED_KEYPOINT_COUNT = 32  # Only the strongest keypoints propose candidates.
_DESCRIPTOR_LENGTH = 64
_DESCRIPTOR_NORM = 127

_VOTES_PER_KEYPOINT = 2
_MIN_VOTE_COUNT = 2
_CANDIDATES_PER_IMAGE = 3
_IMAGES_PER_CHUNK = 16384

_MIN_DESCRIPTOR_SIMILARITY = 0.75
_MIN_CONSISTENT_COUNT = 3
# Two matches are consistent if their similarity transforms differ by at most this relative error.
_MAX_RELATIVE_ERROR = 0.35
_MAX_POSITION_ERROR = 1.5  # In pixels.
_RANSAC_ITERATIONS = 100


@dataclass(frozen=True)
class Keypoints:
    """The strongest keypoints of each image, strongest first.

    Coordinates are complex numbers `x + yj`, in an image that has its original aspect ratio,
    because a rotation is rigid only there.

    Attributes:
        counts: The number of keypoints of each image. Further slots are unused.
        sizes: The (width, height) at which each image's keypoints were detected.
        positions: The keypoints' centers, of shape (images, slots).
        axes: Vectors with the keypoints' radius and orientation, of the same shape.
        descriptors: Descriptors that a flip does not change, of shape (images, slots, length).
    """

    counts: np.ndarray
    sizes: np.ndarray
    positions: np.ndarray
    axes: np.ndarray
    descriptors: np.ndarray

    @classmethod
    def allocate(cls, image_count: int) -> Self:
        shape = (image_count, _MAX_KEYPOINT_COUNT)
        return cls(
            counts=np.zeros(image_count, "int64"),
            sizes=np.zeros((image_count, 2), "int64"),
            positions=allocate_array(shape, "complex64", MEMORY_BUDGET),
            axes=allocate_array(shape, "complex64", MEMORY_BUDGET),
            descriptors=allocate_array((*shape, _DESCRIPTOR_LENGTH), "int8", MEMORY_BUDGET),
        )

    def detect(self, index: int, pixels: np.ndarray, aspect_ratio: float) -> None:
        """Detect the keypoints of a thumbnail, and store them as those of image `index`."""
        stretch = min(max(aspect_ratio, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO) ** 0.5
        size = (round(_DETECTION_SIZE * stretch), round(_DETECTION_SIZE / stretch))
        image = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        cv2.normalize(image, image, 0, 255, cv2.NORM_MINMAX)
        detector = cv2.SIFT.create(
            contrastThreshold=_CONTRAST_THRESHOLD, edgeThreshold=_EDGE_THRESHOLD, sigma=_BLUR_SIGMA
        )
        keypoints, histograms = detector.detectAndCompute(image, None)
        if not keypoints:
            return
        table = np.array([(*key.pt, key.size, key.angle, key.response) for key in keypoints])
        strongest = np.argsort(-table[:, 2] * table[:, 4], kind="stable")[:_MAX_KEYPOINT_COUNT]
        x, y, diameters, angles, _ = table[strongest].T
        self.counts[index] = count = len(strongest)
        self.sizes[index] = size
        # SIFT reports a pixel's center as 0.25, where these coordinates have 0.5.
        self.positions[index, :count] = (x + 0.25) + 1j * (y + 0.25)
        self.axes[index, :count] = diameters / 2 * np.exp(1j * np.radians(angles))
        self.descriptors[index, :count] = _compute_symmetric_descriptors(histograms[strongest])

    def propose_candidates(self, image_indices: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
        """Return each image's candidates, best first, as a row that is padded with -1.

        Each keypoint of the images at `image_indices` votes for those, among them and outside of
        its group, that hold its nearest neighbors.
        """
        counts = self.counts[image_indices].clip(max=_INDEXED_KEYPOINT_COUNT)
        images = np.repeat(image_indices.astype("int32"), counts)
        vectors = allocate_array((len(images), _DESCRIPTOR_LENGTH), "int8", MEMORY_BUDGET)
        for index, count, end in zip(image_indices, counts, counts.cumsum()):
            vectors[end - count : end] = self.descriptors[index, :count]
        neighbors = find_neighbors(vectors, _VOTES_PER_KEYPOINT, group_ids.astype("int32")[images])
        candidates = np.full((len(self.counts), _CANDIDATES_PER_IMAGE), -1)
        ends = counts.cumsum()[_IMAGES_PER_CHUNK::_IMAGES_PER_CHUNK]
        for voters, targets in zip(np.split(images, ends), np.split(neighbors, ends)):
            exists = targets >= 0
            _store_most_voted(voters[exists.nonzero()[0]], images[targets[exists]], candidates)
        return candidates

    def estimate_transform(self, first: int, second: int) -> np.ndarray | None:
        """Return the affine transform from thumbnail `first` to `second`, or `None` without one."""
        if min(self.counts[first], self.counts[second]) < _MIN_CONSISTENT_COUNT:
            return None
        descriptors = [
            self.descriptors[index, : self.counts[index]].astype("float32")
            for index in (first, second)
        ]
        similarities = descriptors[0] @ descriptors[1].T / _DESCRIPTOR_NORM**2
        sources = np.flatnonzero(similarities.max(axis=1) > _MIN_DESCRIPTOR_SIMILARITY)
        if len(sources) < _MIN_CONSISTENT_COUNT:
            return None
        targets = similarities.argmax(axis=1)[sources]
        positions = self.positions[first, sources], self.positions[second, targets]
        axes = self.axes[first, sources], self.axes[second, targets]
        is_flipped, is_consistent = _find_consistent_matches(*positions, *axes)
        if len(np.unique(positions[1][is_consistent])) < _MIN_CONSISTENT_COUNT:
            return None

        def convert_to_points(image: int, side: int, handedness: int) -> np.ndarray:
            """Return each keypoint's center and the ends of its two axes, in the thumbnail."""
            offsets = np.outer([0, 1, handedness * 1j], axes[side][is_consistent])
            points = (positions[side][is_consistent] + offsets).view("float64").reshape(-1, 2)
            return points * THUMBNAIL_SIZE / self.sizes[image] - 0.5

        transform, _ = cv2.estimateAffine2D(
            convert_to_points(first, 0, 1),
            convert_to_points(second, 1, -1 if is_flipped else 1),
            ransacReprojThreshold=_MAX_POSITION_ERROR,
            maxIters=_RANSAC_ITERATIONS,
        )
        return transform


def _compute_symmetric_descriptors(histograms: np.ndarray) -> np.ndarray:
    """Add each SIFT descriptor to its mirror image, then center and normalize it.

    A flip reverses the rows of the descriptor's 4 x 4 cells, and negates its 8 directions.
    """
    cells = np.sqrt(histograms).reshape(-1, 4, 4, 8)
    descriptors = (cells[:, :2] + cells[:, :1:-1, :, -np.arange(8)]).reshape(len(cells), -1)
    descriptors -= descriptors.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(descriptors, axis=1, keepdims=True).clip(1)
    return np.rint(_DESCRIPTOR_NORM * descriptors / norms)


def _store_most_voted(voters: np.ndarray, targets: np.ndarray, candidates: np.ndarray) -> None:
    """Write into each voter's row of `candidates` the `targets` that it voted for most often."""
    keys, vote_counts = np.unique(voters.astype("int64") << 32 | targets, return_counts=True)
    has_votes = vote_counts >= _MIN_VOTE_COUNT
    pairs = np.array(np.divmod(keys[has_votes], 2**32))
    voters, targets = pairs[:, np.lexsort([-vote_counts[has_votes], pairs[0]])]
    ranks = np.arange(len(voters)) - np.searchsorted(voters, voters)
    is_kept = ranks < _CANDIDATES_PER_IMAGE
    candidates[voters[is_kept], ranks[is_kept]] = targets[is_kept]


def _find_consistent_matches(
    sources: np.ndarray, targets: np.ndarray, source_axes: np.ndarray, target_axes: np.ndarray
) -> tuple[bool, np.ndarray]:
    """Return whether the images are flipped, and the mask of the largest consistent set of matches.

    One match determines a similarity transform, with or without a flip. Each is tried on the rest.
    """
    sources = np.stack([sources, sources.conj()])
    factors = (target_axes / np.stack([source_axes, source_axes.conj()]))[:, :, None]
    expected_offsets = factors * (sources[:, None, :] - sources[:, :, None])
    errors = np.abs(targets - targets[:, None] - expected_offsets)
    is_consistent = errors <= _MAX_POSITION_ERROR + _MAX_RELATIVE_ERROR * np.abs(expected_offsets)
    is_consistent &= np.abs(factors.swapaxes(1, 2) / factors - 1) <= _MAX_RELATIVE_ERROR
    flip, match = divmod(is_consistent.sum(axis=2).argmax(), len(targets))
    return bool(flip), is_consistent[flip, match]
