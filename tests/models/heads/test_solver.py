import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_ensemblekit as ek
from keras_ensemblekit.models.heads import problem, solver
from keras_ensemblekit.models.heads.ridge import HoldoutRidge, LeaveOneOutRidge
from keras_ensemblekit.tasks import Multiclass
from tests.support.embeddings import make_clusters, make_examples


def fit_and_predict(x, y, x_test, class_count=None, **fields):
    task = Multiclass.from_class_count(class_count or y.max() + 1)
    kernel, bias = solver.solve_head(make_examples(x, y, task, **fields))
    return softmax(x_test @ kernel + bias, axis=1)


def compute_overconfidence(probabilities, y):
    return probabilities.max(axis=1).mean() - (probabilities.argmax(axis=1) == y).mean()


@pytest.fixture(params=["leave_one_out", "holdout"])
def validation_method(request, monkeypatch):
    if request.param == "holdout":
        monkeypatch.setattr(problem, "MAX_LEAVE_ONE_OUT_SAMPLES", 0)


@pytest.mark.parametrize("feature_count", [6, 50])
def test_leave_one_out_scores_match_refitted_scikit_learn(feature_count, rng):
    x, y, weights = (
        rng.normal(size=(30, feature_count)),
        rng.normal(size=(30, 2)),
        rng.uniform(0.3, 3, 30),
    )
    groups = np.unique(rng.integers(15, size=30), return_inverse=True)[1]
    x, y = x - np.average(x, 0, weights), y - np.average(y, 0, weights)
    sqrt_weights = np.sqrt(weights)
    ridge = LeaveOneOutRidge(
        x * sqrt_weights[:, None], y * sqrt_weights[:, None], sqrt_weights, groups
    )
    scores = ridge.compute_validation_scores(2.0)
    for group in np.unique(groups):
        is_validation = groups == group
        expected = (
            Ridge(2.0)
            .fit(x[~is_validation], y[~is_validation], weights[~is_validation])
            .predict(x[is_validation])
        )
        expected -= np.average(y[~is_validation], 0, weights[~is_validation])
        np.testing.assert_allclose(scores[is_validation], expected, atol=1e-5)
    np.testing.assert_allclose(
        ridge.compute_kernel(2.0), Ridge(2.0).fit(x, y, weights).coef_.T, atol=1e-5
    )


def test_holdout_scores_exclude_the_validation_samples_and_the_kernel_includes_them(rng):
    x, y = rng.normal(size=(40, 6)), rng.normal(size=(40, 2))
    ridge = HoldoutRidge((x.T @ x, x.T @ y), x[:10], y[:10], np.ones(10))
    reference = Ridge(2.0, fit_intercept=False)
    np.testing.assert_allclose(
        ridge.compute_validation_scores(2.0), reference.fit(x[10:], y[10:]).predict(x[:10])
    )
    np.testing.assert_allclose(ridge.compute_kernel(2.0), reference.fit(x, y).coef_.T, atol=1e-6)


def test_digits_score_matches_a_tuned_logistic_regression(rng):
    x, y = load_digits(return_X_y=True)
    train, test = np.split(rng.permutation(len(y)), [900])
    search = GridSearchCV(
        LogisticRegression(max_iter=300), {"C": [0.1, 1, 10]}, scoring="neg_log_loss", cv=3
    )
    expected = (
        make_pipeline(StandardScaler(), search).fit(x[train], y[train]).predict_proba(x[test])
    )
    actual = fit_and_predict(x[train], y[train], x[test])
    assert log_loss(y[test], actual) < log_loss(y[test], expected) + 0.01
    assert (actual.argmax(1) == y[test]).mean() > (expected.argmax(1) == y[test]).mean() - 0.01


def test_collinear_classes_score_matches_logistic_regression(rng):
    y = rng.integers(4, size=9000)
    x = rng.normal(size=(9000, 10)) + y[:, None]  # Least squares alone masks the middle classes.
    expected = LogisticRegression(max_iter=1000).fit(x[:7000], y[:7000]).predict_proba(x[7000:])
    actual = fit_and_predict(x[:7000], y[:7000], x[7000:])
    assert log_loss(y[7000:], actual) < log_loss(y[7000:], expected) + 0.01


