"""Collect the members' predictions for samples outside their training sets, to fit weights to."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_ensemblekit.data import duplicates, splitting
from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.ensembles.classes import find_column_order, find_common_task
from keras_ensemblekit.ensembles.ensemble import Ensemble
from keras_ensemblekit.ensembles.labeled_data import LabeledData, load_labeled_data
from keras_ensemblekit.errors import InputError, check_argument, format_truncated_list
from keras_ensemblekit.runs.run import Run
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.tasks import Task

logger = logging.getLogger(__name__)

_FOLD_COUNT = 5  # For scoring weights on samples that they were not fitted to.
_MAX_OVERLAP_FRACTION = 0.01
_MAX_DUPLICATE_FRACTION = 0.5


@dataclass(frozen=True)
class ValidationPredictions:
    """Each member's predictions for the same labeled samples.

    Attributes:
        description: Which samples they are, for messages.
        members: The predictions of each member.
        data: The samples, or `None` if the predictions are the out-of-fold ones of runs.
    """

    description: str
    members: list[Predictions]
    data: LabeledData | None = None


class IncomparableRunsError(InputError):
    """Raised for runs whose out-of-fold predictions cannot be compared."""


def collect_out_of_fold(named_runs: Sequence[tuple[str, Run]]) -> ValidationPredictions:
    """Align the stored out-of-fold predictions of runs. No model is loaded.

    Raises:
        IncomparableRunsError: If the runs have different samples, or one leaks another's groups.
    """
    task = find_common_task([(name, run.task) for name, run in named_runs]).without_decision_rule()
    members = [_reorder_classes(run.predictions, task) for _, run in named_runs]
    first_name, first_run = named_runs[0]
    for (name, run), predictions in zip(named_runs, members):
        has_same_targets = np.array_equal(predictions.y_true, members[0].y_true)
        if not (has_same_targets and _have_same_samples(run, first_run)):
            raise IncomparableRunsError(
                f"{first_name} and {name} were trained on different samples or labels, so their "
                'out-of-fold predictions cannot be compared. Pass `data`, or `weights="equal"`.'
            )
    for grouped, other in itertools.permutations(named_runs, 2):
        _check_groups_respected(*grouped, *other)
    # The confidence intervals and the folds are those of a run with groups, if there is one.
    reference = next((member for member in members if member.groups is not None), members[0])
    members = [
        replace(reference.replace_values(member.values), caveats=member.caveats)
        for member in members
    ]
    description = f"{len(reference)} out-of-fold samples, each predicted by one fold model of a run"
    return ValidationPredictions(description, members)


def predict_on_data(
    ensemble: Ensemble, runs: Sequence[Run], data: Any, allow_seen_data: bool
) -> ValidationPredictions:
    """Run each member of `ensemble` on `data`: images, a pair `(x, y)` or a dataset.

    Args:
        ensemble: The members.
        runs: Those of them that are runs, which store more about their training data.
        data: Labeled samples.
        allow_seen_data: Whether to accept samples that are in a member's training set.
    """
    ensemble, examples, images = load_labeled_data(ensemble, data)
    overlap_count = int(ensemble.find_overlap(examples).sum()) if allow_seen_data else 0
    if not allow_seen_data:
        indices = np.flatnonzero(_select_unseen_samples(ensemble, runs, examples))
        examples, images = examples.select_samples(indices), images and images[indices]
    examples = examples.find_duplicates()
    fold_count = min(_FOLD_COUNT, len(np.unique(examples.group_ids)))
    check_argument(fold_count > 1, "data", "at least two distinct samples", len(examples))
    folds = splitting.assign_folds(examples, fold_count, seed=0, verbose=False)
    labeled_data = LabeledData(ensemble, examples, images)
    members = [
        Predictions(
            examples.ids.tolist(),
            values,
            ensemble.task.without_decision_rule(),
            targets=examples.targets,
            folds=folds,
            groups=examples.groups,
            caveats=ensemble.list_overlap_caveats(examples, overlap_count),
        )
        for values in ensemble.predict_members(labeled_data.inputs)
    ]
    if names := [
        member.name
        for member, predictions in zip(ensemble.members, members)
        if predictions.is_near_chance or _predicts_one_label(predictions)
    ]:
        logger.warning(
            "Near chance: %s. Check that the data has the classes that it was trained on, and "
            "any `input_range` or `preprocessing` that you stated.",
            format_truncated_list(names),
        )
    description = f"{len(examples)} {'images' if images else 'samples'} of the given data"
    return ValidationPredictions(description, members, labeled_data)


def _predicts_one_label(predictions: Predictions) -> bool:
    """A wrong pixel range often keeps the ranking of the samples, but not their labels."""
    return bool((predictions.decisions == predictions.decisions[0]).all())


def _reorder_classes(predictions: Predictions, task: Task) -> Predictions:
    order = find_column_order(predictions.task, task)
    values, targets = predictions.values, predictions.targets
    assert targets is not None
    if order:
        values = values[:, order]
        targets = np.argsort(order)[targets] if targets.ndim == 1 else targets[:, order]
    return replace(predictions, values=values, task=task, targets=targets)


def _have_same_samples(first: Run, second: Run) -> bool:
    if np.array_equal(first.ids, second.ids):
        return True
    sample_count = len(first.ids)
    return duplicates.are_aligned(
        first.fingerprints[:sample_count], second.fingerprints[:sample_count]
    )


def _check_groups_respected(grouped_name: str, grouped: Run, other_name: str, other: Run) -> None:
    """Reject a run that validated on groups that it trained on, since it would get the weight."""
    if grouped.groups is None:
        return
    groups = grouped.groups[: len(grouped.folds)]
    # Folds that a user assigned may already split some groups of their own run.
    leaked = _find_split_groups(groups, other.folds) - _find_split_groups(groups, grouped.folds)
    if leaked:
        raise IncomparableRunsError(
            f"The folds of {other_name} split {len(leaked)} of the groups of {grouped_name}, which "
            f"inflates its out-of-fold score. Train {other_name} with the same groups, or pass "
            "`data` from other groups."
        )


def _find_split_groups(groups: np.ndarray, folds: np.ndarray) -> set[int]:
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    return set(group_indices[folds != folds[first_indices][group_indices]].tolist())


def _select_unseen_samples(
    ensemble: Ensemble, runs: Sequence[Run], examples: Examples
) -> np.ndarray:
    """Reject training data, but only exclude the few duplicates that any two datasets share."""
    if len(examples.fingerprints):
        overlap_mask = excluded_mask = ensemble.find_overlap(examples)
        if runs:
            trained = np.concatenate([run.fingerprints for run in runs])
            duplicate_mask = duplicates.match_duplicates(examples.fingerprints, trained)
            excluded_mask = overlap_mask | duplicate_mask
    else:
        digests = [run.manifest.settings.data_digest for run in runs]
        overlap_mask = excluded_mask = np.full(len(examples), examples.compute_digest() in digests)
    if (
        overlap_mask.mean() > _MAX_OVERLAP_FRACTION
        or excluded_mask.mean() > _MAX_DUPLICATE_FRACTION
    ):
        raise InputError(
            f"The members trained on {excluded_mask.sum()} of the {len(examples)} samples of the "
            f"data ({format_truncated_list(examples.ids[excluded_mask], 3)}), or on their groups, "
            "which would favor the member that overfits most. Pass other data, omit `data` for "
            "runs, or pass `allow_seen_data=True`."
        )
    if excluded_mask.any():
        logger.info(
            "Excluded %d images of the data that have a duplicate or a group in the training set.",
            excluded_mask.sum(),
        )
    return ~excluded_mask
