"""`TimeLimit`: how long a job may take."""

import time
from dataclasses import dataclass, field

from keras_ensemblekit.errors import check_number


@dataclass(frozen=True)
class TimeLimit:
    """A duration in `seconds`, which counts from the `time.time()` in `start_time`."""

    seconds: float
    start_time: float = field(default_factory=lambda: time.time())

    def __post_init__(self) -> None:
        check_number("time_limit", self.seconds, 1)

    @property
    def end_time(self) -> float:
        return self.start_time + self.seconds
