"""The metadata of an export: what a server needs to decode an image and interpret the outputs."""

from typing import Any

from keras_ensemblekit.saving.metadata import (
    FORMAT_VERSION,
    ImageInput,
    ModelMetadata,
    select_largest_input,
)
from keras_ensemblekit.saving.migrations import migrate_export_metadata
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.tasks import Task

LITERT_METADATA_ENTRY = "metadata.json"


def serialize_export_metadata(metadata: ModelMetadata) -> dict[str, Any]:
    """Serialize `metadata` without the training index. The keys are part of the file format."""
    assert metadata.task is not None
    config = {
        "format_version": FORMAT_VERSION,
        "class_names": list(metadata.task.class_names),
        "task": metadata.task.get_config(),
        "has_groups": metadata.has_groups,
        "postprocessors": [postprocessor.get_config() for postprocessor in metadata.postprocessors],
        "ood_threshold": metadata.ood_threshold,
    }
    if image_input := select_largest_input(metadata.image_inputs):
        config["input_size"] = list(image_input.size)
        config["preparation"] = image_input.preparation.get_config()
    return config


def deserialize_export_metadata(config: dict[str, Any]) -> ModelMetadata:
    """Deserialize the metadata of an export of any supported format."""
    config = migrate_export_metadata(config)
    image_inputs = []
    if "input_size" in config:
        image_input = {"size": config["input_size"], "preparation": config["preparation"]}
        image_inputs.append(ImageInput.from_config(image_input))
    threshold = config["ood_threshold"]
    return ModelMetadata(
        task=Task.from_config(config["task"]),
        image_inputs=tuple(image_inputs),
        has_groups=bool(config["has_groups"]),
        postprocessors=tuple(map(ConfidenceThreshold.from_config, config["postprocessors"])),
        ood_threshold=None if threshold is None else float(threshold),
    )
