"""`TrainingData`: the samples of a run, their weights, and their assignment to folds."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_ensemblekit.data import splitting
from keras_ensemblekit.data.duplicates import DuplicateGroups
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.decoding import Preparation
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.data.loading import is_image_source, to_image_set
from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list
from keras_ensemblekit.models.arrays import (
    convert_pair_to_examples,
    convert_to_examples,
    replace_task,
)
from keras_ensemblekit.scoring.weights import check_weights
from keras_ensemblekit.tasks import Multiclass, Ordinal, Task
from keras_ensemblekit.training.dataset_checks import check_not_augmented

logger = logging.getLogger(__name__)

type ClassWeight = Mapping[Any, float] | str | None


@dataclass(frozen=True)
class Folds:
    """The samples of each fold. Sample indices count the main data, then the used extra data.

    Attributes:
        fold_indices: The fold that validates each main sample.
        extra_indices: The used samples' indices within the extra data.
        extra_training_mask: The folds that each of those trains, of shape (samples, folds).
    """

    fold_indices: np.ndarray
    extra_indices: np.ndarray
    extra_training_mask: np.ndarray

    @property
    def count(self) -> int:
        return int(self.fold_indices.max()) + 1

    def get_validation_indices(self, fold: int) -> np.ndarray:
        return np.flatnonzero(self.fold_indices == fold)

    def get_training_indices(self, fold: int) -> np.ndarray:
        is_training = np.append(self.fold_indices != fold, self.extra_training_mask[:, fold])
        return np.flatnonzero(is_training)


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The data of a run. Image files stay an `ImageSet`, because each model has its own size.

    Call `load`, `replace_task`, `decode`, `split`, `assign_folds` and `to_examples`, in that order.

    Attributes:
        main: The samples that are cross-validated.
        is_task_ambiguous: Whether the labels are plain numbers, whose meaning the model decides.
        extra: Samples that only train. Arrays become `Examples` in `replace_task`.
        test: Images that no model trains on.
        preparation: How files become pixels. Set by `decode`.
        duplicates: The search result for `main` followed by `extra`. Set by `split`.
        similar_test_count: The number of test images that resemble a training image, but are not
            probable duplicates of it. Set by `split`.
        stored_folds: The folds of the run that is resumed.
    """

    main: ImageSet | Examples
    task: Task
    is_task_ambiguous: bool = False
    extra: Any = None
    test: ImageSet | None = None
    groups: ArrayLike | None = None
    cv: ArrayLike | splitting.Splitter | None = None
    class_weight: ClassWeight = None
    sample_weight: ArrayLike | None = None
    preparation: Preparation | None = None
    duplicates: DuplicateGroups | None = None
    similar_test_count: int = 0
    stored_folds: np.ndarray | None = None

    @classmethod
    def load(
        cls, x: Any, y: Any, task: str | None, metric: str | None, extra: Any, **options: Any
    ) -> Self:
        """Read the arguments of `train` or `KFoldTrainer.fit`. `options` are further attributes."""
        if is_image_source(x):
            images = _load_labeled_images(x, y, task, metric)
            if extra is not None:
                extra = _drop_unknown_classes(to_image_set(extra), images.task)
            return cls(main=images, task=images.task.with_metric(metric), extra=extra, **options)
        examples = convert_to_examples(x, y, task)
        check_not_augmented(x, examples)
        is_ambiguous = task is None and not examples.task.is_named
        return cls(
            main=examples,
            # The metric of an ambiguous task is checked once the task is known.
            task=examples.task if is_ambiguous else examples.task.with_metric(metric),
            is_task_ambiguous=is_ambiguous,
            extra=extra,
            **options,
        )

    @property
    def is_file_based(self) -> bool:
        return isinstance(self.main, ImageSet)

    @property
    def images(self) -> ImageSet:
        """`main`, for the callers that support only image files."""
        assert isinstance(self.main, ImageSet)
        return self.main

    @property
    def dataset_paths(self) -> list[Path]:
        """The files and directories that hold the data. Nothing may be written there."""
        parts = [part for part in self._parts if isinstance(part, ImageSet)]
        return [path for part in parts for path in part.dataset_paths]

    def replace_task(self, task: Task) -> Self:
        """Return the data with the task that the models have settled."""
        if isinstance(self.main, ImageSet):
            return replace(self, task=task)
        extra = None
        if self.extra is not None:
            extra = convert_pair_to_examples("extra_data", self.extra, task)
            check_not_augmented(self.extra, extra)
        return replace(self, main=replace_task(self.main, task), task=task, extra=extra)

    def decode(self, sizes: Sequence[Size], preparation: Preparation | None = None) -> Self:
        """Decode all image files to `sizes` in one pass, with the main data's preparation."""
        if not isinstance(self.main, ImageSet):
            return self
        if self.test is not None:
            self.test.encode_targets(self.task)  # An unknown class fails before any decoding.
        preparation = preparation or self.preparation
        self.main.decode(*sizes, preparation=preparation)
        preparation = preparation or self.main.preparation
        for images in self._parts[1:]:
            images.decode(*sizes, preparation=preparation)
        return replace(self, preparation=preparation)

    def split(self, test_fraction: float | None = None, seed: int = 0) -> Self:
        """Search for duplicates, once for all later stages, and separate the test images.

        With `test_fraction`, the test images are held out from the main data. Training images that
        duplicate a test image, or share its group, are excluded.
        """
        examples = self._concatenate_parts().find_duplicates()
        is_held_out = None
        if test_fraction is not None:
            check_argument(0 < test_fraction < 1, "test_fraction", "between 0 and 1", test_fraction)
            main = examples.select_samples(np.arange(len(self.main)))
            is_held_out = splitting.select_test_samples(main, test_fraction, seed)
        return self._separate_test(examples, is_held_out)

    def restore_split(
        self, stored_ids: np.ndarray, stored_folds: np.ndarray, test_fraction: float | None = None
    ) -> Self:
        """Replace `split` for a run of format 1 or 2, whose splits came from other rules.

        Those runs matched only DCT descriptors, which decided the images that they excluded. If
        the stored samples are not in this data, the result differs from the run, as it should.
        """
        examples = self._concatenate_parts()
        examples = replace(examples, inputs=(), thumbnails=None).find_duplicates()
        is_held_out = None
        if test_fraction is not None:
            is_held_out = ~np.isin(self.images.ids, stored_ids)
            if is_held_out.all() or not is_held_out.any():
                return self.split(test_fraction)
        return replace(self._separate_test(examples, is_held_out), stored_folds=stored_folds)

    def assign_folds(self, num_folds: int, seed: int, verbose: bool = True) -> Folds:
        """Assign the main samples to folds, and decide which folds each extra sample trains."""
        main, extra = self.get_main_and_extra(None)
        cv = self._choose_cv(num_folds)
        fold_indices = splitting.assign_folds(main, num_folds, seed, cv, verbose)
        mask = np.zeros((0, fold_indices.max() + 1), bool)
        if extra is not None:
            examples = main.concatenate(extra).replace_duplicates(self._duplicates)
            mask = splitting.compute_extra_training_mask(examples, fold_indices)
        extra_indices = np.flatnonzero(mask.any(axis=1))
        return Folds(fold_indices, extra_indices, mask[extra_indices])

    def get_main_and_extra(self, size: Size | None) -> tuple[Examples, Examples | None]:
        """Return the main and the extra samples. `size` applies to image files only."""
        main_duplicates = self._duplicates.select_samples(slice(len(self.main)))
        main = self._convert_part(self.main, size).replace_duplicates(main_duplicates)
        if self.extra is None:
            return main, None
        extra_duplicates = self._duplicates.select_samples(slice(len(self.main), None))
        return main, self._convert_part(self.extra, size).replace_duplicates(extra_duplicates)

    def to_examples(self, size: Size | None, folds: Folds) -> Examples:
        """Return the samples that `folds` indexes, with their weights and group ids."""
        examples, extra = self.get_main_and_extra(size)
        if extra is not None:
            indices = np.append(np.arange(len(examples)), len(examples) + folds.extra_indices)
            examples = examples.concatenate(extra.select_samples(folds.extra_indices))
            examples = examples.replace_duplicates(self._duplicates.select_samples(indices))
        return replace(examples, sample_weight=self._compute_sample_weight(examples))

    @property
    def _parts(self) -> list[Any]:
        return [part for part in (self.main, self.extra, self.test) if part is not None]

    @property
    def _duplicates(self) -> DuplicateGroups:
        assert self.duplicates is not None, "`split` must be called first."
        return self.duplicates

    def _convert_part(self, part: ImageSet | Examples, size: Size | None) -> Examples:
        examples = part
        if isinstance(examples, ImageSet):
            examples = examples.to_examples(size, self.task, self.preparation)
        if part is self.main and self.groups is not None:
            groups = np.asarray(self.groups).astype(str)
            expected = f"one value for each of the {len(part)} samples"
            check_argument(groups.shape == (len(part),), "groups", expected, self.groups)
            return replace(examples, groups=groups)
        return examples

    def _concatenate_parts(self) -> Examples:
        """Return the main, extra and test samples, in that order."""
        parts = [self._convert_part(part, None) for part in self._parts]
        return reduce(Examples.concatenate, parts)

    def _separate_test(self, examples: Examples, is_held_out: np.ndarray | None) -> Self:
        """Move `is_held_out` from `main` to `test`, and exclude what overlaps the test images."""
        assert examples.duplicates is not None
        if is_held_out is None and self.test is None:
            return replace(self, duplicates=examples.duplicates)
        main_end = len(self.main)
        extra_end = main_end + (0 if self.extra is None else len(self.extra))
        is_test = np.arange(len(examples)) >= extra_end
        overlaps = np.zeros(len(examples), bool)
        if is_held_out is None:
            overlaps = splitting.find_test_overlap(examples, is_test)
            _check_overlap(overlaps[:main_end], "training")
        else:
            is_test[:main_end] = is_held_out
            overlaps[main_end:] = splitting.find_test_overlap(examples, is_test)[main_end:]
        if self.extra is not None:
            _check_overlap(overlaps[main_end:extra_end], "extra")
        is_training = ~is_test & ~overlaps
        ids = examples.duplicates.near_duplicate_ids
        return replace(
            self,
            main=self.images[is_training[:main_end]],
            extra=None if self.extra is None else self.extra[is_training[main_end:extra_end]],
            test=self.test if is_held_out is None else self.images[is_held_out],
            duplicates=examples.duplicates.select_samples(is_training),
            similar_test_count=int(np.isin(ids[is_test], ids[is_training]).sum()),
        )

    def _choose_cv(self, num_folds: int) -> ArrayLike | splitting.Splitter | None:
        """Return the user's folds, or else the stored ones if they fit, or else `None`."""
        if self.cv is not None:
            return self.cv
        if isinstance(self.main, ImageSet) and self.main.folds is not None:
            return self.main.folds
        stored = self.stored_folds
        if stored is not None and (len(stored), stored.max() + 1) == (len(self.main), num_folds):
            return stored
        return None

    def _compute_sample_weight(self, examples: Examples) -> np.ndarray | None:
        """Combine `sample_weight`, which is 1 for extra samples, with `class_weight`."""
        if self.class_weight is None and self.sample_weight is None:
            return None
        weights = np.ones(len(examples), "float32")
        if self.sample_weight is not None:
            main_count = len(self.main)
            weights[:main_count] = check_weights("sample_weight", self.sample_weight, main_count)
        if self.class_weight is not None:
            weights *= _compute_class_weights(self.class_weight, examples)[examples.targets]
        return weights


