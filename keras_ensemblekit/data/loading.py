"""`load_images`: list any mix of sources as one `ImageSet`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.sources import label_tables, shards
from keras_ensemblekit.data.sources.corrections import apply_corrections, read_corrections
from keras_ensemblekit.data.sources.directories import is_image_file, read_directory
from keras_ensemblekit.data.sources.groups import infer_groups_from_paths
from keras_ensemblekit.data.sources.label_tables import TABLE_SUFFIXES, DataFrame
from keras_ensemblekit.data.sources.labels import LabelEncoder, get_implied_task_name
from keras_ensemblekit.data.sources.merging import merge_indices
from keras_ensemblekit.data.sources.names import has_image_suffix
from keras_ensemblekit.data.sources.patterns import apply_group_pattern, apply_label_pattern
from keras_ensemblekit.data.sources.records import ImageRecord, normalize_unicode
from keras_ensemblekit.data.sources.source_index import LoadOptions, SourceIndex
from keras_ensemblekit.data.sources.walking import walk_directory
from keras_ensemblekit.errors import InputError, check_argument, check_choice, format_truncated_list
from keras_ensemblekit.utils.files import PathLike

logger = logging.getLogger(__name__)

type Source = PathLike | Sequence[PathLike] | DataFrame
type Column = str | int


def load_images(
    *sources: Source,
    class_names: Sequence[str] | None = None,
    images: PathLike | None = None,
    id_column: Column | None = None,
    label_column: Column | Sequence[Column] | None = None,
    group_column: Column | None = None,
    fold_column: Column | None = None,
    split_column: Column | None = None,
    label_pattern: str | None = None,
    group_pattern: str | None = None,
    no_groups: bool = False,
    task: str | None = None,
    metric: str | None = None,
    labels: Any = None,
    uncertain_labels: str | None = None,
    decimal_mark: str | None = None,
    corrections: PathLike | None = None,
    keep_na: bool = False,
    skip_unreadable: bool = False,
) -> ImageSet:
    """List images and their labels. The images are decoded later, when their size is known.

    Ambiguous data raises an error that names the argument that resolves it. A column is specified
    by its header, or by its number, counted from 1.

    Args:
        *sources: Each is a directory of class directories, a directory of images, an image, a CSV,
            Excel or Parquet file, a DataFrame, a list of paths, a TFRecord shard, a directory of
            shards, or a pattern such as `"train*.tfrec"`. Several are merged by class name.
        class_names: The classes in order. They also name integer labels. By default directories
            sort as text, as in Keras, and the numbers in tables and shards as numbers.
        images: The directory in or below which a table's images are. Default: the table's.
        id_column: The column that refers to the images.
        label_column: The column of labels, or several: a 0/1 column for each class, or numbers.
        group_column: A column whose equal values never span training and validation. Default: a
            column that identifies a subject, such as `patient_id` or `group`.
        fold_column: A column with each row's fold.
        split_column: A column with each row's split. Its test rows, or else its validation rows,
            are moved to the result's `test_split`.
        label_pattern: A regular expression whose group captures the label in each file name. A
            pattern that contains a `/` is matched against the whole id instead.
        group_pattern: Like `label_pattern`, for the group.
        no_groups: Whether to treat the images as independent, instead of inferring groups.
        task: `"multiclass"`, `"multilabel"`, `"ordinal"` or `"regression"`. Default: inferred from
            the labels.
        metric: The metric to optimize, which the task stores. `"kappa"` implies an ordinal task,
            and `"rmse"` and `"mae"` imply regression.
        labels: For a list of paths: a class, a list of tags or a row of numbers for each.
        uncertain_labels: `"positive"` or `"negative"`: whether -1 in a binary label column is read
            as 1 or 0. Either reads an empty cell as 0.
        decimal_mark: `"."` or `","`, for regression targets. Default: inferred.
        corrections: A `corrections.csv` from the report, whose labels replace the dataset's.
        keep_na: Whether `NA`, `null`, `?` and the like are classes, rather than missing labels.
        skip_unreadable: Whether to continue without images that are missing or cannot be decoded.
            This decodes every file once.

    Returns:
        An `ImageSet`.

    Example:
        >>> import pathlib, cv2, numpy as np, keras_ensemblekit as ek
        >>> for name in ("a", "b", "c"):
        ...     _ = cv2.imwrite(f"{name}.png", np.zeros((20, 30, 3), "uint8"))
        >>> _ = pathlib.Path("pets.csv").write_text("id,tags\\na,cat\\nb,cat dog\\nc,dog\\n")
        >>> pets = ek.load_images("pets.csv")
        >>> pets.task.name, pets.class_names, pets.labels[1].tolist()
        ('multilabel', ['cat', 'dog'], [1.0, 1.0])
    """
    label_columns = [label_column] if isinstance(label_column, str | int) else label_column
    options = LoadOptions(
        images=_to_directory(images),
        id_column=_to_column_name(id_column),
        label_columns=() if label_columns is None else tuple(map(str, label_columns)),
        group_column=_to_column_name(group_column),
        fold_column=_to_column_name(fold_column),
        split_column=_to_column_name(split_column),
        label_pattern=label_pattern,
        group_pattern=group_pattern,
        no_groups=no_groups,
        class_names=_normalize_class_names(class_names),
        task_name=get_implied_task_name(task, metric),
        uncertain_labels=uncertain_labels,
        decimal_mark=decimal_mark,
        keep_na=keep_na,
        skip_unreadable=skip_unreadable,
    )
    _check_options(options, labels)
    index = _index_sources(sources, labels, options)
    if not index.has_labels:
        return _create_image_set(index, None, options)

    encoder = LabelEncoder(
        source=index.name,
        labels=[record.label for record in index.records if record.label is not None],
        columns=index.label_columns,
        labels_are_directories=index.labels_are_directories,
        may_be_continuous=index.may_be_continuous,
        number_format=index.number_format,
        class_names=options.class_names,
        task_name=task,
        metric=metric,
    )
    if corrections is not None:
        path = Path(corrections).expanduser()
        index.corrections = read_corrections(path)
        apply_corrections(index, encoder, path)
    image_set = _create_image_set(index, encoder, options)
    return _hold_out_test_split(image_set, index) if options.split_column else image_set


def load_unlabeled_images(
    *sources: Source,
    images: PathLike | None = None,
    id_column: Column | None = None,
    skip_unreadable: bool = False,
) -> ImageSet:
    """List every image for prediction, without reading labels. See `load_images`."""
    options = LoadOptions(
        is_for_prediction=True,
        images=_to_directory(images),
        id_column=_to_column_name(id_column),
        skip_unreadable=skip_unreadable,
    )
    return _create_image_set(_index_sources(sources, None, options), None, options)


def is_image_source(x: Any) -> bool:
    """Return whether `x` is an `ImageSet`, a path, or a DataFrame or list of paths."""
    if isinstance(x, ImageSet | str | os.PathLike):
        return True
    if _is_data_frame(x):
        return any(dtype.kind == "O" for dtype in [*x.dtypes, x.index.dtype])
    first = _get_first_item(x)
    return isinstance(first, os.PathLike) or (isinstance(first, str) and has_image_suffix(first))


def to_image_set(data: ImageSet | Source, labels: Any = None, **options: Any) -> ImageSet:
    """Return `data` if it is an `ImageSet`, and otherwise load it with the given `options`."""
    if isinstance(data, ImageSet):
        check_argument(labels is None, "labels", "None for an ImageSet", type(labels))
        return data
    try:
        return load_images(data, labels=labels, **options)
    except InputError as error:
        if "`" in str(error):  # It names a keyword, which the user's call does not accept.
            error.add_note("Pass the keyword to `ek.load_images`, and its result as the data.")
        raise


def _check_options(options: LoadOptions, labels: Any) -> None:
    if options.label_pattern and (options.label_columns or labels is not None):
        raise InputError("`label_pattern` cannot be combined with other labels.")
    if sum(map(bool, [options.group_column, options.group_pattern, options.no_groups])) > 1:
        raise InputError("Pass only one of `group_column`, `group_pattern` and `no_groups`.")
    check_choice("uncertain_labels", options.uncertain_labels, (None, "positive", "negative"))
    check_choice("decimal_mark", options.decimal_mark, (None, ".", ","))


def _normalize_class_names(class_names: Sequence[str] | None) -> tuple[str, ...] | None:
    if class_names is None:
        return None
    names = tuple(normalize_unicode(str(name)) for name in class_names)
    check_argument(len(set(names)) == len(names), "class_names", "distinct", class_names)
    return names


def _to_directory(images: PathLike | None) -> Path | None:
    directory = None if images is None else Path(images).expanduser()
    check_argument(directory is None or directory.is_dir(), "images", "a directory", str(images))
    return directory


def _to_column_name(column: Column | None) -> str | None:
    return None if column is None else str(column)


def _is_data_frame(x: object) -> bool:
    return hasattr(x, "columns") and hasattr(x, "isna")


def _get_first_item(x: Any) -> object:
    """Return the first item of a list, or of a one-dimensional array or Series. Otherwise None."""
    is_array = isinstance(getattr(x, "dtype", None), np.dtype) or hasattr(x, "isna")
    is_flat = isinstance(x, list | tuple) or (is_array and len(x.shape) == 1)
    return next(iter(x), None) if is_flat else None


def _index_sources(sources: Sequence[Source], labels: Any, options: LoadOptions) -> SourceIndex:
    check_argument(sources, "sources", "at least one path", sources)
    paths = [Path(item).expanduser() for item in sources if isinstance(item, str | os.PathLike)]
    if labels is not None and (len(sources) > 1 or paths or _is_data_frame(sources[0])):
        raise InputError("Labels can be passed only for one list of paths. This data has its own.")
    if len(paths) == len(sources) > 1 and all(map(shards.is_shard, paths)):
        indices = [shards.read_shards(format_truncated_list(paths, 1), paths, options)]
    else:
        indices = [_index_source(source, labels, options) for source in sources]
    for index in indices:
        if options.label_pattern:
            apply_label_pattern(index, options.label_pattern)
        if options.group_pattern:
            apply_group_pattern(index, options.group_pattern)
        elif not options.is_for_prediction and not options.no_groups:
            infer_groups_from_paths(index)
    return merge_indices(indices, options)


def _index_source(source: Source, labels: Any, options: LoadOptions) -> SourceIndex:
    if _is_data_frame(source):
        return label_tables.read_data_frame(source, options)
    if isinstance(source, str | os.PathLike):
        return _index_path(Path(source).expanduser(), options)
    is_path_list = isinstance(_get_first_item(source), str | os.PathLike)
    check_argument(is_path_list, "data", "a path, a DataFrame or a list of paths", type(source))
    return label_tables.read_paths(list(source), labels, options)


def _index_path(path: Path, options: LoadOptions) -> SourceIndex:
    if not path.exists():
        if shard_paths := sorted(filter(shards.is_shard, path.parent.glob(path.name))):
            return shards.read_shards(str(path), shard_paths, options)
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        tree = walk_directory(path)
        if tree.errors:
            raise InputError(tree.errors[0])
        if shard_files := shards.find_shards(path, tree.files):
            return shards.read_shard_directory(path, shard_files, tree, options)
        return read_directory(path, tree, options)
    if not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    if shards.is_shard(path):
        return shards.read_shards(str(path), [path], options)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return label_tables.read_table_file(path, options)
    if is_image_file(path.parent, path.name):
        records = [ImageRecord(path.name, path)]
        return SourceIndex(str(path), records, [path], unlabeled_reason=f"{path} has no labels.")
    raise InputError(
        f"{path} is not a directory, an image, a TFRecord shard or a table "
        f"({', '.join(TABLE_SUFFIXES)}). Export its labels as CSV, with a row for each image."
    )


def _create_image_set(
    index: SourceIndex, encoder: LabelEncoder | None, options: LoadOptions
) -> ImageSet:
    if index.inferences:
        task = f"; {encoder.describe_task()}" if encoder else ""
        inferences = ", ".join(index.inferences)
        logger.info(f"Read {len(index.records)} images from {index.name}: {inferences}{task}.")
    for notice in index.notices:
        logger.info(notice)
    images = ImageSet(index.records, index.dataset_paths, encoder, index.unlabeled_reason)
    images.unused_columns = index.unused_columns
    images.corrections = index.corrections
    return images.drop_unreadable() if options.skip_unreadable else images


def _hold_out_test_split(images: ImageSet, index: SourceIndex) -> ImageSet:
    """Return the training rows, with the held-out rows as their `test_split`.

    Cross-validation replaces a validation split, so that is held out only without a test split.
    """
    splits = np.array([record.split for record in images.records])
    held_out_split = "test" if "test" in splits else "validation"
    is_held_out = splits == held_out_split
    if is_held_out.all() or not is_held_out.any():
        raise InputError(f"`split_column` assigns every row of {index.name} to {splits[0]!r}.")
    training_images = images[~is_held_out]
    training_images.test_split = images[is_held_out]
    logger.info(f"The {is_held_out.sum()} {held_out_split} rows are the test split.")
    return training_images
