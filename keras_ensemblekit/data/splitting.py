"""Assign samples to folds and to the test split, so that no group spans training and scoring."""

import logging
import warnings
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from keras_ensemblekit.data.duplicates import DuplicateGroups, list_duplicate_sets
from keras_ensemblekit.data.duplicates.fingerprints import compute_digest
from keras_ensemblekit.data.examples import UNGROUPED_PREFIX, Examples, normalize_groups
from keras_ensemblekit.data.stratification import assign_splits, sample_by_hash
from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list
from keras_ensemblekit.tasks import Multiclass, Ordinal

logger = logging.getLogger(__name__)

_MIN_SPLIT_SIZE = 2
_MAX_PADDED_WIDTH = 16
# A group is dominant if it exceeds two folds, within these fractions of all samples.
_DOMINANT_GROUP_FRACTIONS = (0.5, 0.8)


@runtime_checkable
class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, x: Any, y: Any, groups: Any) -> Any: ...

    def get_n_splits(self, x: Any, y: Any, groups: Any) -> int: ...


def hash_groups(groups: np.ndarray) -> np.ndarray:
    """Return a digest of each sample's group name, by which a run recognizes it in other data."""
    names, name_indices = np.unique(groups, return_inverse=True)
    digests = [compute_digest(str(name).encode(errors="replace")) for name in names]
    return np.array(digests, "<u8")[name_indices]


def match_group_digests(groups: np.ndarray, stored_digests: np.ndarray) -> np.ndarray:
    """Return a mask of the samples whose group has one of the digests that `hash_groups` gave.

    A table may write a name in another case. A run of format 2 stored numbers as they were written,
    so `3` also matches `003` and `3.0`.
    """
    names, name_indices = np.unique(groups.astype(str), return_inverse=True)
    is_stored = np.isin(hash_groups(names), stored_digests)
    for spellings in (np.strings.lower(names), np.strings.upper(names)):
        is_stored |= np.isin(hash_groups(spellings), stored_digests)
    if (is_integer := np.strings.isdecimal(names)).any():
        integers = names[is_integer]
        padded = (np.strings.zfill(integers, width) for width in range(2, _MAX_PADDED_WIDTH + 1))
        for spellings in (np.strings.add(integers, ".0"), *padded):
            is_stored[is_integer] |= np.isin(hash_groups(spellings), stored_digests)
    return is_stored[name_indices]


def assign_folds(
    examples: Examples,
    num_folds: int,
    seed: int,
    cv: ArrayLike | Splitter | None = None,
    verbose: bool = True,
) -> np.ndarray:
    """Return each sample's fold index.

    Without `cv`, the folds are stratified, keep `examples.group_ids` whole, and depend only on the
    data and `seed`. Folds from `cv` are used as they are, and what spans them is logged.
    """
    examples = examples.find_duplicates()
    strata = examples.task.compute_strata(examples.targets)
    if cv is None:
        _check_groups(examples, num_folds)
        fold_indices = assign_splits(strata, examples.group_ids, [1.0] * num_folds, seed)
    else:
        if isinstance(cv, Splitter):
            groups = examples.group_ids if examples.groups is None else examples.groups
            cv = _run_splitter(cv, strata, groups)
        fold_indices = _renumber_folds(np.asarray(cv), len(examples))
    if verbose:
        _log_duplicates(examples, fold_indices)
        _log_spanning_groups(examples, fold_indices)
        _log_rare_classes(examples, fold_indices.max() + 1)
    return fold_indices


def select_test_samples(examples: Examples, fraction: float, seed: int) -> np.ndarray:
    """Return the mask of a stratified test split that keeps `examples.group_ids` whole.

    A sample's group name or pixels decide its rank within its class. So the split does not depend
    on the order or the names of the files, and adding, removing or relabeling a sample can only
    move the groups next to that class's cutoff.
    """
    examples = examples.find_duplicates()
    _check_groups(examples, split_count=2)
    strata = examples.task.compute_strata(examples.targets)
    is_test = sample_by_hash(strata, examples.group_ids, _get_split_keys(examples), fraction, seed)
    if is_test.sum() < max(fraction * len(examples) / 2, _MIN_SPLIT_SIZE):
        # The strata have too few groups to be sampled one by one.
        is_test = assign_splits(strata, examples.group_ids, [1 - fraction, fraction], seed) == 1
    if min(is_test.sum(), (~is_test).sum()) < _MIN_SPLIT_SIZE:
        raise InputError(
            f"The test split must leave at least {_MIN_SPLIT_SIZE} of the {len(examples)} images "
            f"on each side. Received: a fraction of {fraction}"
        )
    return is_test


def find_test_overlap(examples: Examples, is_test: np.ndarray) -> np.ndarray:
    """Return a mask of the other samples that duplicate a test sample, or share its group."""
    ids = _get_duplicates(examples).probable_ids
    overlaps = np.isin(ids, ids[is_test])
    if examples.groups is not None:
        groups = normalize_groups(examples.groups)
        overlaps |= np.isin(groups, groups[is_test])
    return overlaps & ~is_test


def compute_extra_training_mask(examples: Examples, fold_indices: np.ndarray) -> np.ndarray:
    """Return which folds each extra sample may train, as booleans of shape (extra samples, folds).

    A sample never trains the fold that validates its group. A duplicate of a main sample
    trains none, because the other folds already have that image.

    Args:
        examples: The main samples, followed by the extra ones.
        fold_indices: The folds of the main samples.
    """
    examples = examples.find_duplicates()
    main_groups, extra_groups = np.split(examples.group_ids, [len(fold_indices)])
    is_validated = np.zeros((examples.group_ids.max() + 1, fold_indices.max() + 1), bool)
    is_validated[main_groups, fold_indices] = True
    mask = ~is_validated[extra_groups]
    main_ids, extra_ids = np.split(_get_duplicates(examples).probable_ids, [len(fold_indices)])
    mask[np.isin(extra_ids, main_ids)] = False
    if unused_count := np.count_nonzero(~mask.any(axis=1)):
        logger.info(
            f"Excluded {unused_count} extra samples whose duplicate or group is in the main data."
        )
    if restricted_count := np.count_nonzero(mask.any(axis=1) & ~mask.all(axis=1)):
        logger.info(
            f"{restricted_count} extra samples have a group or a near-duplicate in the main data. "
            "They do not train the fold that validates it."
        )
    return mask


