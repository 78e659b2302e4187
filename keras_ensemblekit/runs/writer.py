"""Add models, folds, decisions and results to a run. Several processes may do so at once.

Every file is written in the run's work directory and then renamed, so a killed process leaves
neither half a file nor a temporary file beside the results.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, Timeout

from keras_ensemblekit.data.lazy_array import FileBackedArray, LazyArray
from keras_ensemblekit.diagnostics.learning_curves import History
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.runs import layout
from keras_ensemblekit.runs.locks import create_lock
from keras_ensemblekit.runs.manifest import Decision, Manifest, ModelRecord
from keras_ensemblekit.runs.run import Run, StoredModel, is_run_directory
from keras_ensemblekit.scoring.caveats import Caveat
from keras_ensemblekit.scoring.leaderboard import Leaderboard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunWriter:
    """Writes to one run.

    Attributes:
        directory: Where the run is written.
        output_directory: Where it ends up. It differs from `directory` while the run is staged
            to replace another one.
        results: The names of the result files that this job writes.
    """

    directory: Path
    output_directory: Path
    results: tuple[str, ...]

    def read_run(self) -> Run:
        """Return the current state of the run, including other processes' changes."""
        return Run(self.directory)

    def get_current_directory(self) -> Path:
        """Return where the run is now, which changes when a staged run is committed."""
        return self.directory if is_run_directory(self.directory) else self.output_directory

    def get_model_writer(self, name: str) -> "ModelWriter":
        run = self.read_run()
        record = run.manifest.get_model(name)
        assert record is not None
        return ModelWriter(run, record)

    def update_decision(
        self, expected: Decision, decision: Decision, record: ModelRecord | None = None
    ) -> bool:
        """Replace `expected` by `decision`, unless another process has decided first.

        Args:
            expected: The stored decision on which the caller based `decision`.
            decision: The new decision.
            record: The model, if its training starts with this decision.

        Returns:
            Whether `decision` was stored.
        """
        with create_lock(self.directory, "manifest"):
            manifest = self.read_run().manifest
            if expected not in manifest.decisions:
                return False
            decisions = [decision if old == expected else old for old in manifest.decisions]
            manifest = replace(manifest, decisions=tuple(decisions))
            if record is not None and manifest.get_model(record.name) is None:
                directory = self._choose_model_directory(manifest, record.name)
                models = (*manifest.models, replace(record, directory=directory))
                manifest = replace(manifest, models=models)
            self._write_manifest(manifest)
            return True

    def prepend_decision(self, decision: Decision) -> None:
        """Add a reduced variant of the first candidate, unless a model has been started."""
        with create_lock(self.directory, "manifest"):
            manifest = self.read_run().manifest
            if not (manifest.models or manifest.decisions[0].reduction):
                self._write_manifest(replace(manifest, decisions=(decision, *manifest.decisions)))

    def add_results(self) -> None:
        """List this job's result files in the manifest, if the job that started the run did not."""
        with create_lock(self.directory, "manifest"):
            manifest = self.read_run().manifest
            if not set(self.results) <= set(manifest.results):
                self._write_manifest(replace(manifest, results=self.results))

    def write_ensemble_config(
        self,
        leaderboard: Leaderboard,
        caveats: Sequence[Caveat],
        postprocessor_configs: Sequence[dict[str, Any]] = (),
    ) -> None:
        """Store the weights and the fitted task, and remove the results of an earlier ensemble."""
        run = self.read_run()
        if (self.directory / layout.ENSEMBLE_CONFIG).exists():
            for name in {*run.manifest.results, layout.OOD_DETECTOR} - {layout.ENSEMBLE_CONFIG}:
                (self.directory / name).unlink(missing_ok=True)
        names = [model.record.name for model in run.models]
        config = {
            "weights": dict(zip(names, leaderboard.weights.tolist())),
            "task": leaderboard.task.get_config(),
            "postprocessors": list(postprocessor_configs),
            "caveats": [{"code": caveat.code, "message": caveat.message} for caveat in caveats],
        }
        text = json.dumps(config, indent=2)
        self._write_text(layout.ENSEMBLE_CONFIG, text)

    def write_result[T](self, name: str, write: Callable[[Path], T]) -> T | None:
        """Return `write(path)` for a temporary `path` that becomes the file `name`.

        If that file exists, it is kept, since the user may have edited it, and `None` is returned.
        """
        path = self.directory / name
        return None if path.exists() else _write_file(self.directory, path, write)

    def lock_results(self) -> BaseFileLock:
        """Return the lock that a job holds while it writes results."""
        return create_lock(self.directory, "results")

    def _write_text(self, name: str, text: str) -> None:
        _write_file(self.directory, self.directory / name, lambda path: path.write_text(text))

    def _write_manifest(self, manifest: Manifest) -> None:
        self._write_text(layout.MANIFEST, json.dumps(manifest.get_config(), indent=2))

    def _choose_model_directory(self, manifest: Manifest, name: str) -> str:
        """Return a directory for the model's folds in which no file of the user's is disturbed."""
        output_directory = self.output_directory
        run_files = Run(output_directory).files if is_run_directory(output_directory) else []

        def is_available(relative_path: str) -> bool:
            path = output_directory / relative_path
            files = {file for file in [path, *path.rglob("*")] if file.is_file()}
            return files <= set(run_files) and (bool(files) or not path.exists())

        fold_names = map(layout.get_fold_name, range(manifest.settings.num_folds))
        if len(manifest.decisions) == 1 and all(map(is_available, [layout.BACKBONE, *fold_names])):
            return ""
        used_directories = {record.directory for record in manifest.models}
        directory = re.sub(r"[\W_]+", "-", name).strip("-") or "model"
        while directory in used_directories or not is_available(directory):
            directory += "_"
        return directory


