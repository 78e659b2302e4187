"""Split the data as a stored run requires, and open the run that matches a job."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.images.resizing import Size
from keras_ensemblekit.data.splitting import hash_groups
from keras_ensemblekit.distribution import warn_if_gpu_is_undetected
from keras_ensemblekit.runs import migrations
from keras_ensemblekit.runs.manifest import (
    Decision,
    Manifest,
    RunSettings,
    compute_digest,
    describe_changes,
)
from keras_ensemblekit.runs.opening import open_run
from keras_ensemblekit.runs.run import Run, StoredModel, is_run_directory
from keras_ensemblekit.runs.writer import RunWriter
from keras_ensemblekit.training import fingerprint
from keras_ensemblekit.training.estimators.base import Fingerprint
from keras_ensemblekit.training.model_pool import ModelPool, PreparedModel
from keras_ensemblekit.training.run_config import RunConfig
from keras_ensemblekit.training.training_data import TrainingData


def find_legacy_run(run_config: RunConfig) -> Run | None:
    """Return the run of an earlier format that the job would resume, if there is one."""
    if run_config.overwrite or not is_run_directory(run_config.directory):
        return None
    run = Run(run_config.directory)
    return run if migrations.is_legacy(run.manifest) else None


def decode_and_split(
    data: TrainingData,
    image_sizes: Sequence[Size],
    run_config: RunConfig,
    test_fraction: float | None = None,
) -> TrainingData:
    """Decode the image files in one pass, find duplicates, and hold out the test split."""
    run = find_legacy_run(run_config)
    if run is None:
        return data.decode(image_sizes).split(test_fraction, run_config.seed)
    data = data.decode(image_sizes, run.manifest.preparation)
    return data.restore_split(run.ids, run.folds, test_fraction)


def open_training_run(pool: ModelPool) -> AbstractContextManager[RunWriter]:
    """Create, resume or replace the run for `pool`. It is committed when the block ends."""
    warn_if_gpu_is_undetected()
    run_config = pool.run_config
    manifest = Manifest(
        task=pool.data.task,
        preparation=pool.data.preparation,
        settings=_create_settings(pool),
        decisions=tuple(
            Decision(name=config.name, requested=config.get_requested_options())
            for config in pool.configs
        ),
        results=run_config.results,
    )
    sample_columns = _create_sample_columns(pool)
    return open_run(
        run_config.directory,
        manifest,
        sample_columns,
        lambda stored: list(_find_differences(stored, manifest, sample_columns, pool)),
        run_config.overwrite,
    )


def find_model_differences(stored: StoredModel, model: PreparedModel) -> list[str]:
    """Return the names of what `model` would do differently from the `stored` one."""
    record, manifest = stored.record, stored.run.manifest
    stored_settings = dict(record.settings)
    # Earlier formats have no comparable digest, so it is computed from a stored fold.
    if "layers" in model.fingerprint.settings.keys() - stored_settings.keys():
        finished_folds = sorted(set(range(stored.run.num_folds)) - set(stored.missing_folds))
        for fold in finished_folds[:1]:
            path = stored.get_fold_directory(fold) / stored.file_name
            stored_settings["layers"] = fingerprint.read_layers_digest(path)
    settings = migrations.convert_model_settings(manifest, model.fingerprint.settings)
    differences = fingerprint.find_differences(
        Fingerprint(stored_settings, record.measurements),
        Fingerprint(settings, model.fingerprint.measurements),
    )
    stored_signature: dict[str, Any] = {"output_type": record.output_type}
    signature: dict[str, Any] = {"output_type": model.estimator.output_type}
    if record.image_size is not None:
        stored_signature["image_size"] = record.image_size
        signature["image_size"] = model.estimator.image_size
    # A changed option is named before its effects on nested configs.
    differences.sort(key=lambda difference: difference.count("'s "))
    return [*describe_changes(stored_signature, signature), *differences]


def _find_differences(
    stored: Run, requested: Manifest, sample_columns: Mapping[str, np.ndarray], pool: ModelPool
) -> Iterator[str]:
    manifest, groups = stored.manifest, stored.groups
    settings = migrations.convert_settings(
        manifest, requested.settings, *pool.data.get_main_and_extra(pool.image_size)
    )
    stored_options = _get_shared_options(manifest, manifest.settings)
    options = _get_shared_options(requested, settings)
    if not migrations.records_input_options(manifest):
        options |= {name: stored_options[name] for name in ("task", "metric", "pixel preparation")}
    elif not np.array_equal(() if groups is None else groups, sample_columns.get("groups", ())):
        yield "groups"
    yield from describe_changes(stored_options, options)
    if stored_options["model count"] == options["model count"]:
        for decision in manifest.decisions:
            prefix = f"{decision.name}'s " if len(manifest.decisions) > 1 else ""
            yield from (prefix + name for name in _compare_candidate(stored, decision, pool))


def _compare_candidate(stored: Run, decision: Decision, pool: ModelPool) -> list[str]:
    """Compare fingerprints for a model that can still be trained or used, and else requests."""
    manifest = stored.manifest
    record = manifest.get_model(decision.name)
    config = pool.get_config(manifest, decision)
    requested = config.get_requested_options()
    if record is None or decision.status.is_excluded:
        return list(describe_changes(decision.requested or requested, requested))
    return find_model_differences(StoredModel(stored, record), pool.get_model(manifest, decision))


def _get_shared_options(manifest: Manifest, settings: RunSettings) -> dict[str, Any]:
    return {
        **settings.get_config(),
        "task": manifest.task.name,
        "metric": manifest.task.metric,
        "pixel preparation": manifest.preparation and manifest.preparation.get_config(),
        "model count": sum(not decision.reduction for decision in manifest.decisions),
    }


def _create_settings(pool: ModelPool) -> RunSettings:
    main, extra = pool.data.get_main_and_extra(pool.image_size)
    test, sample_weight = pool.data.test, pool.examples.sample_weight
    extra_data_digest = test_data_digest = None
    if extra is not None:
        training_mask = pool.folds.extra_training_mask.tolist()
        extra_data_digest = compute_digest([extra.compute_digest(), training_mask])
    if test is not None:
        test_data_digest = compute_digest(test.fingerprints["digest"].tolist())
    return RunSettings(
        num_folds=pool.folds.count,
        seed=pool.run_config.seed,
        backend=keras.config.backend(),
        data_digest=main.compute_digest(),
        folds_digest=compute_digest(pool.folds.fold_indices.tolist()),
        extra_data_digest=extra_data_digest,
        test_data_digest=test_data_digest,
        sample_weight_digest=None
        if sample_weight is None
        else compute_digest(sample_weight.tolist()),
        target_accuracy=pool.run_config.target_accuracy,
    )


def _create_sample_columns(pool: ModelPool) -> dict[str, np.ndarray]:
    """Return the arrays of `rows.npz`. The last four also cover the extra data."""
    examples, main = pool.examples, pool.data.main
    assert examples.duplicates is not None
    columns = {
        "labels": examples.labels[: len(main)],
        "ids": examples.ids[: len(main)],
        "folds": pool.folds.fold_indices,
        "paths": np.array(_get_relative_paths(main, pool.run_config.directory)),
        "fingerprints": examples.fingerprints,
        "group_ids": examples.group_ids,
        "duplicate_ids": examples.duplicates.confirmed_ids,
    }
    if examples.groups is not None:
        columns["groups"] = hash_groups(examples.groups)
    return columns


def _get_relative_paths(samples: Any, directory: Path) -> list[str]:
    """Return the path of each sample's file from `directory`, or "" if it has no file."""
    if isinstance(samples, ImageSet):
        start = directory.resolve()
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            return [
                "" if record.location else os.path.relpath(record.path, start).replace(os.sep, "/")
                for record in samples.records
            ]
    return [""] * len(samples)
