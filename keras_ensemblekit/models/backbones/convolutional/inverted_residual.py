"""EfficientNet and MobileNetV3, which both consist of inverted residual blocks."""

import math
from dataclasses import dataclass

from keras import KerasTensor, layers, ops

from keras_ensemblekit.models.backbones.convolutional.builder import LayerBuilder
from keras_ensemblekit.models.backbones.spec import Network

_CHANNEL_DIVISOR = 8
_SQUEEZE_RATIO = 0.25


@dataclass(frozen=True, kw_only=True)
class _Block:
    """The shape of one block. `squeeze_channels` is 0 without squeeze-and-excitation."""

    kernel_size: int
    stride: int
    hidden_channels: int
    output_channels: int
    squeeze_channels: int
    activation: str
    squeeze_activation: str
    gate_activation: str


# For each stage of EfficientNet-B0: depth, kernel size, stride, expansion and output channels.
_EFFICIENTNET_STAGES = (
    (1, 3, 1, 1, 16),
    (2, 3, 2, 6, 24),
    (2, 5, 2, 6, 40),
    (3, 3, 2, 6, 80),
    (3, 5, 1, 6, 112),
    (4, 5, 2, 6, 192),
    (1, 3, 1, 6, 320),
)
_EFFICIENTNET_STEM_CHANNELS = 32
_EFFICIENTNET_HEAD_CHANNELS = 1280

# For each block of each stage: kernel size, stride, hidden channels, output channels, whether it
# has squeeze-and-excitation, and the activation.
type _MobileNetBlock = tuple[int, int, int, int, bool, str]
MOBILENET_LARGE_STAGES: list[list[_MobileNetBlock]] = [
    [(3, 1, 16, 16, False, "relu")],
    [(3, 2, 64, 24, False, "relu"), (3, 1, 72, 24, False, "relu")],
    [(5, 2, 72, 40, True, "relu"), *[(5, 1, 120, 40, True, "relu")] * 2],
    [
        (3, 2, 240, 80, False, "hard_silu"),
        (3, 1, 200, 80, False, "hard_silu"),
        *[(3, 1, 184, 80, False, "hard_silu")] * 2,
    ],
    [(3, 1, 480, 112, True, "hard_silu"), (3, 1, 672, 112, True, "hard_silu")],
    [(5, 2, 672, 160, True, "hard_silu"), *[(5, 1, 960, 160, True, "hard_silu")] * 2],
]
MOBILENET_SMALL_STAGES: list[list[_MobileNetBlock]] = [
    [(3, 2, 16, 16, True, "relu")],
    [(3, 2, 72, 24, False, "relu"), (3, 1, 88, 24, False, "relu")],
    [(5, 2, 96, 40, True, "hard_silu"), *[(5, 1, 240, 40, True, "hard_silu")] * 2],
    [(5, 1, 120, 48, True, "hard_silu"), (5, 1, 144, 48, True, "hard_silu")],
    [(5, 2, 288, 96, True, "hard_silu"), *[(5, 1, 576, 96, True, "hard_silu")] * 2],
]
_MOBILENET_STEM_CHANNELS = 16
_MOBILENET_LAST_EXPANSION = 6


def build_efficientnet(
    builder: LayerBuilder, images: KerasTensor, *, width_factor: float, depth_factor: float
) -> Network:
    """Apply a new EfficientNet, whose channels and depths are B0's times the given factors."""
    stem_channels = channels = _round_channels(_EFFICIENTNET_STEM_CHANNELS * width_factor)
    stages = []
    for depth, kernel_size, stride, expansion, base_channels in _EFFICIENTNET_STAGES:
        blocks = []
        for block_index in range(math.ceil(depth * depth_factor)):
            blocks.append(
                _Block(
                    kernel_size=kernel_size,
                    stride=stride if block_index == 0 else 1,
                    hidden_channels=channels * expansion,
                    output_channels=_round_channels(base_channels * width_factor),
                    squeeze_channels=round(channels * _SQUEEZE_RATIO),
                    activation="silu",
                    squeeze_activation="silu",
                    gate_activation="sigmoid",
                )
            )
            channels = blocks[-1].output_channels
        stages.append(blocks)
    *feature_maps, x = _apply_stages(builder, images, stem_channels, "silu", stages)
    head_channels = _round_channels(_EFFICIENTNET_HEAD_CHANNELS * width_factor)
    x = builder.apply_convolution(
        x, "conv_head", head_channels, norm_module="bn2", activation="silu"
    )
    return builder.create_network([*feature_maps, x])


