"""`strategy_scope`, on virtual CPU devices, and with fakes for GPUs and TPUs."""

import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import keras
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit import backend, distribution
from tests.support.processes import run_python

requires_no_gpu = pytest.mark.skipif(backend.count_gpus() > 0, reason="the machine has a GPU")


@pytest.fixture
def nvidia_driver(monkeypatch):
    Path("gpus/0000:01:00.0").mkdir(parents=True)
    monkeypatch.setattr(distribution, "_NVIDIA_GPUS_DIRECTORY", Path("gpus"))
    for name in distribution._CPU_ONLY_SETTINGS:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.slow
def test_every_component_on_two_devices():
    flags = "--xla_force_host_platform_device_count=2"
    result = run_python(
        "from tests.support.two_devices import run_checks; run_checks()", XLA_FLAGS=flags
    )
    assert "Using 2 CPU devices" in result.stderr


def test_scope_restores_the_dtype_policy(capsys):
    for _ in range(2):
        with ek.strategy_scope("cpu", mixed_precision=True) as devices:
            assert (devices.kind, devices.num_replicas) == ("cpu", 1)
            assert keras.layers.Dense(1).compute_dtype == "bfloat16"
        assert keras.layers.Dense(1).compute_dtype == "float32"
    assert "Using the CPU" in capsys.readouterr().err


@requires_no_gpu
def test_missing_gpu_is_an_error():
    with pytest.raises(ek.InputError, match="No GPU"), ek.strategy_scope("gpu"):
        pass


@requires_no_gpu
@pytest.mark.usefixtures("nvidia_driver")
def test_undetected_gpu_gives_the_install_command(capsys):
    command = backend.get_cuda_install_command()
    assert "keras-ensemblekit[cuda]" in command or keras.config.backend() != "tensorflow"
    with ek.strategy_scope():
        distribution.warn_if_gpu_is_undetected()
    assert capsys.readouterr().err.count(command) == 1
    distribution.warn_if_gpu_is_undetected()
    assert command in capsys.readouterr().err
    with pytest.raises(ek.InputError, match="pip install"), ek.strategy_scope("gpu"):
        pass


@pytest.mark.usefixtures("nvidia_driver")
def test_no_install_command_if_the_gpu_is_detected_or_disabled(monkeypatch, capsys):
    with ek.strategy_scope("cpu"):
        distribution.warn_if_gpu_is_undetected()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    distribution.warn_if_gpu_is_undetected()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(backend, "count_gpus", lambda: 1)
    distribution.warn_if_gpu_is_undetected()
    assert "pip install" not in capsys.readouterr().err


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("variable", "device", "expected"),
    [
        ("", "auto", "cuda"),
        ("cpu", "auto", "cpu"),
        ("cpu", "gpu", "cuda"),
        ("cuda:1", "auto", "cuda:1"),
        ("cuda:1", "gpu", "cuda:1"),
        ("cuda:1", "cpu", "cpu"),
    ],
)
def test_keras_torch_device_is_honored(monkeypatch, variable, device, expected):
    selected_names = []
    monkeypatch.setenv("KERAS_TORCH_DEVICE", variable)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(keras, "device", lambda name: nullcontext(selected_names.append(name)))
    with ek.strategy_scope(device) as devices:
        assert selected_names == [expected]
        assert devices.kind == ("cpu" if expected == "cpu" else "gpu")


@pytest.mark.parametrize(
    ("has_libtpu", "vendor_id", "device_id", "is_tpu_vm", "expected"),
    [
        (True, "0x1ae0", "0x0063", "", True),
        (False, "0x1ae0", "0x0063", "", False),
        (True, "0x1ae0", "0x0042", "", False),  # Google's network card.
        (True, "0x10de", "0x0063", "", False),
        (False, "0x10de", "0x0063", "1", True),
    ],
)
def test_tpu_detection(monkeypatch, has_libtpu, vendor_id, device_id, is_tpu_vm, expected):
    Path("0000:00:04.0").mkdir()
    Path("0000:00:04.0/vendor").write_text(vendor_id + "\n")
    Path("0000:00:04.0/device").write_text(device_id + "\n")
    monkeypatch.setattr(distribution, "_PCI_DEVICES_DIRECTORY", Path())
    monkeypatch.setattr(distribution, "find_spec", lambda name: has_libtpu or None)
    monkeypatch.setenv("ISTPUVM", is_tpu_vm)
    assert distribution._has_local_tpu() == expected


@pytest.mark.backend("tensorflow")
def test_tensorflow_initializes_a_local_tpu_once(monkeypatch):
    import tensorflow as tf

    from keras_ensemblekit.backend import tensorflow_backend

    resolvers, strategy = [], SimpleNamespace(scope=nullcontext, num_replicas_in_sync=8)
    monkeypatch.setenv("ISTPUVM", "1")
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: tpu)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", resolvers.append)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", lambda resolver: strategy)
    for _ in range(2):
        with ek.strategy_scope() as devices:
            assert (devices.kind, devices.num_replicas) == ("tpu", 8)
    tensorflow_backend._get_tpu_strategy.cache_clear()
    assert resolvers == ["local"]


def test_failing_tpu_is_an_error(monkeypatch):
    def raise_busy(*args, **kwargs):
        raise RuntimeError("the TPU is busy")

    monkeypatch.setenv("ISTPUVM", "1")
    if keras.config.backend() == "jax":
        monkeypatch.setattr("jax.local_devices", raise_busy)
    elif keras.config.backend() == "tensorflow":
        module_name = "keras_ensemblekit.backend.tensorflow_backend"
        monkeypatch.setattr(f"{module_name}._get_tpu_strategy", raise_busy)
    recommendation = "cpu" if keras.config.backend() == "jax" else "KERAS_BACKEND to jax"
    with pytest.raises(ek.InputError, match=f"No TPU.*{recommendation}"), ek.strategy_scope():
        pass


def test_memory_growth_is_enabled_before_devices_are_listed(monkeypatch):
    def enter_device_scope(stack, device):
        assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        return "gpu", 1

    for name in ("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(backend, "enter_device_scope", enter_device_scope)
    with ek.strategy_scope("gpu") as devices:
        assert devices.kind == "gpu"
