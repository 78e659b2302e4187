"""`FrozenBackboneEstimator`, and the linear probe on its embeddings."""

import time
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import keras_ensemblekit as ek
from keras_ensemblekit.training.estimators import frozen_backbone
from keras_ensemblekit.training.estimators.base import DeadlineExceeded
from tests.support.images import make_images
from tests.support.models import make_dense_model_fn, to_numpy
from tests.support.processes import run_python
from tests.training.estimators.support import fit_fold, make_estimator, make_folds

X, Y = make_images(24, 8)
FOLD = make_folds(12, 12)[0]


def make_backbone(reverse_channels=False):
    kernel = np.random.default_rng(0).normal(size=(3, 3, 3, 6)) / 100
    backbone = keras.Sequential(
        [keras.Input((8, 8, 3)), layers.Conv2D(6, 3), layers.GlobalAveragePooling2D()]
    )
    backbone.layers[0].kernel.assign(
        (kernel[:, :, ::-1] if reverse_channels else kernel).astype("float32")
    )
    return backbone


@pytest.fixture
def embedded_counts(monkeypatch):
    """The number of samples in each embedding pass."""
    counts = []
    compute_embeddings = frozen_backbone.compute_embeddings

    def count_samples(backbone, samples, title):
        counts.append(len(samples))
        return compute_embeddings(backbone, samples, title)

    monkeypatch.setattr(frozen_backbone, "compute_embeddings", count_samples)
    return counts


def test_backbone_is_stored_once_and_embeds_each_sample_once(embedded_counts):
    backbone = make_backbone()
    run = ek.KFoldTrainer(ek.Classifier(), 3, directory="run").fit(
        X, Y, backbone=backbone, verbose=0
    )
    assert embedded_counts == [len(X)]
    models = [keras.saving.load_model(path) for path in Path("run").rglob("*.keras")]
    head_size = (6 + 1) * 3
    assert sorted(model.count_params() for model in models) == [
        *[head_size] * 3,
        backbone.count_params(),
    ]
    assert run.histories == [{}] * 3
    assert ek.build_ensemble([run]).count_params() < 2 * backbone.count_params()


def test_cache_key_covers_the_bytes_of_the_weights(embedded_counts):
    for reverse_channels in (False, False, True):
        backbone = make_backbone(reverse_channels)
        result = fit_fold(make_estimator(ek.Classifier(), X, Y, backbone=backbone), FOLD)
        expected = to_numpy(result.model(backbone(X[:12].astype("float32"))))
        np.testing.assert_allclose(result.outputs, expected, atol=1e-4)
    assert embedded_counts == [len(X), len(X)]


def test_trainable_head_is_reproduced_from_the_stored_files():
    head_fn = make_dense_model_fn(3, "softmax", "sparse_categorical_crossentropy")
    estimator = make_estimator(head_fn, X, Y, backbone=make_backbone())
    result = fit_fold(estimator, FOLD)
    assert len(result.history["loss"]) == 2
    result.model.save("head.keras")
    estimator.backbone.save("backbone.keras")
    make_backbone(reverse_channels=True).save("other.keras")

    def predict(backbone_path):
        return estimator.predict_from_files([(FOLD, Path("head.keras"))], Path(backbone_path))[0]

    np.testing.assert_allclose(predict("backbone.keras"), result.outputs, atol=1e-4)
    assert np.abs(predict("other.keras") - result.outputs).max() > 0.01


def test_deadline_interrupts_the_embedding_pass():
    estimator = make_estimator(ek.Classifier(), X, Y, backbone=make_backbone())
    assert estimator.estimate_setup_seconds() > 0
    assert estimator.estimate_fold_seconds(FOLD) > 0
    with pytest.raises(DeadlineExceeded):
        fit_fold(estimator, FOLD, deadline=time.time() - 1)
    result = fit_fold(estimator, FOLD, deadline=time.time() - 1, finish_early=True)
    assert result.outputs.shape == (12, 3)
    assert estimator.estimate_setup_seconds() == 0


@pytest.mark.backend("tensorflow", "jax")
@pytest.mark.slow
def test_embeddings_probes_and_fine_tuning_on_two_devices():
    flags = "--xla_force_host_platform_device_count=2"
    result = run_python("import tests.training.estimators.two_devices", XLA_FLAGS=flags)
    assert "Using 2 CPU devices" in result.stderr
