"""Benchmarks of scoring: scoring.py speed|decisions|intervals|threshold|label_issues|report."""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from real_data import FLOWERS_PATH
from sklearn import metrics
from timing import print_header, print_row, time_call

import keras_ensemblekit as ek
from keras_ensemblekit.scoring.leaderboard import build_leaderboard
from keras_ensemblekit.scoring.postprocessing.confidence_threshold import ConfidenceThreshold
from keras_ensemblekit.scoring.postprocessing.decision_rules import DecisionRule

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.predictions import (
    simulate_multiclass,
    simulate_multilabel,
    simulate_ordinal,
    simulate_regression,
)

REFERENCE_SAMPLE_COUNT = 25_000  # scikit-learn is too slow for more.
SPLIT_COUNT = 500
BALANCED = {"frequencies": [0.2] * 5}
SKEWED = {"frequencies": (0.6, 0.2, 0.1, 0.06, 0.04)}
RARE = {"frequencies": (0.95, 0.05)}
BALANCED_LABELS = {"frequencies": [0.5] * 5, "signal": 3}
SKEWED_LABELS = {"frequencies": np.geomspace(0.6, 0.015, 17)}


def simulate_many_labels(count, metric=None):
    frequencies = np.geomspace(0.4, 0.005, 100)
    predictions = simulate_multilabel(np.random.default_rng(0), count, frequencies, metric=metric)
    return predictions.replace_values(predictions.values.astype("float32"))


def simulate_many_classes(count, metric=None):
    weights, rng = 1 / np.arange(10, 1010), np.random.default_rng(0)
    predictions = simulate_multiclass(rng, count, weights / weights.sum(), 3.5, metric=metric)
    return predictions.replace_values(predictions.values.astype("float32"))


def measure_speed():
    print_header(
        "Seconds", "Samples", "AUC and interval", "scikit-learn's AUC", "Fitting and scoring"
    )
    cases = {"100 labels": simulate_many_labels, "1,000 classes": simulate_many_classes}
    for name, simulate in cases.items():
        for count in (REFERENCE_SAMPLE_COUNT, 100_000):
            predictions, reference_cell = simulate(count, "macro_f1"), ""
            auc_seconds, auc = time_call(partial(predictions.score, "roc_auc"))
            if count == REFERENCE_SAMPLE_COUNT:
                reference_seconds, expected = time_call(partial(compute_reference_auc, predictions))
                assert np.isclose(auc.value, expected)
                reference_cell = f"{reference_seconds:.1f}"
            fit_seconds, _ = time_call(
                partial(build_leaderboard, ["a"], [predictions], "equal", "")
            )
            print_row(name, count, f"{auc_seconds:.1f}", reference_cell, f"{fit_seconds:.1f}")


def compute_reference_auc(predictions):
    y = predictions.targets
    areas = []
    for column, values in enumerate(predictions.values.T):
        is_positive = y[:, column] if y.ndim == 2 else y == column
        if is_positive.any():
            areas.append(metrics.roc_auc_score(is_positive, values))
    return np.mean(areas)


