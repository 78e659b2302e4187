"""`ensemblekit evaluate`."""

import json
from pathlib import Path
from typing import Any

import click

from keras_ensemblekit.cli import data_options
from keras_ensemblekit.cli.command import PATH, Command, device_option, force_option, option
from keras_ensemblekit.cli.members import (
    check_report_path,
    create_members,
    inference_scope,
    member_options,
)
from keras_ensemblekit.errors import check_choice
from keras_ensemblekit.utils.files import check_output_path
from keras_ensemblekit.utils.logs import message_formatter


@click.command(cls=Command)
@click.argument("model", type=PATH)
@click.argument("data", type=PATH, nargs=-1, required=True)
@option("--metric", multiple=True, metavar="NAME", help="Additional metric. Repeatable.")
@option(
    "--baseline",
    type=PATH,
    metavar="MODEL",
    help="Another model, such as the previous version, for a paired comparison.",
)
@option("--report", type=PATH, help="Also write an HTML report to this file.")
@option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
@force_option
@data_options.label_options
@data_options.image_options
@member_options
@device_option
def evaluate(
    model: Path,
    data: tuple[Path, ...],
    metric: tuple[str, ...],
    baseline: Path | None,
    report: Path | None,
    as_json: bool,
    overwrite: bool,
    modules: tuple[str, ...],
    device: str,
    **options: Any,
) -> None:
    """Score a model on labeled images.

    MODEL is a run, a Keras file, or an .onnx or .tflite export.

    \b
    Example:
      ensemblekit evaluate run test_photos --baseline previous_run
    """
    from keras_ensemblekit import inference
    from keras_ensemblekit.scoring.metrics.registry import METRICS

    for name in metric:
        check_choice("metric", name, METRICS)
    images = data_options.load_labeled_data(data, data_options.pop_load_options(options))
    images = images.test_split or images
    images.check_labeled()
    paths = [model, baseline] if baseline else [model]
    if report:
        check_report_path(report, paths)
        report = check_output_path(report, overwrite, images.dataset_paths)
    members = create_members(paths, **options)

    with inference_scope(paths, modules, device):
        evaluation = inference.evaluate(
            members[0], images, baseline=members[1] if baseline else None, metrics=metric
        )
    click.echo(
        json.dumps(evaluation.as_dict(metric)) if as_json else evaluation.format_summary(metric)
    )
    if report:
        from keras_ensemblekit.report.page import Report

        duplicates = images.to_examples(None, evaluation.task).find_duplicates().duplicates
        Report(
            test=evaluation.predictions,
            test_images=images,
            source=f"{len(images)} images of {', '.join(map(str, data))}",
            duplicate_ids=duplicates.confirmed_ids if duplicates else None,
            comparison=evaluation.comparison,
            format_message=message_formatter.get(),
        ).save(report, overwrite)
