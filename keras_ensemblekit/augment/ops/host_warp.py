"""Affine warps and flips with OpenCV."""

from collections.abc import Callable

import cv2
import numpy as np

from keras_ensemblekit.augment.config import AugmentationConfig

# A step takes an image's index in the batch, its current pixels, and the output array, which may be
# the same array. It returns the output array, or other pixels if it did not need to write any.
type Step = Callable[[int, np.ndarray, np.ndarray], np.ndarray]

MAX_OPENCV_CHANNELS = 4  # The length of a `cv2.Scalar`.

_BORDER_TYPES = {
    "reflect": cv2.BORDER_REFLECT,
    "nearest": cv2.BORDER_REPLICATE,
    "wrap": cv2.BORDER_WRAP,
    "constant": cv2.BORDER_CONSTANT,
}
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
_FLIP_CODES = {(True, False): 1, (False, True): 0, (True, True): -1}  # By (horizontal, vertical).


def create_warp_step(config: AugmentationConfig, matrices: np.ndarray, images: np.ndarray) -> Step:
    """Return the step that applies each image's affine matrix."""
    _, height, width, channel_count = images.shape
    size = (width, height)
    paddings, padded_matrices = _compute_paddings(matrices, height, width)
    border, fill = _BORDER_TYPES[config.fill_mode], (config.value_range[0],) * MAX_OPENCV_CHANNELS
    # A matrix that only flips and shifts by whole pixels needs no interpolation.
    is_unscaled = (np.abs(matrices[:, :, :2]) == np.eye(2)).all(axis=(1, 2))
    is_pixel_aligned = (is_unscaled & (matrices[:, :, 2] % 1 == 0).all(axis=1)).tolist()
    # OpenCV warps four bytes a pixel faster than three.
    adds_channel = channel_count == 3 and images.dtype == np.uint8

    def pad_image(index: int, image: np.ndarray) -> np.ndarray:
        """OpenCV's warp is three times as fast if it does not handle the border itself."""
        if not any(paddings[index]):
            return image
        return np.atleast_3d(cv2.copyMakeBorder(image, *paddings[index], border, value=fill))

    def flip_and_shift(index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
        (x_step, _, first_x), (_, y_step, first_y) = padded_matrices[index].tolist()
        left = int(first_x if x_step > 0 else first_x - (width - 1))
        top = int(first_y if y_step > 0 else first_y - (height - 1))
        view = pad_image(index, image)[top : top + height, left : left + width]
        if x_step > 0 and y_step > 0:
            return view
        cv2.flip(view, _FLIP_CODES[x_step < 0, y_step < 0], output)
        return output

    def interpolate_image(index: int, image: np.ndarray, output: np.ndarray | None) -> np.ndarray:
        # TrivialAugment's strong warps read much of the border, which OpenCV skips if constant.
        if config.trivial and border == cv2.BORDER_CONSTANT:
            return cv2.warpAffine(image, matrices[index], size, output, _WARP_FLAGS, border, fill)
        padded = pad_image(index, image)
        return cv2.warpAffine(padded, padded_matrices[index], size, output, _WARP_FLAGS)

    def warp_image(index: int, image: np.ndarray, output: np.ndarray) -> np.ndarray:
        if is_pixel_aligned[index]:
            return flip_and_shift(index, image, output)
        if adds_channel:
            warped = interpolate_image(index, cv2.cvtColor(image, cv2.COLOR_RGB2RGBA), None)
            cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB, output)
        else:
            interpolate_image(index, image, output)
        return output

    return warp_image


def _compute_paddings(
    matrices: np.ndarray, height: int, width: int
) -> tuple[list[list[int]], np.ndarray]:
    """Return the (top, bottom, left, right) border that each warp reads, and shifted matrices."""
    corners = matrices @ np.array([[0, width - 1] * 2, [0, 0, height - 1, height - 1], [1] * 4])
    before = np.maximum(np.ceil(-corners.min(axis=2)), 0)
    after = np.maximum(np.ceil(corners.max(axis=2) - (width - 1, height - 1)), 0)
    padded_matrices = matrices.astype("float64")
    padded_matrices[:, :, 2] += before
    paddings = np.stack([before[:, 1], after[:, 1], before[:, 0], after[:, 0]], axis=1)
    return paddings.astype(int).tolist(), padded_matrices
