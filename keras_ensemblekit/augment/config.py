"""The validated, hashable settings of the augmentation layers. Imports neither Keras nor NumPy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, Self

from keras_ensemblekit.errors import (
    check_argument,
    check_choice,
    check_integer,
    check_number,
    check_range,
)

type Range = tuple[float, float]
type Magnitude = float | Sequence[float]  # A range as an argument: one number, or (low, high).

DISABLED: Range = (0.0, 0.0)
UNIT_ASPECT: Range = (1.0, 1.0)
UINT8_RANGE: Range = (0.0, 255.0)

PRESETS: dict[str, dict[str, Any]] = {
    "light": {"flip": "horizontal", "translation": 0.08, "zoom": 0.12, "brightness": 0.08},
    "geometric": {"flip": "horizontal", "rotation": 40 / 360, "translation": 0.2, "zoom": 0.2},
    "strong": {
        "flip": "horizontal_and_vertical",
        "crop": 250 / 331,
        "saturation": 1.0,
        "brightness": 0.5,
        "contrast": 0.5,
        "hue": 0.5,
        "erasing": 0.3,
    },
    "trivial": {"trivial": True, "fill_mode": "constant"},
}

_FLIP_MODES = [None, "horizontal", "vertical", "horizontal_and_vertical"]
_FILL_MODES = ["reflect", "nearest", "wrap", "constant"]
_MIN_CROP = 0.01
_MAX_ASPECT = 100
_MAX_BOX_COUNT = 64
# A stored run compares its config with the current one, so later keys are omitted at their default.
_OPTIONAL_CONFIG_KEYS = ("aspect", "quarter_turns", "trivial", "mixup", "cutmix")


@dataclass(frozen=True, kw_only=True)
class ErasingConfig:
    """The arguments of `RandomErasing`. The field names are public, and are stored in files."""

    probability: float
    scale: Range = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    count: int = 1
    fill_value: tuple[float, ...] | str = (0.0,)

    @classmethod
    def from_arguments(
        cls,
        *,
        probability: float,
        scale: Sequence[float],
        ratio: Sequence[float],
        count: int,
        fill_value: Magnitude | str,
    ) -> Self:
        """Validate the arguments of `RandomErasing`."""
        config = cls(
            probability=_check_probability("probability", probability),
            scale=check_range("scale", scale, 0, 1),
            ratio=check_range("ratio", ratio, 0),
            count=check_integer("count", count, 1, _MAX_BOX_COUNT),
            fill_value=_check_fill_value(fill_value),
        )
        check_argument(scale[1] > 0, "scale", "above 0", scale)
        check_argument(ratio[0] > 0, "ratio", "above 0", ratio)
        return config

    def get_config(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig:
    """The arguments of `Augmentation`. The field names are public, and are stored in files."""

    value_range: Range = UINT8_RANGE
    flip: str = ""
    rotation: Range = DISABLED
    translation: Range = DISABLED
    zoom: Range = DISABLED
    shear: Range = DISABLED
    crop: float | Range = 1.0
    brightness: Range = DISABLED
    contrast: Range = DISABLED
    saturation: Range = DISABLED
    hue: Range = DISABLED
    warmth: Range = DISABLED
    erasing: ErasingConfig | None = None
    fill_mode: str = "reflect"
    aspect: Range = UNIT_ASPECT
    quarter_turns: bool = False
    trivial: bool = False
    mixup: float = 0.0
    cutmix: float = 0.0

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Validate arguments of `Augmentation`."""
        return cls(**{name: _VALIDATORS[name](name, value) for name, value in arguments.items()})

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        return cls.from_arguments(**get_preset_arguments(name, **overrides))

    def get_config(self) -> dict[str, Any]:
        config = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name not in _OPTIONAL_CONFIG_KEYS or getattr(self, field.name) != field.default
        }
        erasing = self.erasing and self.erasing.get_config()
        return {**config, "flip": self.flip or None, "erasing": erasing}

    @cached_property
    def has_random_crop_size(self) -> bool:
        return isinstance(self.crop, tuple) or self.aspect != UNIT_ASPECT

    @cached_property
    def is_axis_aligned(self) -> bool:
        """Whether each output row is sampled along one input row."""
        is_tilted = self.rotation != DISABLED or self.shear != DISABLED
        return not (is_tilted or self.quarter_turns or self.trivial)

    @cached_property
    def always_interpolates(self) -> bool:
        """Whether every image is sampled between its pixels."""
        has_crop = self.crop != 1 or self.has_random_crop_size
        return has_crop or {self.rotation, self.shear, self.zoom} != {DISABLED}

    @cached_property
    def resamples(self) -> bool:
        """Whether there is a geometric transform other than a flip."""
        return not self.is_axis_aligned or self.always_interpolates or self.translation != DISABLED

    @cached_property
    def moves_pixels(self) -> bool:
        return bool(self.flip) or self.resamples or self.mixes_images

    @cached_property
    def mixes_channels(self) -> bool:
        return {self.saturation, self.hue, self.warmth} != {DISABLED}

    @cached_property
    def has_color_matrix(self) -> bool:
        return self.mixes_channels or {self.brightness, self.contrast} != {DISABLED}

    @cached_property
    def has_noise_fill(self) -> bool:
        return self.erasing is not None and self.erasing.fill_value == "noise"

    @cached_property
    def mixes_images(self) -> bool:
        return self.mixup > 0 or self.cutmix > 0

    @cached_property
    def infers_value_range(self) -> bool:
        """Whether `value_range` is the default, and the result depends on it."""
        has_fill = self.erasing is not None and self.erasing.fill_value != (0.0,)
        uses_range = self.resamples or self.has_color_matrix or has_fill
        return uses_range and self.value_range == UINT8_RANGE


