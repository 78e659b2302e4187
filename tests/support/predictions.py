"""Simulated predictions for each task. Equal arguments give more samples of the same model."""

import numpy as np
from scipy import special

from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression


def make_predictions(task, values, targets=None):
    ids = [f"{index}.jpg" for index in range(len(values))]
    return Predictions(ids, np.array(values), task, None if targets is None else np.array(targets))


def simulate_multiclass(
    rng, count=400, frequencies=(0.4, 0.3, 0.15, 0.1, 0.05), signal=2.0, bias=0.0, metric=None
):
    """The probabilities are calibrated unless `bias` favors some classes."""
    class_count = len(frequencies)
    y = rng.choice(class_count, count, p=frequencies)
    logits = signal * (signal * np.eye(class_count)[y] + rng.normal(size=(count, class_count)))
    logits += np.log(frequencies) + bias * np.sin(2 * np.arange(class_count))
    task = Multiclass.from_class_count(class_count).with_metric(metric)
    return make_predictions(task, special.softmax(logits, axis=1), y)


def simulate_multilabel(
    rng, count=400, frequencies=(0.5, 0.3, 0.1, 0.05), signal=2.0, bias=0.0, metric=None
):
    label_count = len(frequencies)
    y = rng.random((count, label_count)) < frequencies
    logits = signal * (signal * (y - 0.5) + rng.normal(size=y.shape))
    logits += special.logit(frequencies) + bias * np.sin(2 * np.arange(label_count))
    task = Multilabel.from_class_count(label_count).with_metric(metric)
    return make_predictions(task, special.expit(logits), y.astype("float32"))


def simulate_ordinal(rng, count=400, signal=2.0, bias=0.0, metric=None):
    """The value is the expected level, shrunk toward the middle by `bias`."""
    y, levels = rng.integers(5, size=count), np.arange(5)
    feature = signal * y + rng.normal(size=count)
    expected = special.softmax(-((feature[:, None] - signal * levels) ** 2) / 2, axis=1) @ levels
    values = 2 + (expected[:, None] - 2) / (1 + bias)
    return make_predictions(Ordinal.from_class_count(5).with_metric(metric), values, y)


def simulate_regression(rng, count=400, signal=2.0, metric=None):
    y = rng.normal([50, 0], [10, 1], (count, 2))
    values = y + rng.normal(0, [10 / signal, 1 / signal], y.shape)
    return make_predictions(Regression(("size", "tilt"), metric=metric), values, y)


def simulate_binary(rng, count=400):
    return simulate_multiclass(rng, count, frequencies=(0.9, 0.1))


def simulate_members(rng, member_count=4, count=400, class_count=5):
    """Return class indices, and probabilities of shape (members, samples, classes)."""
    y = rng.integers(class_count, size=count)
    signals = rng.uniform(0.5, 2, (member_count, 1, 1))
    noise = rng.normal(size=(member_count, count, class_count))
    return y, special.softmax(signals * np.eye(class_count)[y] + noise, axis=-1)


SIMULATORS = [simulate_multiclass, simulate_multilabel, simulate_ordinal, simulate_regression]
