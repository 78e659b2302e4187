"""ResNet, with timm's layout: a bottleneck block has its stride in the 3x3 convolution."""

from keras import KerasTensor, layers

from keras_ensemblekit.models.backbones.convolutional.builder import LayerBuilder
from keras_ensemblekit.models.backbones.spec import Network

_BASE_WIDTH = 64
_BOTTLENECK_EXPANSION = 4


def build_resnet(
    builder: LayerBuilder, images: KerasTensor, *, depths: tuple[int, ...], has_bottleneck: bool
) -> Network:
    """Apply a new ResNet with `depths[i]` blocks in stage `i`."""
    x = builder.apply_stem(images, "conv1", "bn1", _BASE_WIDTH)
    feature_maps = []
    for stage_index, depth in enumerate(depths):
        width = _BASE_WIDTH * 2**stage_index
        for block_index in range(depth):
            stride = 2 if stage_index > 0 and block_index == 0 else 1
            # The filter count, kernel size and stride of each convolution.
            if has_bottleneck:
                shapes = [(width, 1, 1), (width, 3, stride), (_BOTTLENECK_EXPANSION * width, 1, 1)]
            else:
                shapes = [(width, 3, stride), (width, 3, 1)]
            x = _apply_block(builder, x, f"layer{stage_index + 1}.{block_index}", shapes, stride)
        feature_maps.append(x)
    return builder.create_network(feature_maps)


def _apply_block(
    builder: LayerBuilder,
    inputs: KerasTensor,
    module: str,
    shapes: list[tuple[int, int, int]],
    block_stride: int,
) -> KerasTensor:
    x = inputs
    for number, (filters, kernel_size, stride) in enumerate(shapes, start=1):
        x = builder.apply_convolution(
            x,
            f"{module}.conv{number}",
            filters,
            kernel_size=kernel_size,
            stride=stride,
            norm_module=f"{module}.bn{number}",
            activation="relu" if number < len(shapes) else None,
        )
    if block_stride > 1 or inputs.shape[-1] != x.shape[-1]:
        inputs = builder.apply_convolution(
            inputs,
            f"{module}.downsample.0",
            x.shape[-1],
            stride=block_stride,
            norm_module=f"{module}.downsample.1",
        )
    return layers.ReLU()(x + inputs)