@dataclass(frozen=True)
class ModelWriter(StoredModel):
    """Writes the folds of one model."""

    @property
    def work_directory(self) -> Path:
        """The directory of the model's checkpoints, which is removed when the run is complete."""
        return self.run.directory / layout.WORK / self.record.directory

    def share_array(self, name: str, array: LazyArray) -> LazyArray:
        """Save `array` once, and return a view of the file that every worker can memory-map."""
        path = self.work_directory / f"{name}.npy"
        self._write_once(path, array.save)
        return FileBackedArray(path)

    def write_backbone(self, save: Callable[[Path], object]) -> None:
        assert self.backbone_path is not None
        self._write_once(self.backbone_path, save)

    @contextmanager
    def claim_fold(self, fold_index: int) -> Iterator[Path | None]:
        """Lock a fold. Yield the path of its checkpoint, or `None` if it is already finished."""
        name = layout.get_fold_name(fold_index)
        lock = create_lock(self.run.directory, f"{name}.{self.record.directory}")
        try:
            acquired_lock = lock.acquire(blocking=False)
        except Timeout:
            logger.info("Waiting for another process, which is training fold %d.", fold_index)
            acquired_lock = lock.acquire()
        with acquired_lock:
            # A worker can outlive its job, and only a job prevents the run's replacement.
            stored = Run(self.run.directory).manifest
            if stored.settings != self.run.manifest.settings or self.record not in stored.models:
                raise InputError(f"Another process has replaced the run in {self.run.directory}.")
            is_missing = fold_index in self.missing_folds
            yield self.work_directory / name / layout.CHECKPOINT if is_missing else None

    def write_fold(
        self,
        fold_index: int,
        outputs: np.ndarray,
        history: History,
        save_model: Callable[[Path], object],
    ) -> None:
        """Write a claimed fold, whose directory then appears whole by one rename."""
        work_directory = self.work_directory / layout.get_fold_name(fold_index)
        temporary_directory = work_directory / "result"
        _create_empty_directory(temporary_directory)
        np.save(temporary_directory / layout.PREDICTIONS, outputs)
        (temporary_directory / layout.HISTORY).write_text(json.dumps(history))
        save_model(temporary_directory / self.file_name)
        for path in temporary_directory.iterdir():
            _flush_file(path)
        self.directory.mkdir(exist_ok=True)
        temporary_directory.rename(self.get_fold_directory(fold_index))
        shutil.rmtree(work_directory, ignore_errors=True)

    def _write_once(self, path: Path, write: Callable[[Path], object]) -> None:
        with create_lock(self.run.directory, "shared_files"):
            if not path.exists():
                _write_file(self.run.directory, path, write)


def _write_file[T](run_directory: Path, path: Path, write: Callable[[Path], T]) -> T:
    """Write `path` atomically. The caller holds a lock that covers files of this name."""
    temporary_path = run_directory / layout.WORK / f".{path.name}" / path.name
    _create_empty_directory(temporary_path.parent)
    result = write(temporary_path)
    _flush_file(temporary_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path.replace(path)
    return result


def _create_empty_directory(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)  # From a process that was killed.
    path.mkdir(parents=True)


def _flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
