"""Plots of scores and errors."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from keras_ensemblekit.report.plots.style import (
    BLUE,
    FIGURE_INCHES,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    PALETTE,
    apply_style,
    create_panels,
    create_plot,
    shorten_name,
)
from keras_ensemblekit.scoring.evaluation import Evaluation, check_task
from keras_ensemblekit.scoring.leaderboard import Leaderboard
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Regression

_MAX_CLASSES = 120  # With more, the matrix shows the classes with the most errors.
_MAX_CLASSES_WITH_COUNTS = 20
_MAX_CLASSES_WITH_LARGE_FONT = 40
_GRID_SPACING = 5
_DARK_CELL_FRACTION = 0.55  # A cell with a larger fraction needs white digits.
_MAX_LABELS = 30
_MAX_COLUMNS = 6
_COLUMNS_PER_ROW = 3
_MAX_POINTS = 2000
_CALIBRATION_BIN_COUNT = 10
_MAX_DEFERRED_FRACTION = 0.8  # Beyond it, too few images remain for a stable accuracy.
_INCHES_PER_LINE = 0.26


@apply_style
def leaderboard(board: Leaderboard) -> Figure:
    """Plot the score of each member and of the ensemble, with its 95% confidence interval.

    Args:
        board: Such as `build_ensemble(...).leaderboard`.

    Returns:
        A matplotlib `Figure`.
    """
    scores = [
        *((member.name, member.score) for member in board.members),
        ("ensemble", board.ensemble),
    ]
    figure, axes = create_plot(1.4 * FIGURE_INCHES, 0.8 + _INCHES_PER_LINE * len(scores))
    for row, (_, score) in enumerate(scores):
        color = ORANGE if row == len(board.members) else BLUE
        axes.plot([score.low, score.high], [row, row], "|-", color=color)
        axes.plot(score.value, row, "o", color=color)
    axes.set_yticks(range(len(scores)), [shorten_name(name) for name, _ in scores])
    axes.set(xlabel=board.metric, ylim=(len(scores) - 0.5, -0.5))
    return figure


@apply_style
def confusion_matrix(evaluation: Evaluation) -> Figure:
    """Plot the row-normalized confusion matrix. Errors are orange, so that rare ones show.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    check_task(evaluation.task, "A confusion matrix", Multiclass, Ordinal)
    class_count, support = len(evaluation.class_names), evaluation.predictions.class_counts
    error_labels = [y[evaluation.mistakes] for y in (evaluation.labels, evaluation.predicted)]
    error_counts = np.bincount(np.concatenate(error_labels), minlength=class_count)
    classes = np.sort(np.lexsort([-support, -error_counts])[:_MAX_CLASSES])
    counts, size = evaluation.confusion_matrix(classes), len(classes)
    fractions, diagonal = counts / support[classes, None].clip(1), np.eye(size, dtype=bool)

    inches = float(np.clip(2.6 + 0.25 * size, FIGURE_INCHES, max(8, 2 + 0.105 * size)))
    figure, axes = create_plot(inches, inches)
    for colors, cell_mask, power in (("Blues", diagonal, 1), ("Oranges", ~diagonal, 0.4)):
        cells = np.ma.masked_where(~cell_mask | (counts == 0), fractions)
        axes.imshow(cells, colors, PowerNorm(power, 0, 1), interpolation="none")
    names = [shorten_name(evaluation.task.class_names[index]) for index in classes]
    font_size = 9 if size <= _MAX_CLASSES_WITH_LARGE_FONT else 6.5
    axes.set_xticks(
        range(size), names, rotation=90 if max(map(len, names)) > 2 else 0, size=font_size
    )
    axes.set_yticks(range(size), names, size=font_size)
    axes.set(xlabel="predicted", ylabel="true")
    if size < class_count:
        axes.set_title(f"The {size} most confused of {class_count} classes")
    if size > _MAX_CLASSES_WITH_COUNTS:
        edges = np.arange(_GRID_SPACING - 0.5, size - 1, _GRID_SPACING)
        for draw_lines in (axes.hlines, axes.vlines):
            draw_lines(edges, -0.5, size - 0.5, color=LIGHT_GRAY, linewidth=0.5)
    else:
        for row, column in zip(*np.nonzero(counts)):
            color = "white" if fractions[row, column] > _DARK_CELL_FRACTION else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=color)
    return figure


@apply_style
def calibration(evaluation: Evaluation) -> Figure:
    """Plot accuracy against confidence, in ten bins of equal size.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    confidence, is_correct = evaluation.confidence, evaluation.predictions.is_correct
    order = np.argsort(confidence, kind="stable")
    bins = np.array_split(order, min(_CALIBRATION_BIN_COUNT, len(order)))
    points = np.array(
        [(confidence[indices].mean(), is_correct[indices].mean()) for indices in bins]
    )
    figure, axes = create_plot()
    axes.plot(*points.T, "o-", color=ORANGE, label="model", clip_on=False)
    axes.plot([0, 1], [0, 1], "--", color=GRAY, label="calibrated")
    axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
    axes.legend(frameon=False, loc="upper left")
    return figure


@apply_style
def deferral(evaluation: Evaluation) -> Figure:
    """Plot the accuracy on the remaining images when the least confident ones are deferred.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    deferred = np.linspace(0, _MAX_DEFERRED_FRACTION, 81)
    accuracies = [evaluation.deferring(fraction).accuracy for fraction in deferred]
    figure, axes = create_plot()
    axes.plot(deferred, accuracies, color=BLUE)
    axes.set(xlabel="deferred images, least confident first", ylabel="accuracy of the rest")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color=LIGHT_GRAY, linewidth=0.5)
    return figure


