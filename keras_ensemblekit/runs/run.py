"""`Run`: read a run directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from keras_ensemblekit.data.duplicates import upgrade_fingerprints
from keras_ensemblekit.diagnostics.learning_curves import History
from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.runs import layout, migrations
from keras_ensemblekit.runs.manifest import FORMAT_VERSION, Decision, Manifest, ModelRecord, Status
from keras_ensemblekit.scoring.caveats import Caveat
from keras_ensemblekit.scoring.leaderboard import cross_fit_ensemble
from keras_ensemblekit.scoring.outputs import (
    apply_activation,
    convert_to_targets,
    convert_to_values,
)
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.tasks import Task
from keras_ensemblekit.utils.files import PathLike, check_format_version


@dataclass(frozen=True, kw_only=True)
class _EnsembleConfig:
    """The content of `blend.json`."""

    weights: dict[str, float]
    task: Task
    postprocessors: tuple[dict[str, Any], ...] = ()
    caveats: tuple[Caveat, ...] = ()


class Run:
    """Reads the models that `train` or `KFoldTrainer` stored in a directory.

    Each model is trained once for each fold, on the samples of the other folds. Its predictions
    for the samples of that fold are the out-of-fold predictions.

    Args:
        directory: The run directory.

    Attributes:
        predictions: The out-of-fold `Predictions` of the ensemble of `models`. Each fold has the
            weights and thresholds that were fitted to the other folds, as in `oof.csv`.
        oof_predictions: The same as an array, in input order. For a single model these are its
            raw outputs, which may be logits.
        probabilities: `oof_predictions`, with logits converted.
        labels: Each sample's label, as it was given.
        ids: Each sample's id.
        folds: Each sample's fold index.
        scores: For each fold, its metrics by name.
        histories: For each fold of each model, its metrics by epoch. Empty for a linear probe.
        model_paths: For each fold of each model, its file. With a frozen backbone that is the
            head alone, and the backbone is at `models[0].backbone_path`.
        models: The models of the ensemble.
        decisions: For each candidate model, its `name`, its `status` and the `reason` for it.
        task: The task, with the thresholds or cut points that were fitted.
        model_weights: The weight of each of `models` in the ensemble.
        num_folds: The number of folds.
        missing_folds: The indices of the folds that are still to be trained.
        class_names: The class names in order, or `None` if the classes have no names.

    Example:
        >>> run = Run("runs/first")
        >>> run.num_folds, run.class_names, run.oof_predictions.shape
        (2, ['blue', 'green', 'red'], (48, 3))
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory).expanduser()
        if not is_run_directory(self.directory):
            raise InputError(f"{directory} is not a run directory: it has no {layout.MANIFEST}.")
        with report_damage(self.directory / layout.MANIFEST) as path:
            config = json.loads(path.read_bytes())
            check_format_version(self.directory, config["format_version"], FORMAT_VERSION)
            config = migrations.upgrade_manifest(config, self.directory, lambda: self.labels)
            self.manifest = Manifest.from_config(config)
        self.num_folds = self.manifest.settings.num_folds
        self.class_names = self.manifest.task.public_class_names

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return self.manifest.decisions

    @property
    def all_models(self) -> list["StoredModel"]:
        """Every model whose training has started, in the order of `decisions`."""
        records = (self.manifest.get_model(decision.name) for decision in self.decisions)
        return [StoredModel(self, record) for record in records if record is not None]

    @property
    def models(self) -> list["StoredModel"]:
        return [model for model in self.all_models if not model.decision.status.is_excluded]

    @property
    def missing_folds(self) -> list[int]:
        if not self.models:
            return list(range(self.num_folds))
        return sorted({fold for model in self.models for fold in model.missing_folds})

    @property
    def is_trained(self) -> bool:
        """Whether every candidate is decided, and every selected model has all its folds."""
        statuses = {decision.status for decision in self.decisions}
        return not (self.missing_folds or statuses & {Status.PENDING, Status.SCREENING})

    @property
    def has_ensemble_config(self) -> bool:
        """Whether `blend.json` exists and describes `models`, to which a later job can add."""
        names = {model.record.name for model in self.models}
        path = self.directory / layout.ENSEMBLE_CONFIG
        return path.exists() and set(_read_ensemble_config(path).weights) == names

    @property
    def is_complete(self) -> bool:
        """Whether the run is trained, and all its results are written."""
        results = self.manifest.results
        has_results = all((self.directory / name).exists() for name in results)
        return self.is_trained and has_results and (not results or self.has_ensemble_config)

    @property
    def labels(self) -> np.ndarray:
        return self._read_column("labels")

    @property
    def ids(self) -> np.ndarray:
        return self._read_column("ids")

    @property
    def folds(self) -> np.ndarray:
        return self._read_column("folds")

    @property
    def fingerprints(self) -> np.ndarray:
        """A fingerprint of each training image, the extra data last. Empty for other data."""
        return upgrade_fingerprints(self._read_column("fingerprints"))

    @property
    def groups(self) -> np.ndarray | None:
        """A digest of each sample's group name, the extra data last. `None` without groups."""
        return self._read_optional_column("groups")

    @property
    def group_ids(self) -> np.ndarray | None:
        """An id that a sample shares with its group and its near-duplicates. Since format 3."""
        return self._read_optional_column("group_ids")

    @property
    def duplicate_ids(self) -> np.ndarray | None:
        """An id that a sample shares with its confirmed duplicates. Since format 3."""
        return self._read_optional_column("duplicate_ids")

    @property
    def image_paths(self) -> list[Path | None]:
        """Each sample's image file, or `None` if it is not found."""
        relative_paths = self._read_optional_column("paths")
        if relative_paths is None:
            return [None] * len(self.ids)
        paths = [self.directory / relative_path for relative_path in relative_paths]
        return [path if path.is_file() else None for path in paths]

    @property
    def task(self) -> Task:
        return self._ensemble_config.task

    @property
    def model_weights(self) -> np.ndarray:
        weights = self._ensemble_config.weights
        return np.array([weights[model.record.name] for model in self.models])

    @property
    def postprocessor_configs(self) -> list[dict[str, Any]]:
        """The configs of the postprocessors that were fitted out of fold."""
        return list(self._ensemble_config.postprocessors)

    @property
    def model_paths(self) -> list[Path]:
        self.check_finished()
        return [path for model in self.models for path in model.model_paths]

    @property
    def histories(self) -> list[History]:
        self.check_finished()
        return [history for model in self.models for history in model.histories]

    @property
    def histories_by_model(self) -> dict[str, list[History]]:
        """The histories of the models that were trained by epochs and have a nonzero weight."""
        models = (model for model, weight in zip(self.models, self.model_weights) if weight)
        return {model.record.name: model.histories for model in models if any(model.histories)}

    @cached_property
    def predictions(self) -> Predictions:
        config = self._ensemble_config
        members = [model.get_predictions() for model in self.models]
        if layout.ENSEMBLE_CONFIG not in self.manifest.results:
            return members[0]
        # The stored weights and thresholds would overestimate the score on their own samples.
        rule = "equal" if len(set(config.weights.values())) == 1 else "fit"
        return replace(cross_fit_ensemble(members, rule), task=config.task, caveats=config.caveats)

    @property
    def oof_predictions(self) -> np.ndarray:
        self.check_finished()
        return self.models[0].get_outputs() if len(self.models) == 1 else self.predictions.values

    @property
    def probabilities(self) -> np.ndarray:
        if len(self.models) > 1:
            return self.predictions.values
        return apply_activation(self.oof_predictions, self.models[0].record.output_type)

    @cached_property
    def scores(self) -> list[dict[str, float]]:
        folds = self.folds
        return [
            self.predictions.select_samples(folds == fold).compute_summary_scores()
            for fold in range(self.num_folds)
        ]

    @property
    def description(self) -> str:
        """The models and their main options."""
        return " + ".join(model.record.description for model in self.models)

    @property
    def files(self) -> list[Path]:
        """Every path that the run may write outside its private directory, the manifest last."""
        model_files = [path for model in self.all_models for path in model.files]
        names = [*self.manifest.results, layout.SAMPLES, layout.MANIFEST]
        if not migrations.is_legacy(self.manifest):
            names.insert(0, layout.OOD_DETECTOR)
        legacy_files = migrations.list_files(self.directory, self.manifest)
        return [*model_files, *legacy_files, *(self.directory / name for name in names)]

    def check_finished(self) -> None:
        """Raise an `InputError` that names what is missing, unless the run `is_trained`."""
        if missing_folds := self.missing_folds:
            raise _create_unfinished_error(self, f"fold {format_truncated_list(missing_folds)}")
        if not self.is_trained:
            raise _create_unfinished_error(self, "the decision on a candidate model")

    @property
    def _ensemble_config(self) -> _EnsembleConfig:
        self.check_finished()
        if layout.ENSEMBLE_CONFIG not in self.manifest.results:
            weights = {model.record.name: 1.0 for model in self.models}
            return _EnsembleConfig(weights=weights, task=self.manifest.task)
        if not self.has_ensemble_config:
            raise _create_unfinished_error(self, layout.ENSEMBLE_CONFIG)
        return _read_ensemble_config(self.directory / layout.ENSEMBLE_CONFIG)

    def _read_column(self, name: str) -> np.ndarray:
        with report_damage(self.directory / layout.SAMPLES) as path, np.load(path) as columns:
            return columns[name]

    def _read_optional_column(self, name: str) -> np.ndarray | None:
        with report_damage(self.directory / layout.SAMPLES) as path, np.load(path) as columns:
            return columns.get(name)


