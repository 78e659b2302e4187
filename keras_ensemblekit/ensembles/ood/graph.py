"""Compute `OodDetector.compute_scores` with built-in layers, so that it is saved and exported."""

from keras import layers, ops

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.ensembles.ood.detector import OodDetector


def build_ood_score(embedding: Tensor, detector: OodDetector) -> Tensor:
    """Build the score of each row of `embedding`, with shape `(batch,)`."""
    x = layers.Rescaling(
        1 / detector.scale, offset=(-detector.mean / detector.scale).tolist(), dtype="float32"
    )(embedding)
    project = layers.Dense(
        detector.projection.shape[1],
        use_bias=False,
        kernel_initializer="zeros",
        trainable=False,
        dtype="float32",
    )
    projected = project(x)
    project.set_weights([detector.projection])
    return ops.sum(ops.square(x), axis=-1) - ops.sum(ops.square(projected), axis=-1)
