"""Resolve the `augmentation` argument, and check it against the pixels before training."""

import numpy as np

from keras_ensemblekit.augment.augmenters import AnyAugmentation, Augmenter, create_augmenter
from keras_ensemblekit.augment.config import PRESETS, UINT8_RANGE, Range
from keras_ensemblekit.augment.layers.augmentation import Augmentation
from keras_ensemblekit.augment.layers.base import RandomImageLayer
from keras_ensemblekit.augment.value_range import create_mismatch_error
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.errors import InputError, check_choice
from keras_ensemblekit.models.user_code import import_function
from keras_ensemblekit.training.estimators.batching import BatchLoader, select_images
from keras_ensemblekit.utils.references import is_file_reference

_COMMON_RANGES = [(0, 1), (-1, 1), UINT8_RANGE]
_MIN_RANGE_FRACTION = 1 / 50  # Of a layer's `value_range` that the pixels must span.
_MAX_SCALE_CHANGE = 20


def resolve_augmenter(augmentation: AnyAugmentation | None, examples: Examples) -> Augmenter | None:
    """Return the augmenter for the images of `examples`.

    A preset takes its range from the pixels. A layer with an explicit `value_range` must match
    them, because it would clip them otherwise.
    """
    if augmentation is None:
        return None
    low, high = _compute_pixel_range(examples)
    enclosing_ranges = (ends for ends in _COMMON_RANGES if ends[0] <= low and high <= ends[1])
    value_range = next(enclosing_ranges, (low, high))
    if isinstance(augmentation, str) and is_file_reference(augmentation):
        augmentation = import_function(augmentation)
    if isinstance(augmentation, str):
        check_choice("augmentation", augmentation, PRESETS)
        augmentation = Augmentation.from_preset(augmentation, value_range=value_range)
    elif isinstance(augmentation, RandomImageLayer):
        overrides: dict[str, object] = (
            {"data_format": "channels_last"} if examples.is_decoded else {}
        )
        start, end = augmentation.value_range
        if low < start or high > end or high - low < (end - start) * _MIN_RANGE_FRACTION:
            if (start, end) != UINT8_RANGE:
                raise create_mismatch_error((low, high), augmentation.value_range)
            overrides["value_range"] = value_range  # The default follows the pixels.
        if overrides:
            augmentation = type(augmentation).from_config(augmentation.get_config() | overrides)
    return create_augmenter(augmentation, value_range)


def check_keeps_scale(loader: BatchLoader) -> None:
    """Reject a user-defined augmentation that rescales, since validation would not."""
    if loader.augmentation is None or loader.augmentation.augmentation_config is not None:
        return
    indices = loader.get_probe_indices()
    before = select_images(loader[indices])
    after = select_images(loader.get_training_batch(indices, np.random.default_rng(0))[0])
    magnitudes = [np.abs(pixels.astype("float32")).mean() for pixels in (before, after)]
    if min(magnitudes) > 0 and max(magnitudes) > _MAX_SCALE_CHANGE * min(magnitudes):
        raise InputError(
            f"`augmentation` maps pixels in {before.min():.3g}..{before.max():.3g} to "
            f"{after.min():.3g}..{after.max():.3g}, but validation and prediction do not apply "
            "it. Move the rescaling or normalization into the model."
        )


def _compute_pixel_range(examples: Examples) -> Range:
    images = select_images(examples.inputs)
    if examples.is_decoded:
        return UINT8_RANGE
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in images.iter_chunks()], float)
    return extremes.min(), extremes.max()