@dataclass(frozen=True)
class StoredModel:
    """Reads the folds of one model of a run."""

    run: Run
    record: ModelRecord

    @property
    def directory(self) -> Path:
        return self.run.directory / self.record.directory

    @property
    def decision(self) -> Decision:
        return self.run.manifest.get_decision(self.record.name)

    @property
    def missing_folds(self) -> list[int]:
        folds = range(self.run.num_folds)
        return [fold for fold in folds if not self.get_fold_directory(fold).is_dir()]

    @property
    def backbone_path(self) -> Path | None:
        return self.directory / layout.BACKBONE if self.record.shares_backbone else None

    @property
    def file_name(self) -> str:
        return layout.HEAD if self.record.shares_backbone else layout.MODEL

    @property
    def model_paths(self) -> list[Path]:
        return [directory / self.file_name for directory in self._list_fold_directories()]

    @property
    def histories(self) -> list[History]:
        return [_read_history(path / layout.HISTORY) for path in self._list_fold_directories()]

    @property
    def files(self) -> list[Path]:
        """Every path that the model may write."""
        names = (self.file_name, layout.PREDICTIONS, layout.HISTORY)
        folds = range(self.run.num_folds)
        files = [self.get_fold_directory(fold) / name for fold in folds for name in names]
        return files if self.backbone_path is None else [*files, self.backbone_path]

    def get_fold_directory(self, fold: int) -> Path:
        return self.directory / layout.get_fold_name(fold)

    def get_outputs(self, fold: int | None = None) -> np.ndarray:
        """Return the raw out-of-fold outputs in input order, for all samples or for one fold."""
        fold_indices = self.run.folds
        if fold is not None:
            return _read_outputs(self.get_fold_directory(fold), np.sum(fold_indices == fold))
        outputs = [
            _read_outputs(directory, np.sum(fold_indices == index))
            for index, directory in enumerate(self._list_fold_directories())
        ]
        with report_damage(self.directory):
            return np.concatenate(outputs)[np.argsort(np.argsort(fold_indices, kind="stable"))]

    def get_predictions(self, fold: int | None = None) -> Predictions:
        """Return the out-of-fold predictions, for all samples or for one fold."""
        run, task = self.run, self.run.manifest.task
        values = convert_to_values(self.get_outputs(fold), self.record.output_type, task)
        if values.shape[1] != task.output_count:
            raise InputError(
                f"{self.directory} is damaged: its predictions do not match its classes."
            )
        fold_indices, groups = run.folds, run.groups
        indices = slice(None) if fold is None else fold_indices == fold
        return Predictions(
            ids=run.ids[indices].tolist(),
            values=values,
            task=task,
            targets=convert_to_targets(run.labels, task)[indices],
            folds=fold_indices[indices],
            groups=None if groups is None else groups[: len(fold_indices)][indices],
        )

    def _list_fold_directories(self) -> list[Path]:
        if missing := self.missing_folds:
            raise _create_unfinished_error(self.run, f"fold {format_truncated_list(missing)}")
        return [self.get_fold_directory(fold) for fold in range(self.run.num_folds)]