def build_mobilenet(
    builder: LayerBuilder,
    images: KerasTensor,
    *,
    stage_shapes: list[list[_MobileNetBlock]],
    head_channels: int,
) -> Network:
    """Apply a new MobileNetV3. Its embedding is a projection of the last feature map's mean."""
    stages = [[_create_mobilenet_block(shape) for shape in shapes] for shapes in stage_shapes]
    *feature_maps, x = _apply_stages(builder, images, _MOBILENET_STEM_CHANNELS, "hard_silu", stages)
    module = f"blocks.{len(stages)}.0"
    x = builder.apply_convolution(
        x,
        f"{module}.conv",
        _MOBILENET_LAST_EXPANSION * x.shape[-1],
        norm_module=f"{module}.bn1",
        activation="hard_silu",
    )
    mean = layers.GlobalAveragePooling2D(keepdims=True)(x)
    embedding = builder.apply_convolution(
        mean, "conv_head", head_channels, use_bias=True, activation="hard_silu"
    )
    return builder.create_network([*feature_maps, x], ops.reshape(embedding, (-1, head_channels)))


def _create_mobilenet_block(shape: _MobileNetBlock) -> _Block:
    kernel_size, stride, hidden_channels, output_channels, has_squeeze, activation = shape
    return _Block(
        kernel_size=kernel_size,
        stride=stride,
        hidden_channels=hidden_channels,
        output_channels=output_channels,
        squeeze_channels=_round_channels(hidden_channels * _SQUEEZE_RATIO) if has_squeeze else 0,
        activation=activation,
        squeeze_activation="relu",
        gate_activation="hard_sigmoid",
    )


def _apply_stages(
    builder: LayerBuilder,
    images: KerasTensor,
    stem_channels: int,
    stem_activation: str,
    stages: list[list[_Block]],
) -> list[KerasTensor]:
    """Apply the stem and the blocks, and return the last feature map at each resolution."""
    x = builder.apply_convolution(
        images,
        "conv_stem",
        stem_channels,
        kernel_size=3,
        stride=2,
        norm_module="bn1",
        activation=stem_activation,
    )
    feature_maps = []
    for stage_index, blocks in enumerate(stages):
        for block_index, block in enumerate(blocks):
            if block.stride > 1:
                feature_maps.append(x)
            x = _apply_block(builder, x, f"blocks.{stage_index}.{block_index}", block)
    return [*feature_maps, x]


def _apply_block(
    builder: LayerBuilder, inputs: KerasTensor, module: str, block: _Block
) -> KerasTensor:
    norm_modules = (f"{module}.bn{number}" for number in (1, 2, 3))
    is_expanded = block.hidden_channels != inputs.shape[-1]
    x = inputs
    if is_expanded:
        x = builder.apply_convolution(
            x,
            f"{module}.conv_pw",
            block.hidden_channels,
            norm_module=next(norm_modules),
            activation=block.activation,
        )
    x = builder.apply_convolution(
        x,
        f"{module}.conv_dw",
        None,
        kernel_size=block.kernel_size,
        stride=block.stride,
        norm_module=next(norm_modules),
        activation=block.activation,
    )
    if block.squeeze_channels:
        x = x * _compute_channel_gates(builder, x, f"{module}.se", block)
    projection = f"{module}.conv_pwl" if is_expanded else f"{module}.conv_pw"
    x = builder.apply_convolution(
        x, projection, block.output_channels, norm_module=next(norm_modules)
    )
    return x + inputs if block.stride == 1 and x.shape[-1] == inputs.shape[-1] else x


def _compute_channel_gates(
    builder: LayerBuilder, x: KerasTensor, module: str, block: _Block
) -> KerasTensor:
    squeezed = builder.apply_convolution(
        layers.GlobalAveragePooling2D(keepdims=True)(x),
        f"{module}.conv_reduce",
        block.squeeze_channels,
        use_bias=True,
        activation=block.squeeze_activation,
    )
    return builder.apply_convolution(
        squeezed,
        f"{module}.conv_expand",
        block.hidden_channels,
        use_bias=True,
        activation=block.gate_activation,
    )


def _round_channels(channels: float) -> int:
    """Round to the nearest multiple of the divisor, but never down by more than a tenth."""
    rounded = int(channels / _CHANNEL_DIVISOR + 0.5) * _CHANNEL_DIVISOR
    return rounded if rounded >= 0.9 * channels else rounded + _CHANNEL_DIVISOR
