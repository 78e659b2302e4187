"""All that is known about runs of formats 1 and 2.

Reading such a run changes no file. If a job has to change its manifest, the manifest is rewritten
in the current format, and `original_format_version` keeps the rules below in force.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.manifest import FORMAT_VERSION, Manifest, RunSettings, compute_digest
from keras_ensemblekit.scoring.outputs import OutputType, infer_training_task

_FORMAT_1_WORK = ".work"
_FORMAT_1_WORK_FILES = (
    "features.npy",
    "input_*.npy",
    "fold_*/checkpoint.npz",
    "fold_*/result/*",
)
_FORMAT_2_REJECTION = "dropped.txt"
_FORMAT_2_EMBEDDINGS = f"{layout.PRIVATE}/features"
# Digests that depend on the Keras or Python version, and so cannot be computed again.
_FORMAT_2_UNREPRODUCIBLE_SETTINGS = ("layers", "backbone", "own_code")

# The fields that went into format 1's digest of an augmentation, with their values when disabled.
_DISABLED = (0.0, 0.0)
_FORMAT_1_AUGMENTATION_FIELDS = {
    "value_range": (0.0, 255.0),
    "flip": "",
    **dict.fromkeys(("rotation", "translation", "zoom", "shear"), _DISABLED),
    "crop": 1.0,
    **dict.fromkeys(("brightness", "contrast", "saturation", "hue", "warmth"), _DISABLED),
    "erasing": None,
    "fill_mode": "reflect",
}
_FORMAT_1_ERASING_FIELDS = {
    "probability": 0.0,
    "scale": _DISABLED,
    "ratio": _DISABLED,
    "count": 1,
    "fill_value": (0.0,),
}


def upgrade_manifest(
    config: dict[str, Any], directory: Path, read_labels: Callable[[], np.ndarray]
) -> dict[str, Any]:
    """Return the content of a `run.json` of any known format in the current format."""
    format_version = config["format_version"]
    if format_version == FORMAT_VERSION:
        return config
    if format_version == 1:
        config = _upgrade_format_1(config, directory, read_labels())
    elif format_version != 2:
        raise ValueError(f"Unknown format. Received: format_version={format_version!r}")
    return _upgrade_format_2(config, directory) | {"original_format_version": format_version}


def upgrade_preparation(config: dict[str, Any]) -> dict[str, Any]:
    """Return a format 2 `Preparation` config, from a run or a model file, with current keys."""
    return {
        "antialias": config["antialias"],
        "convert_alpha_and_depth": config["is_faithful"],
        "intensity_range": config["deep_range"],
    }


def upgrade_ensemble_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `blend.json` of any format with the current keys."""
    return {"postprocessors": [], "caveats": [], **config}


def is_legacy(manifest: Manifest) -> bool:
    """Return whether the run was started in an earlier format.

    Duplicate detection has changed since then, so it is resumed with its stored folds, and with
    its stored preparation of pixels.
    """
    return manifest.original_format_version < FORMAT_VERSION


def get_default_overrides(manifest: Manifest) -> dict[str, Any]:
    """Return the options of `train` whose default was different when the run was started."""
    return {"augmentation": "light"} if manifest.original_format_version == 1 else {}


def check_can_resume(directory: Path, manifest: Manifest, is_user_defined: bool) -> None:
    """Reject a run of format 1 unless the model is user-defined and has no frozen backbone."""
    if manifest.original_format_version == 1 and not is_user_defined:
        raise InputError(
            f"{directory} was started by release 0.1.0. The built-in models and frozen backbones "
            "have changed since, so their folds cannot be mixed. The run is unchanged. Choose "
            "another directory, or pass `overwrite=True` to train it from scratch."
        )


def convert_settings(
    stored: Manifest, settings: RunSettings, main: Examples, extra: Examples | None
) -> RunSettings:
    """Return the current `settings` with the data digests that `stored`'s format would have."""
    if stored.original_format_version > 1:
        return settings
    return replace(
        settings,
        data_digest=main.compute_digest(include_image_size=True),
        extra_data_digest=None if extra is None else extra.compute_digest(include_image_size=True),
        test_data_digest=None,
    )


