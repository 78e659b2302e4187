"""`BackboneSpec`: the interface between a network family and the code that builds backbones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

import keras
import numpy as np
from keras import KerasTensor
from numpy.typing import ArrayLike

type Statistic = Literal["mean", "max", "std"]
# Maps each layer with weights to the checkpoint modules that its weights are computed from.
type WeightSources = dict[keras.Layer, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """How a network will be used, which determines the layers that represent it.

    Attributes:
        pretrained: Whether pretrained weights will be assigned.
        frozen: Whether the network is never trained, so that consecutive linear layers may be
            folded into one.
    """

    pretrained: bool
    frozen: bool

    @property
    def folds_layers(self) -> bool:
        """Whether to fold normalization layers into the adjacent kernels."""
        return self.pretrained and self.frozen


@dataclass(frozen=True)
class Stage:
    """The output of a network at one depth.

    Attributes:
        feature_map: A tensor of shape `(batch, rows, columns, channels)`.
        summary: The network's own vector at this depth, such as a class token, or `None`.
    """

    feature_map: KerasTensor
    summary: KerasTensor | None = None


@dataclass(frozen=True, kw_only=True)
class Network:
    """The symbolic outputs of a network.

    Attributes:
        embedding: The vector that the network's original classifier reads.
        stages: The outputs at several depths, deepest first. Empty if only `embedding` is known.
        weight_sources: The input of `BackboneSpec.convert_weights`.
    """

    embedding: KerasTensor
    stages: list[Stage] = field(default_factory=list)
    weight_sources: WeightSources = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """The map from RGB pixels in 0..255 to a network's input: `pixels * scale + offset`."""

    scale: ArrayLike
    offset: ArrayLike
    is_bgr: bool = False

    @classmethod
    def from_statistics(cls, mean: ArrayLike, std: ArrayLike, rescale_factor: float) -> Self:
        """Return the normalization that computes `(pixels * rescale_factor - mean) / std`."""
        return cls(scale=np.divide(rescale_factor, std), offset=-np.divide(mean, std))

    def apply(self, images: KerasTensor) -> KerasTensor:
        """Normalize `images`."""
        if self.is_bgr:
            images = keras.ops.flip(images, -1)
        # `Rescaling` would follow `channels_first`, and `Normalization` does not export to ONNX.
        return images * np.array(self.scale, "float32") + np.array(self.offset, "float32")


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """Everything that is needed to build one backbone. Creating it downloads no weights.

    Attributes:
        build: Applies the network to normalized images.
        convert_weights: Returns the pretrained weights of each layer, for images of the given
            `(height, width)`. `None` if `build` loads the weights itself.
        normalization: The input convention that the network was trained with.
        default_image_size: The size with the best tradeoff of accuracy and time.
        size_multiple: The patch size. Pixels beyond the last whole patch are ignored.
        pooled_statistics: The statistics of each stage that are the input of a head.
    """

    build: Callable[[KerasTensor, BuildOptions], Network]
    convert_weights: (
        Callable[[WeightSources, tuple[int, int]], dict[keras.Layer, list[np.ndarray]]] | None
    ) = None
    normalization: Normalization
    default_image_size: int = 160
    size_multiple: int = 1
    pooled_statistics: tuple[Statistic, ...] = ("mean", "max", "std")
