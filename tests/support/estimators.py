"""A NumPy estimator and a simulated clock, with which the run logic is tested in milliseconds."""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.special import softmax

import keras_ensemblekit as ek
from keras_ensemblekit.runs import embedding_cache
from keras_ensemblekit.scoring.outputs import OutputType
from keras_ensemblekit.training import cross_validation, selection
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.estimators import factory
from keras_ensemblekit.training.estimators.base import DeadlineExceeded, Fingerprint, FoldResult
from keras_ensemblekit.training.model_pool import ModelPool, create_estimator
from keras_ensemblekit.training.run_config import RunConfig
from keras_ensemblekit.training.run_setup import open_training_run
from keras_ensemblekit.training.scores import write_scores
from keras_ensemblekit.training.time_limit import TimeLimit
from keras_ensemblekit.training.training_data import TrainingData
from keras_ensemblekit.utils.files import atomic_write

IMAGE_SIZE = (4, 4)


@dataclass
class Simulation:
    """The simulated time, and each `(model name, fold index)` that was fitted."""

    now: float = 0.0
    fitted_folds: list[tuple[str, int]] = field(default_factory=list)
    created_models: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CentroidModel:
    """Describes a nearest-centroid classifier on the mean color of some `channels`."""

    channels: tuple[int, ...] = (0, 1, 2)
    epoch_seconds: float = 0.0
    estimate_factor: float = 1.0  # The estimate of its time, divided by its true time.
    has_backbone: bool = False
    on_fit: Callable[[int], None] = lambda fold_index: None

    def __call__(self):
        raise AssertionError("Only `CentroidEstimator` builds this model.")


@dataclass(frozen=True)
class _StoredArray:
    values: np.ndarray

    def save(self, path, **options):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("values.json", json.dumps(self.values.tolist()))


def _load_array(path):
    with zipfile.ZipFile(path) as archive:
        return np.array(json.loads(archive.read("values.json")))


class CentroidEstimator:
    image_size = IMAGE_SIZE
    output_type = OutputType.SOFTMAX

    def __init__(self, config, cache_directory, simulation):
        self.config, self.model = config, config.model
        self.cache_directory, self.simulation = cache_directory, simulation
        self.mask = np.isin(np.arange(3), self.model.channels).astype("float32")
        self.backbone = _StoredArray(self.mask) if self.model.has_backbone else None
        self.embedding_key = "channels_" + "".join(map(str, self.model.channels))
        simulation.created_models.append(config.name)

    def prepare_data(self, examples):
        self.examples = examples

    def compute_fingerprint(self):
        settings = {"layers": self.embedding_key, "epochs": self.config.epochs}
        return Fingerprint(settings | {"embedding_key": self.embedding_key}, {})

    def estimate_setup_seconds(self):
        return 0.0

    def estimate_fold_seconds(self, fold):
        return self.config.epochs * self.model.epoch_seconds * self.model.estimate_factor

    def estimate_prediction_seconds(self):
        return 0.0

    def fit_fold(self, fold, checkpoint_path, deadline=None, finish_early=False):
        self.model.on_fit(fold.index)
        embeddings = embedding_cache.get_embeddings(
            self.examples.inputs,
            self.cache_directory,
            self.embedding_key,
            lambda indices: self._embed(indices, self.mask),
        )
        first_epoch = int(checkpoint_path.read_text()) if checkpoint_path.exists() else 0
        for epoch in range(first_epoch, self.config.epochs):
            if deadline is not None and self.simulation.now + self.model.epoch_seconds > deadline:
                if finish_early:
                    break
                raise DeadlineExceeded
            self.simulation.now += self.model.epoch_seconds
            with atomic_write(checkpoint_path) as path:
                path.write_text(str(epoch + 1))
        self.simulation.fitted_folds.append((self.config.name, fold.index))
        inputs = embeddings[fold.training_indices]
        targets = self.examples.targets[fold.training_indices]
        centroids = np.array([inputs[targets == label].mean(axis=0) for label in range(3)])
        outputs = _classify(embeddings[fold.validation_indices], centroids)
        return FoldResult(_StoredArray(centroids), outputs, {})

    def predict_from_files(self, stored_folds, backbone_path):
        mask = self.mask if backbone_path is None else _load_array(backbone_path)
        return [
            _classify(self._embed(fold.validation_indices, mask), _load_array(path))
            for fold, path in stored_folds
        ]

    def _embed(self, indices, mask):
        return self.examples.inputs[indices].mean(axis=(1, 2), dtype="float32") * mask


def _classify(embeddings, centroids):
    distances = np.linalg.norm(embeddings[:, None] - centroids, axis=2)
    return softmax(-distances / 20, axis=1).astype("float32")


def install_simulation(monkeypatch):
    """Make every estimator a `CentroidEstimator`, and every deadline use the simulated clock."""
    simulation = Simulation()

    def create(config, data, *, cache_directory, **options):
        return CentroidEstimator(config, cache_directory, simulation)

    monkeypatch.setattr(factory, "create_estimator", create)
    clock = SimpleNamespace(time=lambda: simulation.now, monotonic=lambda: simulation.now)
    monkeypatch.setattr(selection, "time", clock)
    monkeypatch.setattr(cross_validation, "time", clock)
    return simulation


def make_config(name="model", *, epochs=1, screening=False, condition=None, **model_options):
    model = CentroidModel(**model_options)
    return ModelConfig(
        name=name, model=model, epochs=epochs, screening=screening, condition=condition
    )


@lru_cache(maxsize=2)
def _prepare_data(images):
    return TrainingData.load(images, None, None, None, None).decode([IMAGE_SIZE]).split()


def run_job(images, configs, directory="run", *, time_limit=None, **options):
    """Do what `train` does, up to the score files. `time_limit` is a `TimeLimit` or `None`."""
    assert isinstance(time_limit, TimeLimit | None)
    defaults = {"num_folds": 2, "seed": 0, "overwrite": False, "verbose": "auto"}
    run_config = RunConfig(directory=Path(directory).absolute(), **defaults | options)
    data = _prepare_data(images)
    estimators = {0: (configs[0], create_estimator(configs[0], data, run_config))}
    pool = ModelPool(configs, estimators, data, run_config)
    with open_training_run(pool) as writer:
        if selection.select_models(writer, pool, time_limit).is_trained:
            with writer.lock_results():
                write_scores(writer, pool)
    return ek.Run(writer.get_current_directory())
