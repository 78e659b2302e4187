"""Everything that differs between Keras backends, so that no other module asks for their names.

`base.Backend` documents the functions, and each backend's module overrides what differs there.
`keras_internals` holds the only uses of Keras's private members, and `patches` the only changes to
other libraries.
"""

from importlib import import_module

import keras

from keras_ensemblekit.backend import patches as patches
from keras_ensemblekit.backend.base import Backend
from keras_ensemblekit.backend.base import DeviceUnavailableError as DeviceUnavailableError
from keras_ensemblekit.backend.base import Tensor as Tensor
from keras_ensemblekit.backend.keras_internals import FitCall as FitCall
from keras_ensemblekit.backend.keras_internals import find_fit_call as find_fit_call
from keras_ensemblekit.backend.keras_internals import flatten_layers as flatten_layers
from keras_ensemblekit.backend.keras_internals import get_callback_model as get_callback_model
from keras_ensemblekit.backend.keras_internals import get_inner_optimizers as get_inner_optimizers
from keras_ensemblekit.backend.keras_internals import get_schedule as get_schedule
from keras_ensemblekit.backend.keras_internals import get_source_operation as get_source_operation
from keras_ensemblekit.backend.keras_internals import get_step_count as get_step_count
from keras_ensemblekit.backend.keras_internals import is_called_directly as is_called_directly
from keras_ensemblekit.backend.keras_internals import (
    preserve_training_flag as preserve_training_flag,
)
from keras_ensemblekit.backend.tf_data import is_in_tf_data as is_in_tf_data

_BACKEND_CLASS_NAMES = {
    "tensorflow": "TensorFlowBackend",
    "jax": "JaxBackend",
    "torch": "TorchBackend",
}


def _create_backend(name: str) -> Backend:
    if name not in _BACKEND_CLASS_NAMES:  # Keras's inference-only backends.
        return Backend()
    return getattr(import_module(f"{__name__}.{name}_backend"), _BACKEND_CLASS_NAMES[name])()


_backend = _create_backend(keras.config.backend())

count_gpus = _backend.count_gpus
count_replicas = _backend.count_replicas
create_dataset = _backend.create_dataset
enter_device_scope = _backend.enter_device_scope
full_precision_scope = _backend.full_precision_scope
gather_rows = _backend.gather_rows
get_accelerator = _backend.get_accelerator
get_cuda_install_command = _backend.get_cuda_install_command
get_replica = _backend.get_replica
has_slow_dataset_startup = _backend.has_slow_dataset_startup
is_concrete = _backend.is_concrete
is_eager_torch_tensor = _backend.is_eager_torch_tensor
jit_compile = _backend.jit_compile
patch_loss_scaling = _backend.patch_loss_scaling
prefers_small_batches = _backend.prefers_small_batches
preserve_random_state = _backend.preserve_random_state
runs_branches_concurrently = _backend.runs_branches_concurrently
seed_global_generator = _backend.seed_global_generator
seed_scope = _backend.seed_scope
supports_cpu_bfloat16 = _backend.supports_cpu_bfloat16
supports_device_batches = _backend.supports_device_batches
supports_multi_step_execution = _backend.supports_multi_step_execution
