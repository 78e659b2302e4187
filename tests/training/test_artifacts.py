"""The results that only `train` writes: the detector, the ensemble file and the report."""

from pathlib import Path

import numpy as np
import pytest

import keras_ensemblekit as ek
from tests.support.kill_points import list_paths, record_kill_points
from tests.support.models import tiny_model


@pytest.mark.slow
def test_train_resumes_from_every_kill_point_after_the_scores(dataset_path, monkeypatch):
    def train(directory):
        options = {"num_folds": 2, "image_size": 8, "epochs": 1, "augmentation": "none"}
        return ek.train(dataset_path / "train", directory, model=tiny_model, **options)

    snapshots = record_kill_points(monkeypatch, lambda: train("run"))
    # tests/runs/test_opening.py covers the earlier kill points.
    snapshots = [path for path in snapshots if (path / "blend.json").exists()]
    assert any(not (path / "ensemble.keras").exists() for path in snapshots)
    assert any(not (path / "report.html").exists() for path in snapshots)
    expected = ek.predict("run/ensemble.keras", dataset_path / "test").values
    for snapshot in snapshots:
        assert train(snapshot).is_complete
        assert list_paths(snapshot) == list_paths(Path("run")), snapshot
        actual = ek.predict(snapshot / "ensemble.keras", dataset_path / "test").values
        np.testing.assert_allclose(actual, expected, atol=1e-6)
