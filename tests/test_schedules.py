"""`WarmupDecay`."""

import keras
import numpy as np
import pytest

from keras_ensemblekit import InputError, WarmupDecay
from keras_ensemblekit.callbacks import LearningRateLogger
from keras_ensemblekit.schedules import resolve_total_steps
from tests.support.images import make_blobs

X, Y = make_blobs(32)


def compute_rates(schedule, steps):
    return keras.ops.convert_to_numpy(schedule(np.array(steps, "int32")))


def create_model(schedule, **optimizer_arguments):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    optimizer = keras.optimizers.Adam(schedule, **optimizer_arguments)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def fit_model(model, **arguments):
    """Train for four steps an epoch, and return the learning rate after each epoch."""
    history = model.fit(X, Y, 8, callbacks=[LearningRateLogger()], verbose=0, **arguments)
    return history.history["learning_rate"]


def test_exponential_decay_matches_a_per_epoch_table():
    schedule = WarmupDecay.from_epochs(
        4e-4, epochs=20, steps_per_epoch=99, warmup_epochs=5, decay="exponential", decay_rate=0.8,
        initial_learning_rate=1e-5, end_learning_rate=1e-5,
    )  # fmt: skip
    epochs = np.array([0, 1, 4, 5, 6, 7, 10, 19])
    expected = [1e-5, 8.8e-5, 3.22e-4, 4e-4, 3.22e-4, 2.596e-4, 1.37795e-4, 2.71524e-5]
    np.testing.assert_allclose(compute_rates(schedule, 99 * epochs), expected, 1e-5)


def test_cosine_decay_matches_keras():
    schedule = WarmupDecay(0.1, 50, warmup_steps=10, initial_learning_rate=0.0)
    reference = keras.optimizers.schedules.CosineDecay(0.0, 40, warmup_target=0.1, warmup_steps=10)
    expected = [float(reference(step)) for step in range(0, 60, 5)]
    np.testing.assert_allclose(compute_rates(schedule, range(0, 60, 5)), expected, atol=1e-7)


@pytest.mark.parametrize("decay", ["cosine", "linear", "exponential"])
def test_rate_rises_holds_and_falls_for_any_phase_lengths(decay, rng):
    random_lengths = rng.integers([12, 0, 0], [20, 6, 6], (4, 3))
    for total, warmup, hold in [(1, 0, 0), (5, 5, 0), (5, 0, 5), *random_lengths]:
        schedule = WarmupDecay(1.0, total, warmup_steps=warmup, hold_steps=hold, decay=decay)
        rates = compute_rates(schedule, range(23))
        assert rates[0] > 0 and np.isfinite(rates).all() and rates.min() >= 0
        assert (np.diff(rates[: warmup + 1]) > 0).all() and (np.diff(rates[warmup:]) <= 0).all()
        np.testing.assert_allclose(rates[warmup : warmup + hold + 1], 1)


def test_resuming_and_gradient_accumulation_keep_the_rates():
    schedule = WarmupDecay.from_epochs(0.1, epochs=6, steps_per_epoch=4, warmup_epochs=2)
    expected = pytest.approx(compute_rates(schedule, range(4, 25, 4)))
    model = create_model(schedule)
    rates = fit_model(model, epochs=3)
    model.save("model.keras")
    rates += fit_model(keras.saving.load_model("model.keras"), initial_epoch=3, epochs=6)
    assert rates == expected
    assert fit_model(create_model(schedule, gradient_accumulation_steps=2), epochs=6) == expected


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_total_steps_default_to_the_length_of_fit(policy):
    keras.config.set_dtype_policy(policy)
    create_model(WarmupDecay(0.1)).save("untrained.keras")
    model = keras.saving.load_model("untrained.keras")
    model.fit(X, Y, 8, epochs=5, verbose=0)
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    assert optimizer.get_config()["learning_rate"]["config"] == WarmupDecay(0.1, 20).get_config()


def test_unknown_length_raises_before_the_first_step():
    model = create_model(schedule := WarmupDecay(0.1))
    weights = model.get_weights()
    with pytest.raises(InputError, match="steps_per_epoch"):
        model.fit(((X, Y) for _ in range(9)), shuffle=False, verbose=0)
    with pytest.raises(InputError, match="outside `Model.fit`"):
        schedule(0)
    assert schedule.total_steps is None
    if keras.config.backend() != "jax":  # There, an error in a step leaves the variables unset.
        np.testing.assert_equal(model.get_weights(), weights)


def test_resolve_total_steps_keeps_an_explicit_length():
    for schedule, expected in ((WarmupDecay(0.1), 50), (WarmupDecay(0.1, 7), 7)):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(schedule))
        resolve_total_steps(optimizer, 50)
        assert schedule.get_config() == WarmupDecay(0.1, expected).get_config()


@pytest.mark.parametrize(
    "arguments",
    [{"warmup_steps": 11}, {"decay": "step"}, {"decay_rate": 0.5}, {"end_learning_rate": 2}],
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match="must be"):
        WarmupDecay(1.0, 10, **arguments)
