"""Default training settings of the built-in models. This module does not import Keras."""

import math
from typing import TypedDict

CNN = "cnn"  # The name of the small network that is trained from scratch.
MAX_DROPOUT = 0.99


class TrainingDefaults(TypedDict):
    """The default settings of one model for one number of training samples.

    Attributes:
        image_size: The height and width in pixels to which images are resized.
        epochs: The number of passes over the training samples.
        batch_size: The number of samples in a step, on each device.
        augmentation: Keywords for `Augmentation`, without `flip`, which depends on the data.
    """

    image_size: int
    epochs: int
    batch_size: int
    augmentation: dict[str, float]


def compute_epoch_count(min_steps: int, sample_count: int, batch_size: int) -> int:
    """Return the smallest number of epochs that takes at least `min_steps` steps.

    Example:
        >>> compute_epoch_count(100, sample_count=50, batch_size=16)
        25
    """
    return math.ceil(min_steps / math.ceil(sample_count / batch_size))
