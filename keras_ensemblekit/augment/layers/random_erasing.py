"""The `RandomErasing` layer."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_ensemblekit.augment.config import AugmentationConfig, ErasingConfig
from keras_ensemblekit.augment.layers.base import RandomImageLayer


@keras.saving.register_keras_serializable("keras_ensemblekit")
class RandomErasing(RandomImageLayer):
    """Fills random rectangles of each image during training (Zhong et al., 2017).

    Inside a model, the layer is active only in `fit`. When it is called directly or in
    `dataset.map`, it is always active. An explicit `training` argument takes precedence. Each
    argument is also an attribute.

    Args:
        probability: The probability that an image is erased.
        scale: The range of a box's area, as a fraction of the image's.
        ratio: The range of a box's height divided by its width. If no such box fits in the image,
            the box keeps its area and gets the nearest ratio that fits.
        count: The number of boxes in an erased image.
        fill_value: A number, one number per channel, `"color"` for a random color for each box,
            or `"noise"` for a random value for each pixel. It is clipped to `value_range`.
        value_range: The (low, high) of the pixel values. The default adapts to rescaled pixels,
            such as 0..1 or -1..1.
        data_format: `"channels_last"` or `"channels_first"`. By default, Keras's setting.
        seed: The random seed, which makes a single-process run reproducible.
        **kwargs: Arguments of `keras.Layer`, such as `name` and `dtype`.

    Input and output shape:
        `(height, width, channels)` or `(batch, height, width, channels)`.

    Example:
        >>> import numpy as np
        >>> RandomErasing(1.0).transform(np.full((8, 32, 32, 3), 255, "uint8")).min().item()
        0
    """

    def __init__(
        self,
        probability: float = 0.5,
        *,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        count: int = 1,
        fill_value: float | Sequence[float] | str = 0.0,
        value_range: Sequence[float] = (0, 255),
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(value_range, data_format, seed, **kwargs)
        self.probability = probability
        self.scale = scale
        self.ratio = ratio
        self.count = count
        self.fill_value = fill_value
        self._create_erasing_config()  # Validate the arguments now, not at the first call.

    def _create_erasing_config(self) -> ErasingConfig:
        return ErasingConfig.from_arguments(
            probability=self.probability,
            scale=self.scale,
            ratio=self.ratio,
            count=self.count,
            fill_value=self.fill_value,
        )

    def _create_augmentation_config(self) -> AugmentationConfig:
        erasing = self._create_erasing_config()
        return AugmentationConfig.from_arguments(value_range=self.value_range, erasing=erasing)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._create_erasing_config().get_config()}
