"""`InputError`, and the argument checks that raise it."""

import math
from collections.abc import Collection, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

_MAX_CAUSE_LENGTH = 300


class InputError(ValueError):
    """Raised for an invalid argument or file. The message names the cause and the fix.

    Example:
        >>> import keras_ensemblekit as ek
        >>> try:
        ...     ek.load_images("nowhere")
        ... except ek.InputError as error:
        ...     print(error)
        nowhere does not exist.
    """


def check_argument(condition: object, name: str, expected: str, received: object) -> None:
    """Raise an `InputError` that describes the argument `name`, unless `condition` is true."""
    if not condition:
        raise InputError(f"`{name}` must be {expected}. Received: {name}={received!r}")


def check_number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """Return `value` as a float, after checking that it is finite and in `[low, high]`."""
    is_valid = isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high
    check_argument(is_valid, name, f"a number {_format_bounds(low, high)}", value)
    return float(value)


def check_integer(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int, after checking that it is an integer in `[low, high]`."""
    is_valid = isinstance(value, Integral) and low <= int(value) <= high
    check_argument(is_valid, name, f"an integer {_format_bounds(low, high)}", value)
    return int(value)


def check_range(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """Return `value` as an ordered pair of finite floats within `[low, high]`."""
    is_valid = (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(isinstance(bound, Real) and math.isfinite(bound) for bound in value)
        and low <= value[0] <= value[1] <= high
    )
    expected = f"a pair (low, high) with {low} <= low <= high <= {high}"
    check_argument(is_valid, name, expected, value)
    return float(value[0]), float(value[1])


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Check that `value` is one of `choices`."""
    check_argument(value in list(choices), name, "one of " + ", ".join(map(repr, choices)), value)


def format_truncated_list(items: Collection[object], limit: int = 5) -> str:
    """Join the first `limit` items for a message, and append the number of omitted ones."""
    text = ", ".join(map(str, islice(items, limit)))
    return text if len(items) <= limit else f"{text} and {len(items) - limit} more"


def get_first_line(cause: BaseException | str) -> str:
    """Return the truncated first line of another library's error, for quoting in a message."""
    return str(cause).strip().partition("\n")[0][:_MAX_CAUSE_LENGTH]


def _format_bounds(low: float, high: float) -> str:
    return f"from {low} to {high}" if high < math.inf else f"of at least {low}"
