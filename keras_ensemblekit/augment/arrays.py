"""Types and functions for formulas that run on both NumPy and `keras.ops`."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

type Array = Any  # A NumPy array on the host, or a backend tensor in a graph.
type ArrayNamespace = ModuleType  # `numpy` or `keras.ops`, passed as `xp`.
type RandomStream = Iterator[Array]  # Each item has one uniform value in [0, 1) for each image.
type Size = tuple[Array, Array]  # (height, width)

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # Of red, green and blue (ITU-R BT.601).


def sample_uniform(limits: tuple[Array, Array], stream: RandomStream) -> Array:
    """Return a value for each image, uniformly distributed between `limits`."""
    low, high = limits
    return low + (high - low) * next(stream)


def sample_log_uniform(limits: tuple[Array, Array], stream: RandomStream) -> Array:
    """Return a value for each image, whose logarithm is uniformly distributed."""
    low, high = limits
    return low * (high / low) ** next(stream)


def clip(xp: ArrayNamespace, values: Array, low: Array, high: Array) -> Array:
    """Clip `values` to limits of any shape, which `keras.ops.clip` does not accept."""
    return xp.minimum(xp.maximum(values, low), high)