def convert_model_settings(stored: Manifest, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a current model's `settings` with what `stored`'s format recorded in their place."""
    if stored.original_format_version > 1:
        return settings
    digest = _compute_format_1_augmentation_digest(settings.get("augmentation"))
    return settings | {"augmentation": digest}


def records_input_options(manifest: Manifest) -> bool:
    """Return whether the run records its task, metric, groups and preparation of pixels."""
    return manifest.original_format_version > 1


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints that are where format 1 kept them."""
    return list((directory / _FORMAT_1_WORK).glob(f"fold_*/{layout.CHECKPOINT}"))


def move_checkpoints(directory: Path, manifest: Manifest) -> None:
    """Move the checkpoints of a format 1 run to the current work directory."""
    if manifest.original_format_version == 1:
        for checkpoint in list_checkpoints(directory):
            destination = directory / layout.WORK / checkpoint.parent.name
            destination.mkdir(parents=True, exist_ok=True)
            checkpoint.replace(destination / checkpoint.name)


def list_temporary_files(directory: Path, manifest: Manifest) -> list[Path]:
    """Return the temporary files and caches of earlier formats, which nothing reads any more."""
    if manifest.original_format_version > 1:
        return list((directory / _FORMAT_2_EMBEDDINGS).glob("*/*"))
    work_directory = directory / _FORMAT_1_WORK
    paths = [path for pattern in _FORMAT_1_WORK_FILES for path in work_directory.glob(pattern)]
    # A checkpoint that was moved is listed too, so that its empty directory is removed.
    return paths + [path / layout.CHECKPOINT for path in work_directory.glob("fold_*")]


def list_files(directory: Path, manifest: Manifest) -> list[Path]:
    """Return the files that only a run of an earlier format has."""
    if not is_legacy(manifest):
        return []
    rejections = [
        directory / record.directory / _FORMAT_2_REJECTION
        for record in manifest.models
        if manifest.get_decision(record.name).status.is_excluded
    ]
    return rejections + list_temporary_files(directory, manifest)


def _upgrade_format_1(
    config: dict[str, Any], directory: Path, labels: np.ndarray
) -> dict[str, Any]:
    """Convert to format 2. Format 1 had one model, no task, and digests in place of options."""
    settings, class_names = config["settings"], config["class_names"]
    if class_names is not None and not (isinstance(class_names, list) and class_names):
        raise ValueError(f"class_names must be a list. Received: class_names={class_names!r}")
    output_type = OutputType(config["outputs"])
    unit_count = _count_units(directory, output_type, labels)
    # It has results only if a later release finished it.
    results = next(
        names
        for names in (layout.RESULT_FILES, layout.SCORE_FILES, ())
        if all((directory / name).exists() for name in names)
    )
    model = {
        "name": "model",
        "outputs": output_type,
        "options": {
            "epochs": settings["epochs"],
            "batch_size": settings["batch_size"],
            "augmentation": settings["augmentation"],
        },
        "behaviour": {},
        "image_size": None,
        "shares_backbone": False,
        "is_on_trial": False,
        "folder": "",
    }
    return {
        "written_by": "keras-ensemblekit 0.1.0",
        "models": [model],
        "settings": {**settings, "test_data": None},
        "task": infer_training_task(output_type, unit_count, class_names, labels).get_config(),
        "preparation": {"antialias": False, "is_faithful": False, "deep_range": None},
        "results": results,
    }


def _upgrade_format_2(config: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Convert to format 3. Format 2 listed all models at the start, and marked a rejected one."""
    settings, preparation = config["settings"], config["preparation"]
    return {
        "written_by": config["written_by"],
        "versions": {},
        "settings": {**settings, "sample_weight": settings["row_weights"], "target_accuracy": None},
        "task": config["task"],
        "preparation": preparation and upgrade_preparation(preparation),
        "decisions": [_read_decision(model, directory) for model in config["models"]],
        "models": [_upgrade_model(model) for model in config["models"]],
        "results": config["results"],
    }


def _upgrade_model(model: dict[str, Any]) -> dict[str, Any]:
    settings = dict(model["options"])
    overrides = settings.pop("chosen", {})
    for name in _FORMAT_2_UNREPRODUCIBLE_SETTINGS:
        settings.pop(name, None)
    if "optimizer" in settings:  # Format 2 omitted an option that was disabled.
        settings = {"augmentation": None, "callbacks": []} | settings
    return {
        "name": model["name"],
        "directory": model["folder"],
        "output_type": model["outputs"],
        "image_size": model["image_size"],
        "shares_backbone": model["shares_backbone"],
        "overrides": _rename_custom_values(overrides),
        "fingerprint": {
            "settings": _rename_custom_values(settings),
            "measurements": model["behaviour"],
        },
    }


def _rename_custom_values(options: dict[str, Any]) -> dict[str, Any]:
    return {name: "custom" if value == "of your own" else value for name, value in options.items()}


def _read_decision(model: dict[str, Any], directory: Path) -> dict[str, Any]:
    status, reason = "selected", ""
    model_directory = directory / Path(model["folder"]).name
    if model["is_on_trial"] and (model_directory / _FORMAT_2_REJECTION).exists():
        status = "rejected"
        reason = (model_directory / _FORMAT_2_REJECTION).read_text(encoding="utf-8").strip()
    return {
        "name": model["name"],
        "status": status,
        "reason": reason,
        "requested": {},
        "time_limit": None,
        "reduction": {},
    }


def _count_units(directory: Path, output_type: OutputType, labels: np.ndarray) -> int:
    for path in directory.glob(f"fold_*/{layout.PREDICTIONS}"):
        return np.load(path, mmap_mode="r")[0].size
    are_class_indices = labels.size == len(labels) and output_type is not OutputType.REGRESSION
    return int(labels.max()) + 1 if are_class_indices else labels[0].size


def _compute_format_1_augmentation_digest(config: dict[str, Any] | str | None) -> str | None:
    """Format 1 hashed the `repr` of a built-in augmentation, and an empty one for any other."""
    if config is None:
        return None
    if isinstance(config, str):
        return compute_digest("Effects()")
    fields = _format_fields(config, _FORMAT_1_AUGMENTATION_FIELDS)
    if config.get("erasing"):
        erasing_fields = _format_fields(config["erasing"], _FORMAT_1_ERASING_FIELDS)
        fields["erasing"] = f"erasing=Erasing({', '.join(erasing_fields.values())})"
    return compute_digest(f"Effects({', '.join(fields.values())})")


def _format_fields(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, str]:
    values = {name: config.get(name) or default for name, default in defaults.items()}
    return {
        name: f"{name}={tuple(value) if isinstance(value, list) else value!r}"
        for name, value in values.items()
    }
