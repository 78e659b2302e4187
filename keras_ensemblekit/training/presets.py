"""The candidate lists behind `model="auto"` and `model="best"`. They are the same on any device.

Candidates are considered in order, so each list starts with a model that is always trained, and
continues by decreasing gain per second.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.models.defaults import CNN
from keras_ensemblekit.training.config import (
    CLASSIFIER_OPTIONS,
    FROZEN_AUGMENTATION_MESSAGE,
    NO_AUGMENTATION,
    ModelConfig,
    get_model_name,
)
from keras_ensemblekit.training.estimators.base import ModelFn
from keras_ensemblekit.training.image_statistics import ImageStatistics, measure_images
from keras_ensemblekit.training.selection_context import SelectionContext
from keras_ensemblekit.utils.references import is_file_reference, parse_reference

_PATCH_SIZE = 14  # Of DINOv2.
_MIN_PATCHES_PER_SIDE = 10
_MAX_PATCHES_PER_SIDE = 16
_TOTAL_PATCH_BUDGET = 280_000  # Over all images. It bounds the time of the embedding pass.
_FULL_SIZE = 224
_REDUCED_SIZE = 160
_MIN_FILE_SIZE_FOR_FULL_SIZE = 200
_MAX_IMAGE_COUNT_FOR_FULL_SIZE = 5000
_MAX_FILE_SIZE_FOR_CNN = 128
_MIN_FRACTION_OF_BASELINE_LOSS = 0.1


def _choose_transformer_size(statistics: ImageStatistics) -> int:
    """Return the largest size that the budget allows, and that the files have pixels for."""
    patch_count = min(
        math.isqrt(_TOTAL_PATCH_BUDGET // statistics.image_count),
        math.ceil(statistics.median_size / _PATCH_SIZE),
        _MAX_PATCHES_PER_SIDE,
    )
    return _PATCH_SIZE * max(patch_count, _MIN_PATCHES_PER_SIDE)


def _choose_convolutional_size(statistics: ImageStatistics) -> int:
    is_affordable = statistics.image_count <= _MAX_IMAGE_COUNT_FOR_FULL_SIZE
    has_detail = statistics.median_size >= _MIN_FILE_SIZE_FOR_FULL_SIZE
    return _FULL_SIZE if is_affordable and has_detail else _REDUCED_SIZE


def _choose_full_size(statistics: ImageStatistics) -> int:
    return _FULL_SIZE


def _skip_if_loss_is_low(context: SelectionContext) -> str | None:
    predictions = context.predictions
    metric = predictions.task.loss_metric
    loss, baseline_loss = predictions.score(metric).value, predictions.constant_score(metric)
    if loss >= _MIN_FRACTION_OF_BASELINE_LOSS * baseline_loss:
        return None
    return f"the out-of-fold {metric} is already {loss / baseline_loss:.0%} of the baseline's"


def _skip_unless_images_are_small(context: SelectionContext) -> str | None:
    """A network from scratch beats pretrained ones only on images such as handwriting or icons."""
    if measure_images(context.images).median_size > _MAX_FILE_SIZE_FOR_CNN:
        return f"it helps only on images of up to {_MAX_FILE_SIZE_FOR_CNN} px"
    return _skip_if_loss_is_low(context)


def _create_linear_probe(model: str, **options: Any) -> ModelConfig:
    return ModelConfig(name=f"frozen {model}", model=model, freeze=True, **options)


def _create_fine_tuned(model: str, **options: Any) -> ModelConfig:
    return ModelConfig(name=model, model=model, flip_at_test_time=True, screening=True, **options)


_FROZEN_EFFICIENTNET = _create_linear_probe(
    "efficientnet-b0",
    size_rule=_choose_convolutional_size,
    screening=True,
    condition=_skip_if_loss_is_low,
)
_CNN = ModelConfig(name=CNN, model=CNN, screening=True, condition=_skip_unless_images_are_small)

PRESETS: dict[str, tuple[ModelConfig, ...]] = {
    "auto": (
        _create_linear_probe("dinov2-small", size_rule=_choose_transformer_size),
        _FROZEN_EFFICIENTNET,
        _CNN,
    ),
    "best": (
        _create_linear_probe("dinov2-small", size_rule=_choose_full_size, flip_at_test_time=True),
        _FROZEN_EFFICIENTNET,
        replace(_CNN, epochs=30, trivial_augment=True),
        _create_linear_probe("dinov2-base", size_rule=_choose_full_size, screening=True),
        _create_linear_probe("siglip2-base", image_size=_FULL_SIZE, screening=True),
        _create_fine_tuned("mobilenetv3-large", size_rule=_choose_full_size, epochs=10),
        _create_fine_tuned("dinov2-small", size_rule=_choose_full_size),
    ),
}


def create_model_configs(
    models: Sequence[str | ModelFn], freeze: bool, options: Mapping[str, Any]
) -> list[ModelConfig]:
    """Expand the presets in `models`, and apply the user's options to every model.

    Args:
        models: What `train` takes as `model`.
        freeze: Whether to freeze the pretrained networks that `models` names individually.
        options: A value or `None` for each of `MODEL_OPTIONS`.
    """
    check_argument(models, "model", "at least one model", models)
    overrides = {name: value for name, value in options.items() if value is not None}
    configs = [config for model in models for config in _expand_model(model, freeze, overrides)]
    named_configs = (_create_config(model, freeze) for model in models if not _is_preset(model))
    if freeze and not any(config.freeze for config in named_configs):
        raise InputError("`freeze` needs a pretrained network. Name one with `model`.")
    names = [config.name for config in configs]
    if repeated_name := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"`model` names {repeated_name} twice. Each model needs a unique name.")
    _check_overrides_apply(configs, overrides)
    return configs


def includes_preset(configs: Sequence[ModelConfig], preset: str) -> bool:
    """Return whether `configs` has every candidate of `preset`."""
    return {candidate.name for candidate in PRESETS[preset]} <= {config.name for config in configs}


def format_option_names(names: Sequence[str], overrides: Mapping[str, Any]) -> str:
    """Return those of `names` that are in `overrides`, for a message."""
    return ", ".join(f"`{name}`" for name in names if name in overrides)


def _is_preset(model: str | ModelFn) -> bool:
    return isinstance(model, str) and model in PRESETS


def _expand_model(
    model: str | ModelFn, freeze: bool, overrides: dict[str, Any]
) -> list[ModelConfig]:
    configs = PRESETS[str(model)] if _is_preset(model) else [_create_config(model, freeze)]
    return [replace(config, **overrides, overrides=overrides) for config in configs]


def _create_config(model: str | ModelFn, freeze: bool) -> ModelConfig:
    if is_file_reference(model):
        parse_reference(str(model))  # Rejects a missing file.
    config = ModelConfig(name=get_model_name(model), model=model)
    if freeze and config.is_pretrained:
        return replace(config, name=f"frozen {config.name}", freeze=True)
    return config


def _check_overrides_apply(configs: Sequence[ModelConfig], overrides: dict[str, Any]) -> None:
    """Reject an option that none of the models can use."""
    is_augmented = overrides.get("augmentation") not in (None, NO_AUGMENTATION)
    if is_augmented and all(config.freeze for config in configs):
        raise InputError(FROZEN_AUGMENTATION_MESSAGE)
    if "batch_norm" in overrides and all(config.model != CNN for config in configs):
        raise InputError('`batch_norm` is an option of `model="cnn"` only.')
    names = format_option_names(CLASSIFIER_OPTIONS, overrides)
    if names and all(config.is_user_defined for config in configs):
        raise InputError(f"A user-defined model sets these in its function, so omit {names}.")
