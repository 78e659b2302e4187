"""`strategy_scope`, which selects a TPU, the GPUs or the CPU on any backend."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import keras

from keras_ensemblekit import backend
from keras_ensemblekit.errors import InputError, check_choice
from keras_ensemblekit.utils.process import enable_gpu_memory_growth

logger = logging.getLogger(__name__)

_PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
_NVIDIA_GPUS_DIRECTORY = Path("/proc/driver/nvidia/gpus")
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
# The values of environment variables with which a user disables the GPUs.
_CPU_ONLY_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": ("", "-1"),
    "JAX_PLATFORMS": ("cpu",),
    "KERAS_TORCH_DEVICE": ("cpu",),
}

_is_in_strategy_scope = ContextVar("is_in_strategy_scope", default=False)


@dataclass(frozen=True)
class Devices:
    """The devices that `strategy_scope` selected.

    Attributes:
        kind: `"cpu"`, `"gpu"` or `"tpu"`.
        num_replicas: The number of devices across which each batch is split. Multiply the batch
            size by it.

    Example:
        >>> with strategy_scope("cpu") as devices:
        ...     print(devices)
        Devices(kind='cpu', num_replicas=1)
    """

    kind: str
    num_replicas: int


@contextmanager
def strategy_scope(device: str = "auto", *, mixed_precision: bool = False) -> Iterator[Devices]:
    """Build and train models on the fastest devices, and restore the previous state on exit.

    Args:
        device: `"auto"`, `"cpu"`, `"gpu"` or `"tpu"`. An unavailable device is an error.
        mixed_precision: Whether to compute in float16 on GPUs, and in bfloat16 on TPUs and CPUs.

    Yields:
        The device type as `kind`, and the device count as `num_replicas`.

    Example:
        >>> with strategy_scope("cpu") as devices:
        ...     model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ...     batch_size = 32 * devices.num_replicas
        >>> devices.kind
        'cpu'
    """
    check_choice("device", device, ["auto", "cpu", "gpu", "tpu"])
    enable_gpu_memory_growth()  # It has no effect once the devices have been listed.
    if device == "auto" and _has_local_tpu():
        device = "tpu"
    with ExitStack() as stack:
        try:
            devices = Devices(*backend.enter_device_scope(stack, device))
        except backend.DeviceUnavailableError as error:
            raise _create_unavailable_error(device, error) from error
        if device == "auto":
            warn_if_gpu_is_undetected()
        stack.callback(_is_in_strategy_scope.reset, _is_in_strategy_scope.set(True))
        backend.patch_loss_scaling()
        if mixed_precision:
            stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
            is_gpu = devices.kind == "gpu"
            keras.config.set_dtype_policy("mixed_float16" if is_gpu else "mixed_bfloat16")
        count, device_type = devices.num_replicas, devices.kind.upper()
        description = f"the {device_type}" if count == 1 else f"{count} {device_type} devices"
        logger.info("Using %s with %s.", description, keras.config.backend())
        yield devices


def warn_if_gpu_is_undetected() -> None:
    """Log the install command if the machine has an NVIDIA GPU that the backend does not detect.

    Inside `strategy_scope` nothing is logged, because the device has already been selected.
    """
    if not _is_in_strategy_scope.get() and (recommendation := _get_cuda_recommendation()):
        logger.warning("Running on the CPU. %s", recommendation)


def _get_cuda_recommendation() -> str | None:
    is_disabled = any(os.environ.get(name) in values for name, values in _CPU_ONLY_SETTINGS.items())
    # WSL and Windows have the driver's utility, but not its directory in /proc.
    has_driver = any(_NVIDIA_GPUS_DIRECTORY.glob("*")) or shutil.which("nvidia-smi")
    if is_disabled or not has_driver or backend.count_gpus():
        return None
    return (
        f"An NVIDIA driver is installed, but {keras.config.backend()} detects no GPU. "
        f"Install its CUDA libraries: {backend.get_cuda_install_command()}"
    )


def _has_local_tpu() -> bool:
    """Check local evidence only: a cluster resolver can hang on a cloud metadata server."""
    if os.environ.get("ISTPUVM") == "1":
        return True
    return find_spec("libtpu") is not None and any(
        vendor_path.read_text().strip() == _GOOGLE_VENDOR_ID
        and vendor_path.with_name("device").read_text().strip() in _TPU_DEVICE_IDS
        for vendor_path in _PCI_DEVICES_DIRECTORY.glob("*/vendor")
    )


def _create_unavailable_error(device: str, reason: Exception) -> InputError:
    recommendation = _get_cuda_recommendation() if device == "gpu" else None
    if device == "tpu" and keras.config.backend() != "jax":
        recommendation = (
            "Kaggle's and Colab's TPUs are set up for JAX: set the environment variable "
            "KERAS_BACKEND to jax before Keras is imported."
        )
    recommendation = recommendation or 'Pass `device="cpu"` to run on the CPU.'
    return InputError(
        f"No {device.upper()} can be used with {keras.config.backend()}: {reason}. {recommendation}"
    )
