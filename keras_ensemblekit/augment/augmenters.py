"""One interface for every type of `augmentation=` argument. Only a layer needs Keras."""

import copy
import inspect
import pickle
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from keras_ensemblekit.augment.arrays import Array
from keras_ensemblekit.augment.config import PRESETS, UINT8_RANGE, AugmentationConfig, Range
from keras_ensemblekit.augment.ops import host
from keras_ensemblekit.errors import InputError, check_argument, check_choice

if TYPE_CHECKING:
    import keras

# The name of a preset, a Keras layer, an Albumentations transform, or a function of a batch.
type AnyAugmentation = str | Callable[..., Any]

_SEED_LIMIT = 2**31
_MIXING_LAYER_NAMES = {"MixUp", "CutMix", "Mosaic", "FourierMix"}  # In Keras and keras-cv.


class AugmentedBatch(NamedTuple):
    """The result of an `Augmenter`.

    Attributes:
        images: The augmented pixels.
        mixing_weights: If images were mixed, the weight of each input image (column) in each
            output image (row).
        labels: The new labels, if a user-defined function returned them.
    """

    images: Array
    mixing_weights: np.ndarray | None = None
    labels: np.ndarray | None = None


class Augmenter(ABC):
    """Augments a batch on the host. Where possible, the result depends only on `rng`."""

    augmentation_config: AugmentationConfig | None = None  # For a preset or a built-in layer.
    source: str = ""  # The source code of a function, if it is available.

    def __call__(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        batch = self._augment_batch(images, labels, rng)
        if batch.images.shape != images.shape:
            raise InputError(
                "`augmentation` must keep the shape of a batch, because validation and prediction "
                f"use images without it. Received: {batch.images.shape} for an input of shape "
                f"{images.shape}"
            )
        if self.augmentation_config is None:  # Every batch must have the same dtype.
            batch = batch._replace(images=batch.images.astype("float32", copy=False))
        return batch

    @abstractmethod
    def _augment_batch(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        """Augment a batch without modifying `images` or `labels`."""


def create_augmenter(augmentation: AnyAugmentation, value_range: Range = UINT8_RANGE) -> Augmenter:
    """Wrap `augmentation`. A preset and Albumentations get the data's `value_range`."""
    if isinstance(augmentation, Augmenter):
        return augmentation
    if isinstance(augmentation, str):
        check_choice("augmentation", augmentation, PRESETS)
        return _PresetAugmenter(
            AugmentationConfig.from_preset(augmentation, value_range=value_range)
        )
    expected = "the name of a preset, a layer, an Albumentations transform or a function"
    is_valid = callable(augmentation) and not isinstance(augmentation, type)
    check_argument(is_valid, "augmentation", expected, augmentation)
    if _get_augmentation_config(augmentation) is not None:
        return _BuiltInLayerAugmenter(augmentation)
    if _is_instance_of(augmentation, "keras", "Layer"):
        return _KerasLayerAugmenter(augmentation)
    if _is_instance_of(augmentation, "albumentations", "BaseCompose", "BasicTransform"):
        return _AlbumentationsAugmenter(augmentation, value_range)
    return _FunctionAugmenter(augmentation)


def _get_augmentation_config(layer: object) -> AugmentationConfig | None:
    config = getattr(layer, "augmentation_config", None)
    return config if isinstance(config, AugmentationConfig) else None


def _is_instance_of(value: object, package: str, *class_names: str) -> bool:
    """Check the type without importing `package`, which an instance's creator has imported."""
    module = sys.modules.get(package)
    if module is None:
        return False
    return isinstance(value, tuple(getattr(module, name) for name in class_names))


def _create_identity_labels(images: Array) -> np.ndarray:
    """Return one-hot labels that identify each image. Mixing turns them into the weights."""
    return np.eye(len(images), dtype="float32")


def _convert_to_numpy(values: Array) -> np.ndarray:
    keras = sys.modules.get("keras")
    if keras is not None and keras.ops.is_tensor(values):
        return keras.ops.convert_to_numpy(values)
    return np.asarray(values)


class _PresetAugmenter(Augmenter):
    augmentation_config: AugmentationConfig

    def __init__(self, config: AugmentationConfig) -> None:
        self.augmentation_config = config

    def _augment_batch(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        config = self.augmentation_config
        identity_labels = _create_identity_labels(images) if config.mixes_images else None
        return AugmentedBatch(*host.augment_batch(config, images, identity_labels, rng))


class _BuiltInLayerAugmenter(Augmenter):
    augmentation_config: AugmentationConfig

    def __init__(self, layer: "keras.Layer") -> None:
        self.layer = layer
        self.augmentation_config = layer.augmentation_config

    def _augment_batch(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        if not self.augmentation_config.mixes_images:
            return AugmentedBatch(self.layer.transform(images, rng=rng))
        images, weights = self.layer.transform(images, _create_identity_labels(images), rng=rng)
        return AugmentedBatch(images, _convert_to_numpy(weights))


class _KerasLayerAugmenter(Augmenter):
    def __init__(self, layer: "keras.Layer") -> None:
        from keras_ensemblekit import backend

        sublayers = backend.flatten_layers(layer)
        self.layer = layer
        self.classes = {type(sublayer).__name__: type(sublayer) for sublayer in sublayers}
        self.mixes_images = any(map(self._is_mixing_layer, sublayers))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the classes too, because Keras pickles a layer with only their names."""
        return self._unpickle_layer, (pickle.dumps(self.layer), self.classes)

    @classmethod
    def _unpickle_layer(cls, pickled_layer: bytes, classes: dict[str, type]) -> Self:
        import keras

        with keras.saving.custom_object_scope(classes):
            return cls(pickle.loads(pickled_layer))

    @staticmethod
    def _is_mixing_layer(layer: "keras.Layer") -> bool:
        if config := _get_augmentation_config(layer):
            return config.mixes_images
        return any(base.__name__ in _MIXING_LAYER_NAMES for base in type(layer).__mro__)

    def _augment_batch(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        for variable in self.layer.variables:
            if variable.name == "seed_generator_state":
                state = rng.integers(_SEED_LIMIT, size=variable.shape)
                variable.assign(state.astype(variable.dtype))
        images = images.astype("float32")
        if not self.mixes_images:
            return AugmentedBatch(_convert_to_numpy(self.layer(images, training=True)))
        inputs = {"images": images, "labels": _create_identity_labels(images)}
        outputs = self.layer(inputs, training=True)
        weights = _convert_to_numpy(outputs["labels"]).astype("float32")
        return AugmentedBatch(_convert_to_numpy(outputs["images"]), weights)


class _AlbumentationsAugmenter(Augmenter):
    def __init__(self, transform: Any, value_range: Range) -> None:
        self.transform = copy.deepcopy(transform)  # It is reseeded for each batch.
        self.value_range = value_range

    def _augment_batch(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        if images.dtype == np.uint8:
            return AugmentedBatch(self._transform_images(images, rng))
        low, high = self.value_range  # Albumentations expects floats in 0..1.
        unit_images = (images.astype("float32") - low) / (high - low)
        return AugmentedBatch(low + (high - low) * self._transform_images(unit_images, rng))

    def _transform_images(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Its `set_random_seed` would give every transform of a pipeline the same sequence.
        self.transform.set_random_state(rng, random.Random(int(rng.integers(_SEED_LIMIT))))
        return np.stack([np.asarray(self.transform(image=image)["image"]) for image in images])


class _FunctionAugmenter(Augmenter):
    """Calls `function(images)` or `function(images, labels)`, with `rng` if it takes one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        with suppress(OSError, TypeError):
            self.source = inspect.getsource(function)
        parameters = inspect.signature(function).parameters
        self.takes_rng = "rng" in parameters
        required_names = [
            name
            for name, parameter in parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and name != "rng"
        ]
        if len(required_names) > 2:
            raise InputError(
                "An `augmentation` function takes (images) or (images, labels), and optionally "
                f"`rng`. Received: a function that needs ({', '.join(required_names)})"
            )
        self.takes_labels = len(required_names) == 2 or "labels" in parameters

    def _augment_batch(
        self, images: Array, labels: np.ndarray, rng: np.random.Generator
    ) -> AugmentedBatch:
        images = images.astype("float32")  # A copy, in which arithmetic does not overflow.
        keywords = {"rng": rng} if self.takes_rng else {}
        if not self.takes_labels:
            return AugmentedBatch(_convert_to_numpy(self.function(images, **keywords)))
        result = self.function(images, labels.copy(), **keywords)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError(
                "An `augmentation` function that takes labels must return both, as "
                f"(images, labels). Received: {type(result).__name__}"
            )
        return AugmentedBatch(_convert_to_numpy(result[0]), labels=_convert_to_numpy(result[1]))
