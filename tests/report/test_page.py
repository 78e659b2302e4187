import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from keras_ensemblekit.report.job_summary import JobSummary
from keras_ensemblekit.report.page import Report, read_report_model_name
from keras_ensemblekit.scoring.caveats import Caveat, find_selection_caveats, find_split_caveats
from keras_ensemblekit.scoring.comparison import compare_predictions
from keras_ensemblekit.scoring.leaderboard import build_leaderboard
from keras_ensemblekit.scoring.metrics.intervals import Estimate
from keras_ensemblekit.scoring.sample_size import SampleSizeCurve
from keras_ensemblekit.tasks import Multiclass
from tests.report.histories import OVERFITTING
from tests.support.images import write_image
from tests.support.predictions import (
    simulate_multiclass,
    simulate_multilabel,
    simulate_ordinal,
    simulate_regression,
)

FORMAT_2_REPORT = Path(__file__).parents[1] / "fixtures/format_2/two_models/report.html"


def render_report(**parts):
    Report(**parts).save("report.html", overwrite=True)
    return Path("report.html").read_text()


def read_cards(page):
    return json.loads(re.search('id="review-data">(.*?)</script>', page)[1])["cards"]


def test_page_is_self_contained_and_escapes_names(rng):
    markup = "</script><blink>"
    predictions = replace(
        simulate_multiclass(rng, 60, frequencies=(0.5, 0.3, 0.2)),
        task=Multiclass(("<blink>é", "=$a_{$", '_"><blink>'), priors=(1, 2, 3)),
        ids=[f"{markup}{index}" for index in range(60)],
        caveats=(Caveat("code", markup),),
    )
    comparison = compare_predictions(predictions, predictions)
    page = render_report(
        out_of_fold=predictions,
        test=predictions,
        source=markup,
        leaderboard=build_leaderboard([markup, "b"], [predictions] * 2, "fit", markup),
        comparison=comparison,
        histories_by_model={markup: [OVERFITTING], "linear probe": []},
        augmentation_preview=rng.integers(255, size=(2, 3, 8, 8, 3), dtype="uint8"),
        duplicate_ids=np.arange(60) // 2,
        job=JobSummary([markup], {markup: markup}),
        notes=[markup],
        model_name=f'">{markup}&',
    )
    assert "&lt;blink&gt;é" in page
    assert "<blink>" not in page
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))
    assert predictions.score().value_text in page
    assert str(comparison.scores[0].difference) in page
    assert read_report_model_name("report.html") == f'">{markup}&'
    with pytest.raises(ValueError, match="already exists"):
        Report(test=predictions).save("report.html")


def test_only_reports_of_a_model_file_have_a_model_name():
    Path("other.html").write_bytes(b"<html>\xff")
    render_report(notes=["No scores."])
    for path in ("other.html", "missing.html", "report.html"):
        assert read_report_model_name(path) is None
    assert read_report_model_name(FORMAT_2_REPORT) == "ensemble.keras"


@pytest.mark.parametrize(
    ("simulate", "title"),
    [
        (simulate_multilabel, "Scores of each label"),
        (simulate_ordinal, "Confusion matrix"),
        (simulate_regression, "Predicted against true"),
    ],
)
def test_each_task_has_its_plots(simulate, title, rng):
    page = render_report(test=simulate(rng, 40))
    assert title in page
    assert read_cards(page)


@pytest.mark.parametrize("simulate", [simulate_multiclass, simulate_multilabel, simulate_ordinal])
def test_two_duplicates_without_errors_give_a_page(simulate, rng):
    predictions = simulate(rng, 1, signal=9).select_samples(np.array([0, 0]))
    page = render_report(test=predictions, duplicate_ids=np.zeros(2, int))
    assert "2 scored images are confirmed duplicates" in page


@pytest.mark.parametrize("gain", [Estimate(0.04, 0.01, 0.07), Estimate(0.01, -0.02, 0.04)])
def test_more_labels_are_recommended_only_for_a_significant_gain(gain, rng):
    curve = SampleSizeCurve(
        model_name="a probe",
        metric="mae",
        sample_counts=[500, 1000],
        scores=[Estimate(0.8, 0.7, 0.9)] * 2,
        last_gain=gain,
    )
    page = render_report(out_of_fold=simulate_regression(rng, 40), sample_size_curve=curve)
    assert f"From 500 to 1,000 training images, a probe gains {gain} in MAE." in page
    assert ("Label more images" in page) == (gain.low > 0)


def test_summary_has_scores_and_training(rng):
    imbalanced = simulate_multiclass(rng, frequencies=(0.95, 0.05))
    balanced = simulate_multiclass(rng, 100, frequencies=(0.5, 0.5))
    job = JobSummary(
        ["cnn"], {"folds": "5"}, seconds=61, file_bytes=4_200_000, seconds_per_image=0.012
    )
    report = Report(
        out_of_fold=imbalanced, test=balanced, job=job, notes=["a note"], format_message=str.upper
    )
    scores, training, _ = re.split("\nTraining\n|\nRecommendations\n", report.summary())
    for predictions in (imbalanced, balanced):  # Both use the training split's primary metric.
        assert f"ROC AUC {predictions.score('roc_auc')}. Constant baseline: 0.5000." in scores
    assert "A NOTE" in scores
    assert all(text in training for text in ("cnn", "folds: 5", "61 s", "4.2 MB", "12 ms"))


def test_caveats_follow_their_score_and_name_a_class_without_test_images(rng):
    shared = find_split_caveats(has_groups=False)
    selection = find_selection_caveats(screened_models=["cnn"])
    predictions = replace(simulate_multiclass(rng, 100), task=Multiclass(tuple("abcde")))
    parts = {
        "out_of_fold": replace(predictions, caveats=shared + selection),
        "test": replace(predictions.select_samples(predictions.targets != 1), caveats=shared),
    }
    order = "Out of fold.*Models were selected.*test images.*no image of .{1,5}b.*No groups were"
    for text in (Report(**parts).summary(), render_report(**parts)):
        assert re.search(f"(?s){order}.*Recommendations", text)
        assert text.count("No groups were given") == 1


def test_page_with_a_thousand_classes_is_small(rng):
    predictions = simulate_multiclass(rng, 3000, frequencies=[0.001] * 1000, signal=3)
    page = render_report(out_of_fold=predictions)
    assert len(page.encode()) < 2e6
    assert "Most confused pairs" in page


def test_page_with_incompressible_images_stays_under_5_mb(rng):
    write_image("noise.jpg", rng.integers(256, size=(448, 448, 3), dtype="uint8"))
    predictions = simulate_multiclass(rng, 600, frequencies=[1 / 12] * 12, signal=1)
    paths = ["noise.jpg"] * 600
    first_issue = predictions.suspects().rows[0]
    paths[first_issue] = "moved.jpg"
    page = render_report(out_of_fold=predictions, image_paths=paths)
    cards = read_cards(page)
    assert len(cards) > 150
    assert [card["id"] for card in cards if not card["image"]] == [predictions.ids[first_issue]]
    assert len(page.encode()) < 5e6
