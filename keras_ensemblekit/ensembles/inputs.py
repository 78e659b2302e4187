"""Derive each network's inputs from the ensemble's, with built-in layers only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.data.images.decoding import Preparation
from keras_ensemblekit.ensembles.arguments import TTA_FLIPS, FlipAxes
from keras_ensemblekit.ensembles.network import ImageShape, Network
from keras_ensemblekit.ensembles.normalization import InputConvention
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models import signature
from keras_ensemblekit.saving.metadata import ImageInput

KERAS_GRAYSCALE_WEIGHTS = [0.2989, 0.587, 0.114]  # As in `keras.ops.image.rgb_to_grayscale`.


@dataclass(frozen=True)
class SharedInputs:
    """The ensemble's symbolic inputs, and the tensors that each network receives.

    Attributes:
        tensors: For images, a list with one channels-last input for each of `image_inputs`.
        image_inputs: The distinct ways in which a file is decoded. Empty for other data.
        views: For each network, its unflipped inputs followed by each flipped view.
    """

    tensors: Any
    image_inputs: tuple[ImageInput, ...]
    views: list[list[Any]]


def build_shared_inputs(
    networks: Sequence[Network], tta: str | None, rgb_input: bool
) -> SharedInputs:
    """Create the inputs that `networks` share.

    Args:
        networks: The networks of all members.
        tta: A key of `TTA_FLIPS`, or `None`.
        rgb_input: Whether the input is an RGB image even if no network requires that.

    Raises:
        InputError: If the networks cannot take the same data.
    """
    image_model = next((network for network in networks if network.is_image_model), None)
    if not (image_model or rgb_input):
        return _build_array_inputs(networks, tta)
    for network in networks:
        if network.image_shapes is None:
            other = f"{image_model.name} takes images" if image_model else "the data are images"
            raise InputError(f"{network.name} takes {_get_shapes(network)}, but {other}.")
        if network.convention.requires_color and not network.takes_color:
            raise InputError(
                f"{network.name} takes grayscale images, but its `preprocessing` or "
                "`channel_order` requires color."
            )
    is_color = rgb_input or any(network.takes_color for network in networks)
    builder = _ImageInputBuilder(channel_count=3 if is_color else 1)
    flips = [(), *(TTA_FLIPS[tta] if tta else [])]
    views = [[builder.build_view(network, axes) for axes in flips] for network in networks]
    return SharedInputs(list(builder.tensors.values()), tuple(builder.image_inputs), views)


class _ImageInputBuilder:
    """Returns the same tensor for equal requirements, so that a shared backbone runs once."""

    def __init__(self, channel_count: int) -> None:
        self.channel_count = channel_count
        self.tensors: dict[tuple[int | None, int | None, Preparation], Tensor] = {}
        self.image_inputs: list[ImageInput] = []
        self._views: dict[tuple[Any, ...], Tensor] = {}

    def build_view(self, network: Network, flip_axes: FlipAxes) -> Any:
        """Build the inputs of `network`, flipped along `flip_axes`."""
        specs = keras.tree.flatten(network.input_specs)
        is_recorded = len(network.image_inputs) == len(specs)
        tensors = []
        for index, (spec, shape) in enumerate(zip(specs, network.image_shapes or [])):
            recorded = network.image_inputs[index] if is_recorded else None
            x = self._get_input(network, shape, recorded)
            key = id(x), spec.shape, network.convention, flip_axes
            if key not in self._views:
                for axis in flip_axes:
                    x = ops.flip(x, axis)
                self._views[key] = _convert_images(x, spec, shape[2], network.convention)
            tensors.append(self._views[key])
        return keras.tree.pack_sequence_as(network.input_specs, tensors)

    def _get_input(
        self, network: Network, shape: ImageShape, recorded: ImageInput | None
    ) -> Tensor:
        inferred_size = signature.infer_image_size(network.backbone or network.model, shape)
        image_input = recorded or ImageInput(inferred_size)
        height, width = recorded.size if recorded else shape[:2]
        key = height, width, image_input.preparation
        if key not in self.tensors:
            self.tensors[key] = keras.Input((height, width, self.channel_count), dtype="float32")
            self.image_inputs.append(image_input)
        return self.tensors[key]


def _convert_images(
    x: Tensor, spec: Tensor, channel_count: int, convention: InputConvention
) -> Tensor:
    """Convert channels-last pixels to the convention, channel count and layout of `spec`."""
    x = convention.apply(x)
    if channel_count < x.shape[-1]:
        x = layers.Rescaling(KERAS_GRAYSCALE_WEIGHTS, dtype="float32")(x)
        x = ops.sum(x, axis=-1, keepdims=True)
    if len(spec.shape) == 3:
        return ops.squeeze(x, axis=-1)
    is_channels_last = spec.shape[3] == channel_count
    return x if is_channels_last else layers.Permute((3, 1, 2), dtype="float32")(x)


def _build_array_inputs(networks: Sequence[Network], tta: str | None) -> SharedInputs:
    first = networks[0]
    for network in networks:
        shapes = _get_shapes(network)
        if shapes != _get_shapes(first):
            raise InputError(
                f"{first.name} takes {_get_shapes(first)}, but {network.name} takes {shapes}."
            )
        if tta or network.normalization or network.channel_order:
            raise InputError(
                "`tta`, `input_range`, `preprocessing` and `channel_order` apply to images, but "
                f"{network.name} takes {shapes}."
            )
    tensors = signature.get_input_specs(first.backbone or first.model)
    return SharedInputs(tensors, (), [[tensors] for _ in networks])


def _get_shapes(network: Network) -> Any:
    return keras.tree.map_structure(lambda spec: spec.shape[1:], network.input_specs)
