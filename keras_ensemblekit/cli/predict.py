"""`ensemblekit predict`."""

from pathlib import Path
from typing import Any

import click

from keras_ensemblekit.cli import data_options
from keras_ensemblekit.cli.command import PATH, Command, device_option, force_option, option
from keras_ensemblekit.cli.members import create_members, inference_scope, member_options
from keras_ensemblekit.errors import InputError, check_argument
from keras_ensemblekit.utils.files import atomic_write, check_output_path


@click.command(cls=Command)
@click.argument("model", type=PATH)
@click.argument("data", type=PATH, nargs=-1, required=True)
@option("--output", type=PATH, default="predictions.csv", help="CSV file to write.")
@option(
    "--like",
    type=PATH,
    metavar="SAMPLE.csv",
    help='Sample submission to follow. Default: DATA, if its name contains "submission".',
)
@option(
    "--probabilities",
    is_flag=True,
    help="Add a column for each class. In a submission, write probabilities instead of labels.",
)
@option(
    "--details",
    is_flag=True,
    help="Add the columns confidence, ood_score, is_ood and is_accepted.",
)
@option(
    "--embeddings",
    type=PATH,
    metavar="FILE.npy",
    help="Also write each image's embedding, in the order of the table.",
)
@force_option
@data_options.image_options
@member_options
@device_option
def predict(
    model: Path,
    data: tuple[Path, ...],
    output: Path,
    like: Path | None,
    probabilities: bool,
    details: bool,
    embeddings: Path | None,
    overwrite: bool,
    modules: tuple[str, ...],
    device: str,
    **options: Any,
) -> None:
    """Write id,label for each image, or a competition's submission.

    MODEL is a run, a Keras file, or an .onnx or .tflite export. DATA needs no labels, and may be
    one image.

    \b
    Example:
      ensemblekit predict run new_photos --details
    """
    import numpy as np

    from keras_ensemblekit import inference
    from keras_ensemblekit.data.sources.tables import is_sample_submission_path
    from keras_ensemblekit.scoring.submission import read_sample_submission

    images = data_options.load_unlabeled_data(data, data_options.pop_load_options(options))
    if like is None and len(data) == 1 and is_sample_submission_path(data[0]):
        like = data[0]
    if like and details:
        raise InputError(f"A submission has only the columns of {like}. Omit `details=True`.")
    sample_submission = read_sample_submission(like) if like else None
    input_paths = [*images.dataset_paths, *([like] if like else [])]
    output = check_output_path(output, overwrite, input_paths)
    if embeddings:
        is_valid = embeddings.suffix == ".npy" and embeddings.resolve() != output.resolve()
        check_argument(is_valid, "embeddings", "a .npy file other than `output`", str(embeddings))
        embeddings = check_output_path(embeddings, overwrite, input_paths)
    [member] = create_members([model], **options)

    with inference_scope([model], modules, device):
        predictor = inference.load_predictor(member)
        table_order: slice | list[int] = slice(None)
        if sample_submission:  # Matched first, so that a mismatch is rejected before the work.
            submission = sample_submission.match_model(predictor.task, images.ids, probabilities)
            table_order = submission.prediction_indices
        predictions = inference.predict(predictor, images, embeddings=bool(embeddings))
    predictions.to_csv(
        output,
        like=sample_submission,
        probabilities=probabilities,
        details=details,
        overwrite=overwrite,
    )
    click.echo(f"Wrote {len(predictions)} predictions to {output}.")
    if embeddings and predictions.embeddings is not None:
        with atomic_write(embeddings) as temporary_path:
            np.save(temporary_path, predictions.embeddings[table_order])
        click.echo(f"Wrote embeddings of width {predictions.embeddings.shape[1]} to {embeddings}.")
