"""Dispatch folds to worker processes through joblib."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import joblib
import keras
from joblib.externals.loky.process_executor import TerminatedWorkerError

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.training.parallel import workers
from keras_ensemblekit.utils.threads import get_usable_cores

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_IDLE_WORKER_TIMEOUT_SECONDS = 5
# Keras's seeds and dtype policy are global, so the threads of a Dask worker take turns.
_training_lock = threading.Lock()


@dataclass(frozen=True)
class _KerasSettings:
    """The global settings that a worker must share with its parent."""

    backend_name: str
    dtype_policy: str
    image_data_format: str


def run_folds_in_parallel(
    train_fold: Callable[[int], None], get_missing_folds: Callable[[], list[int]], n_jobs: int
) -> None:
    """Call `train_fold` for each missing fold in workers, which each get one device.

    Args:
        train_fold: Trains and stores the fold of that index. It is pickled.
        get_missing_folds: Returns the folds that are left. Called again if a worker is killed.
        n_jobs: The maximum number of workers, as for joblib.
    """
    if backend.get_accelerator() == "tpu":
        raise InputError("A TPU serves one process. Train its folds one at a time (`n_jobs=1`).")
    worker_count = max(min(joblib.effective_n_jobs(n_jobs), len(get_missing_folds())), 1)
    core_sets = workers.partition_cores(get_usable_cores(), worker_count)
    if dask_client := getattr(joblib.parallel.get_active_backend()[0], "client", None):
        _partition_cluster(dask_client)
    settings = _KerasSettings(
        backend_name=keras.config.backend(),
        dtype_policy=keras.config.dtype_policy().name,
        image_data_format=keras.config.image_data_format(),
    )
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        with workers.supervise_workers() as lock_directory:
            parallel = joblib.Parallel(
                max(worker_count, 2),  # With one job, joblib would use this process.
                batch_size=1,
                initializer=workers.initialize_worker,
                initargs=(lock_directory, core_sets, _list_gpus(), settings.backend_name),
                idle_worker_timeout=_IDLE_WORKER_TIMEOUT_SECONDS,
            )
            task = joblib.delayed(_run_fold)
            try:
                parallel(task(train_fold, fold, settings) for fold in get_missing_folds())
                return
            except TerminatedWorkerError as error:
                if attempt == _MAX_ATTEMPTS:
                    raise InputError(
                        "Workers are repeatedly killed, most likely for lack of memory. "
                        "Run again with a lower `n_jobs`; the checkpoints are kept."
                    ) from error
                logger.warning("A worker was killed. Its fold resumes from its checkpoint.")


def _partition_cluster(client: Any) -> None:
    """Assign cores and GPUs to Dask's workers, which ignore joblib's `initializer`."""
    addresses_by_resources = defaultdict(list)
    for address, resources in sorted(client.run(workers.get_resources).items()):
        addresses_by_resources[resources].append(address)
    for addresses in addresses_by_resources.values():
        for index, address in enumerate(addresses):
            arguments = (index, len(addresses), keras.config.backend())
            client.run(workers.configure_cluster_worker, *arguments, workers=[address])


def _list_gpus() -> list[str]:
    """Return the ids of the GPUs to distribute, or none if this process trains on the CPU."""
    if backend.get_accelerator() != "gpu":
        return []
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")
    return [str(index) for index in range(max(backend.count_gpus(), 1))]  # MPS is not counted.


def _run_fold(train_fold: Callable[[int], None], fold: int, settings: _KerasSettings) -> None:
    if keras.config.backend() != settings.backend_name:
        raise InputError(f"Start the cluster's workers with KERAS_BACKEND={settings.backend_name}.")
    with _training_lock:
        keras.config.set_dtype_policy(settings.dtype_policy)
        keras.config.set_image_data_format(settings.image_data_format)
        train_fold(fold)
