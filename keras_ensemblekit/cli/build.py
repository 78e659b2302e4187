"""`ensemblekit build`."""

from pathlib import Path
from typing import Any

import click

from keras_ensemblekit.cli import data_options
from keras_ensemblekit.cli.command import PATH, Command, device_option, force_option, option
from keras_ensemblekit.cli.members import (
    check_report_path,
    create_members,
    keras_scope,
    member_options,
)
from keras_ensemblekit.export.formats import check_output_format
from keras_ensemblekit.utils.files import check_output_path

_SECTION = "Fitting"


def _parse_weights(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> str | list[float] | None:
    if text is None or text.isalpha():
        return text
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise click.BadParameter("expected numbers such as 0.7,0.3, or a rule's name.") from None


@click.command(cls=Command, options_metavar="[OPTIONS] --members")
@option(
    "--members",
    "_flag",
    is_flag=True,
    expose_value=False,
    help="Followed by .keras or .h5 files, and run directories.",
)
@click.argument("members", type=PATH, nargs=-1, required=True)
@option(
    "--data",
    type=PATH,
    multiple=True,
    metavar="DATA",
    help="Labeled images that no member trained on.",
)
@option(
    "--output", type=PATH, default="ensemble.keras", help="The .keras, .onnx or .tflite to write."
)
@option("--int8", is_flag=True, help="Quantize the weights of an .onnx or .tflite file to 8 bits.")
@option(
    "--report",
    type=PATH,
    help="HTML report to write.",
    show_default="report.html next to the output",
)
@force_option
@option(
    "--weights",
    callback=_parse_weights,
    metavar="W,W...",
    help="A weight for each member, or a rule: fit, equal, score or max.",
    section=_SECTION,
)
@option(
    "--metric",
    metavar="NAME",
    help="Metric to which the weights and the decision rule are fitted, as for train.",
    show_default="the runs' metric, else log_loss or mse",
    section=_SECTION,
)
@option(
    "--target-accuracy",
    type=float,
    metavar="FRACTION",
    help="Store a confidence threshold above which predictions reach this accuracy.",
    section=_SECTION,
)
@option(
    "--tta",
    metavar="FLIPS",
    help="Test-time flips to average over: horizontal, vertical or horizontal_and_vertical.",
    section=_SECTION,
)
@option(
    "--allow-seen-data",
    is_flag=True,
    help="Allow fitting to images that members trained on.",
    section=_SECTION,
)
@data_options.label_options
@data_options.image_options
@member_options
@device_option
def build(
    members: tuple[Path, ...],
    data: tuple[Path, ...],
    output: Path,
    report: Path | None,
    overwrite: bool,
    weights: str | list[float] | None,
    metric: str | None,
    target_accuracy: float | None,
    tta: str | None,
    allow_seen_data: bool,
    int8: bool,
    modules: tuple[str, ...],
    device: str,
    **options: Any,
) -> None:
    """Combine models and runs into one file for Keras, ONNX Runtime or LiteRT, and compare them.

    Weights are fitted to --data, or between runs to their out-of-fold predictions. Otherwise they
    are equal.

    \b
    Example:
      ensemblekit build --members run --output model.onnx --int8 --target-accuracy 0.99
    """
    from keras_ensemblekit.ensembles import arguments
    from keras_ensemblekit.report.page import read_report_model_name
    from keras_ensemblekit.scoring.table import Table

    arguments.parse_weight_rule(weights, len(members))
    arguments.check_fit_options(metric, tta, target_accuracy)
    check_output_format(output, int8)
    load_options = data_options.pop_load_options(options)
    images = data_options.load_labeled_data(data, load_options) if data else None
    dataset_paths = images.dataset_paths if images else []
    output = check_output_path(output, overwrite, dataset_paths)
    if report:
        check_report_path(report, [output, *members])
        report = check_output_path(report, overwrite, dataset_paths)
    else:
        report = check_output_path(_choose_report_path(output), True, dataset_paths)
    member_list = create_members(members, **options)

    with keras_scope(members, modules, device):
        from keras_ensemblekit.ensembles.build import build_ensemble

        model = build_ensemble(
            member_list,
            data=images,
            output=output,
            overwrite=overwrite,
            weights=weights,
            metric=metric,
            tta=tta,
            target_accuracy=target_accuracy,
            allow_seen_data=allow_seen_data,
            int8=int8,
        )
    if model.exported:
        click.echo(model.exported)
    if model.report is None:
        if read_report_model_name(report) == output.name:
            report.unlink()  # It describes the file that was just replaced.
        rows = [(str(path), f"{weight:.3f}") for path, weight in zip(members, model.member_weights)]
        click.echo(f"{Table([('member', 'weight'), *rows])}\nWrote {output}.")
        return
    model.report.save(report, overwrite=True)
    click.echo(f"{model.leaderboard}\nWrote {output} and {report}.")


def _choose_report_path(output: Path) -> Path:
    """Return the existing report of `output`, or else a free name. No other file is replaced."""
    from keras_ensemblekit.report.page import read_report_model_name

    for path in output.parent.glob("*report.html"):
        if read_report_model_name(path) == output.name:
            return path
    path = output.with_name("report.html")
    while path.exists():
        path = path.with_name(f"{output.stem}-{path.name}")
    return path
