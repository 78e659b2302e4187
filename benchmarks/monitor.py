"""Replay stored learning curves through the overfitting diagnosis: monitor.py CURVES.json...

A file holds a list of histories, as train_curves.py writes them, or such lists by label.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.ndimage import median_filter
from timing import print_header, print_row

from keras_ensemblekit.diagnostics.learning_curves import diagnose_history

MIN_OVERFITTING_RISE = 0.25
MAX_HEALTHY_RISE = 0.05
PATIENCE = 3  # The argument of Keras's EarlyStopping.
TRUNCATED_EPOCHS = 5
NOISY_RUN_COUNT = 320


def label_history(history):
    """Label a finished run by how far its last five epochs are above its smoothed minimum."""
    curve = np.array(history["val_loss"])
    rise = curve[-5:].mean() / median_filter(curve, 3, mode="mirror").min() - 1
    if rise >= MIN_OVERFITTING_RISE:
        return "overfits"
    return "healthy" if rise <= MAX_HEALTHY_RISE else "borderline"


def load_histories(path):
    """Return the histories that overfit, and the healthy ones."""
    histories = json.loads(Path(path).read_text())
    if isinstance(histories, dict):
        return histories["overfits"], histories["healthy"]
    return [
        [history for history in histories if label_history(history) == label]
        for label in ("overfits", "healthy")
    ]


def truncate_history(history, epoch_count):
    return {name: curve[:epoch_count] for name, curve in history.items() if isinstance(curve, list)}


def find_first_alarm(history):
    """Return the first epoch, from 0, at which a monitor would report overfitting."""
    for epoch in range(len(history["loss"])):
        if diagnose_history(truncate_history(history, epoch + 1)).kind == "overfitting":
            return epoch
    return None


def compute_alarm_delay(history):
    alarm_epoch = find_first_alarm(history)
    return "missed" if alarm_epoch is None else alarm_epoch - int(np.argmin(history["val_loss"]))


def triggers_early_stopping(history):
    curve = history["val_loss"]
    return any(epoch - np.argmin(curve[: epoch + 1]) >= PATIENCE for epoch in range(len(curve)))


def count_alarms(histories):
    return sum(find_first_alarm(history) is not None for history in histories)


def count_diagnoses(histories, kind):
    return sum(diagnose_history(history).kind == kind for history in histories)


def simulate_plateaus(count):
    """Return histories whose validation loss stays at 0.4, with noise of 7.5%."""
    falling = 0.2 + np.exp(-np.arange(25) / 4)
    curves = np.maximum(falling, 0.4) + np.random.default_rng(0).normal(0, 0.03, (count, 25))
    return [{"loss": list(falling), "val_loss": list(curve)} for curve in curves]


def main(paths):
    plateaus = simulate_plateaus(NOISY_RUN_COUNT)
    print(
        f"Of {NOISY_RUN_COUNT} noisy plateaus, {count_diagnoses(plateaus, 'overfitting')} end with "
        f"an alarm, and {count_alarms(plateaus)} have one at any epoch."
    )
    print_header(
        "Curves",
        "Epochs from best to alarm",
        "Healthy runs",
        "False alarms",
        "EarlyStopping's",
        "Diagnosed as underfitting",
        f"The same, stopped after {TRUNCATED_EPOCHS} epochs",
    )
    for path in paths:
        overfitting, healthy = load_histories(path)
        truncated = [truncate_history(history, TRUNCATED_EPOCHS) for history in healthy]
        print_row(
            Path(path).name,
            list(map(compute_alarm_delay, overfitting)),
            len(healthy),
            count_alarms(healthy),
            sum(map(triggers_early_stopping, healthy)),
            count_diagnoses(healthy, "underfitting"),
            count_diagnoses(truncated, "underfitting"),
        )


if __name__ == "__main__":
    main(sys.argv[1:])