@pytest.mark.parametrize(
    ("class_count", "samples_per_class", "distance"), [(5, 8, 4), (1000, 8, 4), (3, 200, 0)]
)
def test_probabilities_are_calibrated(class_count, samples_per_class, distance, rng):
    y, y_test = (
        np.arange(class_count * samples_per_class) % class_count,
        np.arange(2000) % class_count,
    )
    x, x_test = (make_clusters(rng, labels, 32, distance) for labels in (y, y_test))
    assert abs(compute_overconfidence(fit_and_predict(x, y, x_test), y_test)) < 0.1


def test_one_sample_per_class_is_sufficient(rng):
    y, y_test = np.arange(5), np.arange(200) % 5
    probabilities = fit_and_predict(
        make_clusters(rng, y, 50, 9), y, make_clusters(rng, y_test, 50, 9)
    )
    assert (probabilities.argmax(axis=1) == y_test).mean() > 0.95


def test_class_without_samples_gets_a_small_positive_probability(rng):
    y = np.arange(120) % 2 * 2
    probabilities = fit_and_predict(
        make_clusters(rng, y, 30, 1.5), y, make_clusters(rng, y, 30, 1.5)
    )
    assert 1e-4 < probabilities[:, 1].mean() < 0.03


def test_rare_positives_keep_their_frequency_unless_weighted(validation_method, rng):
    y = (np.arange(1000) % 20 == 0).astype(int)
    x, x_test = make_clusters(rng, y, 20, 1.5), make_clusters(rng, y, 20, 1.5)
    assert fit_and_predict(x, y, x_test)[:, 1].mean() == pytest.approx(0.05, abs=0.015)
    balanced = fit_and_predict(x, y, x_test, sample_weight=np.where(y, 19.0, 1.0))[:, 1]
    assert (balanced[y == 1].mean() + balanced[y == 0].mean()) / 2 == pytest.approx(0.5, abs=0.1)


def test_zero_weight_samples_have_no_effect(rng):
    y = np.arange(60) % 3
    x = make_clusters(rng, y, 10, 2)
    weighted = fit_and_predict(x, y, x, sample_weight=(np.arange(60) < 45) * 2.0)
    np.testing.assert_allclose(weighted, fit_and_predict(x[:45], y[:45], x), atol=1e-5)


def test_linear_probe_holds_out_entire_groups(validation_method, rng):
    groups = np.arange(600) // 3
    y = rng.integers(2, size=200)[groups]
    x = rng.normal(size=(200, 300))[groups] + rng.normal(0, 0.1, (600, 300))
    x_test = rng.normal(size=(300, 300))
    assert fit_and_predict(x, y, x_test).max(axis=1).mean() > 0.8
    assert fit_and_predict(x, y, x_test, groups=groups).max(axis=1).mean() < 0.65


def test_constant_features_give_the_class_frequencies(validation_method):
    x, y = np.full((200, 4), 0.1), (np.arange(200) % 4 == 0).astype(int)
    np.testing.assert_allclose(fit_and_predict(x, y, x[:1]), [[0.75, 0.25]], atol=0.02)
    x[3, 1] = np.nan
    with pytest.raises(ek.InputError, match="NaN or infinity"):
        fit_and_predict(x, y, x)


def test_large_dataset_is_read_in_chunks(rng, monkeypatch):
    monkeypatch.setattr(solver, "_LOGISTIC_COMPONENT_COUNT", 8)
    monkeypatch.setattr(problem, "MAX_VALIDATION_SAMPLES", 2000)
    y = np.arange(40_000) % 3
    x = make_clusters(rng, y, 200, 4)
    tracemalloc.start()
    probabilities = fit_and_predict(x, y, x[:300])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes
    assert (probabilities.argmax(axis=1) == y[:300]).mean() > 0.98
