"""Layers that correspond to the modules of a timm network."""

from dataclasses import dataclass, field
from typing import Any

import keras
from keras import KerasTensor, layers

from keras_ensemblekit.models.backbones.spec import BuildOptions, Network, Stage, WeightSources

_BATCH_NORM_MOMENTUM = 0.9  # PyTorch's default.
_STAGE_COUNT = 4  # The feature maps at strides 32, 16, 8 and 4.


@dataclass(kw_only=True)
class LayerBuilder:
    """Applies new layers, and records the checkpoint modules that their weights come from.

    Attributes:
        epsilon: The epsilon of the BatchNorm layers.
        pads_like_tensorflow: Whether strided convolutions use `"same"` padding, as in networks
            that were ported from TensorFlow. PyTorch pads both sides equally.
    """

    options: BuildOptions
    epsilon: float
    pads_like_tensorflow: bool
    weight_sources: WeightSources = field(default_factory=dict)

    def apply_convolution(
        self,
        x: KerasTensor,
        module: str,
        filters: int | None,
        *,
        kernel_size: int = 1,
        stride: int = 1,
        norm_module: str | None = None,
        use_bias: bool = False,
        activation: str | None = None,
    ) -> KerasTensor:
        """Apply a convolution, an optional BatchNorm layer and an optional activation.

        Args:
            x: The feature map.
            module: The convolution's name in the checkpoint.
            filters: The number of output channels, or `None` for a depthwise convolution.
            kernel_size: The kernel's height and width.
            stride: The stride along both axes.
            norm_module: The BatchNorm layer's name in the checkpoint.
            use_bias: Whether the convolution has a bias in the checkpoint.
            activation: The name of a Keras activation.
        """
        is_folded = norm_module is not None and self.options.folds_layers
        has_norm_layer = norm_module is not None and not is_folded
        is_padded_explicitly = stride > 1 and not self.pads_like_tensorflow
        if is_padded_explicitly and kernel_size > 1:
            x = layers.ZeroPadding2D(kernel_size // 2)(x)
        settings: dict[str, Any] = {
            "kernel_size": kernel_size,
            "strides": stride,
            "padding": "valid" if is_padded_explicitly else "same",
            "use_bias": use_bias or is_folded,
            "activation": None if has_norm_layer else activation,
            "name": _format_layer_name(module),
        }
        # Sampling random weights only to replace them would slow every build and load.
        initializer = "zeros" if self.options.pretrained else "he_normal"
        if filters is None:
            layer = layers.DepthwiseConv2D(depthwise_initializer=initializer, **settings)
        else:
            layer = layers.Conv2D(filters, kernel_initializer=initializer, **settings)
        self.weight_sources[layer] = (module, str(norm_module)) if is_folded else (module,)
        x = layer(x)
        return self.apply_batch_norm(x, str(norm_module), activation) if has_norm_layer else x

    def apply_batch_norm(self, x: KerasTensor, module: str, activation: str | None) -> KerasTensor:
        """Apply a BatchNorm layer and an optional activation."""
        layer = layers.BatchNormalization(
            momentum=_BATCH_NORM_MOMENTUM, epsilon=self.epsilon, name=_format_layer_name(module)
        )
        self.weight_sources[layer] = (module,)
        return layer(x) if activation is None else layers.Activation(activation)(layer(x))

    def apply_stem(
        self, images: KerasTensor, module: str, norm_module: str, filters: int
    ) -> KerasTensor:
        """Apply the first layers of ResNet and DenseNet, which divide the size by four."""
        x = self.apply_convolution(
            images,
            module,
            filters,
            kernel_size=7,
            stride=2,
            norm_module=norm_module,
            activation="relu",
        )
        # After a ReLU, padding with zeros equals PyTorch's padding with negative infinity.
        return layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))

    def create_network(
        self, feature_maps: list[KerasTensor], embedding: KerasTensor | None = None
    ) -> Network:
        """Return the outputs of the finished network.

        Args:
            feature_maps: The last feature map at each resolution, from the input to the output.
            embedding: Defaults to the mean of the last feature map.
        """
        if embedding is None:
            embedding = keras.ops.mean(feature_maps[-1], axis=(1, 2))
        stages = [Stage(feature_map) for feature_map in feature_maps[::-1][:_STAGE_COUNT]]
        return Network(embedding=embedding, stages=stages, weight_sources=self.weight_sources)


def _format_layer_name(module: str) -> str:
    return module.replace(".", "_")  # PyTorch forbids dots in a layer's name.
