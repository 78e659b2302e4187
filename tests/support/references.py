"""Availability of the reference implementations that tests compare with."""

import pytest
import sklearn


def skip_without_reference(metric):
    if metric == "brier" and tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 7):
        pytest.skip("scikit-learn has the multiclass Brier score from 1.7")
