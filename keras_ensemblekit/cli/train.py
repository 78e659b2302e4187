"""`ensemblekit train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keras_ensemblekit.augment.config import PRESETS
from keras_ensemblekit.cli import data_options
from keras_ensemblekit.cli.command import (
    PATH,
    POSITIVE_INTEGER,
    Command,
    augment_option,
    device_option,
    force_option,
    option,
)
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.runs import layout
from keras_ensemblekit.training.time_limit import TimeLimit
from keras_ensemblekit.utils.files import check_outside_datasets
from keras_ensemblekit.utils.logs import message_formatter
from keras_ensemblekit.utils.process import import_keras

if TYPE_CHECKING:
    from keras_ensemblekit.data.image_set import ImageSet
    from keras_ensemblekit.training.pipeline import TrainedRun

_TRAINING = "Training (by default, each model's own values)"
_DEVICES = "Devices"
# These describe the training table only, and do not apply to --test and --extra-data.
_MAIN_DATA_OPTIONS = ("fold_column", "split_column", "corrections")


@click.command(cls=Command)
@click.argument("data", type=PATH, nargs=-1, required=True)
@option("--output", type=PATH, required=True, metavar="RUN", help="The run directory.")
@option(
    "--model",
    multiple=True,
    default=["auto"],
    help="auto, best, cnn, a pretrained network's name or directory, or file.py:function. "
    "Repeat it for an ensemble of several.",
)
@option(
    "--time-limit",
    type=click.FloatRange(min=1),
    metavar="SECONDS",
    help="Finish within this time. A larger limit later extends the same run.",
)
@option(
    "--target-accuracy",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="FRACTION",
    help="Store a confidence threshold above which predictions reach this accuracy.",
)
@option(
    "--metric",
    metavar="NAME",
    help="The primary metric: accuracy, log_loss, roc_auc, macro_f1, f2, balanced_accuracy, "
    "kappa, brier, rmse, mae or mse.",
)
@option("--test", type=PATH, metavar="DATA", help="Test images on which to score the ensemble.")
@option(
    "--test-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Instead of --test, hold out this fraction of DATA.",
)
@force_option
@data_options.label_options
@option(
    "--fold-column",
    metavar="NAME",
    help="The column that assigns each image to a fold.",
    section=data_options.SECTION,
)
@option(
    "--corrections",
    type=PATH,
    metavar="FILE",
    help="Apply the corrections.csv of a report's label review. DATA is not modified.",
    section=data_options.SECTION,
)
@data_options.image_options
@option(
    "--extra-data",
    type=PATH,
    multiple=True,
    metavar="DATA",
    help="Images that are added to every fold's training set, and never validate.",
    section=data_options.SECTION,
)
@option(
    "--freeze",
    is_flag=True,
    help="Fit only a linear probe on the embeddings of a named network.",
    section=_TRAINING,
)
@option(
    "--folds",
    "num_folds",
    type=click.IntRange(2, 1000),
    default=5,
    help="Number of cross-validation folds.",
    section=_TRAINING,
)
@option("--epochs", type=POSITIVE_INTEGER, help="Epochs for each fold.", section=_TRAINING)
@option(
    "--image-size",
    type=click.IntRange(1, 4096),
    help="Height and width to which images are resized.",
    section=_TRAINING,
)
@option(
    "--batch-size",
    type=POSITIVE_INTEGER,
    help="Images in a step, over all devices.",
    section=_TRAINING,
)
@option("--learning-rate", type=float, help="Peak learning rate.", section=_TRAINING)
@augment_option(*PRESETS, "none", section=_TRAINING)
@option(
    "--class-weight",
    type=click.Choice(["balanced"]),
    help="Give every class the same total weight in the loss.",
    section=_TRAINING,
)
@option(
    "--batch-norm/--no-batch-norm",
    default=None,
    help="Whether the cnn has batch normalization.",
    section=_TRAINING,
)
@option("--dropout", type=float, help="Dropout rate before the last layer.", section=_TRAINING)
@option("--l2", type=float, help="L2 penalty on the last layer's kernel.", section=_TRAINING)
@option(
    "--pretrained/--no-pretrained",
    default=None,
    help="Whether a named network starts from its published weights.",
    section=_TRAINING,
)
@option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    help="Seed of the splits, the initial weights and the augmentation.",
    section=_TRAINING,
)
@device_option
@option("--mixed-precision", is_flag=True, help="Train in 16-bit precision.", section=_DEVICES)
@option(
    "--jobs",
    "n_jobs",
    type=POSITIVE_INTEGER,
    help="Number of folds that train at once.",
    show_default="one for each core for cnn on a CPU, else 1",
    section=_DEVICES,
)
@option(
    "--fold",
    "folds",
    type=int,
    multiple=True,
    metavar="INDEX",
    help="Train only this fold, counted from 0, so that several machines can share RUN.",
    section=_DEVICES,
)
def train(
    data: tuple[Path, ...],
    output: Path,
    time_limit: float | None,
    extra_data: tuple[Path, ...],
    test: Path | None,
    device: str,
    mixed_precision: bool,
    **options: Any,
) -> None:
    """Cross-validate models on DATA, and write RUN/ensemble.keras and RUN/report.html.

    After an interruption, the same command resumes from the last checkpoint.

    \b
    Examples:
      ensemblekit train photos --output run --test-fraction 0.2
      ensemblekit train photos --output run --model best --time-limit 3600
    """
    # The limit includes reading the data and importing Keras.
    limit = None if time_limit is None else TimeLimit(time_limit)
    _check_options(test, options)
    _check_output_directory(output, options)
    images, extra_images, test_images = _load_datasets(data, extra_data, test, options)
    datasets = [dataset for dataset in (images, extra_images, test_images) if dataset is not None]
    check_outside_datasets(output, [path for dataset in datasets for path in dataset.dataset_paths])

    import_keras()
    from keras_ensemblekit.distribution import strategy_scope
    from keras_ensemblekit.training import pipeline

    options["folds"] = options["folds"] or None
    with strategy_scope(device, mixed_precision=mixed_precision):
        run = pipeline.train(
            images, output, time_limit=limit, extra_data=extra_images, test=test_images, **options
        )
    print_summary(run, output)


def print_summary(run: "TrainedRun", output: Path) -> None:
    if run.report is None:
        click.echo(f"Other folds of {output} are still missing. The last one completes the run.")
        return
    if run.report.leaderboard is not None:
        click.echo(message_formatter.get()(f"{run.report.leaderboard}\n"))
    click.echo(run.report.summary())
    click.echo(f"Wrote {output / layout.ENSEMBLE} and {output / layout.REPORT}.")


def _check_options(test: Path | None, options: dict[str, Any]) -> None:
    """Validate as `pipeline.train` will, but before the data is read and Keras is imported."""
    from keras_ensemblekit.training.config import MODEL_OPTIONS
    from keras_ensemblekit.training.presets import create_model_configs
    from keras_ensemblekit.training.run_config import check_single_test_source

    check_single_test_source(test, options["test_fraction"], bool(options.get("split_column")))
    model_options = {name: options[name] for name in MODEL_OPTIONS}
    create_model_configs(options["model"], options["freeze"], model_options)


def _check_output_directory(output: Path, options: dict[str, Any]) -> None:
    from keras_ensemblekit.runs.opening import check_run_directory, has_remaining_work

    overwrite = options["overwrite"]
    if overwrite and options["folds"]:
        raise InputError(
            "--force with --fold would erase other processes' folds. Use a new --output."
        )
    check_run_directory(output, overwrite)
    if not overwrite and (output / layout.ENSEMBLE).exists() and not has_remaining_work(output):
        raise InputError(
            f"{output} already holds a finished run. Choose another --output, or pass --force to "
            "train it from scratch."
        )


def _load_datasets(
    data: tuple[Path, ...], extra_data: tuple[Path, ...], test: Path | None, options: dict[str, Any]
) -> tuple["ImageSet", "ImageSet | None", "ImageSet | None"]:
    """Return the training, extra and test images, and remove their options from `options`."""
    load_options = data_options.pop_load_options(options)
    options["task"] = load_options.get("task")  # `train` takes it too.
    images = data_options.load_labeled_data(data, load_options | {"metric": options["metric"]})
    images.check_trainable()
    if "group_column" in load_options and images.groups is None:
        raise InputError("`group_column` needs a label table with groups in that column as DATA.")
    for name in _MAIN_DATA_OPTIONS:
        load_options.pop(name, None)
    return (
        images,
        data_options.load_labeled_data(extra_data, load_options) if extra_data else None,
        data_options.load_labeled_data([test], load_options) if test else None,
    )
