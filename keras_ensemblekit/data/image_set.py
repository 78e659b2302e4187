"""`ImageSet`: a list of image files and their labels, decoded on demand."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_ensemblekit.data.examples import UNGROUPED_PREFIX, Examples
from keras_ensemblekit.data.images.decoding import DecodedImages, Preparation, decode_images
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.data.sources.labels import LabelEncoder
from keras_ensemblekit.data.sources.records import Correction, ImageRecord
from keras_ensemblekit.data.splitting import select_test_samples
from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression, Task

logger = logging.getLogger(__name__)

# With more classes than both limits allow, the labels are identifiers or regression targets.
_MAX_CLASSES_PER_IMAGE = 0.9
_ALWAYS_ACCEPTED_CLASS_COUNT = 20


class ImageSet:
    """Images and their labels, as `load_images` returns them.

    The images are decoded when their pixels are first needed, once for each size. Index the set
    with a slice, a mask or sample indices to get a subset, which shares the pixels and the task.

    Args:
        records: The images. Call `load_images`, which supplies all of these arguments.
        dataset_paths: The files and directories that hold the data. Nothing is written there.
        label_encoder: Encodes the labels of `records`. `None` without labels.
        unlabeled_reason: The error message for an operation that needs the missing labels.

    Attributes:
        ids: Each image's id, as `predict` writes it.
        task: The meaning of the labels. If the data leaves that ambiguous, reading this attribute
            raises an error that asks for `task`.
        labels: The targets, in the encoding of `task`: for classes, indices into `class_names`.
            `None` without labels.
        class_names: The classes, labels, ordinal levels or regression columns, in order.
        groups: Each image's group, or `None`.
        folds: Each image's fold index, if a `fold_column` was given. Otherwise `None`.
        test_split: The test images, if a `split_column` was given. They are not in this set.
        corrections: The rows of the applied `corrections` file.
        unused_columns: The columns of the label table that were not read.
        preparation: How these images are converted to pixels.

    Example:
        >>> import cv2, numpy as np, keras_ensemblekit as ek
        >>> paths = [f"{index}.png" for index in range(4)]
        >>> for index, path in enumerate(paths):
        ...     _ = cv2.imwrite(path, np.full((20, 30, 3), 60 * index, "uint8"))
        >>> images = ek.load_images(paths, labels=["dark", "dark", "light", "light"])
        >>> images.class_names, images.labels.tolist()
        (['dark', 'light'], [0, 0, 1, 1])
        >>> images[1:].pixels(8)[:].shape
        (3, 8, 8, 3)
    """

    def __init__(
        self,
        records: list[ImageRecord],
        dataset_paths: list[Path],
        label_encoder: LabelEncoder | None = None,
        unlabeled_reason: str = "",
    ) -> None:
        self.records = records
        self.dataset_paths = dataset_paths
        self.test_split: ImageSet | None = None
        self.corrections: list[Correction] = []
        self.unused_columns: list[str] = []
        self._label_encoder = label_encoder
        self._unlabeled_reason = unlabeled_reason
        self._default_preparation: Preparation | None = None
        self._decoded: dict[Preparation, DecodedImages] = {}

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<ImageSet: {len(self)} {'labeled ' if self.has_labels else ''}images>"

    def __getitem__(self, selection: slice | Sequence[int] | np.ndarray) -> "ImageSet":
        indices = np.atleast_1d(np.arange(len(self))[selection])
        records = [self.records[index] for index in indices]
        subset = ImageSet(records, self.dataset_paths, self._label_encoder, self._unlabeled_reason)
        subset.corrections = self.corrections
        subset.unused_columns = self.unused_columns
        subset._default_preparation = self._default_preparation
        subset._decoded = {
            preparation: decoded.select_samples(indices)
            for preparation, decoded in self._decoded.items()
        }
        return subset

    @property
    def ids(self) -> list[str]:
        return [record.id for record in self.records]

    @property
    def has_labels(self) -> bool:
        return self._label_encoder is not None

    @property
    def task(self) -> Task:
        return self._get_label_encoder().task

    @property
    def class_names(self) -> list[str]:
        return list(self.task.class_names) if self.has_labels else []

    @property
    def labels(self) -> np.ndarray | None:
        return self.encode_targets(self.task) if self.has_labels else None

    @property
    def groups(self) -> np.ndarray | None:
        if not any(record.group for record in self.records):
            return None
        return np.array([record.group or f"{UNGROUPED_PREFIX}{record}" for record in self.records])

    @property
    def folds(self) -> np.ndarray | None:
        names = [record.fold for record in self.records if record.fold is not None]
        if not names:
            return None
        are_integers = all(name.removeprefix("-").isdecimal() for name in names)
        return np.array(names, int) if are_integers else np.unique(names, return_inverse=True)[1]

    @property
    def fingerprints(self) -> np.ndarray:
        """Each image's digests and DCT descriptor, which identify it and its copies."""
        preparation = self._default_preparation or next(iter(self._decoded), None)
        return self._get_decoded((), preparation).fingerprints

    @property
    def preparation(self) -> Preparation:
        return self._get_decoded((), None).preparation

    def encode_targets(self, task: Task) -> np.ndarray:
        """Encode the labels for a given model.

        Args:
            task: The model's task, which may have more classes, or another order.

        Returns:
            A target for each image.
        """
        labels = [record.label for record in self.records if record.label is not None]
        return self._get_label_encoder().encode(labels, task)

    def select(self, class_names: Sequence[str]) -> "ImageSet":
        """Select the images of some classes.

        Args:
            class_names: The classes to keep, in the order of their new indices.

        Returns:
            An `ImageSet` of those images.
        """
        if not isinstance(self.task, Multiclass | Ordinal):
            raise InputError(
                f"`select` needs a task with classes. Received: a {self.task.name} task"
            )
        names = list(class_names)
        is_valid = set(names) <= set(self.class_names) and len(set(names)) == len(names)
        expected = f"unique names among {format_truncated_list(self.class_names)}"
        check_argument(is_valid, "class_names", expected, names)
        subset = self[np.isin(self.task.decode(self.encode_targets(self.task)), names)]
        subset._label_encoder = replace(
            self._get_label_encoder(), class_names=tuple(names), task_name=self.task.name
        )
        if self.test_split is not None:
            subset.test_split = self.test_split.select(names)
        return subset

    def split(self, fraction: float, seed: int = 0) -> tuple["ImageSet", "ImageSet"]:
        """Hold out a stratified test split. Groups and near-duplicates stay on one side.

        An image's side depends on its pixels or its group, and not on its name or position. After
        images are added, removed or relabeled, only those next to a class's cutoff change sides.

        Args:
            fraction: The fraction to hold out, between 0 and 1.
            seed: The same seed gives the same split.

        Returns:
            The training images and the test images.
        """
        check_argument(0 < fraction < 1, "fraction", "between 0 and 1", fraction)
        is_test = select_test_samples(self.to_examples(None), fraction, seed)
        return self[~is_test], self[is_test]

    def check_labeled(self) -> None:
        """Raise an `InputError` with the reason, if there are no labels."""
        self._get_label_encoder()

    def check_trainable(self) -> None:
        """Raise an `InputError` if the labels leave nothing to learn."""
        source = self._get_label_encoder().source
        targets = self.encode_targets(self.task)
        if (targets == targets[0]).all():
            raise InputError(
                f"{source} has one class only ({self.task.decode(targets[:1])[0]}). Training needs "
                "two or more: pass a label table, or the directory that has a subdirectory for "
                "each class."
            )
        max_class_count = max(_MAX_CLASSES_PER_IMAGE * len(self), _ALWAYS_ACCEPTED_CLASS_COUNT)
        has_classes = not isinstance(self.task, Multilabel | Regression)
        if has_classes and len(self.class_names) > max_class_count:
            raise InputError(
                f"Nearly every image of {source} has a class of its own. Check that the labels "
                "are classes, and not identifiers."
            )

    def pixels(self, size: int | Size, preparation: Preparation | None = None) -> LazyArray:
        """Return the images as RGB, from 0 to 255.

        Args:
            size: An integer, or (height, width). Images are stretched to it.
            preparation: That of the model that receives the pixels. Default: the set's own.

        Returns:
            A lazy array of uint8. Index it with a slice or sample indices to get a NumPy array.
        """
        size = (size, size) if isinstance(size, int) else size
        return self._get_decoded([size], preparation).pixels[size]

    def to_examples(
        self,
        size: int | Size | None,
        task: Task | None = None,
        preparation: Preparation | None = None,
    ) -> Examples:
        """Pair the pixels with their targets.

        Args:
            size: As for `pixels`. `None` gives examples without inputs, for splitting.
            task: As for `encode_targets`. Default: the set's own.
            preparation: As for `pixels`.

        Returns:
            The `Examples` that training and scoring take.
        """
        task = task or self.task
        targets = self.encode_targets(task)  # Invalid labels fail before any decoding.
        inputs = () if size is None else self.pixels(size, preparation)
        decoded = self._get_decoded((), preparation)
        return Examples(
            inputs=inputs,
            targets=targets,
            ids=np.array(self.ids),
            task=task,
            fingerprints=decoded.fingerprints,
            groups=self.groups,
            is_decoded=True,
            thumbnails=decoded.thumbnails,
        )

    def decode(self, *sizes: Size, preparation: Preparation | None = None) -> None:
        """Decode to several sizes in one pass over the files.

        Args:
            *sizes: Each is (height, width).
            preparation: As for `pixels`.
        """
        self._get_decoded(sizes, preparation)

    def drop_unreadable(self) -> "ImageSet":
        """Try to decode every image, and log those that fail.

        Returns:
            An `ImageSet` of the others.
        """
        decoded = decode_images(self.records, (), None, skip_unreadable=True)
        if len(decoded.errors) == len(self):
            raise InputError(self._format_errors(decoded.errors))
        if decoded.errors:
            logger.warning(f"{self._format_errors(decoded.errors)}\nContinuing without them.")
        self._default_preparation = decoded.preparation
        self._decoded[decoded.preparation] = decoded
        return self[np.delete(np.arange(len(self)), list(decoded.errors))]

    def _get_decoded(self, sizes: Sequence[Size], preparation: Preparation | None) -> DecodedImages:
        """Return the cached images for `preparation`, after decoding any missing `sizes`."""
        preparation = preparation or self._default_preparation
        cached = self._decoded.get(preparation) if preparation else None
        missing_sizes = sorted(set(sizes) - set(cached.pixels if cached else ()))
        if cached and not missing_sizes:
            return cached
        decoded = decode_images(self.records, missing_sizes, preparation)
        if decoded.errors:
            raise InputError(
                f"{self._format_errors(decoded.errors)}\n"
                "Fix or remove them, or pass `skip_unreadable=True`."
            )
        if len(self) > 1 and decoded.is_blank:
            raise InputError(
                f"All {len(self)} images, such as {self.records[0]}, decode to one constant color. "
                "Save them as 8-bit images in which the content is visible."
            )
        if preparation is None:
            preparation = self._default_preparation = decoded.preparation
        if cached := self._decoded.get(preparation):
            decoded.pixels |= cached.pixels
        self._decoded[preparation] = decoded
        return decoded

    def _format_errors(self, errors: dict[int, str]) -> str:
        lines = [f"  {self.records[index]}: {error}" for index, error in sorted(errors.items())]
        return "\n".join([f"{len(errors)} of {len(self)} images cannot be read:", *lines])

    def _get_label_encoder(self) -> LabelEncoder:
        if self._label_encoder is None:
            raise InputError(self._unlabeled_reason or "These images have no labels.")
        return self._label_encoder
