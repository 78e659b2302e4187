"""The base class of the augmentation layers, which selects an implementation and a generator."""

import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ensemblekit import backend
from keras_ensemblekit.augment.arrays import Array, ArrayNamespace
from keras_ensemblekit.augment.config import AugmentationConfig, check_value_range
from keras_ensemblekit.augment.ops import graph, host
from keras_ensemblekit.augment.sampling import mixing
from keras_ensemblekit.augment.sampling.parameters import count_random_values
from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.errors import InputError, check_choice

type Shape = tuple[int | None, ...]
type Batch = tuple[Array, Array | None]  # Images, and labels if they are mixed.

_SPATIAL_ANNOTATION_KEYS = ("bounding_boxes", "segmentation_masks", "keypoints")


class RandomImageLayer(keras.layers.Layer):
    """Applies the transforms of a subclass's config, with independent parameters for each image."""

    def __init__(
        self, value_range: Sequence[float], data_format: str | None, seed: int | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # `call` casts the images. Labels must keep their precision.
        self.value_range = check_value_range("value_range", value_range)
        self.data_format = data_format or keras.config.image_data_format()
        check_choice("data_format", self.data_format, ["channels_last", "channels_first"])
        self.seed = seed
        if seed is None:
            seed = random.randint(1, 10**9)  # As in Keras, so that `set_random_seed` applies.
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._host_generator = _ProcessLocalGenerator(seed % 2**63)

    @cached_property
    def augmentation_config(self) -> AugmentationConfig:
        """The validated values of the layer's attributes."""
        return self._create_augmentation_config()

    def _create_augmentation_config(self) -> AugmentationConfig:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self.__dict__.pop("augmentation_config", None)
        super().__setattr__(name, value)

    def __call__(self, images: Any, labels: Any = None, **kwargs: Any) -> Any:
        if isinstance(images, dict):  # Keras's and keras-cv's layers pass labels in this form.
            return self._call_on_dict(images, **kwargs)
        is_mixing = self.augmentation_config.mixes_images and kwargs.get("training") is not False
        if labels is not None and not is_mixing:
            return self(images, **kwargs), labels
        if is_mixing and (labels is None or isinstance(images, keras.KerasTensor)):
            raise self._create_missing_labels_error()
        if backend.is_in_tf_data() and not isinstance(images, keras.KerasTensor):
            return self._call_in_tf_data(images, labels, kwargs.get("training"))
        if labels is not None:
            kwargs["labels"] = _cast_labels(ops, labels)
        return super().__call__(images, **kwargs)

    def _call_on_dict(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        annotation_keys = [key for key in _SPATIAL_ANNOTATION_KEYS if inputs.get(key) is not None]
        if annotation_keys and self.augmentation_config.moves_pixels:
            raise InputError(
                f"{self.name} moves pixels, but does not transform {annotation_keys[0]!r}. Use "
                f"Keras's built-in layers for those transforms. Received: keys={list(inputs)}"
            )
        if inputs.get("labels") is None:
            return {**inputs, "images": self(inputs["images"], **kwargs)}
        images, labels = self(inputs["images"], inputs["labels"], **kwargs)
        return {**inputs, "images": images, "labels": labels}

    def _call_in_tf_data(self, images: Tensor, labels: Tensor | None, training: bool | None) -> Any:
        if training is not False:
            images, labels = self._transform_tf_tensors(images, labels, None)
        return _pack_outputs(sys.modules["tensorflow"].cast(images, self.compute_dtype), labels)

    def build(self, input_shape: Shape) -> None:
        self._check_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def call(
        self, images: Tensor, labels: Tensor | None = None, training: bool | None = None
    ) -> Any:
        self._check_shape(images.shape)
        images = ops.cast(images, self.compute_dtype)
        is_direct_call = backend.is_called_directly(self)
        if not (is_direct_call if training is None else training):
            return _pack_outputs(images, labels)
        # Data loader workers start from copies of one `seed_generator`.
        is_in_worker = (
            is_direct_call and backend.is_concrete(images) and self._host_generator.is_in_worker()
        )
        augment = partial(
            self._augment_tensors, self._host_generator.get() if is_in_worker else None
        )
        return _pack_outputs(*self._augment_in_any_layout(ops, augment, images, labels))

    def transform(
        self,
        images: Array,
        labels: Array | None = None,
        *,
        rng: np.random.Generator | None = None,
        overwrite_input: bool = False,
    ) -> Any:
        """Augment images outside a model: on the host, with OpenCV on threads.

        Args:
            images: An image or a batch, as a NumPy array or a TensorFlow tensor. A JAX or PyTorch
                tensor is augmented on its own device instead.
            labels: A label for each image. Only `mixup` and `cutmix` need and change them. Floats,
                and rows of several numbers, are blended. One integer for each image is a class
                index: it becomes either class, with a probability of that class's mixing weight.
            rng: The generator to use instead of the layer's.
            overwrite_input: Whether a NumPy array may be modified. That saves a copy if erasing is
                the only transform.

        Returns:
            The images, with the same type, shape and dtype. With `labels`, `(images, labels)`.
        """
        config = self.augmentation_config
        if labels is not None and not config.mixes_images:
            return self.transform(images, rng=rng, overwrite_input=overwrite_input), labels
        if labels is None and config.mixes_images:
            raise self._create_missing_labels_error()
        is_numpy = isinstance(images, np.ndarray)  # Much faster than the checks for a tensor.
        tf = sys.modules.get("tensorflow")
        if not is_numpy and tf is not None and tf.is_tensor(images):
            return _pack_outputs(*self._transform_tf_tensors(images, labels, rng))

        rng = rng or self._host_generator.get()
        if not is_numpy and ops.is_tensor(images):
            xp = ops
            augment = partial(self._augment_tensors, rng)
        else:
            xp, images = np, np.asarray(images)
            augment = partial(host.augment_batch, config, rng=rng, overwrite_input=overwrite_input)
        self._check_shape(images.shape)
        labels = None if labels is None else _cast_labels(xp, labels)
        return _pack_outputs(*self._augment_in_any_layout(xp, augment, images, labels))

    def _transform_tf_tensors(
        self, images: Tensor, labels: Tensor | None, rng: np.random.Generator | None
    ) -> Batch:
        tf = sys.modules["tensorflow"]
        if images.shape.rank is not None:
            self._check_shape(images.shape, requires_channel_count=False)
        transform = partial(self.transform, rng=rng)
        if labels is None:
            output = tf.numpy_function(transform, [images], images.dtype)
            return tf.ensure_shape(output, images.shape), None
        labels = tf.convert_to_tensor(labels)
        label_dtype = mixing.get_mixed_label_dtype(tuple(labels.shape), labels.dtype.name)
        output, mixed = tf.numpy_function(transform, [images, labels], [images.dtype, label_dtype])
        return tf.ensure_shape(output, images.shape), tf.ensure_shape(mixed, labels.shape)

    def _augment_in_any_layout(
        self,
        xp: ArrayNamespace,
        augment: Callable[[Array, Array | None], Batch],
        images: Array,
        labels: Array | None,
    ) -> Batch:
        """Call `augment`, which takes a channels-last batch, on images in the layer's layout."""
        is_single_image = len(images.shape) == 3
        batch = images[None] if is_single_image else images
        if labels is not None:
            _check_labels(labels, batch)
        if self.data_format == "channels_last":
            batch, labels = augment(batch, labels)
        else:
            batch, labels = augment(xp.transpose(batch, (0, 2, 3, 1)), labels)
            batch = xp.transpose(batch, (0, 3, 1, 2))
        return batch[0] if is_single_image else batch, labels

    def _augment_tensors(
        self, rng: np.random.Generator | None, images: Tensor, labels: Tensor | None
    ) -> Batch:
        """Augment on the device, with random values from `rng` or else from `seed_generator`."""
        config = self.augmentation_config
        if backend.is_eager_torch_tensor(images):
            from keras_ensemblekit.augment.ops import torch_eager

            if torch_eager.is_supported(config, images):
                shape = (count_random_values(config, images.shape[3]), len(images))
                if rng is None:
                    random_values = ops.convert_to_numpy(self._sample_uniform(None, shape))
                else:
                    random_values = rng.random(shape, "float32")
                return torch_eager.apply_transforms(config, images, labels, random_values)
        return graph.augment_batch(config, images, labels, partial(self._sample_uniform, rng))

    def _sample_uniform(self, rng: np.random.Generator | None, shape: tuple[Any, ...]) -> Tensor:
        if rng is not None:
            return ops.convert_to_tensor(rng.random(shape, "float32"))
        # Mirrored replicas share one seed, so each takes its own slice of a larger sample.
        replica_index, replica_count = backend.get_replica()
        shape = (replica_count, *shape)
        return keras.random.uniform(shape, dtype="float32", seed=self.seed_generator)[replica_index]

    def _check_shape(self, shape: Shape, requires_channel_count: bool = True) -> None:
        config, shape = self.augmentation_config, tuple(shape)
        is_channels_last = self.data_format == "channels_last"
        layout = "(height, width, channels)" if is_channels_last else "(channels, height, width)"

        def create_error(expected: str) -> InputError:
            return InputError(f"{self.name} expects {expected}. Received: shape={shape}")

        if len(shape) not in (3, 4):
            raise create_error(f"an image {layout} or a batch of them")
        if len(shape) == 3 and config.mixes_images:
            raise create_error("a batch, because `mixup` and `cutmix` combine images")
        channel_count = shape[-1 if is_channels_last else -3]
        if channel_count is None:
            if requires_channel_count:
                raise create_error(f"a known number of channels, in {layout}")
            return
        if (config.mixes_channels or config.trivial) and channel_count not in (1, 3):
            raise create_error(f"RGB or grayscale images for its color transforms, in {layout}")
        fill = config.erasing.fill_value if config.erasing else None
        if isinstance(fill, tuple) and len(fill) not in (1, channel_count):
            raise create_error(f"{len(fill)} channels, one for each `fill_value`, in {layout}")

    def _create_missing_labels_error(self) -> InputError:
        return InputError(
            f"{self.name} mixes images, so it needs their labels, which a layer inside a model "
            "does not receive. Pass it to `KFoldTrainer.fit` as `augmentation`, map it over a "
            "dataset of batches, or call `transform(images, labels)`."
        )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "value_range": self.value_range,
            "data_format": self.data_format,
            "seed": self.seed,
        }


class _ProcessLocalGenerator:
    """A seeded NumPy generator whose sequence differs in each worker process.

    A worker inherits a layer by a fork, unpickles it, or creates it again on import. In each case
    it has the same seed as the other workers.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._creator_pid = os.getpid()
        self._generators: dict[int, np.random.Generator] = {}  # By process id.

    def is_in_worker(self) -> bool:
        return multiprocessing.parent_process() is not None or os.getpid() != self._creator_pid

    def get(self) -> np.random.Generator:
        pid = os.getpid()
        if pid not in self._generators:
            entropy = [self._seed, pid] if self.is_in_worker() else self._seed
            self._generators.setdefault(pid, np.random.default_rng(entropy))
        return self._generators[pid]


def _pack_outputs(images: Array, labels: Array | None) -> Any:
    return images if labels is None else (images, labels)


def _cast_labels(xp: ArrayNamespace, labels: Any) -> Array:
    """Convert labels to an array of `xp`, with the dtype in which they are mixed."""
    if xp is np or not ops.is_tensor(labels):
        labels = np.asarray(labels)
        if labels.dtype.kind not in "iufb":
            raise InputError(
                f"`labels` must be numeric to be mixed. Received: dtype={labels.dtype}"
            )
        labels = labels if xp is np else ops.convert_to_tensor(labels)
    dtype = keras.backend.standardize_dtype(labels.dtype)
    mixed_dtype = mixing.get_mixed_label_dtype(tuple(labels.shape), dtype)
    return labels.astype(mixed_dtype) if xp is np else ops.cast(labels, mixed_dtype)


def _check_labels(labels: Array, batch: Array) -> None:
    label_count, image_count = labels.shape[0] if len(labels.shape) else 0, batch.shape[0]
    if None not in (label_count, image_count) and label_count != image_count:
        raise InputError(
            f"`labels` must have a row for each of the {image_count} images. "
            f"Received: shape={tuple(labels.shape)}"
        )
    if isinstance(labels, np.ndarray):
        mixing.check_labels_unambiguous(labels)
    elif len(labels.shape) == 1 and backend.is_concrete(labels):
        mixing.check_labels_unambiguous(ops.convert_to_numpy(labels))
