import json

import keras
import numpy as np
import pytest
from scipy.linalg import polar

import keras_ensemblekit as ek
from keras_ensemblekit.optimizers import ConvolutionMuon, LayerwiseAdamW


def test_muon_steps_along_the_polar_factor_of_the_gradient(rng):
    start, gradient = rng.normal(size=(2, 36, 8)).astype("float32")
    kernel = keras.Variable(start.reshape(3, 3, 4, 8))
    # These coefficients are the classic iteration, which converges to the exact factor.
    exact = {"muon_a": 1.5, "muon_b": -0.5, "muon_c": 0.0, "ns_steps": 15, "weight_decay": None}
    config = ConvolutionMuon(4, learning_rate=0.5, adam_weight_decay=None, **exact).get_config()
    optimizer = ConvolutionMuon.from_config(config)
    optimizer.apply([keras.ops.convert_to_tensor(gradient.reshape(kernel.shape))], [kernel])
    expected = start - 2 * polar(gradient)[0]
    expected /= np.linalg.norm(expected, axis=0)
    np.testing.assert_allclose(kernel.numpy().reshape(36, 8), expected, atol=1e-4)


def test_layerwise_adamw_decays_only_kernels_and_serializes_its_factors():
    kernel, bias = keras.Variable(np.ones((2, 2)), dtype="float32"), keras.Variable([1.0, 1.0])
    optimizer = LayerwiseAdamW([0.0, 0.5], learning_rate=0.1, weight_decay=1.0)
    config = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    gradients = [keras.ops.ones((2, 2)), keras.ops.ones(2)]
    keras.optimizers.deserialize(config).apply(gradients, [kernel, bias])
    np.testing.assert_allclose(kernel.numpy(), 0.9, atol=1e-5)
    np.testing.assert_allclose(bias.numpy(), 0.95, atol=1e-5)
    with pytest.raises(ek.InputError, match="one for each trainable variable"):
        optimizer.build([kernel])
