"""Progress reporting: a bar in a terminal, and occasional log messages elsewhere."""

import logging
import math
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)

_PERCENTAGE_INTERVAL_SECONDS = 20
_STATUS_INTERVAL_SECONDS = 5


class ProgressMeter:
    """Advances by one step on each call."""

    def __init__(self, bar: Progress, title: str, total: int, logs_progress: bool) -> None:
        self._bar = bar
        self._title = title
        self._logs_progress = logs_progress
        self._task_id = bar.add_task(title, total=total)
        self._last_message_time = time.monotonic()
        self._last_status_time = -math.inf

    def __call__(self) -> None:
        self._bar.advance(self._task_id)
        if time.monotonic() - self._last_message_time > _PERCENTAGE_INTERVAL_SECONDS:
            self._log_message(f"{self._title}: {self._bar.tasks[0].percentage:.0f}%")

    def set_status(self, status: str) -> None:
        """Show `status` after the title."""
        description = f"{self._title}, {status}"
        self._bar.update(self._task_id, description=description)
        if time.monotonic() - self._last_status_time > _STATUS_INTERVAL_SECONDS:
            self._last_status_time = time.monotonic()
            self._log_message(description)

    def _log_message(self, message: str) -> None:
        self._last_message_time = time.monotonic()
        if self._logs_progress:
            logger.info(message)


@contextmanager
def show_progress(title: str, total: int, show: bool = True) -> Iterator[ProgressMeter]:
    """Yield a meter of `total` steps. It is silent if `show` is false or `INFO` is disabled."""
    show = show and logger.isEnabledFor(logging.INFO)
    console = Console(stderr=True)
    # The bars of several workers would overwrite each other.
    is_worker = multiprocessing.parent_process() is not None
    # In a notebook, a bar needs ipywidgets, which may not be installed.
    draws_bar = show and console.is_terminal and not console.is_jupyter and not is_worker
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    with bar if draws_bar else nullcontext():
        yield ProgressMeter(bar, title, total, logs_progress=show and not draws_bar)
