"""The batches that a fold trains and validates on."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import keras
import numpy as np

from keras_ensemblekit import backend
from keras_ensemblekit.augment.augmenters import Augmenter
from keras_ensemblekit.data.examples import Examples, map_inputs
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.ensembles.inputs import KERAS_GRAYSCALE_WEIGHTS
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.models.prediction import round_up_to_replica_multiple, take_samples
from keras_ensemblekit.training.estimators.base import ArrayStore, Fold

# (inputs, targets), or (inputs, targets, sample_weight).
type Batch = tuple[Any, ...]

# Below this many values in a batch, the host finishes before a GPU has launched its kernels.
_MIN_VALUES_FOR_GPU = 1_000_000
_MAX_DEVICE_BYTES = 2**30  # Of the pixels that stay on a GPU.
_PROBE_SAMPLE_COUNT = 8
# A fold repeats up to this fraction of its samples in order to take the longest fold's steps.
_MAX_PADDING = 0.15


@dataclass(frozen=True)
class BatchLoader:
    """Reads `examples` in the form that one model takes. Indexing it gives unaugmented inputs.

    Attributes:
        examples: The samples of all folds.
        targets: Each sample's target, encoded for the model's loss.
        augmentation: Applied to the image input of training batches.
        is_grayscale: Whether decoded RGB pixels are converted to one channel.
        keeps_uint8: Whether decoded pixels stay uint8, because the model casts them on the device.
        is_flipped: Whether images are flipped horizontally.
    """

    examples: Examples
    targets: np.ndarray
    augmentation: Augmenter | None = None
    is_grayscale: bool = False
    keeps_uint8: bool = False
    is_flipped: bool = False

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, indices: np.ndarray) -> Any:
        inputs = take_samples(self.examples.inputs, indices)
        return self._convert_pixels(inputs[:, :, ::-1].copy() if self.is_flipped else inputs)

    def select_samples(self, indices: np.ndarray) -> Self:
        return replace(
            self, examples=self.examples.select_samples(indices), targets=self.targets[indices]
        )

    def get_probe_indices(self) -> np.ndarray:
        """Return a few evenly spaced sample indices, for checks and fingerprints."""
        count = round_up_to_replica_multiple(_PROBE_SAMPLE_COUNT)
        return np.linspace(0, len(self) - 1, count, dtype=int)

    def get_training_batch(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Return the augmented samples at `indices`, with their weights if they have any."""
        inputs = self._read_training_inputs(indices)
        targets = self.targets[indices]
        weights = self.examples.sample_weight
        weights = None if weights is None else weights[indices]
        if self.augmentation is not None:
            leaves = keras.tree.flatten(inputs)
            image_index = _find_image_input(inputs)
            images, mixing_weights, new_targets = self.augmentation(
                leaves[image_index], targets, rng
            )
            if mixing_weights is not None:
                targets, weights = _mix_targets(mixing_weights, targets, weights, rng)
                leaves = [
                    leaf if index == image_index else _mix_values(mixing_weights, leaf)
                    for index, leaf in enumerate(leaves)
                ]
            elif new_targets is not None:
                targets = _validate_new_targets(new_targets, targets)
            leaves[image_index] = images
            inputs = keras.tree.pack_sequence_as(inputs, leaves)
        batch = self._convert_pixels(inputs), targets
        return batch if weights is None else (*batch, weights)

    def _read_training_inputs(self, indices: np.ndarray) -> Any:
        """Return arrays, or a tensor if the rest of the work is faster on the GPU."""
        inputs = self.examples.inputs
        if not isinstance(inputs, LazyArray) or not self._can_use_gpu:
            return take_samples(inputs, indices)
        value_count = len(indices) * math.prod(inputs.shape[1:])
        if self.augmentation is not None and value_count < _MIN_VALUES_FOR_GPU:
            return inputs[indices]
        if inputs.dtype == np.uint8 and math.prod(inputs.shape) <= _MAX_DEVICE_BYTES:
            index_tensor = keras.ops.convert_to_tensor(indices.astype("int32"))
            return backend.gather_rows(self._device_pixels, index_tensor)
        batch = inputs[indices]
        return batch if self.augmentation is None else keras.ops.convert_to_tensor(batch)

    @cached_property
    def _can_use_gpu(self) -> bool:
        needs_host = self.augmentation is not None and self.augmentation.augmentation_config is None
        return not needs_host and _has_gpu_batches()

    @cached_property
    def _device_pixels(self) -> backend.Tensor:
        return keras.ops.convert_to_tensor(self.examples.single_input[:])

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, which depend on this process's device."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _convert_pixels(self, inputs: Any) -> Any:
        if not self.examples.is_decoded or (self.keeps_uint8 and not self.is_grayscale):
            return inputs
        if isinstance(inputs, np.ndarray):
            pixels, matmul = inputs.astype("float32", copy=False), np.matmul
        else:
            pixels, matmul = keras.ops.cast(inputs, "float32"), keras.ops.matmul
        if self.is_grayscale:
            return matmul(pixels, np.array(KERAS_GRAYSCALE_WEIGHTS, "float32")[:, None])
        return pixels


