"""Estimate what a model costs, and make a model that is too slow cheaper."""

import math
from collections.abc import Sequence
from typing import Any

from keras_ensemblekit.models.backbones import registry
from keras_ensemblekit.training.config import ModelConfig
from keras_ensemblekit.training.model_pool import PreparedModel
from keras_ensemblekit.training.verification import SAMPLES_PER_FOLD

# What the results cost besides predictions. Each stored network is loaded to be verified and to
# be built into the ensemble, whose file is then saved, loaded and traced.
_RESULT_SECONDS = 5.0
_SECONDS_PER_NETWORK = 2.0
_SECONDS_PER_BACKBONE = 14.0
_LATENCY_CALL_COUNT = 8  # Single images for the saved file's check and for the report.
_MIN_IMAGE_SIZE = 32


def estimate_training_seconds(model: PreparedModel, fold_indices: Sequence[int]) -> float:
    """Return the time to train the folds with these indices, one after the other."""
    if not fold_indices:
        return 0.0
    fold_seconds = model.estimator.estimate_fold_seconds(model.get_fold(fold_indices[0]))
    return model.estimator.estimate_setup_seconds() + len(fold_indices) * fold_seconds


def estimate_result_seconds(models: Sequence[PreparedModel], test_count: int) -> float:
    """Return the time to write the results of an ensemble of `models`, and to test it."""
    seconds = _RESULT_SECONDS
    for model in models:
        if model.estimator.backbone is None:
            network_count = model.folds.count
            seconds += network_count * _SECONDS_PER_NETWORK
        else:
            network_count = 1
            seconds += _SECONDS_PER_BACKBONE
        prediction_count = network_count * (test_count + _LATENCY_CALL_COUNT)
        prediction_count += SAMPLES_PER_FOLD * model.folds.count
        seconds += prediction_count * model.estimator.estimate_prediction_seconds()
    return seconds


def compute_reduction(config: ModelConfig, model: PreparedModel, fraction: float) -> dict[str, Any]:
    """Return the options with which `model` takes about `fraction` of its time, if there are any.

    A frozen backbone gets smaller images. Any other model gets fewer epochs.

    Args:
        config: The unresolved config of `model`.
        model: The model that is too slow.
        fraction: The available time divided by the estimated time.
    """
    fraction = max(fraction, 0.0)
    if not config.freeze:
        assert model.config.epochs is not None
        epochs = max(1, int(model.config.epochs * fraction))
        return {"epochs": epochs} if epochs < model.config.epochs else {}
    assert model.estimator.image_size is not None
    multiple = registry.get_backbone_spec(str(config.model)).size_multiple
    min_length = math.ceil(_MIN_IMAGE_SIZE / multiple) * multiple
    size = [
        min(length, max(min_length, int(length * math.sqrt(fraction)) // multiple * multiple))
        for length in model.estimator.image_size
    ]
    return {"image_size": size} if tuple(size) != model.estimator.image_size else {}
