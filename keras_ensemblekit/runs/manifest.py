"""The content of `run.json`.

Every stored key is written out in a `get_config` method, so renaming a field cannot change a file.
"""

import hashlib
import json
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from importlib.metadata import version
from typing import Any, Self

from keras_ensemblekit.data.images.decoding import Preparation, Size
from keras_ensemblekit.runs import layout
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.tasks import Task
from keras_ensemblekit.version import __version__

FORMAT_VERSION = 3
MAX_FOLDS = 1000

_MAX_SHOWN_VALUE_LENGTH = 60
_DIGEST = re.compile(r"[0-9a-f]{16}")
_DIRECTORY_NAME = re.compile(r"(\w[\w.-]*)?")


def compute_digest(value: Any) -> str:
    """Return a short hash of a JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def describe_changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """Yield the name of each entry that differs, with both values if a person can read them."""
    for name in {**current, **stored}:
        old, new = stored.get(name), current.get(name)
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from (f"{name}'s {change}" for change in describe_changes(old, new))
        elif _is_readable(old) and _is_readable(new):
            yield f"{name} ({old} then, {new} now)"
        else:
            yield name


def _is_readable(value: object) -> bool:
    return len(str(value)) <= _MAX_SHOWN_VALUE_LENGTH and not _DIGEST.fullmatch(str(value))


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What all models of a run share. A run is resumed only with equal settings."""

    num_folds: int
    seed: int
    backend: str
    data_digest: str
    folds_digest: str
    extra_data_digest: str | None = None
    test_data_digest: str | None = None
    sample_weight_digest: str | None = None
    target_accuracy: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.num_folds, int) and 2 <= self.num_folds <= MAX_FOLDS):
            raise ValueError(
                f"num_folds must be in [2, {MAX_FOLDS}]. Received: num_folds={self.num_folds!r}"
            )

    def get_config(self) -> dict[str, Any]:
        return {
            "num_folds": self.num_folds,
            "seed": self.seed,
            "backend": self.backend,
            "data": self.data_digest,
            "folds": self.folds_digest,
            "extra_data": self.extra_data_digest,
            "test_data": self.test_data_digest,
            "sample_weight": self.sample_weight_digest,
            "target_accuracy": self.target_accuracy,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(
            num_folds=config["num_folds"],
            seed=config["seed"],
            backend=config["backend"],
            data_digest=config["data"],
            folds_digest=config["folds"],
            extra_data_digest=config["extra_data"],
            test_data_digest=config["test_data"],
            sample_weight_digest=config["sample_weight"],
            target_accuracy=config["target_accuracy"],
        )


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """A model whose training has started. It is trained once for each fold.

    Attributes:
        name: Its name in the leaderboard, which is unique within the run.
        output_type: What its last layer returns.
        settings: The part of its fingerprint that is compared exactly.
        measurements: The part of its fingerprint that is compared with a tolerance.
        overrides: The options that the user gave `train`, for `description`.
        image_size: The (height, width) to which image files were decoded. `None` for arrays.
        shares_backbone: Whether the folds are heads on one frozen backbone, which is stored once.
        directory: The directory of its folds, relative to the run directory.
    """

    name: str
    output_type: OutputType
    settings: dict[str, Any]
    measurements: dict[str, list[float]] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    image_size: Size | None = None
    shares_backbone: bool = False
    directory: str = ""

    @property
    def description(self) -> str:
        """The name and the main options, such as `"cnn, 80 px, 10 epochs"`."""
        parts = [self.name]
        if self.image_size is not None and not self.name.endswith(" px"):
            parts.append(" x ".join(map(str, dict.fromkeys(self.image_size))) + " px")
        if "epochs" in self.settings:
            parts.append(f"{self.settings['epochs']} epochs")
        parts += [f"{name} {value}" for name, value in self.overrides.items()]
        return ", ".join(parts)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "directory": self.directory,
            "output_type": self.output_type.value,
            "image_size": self.image_size,
            "shares_backbone": self.shares_backbone,
            "overrides": self.overrides,
            "fingerprint": {"settings": self.settings, "measurements": self.measurements},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        directory, size = config["directory"], config["image_size"]
        if not _DIRECTORY_NAME.fullmatch(directory):
            raise ValueError(f"A model's directory must be a plain name. Received: {directory!r}")
        return cls(
            name=str(config["name"]),
            output_type=OutputType(config["output_type"]),
            settings=dict(config["fingerprint"]["settings"]),
            measurements=dict(config["fingerprint"]["measurements"]),
            overrides=dict(config["overrides"]),
            image_size=None if size is None else (int(size[0]), int(size[1])),
            shares_backbone=bool(config["shares_backbone"]),
            directory=directory,
        )


class Status(StrEnum):
    """The state of a candidate model in the selection."""

    PENDING = "pending"  # Not considered yet.
    SCREENING = "screening"  # In training, and not yet known to be a member.
    SELECTED = "selected"  # A member of the ensemble.
    REJECTED = "rejected"  # Screening showed no clear gain.
    SKIPPED = "skipped"  # Its condition excluded it.
    DEFERRED = "deferred"  # It did not fit into the time limit.

    @property
    def is_excluded(self) -> bool:
        return self in (Status.REJECTED, Status.SKIPPED, Status.DEFERRED)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What the selection has decided on one candidate model.

    Attributes:
        name: The model's name.
        status: The state of the candidate.
        reason: Why it has that status, as a sentence. Empty if it was selected unconditionally.
        requested: The options that were requested for it, before defaults were applied.
        time_limit: For `DEFERRED`, the limit in seconds. A larger one reconsiders the candidate.
        reduction: If the model is a cheaper variant of the first candidate, which did not fit
            into the time limit: the options that differ.
    """

    name: str
    status: Status = Status.PENDING
    reason: str = ""
    requested: dict[str, Any] = field(default_factory=dict)
    time_limit: float | None = None
    reduction: dict[str, Any] = field(default_factory=dict)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "status": self.status.value,
            "reason": self.reason,
            "requested": self.requested,
            "time_limit": self.time_limit,
            "reduction": self.reduction,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(
            name=str(config["name"]),
            status=Status(config["status"]),
            reason=str(config["reason"]),
            requested=dict(config["requested"]),
            time_limit=None if config["time_limit"] is None else float(config["time_limit"]),
            reduction=dict(config["reduction"]),
        )


def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version(), "keras": version("keras")}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The description of a run.

    Attributes:
        task: The task, without fitted thresholds or cut points.
        preparation: How image files were converted to pixels. `None` for arrays.
        settings: What all models share.
        decisions: One for each candidate model, in the order in which they are considered.
        models: The candidates whose training has started, appended in that order.
        results: The names of the files that complete the run.
        original_format_version: The format in which the run was started.
        written_by: The release that started it.
        versions: The Python and Keras versions that started it. Empty before format 3.
    """

    task: Task
    preparation: Preparation | None
    settings: RunSettings
    decisions: tuple[Decision, ...]
    models: tuple[ModelRecord, ...] = ()
    results: tuple[str, ...] = layout.SCORE_FILES
    original_format_version: int = FORMAT_VERSION
    written_by: str = f"keras-ensemblekit {__version__}"
    versions: dict[str, str] = field(default_factory=_get_versions)

    def get_model(self, name: str) -> ModelRecord | None:
        return next((record for record in self.models if record.name == name), None)

    def get_decision(self, name: str) -> Decision:
        return next(decision for decision in self.decisions if decision.name == name)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "original_format_version": self.original_format_version,
            "written_by": self.written_by,
            "versions": self.versions,
            "settings": self.settings.get_config(),
            "task": self.task.get_config(),
            "preparation": self.preparation and self.preparation.get_config(),
            "decisions": [decision.get_config() for decision in self.decisions],
            "models": [record.get_config() for record in self.models],
            "results": self.results,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        results, preparation = tuple(config["results"]), config["preparation"]
        if not set(results) <= set(layout.RESULT_FILES):
            raise ValueError(f"results must be among {layout.RESULT_FILES}. Received: {results}")
        decisions = tuple(map(Decision.from_config, config["decisions"]))
        models = tuple(map(ModelRecord.from_config, config["models"]))
        names = {decision.name for decision in decisions}
        active_names = {
            decision.name
            for decision in decisions
            if decision.status in (Status.SCREENING, Status.SELECTED)
        }
        if not (names and active_names <= {record.name for record in models} <= names):
            raise ValueError("Its models do not match its decisions.")
        return cls(
            task=Task.from_config(config["task"]),
            preparation=None if preparation is None else Preparation.from_config(preparation),
            settings=RunSettings.from_config(config["settings"]),
            decisions=decisions,
            models=models,
            results=results,
            original_format_version=int(config["original_format_version"]),
            written_by=str(config["written_by"]),
            versions=dict(config["versions"]),
        )
