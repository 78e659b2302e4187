"""Read a directory of images, with one subdirectory per class or without labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from keras_ensemblekit.data.images.formats import has_image_content
from keras_ensemblekit.data.sources.groups import is_subject_directory
from keras_ensemblekit.data.sources.masks import find_masks
from keras_ensemblekit.data.sources.names import (
    has_digit,
    has_image_suffix,
    infer_split,
    remove_split_words,
)
from keras_ensemblekit.data.sources.records import ImageRecord, normalize_unicode
from keras_ensemblekit.data.sources.source_index import LoadOptions, SourceIndex
from keras_ensemblekit.data.sources.walking import FileTree, format_ignored_files
from keras_ensemblekit.errors import InputError, format_truncated_list

# Images that cannot be decoded. They are listed so that decoding reports them.
_UNSUPPORTED_SUFFIXES = (".nii", ".nii.gz", ".svs", ".dng", ".cr2", ".nef", ".jxl")
# Annotation files can be as many as the images, so their content is not inspected.
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".csv")


def read_directory(directory: Path, tree: FileTree, options: LoadOptions) -> SourceIndex:
    """List the images in `tree`. An id is a relative path, and a label its first directory."""
    files: list[str] = []
    other_files: list[str] = []
    for file in tree.files:
        (files if is_image_file(directory, file) else other_files).append(file)
    if not files:
        raise InputError(f"{directory} has no images. Expected one directory of images per class.")
    masks = set() if options.is_for_prediction else find_masks(directory, files)
    if masks:
        files = [file for file in files if file not in masks]
    nested_files = [file for file in files if "/" in file]
    top_level_files = [file for file in files if "/" not in file]
    ignored: dict[str, Collection[str]] = {
        "segmentation masks": sorted(masks),
        "files that are not images": other_files + tree.special,
        "hidden or system entries": tree.hidden,
    }

    index = SourceIndex(str(directory), [], [directory])
    if not options.reads_source_labels or len(top_level_files) > len(nested_files):
        index.records = [ImageRecord(file, directory / file) for file in files]
        index.unlabeled_reason = (
            f"{directory} has no labels. Use one directory per class or a table of labels, "
            "or pass `label_pattern` if the file names contain them."
        )
    else:
        subdirectories = _list_subdirectories(nested_files)
        _reject_splits(directory, subdirectories)
        _reject_repeated_classes(directory, subdirectories, options)
        labels = {name: normalize_unicode(name) for name in subdirectories}
        index.records = [
            ImageRecord(file, directory / file, labels[file.partition("/")[0]])
            for file in nested_files
        ]
        index.labels_are_directories = True
        ignored["images outside the class directories"] = top_level_files
        other_directories = {file.partition("/")[0] for file in other_files if "/" in file}
        if empty_directories := sorted(other_directories - set(subdirectories)):
            index.notices.append(
                f"These directories of {directory} have no images, and are not classes: "
                f"{format_truncated_list(empty_directories)}."
            )
    index.notices += format_ignored_files(directory, ignored)
    return index


def is_image_file(directory: Path, file: str) -> bool:
    """Return whether `file` is an image by its suffix or, failing that, by its first bytes."""
    if has_image_suffix(file) or file.lower().endswith(_UNSUPPORTED_SUFFIXES):
        return True
    return not file.lower().endswith(_TEXT_SUFFIXES) and has_image_content(directory / file)


def _list_subdirectories(files: Sequence[str]) -> dict[str, set[str]]:
    """Return the names of the directories directly inside each top-level directory of `files`."""
    subdirectories: dict[str, set[str]] = {}
    for parent in dict.fromkeys(file.rpartition("/")[0] for file in files):
        top_level, *nested = parent.split("/")
        subdirectories.setdefault(top_level, set()).update(nested[:1])
    return subdirectories


def _reject_splits(directory: Path, subdirectories: dict[str, set[str]]) -> None:
    """Reject `train/` next to `test/`.

    "train" next to "bus" is a class, as is "train_station" next to "test_tube" and "zebra".
    """
    splits = [name for name in subdirectories if infer_split(name)]
    if len(set(map(infer_split, splits))) < 2:
        return
    other_words = list(map(remove_split_words, splits))
    have_equal_stems = len(set(other_words)) < len(splits)
    are_all_directories = len(splits) == len(subdirectories) and not all(other_words)
    contain_classes = any(len(subdirectories[name]) > 1 for name in splits)
    if have_equal_stems or are_all_directories or contain_classes:
        raise InputError(
            f"{directory} contains splits ({format_truncated_list(splits)}), not classes. "
            f"Use {_find_training_source(directory, splits)}, or another split."
        )


def _find_training_source(directory: Path, splits: Collection[str]) -> Path:
    tables = [path.name for path in sorted(directory.glob("*.csv"))]
    candidates = [name for name in [*tables, *splits] if infer_split(name) == "train"]
    return (
        directory / (candidates or sorted(splits, key=lambda name: infer_split(name) == "test"))[0]
    )


def _reject_repeated_classes(
    directory: Path, subdirectories: dict[str, set[str]], options: LoadOptions
) -> None:
    """Reject directories with equally named subdirectories, which may be the real classes."""

    def is_group(name: str) -> bool:
        return is_subject_directory(name) or (bool(options.group_pattern) and has_digit(name))

    counts = Counter(name for names in [subdirectories, *subdirectories.values()] for name in names)
    for parent, names in subdirectories.items():
        repeated = sorted(name for name in names if counts[name] > 1 and not is_group(name))
        if len(repeated) > 1:
            raise InputError(
                f"{directory} contains the directories {format_truncated_list(repeated)} several "
                f"times, so the classes are ambiguous. Use {directory / parent}, or pass "
                "`label_pattern`: '^([^/]+)/' selects an image's first directory, and "
                "'([^/]+)/[^/]+$' its last."
            )
