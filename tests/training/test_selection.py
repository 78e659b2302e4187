"""Screening, conditions, the time limit, and the verification of the stored models."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_ensemblekit as ek
from keras_ensemblekit.training.time_limit import TimeLimit
from tests.support.estimators import install_simulation, make_config, run_job
from tests.support.images import CLASS_NAMES, make_images, write_class_directories

WEAK = make_config("weak", channels=(0,))
STRONG = make_config("strong", screening=True)
BLIND = make_config("blind", channels=(), screening=True)


@pytest.fixture(scope="module")
def images(dataset_path):
    return ek.load_images(dataset_path / "train")


@pytest.fixture(autouse=True)
def simulation(monkeypatch):
    return install_simulation(monkeypatch)


def get_statuses(run):
    return {decision.name: decision.status for decision in run.decisions}


def run_with_limit(images, configs, seconds, simulation, **options):
    """Return the run, and assert that its training ended within the limit."""
    time_limit = TimeLimit(seconds, start_time=simulation.now)
    run = run_job(images, configs, time_limit=time_limit, **options)
    assert simulation.now < time_limit.end_time
    return run


def test_candidate_is_kept_only_if_its_first_fold_shows_a_gain(images, simulation, capsys):
    run = run_job(images, [WEAK, BLIND, STRONG])
    assert get_statuses(run) == {"weak": "selected", "blind": "rejected", "strong": "selected"}
    assert ("blind", 1) not in simulation.fitted_folds
    assert [model.record.name for model in run.models] == ["weak", "strong"]
    assert run.decisions[1].reason in capsys.readouterr().err
    assert any("strong" in caveat.message for caveat in run.predictions.caveats)


def test_skipped_candidate_is_never_created(images, simulation):
    def require_errors(context):
        return "no errors are left" if context.predictions.is_correct.all() else None

    configs = [
        WEAK,
        make_config("second", condition=require_errors),
        make_config("third", condition=require_errors),
        make_config("large", condition=lambda context: f"only {len(context.images)} images"),
    ]
    run = run_job(images, configs)
    assert simulation.created_models == ["weak", "second"]
    assert [decision.reason for decision in run.decisions[2:]] == [
        "Skipped third: no errors are left.",
        "Skipped large: only 48 images.",
    ]


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_decisions_do_not_depend_on_the_order_of_the_folds(order, images):
    unneeded = make_config("late", condition=lambda context: f"{len(context.predictions)} suffice")
    configs = [WEAK, BLIND, STRONG, unneeded]
    expected = run_job(images, configs, "whole", num_folds=3)
    for count, fold in enumerate(order, 1):
        run = run_job(images, configs, num_folds=3, requested_folds=[fold])
        assert run.is_complete == (count == 3)
    assert run.decisions == expected.decisions
    np.testing.assert_array_equal(run.oof_predictions, expected.oof_predictions)


def test_result_without_a_limit_does_not_depend_on_the_speed(images):
    fast = run_job(images, [WEAK, STRONG], "fast")
    slow = run_job(images, [WEAK, make_config("strong", screening=True, epoch_seconds=1e6)], "slow")
    assert slow.decisions == fast.decisions


def test_result_does_not_depend_on_what_the_directory_held(images, simulation):
    run_job(images, [WEAK, BLIND])
    simulation.fitted_folds.clear()
    run = run_job(images[1:], [WEAK, BLIND], overwrite=True)
    assert ("blind", 0) in simulation.fitted_folds
    assert run.decisions == run_job(images[1:], [WEAK, BLIND], "fresh").decisions


@pytest.mark.slow
def test_selection_does_not_inflate_the_score_on_random_labels(rng):
    pixels = make_images(150, size=16)[0]
    paths = sorted(write_class_directories("photos", pixels, np.zeros(150, int)).rglob("*.png"))
    subsets = [subset for count in (1, 2, 3) for subset in itertools.combinations(range(3), count)]
    configs = [
        make_config(str(index), channels=subset, screening=index > 0)
        for index, subset in enumerate(subsets)
    ]
    accuracies = []
    for trial in range(8):
        labels = rng.permutation(np.resize(CLASS_NAMES, len(paths))).tolist()
        images = ek.load_images(list(map(str, paths)), labels=labels)
        run = run_job(images, configs, f"run_{trial}", num_folds=5)
        accuracies.append(run.predictions.is_correct.mean())
    standard_error = np.sqrt(2 / 9 / (8 * 150))
    assert np.mean(accuracies) < 1 / 3 + 2 * standard_error


def test_larger_limit_extends_the_run_without_repeating_work(images, simulation, capsys):
    configs = [
        make_config("weak", channels=(0,), epoch_seconds=10),
        make_config("strong", epoch_seconds=100, screening=True),
        make_config("cheap", channels=(1,), epoch_seconds=1),
    ]
    run = run_with_limit(images, configs, 100, simulation)
    assert "Estimated time for weak: 20 s" in capsys.readouterr().err
    assert get_statuses(run) == {"weak": "selected", "strong": "deferred", "cheap": "selected"}
    assert run.is_complete
    old_scores = Path("run/oof.csv").read_text()
    assert run_with_limit(images, configs, 100, simulation).decisions == run.decisions
    run = run_with_limit(images, configs, 300, simulation)
    assert len(simulation.fitted_folds) == len(set(simulation.fitted_folds)) == 6
    assert Path("run/oof.csv").read_text() != old_scores
    unlimited = run_job(images, configs, "unlimited")
    np.testing.assert_array_equal(run.oof_predictions, unlimited.oof_predictions)


def test_underestimated_model_is_deferred_and_keeps_its_checkpoint(images, simulation):
    configs = [WEAK, make_config("slow", epochs=10, epoch_seconds=10, estimate_factor=0.1)]
    run = run_with_limit(images, configs, 150, simulation)
    assert get_statuses(run)["slow"] == "deferred" and run.is_complete
    assert get_statuses(run_job(images, configs))["slow"] == "selected"
    assert simulation.now == 2 * 10 * 10


def test_first_model_is_reduced_to_fit_the_limit(images, simulation):
    configs = [make_config("slow", epochs=20, epoch_seconds=10)]
    run = run_with_limit(images, configs, 100, simulation)
    assert get_statuses(run) == {"slow (reduced)": "selected", "slow": "deferred"}
    assert run.is_complete and run.models[0].record.settings["epochs"] == 3
    run = run_with_limit(images, configs, 500, simulation)
    assert [model.record.settings["epochs"] for model in run.models] == [3, 20]


def test_underestimated_first_model_still_ends_in_time(images, simulation):
    configs = [make_config("slow", epochs=20, epoch_seconds=10, estimate_factor=0.01)]
    assert run_with_limit(images, configs, 100, simulation).is_complete


def test_jobs_that_share_the_folds_follow_the_stored_deferral(images, simulation):
    for fold, epoch_seconds in enumerate([1000, 1]):  # The second machine is faster.
        configs = [WEAK, make_config("strong", epoch_seconds=epoch_seconds)]
        run = run_with_limit(images, configs, 100, simulation, requested_folds=[fold])
    assert run.is_complete and get_statuses(run)["strong"] == "deferred"


@pytest.mark.parametrize("name", ["backbone.keras", "fold_0/head.keras"])
def test_run_is_not_committed_if_its_files_do_not_reproduce_its_predictions(name, images):
    configs = [make_config(channels=(0, 1), has_backbone=True)]
    run_job(images, [make_config(channels=(2,), has_backbone=True)], "other")
    run_job(images, configs, requested_folds=[0])
    shutil.copy(Path("other", name), Path("run", name))
    with pytest.raises(ek.InputError, match="do not reproduce its out-of-fold predictions"):
        run_job(images, configs)
    assert not Path("run/oof.csv").exists() and not ek.Run("run").is_complete