def _load_labeled_images(x: Any, y: Any, task: str | None, metric: str | None) -> ImageSet:
    if isinstance(x, ImageSet):
        check_argument(y is None, "y", "omitted, because an ImageSet has its own labels", type(y))
        check_argument(task in (None, x.task.name), "task", "passed to `load_images` instead", task)
        images = x
    else:
        images = to_image_set(x, y, task=task, metric=metric)
    images.check_trainable()
    return images


def _drop_unknown_classes(extra: ImageSet, task: Task) -> ImageSet:
    """Return `extra` without the images whose class `task` lacks."""
    if not isinstance(task, Multiclass):
        return extra
    names = np.array(extra.task.decode(extra.encode_targets(extra.task)))
    is_known = np.isin(names, task.class_names)
    unknown = format_truncated_list(np.unique(names[~is_known]).tolist())
    if not is_known.any():
        raise InputError(f"The extra data has none of the main data's classes, only {unknown}.")
    if not is_known.all():
        logger.warning(
            f"Excluded {np.sum(~is_known)} extra images of classes that the main data lacks: "
            f"{unknown}."
        )
    return extra[is_known]


def _check_overlap(overlaps: np.ndarray, part_name: str) -> None:
    """Log the number of images that overlap the test data, or raise if all do."""
    if overlaps.all():
        raise InputError(
            f"All {len(overlaps)} {part_name} images have a duplicate or their group in the test "
            "data. Pass separate data."
        )
    if overlaps.any():
        logger.info(
            f"Excluded {overlaps.sum()} {part_name} images whose duplicate or group is in the "
            "test data."
        )


def _compute_class_weights(class_weight: ClassWeight, examples: Examples) -> np.ndarray:
    task = examples.task
    if not isinstance(task, Multiclass | Ordinal):
        raise InputError(
            f"`class_weight` needs one class for each sample, which a {task.name} task does not "
            "have. Omit it. For rare labels, choose a `metric` such as macro_f1, which fits each "
            "label's threshold."
        )
    counts = np.bincount(examples.targets, minlength=len(task.class_names))
    if class_weight == "balanced":
        return len(examples) / (np.count_nonzero(counts) * counts.clip(1))
    index_by_key: dict[Any, int] = {index: index for index in range(len(counts))}
    index_by_key |= {name: index for index, name in enumerate(task.class_names)}
    is_valid = isinstance(class_weight, Mapping) and set(class_weight) <= set(index_by_key)
    expected = '"balanced", or a dict whose keys are class names or indices'
    check_argument(is_valid, "class_weight", expected, class_weight)
    assert isinstance(class_weight, Mapping)
    weights = np.ones(len(counts))
    weights[[index_by_key[key] for key in class_weight]] = list(class_weight.values())
    return check_weights("class_weight", weights, len(counts))
