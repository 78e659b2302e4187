"""Create, resume or replace a run, without losing finished work or a file of the user's.

A run that replaces another is trained in a private directory. When it is complete, one rename
commits it, and its files are then moved by steps that the next process can repeat.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from keras_ensemblekit.errors import InputError, format_truncated_list
from keras_ensemblekit.runs import embedding_cache, layout, migrations
from keras_ensemblekit.runs.locks import create_lock, is_in_use, register_job, supports_locking
from keras_ensemblekit.runs.manifest import Manifest, Status
from keras_ensemblekit.runs.run import Run, is_run_directory
from keras_ensemblekit.runs.writer import RunWriter
from keras_ensemblekit.utils.files import atomic_write, check_writable


def check_run_directory(directory: Path, overwrite: bool) -> None:
    """Reject, before any work is done, a directory that cannot or should not hold a run."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. A run needs a directory.")
    belongs_to_run = is_run_directory(directory) or (directory / layout.PRIVATE).is_dir()
    if not (belongs_to_run or overwrite) and any(directory.glob("[!.]*")):
        raise InputError(
            f"{directory} already exists and is not a run. Choose another directory, "
            "or pass `overwrite=True` to add the run to the files that are there."
        )
    check_writable(directory)
    candidates = [directory, *directory.absolute().parents]
    with tempfile.TemporaryFile(dir=next(filter(Path.exists, candidates))) as probe:
        if not supports_locking(probe):
            raise InputError(
                f"The file system of {directory} does not support file locks (flock), which a run "
                "needs. Train in a local directory, and copy the finished run."
            )


def has_remaining_work(directory: Path) -> bool:
    """Return whether a job could still add something to the run in `directory`, or tidy it."""
    return (
        not is_run_directory(directory)
        or not Run(directory).is_complete
        or _has_deferred_models(Run(directory))
        or any((directory / name).exists() for name in (layout.WORK, layout.COMMITTED_RUN))
    )


@contextmanager
def open_run(
    directory: Path,
    manifest: Manifest,
    sample_columns: Mapping[str, np.ndarray],
    find_differences: Callable[[Run], list[str]],
    overwrite: bool,
) -> Iterator[RunWriter]:
    """Yield a writer for the requested run. If the run is complete on exit, commit it.

    Args:
        directory: The run directory.
        manifest: The manifest of the run, if it has to be created.
        sample_columns: Its `rows.npz`, likewise.
        find_differences: Returns how a stored run differs from the requested one.
        overwrite: Whether a stored run may be replaced.
    """
    with ExitStack() as job:
        with create_lock(directory, "run"):
            _finish_commit(directory)
            run_directory = _find_run_to_resume(directory, find_differences, overwrite)
            if run_directory is None:
                run_directory = _create_run(directory, manifest, sample_columns)
            else:
                _check_results_are_free(directory, manifest.results)
                migrations.move_checkpoints(run_directory, Run(run_directory).manifest)
            job.enter_context(register_job(run_directory))
        writer = RunWriter(run_directory, directory, manifest.results)
        writer.add_results()
        yield writer
        with create_lock(directory, "run"):
            job.close()
            # Of several jobs that share the run, the last one commits it.
            if not is_in_use(run_directory) and writer.read_run().is_complete:
                if run_directory != directory:
                    _commit_run(run_directory, directory)
                _remove_temporary_files(Run(directory))


def _find_run_to_resume(
    directory: Path, find_differences: Callable[[Run], list[str]], overwrite: bool
) -> Path | None:
    """Return the directory of the run that matches the request, or `None` to create one."""
    if not is_run_directory(directory):
        return None
    stored, staging_directory = Run(directory), directory / layout.STAGED_RUN
    is_busy, is_being_replaced = is_in_use(directory), is_in_use(staging_directory)
    differences = find_differences(stored)
    if not (differences or is_being_replaced or (overwrite and stored.is_complete)):
        return directory
    has_staged_run = is_run_directory(staging_directory)
    if has_staged_run and not is_busy and not find_differences(Run(staging_directory)):
        return staging_directory
    if is_busy or is_being_replaced:
        details = f" It differs in: {', '.join(differences)}." if differences and is_busy else ""
        raise InputError(
            f"Another process is training a run in {directory}.{details} "
            "Choose another directory, or wait until it has finished."
        )
    if not overwrite and _has_training_progress(stored):
        raise InputError(
            f"{directory} holds a run that differs in: {', '.join(differences)}. "
            "Choose another directory, or pass `overwrite=True` to train it from scratch."
        )
    return None


