from dataclasses import replace

import numpy as np
import pytest

from keras_ensemblekit.data.examples import Examples
from keras_ensemblekit.data.lazy_array import LazyArray
from keras_ensemblekit.training.sample_size_curve import compute_probe_curve
from tests.support.predictions import SIMULATORS, simulate_multiclass


def compute_curve(predictions, embeddings, extra_count=0):
    examples = Examples(
        inputs=LazyArray(np.zeros((len(predictions), 1))),
        targets=predictions.targets,
        ids=np.array(predictions.ids),
        task=predictions.task,
    )
    main = predictions.select_samples(slice(len(predictions) - extra_count))
    out_of_fold = replace(main, folds=np.arange(len(main)) % 2)
    return compute_probe_curve(out_of_fold, examples, LazyArray(embeddings.astype("float32")))


@pytest.mark.parametrize("simulate", SIMULATORS)
def test_probe_improves_with_more_samples_for_each_task(simulate, rng):
    predictions = simulate(rng, 600, signal=4)
    signal = predictions.values / predictions.values.std(axis=0)
    embeddings = signal @ rng.normal(size=(signal.shape[1], 40)) + rng.normal(0, 2, (600, 40))
    curve = compute_curve(predictions, embeddings)
    assert curve.sample_counts == [38, 75, 150, 300]
    sign = -1 if curve.metric == "rmse" else 1
    assert sign * (curve.scores[-2].value - curve.scores[0].value) > 0
    assert sign * (curve.scores[-2].value - predictions.constant_score()) > 0.3


@pytest.mark.parametrize("width", [2, 1024])
def test_small_subset_may_lack_a_class(width, rng):
    predictions = simulate_multiclass(rng, 260, frequencies=(0.98, 0.02), signal=5)
    embeddings = np.tile(predictions.values, width // 2) + rng.normal(0, 0.1, (260, width))
    curve = compute_curve(predictions, embeddings)
    assert curve.sample_counts[0] == 16
    assert np.isfinite(curve.scores).all()


def test_run_with_extra_data_has_no_curve(rng):
    assert compute_curve(simulate_multiclass(rng, 600), np.zeros((600, 2)), extra_count=10) is None