@apply_style
def roc(evaluation: Evaluation) -> Figure:
    """Plot the ROC curve of the minority class of two, or of the six with the lowest F1.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    from sklearn.metrics import auc, roc_curve

    figure, axes = create_plot()
    for name, is_positive, values, color in _generate_one_vs_rest(evaluation):
        false_positive_rate, recall, _ = roc_curve(is_positive, values)
        label = f"{name}: {auc(false_positive_rate, recall):.3f}"
        axes.plot(false_positive_rate, recall, color=color, label=label)
    axes.plot([0, 1], [0, 1], "--", color=GRAY)
    axes.set(xlabel="false positive rate", ylabel="recall")
    _add_legend(axes, "AUC", "lower right")
    return figure


@apply_style
def precision_recall(evaluation: Evaluation) -> Figure:
    """Plot precision against recall, for the classes or labels that `roc` shows.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    from sklearn.metrics import average_precision_score, precision_recall_curve

    figure, axes = create_plot()
    for name, is_positive, values, color in _generate_one_vs_rest(evaluation):
        precision, recall, _ = precision_recall_curve(is_positive, values, drop_intermediate=True)
        label = f"{name}: {average_precision_score(is_positive, values):.3f}"
        axes.plot(recall, precision, color=color, label=label)
    axes.set(xlabel="recall", ylabel="precision", ylim=(0, 1.03))
    _add_legend(axes, "average precision", "lower left")
    return figure


@apply_style
def label_scores(evaluation: Evaluation) -> Figure:
    """Plot precision, recall and F1 of the 30 labels or classes with the lowest F1.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    scores = sorted(evaluation.per_class, key=lambda score: score.f1)[:_MAX_LABELS]
    lines = range(len(scores))
    figure, axes = create_plot(1.2 * FIGURE_INCHES, 1 + _INCHES_PER_LINE * len(scores))
    axes.barh(lines, [score.f1 for score in scores], 0.6, color=LIGHT_GRAY, label="F1")
    for field, marker, color in (("precision", "o", BLUE), ("recall", "x", ORANGE)):
        values = [getattr(score, field) for score in scores]
        axes.plot(values, lines, marker, color=color, label=field, clip_on=False)
    axes.set_yticks(lines, [f"{shorten_name(score.name)} ({score.support})" for score in scores])
    axes.set(xlim=(0, 1), ylim=(len(scores) - 0.5, -0.5))
    if len(scores) < len(evaluation.per_class):
        axes.set_xlabel(f"The {len(scores)} lowest F1 of {len(evaluation.per_class)}")
    figure.legend(frameon=False, loc="outside upper right", ncols=3)
    return figure


@apply_style
def predicted_against_true(evaluation: Evaluation) -> Figure:
    """Plot up to 2,000 samples, for an ordinal target or the first six regression targets.

    Args:
        evaluation: The result of `evaluate`.

    Returns:
        A matplotlib `Figure`.
    """
    check_task(evaluation.task, "A plot of predicted against true", Ordinal, Regression)
    task, rng = evaluation.task, np.random.default_rng(0)
    indices = rng.permutation(len(evaluation.ids))[:_MAX_POINTS]
    predicted = evaluation.predictions.values[indices]
    y_true = evaluation.labels[indices].reshape(predicted.shape)
    count = min(task.output_count, _MAX_COLUMNS)
    figure, panels = create_panels(count, min(count, _COLUMNS_PER_ROW), FIGURE_INCHES - 0.3)
    for axes, name, true, values in zip(panels, task.class_names, y_true.T, predicted.T):
        if isinstance(task, Ordinal):
            true = true + rng.uniform(-0.2, 0.2, len(true))  # Jitter against overplotting.
            levels = range(0, len(task.class_names), -(-len(task.class_names) // _MAX_LABELS))
            for set_ticks in (axes.set_xticks, axes.set_yticks):
                set_ticks(levels, [shorten_name(task.class_names[level]) for level in levels])
        else:
            axes.set_title(shorten_name(name), size=9)
        axes.scatter(true, values, s=9, color=BLUE, alpha=0.4, linewidths=0)
        axes.axline((true[0], true[0]), slope=1, color=GRAY, linestyle="--")
        axes.set(xlabel="true", ylabel="predicted")
    return figure


def _generate_one_vs_rest(
    evaluation: Evaluation,
) -> Iterator[tuple[str, np.ndarray, np.ndarray, str]]:
    """Yield each curve's name, positive mask, predicted probabilities and color."""
    check_task(evaluation.task, "A ROC or precision-recall curve", Multiclass, Multilabel)
    names, is_multiclass = evaluation.class_names, isinstance(evaluation.task, Multiclass)
    scores = [score for score in evaluation.per_class if 0 < score.support < len(evaluation.ids)]
    scores.sort(key=lambda score: score.f1)  # Of two classes, the rarer has the lower F1.
    count = 1 if is_multiclass and len(names) == 2 else len(PALETTE)
    for score, color in zip(scores[:count], PALETTE):
        column = names.index(score.name)
        is_positive = evaluation.labels == column if is_multiclass else evaluation.labels[:, column]
        yield shorten_name(score.name), is_positive, evaluation.probabilities[:, column], color


def _add_legend(axes: Axes, title: str, location: Literal["lower left", "lower right"]) -> None:
    curves = [line for line in axes.lines if line.get_color() != GRAY]
    if curves:  # Given explicitly, since matplotlib hides a name that starts with "_".
        axes.legend(
            curves,
            [str(curve.get_label()) for curve in curves],
            title=title,
            loc=location,
            fontsize=8,
        )
