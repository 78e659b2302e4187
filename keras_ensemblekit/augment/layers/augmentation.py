"""The `Augmentation` layer."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Self

import keras

from keras_ensemblekit.augment.config import AugmentationConfig, Magnitude, get_preset_arguments
from keras_ensemblekit.augment.layers.base import RandomImageLayer
from keras_ensemblekit.augment.layers.random_erasing import RandomErasing


@keras.saving.register_keras_serializable("keras_ensemblekit")
class Augmentation(RandomImageLayer):
    """Applies geometric, color, erasing and mixing transforms in one pass over each image.

    The parameters of every transform are sampled for each image. A magnitude `a` means the range
    (-a, a), and a pair is the range itself. Each argument is also an attribute.

    Inside a model, the layer is active only in `fit`. When it is called directly or in
    `dataset.map`, it is always active. An explicit `training` argument takes precedence. `mixup`
    and `cutmix` change the labels, so they cannot be used inside a model: call
    `layer(images, labels)` or `transform(images, labels)`.

    Args:
        flip: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`. Each flip has a
            probability of 0.5.
        quarter_turns: Whether to rotate each image by 0, 90, 180 or 270 degrees.
        rotation: The counterclockwise angle, as a fraction of 360 degrees.
        translation: The shift right and down, as a fraction of the image size. Without rotation,
            zoom, shear or a crop, it is rounded to whole pixels, which avoids interpolation.
        zoom: The field of view is multiplied by `1 + zoom`, so a negative value zooms in.
        shear: The shift along each axis for each pixel along the other.
        crop: The fraction of the height and width that is cropped at a random position, and
            resized back. With a pair (low, high), the area is uniform from low² to high².
        aspect: The crop's aspect ratio divided by the image's. A number `a` means the range
            (1 / a, a). A crop that exceeds the image is scaled down to fit.
        trivial: Whether each image gets one of TrivialAugment's 14 operations, at a random
            strength.
        brightness: The value added, as a fraction of `value_range`.
        contrast: The distance from each channel's mean is multiplied by `1 + contrast`.
        saturation: The distance from grayscale is multiplied by `1 + saturation`.
        hue: The hue rotation, as a fraction of 180 degrees, as in `keras.layers.RandomHue`.
        warmth: Red is multiplied by `1 + warmth`, and blue by `1 - warmth`.
        erasing: A probability, or a `RandomErasing` whose settings are used.
        mixup: The probability that an image is blended with another of its batch.
        cutmix: The probability that an image gets a box from another of its batch. No image gets
            both, unless `mixup + cutmix` exceeds 1.
        fill_mode: How pixels outside the image are filled: `"reflect"`, `"nearest"`, `"wrap"`, or
            `"constant"` for the low end of `value_range`.
        value_range: The (low, high) of the pixel values, to which the results are clipped. The
            default adapts to rescaled pixels, such as 0..1 or -1..1.
        data_format: `"channels_last"` or `"channels_first"`. By default, Keras's setting.
        seed: The random seed, which makes a single-process run reproducible.
        **kwargs: Arguments of `keras.Layer`, such as `name` and `dtype`.

    Input and output shape:
        `(height, width, channels)` or `(batch, height, width, channels)`.

    Example:
        >>> import numpy as np
        >>> layer = Augmentation(crop=(0.5, 1.0), flip="horizontal", cutmix=1.0)
        >>> images, labels = layer.transform(np.zeros((4, 32, 32, 3), "uint8"), np.eye(4))
        >>> images.shape, labels.sum(axis=1).round(6).tolist()
        ((4, 32, 32, 3), [1.0, 1.0, 1.0, 1.0])
    """

    def __init__(
        self,
        *,
        flip: str | None = None,
        quarter_turns: bool = False,
        rotation: Magnitude = 0.0,
        translation: Magnitude = 0.0,
        zoom: Magnitude = 0.0,
        shear: Magnitude = 0.0,
        crop: Magnitude = 1.0,
        aspect: Magnitude = 1.0,
        trivial: bool = False,
        brightness: Magnitude = 0.0,
        contrast: Magnitude = 0.0,
        saturation: Magnitude = 0.0,
        hue: Magnitude = 0.0,
        warmth: Magnitude = 0.0,
        erasing: float | RandomErasing | None = None,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        fill_mode: str = "reflect",
        value_range: Sequence[float] = (0, 255),
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(value_range, data_format, seed, **kwargs)
        self.flip = flip
        self.quarter_turns = quarter_turns
        self.rotation = rotation
        self.translation = translation
        self.zoom = zoom
        self.shear = shear
        self.crop = crop
        self.aspect = aspect
        self.trivial = trivial
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue
        self.warmth = warmth
        # Only its settings are kept: as a sublayer, it would add its seed state to the model.
        self.erasing = (
            erasing.augmentation_config.erasing if isinstance(erasing, RandomErasing) else erasing
        )
        self.mixup = mixup
        self.cutmix = cutmix
        self.fill_mode = fill_mode
        self._create_augmentation_config()  # Validate the arguments now, not at the first call.

    def _create_augmentation_config(self) -> AugmentationConfig:
        arguments = {field.name: getattr(self, field.name) for field in fields(AugmentationConfig)}
        return AugmentationConfig.from_arguments(**arguments)

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """Create a layer from a preset.

        Args:
            name: `"light"`, `"geometric"`, `"strong"` or `"trivial"`.
            **overrides: Arguments of the layer, which replace or extend the preset's.

        Returns:
            The layer.

        Example:
            >>> Augmentation.from_preset("strong", hue=0.1).hue
            0.1
        """
        return cls(**get_preset_arguments(name, **overrides))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.augmentation_config.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # With a seed, the temporary layer does not advance the global generator.
        erasing = config["erasing"] and RandomErasing(**config["erasing"], seed=0)
        return cls(**{**config, "erasing": erasing})
