"""Create and fit estimators without a run."""

from pathlib import Path

import numpy as np

from keras_ensemblekit.models.arrays import convert_to_examples
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.estimators.base import DataSpec, Fold
from keras_ensemblekit.training.estimators.factory import create_estimator


def make_estimator(model_fn, x, y, **options):
    """Return a prepared estimator. `options` are fields of `ModelConfig`."""
    config = ModelConfig(name="model", model=model_fn, **{"epochs": 2, "batch_size": 8, **options})
    examples = convert_to_examples(x, y)
    data = DataSpec(examples.task, len(examples) // 2, examples)
    estimator = create_estimator(config, data, seed=0, verbose=0, cache_directory=Path("cache"))
    estimator.prepare_data(examples)
    return estimator


def make_folds(*validation_counts):
    """Return one fold for each count, which validates the next samples."""
    indices = np.arange(sum(validation_counts))
    return [
        Fold(
            index=index,
            training_indices=np.setdiff1d(indices, validation_indices),
            validation_indices=validation_indices,
            max_training_count=len(indices) - min(validation_counts),
        )
        for index, validation_indices in enumerate(
            np.split(indices, np.cumsum(validation_counts)[:-1])
        )
    ]


def fit_fold(estimator, fold, **options):
    return estimator.fit_fold(fold, Path(f"checkpoint_{fold.index}.npz"), **options)