def _create_run(
    directory: Path, manifest: Manifest, sample_columns: Mapping[str, np.ndarray]
) -> Path:
    """Write a run without models. Return its directory, which is private if it replaces work."""
    _check_results_are_free(directory, [layout.SAMPLES, layout.OOD_DETECTOR, *manifest.results])
    staging_directory = directory / layout.STAGED_RUN
    _remove_private_run(staging_directory)
    (staging_directory / layout.WORK).mkdir(parents=True)  # It replaces any stale checkpoints.
    with atomic_write(staging_directory / layout.SAMPLES) as path:
        np.savez_compressed(path, allow_pickle=False, **sample_columns)
    with atomic_write(staging_directory / layout.MANIFEST) as path:
        path.write_text(json.dumps(manifest.get_config(), indent=2))
    if is_run_directory(directory) and _has_training_progress(Run(directory)):
        return staging_directory
    _commit_run(staging_directory, directory)
    return directory


def _commit_run(staging_directory: Path, directory: Path) -> None:
    staging_directory.rename(directory / layout.COMMITTED_RUN)
    _finish_commit(directory)


def _finish_commit(directory: Path) -> None:
    """Move a committed run into `directory`. After a kill at any step, this can be repeated."""
    committed_directory = directory / layout.COMMITTED_RUN
    if is_run_directory(committed_directory):
        # The new manifest is moved last, so a manifest in `directory` is the old run's.
        if is_run_directory(directory):
            old_files = [path for path in Run(directory).files if path.name != layout.SAMPLES]
            _remove_files(old_files, directory)
        if (committed_directory / layout.WORK).exists():
            shutil.rmtree(directory / layout.WORK, ignore_errors=True)
            (committed_directory / layout.WORK).rename(directory / layout.WORK)
        for path in filter(Path.exists, Run(committed_directory).files):
            destination = directory / path.relative_to(committed_directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
    shutil.rmtree(committed_directory, ignore_errors=True)


def _remove_private_run(directory: Path) -> None:
    (directory / layout.MANIFEST).unlink(missing_ok=True)  # First, so that no half run remains.
    shutil.rmtree(directory, ignore_errors=True)


def _remove_temporary_files(run: Run) -> None:
    """Remove what a complete run does not need. A deferred model keeps its checkpoints."""
    _remove_files(migrations.list_temporary_files(run.directory, run.manifest), run.directory)
    if not is_run_directory(run.directory / layout.STAGED_RUN):
        shutil.rmtree(run.directory / layout.STAGED_RUN, ignore_errors=True)
    keys = {record.settings.get("embedding_key", "") for record in run.manifest.models}
    embedding_cache.remove_other_backbones(run.directory, keys)
    if not _has_deferred_models(run):
        shutil.rmtree(run.directory / layout.WORK, ignore_errors=True)


def _check_results_are_free(directory: Path, names: Iterable[str]) -> None:
    run_files = set(Run(directory).files) if is_run_directory(directory) else set()
    paths = (directory / name for name in names)
    if user_files := [path.name for path in paths if path.exists() and path not in run_files]:
        raise InputError(
            f"A run writes {format_truncated_list(user_files)}, but no run wrote what {directory} "
            "holds under that name. Move it away, or choose another directory."
        )


def _has_deferred_models(run: Run) -> bool:
    return any(decision.status is Status.DEFERRED for decision in run.decisions)


def _has_training_progress(run: Run) -> bool:
    has_fold = any(len(model.missing_folds) < run.num_folds for model in run.all_models)
    checkpoints = [
        *(run.directory / layout.WORK).rglob(layout.CHECKPOINT),
        *migrations.list_checkpoints(run.directory),
    ]
    return has_fold or bool(checkpoints)


def _remove_files(paths: Iterable[Path], directory: Path) -> None:
    """Remove `paths`, and the directories below `directory` that become empty."""
    for path in paths:
        path.unlink(missing_ok=True)
        for parent in path.relative_to(directory).parents[:-1]:
            with suppress(OSError):
                (directory / parent).rmdir()
