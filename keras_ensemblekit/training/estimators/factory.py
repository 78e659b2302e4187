"""Choose the estimator for a model configuration."""

from pathlib import Path

from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models.classifier import Classifier
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.estimators.base import DataSpec, Estimator, Verbosity
from keras_ensemblekit.training.estimators.frozen_backbone import FrozenBackboneEstimator
from keras_ensemblekit.training.estimators.keras_fit import KerasFitEstimator
from keras_ensemblekit.training.estimators.linear_probe import LinearProbeEstimator


def create_estimator(
    config: ModelConfig, data: DataSpec, *, seed: int, verbose: Verbosity, cache_directory: Path
) -> Estimator:
    """Return the estimator that fits `config` to `data`.

    Args:
        config: A resolved configuration.
        data: What is known about the data before it is decoded.
        seed: The run's seed.
        verbose: As for `KFoldTrainer.fit`.
        cache_directory: The run directory in which a frozen backbone's embeddings are cached.
    """

    def create_trainable(input_shape: tuple[int, ...] | None) -> Estimator:
        if isinstance(config.model_fn, Classifier) and input_shape and len(input_shape) == 1:
            return LinearProbeEstimator(data.task)
        embedding_shape = None if config.backbone is None else input_shape
        return KerasFitEstimator(config, data, seed, verbose, embedding_shape)

    if config.backbone is None:
        inputs = None if data.examples is None else data.examples.inputs
        return create_trainable(inputs.shape[1:] if isinstance(inputs, LazyArray) else None)
    head = create_trainable(config.backbone.outputs[0].shape[1:])
    return FrozenBackboneEstimator(config, data, head, verbose, cache_directory)
