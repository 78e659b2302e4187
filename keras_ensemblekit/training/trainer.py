"""`KFoldTrainer`: cross-validation of a user-defined model."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError, check_argument, check_integer
from keras_ensemblekit.models.classifier import Classifier
from keras_ensemblekit.runs import migrations
from keras_ensemblekit.runs.manifest import MAX_FOLDS
from keras_ensemblekit.runs.opening import check_run_directory
from keras_ensemblekit.runs.run import Run
from keras_ensemblekit.runs.writer import RunWriter
from keras_ensemblekit.training.artifacts import create_loader, write_ood_detector
from keras_ensemblekit.training.config import ModelConfig, get_model_name
from keras_ensemblekit.training.estimators.base import Callbacks, ModelFn, Verbosity
from keras_ensemblekit.training.estimators.image_inputs import decode_image_inputs
from keras_ensemblekit.training.estimators.model_factory import ModelFactory
from keras_ensemblekit.training.model_pool import ModelPool, apply_model_task, create_estimator
from keras_ensemblekit.training.run_config import MAX_SEED, RunConfig
from keras_ensemblekit.training.run_setup import (
    decode_and_split,
    find_legacy_run,
    open_training_run,
)
from keras_ensemblekit.training.scores import write_scores
from keras_ensemblekit.training.selection import select_models
from keras_ensemblekit.training.training_data import ClassWeight, TrainingData
from keras_ensemblekit.utils.files import PathLike, check_outside_datasets
from keras_ensemblekit.utils.logs import verbosity_scope
from keras_ensemblekit.utils.process import enable_gpu_memory_growth

logger = logging.getLogger(__name__)


class KFoldTrainer:
    """Trains a new model for each fold, and stores the models with their out-of-fold predictions.

    Folds are stratified, keep groups and near-duplicate images together, and depend only on the
    data and the seed. Calling `fit` again resumes from the last checkpoint.

    Args:
        model_fn: Returns a new, compiled model. It receives those of `num_classes`,
            `input_shape`, `total_steps`, `fold` and `task` that it has as parameters.
        num_folds: At least 2. It is ignored if `fit` receives `cv`.
        directory: The run directory. By default a temporary one, which is removed at exit.
        seed: The seed of the folds, the initial weights, the shuffling and the augmentation.
        n_jobs: How many folds train at once, through joblib. -1 means one for each core.
        overwrite: Whether to replace a run in `directory`. It stays until the new one is complete.

    Example:
        >>> import numpy as np
        >>> def make_model(num_classes, input_shape):
        ...     scores = keras.layers.Dense(num_classes, "softmax")
        ...     model = keras.Sequential([keras.Input(input_shape), scores])
        ...     model.compile(keras.optimizers.Adam(0.5), "sparse_categorical_crossentropy")
        ...     return model
        >>> y = np.arange(30) % 3
        >>> run = KFoldTrainer(make_model, 2).fit(np.eye(3)[y], y, epochs=5, verbose=0)
        >>> [scores["accuracy"] for scores in run.scores]
        [1.0, 1.0]
    """

    def __init__(
        self,
        model_fn: ModelFn,
        num_folds: int = 5,
        *,
        directory: PathLike | None = None,
        seed: int = 0,
        n_jobs: int = 1,
        overwrite: bool = False,
    ) -> None:
        check_argument(isinstance(n_jobs, int) and n_jobs, "n_jobs", "a nonzero integer", n_jobs)
        self.model_fn = ModelFactory(model_fn).model_fn
        self.num_folds = check_integer("num_folds", num_folds, 2, MAX_FOLDS)
        self.directory = None if directory is None else os.fspath(directory)
        self.seed = check_integer("seed", seed, 0, MAX_SEED)
        self.n_jobs = n_jobs
        self.overwrite = overwrite
        if n_jobs != 1:
            enable_gpu_memory_growth()

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        cv: Any = None,
        extra_data: Any = None,
        augmentation: Any = None,
        epochs: int = 1,
        batch_size: int = 32,
        callbacks: Callbacks | None = None,
        class_weight: ClassWeight = None,
        sample_weight: Any = None,
        task: str | None = None,
        metric: str | None = None,
        verbose: Verbosity = "auto",
        image_size: int | None = None,
        backbone: keras.Model | None = None,
        folds: Sequence[int] | None = None,
    ) -> Run:
        """Train the folds that are still missing.

        Args:
            x: An array, a dict or list of arrays, an `ImageSet` or anything that `load_images`
                takes, or a finite `tf.data.Dataset` or `PyDataset` of (inputs, targets), which is
                read once. In a dict, an image input may be a list of paths.
            y: For arrays and for a list of paths: class indices or names, one-hot or multi-hot
                labels, or regression targets.
            groups: A value for each sample. Samples with equal values stay in one fold.
            cv: User-defined folds: a fold index for each sample, or a scikit-learn splitter.
            extra_data: Samples that are added to every fold's training set, and never validate.
                Images if `x` is images, and otherwise a pair `(x, y)` or a dataset.
            augmentation: For the training batches: a preset's name, a layer of this package or of
                Keras, an Albumentations transform, or a function of a batch, `function(images)`
                or `function(images, labels)`.
            epochs: The number of passes over a fold's training set.
            batch_size: The number of samples in a step, over all devices.
            callbacks: Each fold gets copies, whose files are named `fold_K_...`. Alternatively, a
                function that takes the fold index and returns new callbacks.
            class_weight: `"balanced"`, or a dict of weights by class name or index.
            sample_weight: A weight for each sample. Weights apply to training only.
            task: `"multiclass"`, `"multilabel"`, `"ordinal"` or `"regression"`. By default it is
                inferred from the labels and the model.
            metric: The run's primary metric, to which thresholds or cut points are fitted.
            verbose: `"auto"` for progress bars and a line for each fold, 1 or 2 for Keras's
                output, or 0 for warnings only.
            image_size: The height and width in `input_shape` for image files. 224 by default.
            backbone: A frozen model, whose embeddings are computed once and cached in the run.
                `model_fn` then builds the head.
            folds: The indices of the folds to train now, so that several machines can share a run.

        Returns:
            The `Run`. With `folds`, it may still be unfinished.
        """
        config = ModelConfig(
            name=get_model_name(self.model_fn) if backbone is None else "frozen backbone",
            model=self.model_fn,
            backbone=backbone,
            image_size=image_size,
            epochs=check_integer("epochs", epochs),
            batch_size=check_integer("batch_size", batch_size),
            augmentation=augmentation,
            callbacks=callbacks or (),
            n_jobs=self.n_jobs,
        )
        run_config = RunConfig(
            directory=self._get_run_directory(),
            num_folds=self.num_folds,
            seed=self.seed,
            overwrite=self.overwrite,
            verbose=verbose,
            metric=metric,
            requested_folds=folds,
        )
        with verbosity_scope(verbose), backend.preserve_random_state():
            data = TrainingData.load(
                decode_image_inputs(x, y, task, self.model_fn, image_size),
                y,
                task,
                metric,
                extra_data,
                groups=groups,
                cv=cv,
                class_weight=class_weight,
                sample_weight=sample_weight,
            )
            pool = _create_model_pool(config, data, run_config)
            with open_training_run(pool) as writer:
                if select_models(writer, pool).is_trained:
                    with writer.lock_results():
                        write_scores(writer, pool)
                        _add_ood_detector(writer, pool)
        return Run(writer.get_current_directory())

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments. `model_fn` must be registered with Keras."""
        return {
            "model_fn": keras.saving.serialize_keras_object(self.model_fn),
            "num_folds": self.num_folds,
            "directory": self.directory,
            "seed": self.seed,
            "n_jobs": self.n_jobs,
            "overwrite": self.overwrite,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        model_fn = keras.saving.deserialize_keras_object(config["model_fn"])
        return cls(**{**config, "model_fn": model_fn})

    def _get_run_directory(self) -> Path:
        if self.directory is None:
            temporary_directory = tempfile.mkdtemp(prefix="ensemblekit-")
            atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
            return Path(temporary_directory)
        directory = Path(self.directory).expanduser().absolute()
        check_run_directory(directory, self.overwrite)
        return directory


def _add_ood_detector(writer: RunWriter, pool: ModelPool) -> None:
    if not pool.data.is_file_based:
        return
    try:
        write_ood_detector(writer, pool, create_loader(writer))
    except InputError as error:  # A run is valid even if its custom layers are not registered.
        logger.info("The run has no out-of-distribution detector. %s", error)


def _create_model_pool(config: ModelConfig, data: TrainingData, run_config: RunConfig) -> ModelPool:
    check_outside_datasets(run_config.directory, data.dataset_paths)
    if run := find_legacy_run(run_config):
        is_user_defined = config.backbone is None and not isinstance(config.model, Classifier)
        migrations.check_can_resume(run.directory, run.manifest, is_user_defined)
    # The model comes first here, since it determines the image size and may determine the task.
    estimator = create_estimator(config, data, run_config)
    data = apply_model_task(data, [estimator], run_config.metric)
    image_sizes = [] if estimator.image_size is None else [estimator.image_size]
    data = decode_and_split(data, image_sizes, run_config)
    return ModelPool([config], {0: (config, estimator)}, data, run_config)
