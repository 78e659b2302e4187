import pytest

from keras_ensemblekit.utils import threads


def test_usable_cores_are_limited_by_the_quota(monkeypatch):
    monkeypatch.setattr(threads, "get_allowed_cores", lambda: list(range(8, 72)))
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    threads._get_core_quota.cache_clear()
    assert threads.get_usable_cores() == [8, 9, 10]
    threads._get_core_quota.cache_clear()


def test_each_index_is_processed_once_and_errors_propagate():
    indices = []
    threads.run_in_threads(indices.append, 100)
    assert sorted(indices) == list(range(100))
    with pytest.raises(ZeroDivisionError):
        threads.run_in_threads(lambda index: 1 / (index - 50), 100)
