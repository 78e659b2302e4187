"""`Task`: the meaning of a dataset's labels. It is inferred once, and all other code consults it.

| Task       | Targets                | Predicted values             | Predicted labels |
| ---------- | ---------------------- | ---------------------------- | ---------------- |
| Multiclass | a class index          | a probability per class      | as the targets   |
| Multilabel | 0 or 1 for each label  | a probability per label      | as the targets   |
| Ordinal    | a level index          | one number, on that scale    | as the targets   |
| Regression | a number per column    | a number per column          | the values       |
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from keras_ensemblekit.errors import InputError, check_choice, format_truncated_list

# A label as it was read: one name, a sample's tags, or the text of a sample's numbers.
type Label = str | tuple[str, ...]

_REGRESSION_STRATUM_COUNT = 10
_MAX_CLASS_INDEX = 100_000  # Larger integers are regression targets.


class HeadConfig(NamedTuple):
    """The output layer and the loss for a task, as arguments for Keras."""

    units: int
    activation: str | None
    loss: str | dict[str, Any]


@dataclass(frozen=True)
class Task(ABC):
    """The type of prediction, its classes, and the rule that turns values into labels.

    Attributes:
        class_names: The classes, labels, ordinal levels or regression columns, in order.
        is_named: `False` if the classes have no names, so that `class_names` counts from 0.
        metric: The metric that the user chose, if any.
    """

    name: ClassVar[str]
    target_noun: ClassVar[str]  # What `class_names` lists, for messages.
    metrics: ClassVar[tuple[str, ...]]  # The first is the default.

    class_names: tuple[str, ...]
    _: KW_ONLY
    is_named: bool = True
    metric: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))
        if self.metric is not None and self.metric not in self.metrics:
            raise InputError(
                f"The metric {self.metric!r} does not score a {self.name} task. "
                f"These do: {', '.join(self.metrics)}."
            )

    @classmethod
    def from_class_count(cls, count: int) -> Self:
        """Create a task whose classes have no names."""
        return cls(tuple(map(str, range(count))), is_named=False)

    @property
    def public_class_names(self) -> list[str] | None:
        """The value of the public `class_names` attributes: `None` for unnamed classes."""
        return list(self.class_names) if self.is_named else None

    @property
    def description(self) -> str:
        return f"{self.name} ({self.target_noun}: {format_truncated_list(self.class_names)})"

    @property
    def loss_metric(self) -> str:
        """The smooth metric, which needs the fewest samples to detect a small improvement."""
        return "log_loss" if "log_loss" in self.metrics else "mse"

    @property
    def output_count(self) -> int:
        """The number of values that are predicted for a sample."""
        return len(self.class_names)

    @abstractmethod
    def encode(self, labels: Sequence[Label]) -> np.ndarray:
        """Convert labels to targets."""

    @abstractmethod
    def decode(self, targets: np.ndarray) -> list[str]:
        """Convert targets or predicted labels to text."""

    @abstractmethod
    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return each sample's stratum, a small integer, for stratified splits."""

    @abstractmethod
    def get_head_config(self, label_smoothing: float = 0.0) -> HeadConfig:
        """Return the output layer and the loss of a network for this task."""

    @abstractmethod
    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        """Convert predicted values to predicted labels, in the form of targets."""

    def without_decision_rule(self) -> Self:
        """Return this task without the priors, thresholds or cut points of a fitted model."""
        return self

    def with_metric(self, metric: str | None) -> Self:
        return self if metric is None else replace(self, metric=metric)

    def get_config(self) -> dict[str, Any]:
        """Return the JSON form of this task. Runs and model files store these keys."""
        return {
            "name": self.name,
            "class_names": list(self.class_names),
            "is_named": self.is_named,
            "metric": self.metric,
        }

    @staticmethod
    def from_config(config: dict[str, Any]) -> "Task":
        """Create the task that `get_config` described."""
        class_names = config.get("class_names")
        if not isinstance(class_names, list | tuple):
            raise ValueError("a task needs a list of class names")
        task_class = get_task_class(config["name"])
        return task_class(
            tuple(class_names),
            is_named=config.get("is_named", True),
            metric=config.get("metric"),
            **task_class._parse_own_config(config),
        )

    @staticmethod
    def _parse_own_config(config: dict[str, Any]) -> dict[str, Any]:
        """Return the constructor arguments that a subclass adds."""
        return {}

    def _get_class_indices(self, names: Sequence[Label]) -> np.ndarray:
        index_by_name = {name: index for index, name in enumerate(self.class_names)}
        if unknown := sorted(map(str, set(names) - set(index_by_name))):
            raise InputError(
                f"The data has classes that the model lacks: {format_truncated_list(unknown)}. "
                f"The model's are {format_truncated_list(self.class_names)}."
            )
        return np.array([index_by_name[str(name)] for name in names], "int64")


