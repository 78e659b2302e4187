"""All changes that this package makes to other libraries, each where no public API suffices."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import keras


@contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an existing attribute of `owner` to `value` for the duration of the block."""
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def isolate_randint(seed: int) -> AbstractContextManager[None]:
    """Give `random.randint`, from which Keras seeds layers, a private generator in the block.

    Dask's threads draw from the global generator at any time. The sequence is unchanged.
    """
    return replace_attribute(random, "randint", random.Random(seed).randint)


@contextmanager
def replace_export_ops(
    *,
    resize: Callable[..., Any],
    gelu: Callable[..., Any],
    layer_normalization_call: Callable[..., Any],
) -> Iterator[None]:
    """Replace the operations that exporters reject or cannot fuse, while a model is traced.

    User-defined layers call them too, so replacing the model's layers would not be enough.
    """
    import tensorflow as tf

    with (
        replace_attribute(tf.image, "resize", resize),
        replace_attribute(tf.nn, "gelu", gelu),
        replace_attribute(keras.layers.LayerNormalization, "call", layer_normalization_call),
    ):
        yield


@cache
def check_overflow_on_all_replicas() -> None:
    """Make `LossScaleOptimizer` skip a step if the gradients of any TensorFlow replica overflow.

    Keras checks only the first replica, and then sums the gradients of all. `compile` creates the
    optimizer, so its class is patched.
    """
    import tensorflow as tf

    check_local_gradients = keras.optimizers.LossScaleOptimizer.check_finite

    def check_finite(optimizer: keras.Optimizer, gradients: list[Any]) -> Any:
        are_finite = check_local_gradients(optimizer, gradients)
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return are_finite
        return context.all_reduce("SUM", 1 - tf.cast(are_finite, "float32")) == 0

    keras.optimizers.LossScaleOptimizer.check_finite = check_finite
