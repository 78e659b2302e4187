"""Frozen backbones, and the pass that computes their embeddings."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from scipy.spatial.distance import cdist

from keras_ensemblekit import backend
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.models.backbones.registry import build_backbone, get_backbone_spec
from keras_ensemblekit.models.prediction import predict_samples
from keras_ensemblekit.utils.threads import get_usable_cores

logger = logging.getLogger(__name__)

_MAX_CPU_BATCH_SIZE = 16
_CPU_BATCH_VALUES_PER_CORE = 150_000  # The activations of larger batches exceed the CPU's cache.
_ACCELERATOR_BATCH_SIZE = 64
_MIN_SAMPLES_FOR_TWO_BRANCHES = 400  # With fewer, tracing the backbone twice costs more.

# Smaller layers gain no time from half precision, and include those that read raw pixels.
_MIN_HALF_PRECISION_PARAMETERS = 100_000
_CPU_INFO_PATH = Path("/proc/cpuinfo")
# With fewer samples, verifying half precision costs more time than it saves.
_MIN_SAMPLES_FOR_HALF_PRECISION = 400
_VERIFIED_SAMPLE_COUNT = 64
# The limit on an embedding's rounding error, relative to the distance to its nearest neighbor.
# For DINOv2 in bfloat16, that ratio is under 0.08 on photos, and about 0.4 on a fixed scene.
_MAX_RELATIVE_ERROR = 0.15
_VARIANCE_FLOOR = 0.1  # A fraction of the features' mean variance.
_DISTANCE_CHUNK_SIZE = 1024


def get_default_image_size(name: str) -> int:
    """Return the image size at which the backbone has the best tradeoff of accuracy and time."""
    return get_backbone_spec(name).default_image_size


def build_frozen_backbone(
    name: str,
    image_size: tuple[int, int],
    *,
    pretrained: bool = True,
    average_flips: bool = False,
) -> keras.Model:
    """Build a non-trainable float32 model, from RGB pixels in 0..255 to the input of a head.

    Args:
        name: A name that `load_backbone` accepts.
        image_size: The images' `(height, width)`.
        pretrained: `False` gives random weights.
        average_flips: Whether to average the embeddings of an image and its horizontal flip.

    Example:
        >>> build_frozen_backbone("MobileNet", (32, 32), pretrained=False).output_shape
        (None, 1024)
    """
    with ExitStack() as stack:
        stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy("float32")
        backbone = build_backbone(name, image_size, pretrained=pretrained, pooled=True, frozen=True)
        if average_flips:
            images = keras.Input((*image_size, 3))
            embeddings = [backbone(images), backbone(ops.flip(images, axis=2))]
            backbone = keras.Model(images, layers.Average()(embeddings), name="flipped_backbone")
    backbone.trainable = False
    return backbone


def compute_embeddings(
    backbone: keras.Model, samples: np.ndarray | LazyArray, title: str | None = None
) -> np.ndarray:
    """Return the backbone's float32 outputs for all `samples`. `backbone` is not modified.

    Large layers compute in half precision where that is faster. The result is then verified
    against float32 on a subset, and is recomputed in float32 unless the error is negligible.

    Args:
        backbone: Any model with one input and one output.
        samples: Its inputs.
        title: The title of the progress bar. `None` shows none.
    """
    policy = _choose_fastest_policy()
    is_worthwhile = len(samples) >= _MIN_SAMPLES_FOR_HALF_PRECISION and any(
        _find_large_layers(backbone)
    )
    if policy.compute_dtype != "float32" and is_worthwhile:
        with _apply_policy_to_large_layers(backbone, policy):
            embeddings = _run_backbone(backbone, samples, title)
        indices = np.linspace(0, len(samples) - 1, _VERIFIED_SAMPLE_COUNT).astype(int)
        if _is_rounding_negligible(embeddings, indices, _run_backbone(backbone, samples[indices])):
            return embeddings
        del embeddings  # Frees the memory for the second pass.
        logger.info(
            "Some samples are too similar for %s. Computing the embeddings again in float32.",
            policy.compute_dtype,
        )
    return _run_backbone(backbone, samples, title)


def _run_backbone(
    backbone: keras.Model, samples: np.ndarray | LazyArray, title: str | None = None
) -> np.ndarray:
    # A model caches its traced function, including the precision. So a new wrapper is traced.
    inputs = keras.Input(samples[np.arange(1)].shape[1:])
    batch_size = _choose_batch_size(math.prod(inputs.shape[1:])) * backend.count_replicas()
    if backend.runs_branches_concurrently() and len(samples) >= _MIN_SAMPLES_FOR_TWO_BRANCHES:
        # One batch leaves cores idle between its matrix products, which a second one fills.
        outputs = ops.concatenate([backbone(half) for half in ops.split(inputs, 2)])
        batch_size *= 2
    else:
        outputs = backbone(inputs)
    model = keras.Model(inputs, outputs)
    return predict_samples(model, samples, batch_size=batch_size, title=title)


def _choose_batch_size(values_per_sample: int) -> int:
    if backend.get_accelerator() is not None:
        return _ACCELERATOR_BATCH_SIZE
    if not (backend.prefers_small_batches() or backend.runs_branches_concurrently()):
        return _MAX_CPU_BATCH_SIZE  # Without a compiled graph, each layer call has a fixed cost.
    value_count = _CPU_BATCH_VALUES_PER_CORE * len(get_usable_cores())
    return min(math.ceil(value_count / values_per_sample), _MAX_CPU_BATCH_SIZE)


def _is_rounding_negligible(
    embeddings: np.ndarray, indices: np.ndarray, float32_embeddings: np.ndarray
) -> bool:
    """Return whether the errors at `indices` are small relative to nearest-neighbor distances.

    A head amplifies the differences between samples, however small they are. So an error that is
    small relative to the embedding can still change predictions, if images are nearly identical.
    """
    embeddings = embeddings.reshape(len(embeddings), -1)
    expected = float32_embeddings.reshape(len(indices), -1)
    # Heads standardize each feature. The floor keeps a nearly constant one from dominating.
    variances = expected.var(axis=0, dtype="float64")
    variances += _VARIANCE_FLOOR * variances.mean()
    if not (variances.all() and np.isfinite(embeddings.sum())):  # float16 can overflow.
        return False
    errors = np.sqrt(np.sum((embeddings[indices] - expected) ** 2 / variances, axis=1))
    chunks = np.array_split(embeddings, math.ceil(len(embeddings) / _DISTANCE_CHUNK_SIZE))
    distances = np.hstack([cdist(expected, chunk, "seuclidean", V=variances) for chunk in chunks])
    distances[np.arange(len(indices)), indices] = np.inf
    return bool(np.all(errors <= _MAX_RELATIVE_ERROR * distances.min(axis=1)))


def _choose_fastest_policy() -> keras.DTypePolicy:
    if backend.get_accelerator() is None and _has_cpu_bfloat16():
        return keras.DTypePolicy("mixed_bfloat16")
    return keras.config.dtype_policy()


def _has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions, and the backend uses them."""
    return (
        backend.supports_cpu_bfloat16()
        and _CPU_INFO_PATH.exists()
        and "avx512_bf16" in _CPU_INFO_PATH.read_text()
    )


@contextmanager
def _apply_policy_to_large_layers(model: keras.Model, policy: keras.DTypePolicy) -> Iterator[None]:
    """Set the policy in the block. Residual sums and normalization layers stay in float32."""
    with ExitStack() as stack:
        for layer in _find_large_layers(model):
            stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = policy
        yield


def _find_large_layers(model: keras.Model) -> Iterator[keras.Layer]:
    # Keras casts between precisions in a graph of layers. A subclass's `call` may not.
    if not isinstance(model, keras.Sequential | keras.Function):
        return
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _find_large_layers(layer)
        elif (
            type(layer) in (layers.Dense, layers.Conv2D)
            and layer.dtype_policy.name == "float32"
            and layer.count_params() >= _MIN_HALF_PRECISION_PARAMETERS
        ):
            yield layer
