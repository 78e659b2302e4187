"""Upgrade the metadata of model files of formats 1 and 2. No other module knows those formats."""

from typing import Any

from keras_ensemblekit.data.duplicates.training_index import TrainingIndex
from keras_ensemblekit.runs.migrations import upgrade_preparation
from keras_ensemblekit.scoring.outputs import OutputType, infer_model_task

type Config = dict[str, Any]

_FORMAT_3_DEFAULTS: Config = {
    "format_version": 3,
    "has_groups": False,  # Earlier formats do not record it.
    "postprocessors": [],
    "ood_threshold": None,
}


def migrate_metadata(config: Config) -> Config:
    """Convert the content of `ensemblekit.json` from any earlier format to the current one."""
    if config["format_version"] == 1:
        config = _migrate_format_1(config)
    if config["format_version"] == 2:
        config = _migrate_format_2(config)
    return config


def migrate_export_metadata(config: Config) -> Config:
    """Convert the metadata of an export of format 2, which has no `format_version` key."""
    if "format_version" in config:
        return config
    config = {**config, **_FORMAT_3_DEFAULTS}
    if "preparation" in config:
        config["preparation"] = upgrade_preparation(config["preparation"])
    return config


def migrate_weighted_ensemble(config: Config, unit_count: int) -> Config:
    """Convert the config of a `WeightedEnsemble` of format 1, which has no `metadata` key."""
    if "metadata" in config:
        return config
    config = dict(config)
    output_type, class_names = config.pop("outputs_kind"), config.pop("class_names")
    metadata = {
        "format_version": 1,
        "outputs": output_type,
        "class_names": class_names,
        "members": [],
        "seen": "",
    }
    task = infer_model_task(OutputType(output_type), unit_count, class_names)
    return {**config, "metadata": {**migrate_metadata(metadata), "task": task.get_config()}}


def _migrate_format_1(config: Config) -> Config:
    """Format 1 has no task and no image inputs, and records training images by digest only."""
    training_index = TrainingIndex.from_format_1(config["seen"])
    return {
        **config,
        "format_version": 2,
        "task": None,
        "inputs": [],
        "seen": training_index.to_text(),
    }


def _migrate_format_2(config: Config) -> Config:
    return {
        **config,
        **_FORMAT_3_DEFAULTS,
        "inputs": [
            {**image_input, "preparation": upgrade_preparation(image_input["preparation"])}
            for image_input in config["inputs"]
        ],
        "training_index": config["seen"],
    }