def measure_decision_rules():
    """Fit rules to 400 samples, and score them on 20,000 new ones."""
    cases = [
        ("5 balanced classes", simulate_multiclass, BALANCED, "accuracy"),
        ("5 balanced classes", simulate_multiclass, BALANCED, "macro_f1"),
        ("5 skewed classes", simulate_multiclass, SKEWED, "macro_f1"),
        ("5 skewed classes", simulate_multiclass, SKEWED, "balanced_accuracy"),
        ("2 classes, 5% rare", simulate_multiclass, RARE, "f2"),
        ("2 classes, 5% rare", simulate_multiclass, RARE, "macro_f1"),
        ("5 balanced labels", simulate_multilabel, BALANCED_LABELS, "macro_f1"),
        ("17 skewed labels", simulate_multilabel, SKEWED_LABELS, "macro_f1"),
        ("17 skewed labels", simulate_multilabel, SKEWED_LABELS, "f2"),
        ("5 levels", simulate_ordinal, {"signal": 3}, "kappa"),
        ("5 levels, shrunk", simulate_ordinal, {"bias": 0.4}, "kappa"),
    ]
    print_header(
        "Data", "Metric", "Default rule", "Mean gain", "Worst gain", "Gain of coordinate search"
    )
    for name, simulate, options, metric in cases:
        sample = partial(simulate, np.random.default_rng(0), **options, metric=metric)
        test, splits = sample(20_000), [sample(400) for _ in range(20)]
        default_score = test.score().value
        gains, reference_gains = (
            np.array([fit(split).apply(test).score().value for split in splits]) - default_score
            for fit in (lambda split: DecisionRule(split.task).fit(split), search_coordinates)
        )
        cells = (f"{gain:+.4f}" for gain in (gains.mean(), gains.min(), reference_gains.mean()))
        print_row(name, metric, f"{default_score:.3f}", *cells)


def search_coordinates(predictions):
    """Fit a rule in the usual way: one pass of grid search over each parameter."""
    count = len(predictions.class_names)
    field, parameters, grid = {
        "multiclass": ("priors", [1.0] * count, np.geomspace(0.05, 20, 19)),
        "multilabel": ("thresholds", [0.5] * count, np.linspace(0.05, 0.95, 19)),
        "ordinal": ("cut_points", list(np.arange(count - 1) + 0.5), np.linspace(0, count - 1, 41)),
    }[predictions.task.name]

    def build_rule(values):
        ordered = sorted(values) if field == "cut_points" else values
        return DecisionRule(replace(predictions.task, **{field: tuple(ordered)}))

    def score_parameters(values):
        return build_rule(values).apply(predictions).score().value

    for index in range(len(parameters)):
        candidates = ([*parameters[:index], value, *parameters[index + 1 :]] for value in grid)
        parameters = max([parameters, *candidates], key=score_parameters)
    return build_rule(parameters)


def split_population(population, size, group_size=1):
    """Return disjoint splits. A group repeats one sample, the strongest possible correlation."""
    indices = np.arange(SPLIT_COUNT * size).reshape(-1, size).repeat(group_size, axis=1)
    return [
        replace(population.select_samples(split), groups=split if group_size > 1 else None)
        for split in indices
    ]


def measure_interval_coverage():
    """Count the splits whose interval contains the score of 200,000 samples."""
    cases = [
        (simulate_multiclass, {"signal": 3.5}, "accuracy"),
        (simulate_multiclass, {}, "macro_f1"),
        (simulate_multiclass, {}, "log_loss"),
        (simulate_multiclass, RARE, "roc_auc"),
        (simulate_multilabel, {}, "f2"),
        (simulate_ordinal, {}, "kappa"),
        (simulate_regression, {}, "rmse"),
    ]
    print_header(
        "Coverage", "20 samples", "100", "400", "40 groups of 10", "The same, groups not given"
    )
    for simulate, options, metric in cases:
        population = simulate(np.random.default_rng(0), 200_000, **options)
        expected = population.score(metric).value
        grouped = split_population(population, 40, group_size=10)
        columns = [split_population(population, size) for size in (20, 100, 400)]
        columns += [grouped, [replace(split, groups=None) for split in grouped]]
        print_row(
            metric, *(f"{compute_coverage(splits, metric, expected):.1%}" for splits in columns)
        )


def compute_coverage(splits, metric, expected):
    scores = [split.score(metric) for split in splits]
    return np.mean([low <= expected <= high for value, low, high in scores if not np.isnan(value)])


