"""The metadata that a `.keras` file holds in `ensemblekit.json`, next to Keras's own entries."""

import importlib.metadata
import json
import math
import platform
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from keras_ensemblekit.data.duplicates.training_index import TrainingIndex
from keras_ensemblekit.data.images.decoding import BASIC_PREPARATION, Preparation, Size
from keras_ensemblekit.saving.migrations import migrate_metadata
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.tasks import Task
from keras_ensemblekit.utils.files import check_format_version
from keras_ensemblekit.version import __version__

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 3
METADATA_ENTRY = "ensemblekit.json"


class ImageInput(NamedTuple):
    """How an image file is decoded for one input of a model."""

    size: Size
    preparation: Preparation = BASIC_PREPARATION

    def get_config(self) -> dict[str, Any]:
        return {"size": list(self.size), "preparation": self.preparation.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        height, width = config["size"]
        return cls((int(height), int(width)), Preparation.from_config(config["preparation"]))


class MemberWeight(NamedTuple):
    """The name and the weight of one member of a built ensemble."""

    name: str
    weight: float


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """What this package records about a model. An external model has the defaults.

    Attributes:
        output_type: What the last layer outputs.
        task: The classes and the decision rule. A file of format 1 has only `class_names`.
        class_names: The class names in output order. By default, those of `task`.
        image_inputs: One for each size to which images are decoded. Empty if unknown.
        members: The members of a built ensemble.
        training_index: The images to which its weights or thresholds were fitted.
        has_groups: Whether those images had groups. The groups themselves are not stored.
        postprocessors: The fitted steps that follow the decision rule.
        ood_threshold: The out-of-distribution score above which an image is flagged.
    """

    output_type: OutputType | None = None
    task: Task | None = None
    class_names: list[str] | None = None
    image_inputs: tuple[ImageInput, ...] = ()
    members: tuple[MemberWeight, ...] = ()
    training_index: TrainingIndex = field(default_factory=TrainingIndex.create_empty)
    has_groups: bool = False
    postprocessors: tuple[ConfidenceThreshold, ...] = ()
    ood_threshold: float | None = None

    def __post_init__(self) -> None:
        if self.class_names is None and self.task is not None:
            object.__setattr__(self, "class_names", self.task.public_class_names)

    def get_config(self) -> dict[str, Any]:
        """Serialize the metadata. The keys are part of the file format."""
        return {
            "format_version": FORMAT_VERSION,
            "written_by": f"keras-ensemblekit {__version__}",
            "python_version": platform.python_version(),
            "keras_version": importlib.metadata.version("keras"),
            "outputs": self.output_type and self.output_type.value,
            "class_names": self.class_names,
            "task": self.task and self.task.get_config(),
            "inputs": [image_input.get_config() for image_input in self.image_inputs],
            "members": [{"name": name, "weight": weight} for name, weight in self.members],
            "training_index": self.training_index.to_text(),
            "has_groups": self.has_groups,
            "postprocessors": [postprocessor.get_config() for postprocessor in self.postprocessors],
            "ood_threshold": self.ood_threshold,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Deserialize the metadata of any supported format."""
        config = migrate_metadata(config)
        class_names = _get_entry(config, "class_names", list, type(None))
        if not all(isinstance(name, str) for name in class_names or []):
            raise ValueError(f"its {METADATA_ENTRY} has class names that are not strings")
        return cls(
            output_type=OutputType(config["outputs"]),
            task=None if config["task"] is None else Task.from_config(config["task"]),
            class_names=class_names,
            image_inputs=tuple(map(ImageInput.from_config, _get_entry(config, "inputs", list))),
            members=tuple(
                MemberWeight(str(member["name"]), float(member["weight"]))
                for member in _get_entry(config, "members", list)
            ),
            training_index=TrainingIndex.from_text(config["training_index"]),
            has_groups=_get_entry(config, "has_groups", bool),
            postprocessors=tuple(
                map(ConfidenceThreshold.from_config, _get_entry(config, "postprocessors", list))
            ),
            ood_threshold=_get_entry(config, "ood_threshold", float, type(None)),
        )


def select_largest_input(image_inputs: Sequence[ImageInput]) -> ImageInput | None:
    """Return the input of a model that takes one size, and resizes it for each member."""
    return max(image_inputs, key=lambda image_input: math.prod(image_input.size), default=None)


def save_with_metadata(model: "keras.Model", path: Path, metadata: ModelMetadata) -> None:
    """Save `model` as a `.keras` file, and append `metadata` to the archive."""
    model.save(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(METADATA_ENTRY, json.dumps(metadata.get_config(), indent=2))


def read_metadata(path: Path) -> ModelMetadata:
    """Read the metadata of a `.keras` file that passed `check_archive`, or return the defaults."""
    with zipfile.ZipFile(path) as archive:
        if METADATA_ENTRY not in archive.namelist():
            return ModelMetadata()
        config = json.loads(archive.read(METADATA_ENTRY))
    check_format_version(path, config["format_version"], FORMAT_VERSION)
    return ModelMetadata.from_config(config)


def _get_entry(config: dict[str, Any], key: str, *expected_types: type) -> Any:
    if not isinstance(config[key], expected_types):
        raise ValueError(f"its {METADATA_ENTRY} has an invalid entry: {key}={config[key]!r}")
    return config[key]
