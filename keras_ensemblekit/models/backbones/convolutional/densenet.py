"""DenseNet."""

from keras import KerasTensor, layers

from keras_ensemblekit.models.backbones.convolutional.builder import LayerBuilder
from keras_ensemblekit.models.backbones.spec import Network

_BOTTLENECK_FACTOR = 4


def build_densenet(
    builder: LayerBuilder, images: KerasTensor, *, depths: tuple[int, ...], growth_rate: int = 32
) -> Network:
    """Apply a new DenseNet with `depths[i]` layers in block `i`, of `growth_rate` channels each."""
    x = builder.apply_stem(images, "features.conv0", "features.norm0", 2 * growth_rate)
    feature_maps = []
    for block_number, depth in enumerate(depths, start=1):
        for layer_number in range(1, depth + 1):
            module = f"features.denseblock{block_number}.denselayer{layer_number}"
            x = layers.Concatenate()([x, _apply_dense_layer(builder, x, module, growth_rate)])
        if block_number == len(depths):
            feature_maps.append(builder.apply_batch_norm(x, "features.norm5", "relu"))
        else:
            module = f"features.transition{block_number}"
            x = builder.apply_batch_norm(x, f"{module}.norm", "relu")
            feature_maps.append(x)
            # The pooling and the 1x1 convolution commute, and this order has a quarter of the work.
            x = layers.AveragePooling2D(2)(x)
            x = builder.apply_convolution(x, f"{module}.conv", x.shape[-1] // 2)
    return builder.create_network(feature_maps)


def _apply_dense_layer(
    builder: LayerBuilder, x: KerasTensor, module: str, growth_rate: int
) -> KerasTensor:
    x = builder.apply_batch_norm(x, f"{module}.norm1", "relu")
    x = builder.apply_convolution(
        x,
        f"{module}.conv1",
        _BOTTLENECK_FACTOR * growth_rate,
        norm_module=f"{module}.norm2",
        activation="relu",
    )
    return builder.apply_convolution(x, f"{module}.conv2", growth_rate, kernel_size=3)
