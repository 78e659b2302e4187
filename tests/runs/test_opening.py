"""Creating, resuming and replacing a run: kills, concurrent jobs, and the user's files."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.runs.opening import check_run_directory, has_remaining_work
from tests.support.directories import read_public_files
from tests.support.estimators import install_simulation, make_config, run_job
from tests.support.format_recipes import FORMAT_1, FORMAT_2
from tests.support.kill_points import list_paths, record_kill_points

FIRST = [make_config(channels=(0,), has_backbone=True)]
SECOND = [make_config(channels=(1, 2), has_backbone=True)]
SCREENED = [
    make_config("red", channels=(0,), has_backbone=True),
    make_config("all", screening=True),
    make_config("blind", channels=(), screening=True),
]


@pytest.fixture(scope="module")
def images(dataset_path):
    return ek.load_images(dataset_path / "test")


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    return install_simulation(monkeypatch)


def write_user_files(*names):
    for name in names:
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("user's")


@pytest.mark.slow
@pytest.mark.parametrize("old_run", [None, "current", FORMAT_1 / "run", FORMAT_2 / "frozen"])
def test_job_resumes_from_every_kill_point_without_debris(old_run, images, monkeypatch):
    configs = SCREENED if old_run is None else SECOND
    if old_run == "current":
        run_job(images, FIRST)
    elif old_run is not None:
        shutil.copytree(old_run, "run")
    write_user_files("notes.txt")
    snapshots = record_kill_points(monkeypatch, lambda: run_job(images, configs, overwrite=True))
    assert len(snapshots) > 20
    expected_paths, expected = list_paths("run"), ek.Run("run").oof_predictions
    for snapshot in snapshots:
        run = run_job(images, configs, snapshot, overwrite=True)
        np.testing.assert_array_equal(run.oof_predictions, expected)
        assert list_paths(snapshot) == expected_paths, snapshot
        assert not has_remaining_work(snapshot)


def test_kill_never_loses_both_the_old_and_the_new_run(images, monkeypatch, simulation):
    old_outputs = run_job(images, FIRST).oof_predictions
    snapshots = record_kill_points(monkeypatch, lambda: run_job(images, SECOND, overwrite=True))
    simulation.fitted_folds.clear()
    new_run_count = 0
    for snapshot in snapshots:
        try:
            new_run_count += run_job(images, SECOND, snapshot).is_complete
        except ek.InputError:
            np.testing.assert_array_equal(ek.Run(snapshot).oof_predictions, old_outputs)
    assert 0 < new_run_count < len(snapshots)


@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_job_with_other_settings_is_rejected(overwrite, images):
    def start_second_job(fold_index):
        with pytest.raises(ek.InputError, match="Another process is training.*differs in: layers"):
            run_job(images, SECOND, overwrite=overwrite)

    run = run_job(images, [make_config(channels=(0,), has_backbone=True, on_fit=start_second_job)])
    np.testing.assert_array_equal(run.oof_predictions, run_job(images, FIRST, "b").oof_predictions)


def test_concurrent_job_is_rejected_while_the_run_is_being_replaced(images):
    def resume_old_run(fold_index):
        with pytest.raises(ek.InputError, match="Another process is training"):
            run_job(images, FIRST)

    run_job(images, FIRST, requested_folds=[0])
    assert run_job(images, [make_config(on_fit=resume_old_run)], overwrite=True).is_complete


def test_concurrent_jobs_with_equal_settings_share_the_folds(images, simulation):
    def train_other_fold(fold_index):
        assert run_job(images, [make_config()], requested_folds=[1]).missing_folds == [0]

    run = run_job(images, [make_config(on_fit=train_other_fold)], requested_folds=[0])
    assert run.is_complete
    assert simulation.fitted_folds == [("model", 1), ("model", 0)]


def test_file_system_without_flock_is_rejected_at_the_start(monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def fail(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail)
    with pytest.raises(ek.InputError, match=r"does not support file locks \(flock\)"):
        check_run_directory(Path("run"), overwrite=False)
    assert not list(Path().iterdir())


def test_read_only_output_is_rejected_before_the_data_is_read(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Permissions do not bind root.
    with pytest.raises(ek.InputError, match="read-only"):
        ek.train("missing_dataset", "run")


def test_only_missing_results_are_written(images):
    run_job(images, FIRST)
    Path("run/suspects.csv").write_text("edited")
    expected = read_public_files("run")
    Path("run/oof.csv").unlink()
    assert has_remaining_work(Path("run"))
    run_job(images, FIRST)
    assert read_public_files("run") == expected


def test_directory_with_other_files_needs_overwrite():
    write_user_files("notes.txt")
    with pytest.raises(ek.InputError, match="not a run"):
        check_run_directory(Path("run"), overwrite=False)


def test_user_files_with_the_names_of_folds_are_kept(images):
    write_user_files("fold_0/predictions.npy", "fold_0/best.h5", "fold_0_backup/a", ".work/b")
    user_files = read_public_files("run")
    first = run_job(images, FIRST, overwrite=True).oof_predictions
    assert not np.allclose(run_job(images, SECOND, overwrite=True).oof_predictions, first)
    assert user_files.items() <= read_public_files("run").items()


def test_user_files_inside_a_run_survive_its_replacement(images):
    run_job(images, FIRST)
    write_user_files("fold_1/best.h5", "ensemble.keras")
    run = run_job(images, SECOND, overwrite=True)
    assert Path("run/fold_1/best.h5").exists() and Path("run/ensemble.keras").exists()
    assert not Path("run/fold_0").exists() and not Path("run/fold_1/head.keras").exists()
    assert all(path.exists() for path in run.model_paths)


def test_user_file_with_the_name_of_a_result_is_never_replaced(images):
    write_user_files("oof.csv")
    with pytest.raises(ek.InputError, match=r"oof\.csv, but no run wrote"):
        run_job(images, FIRST, overwrite=True)
    assert read_public_files("run") == {"oof.csv": b"user's"}


def test_old_run_stays_until_the_new_one_is_complete(images, simulation):
    old_outputs, old_files = run_job(images, FIRST).oof_predictions, read_public_files("run")
    run_job(images, SECOND, overwrite=True, requested_folds=[0])
    assert read_public_files("run") == old_files
    simulation.fitted_folds.clear()
    run = run_job(images, SECOND, overwrite=True)
    assert run.directory == Path("run").absolute() and run.is_complete
    assert simulation.fitted_folds == [("model", 1)]
    assert not np.allclose(run.oof_predictions, old_outputs)


def test_overwrite_resumes_an_unfinished_run_and_retrains_a_finished_one(images, simulation):
    for requested_folds in ([0], None, None):
        run_job(images, FIRST, overwrite=True, requested_folds=requested_folds)
    assert [fold for _, fold in simulation.fitted_folds] == [0, 1, 0, 1]


def test_other_candidates_are_rejected_by_name(images):
    run_job(images, SCREENED)
    with pytest.raises(ek.InputError, match=r"differs in: model count \(3 then, 2 now\)"):
        run_job(images, SCREENED[:2])
    with pytest.raises(ek.InputError, match=r"differs in: blind's epochs \(1 then, 2 now\)"):
        run_job(images, [*SCREENED[:2], make_config("blind", channels=(), epochs=2)])
