"""Pooling of a backbone's feature maps into one embedding."""

from keras import KerasTensor, layers, ops

from keras_ensemblekit.models.backbones.spec import Network, Statistic

_VARIANCE_EPSILON = 1e-6  # The gradient of a square root is infinite at zero.


def pool_stages(network: Network, statistics: tuple[Statistic, ...]) -> KerasTensor:
    """Concatenate each stage's summary and spatial statistics, with the deepest stage first.

    Early stages keep the texture and sharpness that the last one has learned to ignore.
    """
    if not network.stages:
        return network.embedding
    vectors = []
    for stage in network.stages:
        if stage.summary is not None:
            vectors.append(stage.summary)
        # tf2onnx infers wrong shapes when it moves a layout transpose through a 2-D maximum.
        _, rows, columns, channels = stage.feature_map.shape
        positions = ops.reshape(stage.feature_map, (-1, rows * columns, channels))
        vectors += [_compute_statistic(positions, statistic) for statistic in statistics]
    return layers.Concatenate()(vectors)


def _compute_statistic(positions: KerasTensor, statistic: Statistic) -> KerasTensor:
    match statistic:
        case "mean":
            return ops.mean(positions, axis=1)
        case "max":
            return ops.max(positions, axis=1)
        case "std":
            deviations = positions - ops.mean(positions, axis=1, keepdims=True)
            return ops.sqrt(ops.mean(ops.square(deviations), axis=1) + _VARIANCE_EPSILON)
