"""The interface of a backend, with the behavior that most backends share."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_ensemblekit.backend import patches

type Tensor = Any  # A tensor of the active backend.

SEED_LIMIT = 2**31 - 1


class DeviceUnavailableError(Exception):
    """The requested device type cannot be used. The message is the reason."""


class Backend:
    """The operations that differ between Keras backends."""

    def enter_device_scope(self, stack: ExitStack, device: str) -> tuple[str, int]:
        """Place new models on `device`, which may be `"auto"`, until `stack` is closed.

        Returns:
            The device type and the number of replicas.
        """
        if device not in ("auto", "cpu"):
            raise DeviceUnavailableError("the backend supports only the CPU")
        return "cpu", 1

    def get_accelerator(self) -> str | None:
        """Return `"gpu"` or `"tpu"` if new tensors are placed on one, and `None` on a CPU."""
        return None

    def count_gpus(self) -> int:
        """Return the number of GPUs that the backend detects."""
        return 0

    def get_cuda_install_command(self) -> str:
        """Return the shell command that installs the backend's CUDA libraries."""
        return 'pip install "keras-ensemblekit[cuda]"'

    def count_replicas(self) -> int:
        """Return the number of devices across which a batch is split in the current scope."""
        return 1

    def get_replica(self) -> tuple[Tensor, int]:
        """Return the running replica's index and the replica count. A sharded program has one."""
        return 0, 1

    def patch_loss_scaling(self) -> None:
        """Make `mixed_float16` safe on the current replicas, for the rest of the process."""

    def supports_multi_step_execution(self) -> bool:
        """Return whether `steps_per_execution` above 1 runs several steps in one call."""
        return False

    def supports_device_batches(self) -> bool:
        """Return whether `create_dataset` accepts batches that are already on the device."""
        return self.count_replicas() == 1

    def supports_cpu_bfloat16(self) -> bool:
        """Return whether matrix products use the CPU's bfloat16 instructions, if it has them."""
        return False

    def runs_branches_concurrently(self) -> bool:
        """Return whether independent branches of a model run on different CPU cores at once."""
        return False

    def has_slow_dataset_startup(self) -> bool:
        """Return whether each pass of `fit` or `evaluate` must start a `tf.data` iterator."""
        return False

    def prefers_small_batches(self) -> bool:
        """Return whether inference is faster on batches whose activations fit the CPU cache."""
        return False

    def full_precision_scope(self) -> AbstractContextManager[object]:
        """Return a context in which float32 products are not computed in TF32 or bfloat16."""
        return nullcontext()

    def is_concrete(self, tensor: Tensor) -> bool:
        """Return whether the values of `tensor` can be read, which they cannot while tracing."""
        return True

    def is_eager_torch_tensor(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is PyTorch's, and operations on it run one at a time."""
        return False

    def gather_rows(self, table: Tensor, indices: Tensor) -> Tensor:
        """Return `table[indices]`. The indices must be in range."""
        return keras.ops.take(table, indices, axis=0)

    def jit_compile(self, function: Callable[..., Tensor], *static: Any) -> Callable[..., Tensor]:
        """Bind the hashable first arguments of `function`, and compile it if there is XLA."""
        return partial(function, *static)

    def create_dataset(self, get_batch: Callable[[int], Any], batch_count: int) -> Any:
        """Return a dataset of `get_batch(index)`, of the type that Keras reads fastest."""
        return _IndexedDataset(get_batch, batch_count)

    def seed_global_generator(self, seed: int) -> None:
        """Seed the global generator, if layers such as `Dropout` draw from it in training."""

    @contextmanager
    def seed_scope(self, seed: int) -> Iterator[None]:
        """Make the layers that are created in the block depend only on `seed`."""
        for _ in range(2):  # The first call may import TensorFlow, which consumes random numbers.
            keras.utils.set_random_seed(seed)
        with patches.isolate_randint(seed) if "distributed" in sys.modules else nullcontext():
            yield

    @contextmanager
    def preserve_random_state(self) -> Iterator[None]:
        """Restore the global generators after the block, so that seeding in it has no effect.

        Keras's and TensorFlow's state cannot be read, so they are reseeded from the earlier state.
        """
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(self._fork_generator())
            stack.callback(keras.utils.set_random_seed, self._derive_next_seed())
            yield

    def _fork_generator(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _derive_next_seed(self) -> int:
        # Drawing from TensorFlow here would initialize it, and it would allocate GPU memory.
        return hash(random.getstate()[1]) % SEED_LIMIT


class _IndexedDataset(keras.utils.PyDataset):
    def __init__(self, get_batch: Callable[[int], Any], batch_count: int) -> None:
        super().__init__()
        self._get_batch = get_batch
        self._batch_count = batch_count

    def __len__(self) -> int:
        return self._batch_count

    def __getitem__(self, index: int) -> Any:
        return self._get_batch(index)
