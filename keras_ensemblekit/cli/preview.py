"""The `ensemblekit preview` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from keras_ensemblekit.augment.config import PRESETS
from keras_ensemblekit.cli import data_options
from keras_ensemblekit.cli.command import PATH, Command, augment_option, force_option, option
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.files import atomic_write, check_output_path
from keras_ensemblekit.utils.process import import_keras
from keras_ensemblekit.utils.references import is_file_reference

_DOTS_PER_INCH = 130


@click.command(cls=Command)
@click.argument("data", type=PATH, nargs=-1, required=True)
@augment_option(*PRESETS, default="light")
@option(
    "--image-size",
    type=click.IntRange(1, 1024),
    default=160,
    help="Height and width of each image in the grid, in pixels.",
)
@option("--output", type=PATH, default="preview.png", help="PNG file to write.")
@force_option
@data_options.image_options
def preview(
    data: tuple[Path, ...],
    augmentation: str,
    image_size: int,
    output: Path,
    overwrite: bool,
    **options: Any,
) -> None:
    """Plot a few images next to their augmented versions.

    \b
    Example:
      ensemblekit preview photos --augment strong --output preview.png
    """
    if output.suffix.lower() != ".png":
        raise InputError(
            f"`output` must be a PNG file, such as {output.stem}.png. Received: {output}"
        )
    images = data_options.load_unlabeled_data(data, data_options.pop_load_options(options))
    output = check_output_path(output, overwrite, images.dataset_paths)
    from keras_ensemblekit.augment.preview import create_preview
    from keras_ensemblekit.report import plots

    versions = create_preview(images, _load_augmentation(augmentation), image_size)
    with atomic_write(output) as temporary_path:
        plots.augmentation(versions).savefig(temporary_path, dpi=_DOTS_PER_INCH)
    click.echo(f"Wrote {output}.")


def _load_augmentation(name: str) -> str | Callable[..., Any]:
    """Import a `file.py:name` reference. Only that needs Keras, which takes seconds to import."""
    if not is_file_reference(name):
        return name
    import_keras()
    from keras_ensemblekit.models.user_code import import_function

    return import_function(name)
