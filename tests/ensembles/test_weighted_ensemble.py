"""`WeightedEnsemble`: fitting its weights, using it as a layer, and saving it."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from tests.support.images import make_blobs, make_images
from tests.support.models import make_constant_model, make_image_model, to_numpy
from tests.support.processes import run_python


def make_linear_model(feature_indices, *first_layers):
    """Return a classifier that uses only some of the features that separate the classes."""
    dense = layers.Dense(3, "softmax", use_bias=False)
    model = keras.Sequential([keras.Input((4,)), *first_layers, dense])
    dense.kernel.assign(2 * np.eye(4, 3) * np.isin(np.arange(4), feature_indices)[:, None])
    return model


def test_fit_agrees_with_the_solver_and_trains_nothing_else():
    x, y = make_blobs(300)
    members = [
        make_linear_model([0, 1], layers.BatchNormalization(), layers.Dropout(0.5)),
        make_linear_model([2]),
        make_linear_model([3]),
    ]
    ensemble = ek.WeightedEnsemble(members)
    initial_weights = ensemble.members.get_weights()
    expected = ek.optimize_weights(y, [to_numpy(member(x)) for member in members])
    np.testing.assert_allclose(ensemble.optimize_weights(x, y), expected, atol=1e-4)
    ensemble.member_weights = [1, 1, 1]
    ensemble.fit(x, y, verbose=0)
    np.testing.assert_allclose(ensemble.member_weights, expected, atol=0.01)
    ensemble.member_weights = [1, 1, 1]
    ensemble.compile(keras.optimizers.Adam(0.2), "sparse_categorical_crossentropy")
    ensemble.fit(x, y, epochs=40, batch_size=300, verbose=0)
    np.testing.assert_allclose(ensemble.member_weights, expected, atol=0.05)
    np.testing.assert_equal(ensemble.members.get_weights(), initial_weights)


def test_fit_follows_epochs_and_batch_size():
    steps = []
    record_step = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: steps.append(step)
    )
    ensemble = ek.WeightedEnsemble([make_linear_model([0]), make_linear_model([1])])
    history = ensemble.fit(
        *make_blobs(32), epochs=1, batch_size=8, callbacks=[record_step], verbose=0
    )
    assert (history.epoch, steps) == ([0], [0, 1, 2, 3])


def test_run_is_one_member_as_in_a_built_file(run):
    members, x = [make_image_model(), run], make_images(3, 8)[0].astype("float32")
    ensemble = ek.WeightedEnsemble(members)
    np.testing.assert_allclose(ensemble.member_weights, [0.5, 0.5])
    built = ek.build_ensemble(members)
    np.testing.assert_allclose(to_numpy(ensemble(x)), to_numpy(built(x)), atol=1e-6)


def test_members_never_train_but_a_head_after_them_does():
    x, y = make_blobs(32)
    ensemble = ek.WeightedEnsemble([make_linear_model([0], layers.Dropout(0.9))] * 2)
    batch_norm = layers.BatchNormalization()
    np.testing.assert_array_equal(to_numpy(ensemble(x, training=True)), to_numpy(ensemble(x)))
    model = keras.Sequential([keras.Input((4,)), ensemble, batch_norm, layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, verbose=0)
    assert batch_norm.moving_mean.numpy().min() > 0


@pytest.mark.parametrize("imports", ["keras, keras_ensemblekit", "keras_ensemblekit, keras"])
@pytest.mark.slow
def test_loads_in_either_import_order(imports):
    x = make_blobs(4)[0]
    ensemble = ek.WeightedEnsemble(
        [make_linear_model([0]), make_linear_model([1])], [3, 1], class_names=list("abc")
    )
    ensemble.save("e.keras")
    np.savez("case", x=x, y=to_numpy(ensemble(x)))
    run_python(f"""
import {imports}, numpy as np
model, case = keras.saving.load_model("e.keras"), np.load("case.npz")
np.testing.assert_allclose(model.predict(case["x"]), case["y"], atol=1e-6)
np.testing.assert_allclose(model.member_weights, [0.75, 0.25], atol=1e-6)
assert model.class_names == ["a", "b", "c"]
""")


def test_regression_with_named_inputs(rng):
    def make_member(name):
        inputs = {key: keras.Input((1,), name=key) for key in "ab"}
        concatenated = layers.Concatenate()([inputs["a"], inputs["b"]])
        kernel = keras.initializers.Constant([[name == "a"], [name == "b"]])
        model = keras.Model(inputs, layers.Dense(1, kernel_initializer=kernel)(concatenated))
        model.compile("sgd", "mse")
        return model

    x = {key: rng.normal(size=(50, 1)).astype("float32") for key in "ab"}
    ensemble = ek.WeightedEnsemble([make_member("a"), make_member("b")])
    actual = ensemble.optimize_weights(x, 0.3 * x["a"] + 0.7 * x["b"])
    np.testing.assert_allclose(actual, [0.3, 0.7], atol=1e-4)


def test_maximum_rule_and_invalid_weights():
    models = [make_constant_model(np.log(values), "softmax") for values in ([0.8, 0.2], [0.3, 0.7])]
    actual = ek.WeightedEnsemble(models, rule="max")(np.zeros((1, 4), "float32"))
    np.testing.assert_allclose(to_numpy(actual)[0], [8 / 15, 7 / 15], 1e-5)
    for weights in ([1], [1, -1], [0, 0], [1, np.nan]):
        with pytest.raises(ValueError, match="member_weights"):
            ek.WeightedEnsemble(models, weights)
