import keras
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_ensemblekit as ek
from keras_ensemblekit.models.heads import problem
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression
from tests.support.embeddings import make_clusters, make_examples


def fit_head(x, y, task):
    classifier = ek.Classifier()
    model = classifier(len(task.class_names), x.shape[1:], 1, task)
    classifier.adapt(model, make_examples(x, y, task))
    assert not model.trainable_weights
    return lambda x: model.predict_on_batch(x.astype("float32"))


def test_multilabel_probabilities_are_independent(rng):
    x = rng.normal(size=(1600, 12))
    true_probabilities = expit(x[:, :3] * [3, 1, 0] + [0, -3, 1])
    y = (rng.random(true_probabilities.shape) < true_probabilities).astype("float32")
    probabilities = fit_head(x[:800], y[:800], Multilabel.from_class_count(3))(x[800:])
    assert np.abs(probabilities - true_probabilities[800:]).mean() < 0.03
    assert (
        roc_auc_score(y[800:], probabilities)
        > roc_auc_score(y[800:], true_probabilities[800:]) - 0.03
    )


@pytest.mark.parametrize(
    "task",
    [Regression.from_class_count(3), Ordinal.from_class_count(5)],
    ids=["regression", "ordinal"],
)
def test_numeric_targets_score_matches_scikit_learn_ridge(task, rng):
    x = rng.normal(size=(600, 40)) * rng.uniform(0.1, 50, 40) + 20
    signal = StandardScaler().fit_transform(x) @ rng.normal(0, 0.2, (40, 3))
    signal += rng.normal(0, 0.5, signal.shape)
    y = signal * [1e4, 1e-3, 0] + [5e4, 0, 7]
    if isinstance(task, Ordinal):
        y = (signal[:, 0] + 2).round().clip(0, 4).astype(int)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 4, 11)))
    actual, expected = (
        root_mean_squared_error(y[200:], predict(x[200:]), multioutput="raw_values")
        for predict in (fit_head(x[:200], y[:200], task), ridge.fit(x[:200], y[:200]).predict)
    )
    assert (actual <= 1.02 * expected + 1e-9).all()


def test_large_features_give_the_float32_result_under_float16(rng):
    y = np.arange(60) % 3
    x = make_clusters(rng, y, 16, 3) * 1e5
    expected = fit_head(x, y, Multiclass.from_class_count(3))(x)
    keras.config.set_dtype_policy("mixed_float16")
    np.testing.assert_allclose(
        fit_head(x, y, Multiclass.from_class_count(3))(x), expected, atol=1e-6
    )
    assert (expected.argmax(axis=1) == y).mean() > 0.9


@pytest.mark.parametrize("max_leave_one_out_samples", [6000, 0], ids=["leave_one_out", "holdout"])
def test_head_on_wide_embeddings_learns_xor(max_leave_one_out_samples, rng, monkeypatch):
    monkeypatch.setattr(problem, "MAX_LEAVE_ONE_OUT_SAMPLES", max_leave_one_out_samples)
    factors = rng.normal(size=(700, 6))
    x = factors @ rng.normal(size=(6, 1024)) + rng.normal(5, 0.3, (700, 1024))
    y = (factors[:, 0] * factors[:, 1] > 0).astype(int)
    probabilities = fit_head(x[:400], y[:400], Multiclass.from_class_count(2))(x[400:])
    assert (probabilities.argmax(axis=1) == y[400:]).mean() > 0.85
    assert log_loss(y[400:], probabilities) < 0.35


@pytest.mark.parametrize("sample_count", [60, 300])
def test_head_on_wide_embeddings_is_not_confident_on_random_labels(sample_count, rng):
    x = rng.normal(size=(sample_count + 200, 1024))
    predict = fit_head(x[200:], np.arange(sample_count) % 2, Multiclass.from_class_count(2))
    assert predict(x[:200]).max(axis=1).mean() < 0.62


def test_head_on_wide_embeddings_needs_only_two_samples_per_class(rng):
    y = np.arange(104) % 2
    x = make_clusters(rng, y, 1024, 20)
    predict = fit_head(x[:4], y[:4], Multiclass.from_class_count(2))
    assert (predict(x[4:]).argmax(axis=1) == y[4:]).mean() > 0.95
