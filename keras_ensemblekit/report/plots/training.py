"""Plots of learning curves and augmentation."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_ensemblekit.diagnostics.learning_curves import History, diagnose_history
from keras_ensemblekit.report.images import build_contact_sheet
from keras_ensemblekit.report.plots.style import (
    BLUE,
    GRAY,
    ORANGE,
    apply_style,
    create_panels,
    create_plot,
)
from keras_ensemblekit.scoring.metrics.registry import METRICS
from keras_ensemblekit.scoring.sample_size import SampleSizeCurve

_PANEL_INCHES = 2.15
_PANELS_PER_ROW = 5
_INCHES_PER_IMAGE = 1.25


@apply_style
def learning_curves(histories: Sequence[History]) -> Figure:
    """Plot each fold's losses, with the onset of overfitting as `OverfitMonitor` finds it.

    Args:
        histories: One for each fold, as `run.histories` holds them.

    Returns:
        A matplotlib `Figure`.
    """
    figure, panels = create_panels(
        len(histories), min(len(histories), _PANELS_PER_ROW), _PANEL_INCHES
    )
    for panel in panels[1:]:
        panel.sharey(panels[0])
    for fold, (axes, history) in enumerate(zip(panels, histories)):
        for key, label, color in (("loss", "training", BLUE), ("val_loss", "validation", ORANGE)):
            axes.plot(
                *_select_finite_points(history[key]), ".-", color=color, label=label, markersize=3
            )
        diagnosis = diagnose_history(history)
        title = f"fold {fold}: {diagnosis.kind.replace('_', ' ')}"
        if diagnosis.onset_epoch is not None:
            axes.axvline(diagnosis.onset_epoch + 1, color=GRAY, linestyle="--")
            title = f"fold {fold}: overfits from epoch {diagnosis.onset_epoch + 1}"
        axes.set_xlabel("epoch")
        axes.set_title(title, size=9)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelleft=fold % _PANELS_PER_ROW == 0)
    panels[0].set_ylabel("loss")
    panels[0].legend(frameon=False)
    return figure


@apply_style
def learning_rate(history: History) -> Figure:
    """Plot the learning rate at the start of each epoch.

    Args:
        history: One fold's, such as `run.histories[0]`.

    Returns:
        A matplotlib `Figure`.
    """
    figure, axes = create_plot(height=_PANEL_INCHES)
    axes.plot(*_select_finite_points(history["learning_rate"]), ".-", color=BLUE)
    axes.set(xlabel="epoch", ylabel="learning rate", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


@apply_style
def augmentation(versions: np.ndarray) -> Figure:
    """Plot a row for each image, with its augmented versions.

    Args:
        versions: `(images, versions, height, width, 3)` as uint8, the original first.

    Returns:
        A matplotlib `Figure`.
    """
    row_count, column_count, height, width, _ = versions.shape
    sheet = build_contact_sheet(versions)
    figure, axes = create_plot(
        _INCHES_PER_IMAGE * column_count, _INCHES_PER_IMAGE * row_count * height / width + 0.3
    )
    axes.imshow(sheet, interpolation="none")
    axes.set_xticks(np.array([0.5, 1.5]) * sheet.shape[1] / column_count, ["original", "augmented"])
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelleft=False)
    axes.set_frame_on(False)
    return figure


@apply_style
def sample_size(curve: SampleSizeCurve) -> Figure:
    """Plot the score against the number of training images, with 95% confidence intervals.

    Args:
        curve: Such as `run.report.sample_size_curve`.

    Returns:
        A matplotlib `Figure`.
    """
    values, lows, highs = zip(*curve.scores)
    figure, axes = create_plot(height=1.2 * _PANEL_INCHES)
    axes.plot(curve.sample_counts, values, "o-", color=BLUE)
    axes.fill_between(curve.sample_counts, lows, highs, color=BLUE, alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="training images", ylabel=METRICS[curve.metric].title)
    axes.set_xticks(curve.sample_counts, [f"{count:,}" for count in curve.sample_counts])
    axes.minorticks_off()
    return figure


def _select_finite_points(curve: Sequence[float | None]) -> tuple[np.ndarray, np.ndarray]:
    values = np.array(curve, float)
    epochs = np.flatnonzero(np.isfinite(values))
    return epochs + 1, values[epochs]
