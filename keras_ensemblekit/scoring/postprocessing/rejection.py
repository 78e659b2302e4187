"""Statistics of the labeled predictions that postprocessors flagged or accepted."""

from dataclasses import dataclass
from typing import Any

from keras_ensemblekit.scoring.metrics.intervals import Estimate
from keras_ensemblekit.scoring.predictions import Predictions


@dataclass(frozen=True, kw_only=True)
class RejectionSummary:
    """The counts of `details["is_ood"]` and `details["is_accepted"]`, or `None` without them."""

    sample_count: int
    ood_count: int | None
    accepted_count: int | None
    accepted_accuracy: Estimate | None

    def format_lines(self) -> list[str]:
        """Return a sentence for each kind of rejection that occurred."""
        lines = []
        if self.ood_count:
            lines.append(f"Flagged as out of distribution: {self._format_count(self.ood_count)}.")
        if self.accepted_count is not None and self.accepted_count < self.sample_count:
            accuracy = f", with accuracy {self.accepted_accuracy}" if self.accepted_accuracy else ""
            lines.append(f"Accepted: {self._format_count(self.accepted_count)}{accuracy}.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of `evaluate --json` that these predictions have."""
        entries = {
            "ood_images": self.ood_count,
            "accepted_images": self.accepted_count,
            "accepted_accuracy": self.accepted_accuracy and self.accepted_accuracy._asdict(),
        }
        return {key: value for key, value in entries.items() if value is not None}

    def _format_count(self, count: int) -> str:
        return f"{count:,} of {self.sample_count:,} images ({count / self.sample_count:.1%})"


def summarize_rejections(predictions: Predictions) -> RejectionSummary:
    """Count the flagged and the accepted samples, and score the accepted ones."""
    is_ood, is_accepted = predictions.details.get("is_ood"), predictions.details.get("is_accepted")
    accuracy = None
    if is_accepted is not None and is_accepted.any() and "accuracy" in predictions.task.metrics:
        accuracy = predictions.select_samples(is_accepted).score("accuracy")
    return RejectionSummary(
        sample_count=len(predictions),
        ood_count=None if is_ood is None else int(is_ood.sum()),
        accepted_count=None if is_accepted is None else int(is_accepted.sum()),
        accepted_accuracy=accuracy,
    )
