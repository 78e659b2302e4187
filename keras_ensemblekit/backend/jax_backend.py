"""The JAX backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache, partial
from typing import Any, override

import jax
import keras

from keras_ensemblekit.backend.base import Backend, DeviceUnavailableError, Tensor


class JaxBackend(Backend):
    @override
    def enter_device_scope(self, stack: ExitStack, device: str) -> tuple[str, int]:
        try:
            devices = jax.local_devices(backend=None if device == "auto" else device)
        except RuntimeError as error:
            raise DeviceUnavailableError(error) from error
        stack.enter_context(jax.default_device(devices[0]))
        stack.callback(keras.distribution.set_distribution, keras.distribution.distribution())
        parallel = keras.distribution.DataParallel(devices=devices) if len(devices) > 1 else None
        keras.distribution.set_distribution(parallel)
        return devices[0].platform, len(devices)

    @override
    def get_accelerator(self) -> str | None:
        platform = next(iter(keras.ops.zeros(()).devices())).platform
        return None if platform == "cpu" else "tpu" if platform == "tpu" else "gpu"

    @override
    def count_gpus(self) -> int:
        return sum(device.platform == "gpu" for device in jax.local_devices())

    @override
    def get_cuda_install_command(self) -> str:
        return 'pip install "jax[cuda13]"'

    @override
    def count_replicas(self) -> int:
        distribution = keras.distribution.distribution()
        return 1 if distribution is None else distribution.device_mesh.devices.size

    @override
    def supports_multi_step_execution(self) -> bool:
        return True

    @override
    def prefers_small_batches(self) -> bool:
        return self.get_accelerator() is None

    @override
    def full_precision_scope(self) -> AbstractContextManager[object]:
        return jax.default_matmul_precision("highest")

    @override
    def is_concrete(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, jax.core.Tracer)

    @override
    def gather_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        # The default mode's bounds check makes a warp three times as slow.
        return table.take(indices, axis=0, mode="clip")

    @override
    def jit_compile(self, function: Callable[..., Tensor], *static: Any) -> Callable[..., Tensor]:
        return _compile_function(function, *static)


@lru_cache(maxsize=64)
def _compile_function(function: Callable[..., Tensor], *static: Any) -> Callable[..., Tensor]:
    return jax.jit(partial(function, *static))
