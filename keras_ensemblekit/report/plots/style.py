"""Colors, sizes and figure constructors that all plots share."""

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE = "#2b6cb0"
ORANGE = "#d55e00"
GRAY = "#8a8f98"
LIGHT_GRAY = "#dddddd"
PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Colorblind-safe.

FIGURE_INCHES = 3.6  # A plot of this width fills a phone's screen.
_MAX_NAME_LENGTH = 28

# Names are never parsed as math text.
apply_style = matplotlib.rc_context(
    {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
)


def create_plot(width: float = FIGURE_INCHES, height: float = FIGURE_INCHES) -> tuple[Figure, Axes]:
    """Create a figure with one `Axes`, without pyplot's global state."""
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def create_panels(count: int, column_count: int, inches: float) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of `count` square panels."""
    row_count = -(-count // column_count)
    figure = Figure((inches * column_count + 0.3, inches * row_count), layout="constrained")
    return figure, [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(count)
    ]


def shorten_name(name: str) -> str:
    """Replace the middle of a long name with an ellipsis."""
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
