from pathlib import Path

import numpy as np
import pytest

from tests.support.predictions import (
    simulate_multiclass,
    simulate_multilabel,
    simulate_ordinal,
    simulate_regression,
)


@pytest.mark.parametrize(
    ("simulate", "corrupt"),
    [
        (simulate_multiclass, lambda targets: (targets + 1) % 5),
        (simulate_multilabel, lambda targets: np.abs(targets - [1, 0, 0, 0])),
        (simulate_ordinal, lambda targets: (targets + 2) % 5),
        (simulate_regression, lambda targets: targets + 40),
    ],
)
def test_corrupted_labels_rank_first_and_are_counted(simulate, corrupt, rng):
    assert simulate(rng, 1000, signal=5).suspects().num_wrong == 0
    predictions = simulate(rng, 1000, signal=5)
    predictions.targets[:50] = corrupt(predictions.targets[:50])
    issues = predictions.suspects()
    assert np.mean(issues.rows[:50] < 50) > 0.9
    assert issues.num_wrong == pytest.approx(50, rel=0.2)


def test_inaccurate_model_gives_no_estimate(rng):
    assert simulate_multiclass(rng, signal=0.5).suspects().num_wrong is None


def test_table_omits_excluded_ids(rng):
    issues = simulate_multiclass(rng, 5).suspects()
    issues.write("suspects.csv", exclude_ids=issues.ids[:2])
    header, *rows = Path("suspects.csv").read_text().splitlines()
    assert header == "id,label,likelier,score"
    assert [row.split(",")[0] for row in rows] == issues.ids[2:]
