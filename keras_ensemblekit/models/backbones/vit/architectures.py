"""The supported `transformers` architectures, and the conversion of their configs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.backbones.hub import ModelFiles
from keras_ensemblekit.models.backbones.spec import BackboneSpec, Normalization
from keras_ensemblekit.models.backbones.vit.config import ModuleNames, VitConfig
from keras_ensemblekit.models.backbones.vit.network import build_vit
from keras_ensemblekit.models.backbones.vit.weights import convert_vit_weights

_DEFAULT_GRID_SIZE = 10  # Patches along each axis.

# `transformers` can omit settings that have their default values.
_COMMON_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu",
}
# The first value of each is the default.
_SUPPORTED_VALUES = {
    "hidden_act": ("gelu", "gelu_pytorch_tanh"),
    "use_swiglu_ffn": (False,),
    "num_channels": (3,),
    "qkv_bias": (True,),
    "vision_use_head": (True,),
}


@dataclass(frozen=True, kw_only=True)
class _Architecture:
    names: ModuleNames
    tensor_prefix: str  # Precedes each name in a checkpoint that also has a head or a text encoder.
    defaults: dict[str, Any]
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)


_SIGLIP = _Architecture(
    names=ModuleNames(
        patch_projection="embeddings.patch_embedding",
        position_embeddings="embeddings.position_embedding.weight",
        class_token=None,
        block="encoder.layers.{index}",
        attention_norm="layer_norm1",
        query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.out_proj",
        mlp_norm="layer_norm2",
        final_norm="post_layernorm",
        attention_pooling="head",
    ),
    tensor_prefix="vision_model.",
    defaults={"hidden_act": "gelu_pytorch_tanh"},
)
_ARCHITECTURES = {
    "dinov2": _Architecture(
        names=ModuleNames(
            attention_norm="norm1",
            attention_scale="layer_scale1.lambda1",
            mlp_norm="norm2",
            mlp_scale="layer_scale2.lambda1",
        ),
        tensor_prefix="dinov2.",
        defaults={"patch_size": 14, "mlp_ratio": 4},
        image_mean=(0.485, 0.456, 0.406),
        image_std=(0.229, 0.224, 0.225),
    ),
    "vit": _Architecture(
        names=ModuleNames(
            attention_norm="layernorm_before",
            mlp_norm="layernorm_after",
            mlp_input="intermediate.dense",
            mlp_output="output.dense",
        ),
        tensor_prefix="vit.",
        defaults={"layer_norm_eps": 1e-12},
    ),
    # SigLIP 2's fixed-resolution checkpoints have this model type too.
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
}


def create_vit_spec(files: ModelFiles) -> BackboneSpec | None:
    """Return the spec of a DINOv2, ViT or SigLIP model, or `None` for any other."""
    architecture = _ARCHITECTURES.get(files.config.get("model_type", ""))
    if architecture is None:
        return None
    config = _convert_config(files, architecture)
    return BackboneSpec(
        build=partial(build_vit, config),
        convert_weights=partial(convert_vit_weights, config, files, architecture.tensor_prefix),
        normalization=_read_normalization(files, architecture),
        default_image_size=_DEFAULT_GRID_SIZE * config.patch_size,
        size_multiple=config.patch_size,
        pooled_statistics=("mean", "std"),  # The maximum over patches adds no accuracy.
    )


def _convert_config(files: ModelFiles, architecture: _Architecture) -> VitConfig:
    settings = _COMMON_DEFAULTS | architecture.defaults
    settings |= files.config.get("vision_config", files.config)
    for key, supported_values in _SUPPORTED_VALUES.items():
        if settings.get(key, supported_values[0]) not in supported_values:
            supported = " or ".join(map(repr, supported_values))
            raise InputError(
                f"{files.name} has {key}={settings[key]!r}. Only {supported} is supported."
            )
    patch_height, patch_width = _convert_to_pair(settings["patch_size"])
    if patch_height != patch_width:
        raise InputError(
            f"{files.name} has patch_size={settings['patch_size']}. Only square patches are "
            "supported."
        )
    width = settings["hidden_size"]
    has_mlp_ratio = "mlp_ratio" in architecture.defaults
    return VitConfig(
        names=architecture.names,
        block_count=settings["num_hidden_layers"],
        head_count=settings["num_attention_heads"],
        width=width,
        mlp_width=(
            int(width * settings["mlp_ratio"]) if has_mlp_ratio else settings["intermediate_size"]
        ),
        patch_size=patch_height,
        pretraining_size=_convert_to_pair(settings["image_size"]),
        epsilon=settings["layer_norm_eps"],
        approximate_gelu=settings["hidden_act"] != "gelu",
    )


def _read_normalization(files: ModelFiles, architecture: _Architecture) -> Normalization:
    config = files.read_preprocessor_config()
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    if not config.get("do_normalize", True):
        return Normalization(scale=factor, offset=0.0)
    mean = config.get("image_mean", architecture.image_mean)
    std = config.get("image_std", architecture.image_std)
    return Normalization.from_statistics(mean, std, factor)


def _convert_to_pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
