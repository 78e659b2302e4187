"""One actionable message for a Keras backend that is missing or fails to import."""

import platform
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from keras_ensemblekit.errors import InputError, get_first_line

_BACKENDS = ("tensorflow", "jax", "torch")


@contextmanager
def explain_backend_errors() -> Iterator[None]:
    """Convert an exception from importing Keras or a backend into an `InputError`."""
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        module_names = {frame.f_globals.get("__name__") for frame, _ in frames}
        if module_names.isdisjoint(["keras", *_BACKENDS]):
            raise
        raise InputError(_format_message(error)) from error


def _format_message(error: Exception) -> str:
    from importlib import metadata  # Slow to import, and needed only here.

    versions = [
        f"{name} {distribution.version}"
        for name in ("keras", "numpy", *_BACKENDS)
        for distribution in metadata.distributions(name=name)
    ]
    return (
        f"Keras cannot start ({type(error).__name__}: {get_first_line(error)}). "
        f"Installed: Python {platform.python_version()}, {', '.join(versions)}. "
        "Set KERAS_BACKEND to a backend that is installed (tensorflow, jax or torch), or "
        "reinstall keras-ensemblekit in an empty environment to get compatible versions."
    )
