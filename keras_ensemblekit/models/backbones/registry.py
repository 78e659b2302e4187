"""Resolve a backbone's name to its `BackboneSpec`, and build the model."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from keras_ensemblekit.errors import InputError, check_argument, check_integer, get_first_line
from keras_ensemblekit.models.backbones import applications, hub
from keras_ensemblekit.models.backbones.convolutional.architectures import create_timm_spec
from keras_ensemblekit.models.backbones.keras_hub_presets import (
    create_preset_spec,
    import_keras_hub,
)
from keras_ensemblekit.models.backbones.pooling import pool_stages
from keras_ensemblekit.models.backbones.spec import BackboneSpec, BuildOptions
from keras_ensemblekit.models.backbones.vit.architectures import create_vit_spec
from keras_ensemblekit.models.defaults import CNN
from keras_ensemblekit.models.signature import DEFAULT_IMAGE_SIZE

# Each returns the spec for a model's files, or `None` if they belong to another family.
_SPEC_FACTORIES = (create_vit_spec, create_timm_spec)

# Suggested for an unknown name, in addition to the short names and `keras.applications`.
_SUGGESTED_HUB_NAMES = (
    "hf://google/vit-base-patch16-224",
    "hf://timm/densenet201.tv_in1k",
    "hf://timm/resnet18.a1_in1k",
    "hf://timm/resnet50.a1_in1k",
)
_INSTALL_KERAS_HUB = 'install the [hub] extra: pip install "keras-ensemblekit[hub]"'


def load_backbone(
    name: str, image_size: int | tuple[int, int] = DEFAULT_IMAGE_SIZE, *, pretrained: bool = True
) -> keras.Model:
    """Build a model from RGB pixels in 0..255 to an embedding, including its normalization.

    Args:
        name: A short name, such as `"dinov2-small"`, `"siglip2-base"`, `"efficientnet-b0"` or
            `"mobilenetv3-large"`; a DINOv2, ViT, SigLIP or timm model on Hugging Face, such as
            `"hf://timm/resnet18.a1_in1k"`, optionally followed by `@REVISION`; a directory with
            such a model's files; or a `keras.applications` name, such as `"DenseNet201"`. With
            the `[hub]` extra, also a keras-hub preset.
        image_size: The height and width, as one integer or a pair.
        pretrained: `False` gives random weights. A failed download never does.

    Returns:
        A model of built-in Keras layers. Its input is channels-last whatever Keras's default is.

    Example:
        >>> load_backbone("MobileNetV3Small", (64, 96), pretrained=False).output_shape
        (None, 576)
    """
    size = image_size if isinstance(image_size, tuple) else (image_size, image_size)
    return build_backbone(name, size, pretrained=pretrained, pooled=False)


def build_backbone(
    name: str, image_size: tuple[int, int], *, pretrained: bool, pooled: bool, frozen: bool = False
) -> keras.Model:
    """Build a backbone.

    Args:
        name: A name that `load_backbone` accepts.
        image_size: The images' `(height, width)`.
        pretrained: `False` gives random weights.
        pooled: Whether to output the pooled stages instead of the network's original embedding.
        frozen: Whether the model is never trained, which allows folding its layers.
    """
    images = keras.Input((*(check_integer("image_size", size) for size in image_size), 3))
    spec = get_backbone_spec(name)
    min_size = spec.size_multiple
    check_argument(min(image_size) >= min_size, "image_size", f"at least {min_size}", image_size)
    options = BuildOptions(pretrained=pretrained, frozen=frozen)
    with _explain_errors(name), _use_channels_last():
        network = spec.build(spec.normalization.apply(images), options)
        if pretrained and spec.convert_weights is not None:
            for layer, weights in spec.convert_weights(network.weight_sources, image_size).items():
                layer.set_weights(weights)
    embedding = pool_stages(network, spec.pooled_statistics) if pooled else network.embedding
    return keras.Model(images, embedding, name="backbone")


def get_backbone_spec(name: str) -> BackboneSpec:
    """Return the spec of the backbone `name`, without building it or downloading its weights.

    Raises:
        InputError: If `name` refers to no supported backbone.
    """
    with _explain_errors(name):
        if application := applications.list_applications().get(name.lower()):
            return applications.create_application_spec(application)
        if files := hub.find_model_files(name):
            for create_spec in _SPEC_FACTORIES:
                if spec := create_spec(files):
                    return spec
        return _get_preset_spec(name, is_location=files is not None or "/" in name)


def _get_preset_spec(name: str, *, is_location: bool) -> BackboneSpec:
    keras_hub = import_keras_hub()
    if keras_hub is not None and (is_location or name in keras_hub.models.Backbone.presets):
        return create_preset_spec(keras_hub, name)
    if is_location:
        raise InputError(
            f"{name} has no {hub.CONFIG_FILE_NAME} of a built-in architecture: DINOv2, ViT, "
            "SigLIP, or timm's ResNet, DenseNet, EfficientNet or MobileNetV3. For the others "
            f"that keras-hub converts, {_INSTALL_KERAS_HUB}"
        )
    presets = [] if keras_hub is None else list(keras_hub.models.ImageClassifier.presets)
    nearest_names = ", ".join(_find_nearest_names(name, presets))
    advice = f" For keras-hub presets, {_INSTALL_KERAS_HUB}" if keras_hub is None else ""
    raise InputError(
        f"No model or directory is named {name!r}. The nearest names are {nearest_names}.{advice}"
    )


def _find_nearest_names(name: str, presets: list[str]) -> list[str]:
    application_names = [item.name for item in applications.list_applications().values()]
    known_names = [CNN, *hub.SHORT_NAMES, *_SUGGESTED_HUB_NAMES, *application_names, *presets]
    names_by_stem = {
        known_name.rpartition("/")[2].partition(".")[0].lower(): known_name
        for known_name in reversed(known_names)
    }
    stems = difflib.get_close_matches(name.lower(), names_by_stem, n=4, cutoff=0.4)
    return [names_by_stem[stem] for stem in stems] or known_names[:2]


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Keras raises a bare Exception for a failed download.
        raise InputError(
            f"Cannot load {name} ({type(error).__name__}: {get_first_line(error)}). "
            "Check the name, the image size, and that the weights are complete or can be "
            'downloaded. `model="cnn"` needs no weights.'
        ) from error


@contextmanager
def _use_channels_last() -> Iterator[None]:
    """Override Keras's default data format, which layers read when they are created."""
    default_format = keras.config.image_data_format()
    keras.config.set_image_data_format("channels_last")
    try:
        yield
    finally:
        keras.config.set_image_data_format(default_format)
