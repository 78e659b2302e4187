"""Each plot of the report, as a function that returns a matplotlib `Figure`.

Example:
    >>> history = {"loss": [0.9, 0.5, 0.3], "val_loss": [0.8, 0.6, 0.5]}
    >>> learning_curves([history]).savefig("curves.png")
"""

from keras_ensemblekit.report.plots.scores import (
    calibration,
    confusion_matrix,
    deferral,
    label_scores,
    leaderboard,
    precision_recall,
    predicted_against_true,
    roc,
)
from keras_ensemblekit.report.plots.training import (
    augmentation,
    learning_curves,
    learning_rate,
    sample_size,
)

__all__ = [
    "augmentation",
    "calibration",
    "confusion_matrix",
    "deferral",
    "label_scores",
    "leaderboard",
    "learning_curves",
    "learning_rate",
    "precision_recall",
    "predicted_against_true",
    "roc",
    "sample_size",
]
