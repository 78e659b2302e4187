"""A grid of images and their augmented versions. A preset does not need Keras."""

import numpy as np

from keras_ensemblekit.augment.augmenters import AnyAugmentation, create_augmenter
from keras_ensemblekit.augment.config import UINT8_RANGE
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.resizing import Size

_IMAGE_COUNT = 5
_VERSION_COUNT = 7


def create_preview(
    images: ImageSet,
    augmentation: AnyAugmentation,
    size: int | Size,
    targets: np.ndarray | None = None,
) -> np.ndarray:
    """Return uint8 (images, versions, height, width, 3), in which version 0 is the original.

    An `augmentation` function that takes labels gets those in `targets`, or else zeros.
    """
    indices = np.linspace(0, len(images) - 1, min(_IMAGE_COUNT, len(images)), dtype=int)
    originals = images[indices].pixels(size)[:]
    labels = np.zeros((len(indices), 1), "float32") if targets is None else targets[indices]
    augment, rng = create_augmenter(augmentation), np.random.default_rng(0)
    versions = [originals]
    for _ in range(_VERSION_COUNT):
        pixels = augment(originals, labels, rng).images
        versions.append(np.clip(pixels, *UINT8_RANGE).astype("uint8"))
    return np.stack(versions, axis=1)
