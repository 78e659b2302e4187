"""Fingerprints, which decide whether a call may resume a stored run.

A fingerprint covers the settings, the user's training code, and the model's outputs, loss and
learning rates on fixed inputs. It ignores names, file paths, formatting, the precision, and
arguments that only another version of Keras has.
"""

import hashlib
from collections.abc import Sequence

import keras

from keras_ensemblekit import backend
from keras_ensemblekit.models.losses import LossProbe
from keras_ensemblekit.models.signature import compute_config_digest
from keras_ensemblekit.training.estimators.base import Fingerprint
from keras_ensemblekit.training.estimators.batching import BatchLoader
from keras_ensemblekit.training.fingerprint import configs, measurements
from keras_ensemblekit.training.fingerprint.comparison import EMBEDDING_KEY, find_differences
from keras_ensemblekit.training.fingerprint.configs import (
    has_user_code,
    read_layers_digest,
    serialize_model,
)
from keras_ensemblekit.training.fingerprint.user_code import compute_user_code_digest

__all__ = [
    "EMBEDDING_KEY",
    "compute_augmentation_fingerprint",
    "compute_backbone_fingerprint",
    "compute_model_fingerprint",
    "find_differences",
    "has_user_code",
    "read_layers_digest",
    "serialize_model",
]


def compute_model_fingerprint(
    model: keras.Model,
    loss_probe: LossProbe | None,
    callbacks: Sequence[keras.callbacks.Callback],
    epochs: int,
    total_steps: int,
) -> Fingerprint:
    """Return the fingerprint of a built, compiled model and of the callbacks that train it."""
    config = serialize_model(model)
    settings: dict[str, object] = {
        "device": backend.get_accelerator() or "cpu",
        "layers": configs.compute_layers_digest(config),
    }
    measured = {
        "layers": measurements.measure_outputs(model) if has_user_code(config[0]) else [],
        "initial_weights": measurements.measure_weights(model),
    }
    if model.trainable_weights:
        settings |= {
            "optimizer": configs.get_optimizer_settings(model.optimizer),
            "callbacks": [configs.get_callback_settings(callback) for callback in callbacks],
            "user_code": compute_user_code_digest(model, callbacks),
        }
        measured |= {
            "loss": loss_probe.measure() if loss_probe else [],
            "learning_rate": measurements.measure_learning_rates(
                model.optimizer, callbacks, epochs, total_steps
            ),
        }
    return Fingerprint(settings, {name: values for name, values in measured.items() if values})


def compute_augmentation_fingerprint(loader: BatchLoader) -> Fingerprint:
    """Return the config of a built-in augmentation, or the effect of any other on a few samples."""
    if loader.augmentation is None:
        return Fingerprint({"augmentation": None}, {})
    if (config := loader.augmentation.augmentation_config) is not None:
        return Fingerprint({"augmentation": configs.to_plain_data(config.get_config())}, {})
    return Fingerprint(
        {"augmentation": "custom"}, {"augmentation": measurements.measure_augmentation(loader)}
    )


def compute_backbone_fingerprint(backbone: keras.Model) -> Fingerprint:
    """Return the fingerprint of a frozen backbone, with the key of its cached embeddings."""
    config = serialize_model(backbone)
    weights_hash = hashlib.sha256()
    for weight in backbone.weights:
        weights_hash.update(weight.numpy().tobytes())
    settings = {
        "backbone": configs.compute_layers_digest(config),
        "backbone_weights": weights_hash.hexdigest()[:16],
    }
    outputs = measurements.measure_outputs(backbone) if has_user_code(config[0]) else []
    # Rounded, so that another machine's arithmetic seldom changes the key.
    rounded_outputs = [f"{value:.3g}" for value in outputs]
    settings[EMBEDDING_KEY] = compute_config_digest([*settings.values(), rounded_outputs])
    measured = {"backbone": outputs, "backbone_weights": measurements.measure_weights(backbone)}
    return Fingerprint(settings, {name: values for name, values in measured.items() if values})