def is_run_directory(path: Path) -> bool:
    return (path / layout.MANIFEST).is_file()


@contextmanager
def report_damage(path: Path) -> Iterator[Path]:
    """Convert any error in the block to an `InputError` that names `path`."""
    try:
        yield path
    except InputError:
        raise
    except Exception as error:  # json, zipfile and NumPy raise a dozen types between them.
        raise InputError(f"{path} is missing or damaged ({error!r}).") from error


def _create_unfinished_error(run: Run, missing_part: str) -> InputError:
    return InputError(
        f"{run.directory} is unfinished: {missing_part} is missing. "
        "Repeat the training call to finish it."
    )


def _read_ensemble_config(path: Path) -> _EnsembleConfig:
    with report_damage(path):
        config = migrations.upgrade_ensemble_config(json.loads(path.read_bytes()))
        return _EnsembleConfig(
            weights={name: float(weight) for name, weight in config["weights"].items()},
            task=Task.from_config(config["task"]),
            postprocessors=tuple(config["postprocessors"]),
            caveats=tuple(Caveat(entry["code"], entry["message"]) for entry in config["caveats"]),
        )


def _read_outputs(fold_directory: Path, sample_count: int) -> np.ndarray:
    with report_damage(fold_directory / layout.PREDICTIONS) as path:
        outputs = np.load(path)
        if len(outputs) != sample_count or not np.isfinite(outputs).all():
            raise ValueError(f"Expected finite predictions for {sample_count} samples.")
        return outputs


def _read_history(path: Path) -> History:
    with report_damage(path):
        return dict(json.loads(path.read_bytes()))
