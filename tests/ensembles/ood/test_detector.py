"""The statistics behind the out-of-distribution score. No Keras is needed."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.decomposition import PCA

from keras_ensemblekit.ensembles.ood.detector import FALSE_POSITIVE_RATE, OodDetector
from keras_ensemblekit.errors import InputError


def make_embeddings(rng, count):
    """Return vectors whose first 32 of 80 dimensions vary far more than the others."""
    deviations = np.r_[np.linspace(20, 5, 32), np.ones(48)]
    return (100 + deviations * rng.normal(size=(count, 80))).astype("float32")


def test_score_is_the_mahalanobis_distance_under_probabilistic_pca(rng):
    training, new = make_embeddings(rng, 4000), 1.01 * make_embeddings(rng, 50)
    pca = PCA(32).fit(training.astype(float))
    centered = new - pca.mean_
    expected = np.einsum("ij,jk,ik->i", centered, pca.get_precision(), centered)
    detector = OodDetector.fit("model", training)
    assert np.corrcoef(detector.compute_scores(new), expected)[0, 1] > 0.99
    assert detector.compute_scores(training).mean() == pytest.approx(1, rel=1e-3)


def test_threshold_bounds_the_false_positive_rate(rng):
    detector = OodDetector.fit("model", make_embeddings(rng, 300))
    scores = detector.compute_scores(make_embeddings(rng, 20_000))
    thresholds = [detector.calibrate(chunk).threshold for chunk in np.split(scores, 100)]
    rate = np.mean([np.mean(scores > threshold) for threshold in thresholds])
    assert FALSE_POSITIVE_RATE / 2 < rate < 1.1 * FALSE_POSITIVE_RATE
    shifted = make_embeddings(rng, 100) + 3 * (np.arange(80) >= 32)
    assert (detector.compute_scores(shifted) > max(thresholds)).all()


@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (30, 2), (5, 100)])
def test_degenerate_embeddings_give_finite_scores(rng, shape):
    for embeddings in (np.ones(shape, "float32"), rng.normal(size=shape).astype("float32")):
        scores = OodDetector.fit("model", embeddings).compute_scores(embeddings + 1)
        assert np.isfinite(scores).all()


def test_file_round_trips_and_does_not_grow_with_the_sample_count(rng):
    sizes = set()
    for count in (200, 2000):
        embeddings = make_embeddings(rng, count)
        detector = OodDetector.fit("model", embeddings).calibrate(np.arange(50.0))
        detector.save(Path("ood.npz"))
        sizes.add(Path("ood.npz").stat().st_size)
    loaded = OodDetector.load(Path("ood.npz"))
    assert len(sizes) == 1 and (loaded.model_name, loaded.threshold) == ("model", 49)
    np.testing.assert_equal(loaded.compute_scores(embeddings), detector.compute_scores(embeddings))
    Path("ood.npz").write_text("truncated")
    with pytest.raises(InputError, match="ood.npz is damaged"):
        OodDetector.load(Path("ood.npz"))