class TrainingBatches:
    """A fold's shuffled batches. Each depends only on the seed, its epoch and its index.

    All batches are full, so that one shape is compiled and BatchNormalization never gets a single
    sample. A fold that is slightly shorter than the longest takes the same number of steps, so
    that both have the same learning rate schedule and can share a compiled step. The first
    samples of an epoch are repeated to fill it.
    """

    def __init__(self, loader: BatchLoader, fold: Fold, batch_size: int, seed: int) -> None:
        self.loader = loader
        self.batch_size = batch_size
        self.seed = seed
        self.current_epoch = 0
        self._indices = fold.training_indices
        sample_count = len(self._indices)
        if fold.max_training_count <= (1 + _MAX_PADDING) * sample_count:
            sample_count = fold.max_training_count
        size = round_up_to_replica_multiple(min(batch_size, len(self._indices)))
        self._shape = (math.ceil(sample_count / size), size)
        self.get_epoch_indices = lru_cache(maxsize=2)(self._shuffle)

    def __len__(self) -> int:
        return self._shape[0]

    def get_batch(self, epoch: int, index: int) -> Batch:
        rng = np.random.default_rng([self.seed, epoch, index + 1])
        return self.loader.get_training_batch(self.get_epoch_indices(epoch)[index], rng)

    def create_fit_arguments(
        self, model: keras.Model, initial_epoch: int, epochs: int, on_batch: Callable[[], None]
    ) -> dict[str, Any]:
        """Return the arguments with which `model.fit` trains on these batches.

        All epochs are one dataset, because starting an iterator costs more than a short epoch.
        Grouped steps would cross the end of an epoch, so those read a dataset of one epoch.
        """
        is_continuous = model.steps_per_execution == 1

        def get_batch(index: int) -> Batch:
            on_batch()
            first_epoch = initial_epoch if is_continuous else self.current_epoch
            return self.get_batch(first_epoch + index // len(self), index % len(self))

        epoch_count = max(epochs - initial_epoch, 1) if is_continuous else 1
        return {
            "x": backend.create_dataset(get_batch, epoch_count * len(self)),
            "steps_per_epoch": len(self) if is_continuous else None,
            "initial_epoch": initial_epoch,
            "epochs": epochs,
            "shuffle": False,
        }

    def _shuffle(self, epoch: int) -> np.ndarray:
        """Return the sample indices of each batch of `epoch`."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self._indices)
        return np.resize(order, self._shape)


class ValidationBatches:
    """A fold's validation batches. Samples are repeated only to split the last among replicas."""

    def __init__(self, loader: BatchLoader, indices: np.ndarray, batch_size: int) -> None:
        indices = np.resize(indices, round_up_to_replica_multiple(len(indices)))
        size = round_up_to_replica_multiple(batch_size)
        self._loader = loader
        self._batch_indices = np.split(indices, range(size, len(indices), size))

    def __len__(self) -> int:
        return len(self._batch_indices)

    def __getitem__(self, index: int) -> Batch:
        indices = self._batch_indices[index]
        return self._loader[indices], self._loader.targets[indices]


def select_images(inputs: Any) -> Any:
    """Return the only image array among `inputs`."""
    return keras.tree.flatten(inputs)[_find_image_input(inputs)]


def _find_image_input(inputs: Any) -> int:
    """Return the index of the only rank 4 array among the flattened `inputs`."""
    shapes = [tuple(leaf.shape[1:]) for leaf in keras.tree.flatten(inputs)]
    indices = [index for index, shape in enumerate(shapes) if len(shape) == 3]
    if len(indices) != 1:
        raise InputError(
            "`augmentation` needs images in exactly one input, as (height, width, channels). "
            f"Received inputs whose samples have the shapes {shapes}"
        )
    return indices[0]


def share_inputs(examples: Examples, store: ArrayStore) -> Examples:
    """Return `examples` with each input replaced by its copy in `store`."""
    names = (f"input_{index}" for index in itertools.count())
    return replace(
        examples, inputs=map_inputs(lambda array: store(next(names), array), examples.inputs)
    )


def _has_gpu_batches() -> bool:
    return backend.supports_device_batches() and backend.get_accelerator() == "gpu"


def _mix_values(mixing_weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Blend floats as the images were. Other values come from the largest contributor."""
    if values.dtype.kind == "f":
        blended = np.tensordot(mixing_weights, np.nan_to_num(values), axes=1).astype(values.dtype)
        is_missing = np.tensordot(mixing_weights, np.isnan(values), axes=1) > 0
        return np.where(is_missing, values[mixing_weights.argmax(axis=1)], blended)
    return values[mixing_weights.argmax(axis=1)]


def _mix_targets(
    mixing_weights: np.ndarray,
    targets: np.ndarray,
    sample_weight: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return targets and weights whose loss is the weighted sum of the source samples' losses.

    That is exact for a loss that is linear in its targets, such as a cross-entropy. A class index
    cannot be blended, so it is sampled, which gives the same sum in expectation.
    """
    if sample_weight is not None:
        weighted = mixing_weights * sample_weight
        sample_weight = weighted.sum(axis=1)
        totals = sample_weight[:, None]
        mixing_weights = np.divide(weighted, totals, out=mixing_weights.copy(), where=totals > 0)
    if targets.dtype.kind == "f":
        return np.tensordot(mixing_weights, targets, axes=1).astype(targets.dtype), sample_weight
    cumulative = mixing_weights.cumsum(axis=1)
    thresholds = rng.random((len(cumulative), 1)) * cumulative[:, -1:]
    return targets[(cumulative > thresholds).argmax(axis=1)], sample_weight


def _validate_new_targets(new_targets: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the labels from a user's augmentation function, in the dtype of `targets`."""
    if new_targets.shape != targets.shape:
        raise InputError(
            f"`augmentation` must keep the shape of the labels, {targets.shape}. "
            f"Received labels of shape {new_targets.shape}"
        )
    if targets.dtype.kind != "f" and np.any(new_targets % 1):
        raise InputError(
            "`augmentation` blended class indices, which gives other classes. Use a loss that "
            "takes one-hot labels, or `Augmentation(mixup=...)`, which works with any loss."
        )
    return new_targets.astype(targets.dtype)
