"""The PyTorch backend."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import override

import keras
import torch

from keras_ensemblekit.backend import patches
from keras_ensemblekit.backend.base import Backend, DeviceUnavailableError, Tensor


class TorchBackend(Backend):
    @override
    def enter_device_scope(self, stack: ExitStack, device: str) -> tuple[str, int]:
        if device == "tpu":
            raise DeviceUnavailableError("Keras does not support TPUs on this backend")
        configured_name = os.environ.get("KERAS_TORCH_DEVICE")
        if device == "auto":
            name = configured_name or _find_gpu_name() or "cpu"
        elif configured_name and _get_device_type(configured_name) == device:
            name = configured_name  # It may select one of several GPUs.
        elif device == "cpu":
            name = "cpu"
        elif gpu_name := _find_gpu_name():
            name = gpu_name
        else:
            raise DeviceUnavailableError("none was found")
        stack.enter_context(keras.device(name))
        return _get_device_type(name), 1

    @override
    def get_accelerator(self) -> str | None:
        return None if keras.ops.zeros(()).is_cpu else "gpu"

    @override
    def count_gpus(self) -> int:
        return torch.cuda.device_count()

    @override
    def get_cuda_install_command(self) -> str:
        return "pip install --force-reinstall torch"  # PyPI's Linux wheel includes CUDA.

    @override
    def supports_cpu_bfloat16(self) -> bool:
        return True

    @override
    @contextmanager
    def full_precision_scope(self) -> Iterator[None]:
        with (
            patches.replace_attribute(torch.backends.cuda.matmul, "fp32_precision", "ieee"),
            patches.replace_attribute(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        ):
            yield

    @override
    def is_concrete(self, tensor: Tensor) -> bool:
        return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or tensor.is_meta)

    @override
    def is_eager_torch_tensor(self, tensor: Tensor) -> bool:
        return self.is_concrete(tensor)

    @override
    def seed_global_generator(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)

    @override
    def _fork_generator(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng()


def _find_gpu_name() -> str | None:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None


def _get_device_type(name: str) -> str:
    return "cpu" if name.startswith("cpu") else "gpu"
