"""Fit a run's out-of-distribution detector, with a threshold that is set out of fold."""

from collections.abc import Callable

import numpy as np

from keras_ensemblekit.data.image_set import ImageSet
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.ensembles.graph import build_member_graph
from keras_ensemblekit.ensembles.loading import MemberLoader
from keras_ensemblekit.ensembles.network import Network
from keras_ensemblekit.ensembles.ood.detector import OodDetector
from keras_ensemblekit.models.prediction import predict_samples
from keras_ensemblekit.runs.run import StoredModel

_MAX_CACHED_SAMPLE_COUNT = 3000
_MAX_COMPUTED_SAMPLE_COUNT = 750  # For each of the training and the validation samples.
_MIN_VALIDATION_COUNT = 20  # With fewer, even the highest score flags over 5% of new images.
_MAX_SPLIT_COUNT = 5  # A run may have as many folds as groups.
_MAX_WIDTH = 16_384  # A wider input of a dense layer is a flattened feature map.


def fit_run_detector(
    loader: MemberLoader,
    images: ImageSet,
    get_embeddings: Callable[[StoredModel], LazyArray | None],
) -> OodDetector | None:
    """Fit a detector to the embeddings of one of a run's models.

    A frozen backbone is preferred: it was not trained on these classes, so it keeps the features
    in which other images differ. Otherwise it is fold 0 of the model with the highest weight.

    Args:
        loader: The loader of a finished run on image files.
        images: The run's images, in the order of its `folds`.
        get_embeddings: Returns a frozen backbone's cached embeddings of `images`, or `None`.

    Returns:
        The detector, or `None` if no model has an embedding, or there are too few images.
    """
    run = loader.run
    assert run is not None
    weighted = [pair for pair in zip(run.models, run.model_weights) if pair[1]]
    weighted.sort(key=lambda pair: (pair[0].backbone_path is None, -pair[1]))
    for stored_model, _ in weighted:
        name = stored_model.record.name
        embeddings = None if stored_model.backbone_path is None else get_embeddings(stored_model)
        if embeddings is not None and len(embeddings.shape) == 2:
            detector = _fit_to_all_folds(name, embeddings, run.folds)
        else:
            detector = _fit_to_first_fold(
                name, loader.load_fold(stored_model, 0), images, run.folds
            )
        if detector is not None:
            return detector
    return None


def _fit_to_all_folds(name: str, cached: LazyArray, folds: np.ndarray) -> OodDetector | None:
    """All folds share these embeddings, so every sample gets an out-of-fold score."""
    indices = _sample_indices(np.arange(len(folds)), _MAX_CACHED_SAMPLE_COUNT)
    embeddings, folds = cached[indices].astype("float32"), folds[indices]
    if len(indices) < _MIN_VALIDATION_COUNT or not np.ptp(folds):
        return None
    detector = OodDetector.fit(name, embeddings)
    scores = np.empty(len(folds))
    splits = np.unique(folds, return_inverse=True)[1] % _MAX_SPLIT_COUNT
    for split in np.unique(splits):
        partial = OodDetector.fit(name, embeddings[splits != split])
        unit_ratio = (partial.scale / detector.scale) ** 2
        scores[splits == split] = partial.compute_scores(embeddings[splits == split]) * unit_ratio
    return detector.calibrate(scores)


def _fit_to_first_fold(
    name: str, network: Network, images: ImageSet, folds: np.ndarray
) -> OodDetector | None:
    """A trained network has its own embedding space, in which only its own fold is held out."""
    training = _sample_indices(np.flatnonzero(folds != 0), _MAX_COMPUTED_SAMPLE_COUNT)
    validation = _sample_indices(np.flatnonzero(folds == 0), _MAX_COMPUTED_SAMPLE_COUNT)
    if len(validation) < _MIN_VALIDATION_COUNT:
        return None
    graph = build_member_graph(
        [[network]], network.task, rgb_input=True, embedding_networks=[network]
    )
    if graph.embedding is None or graph.embedding.shape[-1] > _MAX_WIDTH:
        return None
    [image_input] = graph.inputs.image_inputs
    embeddings = predict_samples(
        graph.build_core_model(graph.embedding),
        images.pixels(*image_input),
        np.concatenate([training, validation]),
    )
    detector = OodDetector.fit(name, embeddings[: len(training)])
    return detector.calibrate(detector.compute_scores(embeddings[len(training) :]))


def _sample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(indices)[:max_count])
