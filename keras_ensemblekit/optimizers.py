"""The optimizers of the built-in models."""

from typing import Any

import keras
from keras import ops

from keras_ensemblekit.backend import Tensor
from keras_ensemblekit.errors import check_argument

_KERNEL_RANK = 4


@keras.saving.register_keras_serializable("keras_ensemblekit")
class ConvolutionMuon(keras.optimizers.Muon):
    """Extends `keras.optimizers.Muon`, which handles only matrices, to 2-D convolution kernels.

    A kernel's step is its momentum, reshaped to a matrix with a column for each filter and
    approximately orthogonalized. Each filter is then scaled to unit norm, so that the learning
    rate alone determines the angle of a step.

    Args:
        kernel_lr_ratio: The kernels' learning rate, as a multiple of `learning_rate`.
        **kwargs: As for `keras.optimizers.Muon`.
    """

    def __init__(self, kernel_lr_ratio: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel_lr_ratio = kernel_lr_ratio

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if len(variable.shape) != _KERNEL_RANK:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self.momentums[self._get_variable_index(variable)]
        self.assign(momentum, gradient + self.momentum * momentum)
        direction = gradient + self.momentum * momentum if self.nesterov else momentum

        matrix_shape = (-1, variable.shape[-1])
        direction = ops.reshape(direction, matrix_shape)
        # Regression gradients scale with the targets, which can have any magnitude.
        direction = ops.divide_no_nan(direction, ops.max(ops.abs(direction)))
        step = self.zeropower_via_newtonschulz5(direction, self.ns_steps)
        filters = ops.reshape(variable, matrix_shape) - learning_rate * self.kernel_lr_ratio * step
        self.assign(variable, ops.reshape(ops.normalize(filters, axis=0), variable.shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kernel_lr_ratio": self.kernel_lr_ratio}


@keras.saving.register_keras_serializable("keras_ensemblekit")
class LayerwiseAdamW(keras.optimizers.AdamW):
    """AdamW with a learning rate for each variable. Weight decay applies only to kernels.

    Args:
        rate_factors: The learning rate multiplier of each trainable variable, in order.
            `None` uses the same learning rate for all.
        **kwargs: As for `keras.optimizers.AdamW`.
    """

    def __init__(self, rate_factors: list[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate_factors = rate_factors

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            self.exclude_from_weight_decay(
                [variable for variable in variables if not is_kernel(variable)]
            )
            if self.rate_factors is not None:
                check_argument(
                    len(variables) == len(self.rate_factors),
                    "rate_factors",
                    "one for each trainable variable. After freezing layers, compile again",
                    f"{len(self.rate_factors)} for {len(variables)}",
                )
        super().build(variables)

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if self.rate_factors is not None:
            learning_rate = learning_rate * self.rate_factors[self._get_variable_index(variable)]
        super().update_step(gradient, variable, learning_rate)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate_factors": self.rate_factors}


def is_kernel(variable: keras.Variable) -> bool:
    """Return whether `variable` is a weight matrix or filter bank, and not a bias or a scale."""
    return len(variable.shape) > 1 and variable.name != "bias"
