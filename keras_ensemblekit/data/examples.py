"""`Examples`: labeled samples, as every stage from loading to batching passes them on."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import optree

from keras_ensemblekit.data.duplicates import FINGERPRINT_DTYPE, DuplicateGroups, find_duplicates
from keras_ensemblekit.data.duplicates.fingerprints import (
    SMALL_IMAGE_SIZE,
    compute_array_thumbnails,
)
from keras_ensemblekit.data.duplicates.graph import merge_groups
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.tasks import Task

type Inputs = LazyArray | tuple[Inputs, ...] | dict[str, Inputs]

# Starts the group name of a sample without a group. No table cell starts with a line break.
UNGROUPED_PREFIX = "\n"


@dataclass(frozen=True)
class Examples:
    """Inputs and their targets, as `ImageSet.to_examples` returns and `Classifier.adapt` takes.

    Attributes:
        inputs: An array, or a tuple or dict of arrays. Decoded image files are RGB as uint8.
        targets: The targets, in the encoding of `task`.
        ids: The name of each sample.
        task: The meaning of the targets.
        fingerprints: One for each sample, or empty if the samples are not images.
        groups: The user's group name for each sample, or `None`.
        sample_weight: The weight of each sample in training, or `None` for equal weights.
        is_decoded: Whether `inputs` holds pixels from files, and not the user's arrays.
        raw_labels: Numeric labels as the user gave them, which may be soft labels.
        thumbnails: Those of decoded files, which `find_duplicates` compares.
        duplicates: The result of `find_duplicates`, or `None` before it.
        group_ids: An integer for each sample, which its group and its near-duplicates share.

    Example:
        >>> import keras_ensemblekit as ek
        >>> examples = ek.load_images("photos").to_examples(8)
        >>> examples.input_shape, examples.targets.shape
        ((8, 8, 3), (48,))
    """

    inputs: Inputs
    targets: np.ndarray
    ids: np.ndarray
    task: Task
    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, FINGERPRINT_DTYPE))
    groups: np.ndarray | None = None
    sample_weight: np.ndarray | None = None
    is_decoded: bool = False
    raw_labels: np.ndarray | None = None
    thumbnails: LazyArray | None = None
    duplicates: DuplicateGroups | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def single_input(self) -> LazyArray:
        """`inputs`, for the callers that support only one array."""
        if not isinstance(self.inputs, LazyArray):
            raise InputError(
                "The input must be one array. Received: a "
                f"{type(self.inputs).__name__} of {len(self.inputs)} arrays"
            )
        return self.inputs

    @property
    def labels(self) -> np.ndarray:
        """`raw_labels` if there are any, and otherwise `targets`."""
        return self.targets if self.raw_labels is None else self.raw_labels

    @property
    def input_shape(self) -> Any:
        """The shape of one sample, in the structure of `inputs`."""
        return map_inputs(lambda array: array.shape[1:], self.inputs)

    @cached_property
    def group_ids(self) -> np.ndarray:
        duplicates = self.duplicates or DuplicateGroups.create_singletons(len(self))
        ids = duplicates.near_duplicate_ids
        return merge_groups(ids, ids if self.groups is None else normalize_groups(self.groups))

    def find_duplicates(self) -> Self:
        """Search for near-duplicate images, unless that is done.

        Returns:
            These examples with `duplicates`, which `group_ids` then includes.
        """
        if self.duplicates is not None:
            return self
        if len(self.fingerprints) != len(self):
            return self.replace_duplicates(DuplicateGroups.create_singletons(len(self)))
        thumbnails = self.thumbnails
        images = None if self.is_decoded else find_image_input(self.inputs)
        if images is not None and min(images.shape[1:3]) >= SMALL_IMAGE_SIZE:
            thumbnails = compute_array_thumbnails(images)
        return self.replace_duplicates(find_duplicates(self.fingerprints, thumbnails))

    def replace_duplicates(self, duplicates: DuplicateGroups) -> Self:
        """Attach the result of a search, and drop the thumbnails, which only a search needs.

        Args:
            duplicates: One entry for each sample.

        Returns:
            These examples with `duplicates`.
        """
        return replace(self, duplicates=duplicates, thumbnails=None)

    def compute_digest(self, include_image_size: bool = False) -> str:
        """Hash the data, so that a run can recognize it. Runs store the result.

        Args:
            include_image_size: Whether decoded images count by their size as well as their files.

        Returns:
            A string that changes with the inputs, the labels and their order.
        """
        shape = self.input_shape if include_image_size or not self.is_decoded else None
        hasher = hashlib.sha256(self.labels.astype("float64").tobytes())
        hasher.update(repr((shape, self.task.public_class_names)).encode())
        if self.is_decoded:
            hasher.update(self.fingerprints["digest"].tobytes())
        else:
            for array in flatten_inputs(self.inputs):
                for chunk in array.iter_chunks():
                    is_text = chunk.dtype == object
                    hasher.update(repr(chunk.tolist()).encode() if is_text else chunk.tobytes())
        return hasher.hexdigest()[:16]

    def select_samples(self, indices: np.ndarray) -> Self:
        """Select samples without copying their inputs.

        Args:
            indices: Indices, or a boolean mask.

        Returns:
            The `Examples` of those samples.
        """

        def select(values: np.ndarray | None) -> np.ndarray | None:
            return None if values is None else values[indices]

        fingerprints, thumbnails = self.fingerprints, self.thumbnails
        return replace(
            self,
            inputs=map_inputs(lambda array: array.select_samples(indices), self.inputs),
            targets=self.targets[indices],
            ids=self.ids[indices],
            fingerprints=fingerprints[indices] if len(fingerprints) else fingerprints,
            groups=select(self.groups),
            sample_weight=select(self.sample_weight),
            raw_labels=select(self.raw_labels),
            thumbnails=None if thumbnails is None else thumbnails.select_samples(indices),
            duplicates=self.duplicates and self.duplicates.select_samples(indices),
        )

    def concatenate(self, extra: "Examples") -> Self:
        """Append samples without copying their inputs.

        Args:
            extra: Samples with the same shapes.

        Returns:
            These samples, then those of `extra`, without `sample_weight` and `duplicates`.
        """
        shapes, extra_shapes = ((part.input_shape, part.labels.shape[1:]) for part in (self, extra))
        if shapes != extra_shapes:
            raise InputError(
                f"`extra_data` must have the main data's input and label shapes, {shapes}. "
                f"Received: {extra_shapes}"
            )
        thumbnails = None
        if self.thumbnails is not None and extra.thumbnails is not None:
            thumbnails = self.thumbnails + extra.thumbnails
        labels = np.concatenate([self.labels, extra.labels])
        return replace(
            self,
            inputs=map_inputs(lambda first, second: first + second, self.inputs, extra.inputs),
            targets=np.concatenate([self.targets, extra.targets]),
            ids=np.concatenate([self.ids, extra.ids]),
            fingerprints=np.concatenate([self.fingerprints, extra.fingerprints]),
            groups=_concatenate_groups(self, extra),
            sample_weight=None,
            raw_labels=None if self.raw_labels is None else labels,
            thumbnails=thumbnails,
            duplicates=None,
        )


def map_inputs(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply `function` to each array of `inputs`, and return the results in their structure."""
    return optree.tree_map(function, *inputs)


def flatten_inputs(inputs: Any) -> list[LazyArray]:
    """Return the arrays of `inputs`."""
    return optree.tree_leaves(inputs)


def find_image_input(inputs: Inputs) -> LazyArray | None:
    """Return the array of grayscale or RGB images, if `inputs` has exactly one."""
    arrays = flatten_inputs(inputs)
    images = [array for array in arrays if len(array.shape) == 4 and array.shape[3] in (1, 3)]
    return images[0] if len(images) == 1 else None


def normalize_groups(groups: np.ndarray) -> np.ndarray:
    """Return group names for comparison. Two tables may write one name in different cases."""
    return np.strings.lower(groups.astype(str))


def _concatenate_groups(main: Examples, extra: Examples) -> np.ndarray | None:
    """If only one argument has groups, each sample of the other gets a group of its own."""
    if main.groups is None and extra.groups is None:
        return None
    singletons = np.strings.add(UNGROUPED_PREFIX, np.arange(len(main) + len(extra)).astype(str))
    return np.concatenate(
        [
            singletons[: len(main)] if main.groups is None else main.groups.astype(str),
            singletons[len(main) :] if extra.groups is None else extra.groups.astype(str),
        ]
    )
