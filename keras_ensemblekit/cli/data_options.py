"""The options that control how DATA is read."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keras_ensemblekit.cli.command import PATH, combine_options, option

if TYPE_CHECKING:
    from keras_ensemblekit.data.image_set import ImageSet

SECTION = "Reading data"

_IMAGE_KEYWORDS = ("images", "id_column", "skip_unreadable")
_LABEL_KEYWORDS = (
    "task",
    "label_column",
    "label_pattern",
    "group_column",
    "group_pattern",
    "no_groups",
    "fold_column",
    "split_column",
    "uncertain_labels",
    "decimal_mark",
    "corrections",
    "keep_na",
)

image_options = combine_options(
    option(
        "--images",
        type=PATH,
        metavar="DIR",
        help="Directory of a table's images. Default: the table's directory.",
        section=SECTION,
    ),
    option(
        "--id-column",
        metavar="NAME",
        help="Column that refers to the images. Default: inferred.",
        section=SECTION,
    ),
    option(
        "--skip-unreadable",
        is_flag=True,
        help="Continue without images that are missing or cannot be decoded.",
        section=SECTION,
    ),
)
label_options = combine_options(
    option(
        "--task",
        type=click.Choice(["multiclass", "multilabel", "ordinal", "regression"]),
        help="Task type. Default: inferred from the labels.",
        section=SECTION,
    ),
    option(
        "--label-column",
        multiple=True,
        metavar="NAME",
        help="Column of labels, by header or number. Repeat for several. Default: inferred.",
        section=SECTION,
    ),
    option(
        "--label-pattern",
        metavar="REGEX",
        help="Captures the label in each file name, or in the whole id if it contains a /.",
        section=SECTION,
    ),
    option(
        "--group-column",
        metavar="NAME",
        help="Rows with equal values stay in one fold. Default: a subject id, such as patient_id.",
        section=SECTION,
    ),
    option(
        "--group-pattern",
        metavar="REGEX",
        help="Captures the group in each file name, or in the whole id if it contains a /.",
        section=SECTION,
    ),
    option(
        "--no-groups",
        is_flag=True,
        help="Treat the images as independent, instead of inferring groups.",
        section=SECTION,
    ),
    option(
        "--split-column",
        metavar="NAME",
        help="Column that marks the test rows, such as split or is_valid.",
        section=SECTION,
    ),
    option(
        "--uncertain-labels",
        type=click.Choice(["positive", "negative"]),
        help="Read -1 in a binary label column as 1 or as 0, and an empty cell as 0.",
        section=SECTION,
    ),
    option(
        "--decimal-mark",
        type=click.Choice([".", ","]),
        help="Decimal mark of regression targets. Default: inferred.",
        section=SECTION,
    ),
    option(
        "--keep-na",
        is_flag=True,
        help="Read NA, None and ? as classes, not as missing labels.",
        section=SECTION,
    ),
)


def pop_load_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the keywords of `load_images` from a command's options, and return those passed."""
    values = {name: options.pop(name, None) for name in (*_IMAGE_KEYWORDS, *_LABEL_KEYWORDS)}
    return {name: value for name, value in values.items() if value}


def load_labeled_data(paths: Sequence[Path], load_options: dict[str, Any]) -> "ImageSet":
    from keras_ensemblekit.data.loading import load_images

    _silence_opencv()
    return load_images(*paths, **load_options)


def load_unlabeled_data(paths: Sequence[Path], load_options: dict[str, Any]) -> "ImageSet":
    from keras_ensemblekit.data.loading import load_unlabeled_images

    _silence_opencv()
    keywords = {name: load_options[name] for name in _IMAGE_KEYWORDS if name in load_options}
    return load_unlabeled_images(*paths, **keywords)


def _silence_opencv() -> None:
    """Disable OpenCV's log, which lacks file names. Decoding reports unreadable files itself."""
    import cv2

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
