import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import keras_ensemblekit as ek
from keras_ensemblekit.report.job_summary import JobSummary
from keras_ensemblekit.report.page import Report
from keras_ensemblekit.scoring.leaderboard import build_leaderboard
from keras_ensemblekit.tasks import Multiclass
from tests.report.histories import OVERFITTING, UNDERFITTING
from tests.support.images import make_images, write_image
from tests.support.predictions import make_predictions, simulate_multiclass, simulate_regression

ALL_OPTIONS = {"epochs", "augmentation", "best"}
NO_RECOMMENDATION = "These scores give no evidence for a particular change."


def get_recommendations(predictions, options=ALL_OPTIONS, **parts):
    job = JobSummary(["cnn"], adjustable_options=options)
    summary = Report(out_of_fold=predictions, job=job, **parts).summary()
    return summary.split("Recommendations")[1].strip()


def test_accurate_model_gets_no_recommendation(rng):
    assert get_recommendations(simulate_multiclass(rng, signal=5)) == NO_RECOMMENDATION


def test_label_errors_are_counted(rng):
    predictions = simulate_multiclass(rng, 1000, signal=5)
    predictions.targets[:100] = (predictions.targets[:100] + 1) % 5
    text = get_recommendations(predictions)
    assert re.search(r"Review the label issues.*label errors: (9\d|10\d) ", text)


def test_only_adjustable_options_are_named(rng):
    predictions = simulate_regression(rng)

    def recommend_options(histories, options=ALL_OPTIONS):
        return get_recommendations(predictions, options, histories_by_model={"cnn": histories})

    assert re.search("more `epochs`.*3 of 3 folds", recommend_options([UNDERFITTING] * 3))
    assert "`augmentation`" in recommend_options([OVERFITTING] * 3)
    assert "fewer `epochs`" in recommend_options([OVERFITTING] * 3, {"epochs"})
    assert recommend_options([UNDERFITTING] * 3, set()) == NO_RECOMMENDATION
    assert recommend_options([OVERFITTING] * 3, set()) == NO_RECOMMENDATION
    assert recommend_options([UNDERFITTING, OVERFITTING]) == NO_RECOMMENDATION


def test_small_class_with_low_recall_is_named(rng):
    text = get_recommendations(simulate_multiclass(rng, 2000, (0.49, 0.49, 0.02)))
    assert re.search(r"Add images of '2' \(recall[^']*$", text)
    assert "Add images" not in get_recommendations(simulate_multiclass(rng, frequencies=[0.1] * 10))


@pytest.mark.parametrize("error_count", range(1, 8))
def test_recall_is_compared_by_fishers_exact_test(error_count):
    targets = np.repeat([0, 1], 20)
    probabilities = np.where(targets, 0.9, 0.1)
    probabilities[-error_count:] = 0.45
    values = np.column_stack([1 - probabilities, probabilities])
    text = get_recommendations(make_predictions(Multiclass(("a", "b")), values, targets))
    table = [[20 - error_count, error_count], [20, 0]]
    is_significant = stats.fisher_exact(table, alternative="less").pvalue < 0.05 / 2
    assert is_significant == (error_count >= 5)
    assert ("Add images of 'b'" in text) == is_significant


def test_best_is_recommended_only_if_ensembling_helps(rng):
    y, task = rng.integers(5, size=600), Multiclass.from_class_count(5)
    logits = 2 * (2 * np.eye(5)[y] + rng.normal(size=(2, 600, 5)))
    first, second = (make_predictions(task, values, y) for values in special.softmax(logits, -1))
    assert first.score().high < 0.9
    assert "best" not in get_recommendations(first)
    redundant = build_leaderboard("ab", [first, first], "fit", "samples")
    assert "best" not in get_recommendations(first, leaderboard=redundant)
    diverse = build_leaderboard("ab", [first, second], "fit", "samples")
    text = get_recommendations(diverse.predictions, leaderboard=diverse)
    assert 'model="best"' in text
    assert f"log loss by {diverse.gain}" in text
    assert "best" not in get_recommendations(diverse.predictions, set(), leaderboard=diverse)


def test_model_near_chance_gets_only_that_warning(rng):
    [text] = get_recommendations(simulate_multiclass(rng, signal=0.01)).splitlines()
    assert "no better than chance" in text


def test_only_confirmed_duplicates_have_conflicting_labels(rng):
    predictions = simulate_multiclass(rng, 50, signal=5)
    predictions.targets[:3] = [0, 0, 1]
    text = get_recommendations(predictions, duplicate_ids=np.arange(50).clip(2))
    assert "3 confirmed duplicates, such as 0.jpg and 2.jpg" in text
    grouped = replace(predictions, groups=np.arange(50).clip(2))
    assert "duplicates" not in get_recommendations(grouped, duplicate_ids=np.arange(50))


def test_reviewed_labels_are_not_recommended_again():
    # A corrections file is read with composed accents, and macOS writes file names decomposed.
    for index, image in enumerate(make_images(40)[0]):
        write_image(f"data/{index % 2}/e\N{COMBINING ACUTE ACCENT}{index}.png", image)
    images = ek.load_images("data")
    predicted = np.where(np.arange(40) < 4, 1 - images.labels, images.labels)
    values = np.where(np.eye(2)[predicted], 0.9999, 0.0001)
    values[30:] = 0.25 + values[30:] / 2
    predictions = ek.Predictions(images.ids, values, images.task, images.labels)
    assert "Review the label issues" in get_recommendations(predictions, training_images=images)
    rows = "".join(f"{sample_id},0,0\n" for sample_id in images.ids[:4])
    Path("corrections.csv").write_text(f"id,label,corrected_label\n{rows}", encoding="utf-8")
    images = ek.load_images("data", corrections="corrections.csv")
    assert "Review the label issues" not in get_recommendations(predictions, training_images=images)
    reviewed_ids = [correction.id for correction in images.corrections]
    predictions.suspects().write("suspects.csv", exclude_ids=reviewed_ids)
    assert len(Path("suspects.csv").read_text(encoding="utf-8").splitlines()) == 1 + 36
