"""Synthetic embeddings. This module does not import Keras."""

import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray


def make_examples(x, y, task, **fields):
    return Examples(inputs=LazyArray(x), targets=y, ids=np.arange(len(y)), task=task, **fields)


def make_clusters(rng, y, feature_count, distance):
    centers = np.random.default_rng(1).normal(
        0, distance / feature_count**0.5, (y.max() + 1, feature_count)
    )
    return (centers[y] + rng.normal(size=(len(y), feature_count))).astype("float32")
