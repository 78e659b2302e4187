"""The TensorFlow backend."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any, override

import keras
import tensorflow as tf

from keras_ensemblekit.backend import patches
from keras_ensemblekit.backend.base import SEED_LIMIT, Backend, DeviceUnavailableError, Tensor

_PREFETCHED_BATCH_COUNT = 2


class TensorFlowBackend(Backend):
    @override
    def enter_device_scope(self, stack: ExitStack, device: str) -> tuple[str, int]:
        if device == "tpu":
            try:
                strategy = _get_tpu_strategy()
            except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
                raise DeviceUnavailableError(error) from error
            stack.enter_context(strategy.scope())
            return "tpu", strategy.num_replicas_in_sync
        if device == "auto":
            device = "gpu" if self.count_gpus() else "cpu"
        names = tuple(logical.name for logical in tf.config.list_logical_devices(device.upper()))
        if not names:
            raise DeviceUnavailableError("none was found")
        if len(names) > 1:
            stack.enter_context(_get_mirrored_strategy(names).scope())
        elif device == "cpu":
            stack.enter_context(tf.device(names[0]))
        return device, len(names)

    @override
    def get_accelerator(self) -> str | None:
        device_name = tf.identity(0.0).device.lower()
        return None if "cpu" in device_name else "tpu" if "tpu" in device_name else "gpu"

    @override
    def count_gpus(self) -> int:
        return len(tf.config.list_logical_devices("GPU"))

    @override
    def count_replicas(self) -> int:
        return tf.distribute.get_strategy().num_replicas_in_sync

    @override
    def get_replica(self) -> tuple[Tensor, int]:
        context = tf.distribute.get_replica_context()
        if context is None:
            return 0, 1
        return context.replica_id_in_sync_group, context.num_replicas_in_sync

    @override
    def patch_loss_scaling(self) -> None:
        if self.count_replicas() > 1:
            patches.check_overflow_on_all_replicas()

    @override
    def supports_multi_step_execution(self) -> bool:
        return self.count_replicas() == 1  # Under a strategy: "You must feed a value for ...".

    @override
    def supports_device_batches(self) -> bool:
        return False  # `tf.data` generators run on the CPU.

    @override
    def supports_cpu_bfloat16(self) -> bool:
        return os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"

    @override
    def runs_branches_concurrently(self) -> bool:
        return self.get_accelerator() is None and self.count_replicas() == 1

    @override
    def has_slow_dataset_startup(self) -> bool:
        return True

    @override
    @contextmanager
    def full_precision_scope(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    @override
    def is_concrete(self, tensor: Tensor) -> bool:
        return not tf.is_symbolic_tensor(tensor)

    @override
    def jit_compile(self, function: Callable[..., Tensor], *static: Any) -> Callable[..., Tensor]:
        return _compile_function(function, *static)

    @override
    def create_dataset(self, get_batch: Callable[[int], Any], batch_count: int) -> Any:
        def create_spec(first: Any, last: Any) -> tf.TensorSpec:
            batch_size = len(first) if len(first) == len(last) else None
            return tf.TensorSpec((batch_size, *first.shape[1:]), first.dtype)

        signature = keras.tree.map_structure(create_spec, get_batch(0), get_batch(batch_count - 1))
        dataset = tf.data.Dataset.from_generator(
            lambda: map(get_batch, range(batch_count)), output_signature=signature
        )
        # Each epoch waits for the autotuner's thread to wake, which can double a short one.
        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(batch_count))
        return dataset.prefetch(_PREFETCHED_BATCH_COUNT).with_options(options)

    @override
    def _derive_next_seed(self) -> int:
        return int(tf.random.uniform((), 0, SEED_LIMIT, "int32"))


@lru_cache(maxsize=64)
def _compile_function(function: Callable[..., Tensor], *static: Any) -> Callable[..., Tensor]:
    return tf.function(partial(function, *static), jit_compile=True, autograph=False)


# Cached because a model is bound to its strategy, and initializing a TPU erases its memory.
@cache
def _get_tpu_strategy() -> tf.distribute.Strategy:
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


@cache
def _get_mirrored_strategy(device_names: tuple[str, ...]) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(device_names)
