"""`Member`: a model, with the properties that its file does not record."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from keras_ensemblekit.data.sources.class_names import read_class_names
from keras_ensemblekit.ensembles.normalization import (
    CHANNEL_ORDERS,
    PREPROCESSING_MODES,
    InputNormalization,
)
from keras_ensemblekit.errors import (
    check_argument,
    check_choice,
    check_range,
    format_truncated_list,
)
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.utils.files import PathLike


@dataclass(frozen=True)
class Member:
    """Wraps a model, a file or a run, to state properties that it does not record.

    Args:
        source: A model, a `.keras` or `.h5` file, a `Run` or its directory.
        outputs: `"softmax"`, `"sigmoid"`, `"logits"`, `"sigmoid_logits"`, `"scores"` or
            `"regression"`. Default: inferred from the loss, the last activation and a probe batch.
        input_range: The pixel range of its training images, such as `(0, 1)`. The ensemble takes
            0..255 and rescales for this member. Default: detected.
        preprocessing: Instead of `input_range`, the mode of Keras's `preprocess_input` that was
            applied to its training images: `"caffe"`, `"torch"` or `"tf"`.
        channel_order: The order in which its training images were read, before any
            `preprocessing`: `"rgb"`, or `"bgr"` as from `cv2.imread`. Default: detected from
            labeled images, and otherwise `"rgb"`.
        class_names: Its class names in output order, or a file with one on each line.
        name: Its name in the leaderboard.
        safe_mode: `False` lets a file run the code of its `Lambda` layers.

    Example:
        >>> member = Member("keras_model.h5", input_range=(-1, 1), class_names=["cat", "dog"])
        >>> member.normalization.description
        '-1..1'
    """

    source: Any
    _: KW_ONLY
    outputs: str | None = None
    input_range: Sequence[float] | None = None
    preprocessing: str | None = None
    channel_order: str | None = None
    class_names: Sequence[str] | PathLike | None = None
    name: str | None = None
    safe_mode: bool = True

    def __post_init__(self) -> None:
        check_choice("outputs", self.outputs, [None, *(option.value for option in OutputType)])
        if self.input_range is not None:
            check_range("input_range", self.input_range)
            expected = "omitted when `input_range` is given"
            check_argument(not self.preprocessing, "preprocessing", expected, self.preprocessing)
        check_choice("preprocessing", self.preprocessing, [None, *PREPROCESSING_MODES])
        check_choice("channel_order", self.channel_order, [None, *CHANNEL_ORDERS])
        if (names := self.class_name_list) is not None:
            are_valid = names and all(names) and len(set(names)) == len(names)
            received = format_truncated_list(names)
            check_argument(are_valid, "class_names", "distinct and non-empty", received)

    @cached_property
    def class_name_list(self) -> list[str] | None:
        """`class_names` as a list, read from the file if it names one."""
        if isinstance(self.class_names, str | os.PathLike):
            return read_class_names(Path(self.class_names).expanduser())
        return None if self.class_names is None else list(map(str, self.class_names))

    @property
    def normalization(self) -> InputNormalization | None:
        """The normalization that `input_range` or `preprocessing` states."""
        if self.input_range is not None:
            return InputNormalization.from_range(self.input_range)
        return None if self.preprocessing is None else PREPROCESSING_MODES[self.preprocessing]