def get_preset_arguments(name: str, **overrides: Any) -> dict[str, Any]:
    """Return the `Augmentation` arguments of a preset, updated with `overrides`."""
    check_choice("name", name, PRESETS)
    return {**PRESETS[name], **overrides}


def check_value_range(name: str, value_range: Sequence[float]) -> Range:
    low, high = check_range(name, value_range)
    check_argument(low < high, name, "a pair (low, high) with low < high", value_range)
    return low, high


def _check_magnitude(name: str, magnitude: Magnitude) -> Range:
    if isinstance(magnitude, Sequence):
        return check_range(name, magnitude, -1, 1)
    limit = check_number(name, magnitude, 0, 1)
    return -limit, limit


def _check_probability(name: str, probability: float) -> float:
    return check_number(name, probability, 0, 1)


def _check_boolean(name: str, value: bool) -> bool:
    check_choice(name, value, [True, False])
    return bool(value)


def _check_flip(name: str, flip: str | None) -> str:
    check_choice(name, flip, _FLIP_MODES)
    return flip or ""


def _check_fill_mode(name: str, fill_mode: str) -> str:
    check_choice(name, fill_mode, _FILL_MODES)
    return fill_mode


def _check_crop(name: str, crop: Magnitude) -> float | Range:
    check = check_range if isinstance(crop, Sequence) else check_number
    return check(name, crop, _MIN_CROP, 1)


def _check_aspect(name: str, aspect: Magnitude) -> Range:
    if isinstance(aspect, Sequence):
        return check_range(name, aspect, 1 / _MAX_ASPECT, _MAX_ASPECT)
    limit = check_number(name, aspect, 1, _MAX_ASPECT)
    return 1 / limit, limit


def _check_erasing(name: str, erasing: float | ErasingConfig | None) -> ErasingConfig | None:
    if erasing is None:
        return None
    if not isinstance(erasing, ErasingConfig):
        erasing = ErasingConfig(probability=_check_probability(name, erasing))
    return erasing if erasing.probability else None


def _check_fill_value(fill_value: Magnitude | str) -> tuple[float, ...] | str:
    expected = 'a number, one number per channel, "color" or "noise"'
    if isinstance(fill_value, str):
        check_argument(fill_value in ("color", "noise"), "fill_value", expected, fill_value)
        return fill_value
    # Arrays are detected without importing NumPy, which would slow down `--help`.
    python_value = fill_value.tolist() if hasattr(fill_value, "tolist") else fill_value
    values = list(python_value) if isinstance(python_value, Sequence) else [python_value]
    are_numbers = all(isinstance(value, Real) and math.isfinite(value) for value in values)
    check_argument(values and are_numbers, "fill_value", expected, fill_value)
    return tuple(map(float, values))


_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "value_range": check_value_range,
    "flip": _check_flip,
    "crop": _check_crop,
    "aspect": _check_aspect,
    "erasing": _check_erasing,
    "fill_mode": _check_fill_mode,
    **dict.fromkeys(["rotation", "translation", "zoom", "shear"], _check_magnitude),
    **dict.fromkeys(["brightness", "contrast", "saturation", "hue", "warmth"], _check_magnitude),
    **dict.fromkeys(["quarter_turns", "trivial"], _check_boolean),
    **dict.fromkeys(["mixup", "cutmix"], _check_probability),
}
