"""`ensemblekit demo`."""

import tempfile
from pathlib import Path

import click

from keras_ensemblekit.cli.command import PATH, Command, force_option, option
from keras_ensemblekit.cli.train import print_summary
from keras_ensemblekit.errors import InputError
from keras_ensemblekit.utils.process import import_keras


@click.command(cls=Command)
@option(
    "--output",
    type=PATH,
    metavar="DIRECTORY",
    help="Where to write the digits and the run.",
    show_default="a new temporary directory",
)
@force_option
def demo(output: Path | None, overwrite: bool) -> None:
    """Train an ensemble of two models on scikit-learn's digits. Needs no download.

    \b
    Example:
      ensemblekit demo --output digits_run
    """
    output = output or Path(tempfile.mkdtemp(prefix="ensemblekit-demo-"))
    if (output.is_file() or any(output.glob("*"))) and not overwrite:
        raise InputError(f"{output} already exists. Choose another --output, or pass --force.")
    import_keras()
    from keras_ensemblekit.training.demo import run_demo

    print_summary(run_demo(output), output)
