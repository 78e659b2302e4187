"""The package's logger, which writes to standard error by default.

Each module logs to `logging.getLogger(__name__)`. An application can set the level or replace the
handlers of the parent logger, `keras_ensemblekit`.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

package_logger = logging.getLogger("keras_ensemblekit")

# Messages name Python keywords. The command line sets a formatter that substitutes its flags.
message_formatter: ContextVar[Callable[[str], str]] = ContextVar("message_formatter", default=str)


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(message_formatter.get()(self.format(record)) + "\n")
        sys.stderr.flush()


def configure_logger() -> None:
    """Install the default handler, unless the application has already configured the logger."""
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    if not package_logger.handlers:
        package_logger.addHandler(_StderrHandler())
        # A handler of the root logger would print each message a second time.
        package_logger.propagate = False


@contextmanager
def verbosity_scope(verbose: int | str) -> Iterator[None]:
    """Suppress progress bars and messages below `WARNING` inside the block if `verbose` is 0."""
    previous_level = package_logger.level
    if not verbose:
        package_logger.setLevel(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)
