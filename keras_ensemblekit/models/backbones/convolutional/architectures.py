"""The supported timm architectures."""

from collections.abc import Callable
from functools import partial

from keras import KerasTensor

from keras_ensemblekit.models.backbones.convolutional.builder import LayerBuilder
from keras_ensemblekit.models.backbones.convolutional.densenet import build_densenet
from keras_ensemblekit.models.backbones.convolutional.inverted_residual import (
    MOBILENET_LARGE_STAGES,
    MOBILENET_SMALL_STAGES,
    build_efficientnet,
    build_mobilenet,
)
from keras_ensemblekit.models.backbones.convolutional.resnet import build_resnet
from keras_ensemblekit.models.backbones.convolutional.weights import convert_timm_weights
from keras_ensemblekit.models.backbones.hub import ModelFiles
from keras_ensemblekit.models.backbones.spec import (
    BackboneSpec,
    BuildOptions,
    Network,
    Normalization,
)

# Marks weights that were ported from TensorFlow, which has other padding and another epsilon.
_TENSORFLOW_PREFIX = "tf_"
_TENSORFLOW_EPSILON = 1e-3
_PYTORCH_EPSILON = 1e-5

# Any other key in a config's `model_args` can change what the backbone computes.
_HEAD_AND_TRAINING_ARGUMENTS = {"global_pool", "num_classes", "drop_rate", "drop_path_rate"}

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

ARCHITECTURES: dict[str, Callable[[LayerBuilder, KerasTensor], Network]] = {
    "resnet18": partial(build_resnet, depths=(2, 2, 2, 2), has_bottleneck=False),
    "resnet26": partial(build_resnet, depths=(2, 2, 2, 2), has_bottleneck=True),
    "resnet34": partial(build_resnet, depths=(3, 4, 6, 3), has_bottleneck=False),
    "resnet50": partial(build_resnet, depths=(3, 4, 6, 3), has_bottleneck=True),
    "resnet101": partial(build_resnet, depths=(3, 4, 23, 3), has_bottleneck=True),
    "resnet152": partial(build_resnet, depths=(3, 8, 36, 3), has_bottleneck=True),
    "densenet121": partial(build_densenet, depths=(6, 12, 24, 16)),
    "densenet161": partial(build_densenet, depths=(6, 12, 36, 24), growth_rate=48),
    "densenet169": partial(build_densenet, depths=(6, 12, 32, 32)),
    "densenet201": partial(build_densenet, depths=(6, 12, 48, 32)),
    "efficientnet_b0": partial(build_efficientnet, width_factor=1.0, depth_factor=1.0),
    "efficientnet_b1": partial(build_efficientnet, width_factor=1.0, depth_factor=1.1),
    "efficientnet_b2": partial(build_efficientnet, width_factor=1.1, depth_factor=1.2),
    "efficientnet_b3": partial(build_efficientnet, width_factor=1.2, depth_factor=1.4),
    "efficientnet_b4": partial(build_efficientnet, width_factor=1.4, depth_factor=1.8),
    "efficientnet_b5": partial(build_efficientnet, width_factor=1.6, depth_factor=2.2),
    "efficientnet_b6": partial(build_efficientnet, width_factor=1.8, depth_factor=2.6),
    "efficientnet_b7": partial(build_efficientnet, width_factor=2.0, depth_factor=3.1),
    "mobilenetv3_large_100": partial(
        build_mobilenet, stage_shapes=MOBILENET_LARGE_STAGES, head_channels=1280
    ),
    "mobilenetv3_small_100": partial(
        build_mobilenet, stage_shapes=MOBILENET_SMALL_STAGES, head_channels=1024
    ),
}


def create_timm_spec(files: ModelFiles) -> BackboneSpec | None:
    """Return the spec of a supported timm model, or `None` for any other."""
    architecture = files.config.get("architecture", "")
    apply_layers = ARCHITECTURES.get(architecture.removeprefix(_TENSORFLOW_PREFIX))
    is_modified = not _HEAD_AND_TRAINING_ARGUMENTS.issuperset(files.config.get("model_args", ()))
    if apply_layers is None or is_modified:
        return None
    is_ported = architecture.startswith(_TENSORFLOW_PREFIX)
    epsilon = _TENSORFLOW_EPSILON if is_ported else _PYTORCH_EPSILON

    def build_network(images: KerasTensor, options: BuildOptions) -> Network:
        builder = LayerBuilder(options=options, epsilon=epsilon, pads_like_tensorflow=is_ported)
        return apply_layers(builder, images)

    # Older files have these settings at the top level.
    settings = files.config.get("pretrained_cfg", files.config)
    return BackboneSpec(
        build=build_network,
        convert_weights=partial(convert_timm_weights, files, epsilon),
        normalization=Normalization.from_statistics(
            settings.get("mean", _IMAGENET_MEAN), settings.get("std", _IMAGENET_STD), 1 / 255
        ),
    )
