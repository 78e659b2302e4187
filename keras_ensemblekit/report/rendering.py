"""Renders the report's HTML from `templates/`."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure

from keras_ensemblekit.diagnostics.learning_curves import diagnose_history
from keras_ensemblekit.report import plots
from keras_ensemblekit.report.images import encode_contact_sheet, encode_data_uri
from keras_ensemblekit.report.recommendations import describe_label_errors
from keras_ensemblekit.report.review import Gallery
from keras_ensemblekit.report.splits import ScoredSplit
from keras_ensemblekit.scoring.metrics.intervals import format_score
from keras_ensemblekit.scoring.table import Table
from keras_ensemblekit.tasks import Multiclass, Multilabel, Ordinal, Task

_MAX_PLOTTED_MODELS = 6


def render_page(splits: Sequence[ScoredSplit], **context: Any) -> str:
    """Return the page for `splits`. `context` holds the other variables of `page.html`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("keras_ensemblekit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(encode_svg=_encode_svg, encode_contact_sheet=encode_contact_sheet)
    template_globals: dict[str, Any] = {
        "plots": plots,
        "Table": Table,
        "build_decision_rule_table": _build_decision_rule_table,
        "describe_label_errors": describe_label_errors,
        "diagnose_history": diagnose_history,
        "MAX_PLOTTED_MODELS": _MAX_PLOTTED_MODELS,
    }
    environment.globals.update(template_globals)
    gallery = Gallery(splits) if splits else None
    return environment.get_template("page.html").render(splits=splits, gallery=gallery, **context)


def _build_decision_rule_table(task: Task) -> Table | None:
    """Return the priors, thresholds or cut points, or `None` for the default decision rule."""
    if isinstance(task, Multiclass) and task.priors:
        header, names, numbers = ("class", "prior"), task.class_names, task.priors
    elif isinstance(task, Multilabel) and task.thresholds:
        header, names, numbers = ("label", "threshold"), task.class_names, task.thresholds
    elif isinstance(task, Ordinal) and task.cut_points:
        header, names, numbers = ("level", "lower cut point"), task.class_names[1:], task.cut_points
    else:
        return None
    return Table([header, *zip(names, map(format_score, numbers))])


def _encode_svg(figure: Figure) -> str:
    """Encode as a data URI. Text stays text, so browsers draw glyphs that matplotlib lacks."""
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_uri("svg+xml", buffer.getvalue())
