"""`JobSummary`: the models of a training job, and their cost."""

from dataclasses import KW_ONLY, dataclass, field

_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600
_BYTES_PER_MEGABYTE = 1e6


@dataclass(frozen=True)
class JobSummary:
    """The content of the report's training section. A value of `None` is omitted.

    Attributes:
        models: The models' names.
        options: The settings that affect the result, by name.
        seconds: The duration of the job.
        file_bytes: The size of the ensemble's file.
        seconds_per_image: That file's latency for one image.
        adjustable_options: Which of `"epochs"`, `"augmentation"` and `"best"` a recommendation may
            name, because they would change this job.

    Example:
        >>> JobSummary(["cnn"], {"folds": "5"}, seconds=150, file_bytes=2_500_000).describe()
        ['cnn (folds: 5).', 'Time: 2.5 min.', 'Model file: 2.5 MB.']
    """

    models: list[str]
    options: dict[str, str] = field(default_factory=dict)
    _: KW_ONLY
    seconds: float | None = None
    file_bytes: int | None = None
    seconds_per_image: float | None = None
    adjustable_options: set[str] = field(default_factory=set)

    def describe(self) -> list[str]:
        """Return the summary as sentences."""
        options = ", ".join(f"{name}: {value}" for name, value in self.options.items())
        sentences = [" + ".join(self.models) + (f" ({options})." if options else ".")]
        if self.seconds is not None:
            sentences.append(f"Time: {_format_duration(self.seconds)}.")
        if self.file_bytes is not None:
            sentences.append(f"Model file: {self.file_bytes / _BYTES_PER_MEGABYTE:.1f} MB.")
        if self.seconds_per_image is not None:
            sentences.append(f"Latency: {_format_duration(self.seconds_per_image)} for one image.")
        return sentences


def _format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 2 * _SECONDS_PER_MINUTE:
        return f"{seconds:.3g} s"
    if seconds < 2 * _SECONDS_PER_HOUR:
        return f"{seconds / _SECONDS_PER_MINUTE:.1f} min"
    return f"{seconds / _SECONDS_PER_HOUR:.1f} h"
