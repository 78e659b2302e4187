"""Folds in several processes."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import keras
import numpy as np
import psutil
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.training.parallel import workers
from keras_ensemblekit.utils.threads import get_usable_cores
from tests.support.images import make_blobs
from tests.support.models import make_stateful_model
from tests.support.processes import run_python


class KillProcessOnce(keras.callbacks.Callback):
    def __init__(self, marker):
        super().__init__()
        self.marker = marker

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), 9)


def train(directory=None, n_jobs=1, **options):
    trainer = ek.KFoldTrainer(make_stateful_model, 3, directory=directory, n_jobs=n_jobs)
    return trainer.fit(*make_blobs(), epochs=3, batch_size=8, verbose=0, **options)


@pytest.fixture(scope="module")
def serial_run():
    return train()


def assert_runs_equal(run, serial_run):
    np.testing.assert_array_equal(run.folds, serial_run.folds)
    np.testing.assert_allclose(run.oof_predictions, serial_run.oof_predictions, atol=1e-4)


@pytest.mark.slow
def test_parallel_run_equals_serial_run_although_a_worker_is_killed(serial_run, tmp_path, capfd):
    assert_runs_equal(train(n_jobs=2, callbacks=[KillProcessOnce(tmp_path / "died")]), serial_run)
    messages = capfd.readouterr().err
    assert "A worker was killed" in messages
    assert "retracing" not in messages and "int64" not in messages


@pytest.mark.parametrize(("gpus", "expected"), [([], "cpu"), (["0", "1"], None)])
def test_worker_without_a_gpu_does_not_use_mps(gpus, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(workers, "_exit_with_parent", lambda lock_directory: None)
    monkeypatch.setattr(workers, "import_keras", lambda: None)
    workers.initialize_worker(tmp_path, [get_usable_cores()], gpus, "torch")
    assert os.environ.get("KERAS_TORCH_DEVICE") == expected
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "".join(gpus[:1])


class StallTraining(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        Path(f"{os.getpid()}.training").touch()
        time.sleep(300)


@pytest.mark.backend("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_workers_exit_with_a_killed_parent(method):
    code = f"from {__name__} import *; train('run', 2, callbacks=[StallTraining()])"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    parent = psutil.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.DEVNULL)
    while parent.poll() is None and not any(Path().glob("*.training")):
        time.sleep(0.1)
    children = parent.children(recursive=True)
    getattr(parent, method)()

    def list_survivors():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [
                child
                for child in children
                if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
            ]
        return children

    deadline = time.monotonic() + 30
    while list_survivors() and time.monotonic() < deadline:
        time.sleep(0.2)
    survivors = list_survivors()
    for child in survivors:
        child.kill()
    assert len(children) >= 2 and not survivors


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.slow
def test_dask_workers_partition_cores_and_gpus(serial_run):
    from dask.distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client, joblib.parallel_config(backend="dask"):
        client.run(lambda: __import__("os").environ.update(CUDA_VISIBLE_DEVICES="98,99"))
        assert_runs_equal(train("run", n_jobs=-1), serial_run)
        assert all(client.run(lambda: "keras" in __import__("sys").modules).values())
        first, second = client.run(workers.get_resources).values()
    assert {first.gpus, second.gpus} == {("98",), ("99",)}
    if hasattr(os, "sched_setaffinity") and len(get_usable_cores()) > 1:
        assert sorted(first.cores + second.cores) == get_usable_cores()


@pytest.mark.backend("tensorflow")
@pytest.mark.slow
def test_two_writers_fill_one_directory(serial_run):
    code = f"from {__name__} import train; train('run', folds={{}})"
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_python, [code.format([0, 1]), code.format([1, 2])]))
    assert_runs_equal(ek.Run("run"), serial_run)
    assert not Path("run/.ensemblekit/work").exists()