def measure_threshold_coverage():
    """Count the splits whose confidence threshold reaches the target on the population."""
    print_header(
        "Model", "Target", "Split", "Has a threshold", "Target holds", "Accepted", "Possible"
    )
    for signal, target, size, group_size in [
        (2, 0.9, 200, 1),
        (2, 0.9, 200, 10),
        (2, 0.95, 1000, 1),
        (3, 0.99, 1000, 1),
        (2, 0.83, 1000, 1),  # Just above the overall accuracy.
    ]:
        population = simulate_multiclass(np.random.default_rng(0), 500_000, signal=signal)
        order = np.argsort(-population.confidence)
        accuracies = population.is_correct[order].cumsum() / np.arange(1, len(order) + 1)
        splits = split_population(population, size, group_size)
        thresholds = [ConfidenceThreshold(target).fit(split).threshold for split in splits]
        negated = [-threshold for threshold in thresholds if threshold is not None]
        counts = np.searchsorted(-population.confidence[order], negated, side="right")
        fractions = (
            len(counts) / SPLIT_COUNT,
            1 - np.sum(accuracies[counts - 1] < target) / SPLIT_COUNT,
            counts.sum() / SPLIT_COUNT / len(order),
            np.mean(accuracies >= target),
        )
        split = f"{size} samples" if group_size == 1 else f"{size} groups of {group_size}"
        cells = (f"{fraction:.1%}" for fraction in fractions)
        print_row(f"accuracy {accuracies[-1]:.3f}", target, split, *cells)


def measure_label_issues():
    """Train on the flowers with 5% of their labels changed to another class."""
    images = ek.load_images(FLOWERS_PATH / "train")
    paths, count = [record.path for record in images.records], round(0.05 * len(images))
    print_header("Seed", "Changed labels", "Of those, in the top 5%", "Estimated label errors")
    for seed in range(5):
        rng, labels = np.random.default_rng(seed), images.labels.copy()
        changed = rng.permutation(len(labels))[:count]
        labels[changed] = (labels[changed] + rng.integers(1, 5, count)) % 5
        noisy_images = ek.load_images(paths, labels=images.task.decode(labels))
        with tempfile.TemporaryDirectory() as directory:
            output = Path(directory, "run")
            run = ek.train(noisy_images, output=output, model="dinov2-small", freeze=True)
            issues = run.predictions.suspects()
        print_row(
            seed, count, f"{np.isin(changed, issues.rows[:count]).mean():.1%}", issues.num_wrong
        )


def measure_report():
    """The first page's time includes importing the report and matplotlib."""
    rng = np.random.default_rng(0)
    training, test = (ek.load_images(FLOWERS_PATH / split) for split in ("train", "test"))
    history = {"loss": [1, 0.6, 0.4], "val_loss": [1, 0.7, 0.6], "learning_rate": [0.1, 0.1, 0.01]}
    cases = {
        "The flowers, with every section": lambda: {
            "out_of_fold": simulate_multiclass(rng, len(training)),
            "test": simulate_multiclass(rng, len(test)),
            "training_images": training,
            "test_images": test,
            "duplicate_ids": np.arange(len(training)).clip(2),
            "histories_by_model": {"cnn": [history] * 5},
            "augmentation_preview": training[:24].pixels(160)[:].reshape(4, 6, 160, 160, 3),
        },
        "100,000 × 100 labels": lambda: {"out_of_fold": simulate_many_labels(100_000)},
        "100,000 × 1,000 classes": lambda: {"out_of_fold": simulate_many_classes(100_000)},
    }

    def write_report(parts, path):
        from keras_ensemblekit.report.page import Report

        Report(**parts).save(path, overwrite=True)

    print_header("Report", "Seconds", "MB")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "report.html")
        for name, build_parts in cases.items():
            seconds, _ = time_call(partial(write_report, build_parts(), path))
            print_row(name, f"{seconds:.1f}", f"{path.stat().st_size / 1e6:.2f}")


BENCHMARKS = {
    "speed": measure_speed,
    "decisions": measure_decision_rules,
    "intervals": measure_interval_coverage,
    "threshold": measure_threshold_coverage,
    "label_issues": measure_label_issues,
    "report": measure_report,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]]()