@dataclass(frozen=True)
class _SingleLabelTask(Task):
    def encode(self, labels: Sequence[Label]) -> np.ndarray:
        return self._get_class_indices(labels)

    def decode(self, targets: np.ndarray) -> list[str]:
        return [self.class_names[index] for index in targets]

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        return targets


@dataclass(frozen=True)
class Multiclass(_SingleLabelTask):
    """Each sample has one of two or more classes.

    Attributes:
        priors: Each class's probability is multiplied by its prior before the argmax.
    """

    name = "multiclass"
    target_noun = "classes"
    metrics = (
        *("accuracy", "log_loss", "roc_auc", "macro_f1", "f2"),
        *("balanced_accuracy", "kappa", "brier", "mse"),
    )

    priors: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("priors", self.priors, len(self.class_names))

    def get_head_config(self, label_smoothing: float = 0.0) -> HeadConfig:
        if not label_smoothing:
            return HeadConfig(self.output_count, "softmax", "sparse_categorical_crossentropy")
        loss = _create_loss_config("CategoricalCrossentropy", label_smoothing)
        return HeadConfig(self.output_count, "softmax", loss)

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        scores = values if self.priors is None else values * np.array(self.priors)
        return scores.argmax(axis=1)

    def without_decision_rule(self) -> Self:
        return replace(self, priors=None)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"priors": _serialize_numbers(self.priors)}

    @staticmethod
    def _parse_own_config(config: dict[str, Any]) -> dict[str, Any]:
        return {"priors": _deserialize_numbers(config.get("priors"))}


