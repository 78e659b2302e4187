"""Estimate from cached embeddings whether more labeled images would help."""

from dataclasses import replace

import numpy as np

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models.heads.model import adapt_head, build_head
from keras_ensemblekit.models.prediction import predict_eagerly
from keras_ensemblekit.scoring.predictions import Predictions
from keras_ensemblekit.scoring.sample_size import SampleSizeCurve, compute_sample_size_curve


def compute_probe_curve(
    out_of_fold: Predictions, examples: Examples, embeddings: LazyArray | None
) -> SampleSizeCurve | None:
    """Refit a linear probe on `embeddings` at several training set sizes.

    Args:
        out_of_fold: The stored predictions of that linear probe, with their folds.
        examples: The samples that it trained on.
        embeddings: A frozen backbone's output for each of `examples`, or `None` if not cached.

    Returns:
        The curve, or `None` without embeddings or with too few samples. Also `None` with extra
        data, which would make the last point incomparable.
    """
    if embeddings is None or len(examples) != len(out_of_fold):
        return None
    embedded = replace(examples, inputs=embeddings, is_decoded=False)
    head = build_head(embeddings.shape[1], examples.task)

    def fit_predict(training_indices: np.ndarray, validation_indices: np.ndarray) -> np.ndarray:
        adapt_head(head, embedded.select_samples(training_indices))
        return predict_eagerly(head, embeddings, validation_indices)

    return compute_sample_size_curve(out_of_fold, examples.group_ids, fit_predict, "a linear probe")