def _get_duplicates(examples: Examples) -> DuplicateGroups:
    duplicates = examples.find_duplicates().duplicates
    assert duplicates is not None
    return duplicates


def _get_split_keys(examples: Examples) -> np.ndarray:
    """Return the digest of each sample's group, or else of its pixels, or else of its id."""
    keys = examples.fingerprints["picture"].copy()
    keys[keys == 0] = hash_groups(examples.ids[keys == 0])
    if examples.groups is not None:
        groups = normalize_groups(examples.groups)
        has_group = ~np.strings.startswith(groups, UNGROUPED_PREFIX)
        keys[has_group] = hash_groups(groups[has_group])
    return keys


def _check_groups(examples: Examples, split_count: int) -> None:
    """Reject the user's groups if they are too few, or if one holds most samples."""
    if examples.groups is None:
        return
    names, sizes = np.unique_counts(examples.groups)
    alternatives = "pass `no_groups=True` if the samples are independent"
    if sizes.max() > np.clip(2 / split_count, *_DOMINANT_GROUP_FRACTIONS) * len(examples):
        raise InputError(
            f"The group {str(names[sizes.argmax()])!r} holds {sizes.max()} of the {len(examples)} "
            "samples, so a model that is scored on it would train on few. If that name is a "
            f"placeholder, leave it empty. Otherwise assign the folds yourself, or {alternatives}."
        )
    if len(names) < split_count:
        raise InputError(
            f"Cannot make {split_count} splits from {len(names)} groups "
            f"({format_truncated_list(names)}). Use fewer folds, or {alternatives}."
        )


def _run_splitter(splitter: Splitter, strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    sample_count = len(strata)
    fold_indices = np.zeros(sample_count, "int64")
    validation_counts = np.zeros(sample_count, "int64")
    uses_all_samples = True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        splits = splitter.split(np.zeros((sample_count, 1)), strata, groups)
        for fold, (training_indices, validation_indices) in enumerate(splits):
            fold_indices[validation_indices] = fold
            validation_counts[validation_indices] += 1
            uses_all_samples &= len(training_indices) + len(validation_indices) == sample_count
    expected = "a splitter that validates each sample once and trains on all others, such as KFold"
    check_argument(uses_all_samples and (validation_counts == 1).all(), "cv", expected, splitter)
    return fold_indices


def _renumber_folds(folds: np.ndarray, sample_count: int) -> np.ndarray:
    expected = f"a scikit-learn splitter, or a fold for each of the {sample_count} samples"
    check_argument(folds.shape == (sample_count,), "cv", expected, folds)
    if folds.dtype.kind in "if" and not (folds >= 0).all():
        raise InputError(
            "Each sample needs a fold of 0 or more. Pass samples that only train as `extra_data`. "
            f"Received: a fold of {folds.min()}"
        )
    names, fold_indices = np.unique(folds, return_inverse=True)
    if len(names) < 2:
        raise InputError(f"At least two folds are needed, but every sample is in fold {names[0]}.")
    return fold_indices


def _find_differing_pairs(sets: list[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    """Return two indices whose `values` differ, for each set of indices that has such a pair."""
    pairs = []
    for indices in sets:
        differs = (values[indices] != values[indices[0]]).reshape(len(indices), -1).any(axis=1)
        if differs.any():
            pairs.append(indices[[0, differs.argmax()]])
    return pairs


def _log_duplicates(examples: Examples, fold_indices: np.ndarray) -> None:
    def format_sets(sets: list[np.ndarray]) -> str:
        return format_truncated_list([" = ".join(examples.ids[indices]) for indices in sets], 3)

    sets = list_duplicate_sets(_get_duplicates(examples).confirmed_ids)
    if spanning_sets := _find_differing_pairs(sets, fold_indices):
        logger.warning(
            f"{len(spanning_sets)} sets of duplicates span the given folds, which inflates the "
            f"scores: {format_sets(spanning_sets)}."
        )
    elif sets:
        logger.info(
            f"{sum(map(len, sets))} images are duplicates, in {len(sets)} sets. "
            "Each set stays in one fold."
        )
    if conflicts := _find_differing_pairs(sets, examples.targets):
        logger.warning(f"Duplicates with conflicting labels: {format_sets(conflicts)}.")


def _log_spanning_groups(examples: Examples, fold_indices: np.ndarray) -> None:
    if examples.groups is None:
        return
    sets = list_duplicate_sets(np.unique_inverse(examples.groups).inverse_indices)
    if names := [examples.groups[pair[0]] for pair in _find_differing_pairs(sets, fold_indices)]:
        logger.warning(
            f"{len(names)} groups span the given folds, which inflates the scores: "
            f"{format_truncated_list(names)}."
        )


def _log_rare_classes(examples: Examples, num_folds: int) -> None:
    if isinstance(examples.task, Multiclass | Ordinal):
        classes, counts = np.unique_counts(examples.task.compute_strata(examples.targets))
        if names := examples.task.decode(classes[counts < num_folds]):
            logger.warning(
                f"Some folds lack these classes, which have fewer than {num_folds} samples: "
                f"{format_truncated_list(names)}."
            )
