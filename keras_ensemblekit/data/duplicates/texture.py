"""Match the texture of whole images, which finds other exposures of one object."""

import cv2
import numpy as np

from keras_ensemblekit.data.duplicates.dct import NEIGHBOR_COUNT
from keras_ensemblekit.data.duplicates.graph import Edges, Level
from keras_ensemblekit.data.duplicates.neighbors import find_neighbors

_DESCRIPTOR_SIZE = 20
DESCRIPTOR_LENGTH = _DESCRIPTOR_SIZE**2

# In thumbnail pixels.
_FINE_SIGMA = 1.2
_COARSE_SIGMA = 4.0
_CONTRAST_WINDOW = (11, 11)
_BORDER_WIDTH = 3

_LOG_INTENSITIES = np.log(np.arange(256) + 8).astype("float32")
_MIN_VARIANCE = 1e-5

_MIN_CORRELATION = 0.5
_MIN_CORRELATION_MARGIN = 0.25  # Over the farthest neighbor of either image.
_PAIRS_PER_CHUNK = 2048


def compute_descriptor(pixels: np.ndarray) -> np.ndarray:
    """Return the band-passed log intensities of a thumbnail, at unit local contrast, as int8.

    Exposure and lighting multiply the intensities by a smooth factor, which this removes.
    """
    logs = cv2.LUT(pixels, _LOG_INTENSITIES)
    band = cv2.GaussianBlur(logs, (0, 0), _FINE_SIGMA) - cv2.GaussianBlur(
        logs, (0, 0), _COARSE_SIGMA
    )
    band = band[_BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]
    # Frames and stripes that span the image are common to distinct objects.
    band -= band.mean(axis=0)
    band -= band.mean(axis=1, keepdims=True)
    band /= np.sqrt(cv2.blur(band * band, _CONTRAST_WINDOW) + _MIN_VARIANCE)
    reduced = cv2.resize(band, (_DESCRIPTOR_SIZE, _DESCRIPTOR_SIZE), interpolation=cv2.INTER_AREA)
    return np.rint(32 * reduced).clip(-127, 127).ravel()


def match_textures(descriptors: np.ndarray) -> tuple[Edges, np.ndarray]:
    """Find the pairs that correlate far more than the rest of their neighborhoods.

    Returns:
        Those pairs, and the radius of each image's neighborhood, which is the cosine distance to
        its farthest neighbor. An image whose descriptor is zero has neither.
    """
    neighbors = find_neighbors(descriptors, NEIGHBOR_COUNT)
    exists = neighbors >= 0
    pairs = np.stack([np.nonzero(exists)[0], neighbors[exists]])
    distances = np.empty(pairs.shape[1])
    for start in range(0, len(distances), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        first, second = both = descriptors[pairs[:, chunk]].astype("float32")
        norms = np.sqrt(np.einsum("pij,pij->pi", both, both))
        distances[chunk] = 1 - np.einsum("ij,ij->i", first, second) / norms.prod(axis=0).clip(1)
    radii = np.zeros(len(descriptors))
    np.maximum.at(radii, pairs[0], distances)
    pair_radii = radii[pairs].min(axis=0)
    is_match = distances <= np.minimum(1 - _MIN_CORRELATION, pair_radii - _MIN_CORRELATION_MARGIN)
    edges = Edges(
        pairs=pairs[:, is_match],
        relative_distances=distances[is_match] / pair_radii[is_match],
        levels=np.full(is_match.sum(), Level.SIMILAR),
    )
    return edges, radii
