"""The options that every reader receives, and the index that it returns."""

from dataclasses import dataclass, field
from pathlib import Path

from keras_ensemblekit.data.sources.numeric import NumberFormat
from keras_ensemblekit.data.sources.records import Correction, ImageRecord


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `load_images` that control how a source is read.

    Attributes:
        is_for_prediction: Whether to list the images only, without reading or checking annotations.
        task_name: The task that the user passed, or that the metric implies.
    """

    is_for_prediction: bool = False
    images: Path | None = None
    id_column: str | None = None
    label_columns: tuple[str, ...] = ()
    group_column: str | None = None
    fold_column: str | None = None
    split_column: str | None = None
    label_pattern: str | None = None
    group_pattern: str | None = None
    no_groups: bool = False
    class_names: tuple[str, ...] | None = None
    task_name: str | None = None
    uncertain_labels: str | None = None
    decimal_mark: str | None = None
    keep_na: bool = False
    skip_unreadable: bool = False

    @property
    def reads_source_labels(self) -> bool:
        """Whether labels come from the source's own columns or directory names."""
        return not self.is_for_prediction and not self.label_pattern

    @property
    def infers_groups(self) -> bool:
        """Whether the user left the groups to the reader."""
        is_specified = self.group_column or self.group_pattern or self.no_groups
        return not self.is_for_prediction and not is_specified


@dataclass
class SourceIndex:
    """The images of one source.

    Attributes:
        name: The source, for messages.
        records: One for each image.
        dataset_paths: Files and directories into which no output may be written.
        inferences: What the reader inferred, as phrases of one log line.
        notices: Sentences about what the reader found and did not use.
        unlabeled_reason: The error message for a caller that needs labels, if there are none.
        label_columns: The headers of the label columns.
        unused_columns: The headers of the columns without a role.
        labels_are_directories: Whether the labels are the names of class directories.
        may_be_continuous: Whether a sample submission suggests that integer labels are quantities.
        number_format: How numeric labels are written.
        corrections: The reviewed labels.
    """

    name: str
    records: list[ImageRecord]
    dataset_paths: list[Path] = field(default_factory=list)
    inferences: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    unlabeled_reason: str = ""
    label_columns: tuple[str, ...] = ()
    unused_columns: list[str] = field(default_factory=list)
    labels_are_directories: bool = False
    may_be_continuous: bool = False
    number_format: NumberFormat = field(default_factory=NumberFormat)
    corrections: list[Correction] = field(default_factory=list)

    @property
    def has_labels(self) -> bool:
        return self.records[0].label is not None
