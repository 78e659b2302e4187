"""The conventions by which images are converted to a model's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

CHANNEL_ORDERS = ("rgb", "bgr")

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class InputNormalization:
    """Maps pixels in 0..255 to `x * scale + offset`, and optionally reverses the channels.

    `scale` and `offset` have one number, or one for each channel.

    Example:
        >>> InputNormalization.from_range((-1, 1)).apply(np.array([0.0, 255.0])).round(4).tolist()
        [-1.0, 1.0]
    """

    description: str
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    reverses_channels: bool = False

    @classmethod
    def from_range(cls, input_range: Sequence[float]) -> Self:
        low, high = input_range
        return cls(f"{low:g}..{high:g}", scale=((high - low) / 255,), offset=(low,))

    @property
    def requires_color(self) -> bool:
        return len(self.offset) > 1

    def apply(self, images: Any) -> Any:
        """Normalize a channels-last NumPy array or Keras tensor."""
        if self == BYTE_RANGE:
            return images
        x = images * np.array(self.scale, "float32") + np.array(self.offset, "float32")
        return _reverse_channels(x) if self.reverses_channels else x


BYTE_RANGE = InputNormalization.from_range((0, 255))
UNIT_RANGE = InputNormalization.from_range((0, 1))
# The modes of `keras.applications.imagenet_utils.preprocess_input`.
PREPROCESSING_MODES = {
    "tf": InputNormalization.from_range((-1, 1)),
    "torch": InputNormalization(
        "ImageNet-standardized values (torch)",
        scale=tuple(1 / (255 * _IMAGENET_STD)),
        offset=tuple(-_IMAGENET_MEAN / _IMAGENET_STD),
    ),
    "caffe": InputNormalization(
        "ImageNet-centered values (caffe)",
        scale=(1.0,),
        offset=(-123.68, -116.779, -103.939),
        reverses_channels=True,
    ),
}


class InputConvention(NamedTuple):
    """The channel order in which a model's images were read, and the normalization that followed.

    Example:
        >>> InputConvention(BYTE_RANGE, "bgr").apply(np.array([1.0, 2.0, 3.0])).tolist()
        [3.0, 2.0, 1.0]
    """

    normalization: InputNormalization = BYTE_RANGE
    channel_order: str = "rgb"

    @property
    def description(self) -> str:
        suffix = " read as BGR" if self.is_bgr else ""
        return self.normalization.description + suffix

    @property
    def is_bgr(self) -> bool:
        return self.channel_order == "bgr"

    @property
    def requires_color(self) -> bool:
        return self.is_bgr or self.normalization.requires_color

    def apply(self, images: Any) -> Any:
        """Convert RGB pixels in 0..255: a channels-last NumPy array or Keras tensor."""
        return self.normalization.apply(_reverse_channels(images) if self.is_bgr else images)


def list_conventions(is_color: bool) -> list[InputConvention]:
    """List the common conventions for a color or grayscale model, the most common first."""
    conventions = [
        InputConvention(normalization, channel_order)
        for channel_order in CHANNEL_ORDERS
        for normalization in (BYTE_RANGE, UNIT_RANGE, *PREPROCESSING_MODES.values())
    ]
    return [convention for convention in conventions if is_color or not convention.requires_color]


def _reverse_channels(images: Any) -> Any:
    if isinstance(images, np.ndarray):
        return images[..., [2, 1, 0]]
    from keras import ops  # Imported late, so that a `Member` is validated without Keras.

    return ops.flip(images, axis=-1)
