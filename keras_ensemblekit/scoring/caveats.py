"""Caveats: conditions under which a score may overestimate the performance on new data.

Caveats are attached to `Predictions`, so that every view of a score shows them beside it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras_ensemblekit.errors import format_truncated_list


class Caveat(NamedTuple):
    """One reason why a score may not hold on new data.

    Attributes:
        code: A stable identifier for programs, such as `"no_groups"`.
        message: The reason, in sentences.
    """

    code: str
    message: str


def find_split_caveats(
    *, has_groups: bool, unused_columns: Sequence[str] = (), corrected_label_count: int = 0
) -> tuple[Caveat, ...]:
    """Return the caveats of every score on a split of the user's data.

    Args:
        has_groups: Whether the user defined groups or folds.
        unused_columns: The columns of the label table that were not read.
        corrected_label_count: The number of labels that a corrections file changed.
    """
    caveats = []
    if not has_groups:
        message = (
            "No groups were given. Near-duplicate detection cannot find other photos of one "
            "subject, so such photos may be in both training and validation. If there are any, "
            "pass `group_column` or `group_pattern`."
        )
        caveats.append(Caveat("no_groups", message))
    if unused_columns:
        message = (
            f"Unused columns: {_format_names(unused_columns)}. If one identifies a subject, a site "
            "or a batch, its images may be in both training and validation."
        )
        caveats.append(Caveat("unused_columns", message))
    if corrected_label_count:
        message = (
            f"Labels changed by `corrections`: {corrected_label_count:,}. Labels that were "
            "changed to a model's suggestions favor similar models."
        )
        caveats.append(Caveat("corrected_labels", message))
    return tuple(caveats)


def find_selection_caveats(
    *, epoch_selected_models: Sequence[str] = (), screened_models: Sequence[str] = ()
) -> tuple[Caveat, ...]:
    """Return the caveats of an out-of-fold score whose validation folds also made choices.

    Args:
        epoch_selected_models: The models for which a callback chose the epoch on validation data.
        screened_models: The models that were kept or dropped by their validation score.
    """
    caveats = []
    if epoch_selected_models:
        message = (
            f"A callback chose the epoch of {_format_names(epoch_selected_models)} on the "
            "validation folds that are scored here."
        )
        caveats.append(Caveat("epoch_selection", message))
    if screened_models:
        message = (
            "Models were selected on the folds that are scored here. "
            f"Screened: {_format_names(screened_models)}."
        )
        caveats.append(Caveat("model_selection", message))
    return tuple(caveats)


def find_test_caveats(*, similar_image_count: int) -> tuple[Caveat, ...]:
    """Return the caveats that only the score on a run's test split has.

    Args:
        similar_image_count: The number of test images that resemble a training image, which stayed
            in training because it is not a confirmed duplicate.
    """
    if not similar_image_count:
        return ()
    message = (
        f"Test images that resemble a training image: {similar_image_count:,}. They are not "
        "confirmed duplicates, but may show the same subject."
    )
    return (Caveat("similar_test_images", message),)


def find_overlap_caveats(
    *,
    overlap_count: int,
    sample_count: int,
    has_training_record: bool = True,
    has_unchecked_groups: bool = False,
) -> tuple[Caveat, ...]:
    """Return the caveats of a trained model's score on separate data.

    Args:
        overlap_count: The number of samples that are known to overlap the training set.
        sample_count: The number of scored samples.
        has_training_record: Whether every model records the images that it was fitted to.
        has_unchecked_groups: Whether a model was trained with groups that cannot be compared
            with those of the scored samples.
    """
    caveats = []
    if overlap_count:
        message = (
            f"{overlap_count:,} of these {sample_count:,} images, or their groups, were used to "
            "train the model or to fit its ensemble weights."
        )
        caveats.append(Caveat("training_overlap", message))
    if not has_training_record:
        message = (
            "The model does not record all of its training images, so overlap with them cannot "
            "be ruled out."
        )
        caveats.append(Caveat("unchecked_overlap", message))
    if has_unchecked_groups:
        message = (
            "The model was trained with groups, but new images of those groups cannot be detected "
            "here. That needs the run directory as the model, and data with groups."
        )
        caveats.append(Caveat("unchecked_groups", message))
    return tuple(caveats)


def find_class_caveats(missing_classes: Sequence[str]) -> tuple[Caveat, ...]:
    """Return the caveat of a score on samples that lack `missing_classes`."""
    if not missing_classes:
        return ()
    message = f"The score covers no image of {_format_names(missing_classes)}."
    return (Caveat("missing_classes", message),)


def format_caveats(caveats: Sequence[Caveat]) -> list[str]:
    """Return one line of text for each caveat."""
    return [f"Caveat: {caveat.message}" for caveat in caveats]


def _format_names(names: Sequence[str]) -> str:
    return format_truncated_list([repr(str(name)) for name in names])