@dataclass(frozen=True)
class Multilabel(Task):
    """Each sample has any number of labels.

    Attributes:
        thresholds: A label is predicted where its probability exceeds its threshold. Default: 0.5.
        separator: The text between a sample's labels, as in the training table. If a label
            contains it, it is replaced by "|", so that written labels can be read back.
    """

    name = "multilabel"
    target_noun = "labels"
    metrics = (
        *("macro_f1", "f2", "roc_auc", "log_loss"),
        *("accuracy", "balanced_accuracy", "brier", "mse"),
    )

    thresholds: tuple[float, ...] | None = None
    separator: str = field(default=" ", compare=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("thresholds", self.thresholds, len(self.class_names))
        if any(self.separator in name for name in self.class_names):
            object.__setattr__(self, "separator", "|")

    def encode(self, labels: Sequence[Label]) -> np.ndarray:
        tag_lists = [_to_tuple(label) for label in labels]
        sample_indices = [index for index, tags in enumerate(tag_lists) for _ in tags]
        class_indices = self._get_class_indices([tag for tags in tag_lists for tag in tags])
        targets = np.zeros((len(labels), self.output_count), "float32")
        targets[sample_indices, class_indices] = 1
        return targets

    def decode(self, targets: np.ndarray) -> list[str]:
        names = np.array(self.class_names)
        return [self.separator.join(names[is_present]) for is_present in targets > 0.5]

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return each sample's rarest label. Samples without labels form their own stratum."""
        is_present = targets > 0.5
        rarest = np.where(is_present, is_present.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(is_present.any(axis=1), rarest, self.output_count)

    def get_head_config(self, label_smoothing: float = 0.0) -> HeadConfig:
        loss = _create_loss_config("BinaryCrossentropy", label_smoothing)
        return HeadConfig(self.output_count, "sigmoid", loss)

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        thresholds = 0.5 if self.thresholds is None else np.array(self.thresholds)
        return (values > thresholds).astype("int8")

    def without_decision_rule(self) -> Self:
        return replace(self, thresholds=None)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {"thresholds": _serialize_numbers(self.thresholds)}
        return config if self.separator == " " else config | {"separator": self.separator}

    @staticmethod
    def _parse_own_config(config: dict[str, Any]) -> dict[str, Any]:
        return {
            "thresholds": _deserialize_numbers(config.get("thresholds")),
            "separator": config.get("separator", " "),
        }


@dataclass(frozen=True)
class Ordinal(_SingleLabelTask):
    """Each sample has one level of an ordered scale, so an adjacent level is a small error.

    Attributes:
        cut_points: A value above the first is at least the second level, and so on. Default:
            halfway between the levels' indices.
    """

    name = "ordinal"
    target_noun = "levels"
    metrics = ("kappa", "accuracy", "balanced_accuracy", "macro_f1", "rmse", "mae", "mse")

    cut_points: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("cut_points", self.cut_points, len(self.class_names) - 1)

    @property
    def output_count(self) -> int:
        return 1

    def get_head_config(self, label_smoothing: float = 0.0) -> HeadConfig:
        return HeadConfig(1, None, "mean_squared_error")

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        midpoints = np.arange(len(self.class_names) - 1) + 0.5
        return np.searchsorted(self.cut_points or midpoints, values[:, 0])

    def without_decision_rule(self) -> Self:
        return replace(self, cut_points=None)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"cut_points": _serialize_numbers(self.cut_points)}

    @staticmethod
    def _parse_own_config(config: dict[str, Any]) -> dict[str, Any]:
        return {"cut_points": _deserialize_numbers(config.get("cut_points"))}


@dataclass(frozen=True)
class Regression(Task):
    """Each sample has one or several continuous targets."""

    name = "regression"
    target_noun = "columns"
    metrics = ("rmse", "mae", "mse")

    def encode(self, labels: Sequence[Label]) -> np.ndarray:
        try:
            targets = np.array([_to_tuple(label) for label in labels], "float64")
        except ValueError as error:
            raise InputError(f"A regression task needs numbers as labels: {error}.") from error
        if targets.shape[1] != self.output_count or not np.isfinite(targets).all():
            columns = format_truncated_list(self.class_names)
            raise InputError(f"Each label must be a finite number for {columns}.")
        return targets

    def decode(self, targets: np.ndarray) -> list[str]:
        return [" ".join(f"{value:.7g}" for value in values) for values in targets]

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return the decile of each sample's first target."""
        ranks = np.argsort(np.argsort(targets[:, 0], kind="stable"))
        return ranks * _REGRESSION_STRATUM_COUNT // len(targets)

    def get_head_config(self, label_smoothing: float = 0.0) -> HeadConfig:
        return HeadConfig(self.output_count, None, "mean_squared_error")

    def predict_labels(self, values: np.ndarray) -> np.ndarray:
        return values


_TASK_CLASSES: list[type[Task]] = [Multiclass, Multilabel, Ordinal, Regression]


def get_task_class(name: str) -> type[Task]:
    """Return the class that `--task NAME` and `task=NAME` select."""
    class_by_name = {task_class.name: task_class for task_class in _TASK_CLASSES}
    check_choice("task", name, class_by_name)
    return class_by_name[name]


def infer_task_class(targets: np.ndarray, *, are_encoded: bool) -> type[Task]:
    """Infer the task from numeric targets, as scikit-learn's `type_of_target` does.

    Args:
        targets: An array of shape (samples,) or (samples, columns).
        are_encoded: Whether classes are encoded as a Keras loss takes them: as indices or as
            probabilities. Otherwise they come from a table, where any integer can name a class.
    """
    columns = targets.reshape(len(targets), -1).astype(float)
    if columns.shape[1] == 1:
        are_indices = columns.min() >= 0 and columns.max() < _MAX_CLASS_INDEX
        are_classes = np.all(columns == columns.round()) and (are_indices or not are_encoded)
        return Multiclass if are_classes else Regression
    is_binary = np.isin(columns, (0, 1)).all()
    are_probabilities = columns.min() >= 0 and np.allclose(columns.sum(axis=1), 1)
    if are_probabilities and (is_binary or are_encoded):
        return Multiclass
    return Multilabel if is_binary else Regression


def _check_length(name: str, values: tuple[float, ...] | None, count: int) -> None:
    if values is not None and np.array(values, float).shape != (count,):
        raise InputError(f"`{name}` must have {count} numbers. Received: {name}={values!r}")


def _serialize_numbers(values: tuple[float, ...] | None) -> list[float] | None:
    return None if values is None else list(map(float, values))


def _deserialize_numbers(values: Sequence[float] | None) -> tuple[float, ...] | None:
    return None if values is None else tuple(values)


def _to_tuple(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


def _create_loss_config(class_name: str, label_smoothing: float) -> dict[str, Any]:
    return {"class_name": class_name, "config": {"label_smoothing": label_smoothing}}
